"""Computes on a patchwork one patch at a time, so that it is never copied together first.

A shard with its neighbours' edges, a padded array and a rolled one are each one large patch and some thin ones.
An elementwise op of such nodes is a patchwork too. So a stencil reads its operand in place, and writes its result once.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.layout.spec import Region
from nkern.infer.layout.traffic import intersection
from nkern.infer.passes.fusion import COLLECTIVES, identity

# A patchwork is worth more kernels if one patch has this many elements, and this share of them all.
LEAST, _SHARE = 2**13, 0.75
# The most patches of a node, and the most ops between it and what is stored.
_PATCHES, _DEPTH = 27, 48


def by_patches(nodes: list[Node], outputs: Sequence[Node | None]) -> list[Node]:
    """Return the nodes, rewritten in place, and those that they then need. Fusion drops those that are dead."""
    if not any(node.op == "assemble" and node.size >= LEAST for node in nodes):
        return nodes
    patches = _Patches(nodes, outputs)
    for node in nodes:
        patches.visit(node)
        patches.graph.nodes.append(node)
    return patches.graph.nodes


def _whole(node: Node) -> Region:
    return tuple((0, extent) for extent in node.shape)


def _parts(node: Node) -> list[Part]:
    return [Part(x, *place) for x, place in zip(node.inputs, node.attributes["places"], strict=True)]


def _is_framed(node: Node, stored: set[Node]) -> bool:
    """Return whether a node replaces most of a base with what it computes from that base, or the base is constant.

    In place, the new part would need memory of its own and a second copy. Copying the frame around it is cheaper.
    """
    if node.attributes.get("is_tiled") or len(node.inputs) != 2:
        return False
    base, part = _parts(node)
    if part.shifts or set(part.steps) != {1} or base.value.size != node.size or part.value.size < _SHARE * node.size:
        return False
    source = base.value
    while source.op == "reindex":
        source = source.inputs[0]
    waiting, seen = [(part.value, True)], set[Node]()
    place = tuple((-1, 0, 0) if n == 1 else (axis, part.starts[axis], 1) for axis, n in enumerate(node.shape))
    while waiting and len(seen) < 4 * _DEPTH:
        x, is_aligned = waiting.pop()
        # What is read just where it is written can be updated in place.
        is_in_place = is_aligned and x.op == "reindex" and x.inputs[0] is base.value and x.attributes["index"] == place
        if x not in seen and not is_in_place:
            seen.add(x)
            inputs = x.inputs if x.op in ("map", "reindex", "assemble") and x not in stored else ()
            waiting += [(y, is_aligned and x.op == "map") for y in inputs]
    return source.op == "constant" or source in seen


def _frame(outer: Region, inner: Region) -> Iterator[Region]:
    for axis, ((low, high), (start, stop)) in enumerate(zip(outer, inner, strict=True)):
        for side in ((low, start), (stop, high)):
            if side[0] < side[1]:
                yield (*inner[:axis], side, *outer[axis + 1 :])


def _place(part: Part) -> Region:
    return tuple((start, start + extent) for start, extent in zip(part.starts, part.value.shape, strict=True))


def _moved(box: Region, starts: Sequence[int], sign: int) -> Region:
    return tuple((low + sign * start, high + sign * start) for (low, high), start in zip(box, starts, strict=True))


def _source(node: Node, box: Region) -> Region:
    """Return the part of a `reindex`'s operand that a box of it reads."""
    ends = [
        (start, start) if axis < 0 else (start + step * box[axis][0], start + step * (box[axis][1] - 1))
        for axis, start, step in node.attributes["index"]
    ]
    return tuple((min(pair), max(pair) + 1) for pair in ends)


