"""Replaces single nodes of a CPU's graph by cheaper ones that give the same bits."""

import math
from collections.abc import Iterator, Sequence

from nkern.infer import dtypes
from nkern.infer.ir.local import LocalGraph, Node
from nkern.infer.ir.local_ops import Assemble, Constant, Map, Reindex
from nkern.infer.ir.views import FIRST, IndexMap
from nkern.infer.primitives.scalar_ops import divide, multiply

# Within this, a power of two and its inverse are both normal in float32.
_FARTHEST_EXPONENT = 126
_PRODUCT = Map(multiply)


def cheapened(nodes: list[Node], outputs: Sequence[Node | None]) -> list[Node]:
    """Return the nodes, rewritten in place, and those that they then need. Fusion drops those that are dead."""
    graph = LocalGraph()
    # A result has to hold each of its elements once.
    returned = {view for node in outputs if node for view in _views_behind(node)}
    for node in nodes:
        op = node.op
        if node.device == "cpu" and node.size:
            if type(op) is Map and op.function is divide:
                _multiply_instead(graph, node)
            elif type(op) is Reindex and node not in returned:
                _read_part_instead(node, op.index)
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
