"""Attention where there is no kernel for it: matmuls with a row program between them, a tile of queries at a time.

So it runs on the device's fastest matmul, and holds only one tile's scores. Keys that a tile cannot see are skipped.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.ir.local import LocalGraph, Node, Part
from nkern.infer.ir.scalar import ScalarOp
from nkern.infer.primitives.elementwise import where
from nkern.infer.primitives.scalar_ops import add, divide, exp, less, multiply, not_equal, subtract

# A tile has as many queries as give this many scores, and at most half of a long sequence.
_SCORES = 2**26
# Its queries are a multiple of the first of these, up to the second.
_FEWEST_QUERIES, _MOST_QUERIES = 64, 1024


class _Tile(NamedTuple):
    """The `queries` from position `first`, which may see the first so many `keys`."""

    first: int
    queries: int
    keys: int


class TiledAttention:
    """Writes the tiles.

    The operands have five axes: batch, key heads, queries per key head, length and width. For a matmul they are stacked
    as three, so that the queries which share a key head are the rows of one matrix.
    """

    def __init__(
        self, graph: LocalGraph, operands: Sequence[Node], reach: int, compact_mask: Sequence[Node], is_strict: bool
    ) -> None:
        """`compact_mask` holds the mask, if there is one, as it was before it was broadcast."""
        self._graph = graph
        self._reach = reach
        self._is_strict = is_strict
        self._q, k, v, self._scale, *self._mask = operands
        self._dtype = self._q.dtype
        self._wide = dtypes.widened(self._dtype)
        self._lead = self._q.shape[:3]
        self._matrices = math.prod(self._lead[:2])
        self._keys = k.shape[3]
        k, v = (graph.window(x, (0,) * 5, (*self._lead[:2], 1, *x.shape[3:])) for x in (k, v))
        self._k = self._seen_k = self._stack(k)
        if compact_mask and not is_strict:
            # Whatever a cache holds beyond its end must not matter, even if it is NaN.
            seen = graph.reduce("max", self._allowed(compact_mask[0]), (1, 2), dtypes.bool_)
            seen = graph.reshape(seen, (seen.shape[0], 1, 1, seen.shape[3], 1))
            self._seen_k = self._stack(self._where(seen, k, 0))
            v = self._where(seen, v, 0)
        self._v = self._stack(v)

    def forward(self) -> Node:
        results = {}
        for tile in self._tiles():
            weights = self._narrow(self._weights(tile))
            results[tile] = self._unstack(self._matmul(weights, self._visible(self._v, tile)))
        rounded = {tile: self._graph.cast(result, self._dtype) for tile, result in results.items()}
        return self._join(rounded, self._v.shape[2], self._dtype)

    def backward(self, g: Node) -> list[Node]:
        """Return the gradients of q and k, without the scale, and of v. The last two have the heads of k."""
        graph = self._graph
        for_q = {}
        for_k = graph.constant(0, self._wide, self._k.shape)
        for_v = graph.constant(0, self._wide, self._v.shape)
        for tile in self._tiles():
            weights = self._weights(tile)
            q_rows = self._rows(self._q, tile)
            g_rows = self._rows(g, tile)
            for_weights = self._unstack(self._matmul(g_rows, self._transpose(self._visible(self._v, tile))))
            mean = graph.reduce("sum", self._map(multiply, weights, for_weights), [4], self._wide)
            for_scores = self._narrow(self._map(multiply, weights, self._map(subtract, for_weights, mean)))
            for_q[tile] = self._unstack(self._matmul(for_scores, self._visible(self._seen_k, tile)))
            narrow_weights = self._narrow(weights)
            for_k = self._accumulate(for_k, for_scores, q_rows, tile)
            for_v = self._accumulate(for_v, narrow_weights, g_rows, tile)
        joined = self._join(for_q, self._q.shape[4], self._wide)
        return [joined, *(graph.reshape(x, (*self._lead[:2], 1, *x.shape[1:])) for x in (for_k, for_v))]

    def _tiles(self) -> Iterator[_Tile]:
        length = self._q.shape[3]
        most = min(_SCORES // (math.prod(self._lead) * self._keys), _MOST_QUERIES, length // 2)
        step = max(most // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES
        for first in range(0, length, step):
            queries = min(step, length - first)
            keys = min(self._reach + first + queries - 1, self._keys)
            if keys > 0:
                yield _Tile(first, queries, keys)

    def _weights(self, tile: _Tile) -> Node:
        graph = self._graph
        scores = self._scores(tile)
        top = self._replace_if_blind(graph.reduce("max", scores, [4], self._wide), -math.inf, 0)
        exponentials = self._map(exp, self._map(subtract, scores, top))
        total = self._replace_if_blind(graph.reduce("sum", exponentials, [4], self._wide), 0, 1)
        return self._map(multiply, exponentials, self._map(divide, graph.constant(1, self._wide), total))

    def _scores(self, tile: _Tile) -> Node:
        """Return a tile's scaled scores, with minus infinity where a query may not see a key."""
        graph = self._graph
        keys = self._transpose(self._visible(self._k, tile))
        products = self._unstack(self._matmul(self._rows(self._q, tile), keys))
        scores = self._map(multiply, products, self._scale)
        for whole in self._mask:
            mask = graph.window(whole, (0, 0, 0, tile.first, 0), scores.shape)
            if mask.dtype != dtypes.bool_:
                scores = self._map(add, scores, mask)
            if mask.dtype == dtypes.bool_ or not self._is_strict:
                scores = self._where(self._allowed(mask), scores, -math.inf)
        if self._reach + tile.first < tile.keys:
            limits = graph.iota(self._reach + tile.first, 3, scores.shape)
            positions = graph.iota(0, 4, scores.shape)
            scores = self._where(self._map(less, positions, limits), scores, -math.inf)
        return scores

    def _accumulate(self, total: Node, left: Node, right: Node, tile: _Tile) -> Node:
        """Return `total` with `left.mT @ right` added to the rows of the keys that a tile sees."""
        visible = self._visible(total, tile)
        added = self._map(add, visible, self._matmul(self._transpose(left), right))
        if tile.keys == self._keys:
            return added
        return self._graph.assemble([Part.at(total), Part.at(added)], total.shape, self._wide)

    def _join(self, results: dict[_Tile, Node], width: int, dtype: DType) -> Node:
        """Return the tiles' results as one. The queries before the first tile see no key, and get zeros."""
        shape = (*self._q.shape[:4], width)
        parts = [Part.at(result, (0, 0, 0, tile.first, 0)) for tile, result in results.items()]
        if [part.value.shape for part in parts] == [shape]:
            return parts[0].value
        blind = min((tile.first for tile in results), default=shape[3])
        zeros = self._graph.constant(0, dtype, (*self._lead, blind, width))
        return self._graph.assemble([Part.at(zeros), *parts], shape, dtype)

    def _map(self, function: ScalarOp, *operands: Node) -> Node:
        shape = max((x.shape for x in operands), key=lambda shape: (len(shape), math.prod(shape)))
        return self._graph.map(function, operands, function.result_type(operands[-1].dtype), shape)

    def _where(self, condition: Node, x: Node, other: Scalar) -> Node:
        return self._graph.map(where, [condition, x, self._graph.constant(other, x.dtype)], x.dtype, x.shape)

    def _allowed(self, mask: Node) -> Node:
        if mask.dtype == dtypes.bool_:
            return mask
        return self._map(not_equal, mask, self._graph.constant(-math.inf, mask.dtype))

    def _replace_if_blind(self, statistic: Node, of_no_keys: Scalar, replacement: Scalar) -> Node:
        """Replace the statistic of a query that sees no key, so that it gives zeros."""
        if self._is_strict:
            return statistic
        sees_keys = self._map(not_equal, statistic, self._graph.constant(of_no_keys, statistic.dtype))
        return self._where(sees_keys, statistic, replacement)

    def _stack(self, x: Node) -> Node:
        return self._graph.reshape(x, (self._matrices, x.shape[2] * x.shape[3], x.shape[4]))

    def _unstack(self, x: Node) -> Node:
        return self._graph.reshape(x, (*self._lead, x.shape[1] // self._lead[2], x.shape[2]))

    def _narrow(self, x: Node) -> Node:
        """Return a tile's values stacked, and rounded to the operands' dtype."""
        return self._stack(self._graph.cast(x, self._dtype))

    def _rows(self, x: Node, tile: _Tile) -> Node:
        return self._stack(self._graph.window(x, (0, 0, 0, tile.first, 0), (*self._lead, tile.queries, x.shape[4])))

    def _visible(self, x: Node, tile: _Tile) -> Node:
        return self._graph.window(x, (0, 0, 0), (self._matrices, tile.keys, x.shape[2]))

    def _transpose(self, x: Node) -> Node:
        return self._graph.transpose(x, (0, 2, 1))

    def _matmul(self, a: Node, b: Node) -> Node:
        if not (a.size and b.size):
            return self._graph.constant(0, self._wide, (self._matrices, a.shape[1], b.shape[2]))
        return self._graph.matmul(a, b, self._wide)
