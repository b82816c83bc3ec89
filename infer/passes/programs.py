"""Writes a fused group as a kernel: a row program and the views that it runs over."""

from collections.abc import Callable, Sequence

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir.local import IndexMap, Node
from nkern.infer.ir.views import Buffer, View, merged_axes
from nkern.infer.passes.fusion import Group, Use, identity
from nkern.infer.passes.steps import Draft, Instruction, Kernel


def write_kernel(group: Group, stored: Callable[[Node], View], result: View) -> Kernel | None:
    """Return the kernel that stores a group's root in `result`, or None if its inner axes do not merge into one."""
    writer = _Writer(group, stored)
    for use in reversed(group.members):
        writer.compute(use)
    # The stores come last, so that one may overwrite an operand.
    stores = [*((use, stored(use[0])) for use in group.stores or ()), ((group.root, identity(group.root)), result)]
    for use, view in stores:
        writer.emit("store", view.dtype, [writer.line(use)], writer.seen(view, use[1]))
    details = tuple(writer.program), len(stores), result.shape
    nodes = [node for node, _ in reversed(group.members) if node.op not in ("reindex", "constant")] or [group.root]
    ops = tuple(dict.fromkeys(node.label for node in nodes))
    if group.product is not None:
        return Kernel("matmul", tuple(_product_views(writer.views)), ops, group.product.line, *details)
    views = _row_views(writer.views, group)
    return None if views is None else Kernel("rows", tuple(views), ops, nodes[-1].line, *details)


def copy_kernel(source: View, result: View, node: Node) -> Kernel:
    """Return the kernel that copies one view to another of the same shape."""
    program = (Instruction("load", source.dtype, (), 0), Instruction("store", source.dtype, (0,), 1))
    return Kernel(
        "rows", tuple(merged_views([source, result], range(len(source.shape)))), (node.label,), node.line, program
    )


class _Writer(Draft):
    def __init__(self, group: Group, stored: Callable[[Node], View]) -> None:
        super().__init__([stored(x) for x in group.product.inputs] if group.product else [])
        self.group, self.stored = group, stored
        self.domain = tuple(group.domain)
        self.lines: dict[Use, int] = {}

    def seen(self, view: View, index: IndexMap) -> View:
        return view.reindexed(index, self.domain)

    def constant(self, value: Scalar, dtype: DType) -> int:
        return self.emit("load", dtype, view=View.constant(value, dtype, self.domain))

    def line(self, use: Use) -> int:
        """Return the instruction that gives a node, loading the node if the group does not compute it."""
        if use not in self.lines:
            self.lines[use] = self.emit("load", use[0].dtype, view=self.seen(self.stored(use[0]), use[1]))
        return self.lines[use]

    def compute(self, use: Use) -> None:
        node, index = use
        attributes = node.attributes
        arguments = [self.line(operand) for operand in self.group.members[use]]
        if node.op == "reindex":
            line = arguments[0]
        elif node.op == "constant":
            line = self.constant(attributes["value"], node.dtype)
        elif node.op == "iota":
            counter = View(Buffer("counter"), node.dtype, node.shape, (1,), attributes["start"])
            line = self.emit("counter", node.dtype, view=self.seen(counter, index))
        elif node.op == "gather":
            data, axis = self.stored(node.inputs[1]), attributes["axis"]
            arguments += [self.constant(value, dtypes.int64) for value in (data.shape[axis], data.strides[axis])]
            line = self.emit(
                "gather", node.dtype, arguments, self.seen(data, (*index[:axis], (-1, 0, 0), *index[axis + 1 :]))
            )
        elif node.op == "map" and attributes.get("fault"):
            kind, message = attributes["fault"]
            fault = Buffer("fault", 16, fault=(kind, message, node.label, attributes["common"]), device=node.device)
            line = self.emit(
                "check", node.dtype, arguments, View(fault, dtypes.int64, self.domain, (0,) * len(self.domain))
            )
        else:
            op = "product" if node.op == "matmul" else attributes["kind" if node.op == "reduce" else "function"]
            line = self.emit(op, node.dtype, arguments)
        self.lines[use] = line


def merged_views(views: Sequence[View], axes: Sequence[int]) -> list[View]:
    """Return views of one shape over `axes` alone, with as few axes as they allow."""
    return _over(views, *merged_axes(views[0].shape, [view.strides for view in views], axes))


def _over(views: Sequence[View], shape: Shape, axes: Sequence[int]) -> list[View]:
    return [view.strided(shape, tuple([view.strides[axis] for axis in axes])) for view in views]


def _row_views(views: Sequence[View], group: Group) -> list[View] | None:
    shape, strides = group.domain, [view.strides for view in views]
    rows, outer = merged_axes(shape, strides, [axis for axis in range(len(shape)) if axis not in group.inner])
    row, inner = merged_axes(shape, strides, group.inner)
    return None if len(row) > 1 else _over(views, rows + row, outer + inner)


def _product_views(views: Sequence[View]) -> list[View]:
    """Merge the batch axes, into the rows where the right operand is shared: one large product beats many."""
    a, b, *rest = views
    rows = len(a.shape) - 2
    shared = b.strided((*a.shape[:-1], b.shape[-1]), (*b.strides[:-2], 0, b.strides[-1]))
    merged = merged_views([a, shared, *rest], range(rows + 1))
    if not merged[0].shape or merged[1].strides[-1]:
        merged = [view.strided((*view.shape, 1), (*view.strides, 0)) for view in merged]
    a, _, *rest = (
        view.strided((*view.shape, whole.shape[-1]), (*view.strides, whole.strides[-1]))
        for view, whole in zip(merged, views, strict=True)
    )
    return [a, b.strided(a.shape[:-2] + b.shape[-2:], merged[1].strides[:-1] + b.strides[-2:]), *rest]
