"""Attention on a GPU: for one tile of queries at a time, products for cuBLAS with a row program between them.

So it runs on tensor cores, and holds only that tile's scores. Keys past the last that a tile may see are skipped.
"""

import math
from collections.abc import Iterator, Sequence

from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import where

# A tile has as many queries as give this many scores, within these bounds, and at most half of a long sequence.
_SCORES, _FEWEST, _MOST = 2**26, 64, 1024


class Tiles:
    """Writes the tiles. The operands have the axes (batch, key heads, queries per key head, length, width)."""

    def __init__(
        self, graph: LocalGraph, operands: Sequence[Node], reach: int, given: Sequence[Node], is_strict: bool
    ) -> None:
        """`given` holds the mask, if there is one, before it was broadcast."""
        self.graph, self.reach, self.is_strict = graph, reach, is_strict
        self.q, k, v, self.scale, *self.mask = operands
        self.dtype, self.wide = self.q.dtype, dtypes.widened(self.q.dtype)
        self.lead, self.stack, self.keys = self.q.shape[:3], math.prod(self.q.shape[:2]), k.shape[3]
        k, v = (graph.window(x, (0,) * 5, (*self.lead[:2], 1, *x.shape[3:])) for x in (k, v))
        self.k = self.seen_k = self._stacked(k)
        if given and not is_strict:
            # Whatever a cache holds beyond its end must not matter, even if it is NaN.
            seen = graph.reduce("max", self._allowed(given[0]), (1, 2), dtypes.bool_)
            seen = graph.reshape(seen, (seen.shape[0], 1, 1, seen.shape[3], 1))
            self.seen_k, v = self._stacked(self._where(seen, k, 0)), self._where(seen, v, 0)
        self.v = self._stacked(v)

    def forward(self) -> Node:
        """Return the result."""
        parts = [
            Part.at(self._apart(self._product(self._narrow(weights), self._first(self.v, count))), (0, 0, 0, first, 0))
            for first, _, count, weights in self._tiles()
        ]
        return self._joined(
            [Part.at(self.graph.cast(x.value, self.dtype), x.starts) for x in parts], self.v.shape[2], self.dtype
        )

    def backward(self, g: Node) -> list[Node]:
        """Return the gradients of q and k, without the scale, and of v. The last two have the heads of k."""
        graph, parts = self.graph, []
        sums = [graph.constant(0, self.wide, x.shape) for x in (self.k, self.v)]
        for first, rows, count, weights in self._tiles():
            q_tile, g_tile = (self._tile(x, first, rows) for x in (self.q, g))
            pulled = self._apart(self._product(g_tile, graph.transpose(self._first(self.v, count), (0, 2, 1))))
            along = graph.reduce("sum", self._map(scalar_ops.multiply, weights, pulled), [4], self.wide)
            slopes = self._narrow(
                self._map(scalar_ops.multiply, weights, self._map(scalar_ops.subtract, pulled, along))
            )
            parts.append(
                Part.at(self._apart(self._product(slopes, self._first(self.seen_k, count))), (0, 0, 0, first, 0))
            )
            for at, (left, right) in enumerate([(slopes, q_tile), (self._narrow(weights), g_tile)]):
                total = self._map(
                    scalar_ops.add, self._first(sums[at], count), self._product(graph.transpose(left, (0, 2, 1)), right)
                )
                sums[at] = (
                    total
                    if count == self.keys
                    else graph.assemble([Part.at(sums[at]), Part.at(total)], sums[at].shape, self.wide)
                )
        return [
            self._joined(parts, self.q.shape[4], self.wide),
            *(graph.reshape(x, (*self.lead[:2], 1, *x.shape[1:])) for x in sums),
        ]

    def _tiles(self) -> Iterator[tuple[int, int, int, Node]]:
        """Give each tile's first query, its queries, the keys that it may see, and its weights."""
        length = self.q.shape[3]
        step = max(min(_SCORES // (math.prod(self.lead) * self.keys), _MOST, length // 2) // _FEWEST, 1) * _FEWEST
        for first in range(0, length, step):
            rows = min(step, length - first)
            if (count := min(self.reach + first + rows - 1, self.keys)) > 0:
                yield first, rows, count, self._weights(first, rows, count)

    def _weights(self, first: int, rows: int, count: int) -> Node:
        graph, turned = self.graph, self.graph.transpose(self._first(self.k, count), (0, 2, 1))
        scores = self._map(
            scalar_ops.multiply, self._apart(self._product(self._tile(self.q, first, rows), turned)), self.scale
        )
        for whole in self.mask:
            mask = graph.window(whole, (0, 0, 0, first, 0), scores.shape)
            scores = scores if mask.dtype == dtypes.bool_ else self._map(scalar_ops.add, scores, mask)
            if mask.dtype == dtypes.bool_ or not self.is_strict:
                scores = self._where(self._allowed(mask), scores, -math.inf)
        if self.reach + first < count:
            limits = graph.iota(self.reach + first, 3, scores.shape)
            keys = graph.iota(0, 4, scores.shape)
            scores = self._where(self._map(scalar_ops.less, keys, limits, dtype=dtypes.bool_), scores, -math.inf)
        top = self._unless(graph.reduce("max", scores, [4], self.wide), -math.inf, 0)
        weights = self._map(scalar_ops.exp, self._map(scalar_ops.subtract, scores, top))
        total = self._unless(graph.reduce("sum", weights, [4], self.wide), 0, 1)
        return self._map(
            scalar_ops.multiply, weights, self._map(scalar_ops.divide, graph.constant(1, self.wide), total)
        )

    def _map(self, function: ScalarOp, *xs: Node, dtype: DType | None = None) -> Node:
        shape = max((x.shape for x in xs), key=lambda shape: (len(shape), math.prod(shape)))
        return self.graph.map(function, xs, dtype or xs[-1].dtype, shape)

    def _where(self, condition: Node, x: Node, other: Scalar) -> Node:
        return self.graph.map(where, [condition, x, self.graph.constant(other, x.dtype)], x.dtype, x.shape)

    def _allowed(self, mask: Node) -> Node:
        if mask.dtype == dtypes.bool_:
            return mask
        return self._map(scalar_ops.not_equal, mask, self.graph.constant(-math.inf, mask.dtype), dtype=dtypes.bool_)

    def _unless(self, x: Node, blank: Scalar, other: Scalar) -> Node:
        """Replace the statistic of a row that sees no key, so that it gives zeros."""
        differs = self._map(scalar_ops.not_equal, x, self.graph.constant(blank, x.dtype), dtype=dtypes.bool_)
        return x if self.is_strict else self._where(differs, x, other)

    def _stacked(self, x: Node) -> Node:
        """The queries that share a key head become the rows of one matrix."""
        return self.graph.reshape(x, (self.stack, x.shape[2] * x.shape[3], x.shape[4]))

    def _apart(self, x: Node) -> Node:
        return self.graph.reshape(x, (*self.lead, x.shape[1] // self.lead[2], x.shape[2]))

    def _narrow(self, x: Node) -> Node:
        return self._stacked(self.graph.cast(x, self.dtype))

    def _tile(self, x: Node, first: int, rows: int) -> Node:
        return self._stacked(self.graph.window(x, (0, 0, 0, first, 0), (*self.lead, rows, x.shape[4])))

    def _first(self, x: Node, count: int) -> Node:
        return self.graph.window(x, (0, 0, 0), (self.stack, count, x.shape[2]))

    def _product(self, a: Node, b: Node) -> Node:
        shape = (self.stack, a.shape[1], b.shape[2])
        return self.graph.matmul(a, b, self.wide) if a.size and b.size else self.graph.constant(0, self.wide, shape)

    def _joined(self, parts: list[Part], width: int, dtype: DType) -> Node:
        shape = (*self.q.shape[:4], width)
        unseen = self.graph.constant(0, dtype, (*self.lead, parts[0].starts[3] if parts else shape[3], width))
        return (
            parts[0].value
            if [x.value.shape for x in parts] == [shape]
            else self.graph.assemble([Part.at(unseen), *parts], shape, dtype)
        )
