"""Decides which nodes share a kernel.

Nodes are visited from last to first. A node joins its consumers' kernel when they are all in one and all read it
at the same positions. Otherwise it is stored: by the first kernel that reads it if that can, or by one of its own.
Movement, constants and widening casts cost nothing, so they are repeated in every kernel that reads them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nkern.infer.ir.local import IndexMap, Node
from nkern.infer.passes.spacing import Spacing

# Bounds the time to compile one kernel.
MAX_MEMBERS = 160
_REPEATED = 2
# Fewer elements than this may stay in the cache from one kernel to the next.
LARGE = 2**18

MOVES = ("reindex", "reshape", "shift")
COLLECTIVES = ("all_reduce", "reduce_scatter", "exchange", "team")
_FUSIBLE = ("map", "reindex", "constant", "iota", "gather", "reduce", "matmul")

Use = tuple[Node, IndexMap]


@dataclass(eq=False)
class Group:
    """The nodes of one kernel, each with the positions at which it is read.

    Attributes:
        position: where it runs, among the nodes.
        domain: the extents that the kernel iterates over: its result's, then any that it only reduces.
        inner: the axes of the domain that it reduces.
        members: what it computes, from last to first. What else they read is loaded.
        stores: the members that it stores besides its root, or None if it can store none.
    """

    root: Node
    position: int
    domain: list[int]
    inner: tuple[int, ...] = ()
    product: Node | None = None
    members: dict[Use, tuple[Use, ...]] = field(default_factory=dict)
    stores: list[Use] | None = None


@dataclass
class Fusion:
    """The kernels of which each node is the root, and the position at which each stored node is first needed."""

    groups: dict[Node, list[Group]] = field(default_factory=dict)
    needed: dict[Node, int] = field(default_factory=dict)


def identity(node: Node) -> IndexMap:
    """Return the positions at which a node's own kernel computes it."""
    return tuple((-1, 0, 0) if extent == 1 else (axis, 0, 1) for axis, extent in enumerate(node.shape))


def fuse(nodes: Sequence[Node], outputs: Iterable[Node], merges: bool = True) -> Fusion:
    """Group `nodes`, which are in execution order, into kernels. Unless it `merges`, each has one op."""
    fusion = Fusion(needed=dict.fromkeys(outputs, len(nodes)))
    readers: dict[Node, dict[tuple[Group, IndexMap], None]] = defaultdict(dict)
    facts = _Facts(nodes)

    def need(stored: Iterable[Node], position: int) -> None:
        for node in stored:
            fusion.needed[node] = min(fusion.needed.get(node, position), position)

    def join(node: Node, group: Group, index: IndexMap) -> None:
        group.members[node, index] = operands = _operands(node, group, index)
        for operand, positions in operands:
            readers[operand][group, positions] = None
        need(node.inputs[len(operands) :], group.position)

    for position, node in reversed(list(enumerate(nodes))):
        uses = sorted(readers.pop(node, ()), key=lambda use: use[0].position)
        if elsewhere := [group.position for group, _ in uses if group.root.device != node.device]:
            need([node], elsewhere[0])
            uses = [use for use in uses if use[0].root.device == node.device]
        if node.op in COLLECTIVES or node.op == "input" or node.size == 0 or node.attributes.get("required"):
            # Other ranks count on a collective or a check, whether or not this one needs the result.
            need([node, *node.inputs] if node.op in COLLECTIVES else [node], position)
        if (
            uses
            and node.size
            and (_is_free(node) or (merges and len(uses) > 1 and node in facts.cheap and node not in fusion.needed))
        ):
            for group, index in uses:
                join(node, group, index)
        elif uses:
            (group, index), *others = uses
            later = [fusion.needed.get(node, math.inf), *(other.position for other, _ in others)]
            is_stored = min(later) < math.inf
            fits = merges and min(later) > group.position and facts.fits(node, position, group, index, is_stored)
            if is_stored or not fits:
                need([node], group.position)
            if fits:
                if is_stored and group.stores is not None:
                    group.stores.append((node, index))
                join(node, group, index)
                continue
        if node not in fusion.needed or node.size == 0:
            continue
        if node.op == "assemble":
            fusion.groups[node] = [Group(part, position, list(part.shape)) for part in node.inputs]
            for group in fusion.groups[node]:
                readers[group.root][group, identity(group.root)] = None
        elif node.op in _FUSIBLE and node.op not in MOVES:
            fusion.groups[node] = [group := Group(node, position, list(node.shape), stores=[])]
            join(node, group, identity(node))
        else:
            need(node.inputs, position)
    return fusion


