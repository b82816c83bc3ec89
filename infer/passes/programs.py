"""Writes a fused group as a kernel: a row program and the views that it runs over."""

from collections.abc import Callable, Sequence

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir import local_ops as ops
from nkern.infer.ir.local import Node
from nkern.infer.ir.views import FIRST, Buffer, IndexMap, View, identity_map, merged_axes
from nkern.infer.passes.fusion import Group, Use
from nkern.infer.passes.steps import Draft, Instruction, Kernel


def write_kernel(group: Group, stored: Callable[[Node], View], result: View) -> Kernel | None:
    """Return the kernel that stores a group's root in `result`, or None if its inner axes do not merge into one."""
    writer = _Writer(group, stored)
    for use in reversed(group.members):
        writer.compute(use)
    # The stores come last, so that one may overwrite an operand.
    stores = [
        *((use, stored(use[0])) for use in group.stores or ()),
        ((group.root, identity_map(group.root.shape)), result),
    ]
    for use, view in stores:
        writer.emit("store", view.dtype, [writer.line(use)], writer.seen(view, use[1]))
    details = tuple(writer.program), len(stores), result.shape
    nodes = [node for node, _ in reversed(group.members) if type(node.op) not in (ops.Reindex, ops.Constant)] or [
        group.root
    ]
    labels = tuple(dict.fromkeys(node.label for node in nodes))
    if group.matmul is not None:
        return Kernel("matmul", tuple(_product_views(writer.views)), labels, group.matmul.line, *details)
    views = _row_views(writer.views, group)
    return None if views is None else Kernel("rows", tuple(views), labels, nodes[-1].line, *details)


def copy_kernel(source: View, result: View, node: Node) -> Kernel:
    """Return the kernel that copies one view to another of the same shape."""
    program = (Instruction("load", source.dtype, (), 0), Instruction("store", source.dtype, (0,), 1))
    return Kernel(
        "rows", tuple(merged_views([source, result], range(len(source.shape)))), (node.label,), node.line, program
    )


class _Writer(Draft):
    def __init__(self, group: Group, stored: Callable[[Node], View]) -> None:
        super().__init__([stored(x) for x in group.matmul.inputs] if group.matmul else [])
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
        arguments = [self.line(operand) for operand in self.group.members[use]]
        self.lines[use] = self._write(node, index, arguments)

    def _write(self, node: Node, index: IndexMap, arguments: list[int]) -> int:
        match node.op:
            case ops.Reindex():
                return arguments[0]
            case ops.Check(fault=fault):
                buffer = Buffer("fault", 16, fault=fault, device=node.device)
                view = View(buffer, dtypes.int64, self.domain, (0,) * len(self.domain))
                return self.emit("check", node.dtype, arguments, view)
            case ops.Map(function):
                return self.emit(function.name, node.dtype, arguments)
            case ops.Constant(value):
                return self.constant(value, node.dtype)
            case ops.Reduce(kind):
                return self.emit(kind, node.dtype, arguments)
            case ops.Matmul():
                return self.emit("product", node.dtype)
            case ops.Iota(start):
                counter = View(Buffer("counter"), node.dtype, node.shape, (1,), start)
                return self.emit("counter", node.dtype, view=self.seen(counter, index))
            case ops.Gather(axis):
                data = self.stored(node.inputs[1])
                arguments += [self.constant(value, dtypes.int64) for value in (data.shape[axis], data.strides[axis])]
                first = self.seen(data, (*index[:axis], FIRST, *index[axis + 1 :]))
                return self.emit("gather", node.dtype, arguments, first)
        raise AssertionError(f"{node.op} cannot be part of a row program.")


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
