"""Decides which nodes share a kernel.

Nodes are visited from last to first. A node joins its consumers' kernel when they are all in one and all read it
at the same positions. Otherwise it is stored: by the first kernel that reads it if that can, or by one of its own.
Movement, constants and widening casts cost nothing, so they are repeated in every kernel that reads them.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nkern.infer.ir.local import Node
from nkern.infer.ir.local_ops import Assemble, Constant, Gather, Gelu, Input, Iota, Map, Matmul, Reduce, Reindex
from nkern.infer.ir.scalar import cast
from nkern.infer.ir.views import FIRST, IndexMap, identity_map
from nkern.infer.passes.spacing import Spacing
from nkern.infer.primitives.elementwise import imag, real
from nkern.infer.primitives.scalar_ops import add, multiply, negative, subtract

# Bounds the time to compile one kernel.
MAX_MEMBERS = 160
# Fewer elements than this may stay in the cache from one kernel to the next.
LARGE = 2**18
# A chain of up to so many of these ops is repeated rather than stored.
_REPEATED = 2
# Where there are no matmuls, as in a time loop, so many passes over memory are near. A running total over the steps
# would otherwise wait for the last, and keep every step's array.
_NEAR_PASSES = 12
_SIMPLE = frozenset([add, subtract, multiply, negative])

# A node, and the positions at which a kernel reads it.
Use = tuple[Node, IndexMap]


@dataclass(eq=False)
class Group:
    """The nodes of one kernel, each with the positions at which it is read.

    Attributes:
        position: where it runs, among the nodes.
        domain: the extents that the kernel iterates over: its result's, then any that it only reduces.
        inner: the axes of the domain that it reduces.
        matmul: the matrix multiplication of which the other members are the epilogue.
        members: what it computes, from last to first. What else they read is loaded.
        stores: the members that it stores besides its root, or None if it can store none.
    """

    root: Node
    position: int
    domain: list[int]
    inner: tuple[int, ...] = ()
    matmul: Node | None = None
    members: dict[Use, tuple[Use, ...]] = field(default_factory=dict)
    stores: list[Use] | None = None


# A kernel, and the positions at which it reads some node.
_Reader = tuple[Group, IndexMap]


class Fusion:
    """Groups `nodes`, which are in execution order, into kernels. Unless it `merges`, each has one op."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Node], merges: bool) -> None:
        # The kernels of which each node is the root, and the position at which each stored node is first needed.
        self.groups: dict[Node, list[Group]] = {}
        self.needed = dict.fromkeys(outputs, len(nodes))
        self._merges = merges
        self._facts = _Facts(nodes)
        # The inner dictionaries serve as ordered sets.
        self._readers: dict[Node, dict[_Reader, None]] = defaultdict(dict)
        for position in reversed(range(len(nodes))):
            self._visit(nodes[position], position)

    def _visit(self, node: Node, position: int) -> None:
        """Place a node, all of whose readers have been placed."""
        op = node.op
        readers = self._readers_on_its_device(node)
        if op.is_required or node.size == 0 or type(op) is Input:
            self._need([node], position)
        if op.communicates:
            self._need(node.inputs, position)
        is_shared = len(readers) > 1 and self._merges and node not in self.needed
        is_cheap = is_shared and (node in self._facts.cheap or self._is_term_of_stencils(node, readers))
        if node.size and (is_cheap or node in self._facts.free):
            for group, index in readers:
                self._join(node, group, index)
        elif readers and self._joins_first_reader(node, position, readers):
            return
        if node.size and node in self.needed:
            self._store(node, position)

    def _is_term_of_stencils(self, node: Node, readers: Sequence[_Reader]) -> bool:
        """Return whether a node is a few simple ops of two arrays, and each reader is a stencil of one of those.

        Such a kernel can load the other array in place of the node, and could not have overwritten either.
        """
        sources = self._facts.sources(node) if node.device == "cpu" else ()
        if len(sources) != 2 or any(math.prod(group.domain) > node.size for group, _ in readers):
            return False
        reads = [Counter(group for group, _ in self._readers.get(x, ())) for x in sources]
        return all(any(counts[group] > 1 for counts in reads) for group, _ in readers)

    def _readers_on_its_device(self, node: Node) -> list[_Reader]:
        """Return those in the order in which they run. A kernel on another device needs the node stored."""
        readers = []
        for reader in self._readers.pop(node, ()):
            group = reader[0]
            if group.root.device == node.device:
                readers.append(reader)
            else:
                self._need([node], group.position)
        if len(readers) > 1:
            readers.sort(key=lambda reader: reader[0].position)
        return readers

    def _joins_first_reader(self, node: Node, position: int, readers: Sequence[_Reader]) -> bool:
        """Let that kernel compute the node if it can, and store it too if anything later needs it."""
        group, index = readers[0]
        next_use = self.needed.get(node, math.inf)
        if len(readers) > 1:
            next_use = min(next_use, readers[1][0].position)
        is_stored = next_use < math.inf
        fits = self._merges and next_use > group.position and self._facts.fits(node, position, group, index, is_stored)
        if is_stored or not fits:
            self._need([node], group.position)
        if not fits:
            return False
        if is_stored and group.stores is not None:
            group.stores.append((node, index))
        self._join(node, group, index)
        return True

    def _store(self, node: Node, position: int) -> None:
        """Give a node the kernels that store it. An op that cannot fuse needs its operands stored instead."""
        op = node.op
        if op.is_fusible and not op.is_view:
            group = Group(node, position, list(node.shape), stores=[])
            self.groups[node] = [group]
            self._join(node, group, identity_map(node.shape))
        elif isinstance(op, Assemble):
            self.groups[node] = [Group(part, position, list(part.shape)) for part in node.inputs]
            for group in self.groups[node]:
                self._readers[group.root][group, identity_map(group.root.shape)] = None
        else:
            self._need(node.inputs, position)

    def _need(self, nodes: Iterable[Node], position: int) -> None:
        for node in nodes:
            if node not in self.needed or position < self.needed[node]:
                self.needed[node] = position

    def _join(self, node: Node, group: Group, index: IndexMap) -> None:
        operands = _enter(node, group, index)
        group.members[node, index] = operands
        for operand, positions in operands:
            self._readers[operand][group, positions] = None
        self._need(node.inputs[len(operands) :], group.position)


