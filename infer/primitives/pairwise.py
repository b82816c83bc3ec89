"""Writes out a sum over a few coordinates, when its terms are made of arrays that are far smaller than it.

The distances between all pairs of particles are such a sum. As a reduction it would fill a few lanes of a vector, and
end its kernel. Written out, it is elementwise.
"""

import functools

from nkern.infer import dtypes
from nkern.infer.ir.local import LocalGraph, Node
from nkern.infer.ir.local_ops import Map, Reindex
from nkern.infer.primitives.scalar_ops import add

# The most terms in a sum, the most ops in a term, and the fewest sums.
_TERMS = 4
_OPS = 12
_LEAST = 2**10
# Each element of an array that the terms are made of is read at least so many times.
_READINGS = 16


def is_pairwise(x: Node, axis: int) -> bool:
    """Return whether the sum along an axis is worth writing out."""
    if x.device != "cpu" or x.dtype not in (dtypes.float32, dtypes.float64):
        return False
    if not 1 < x.shape[axis] <= _TERMS or x.size < _LEAST * x.shape[axis]:
        return False
    waiting = [x]
    computed: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if type(node.op) is Map and node.device == x.device and len(computed) < _OPS:
            waiting += [] if node in computed else node.inputs
            computed.add(node)
        elif not (isinstance(node.op, Reindex) and _READINGS * node.inputs[0].size <= x.size):
            return False
    return True


def written_out(graph: LocalGraph, x: Node, axis: int) -> Node:
    """Return that sum. As a reduction does, it starts from zero and adds in float64."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])

    @functools.cache
    def term(node: Node, position: int) -> Node:
        if type(node.op) is Map:
            return graph.add(node.op, [term(operand, position) for operand in node.inputs], shape, node.dtype)
        return graph.window(node, [position if each == axis else 0 for each in range(len(shape))], shape)

    total = graph.constant(0, dtypes.float64, shape)
    for position in range(x.shape[axis]):
        total = graph.map(add, [total, graph.cast(term(x, position), dtypes.float64)], dtypes.float64, shape)
    return total