def _readers(node: Node, box: Region, source: Region) -> Region | None:
    """Return the part of a box of a `reindex` that reads within `source`."""
    found = list(box)
    for (axis, start, step), (low, high) in zip(node.attributes["index"], source, strict=True):
        if axis >= 0 and step:
            first, last = (low, high - 1)[:: 1 if step > 0 else -1]
            found[axis] = (-((start - first) // step), (last - start) // step + 1)
    return intersection(tuple(found), box)


class _Patches:
    """An open node is never stored: each reader makes the patches of it that it needs."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node | None]) -> None:
        self.graph = LocalGraph()
        # Each open node's depth, and those of them that compute nothing.
        self._open: dict[Node, int] = {}
        self._views: set[Node] = set()
        # The depth of each op that has no patches and one reader, which can compute it by its own patches.
        self._plain: dict[Node, int] = {}
        self._stored = {node for node in outputs if node}
        self._reads: Counter[Node] = Counter()
        for node in reversed(nodes):
            if node.op in COLLECTIVES or node.attributes.get("required"):
                self._stored.add(node)
            if node in self._stored or self._reads[node]:
                self._note_reads(node)
        assemblies = (node for node in nodes if node.op == "assemble" and node.size >= LEAST)
        self._framed = {node for node in assemblies if _is_framed(node, self._stored)}
        self._cells, self._at = functools.cache(self._find_cells), functools.cache(self._make)

    def _note_reads(self, node: Node) -> None:
        if node.op not in ("map", "reindex", "assemble") or node.attributes.get("fault"):
            self._stored.update(node.inputs)
        for x in set(node.inputs):
            through = self._reads[node] + node.size * (node in self._stored)
            self._reads[x] += through if node.op == "reindex" else x.size

    def visit(self, node: Node) -> None:
        """Leave a node open, or make it of its patches."""
        graph = self.graph
        if not node.size or not (node in self._stored or self._reads[node]):
            return
        graph.label, graph.line, graph.device = node.label, node.line, node.device
        if node in self._framed:
            self._tile(node)
        depths = [self._open[x] for x in node.inputs if x in self._open]
        is_tiled = node.attributes.get("is_tiled", False)
        is_lopsided = is_tiled and max(x.size for x in node.inputs) >= max(LEAST, _SHARE * node.size)
        if node.op == "map" and not depths and node not in self._stored and self._reads[node] <= node.size:
            self._plain[node] = 1 + max(self._plain.get(x, 0) for x in node.inputs)
        if (is_lopsided or (depths and node.op != "assemble")) and self._may_open(node, max(depths, default=0)):
            return
        if depths and node.op == "assemble":
            self._become(node, [new for part in _parts(node) for new in self._cut(part)], is_tiled)
        elif depths:
            cells = self._find_cells(node, _whole(node), True)
            self._become(node, [Part.at(self._make(node, box, True), [low for low, _ in box]) for box in cells], True)

    def _may_open(self, node: Node, depth: int) -> bool:
        is_view = node.op != "map" and all(x in self._views or x not in self._open for x in node.inputs)
        # What is computed is not computed twice.
        if node in self._stored or depth >= _DEPTH or (not is_view and self._reads[node] > 1.25 * node.size):
            return False
        if len(self._find_cells(node, _whole(node), True)) > _PATCHES:
            return False
        self._open[node] = depth + 1
        self._views.update([node] * is_view)
        return True

    def _tile(self, node: Node) -> None:
        base, part = _parts(node)
        strips = [
            Part.at(self._at(base.value, cell), [low for low, _ in cell])
            for box in _frame(_whole(node), _place(part))
            for cell in self._cells(base.value, box)
        ]
        self._become(node, [part, *strips], True)

    def _cut(self, part: Part) -> Iterator[Part]:
        for box in self._cells(part.value, _whole(part.value)):
            starts = (start + step * low for start, step, (low, _) in zip(part.starts, part.steps, box, strict=True))
            yield Part(self._at(part.value, box), tuple(starts), part.steps, part.shifts)

    def _become(self, node: Node, parts: Sequence[Part], is_tiled: bool) -> None:
        if is_tiled and len(parts) == 1:
            # As a view it can still fuse with what reads it.
            node.op, node.inputs, node.attributes = "reindex", (parts[0].value,), {"index": identity(node)}
            return
        places = tuple((part.starts, part.steps, part.shifts) for part in parts)
        node.op, node.inputs = "assemble", tuple(part.value for part in parts)
        node.attributes = {"places": places, "is_tiled": is_tiled}

    def _find_cells(self, node: Node, box: Region, is_open: bool = False) -> list[Region]:
        """Cut a box where the node's patches meet."""
        if not is_open and node not in self._open:
            return [box]
        if node.op == "reindex":
            cells = self._cells(node.inputs[0], _source(node, box))
            return [found for cell in cells if (found := _readers(node, box, cell))]
        if node.op == "assemble":
            pairs = [(part, found) for part in _parts(node) if (found := intersection(_place(part), box))]
            inner = [(part, self._cells(part.value, _moved(found, part.starts, -1))) for part, found in pairs]
            return [_moved(cell, part.starts, 1) for part, cells in inner for cell in cells]
        cells = [box]
        for x in node.inputs:
            cells = [cell for coarse in cells for cell in self._cells(x, coarse)]
        return cells

    def _make(self, node: Node, box: Region, is_open: bool = False) -> Node:
        """Return a box of a node, which lies in one of its patches."""
        graph, shape = self.graph, tuple(high - low for low, high in box)
        is_remade = (
            self._plain.get(node, math.inf) <= _DEPTH and shape != node.shape and not node.attributes.get("fault")
        )
        if not (is_open or is_remade or node in self._open):
            return graph.window(node, [low for low, _ in box], shape)
        if node.op == "assemble":
            part = next(part for part in _parts(node) if intersection(_place(part), box))
            return self._at(part.value, _moved(box, part.starts, -1))
        if node.op == "reindex":
            source = _source(node, box)
            index = [
                (axis, (start if axis < 0 else start + step * box[axis][0]) - low, step)
                for (axis, start, step), (low, _) in zip(node.attributes["index"], source, strict=True)
            ]
            return graph.reindex(self._at(node.inputs[0], source), index, shape)
        made = graph.add("map", [self._at(x, box) for x in node.inputs], shape, node.dtype, **node.attributes)
        made.label, made.line, made.device = node.label, node.line, node.device
        return made