class _Facts:
    """What is known of each node from those before it."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        # The nodes that cost nothing to repeat.
        self.free = {node for node in nodes if node.op.is_fusible and _is_free(node)}
        # Those that are a few simple operations from one large operand or none, with how many. Repeating them costs
        # less than storing them.
        self.cheap: dict[Node, int] = {}
        # The reductions, and what is computed from them before they are broadcast again.
        self._statistics: set[Node] = set()
        self._broadcast_statistics: set[Node] = set()
        # The matmuls, and what could be in their epilogues.
        self._epilogues: set[Node] = set()
        # The node that each view is a view of.
        self._bases: dict[Node, Node] = {}
        # The elements of memory that a node keeps alive while it is wanted.
        self._sizes: dict[Node, int] = {}
        self._spacing = Spacing(node.op.is_heavy for node in nodes)
        self._passes = list(itertools.accumulate((node.passes for node in nodes), max))
        for node in nodes:
            self._note(node)

    def _note(self, node: Node) -> None:
        op = node.op
        self._bases[node] = self._bases[node.inputs[0]] if op.is_view else node
        if op.is_view or node in self.free or type(op) is Input:
            self._sizes[node] = self._sizes[node.inputs[0]] if node.inputs else 0
        else:
            self._sizes[node] = node.size
        match op:
            case Map():
                self._inherit(node)
                if op.function in _SIMPLE:
                    self._note_if_cheap(node)
            case Reindex():
                self._inherit(node)
                if node not in self._statistics and node.inputs[0] in self._statistics:
                    self._broadcast_statistics.add(node)
            case Reduce():
                self._statistics.add(node)
            case Matmul() if node.device == "cpu":
                self._epilogues.add(node)

    def _inherit(self, node: Node) -> None:
        """An elementwise node is a statistic, or in an epilogue, if an operand of its own size is."""
        operands = [x for x in node.inputs if x.size == node.size]
        if not self._statistics.isdisjoint(operands):
            self._statistics.add(node)
        if not self._epilogues.isdisjoint(operands) and self._broadcast_statistics.isdisjoint(operands):
            self._epilogues.add(node)

    def _note_if_cheap(self, node: Node) -> None:
        large = {self._bases[x] for x in node.inputs if self._bases[x].size >= node.size}
        if len(large) == 1:
            depth = self.cheap.get(large.pop(), 0) + 1
            if depth <= _REPEATED:
                self.cheap[node] = depth
        elif not large and node.device == "cpu":
            # Such as the differences of all pairs of particles.
            self.cheap[node] = 1

    def sources(self, node: Node) -> set[Node]:
        """Return the large arrays that a node is made of by a few simple ops. With no such op, it is itself."""
        found = set()
        waiting = [node]
        count = 0
        while waiting:
            x = waiting.pop()
            if type(x.op) is Map and x.op.function in _SIMPLE and count < _REPEATED:
                count += 1
                waiting += x.inputs
            elif self._bases[x].size >= node.size:
                found.add(self._bases[x])
        return found

    def fits(self, node: Node, position: int, group: Group, index: IndexMap, is_stored: bool) -> bool:
        """Return whether a kernel should compute a node that it reads at `index`, and perhaps store it too."""
        if not node.op.is_fusible or len(group.members) >= MAX_MEMBERS:
            return False
        # Joining a kernel puts a node off until that kernel runs, and it must not hold more memory for long.
        passes = self._passes[group.position] - self._passes[position]
        is_far = passes > _NEAR_PASSES or self._spacing.is_far(position, group.position)
        if is_far and sum(self._sizes[x] for x in set(node.inputs)) > node.size:
            return False
        if is_stored and not _can_store(node, group, index):
            return False
        if is_stored and node in self._epilogues and not _can_be_epilogue(group, node, index):
            return False
        match node.op:
            case Matmul():
                # On a GPU the node already holds all that cuBLASLt can do, apart from GELU.
                is_alone = group.root is node and not is_stored
                is_possible = node.device == "cpu" or is_alone or isinstance(group.root.op, Gelu)
                return is_possible and _can_be_epilogue(group, node, index)
            case Gelu():
                return False
            case Reduce() as op:
                return not group.matmul and _inner_axes(node, op, group, index) is not None
        # What is smaller than the domain would be computed many times over, unless it is once for each row.
        return node in self._statistics or node.size == 1 or node.size >= math.prod(group.domain)


def _can_be_epilogue(group: Group, node: Node, index: IndexMap) -> bool:
    """Return whether a kernel is elementwise, and visits a node's elements just as the node's own kernel would."""
    if group.inner or group.matmul:
        return False
    return node.shape == tuple(group.domain) and index == identity_map(node.shape)


def _can_store(node: Node, group: Group, index: IndexMap) -> bool:
    # A kernel that mainly reduces may have few threads, so it stores nothing large.
    if group.stores is None or node.size > group.root.size:
        return False
    # One number that a large kernel stored would tie that kernel to its place, before the number's other readers.
    if node.size == 1 and group.root.size >= LARGE:
        return False
    # The kernel must visit every element.
    return all(
        extent == 1 or (axis >= 0 and (start, step) == (0, 1) and group.domain[axis] == extent)
        for (axis, start, step), extent in zip(index, node.shape, strict=True)
    )


def _is_free(node: Node) -> bool:
    if not isinstance(node.op, Map):
        return isinstance(node.op, (Reindex, Constant, Iota))
    if node.op.function is not cast:
        return node.op.function in (real, imag)
    (x,) = node.inputs
    return node.dtype.itemsize > x.dtype.itemsize or node.device != x.device


def _inner_axes(node: Node, op: Reduce, group: Group, index: IndexMap) -> tuple[int, ...] | None:
    """Return the axes of the domain along which a reduction would run; new ones if it needs them."""
    extents = [node.inputs[0].shape[axis] for axis in op.axes]
    used = {axis for axis, _, _ in index}
    spare = tuple(axis for axis, extent in enumerate(group.domain) if extent != 1 and axis not in used)
    if not spare and not group.inner:
        return tuple(range(len(group.domain), len(group.domain) + len(extents)))
    if [group.domain[axis] for axis in spare] == extents and group.inner in ((), spare):
        return spare
    return None


def _enter(node: Node, group: Group, index: IndexMap) -> tuple[Use, ...]:
    """Adapt a kernel to a new member, and return the member's leading inputs, which it reads element by element.

    The rest it needs stored.
    """
    match node.op:
        case Map() | Gelu():
            return tuple([(x, index) for x in node.inputs])
        case Reindex() as op:
            composed = []
            for axis, start, step in op.index:
                outer, first, stride = index[axis] if axis >= 0 else FIRST
                composed.append((outer, start + step * first, step * stride))
            return ((node.inputs[0], tuple(composed)),)
        case Reduce() as op:
            (x,) = node.inputs
            group.inner = _inner_axes(node, op, group, index) or ()
            positions = list(index)
            for axis, inner in zip(op.axes, group.inner, strict=True):
                positions[axis] = (inner, 0, 1)
                if inner >= len(group.domain):
                    group.domain.append(x.shape[axis])
            return ((x, tuple(positions)),)
        case Gather():
            return ((node.inputs[0], index),)
        case Matmul():
            group.matmul = node
    return ()
