"""Decides which nodes share a kernel.

Nodes are visited from last to first. A node joins its consumers' kernel when they are all in one and all read it
at the same positions; otherwise it is stored, and starts a kernel of its own. Movement, constants and widening
casts cost nothing, so they are repeated in every kernel that reads them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nkern.infer.ops.local import IndexMap, Node

# Bounds the time to compile one kernel.
MAX_MEMBERS = 160

MOVES = ("reindex", "reshape", "shift")
COLLECTIVES = ("all_reduce", "exchange")
_FUSIBLE = ("map", "reindex", "constant", "iota", "gather", "reduce", "matmul")

Use = tuple[Node, IndexMap]


@dataclass(eq=False)
class Group:
    """The nodes of one kernel, each with the positions at which it is read.

    Attributes:
        domain: the extents that the kernel iterates over: its result's, then any that it only reduces.
        inner: the axes of the domain that it reduces.
        members: what it computes, from last to first. What else they read is loaded.
    """

    root: Node
    domain: list[int]
    inner: tuple[int, ...] = ()
    product: Node | None = None
    members: dict[Use, tuple[Use, ...]] = field(default_factory=dict)


@dataclass
class Fusion:
    """The kernels that store each node, and the nodes whose contents are needed in memory."""

    groups: dict[Node, list[Group]] = field(default_factory=dict)
    needed: set[Node] = field(default_factory=set)


def identity(node: Node) -> IndexMap:
    """Return the positions at which a node's own kernel computes it."""
    return tuple((-1, 0, 0) if extent == 1 else (axis, 0, 1) for axis, extent in enumerate(node.shape))


def fuse(nodes: Sequence[Node], outputs: Iterable[Node]) -> Fusion:
    """Group `nodes`, which are in execution order, into kernels."""
    fusion = Fusion(needed=set(outputs))
    readers: dict[Node, dict[tuple[Group, IndexMap], None]] = defaultdict(dict)
    statistics = _statistics(nodes)

    def join(node: Node, group: Group, index: IndexMap) -> None:
        group.members[node, index] = operands = _operands(node, group, index)
        for operand, positions in operands:
            readers[operand][group, positions] = None
        fusion.needed.update(node.inputs[len(operands) :])

    for node in reversed(nodes):
        uses = list(readers.pop(node, ()))
        if node.attributes.get("required"):
            fusion.needed.add(node)
        if node.op in COLLECTIVES:
            # Other ranks count on it, whether or not this one needs the result.
            fusion.needed.update([node, *node.inputs])
        elif node.size == 0 or node.op == "input":
            fusion.needed.add(node)
        elif uses and (_is_free(node) or (node not in fusion.needed and _fits(node, uses, node in statistics))):
            for group, index in uses:
                join(node, group, index)
        elif uses:
            fusion.needed.add(node)
        if node not in fusion.needed or node.size == 0:
            continue
        if node.op == "assemble":
            fusion.groups[node] = [Group(part, list(part.shape)) for part in node.inputs]
            for group in fusion.groups[node]:
                readers[group.root][group, identity(group.root)] = None
        elif node.op in _FUSIBLE and node.op not in MOVES:
            fusion.groups[node] = [group := Group(node, list(node.shape))]
            join(node, group, identity(node))
        else:
            fusion.needed.update(node.inputs)
    return fusion


def _statistics(nodes: Sequence[Node]) -> set[Node]:
    """Return the reductions and what is computed from them before they are broadcast again."""
    found: set[Node] = set()
    for node in nodes:
        follows = node.op in ("map", "reindex") and any(x in found and x.size == node.size for x in node.inputs)
        if follows or node.op == "reduce":
            found.add(node)
    return found


def _is_free(node: Node) -> bool:
    if node.op == "map":
        return node.attributes["function"] == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
    return node.op in ("reindex", "constant", "iota")


def _fits(node: Node, uses: Sequence[tuple[Group, IndexMap]], is_statistic: bool) -> bool:
    if len(uses) > 1 or node.op not in _FUSIBLE:
        return False
    ((group, index),) = uses
    if len(group.members) >= MAX_MEMBERS:
        return False
    if node.op == "matmul":
        return not group.inner and not group.product and node.shape == tuple(group.domain) and index == identity(node)
    if node.op == "reduce":
        return not group.product and _inner_axes(node, group, index) is not None
    # What is smaller than the domain would be computed many times over, unless it is once for each row.
    return is_statistic or node.size == 1 or node.size >= math.prod(group.domain)


def _inner_axes(node: Node, group: Group, index: IndexMap) -> tuple[int, ...] | None:
    """Return the axes of the domain along which a reduction would run; new ones if it needs them."""
    extents = [node.inputs[0].shape[axis] for axis in node.attributes["axes"]]
    used = {axis for axis, _, _ in index}
    spare = tuple(axis for axis, extent in enumerate(group.domain) if extent != 1 and axis not in used)
    if not spare and not group.inner:
        return tuple(range(len(group.domain), len(group.domain) + len(extents)))
    return spare if [group.domain[axis] for axis in spare] == extents and group.inner in ((), spare) else None


def _operands(node: Node, group: Group, index: IndexMap) -> tuple[Use, ...]:
    """Return the leading inputs of a node that its kernel reads element by element. The rest it needs stored."""
    if node.op == "matmul":
        group.product = node
        return ()
    if node.op == "reindex":
        composed = []
        for axis, start, step in node.attributes["index"]:
            outer, first, stride = index[axis] if axis >= 0 else (-1, 0, 0)
            composed.append((outer, start + step * first, step * stride))
        return ((node.inputs[0], tuple(composed)),)
    if node.op == "reduce":
        group.inner = _inner_axes(node, group, index) or ()
        along = dict(zip(node.attributes["axes"], group.inner, strict=True))
        group.domain += [node.inputs[0].shape[axis] for axis, inner in along.items() if inner >= len(group.domain)]
        return ((node.inputs[0], tuple((along[a], 0, 1) if a in along else entry for a, entry in enumerate(index))),)
    return tuple((x, index) for x in node.inputs[: 1 if node.op == "gather" else None])
