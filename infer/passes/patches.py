"""Computes on a piecewise array one patch at a time, so that it is never copied together first.

A shard with its neighbours' edges, a padded array and a rolled one are each one large patch and some thin ones.
An elementwise op of such nodes is piecewise too. So a stencil reads its operand in place, and writes its result once.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from nkern.infer.arguments import Shape
from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.ir.local_ops import Assemble, Check, Constant, Input, Map, Reindex, Routine
from nkern.infer.ir.views import FIRST, IndexMap, identity_map
from nkern.infer.layout.spec import Region
from nkern.infer.layout.traffic import intersection

# A piecewise array is worth more kernels if one patch has this many elements, and this share of them all.
LEAST = 2**13
_SHARE = 0.75
# The most patches of a node, and the most ops between it and what is stored.
_PATCHES = 27
_DEPTH = 48
# A node is computed patch by patch only if its readers then compute each element at most so many times on average.
_REPEATS = 1.25
# An array is kept for the next step of a stencil to overwrite, if that comes within so many nodes.
_SOON = 128


def by_patches(nodes: list[Node], outputs: Sequence[Node | None], donated: Collection[int]) -> list[Node]:
    """Return the nodes, rewritten in place, and those that they then need. Fusion drops those that are dead."""
    assemblies = [node for node in nodes if node.size >= LEAST and isinstance(node.op, Assemble)]
    if not assemblies:
        return nodes
    patches = _Patches(nodes, outputs, assemblies, donated)
    for node in nodes:
        patches.visit(node)
        patches.graph.nodes.append(node)
    return patches.graph.nodes


def _whole(node: Node) -> Region:
    return tuple((0, extent) for extent in node.shape)


def _corner(box: Region) -> Shape:
    return tuple(low for low, _ in box)


def _parts(node: Node) -> list[Part]:
    assert isinstance(node.op, Assemble)
    return [Part(x, *place) for x, place in zip(node.inputs, node.op.places, strict=True)]


def _is_update(node: Node) -> bool:
    return isinstance(node.op, Assemble) and not node.op.is_piecewise and len(node.inputs) == 2


def _is_framed(node: Node, is_stored: Callable[[Node], bool]) -> bool:
    """Return whether a node replaces most of a base with what it computes from that base, or the base is constant.

    In place, the new part would need memory of its own and a second copy. Copying the frame around it is cheaper.
    """
    if not _is_update(node):
        return False
    base, part = _parts(node)
    if part.shifts or set(part.steps) != {1} or base.value.size != node.size or part.value.size < _SHARE * node.size:
        return False
    source = base.value
    while isinstance(source.op, Reindex):
        source = source.inputs[0]
    return isinstance(source.op, Constant) or source in _read_elsewhere(part, base.value, is_stored)


def _read_elsewhere(part: Part, base: Node, is_stored: Callable[[Node], bool]) -> set[Node]:
    """Return what a part is computed from, leaving out a base that is read just where the part is then written."""
    place = tuple(FIRST if extent == 1 else (axis, part.starts[axis], 1) for axis, extent in enumerate(base.shape))
    waiting = [(part.value, True)]
    seen: set[Node] = set()
    while waiting and len(seen) < 4 * _DEPTH:
        x, is_aligned = waiting.pop()
        is_in_place = is_aligned and isinstance(x.op, Reindex) and x.op.index == place and x.inputs[0] is base
        if x in seen or is_in_place:
            continue
        seen.add(x)
        if isinstance(x.op, Map | Reindex | Assemble) and not is_stored(x):
            stays_aligned = is_aligned and isinstance(x.op, Map)
            waiting += [(operand, stays_aligned) for operand in x.inputs]
    return seen


def _frame(outer: Region, inner: Region) -> Iterator[Region]:
    """Give boxes that together are what one box has beyond another."""
    for axis, ((low, high), (start, stop)) in enumerate(zip(outer, inner, strict=True)):
        for side in ((low, start), (stop, high)):
            if side[0] < side[1]:
                yield (*inner[:axis], side, *outer[axis + 1 :])


def _box(part: Part) -> Region:
    return tuple((start, start + extent) for start, extent in zip(part.starts, part.value.shape, strict=True))


def _moved(box: Region, starts: Sequence[int], sign: int) -> Region:
    return tuple((low + sign * start, high + sign * start) for (low, high), start in zip(box, starts, strict=True))


def _source(index: IndexMap, box: Region) -> Region:
    """Return the part of an operand that a box reads through an index map."""
    bounds = []
    for axis, start, step in index:
        first = last = start
        if axis >= 0:
            low, high = box[axis]
            first += step * low
            last += step * (high - 1)
        bounds.append((min(first, last), max(first, last) + 1))
    return tuple(bounds)


def _readers(index: IndexMap, box: Region, source: Region) -> Region | None:
    """Return the part of a box that reads within `source` through an index map."""
    found = list(box)
    for (axis, start, step), (low, high) in zip(index, source, strict=True):
        if axis >= 0 and step:
            first, last = (low, high - 1) if step > 0 else (high - 1, low)
            found[axis] = (-((start - first) // step), (last - start) // step + 1)
    return intersection(tuple(found), box)


class _Patches:
    """An open node is never stored: each reader makes the patches of it that it needs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Node | None],
        assemblies: Sequence[Node],
        donated: Collection[int],
    ) -> None:
        self.graph = LocalGraph()
        self._donated = donated
        # Each open node's depth, and those of them that compute nothing.
        self._open: dict[Node, int] = {}
        self._views: set[Node] = set()
        # The depth of each op that has no patches and one reader, which can compute it by its own patches.
        self._plain: dict[Node, int] = {}
        self._outputs = {node for node in outputs if node}
        self._stored = set(self._outputs)
        self._positions = {node: at for at, node in enumerate(nodes)}
        self._last_readers = {x: at for at, node in enumerate(nodes) for x in node.inputs}
        counts = itertools.accumulate(int(isinstance(node.op, Routine)) for node in nodes)
        self._routines_before = dict(zip(nodes, counts, strict=True))
        # How many of each node's elements are read, counting repeats.
        self._reads: Counter[Node] = Counter()
        # For each node, the last op of each chain of elementwise ops that reads it.
        self._ends: dict[Node, set[Node]] = defaultdict(set)
        for node in reversed(nodes):
            if node.op.is_required:
                self._stored.add(node)
            if node in self._stored or self._reads[node]:
                self._note_reads(node)
        self._framed: set[Node] = set()
        # The base and the new part of each update, as it was written.
        self._updates = {node: _parts(node) for node in assemblies if _is_update(node)}
        for node in assemblies:
            if _is_framed(node, self._will_be_stored) and not self._use_older_base(node):
                self._framed.add(node)
        self._cells = functools.cache(self._find_cells)
        self._at = functools.cache(self._make)

    def _will_be_stored(self, node: Node) -> bool:
        """Return whether a node is in memory when its readers run, so that they do not read its operands."""
        if isinstance(node.op, Assemble) and not node.op.is_piecewise:
            return node not in self._framed or self._reads[node] > _REPEATS * node.size
        return node in self._stored

    def _use_older_base(self, node: Node) -> bool:
        """Let an update that replaces the last one's part start from that one's base, and return whether it can.

        The steps of a stencil then alternate between two arrays, which already have the same frame.
        """
        last, part = node.inputs
        if last not in self._updates or not self._will_be_stored(last):
            return False
        base, replaced = self._updates[last]
        older = base.value
        own = _parts(node)[1]
        if older.shape != node.shape or replaced.place != own.place or replaced.value.shape != part.shape:
            return False
        # Anything else that reads the older array would stop the update from being in place.
        is_free = self._last_readers[older] <= self._positions[last] and older not in self._outputs
        is_soon = self._positions[node] - self._positions[last] <= _SOON
        if not (is_free and is_soon and self._can_be_overwritten(older)):
            return False
        if older in _read_elsewhere(own, last, self._will_be_stored):
            return False
        node.inputs = (older, part)
        self._reads[older] += node.size
        return True

    def _can_be_overwritten(self, node: Node) -> bool:
        if isinstance(node.op, Input):
            return node.op.index in self._donated
        return isinstance(node.op, Assemble) and self._will_be_stored(node)

    def _note_reads(self, node: Node) -> None:
        if type(node.op) is Reindex:
            self._ends[node.inputs[0]].add(node)
            self._reads[node.inputs[0]] += self._reads[node] + (node.size if node in self._stored else 0)
            return
        if type(node.op) not in (Map, Assemble):
            self._stored.update(node.inputs)
        # Ops that lead only to one other, element by element, share a kernel and so read an operand once between them.
        ends = self._ends.get(node, ())
        is_fused = type(node.op) is Map and node not in self._stored and len(ends) == 1
        end = next(iter(ends)) if is_fused else None
        if end is None or type(end.op) is not Map:
            end = node
        for x in set(node.inputs):
            # Putting `x` off past a routine would keep all its operands in memory beside the routine's arrays.
            is_far = self._routines_before[x] != self._routines_before[end]
            if is_far or end not in self._ends[x]:
                self._ends[x].add(end)
                self._reads[x] += x.size

    def visit(self, node: Node) -> None:
        """Leave a node open, or make it of its patches."""
        if not node.size or not (node in self._stored or self._reads[node]):
            return
        self.graph.label = node.label
        self.graph.line = node.line
        self.graph.device = node.device
        if node in self._framed:
            self._add_frame(node)
        depth = max([self._open.get(x, 0) for x in node.inputs], default=0)
        match node.op:
            case Assemble(is_piecewise=is_piecewise):
                is_lopsided = is_piecewise and max(x.size for x in node.inputs) >= max(LEAST, _SHARE * node.size)
                is_open = is_lopsided and self._leave_open(node, depth)
                if depth and not is_open:
                    self._become(node, [cut for part in _parts(node) for cut in self._cut(part)], is_piecewise)
            case _ if depth:
                if not self._leave_open(node, depth):
                    cells = self._find_cells(node, _whole(node), True)
                    self._become(node, [Part.at(self._make(node, box, True), _corner(box)) for box in cells], True)
            case Map() if node not in self._stored and self._reads[node] <= node.size:
                self._plain[node] = 1 + max(self._plain.get(x, 0) for x in node.inputs)

    def _leave_open(self, node: Node, depth: int) -> bool:
        """Mark a node as open if it may be, and return whether it is."""
        if node in self._stored or depth >= _DEPTH:
            return False
        is_view = not isinstance(node.op, Map) and all(x in self._views or x not in self._open for x in node.inputs)
        if isinstance(node.op, Assemble) and max(node.inputs, key=lambda x: x.size) in self._plain:
            # Its large patch has to be stored somewhere, and in its place its readers need no patches at all.
            is_view = False
        if not is_view and self._reads[node] > _REPEATS * node.size:
            return False
        if len(self._find_cells(node, _whole(node), True)) > _PATCHES:
            return False
        self._open[node] = depth + 1
        if is_view:
            self._views.add(node)
        return True

    def _add_frame(self, node: Node) -> None:
        """Make an update piecewise: its new part, and strips of its base around that."""
        base, part = _parts(node)
        strips = [
            Part.at(self._at(base.value, cell), _corner(cell))
            for box in _frame(_whole(node), _box(part))
            for cell in self._cells(base.value, box)
        ]
        self._become(node, [part, *strips], True)

    def _cut(self, part: Part) -> Iterator[Part]:
        for box in self._cells(part.value, _whole(part.value)):
            starts = (start + step * low for start, step, (low, _) in zip(part.starts, part.steps, box, strict=True))
            yield Part(self._at(part.value, box), tuple(starts), part.steps, part.shifts)

    def _become(self, node: Node, parts: Sequence[Part], is_piecewise: bool) -> None:
        node.inputs = tuple(part.value for part in parts)
        if is_piecewise and len(parts) == 1:
            # As a view it can still fuse with what reads it.
            node.op = Reindex(identity_map(node.shape))
        else:
            node.op = Assemble(tuple(part.place for part in parts), is_piecewise)

    def _find_cells(self, node: Node, box: Region, is_open: bool = False) -> list[Region]:
        """Cut a box where the node's patches meet."""
        if not is_open and node not in self._open:
            return [box]
        cells: list[Region] = []
        match node.op:
            case Reindex(index):
                for source in self._cells(node.inputs[0], _source(index, box)):
                    # The one cell of a 0-d reader is the empty tuple.
                    if (cell := _readers(index, box, source)) is not None:
                        cells.append(cell)
            case Assemble():
                for part in _parts(node):
                    if overlap := intersection(_box(part), box):
                        inner = self._cells(part.value, _moved(overlap, part.starts, -1))
                        cells += [_moved(cell, part.starts, 1) for cell in inner]
            case _:
                cells = [box]
                for x in node.inputs:
                    cells = [cell for coarse in cells for cell in self._cells(x, coarse)]
        return cells

    def _make(self, node: Node, box: Region, is_open: bool = False) -> Node:
        """Return a box of a node, which lies in one of its patches."""
        shape = tuple(high - low for low, high in box)
        is_plain = self._plain.get(node, math.inf) <= _DEPTH and not isinstance(node.op, Check)
        if not (is_open or node in self._open or (is_plain and shape != node.shape)):
            return self.graph.window(node, _corner(box), shape)
        match node.op:
            case Assemble():
                part = next(part for part in _parts(node) if intersection(_box(part), box))
                return self._at(part.value, _moved(box, part.starts, -1))
            case Reindex(index):
                source = _source(index, box)
                moved = []
                for (axis, start, step), low in zip(index, _corner(source), strict=True):
                    first = start if axis < 0 else start + step * box[axis][0]
                    moved.append((axis, first - low, step))
                return self.graph.reindex(self._at(node.inputs[0], source), moved, shape)
        patch = self.graph.add(node.op, [self._at(x, box) for x in node.inputs], shape, node.dtype)
        patch.label = node.label
        patch.line = node.line
        patch.device = node.device
        return patch
