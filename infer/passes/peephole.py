"""Replaces single nodes of a CPU's graph by cheaper ones that give the same bits."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.local import LocalGraph, Node
from nkern.infer.ir.local_ops import Assemble, Constant, Map, Place, Reindex
from nkern.infer.ir.views import FIRST, IndexMap
from nkern.infer.primitives.scalar_ops import divide, multiply

# Within this, a power of two and its inverse are both normal in float32.
_FARTHEST_EXPONENT = 126
# The most updates that are made one join.
_MOST_PARTS = 32
_PRODUCT = Map(multiply)


def cheapened(nodes: list[Node], outputs: Sequence[Node | None]) -> list[Node]:
    """Return the nodes, rewritten in place, and those that they then need. Fusion drops those that are dead."""
    graph = LocalGraph()
    # A result has to hold each of its elements once.
    returned = {view for node in outputs if node for view in _views_behind(node)}
    readers = Counter([x for node in nodes for x in node.inputs] + [x for x in outputs if x])
    for node in nodes:
        op = node.op
        if node.device == "cpu" and node.size:
            if type(op) is Map and op.function is divide:
                _multiply_instead(graph, node)
            elif type(op) is Reindex and node not in returned:
                _read_part_instead(node, op.index)
            elif type(op) is Assemble:
                _join_instead(node, readers)
        graph.nodes.append(node)
    return graph.nodes


def _views_behind(node: Node) -> Iterator[Node]:
    while node.op.is_view:
        yield node
        node = node.inputs[0]


def _base(node: Node) -> Node:
    while type(node.op) is Reindex:
        node = node.inputs[0]
    return node


def _multiply_instead(graph: LocalGraph, node: Node) -> None:
    """A divisor that is a power of two has an exact inverse."""
    x, divisor = node.inputs
    constant = _base(divisor).op
    if not isinstance(constant, Constant) or node.dtype not in (dtypes.float32, dtypes.float64):
        return
    fraction, exponent = math.frexp(constant.value.real)
    if abs(fraction) == 0.5 and abs(exponent) < _FARTHEST_EXPONENT:
        graph.label = node.label
        graph.line = node.line
        node.op = _PRODUCT
        node.inputs = (x, graph.constant(1 / constant.value.real, node.dtype, node.shape))


def _read_part_instead(node: Node, index: IndexMap) -> None:
    """A view within one broadcast part of a joined array, as a coordinate of `mgrid` is, needs no such array."""
    (whole,) = node.inputs
    if not isinstance(whole.op, Assemble) or not whole.op.is_piecewise:
        return
    # The first and the last position that is read along each axis.
    ends = [(start, start + step * (node.shape[axis] - 1) if axis >= 0 else start) for axis, start, step in index]
    for part, place in zip(whole.inputs, whole.op.places, strict=True):
        bounds = zip(ends, place.starts, part.shape, strict=True)
        if all(low <= min(pair) and max(pair) < low + extent for pair, low, extent in bounds):
            if _base(part).size < part.size:
                entries = zip(index, place.starts, part.shape, strict=True)
                moved = [(axis, start - low, step) if n > 1 else FIRST for (axis, start, step), low, n in entries]
                node.op = Reindex(tuple(moved))
                node.inputs = (part,)
            return


def _join_instead(node: Node, readers: Counter[Node]) -> None:
    """A new array whose slabs are all assigned before it is read need not be filled first."""
    parts: list[tuple[Node, Place]] = []
    base = node
    while _is_plain_update(base, node.shape) and len(parts) < _MOST_PARTS and (base is node or readers[base] == 1):
        assert isinstance(base.op, Assemble)
        parts.insert(0, (base.inputs[1], base.op.places[1]))
        base = base.inputs[0]
    if len(parts) > 1 and type(_base(base).op) is Constant and _are_slabs(parts, node.shape):
        node.op = Assemble(tuple(place for _, place in parts), True)
        node.inputs = tuple(part for part, _ in parts)


def _is_plain_update(node: Node, shape: Shape) -> bool:
    op = node.op
    if not isinstance(op, Assemble) or op.is_piecewise or len(node.inputs) != 2 or node.inputs[0].shape != shape:
        return False
    return node.shape == shape and not op.places[1].shifts and set(op.places[1].steps) == {1}


def _are_slabs(parts: Sequence[tuple[Node, Place]], shape: Shape) -> bool:
    """Return whether some parts cut an array along one axis, with no gap or overlap."""
    axes = {axis for part, _ in parts for axis, extent in enumerate(part.shape) if extent != shape[axis]}
    if len(axes) != 1:
        return False
    (axis,) = axes
    spans = sorted((place.starts[axis], place.starts[axis] + part.shape[axis]) for part, place in parts)
    return [*(start for start, _ in spans), shape[axis]] == [0, *(stop for _, stop in spans)]