class _Facts:
    """What is known of each node from those before it.

    Attributes:
        cheap: nodes that are a few simple operations from one large operand, with how many. Repeating those costs
            less than storing the node beside that operand.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        # The reductions and what is computed from them before they are broadcast again; and those broadcasts.
        self._statistics, spread = set[Node](), set[Node]()
        # The products, and what could be in their epilogues.
        self._epilogues: set[Node] = set()
        # The elements of memory that a node keeps alive while it is wanted.
        self._sizes: dict[Node, int] = {}
        self.cheap: dict[Node, int] = {}
        bases: dict[Node, Node] = {}
        self._spacing = Spacing(node.op in ("matmul", "attention", "attention_gradient") for node in nodes)
        for node in nodes:
            same = [x for x in node.inputs if x.size == node.size] if node.op in ("map", "reindex") else []
            if node.op == "reduce" or not self._statistics.isdisjoint(same):
                self._statistics.add(node)
            elif node.op == "reindex" and node.inputs[0] in self._statistics:
                spread.add(node)
            if (node.op, node.device) == ("matmul", "cpu") or (
                not self._epilogues.isdisjoint(same) and spread.isdisjoint(same)
            ):
                self._epilogues.add(node)
            bases[node] = bases[node.inputs[0]] if node.op in MOVES else node
            if node.attributes.get("function") in ("add", "subtract", "multiply", "negative"):
                large = {bases[x] for x in node.inputs if bases[x].size >= node.size}
                if len(large) == 1 and (depth := self.cheap.get(large.pop(), 0)) < _REPEATED:
                    self.cheap[node] = depth + 1
            is_view = node.op in MOVES or _is_free(node) or node.op == "input"
            self._sizes[node] = sum(self._sizes[x] for x in node.inputs) if is_view else node.size

    def fits(self, node: Node, position: int, group: Group, index: IndexMap, is_stored: bool) -> bool:
        """Return whether a kernel should compute a node that it reads at `index`, and perhaps store it too."""
        if node.op not in _FUSIBLE or len(group.members) >= MAX_MEMBERS:
            return False
        # Joining a kernel puts a node off until that kernel runs, and it must not hold more memory for long.
        if self._spacing.is_far(position, group.position) and sum(self._sizes[x] for x in set(node.inputs)) > node.size:
            return False
        ends_product = not (group.inner or group.product) and node.shape == tuple(group.domain)
        ends_product &= index == identity(node)
        if is_stored and not (_can_store(node, group, index) and (ends_product or node not in self._epilogues)):
            return False
        if node.op == "matmul":
            # cuBLAS has no epilogue but to round.
            is_rounding = len(group.members) == 1 and group.root.attributes.get("function") == "cast" and not is_stored
            return ends_product and (node.device == "cpu" or is_rounding)
        if node.op == "reduce":
            return not group.product and _inner_axes(node, group, index) is not None
        # What is smaller than the domain would be computed many times over, unless it is once for each row.
        return node in self._statistics or node.size == 1 or node.size >= math.prod(group.domain)


def _can_store(node: Node, group: Group, index: IndexMap) -> bool:
    """The kernel must visit every element. One that mainly reduces may have few threads, so it stores nothing large."""
    runs = [(entry, extent) for entry, extent in zip(index, node.shape, strict=True) if extent != 1]
    covers = all(axis >= 0 and (start, step, group.domain[axis]) == (0, 1, n) for (axis, start, step), n in runs)
    # One number that a large kernel stored would tie that kernel to its place, before the number's other readers.
    is_tie = node.size == 1 and group.root.size >= LARGE
    return covers and group.stores is not None and node.size <= group.root.size and not is_tie


def _is_free(node: Node) -> bool:
    if node.op == "map":
        x = node.inputs[0]
        if node.attributes["function"] in ("real", "imag"):
            return True
        return node.attributes["function"] == "cast" and (
            node.dtype.itemsize > x.dtype.itemsize or node.device != x.device
        )
    return node.op in ("reindex", "constant", "iota")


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
