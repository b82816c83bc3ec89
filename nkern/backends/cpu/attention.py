"""Attention that holds the scores of only one strip of queries against one block of keys.

Each query keeps the highest score and the total weight that it has seen. When a block raises the highest, what
has been gathered so far is scaled down to match. Keys past the last that a query may see are skipped, so a
causal mask halves the cost, and a mostly empty cache costs little.
"""

import math
import operator
from dataclasses import dataclass

from nkern.backends.cpu import halves, tiles
from nkern.backends.cpu.emitter import Emitter, FunctionCode, Mask, Pointer, kept
from nkern.backends.cpu.launch import Launch, batch_of, claims_of, laid_out, pitch_of
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.cutting import pieces_of, rounded, step_of, swapped
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.steps import AttentionStep
from nkern.infer.ir.views import View

# The bytes kept for each query: how many keys it may see, its highest score and its total weight.
STATE = 24
# The keys that are taken at a time.
KEYS = 256
# The most queries in a block.
_QUERIES = 384


@dataclass(frozen=True)
class AttentionKernel(FunctionCode):
    """Its operands are q, k transposed, v, the scale, any mask, and the result.

    After their strides, its parameters are its sizes, and then the offsets and pitches in its scratch memory.
    """

    q: Operand
    k: Operand
    v: Operand
    mask: Operand | None

    @property
    def dtype(self) -> DType:
        return dtypes.widened(self.q.dtype)

    def write(self, e: Emitter) -> None:
        _, parameters, first_row, last_row, _, columns, scratch = e.arguments
        count = 6 if self.mask else 5
        operands = tiles.operands(e, count)
        q = operands[0].at(first_row, 0)
        k = operands[1]
        v = operands[2]
        scale = operands[3].origin.load(self.dtype)
        mask = operands[4].at(first_row, 0)
        out = operands[-1].at(first_row, 0)
        width, keys, reach, key_step, thin, strict = parameters.words(6, 2 * count)
        q_pitch, k_panels, k_pitch, v_panels, v_pitch = parameters.words(5, 2 * count + 6)
        scores_at, scores_pitch, sums_at, sums_pitch, states_at = parameters.words(5, 2 * count + 11)
        size = self.dtype.itemsize
        height = e.target.blocks.rows
        rows = last_row - first_row
        scores = Matrix(scratch + scores_at, scores_pitch, size)
        sums = Matrix(scratch + sums_at, sums_pitch, size)
        states = scratch + states_at
        multiply = tiles.strip_multiplier(e, self.dtype)

        tiles.row_packer(e, self.q)(*q, rows, width, scratch, q_pitch)
        furthest = Variable(e.int(0))
        with e.range(0, rows) as row:
            limit = last_seen(e, self.mask, mask.at(row, 0), (first_row + row + reach).at_most(keys))
            limit = select(strict.equals(0), limit, keys)
            furthest.value = furthest.value.at_least(limit)
            begin(e, self.dtype, states + row * STATE, limit)
            clear(e, self.dtype, sums.at(row, 0), 0, columns)
        with e.range(0, furthest.value, key_step) as key:
            taken = (furthest.value - key).at_most(key_step)
            with e.when(thin.equals(0)):
                tiles.panel_packer(e, self.k)(*k.at(0, key), width, taken, scratch + k_panels, k_pitch)
                tiles.panel_packer(e, self.v)(*v.at(key, 0), taken, columns, scratch + v_panels, v_pitch)
            with e.range(0, rows, height) as top:
                bottom = (top + height).at_most(rows)
                needed = Variable(e.int(0))
                with e.range(top, bottom) as row:
                    needed.value = needed.value.at_least(((states + row * STATE)[0] - key).at_most(taken))
                seen = needed.value
                queries = (scratch + top * q_pitch, q_pitch, bottom - top)
                weights = (scores.origin, scores_pitch, bottom - top)
                to_scores = (width, seen, scores.origin, scores_pitch, 0)
                to_sums = (seen, columns, sums.at(top, 0).origin, sums_pitch, 1)
                with e.when(seen > 0):
                    with e.when(thin.equals(0)):
                        multiply(*queries, scratch + k_panels, k_pitch, *to_scores)
                    with e.when(thin.differs(0)):
                        tiles.thin_multiplier(e, self.k)(*queries, *k.at(0, key), *to_scores)
                    with e.range(top, bottom) as row:
                        state = states + row * STATE
                        line = scores.at(row - top, 0)
                        own = (state[0] - key).at_most(seen).at_least(0)
                        shrink = weigh(e, line, self.mask, mask.at(row, key), scale, own, state)
                        clear(e, self.dtype, line, own, seen)
                        with e.range(0, columns, e.lanes(self.dtype)) as column:
                            place = sums.at(row, column).origin
                            place.store(place.load(self.dtype, e.lanes(self.dtype)) * shrink)
                    with e.when(thin.equals(0)):
                        multiply(*weights, scratch + v_panels, v_pitch, *to_sums)
                    with e.when(thin.differs(0)):
                        tiles.thin_multiplier(e, self.v)(*weights, *v.at(key, 0), *to_sums)
        with e.range(0, rows) as row:
            total = (states + row * STATE + 16).load(self.dtype)
            total = select(total.equals(0) & strict.differs(0), math.nan, total)
            self._store(e, sums.at(row, 0), total, out.at(row, 0), columns)

    def _store(self, e: Emitter, sums: Matrix, total: Vec, out: Matrix, columns: Vec) -> None:
        """Divide by the total weight. A query that saw no key gives zeros."""
        factor = 1 / total

        def body(column: Vec, lanes: int, tail: Mask) -> None:
            x = select(total.equals(0), 0, sums.at(0, column).origin.load(self.dtype, lanes) * factor)
            out.at(0, column).origin.store(halves.rounded(x, self.q.dtype, e.target), self.q.dtype, tail)

        e.sweep(0, columns, e.lanes(self.dtype), 1, body)


def begin(e: Emitter, dtype: DType, state: Pointer, limit: Vec) -> None:
    """Set the state of a query that has seen no key yet."""
    for offset, x in enumerate([limit, e.constant(-math.inf, dtype), e.constant(0, dtype)]):
        (state + 8 * offset).store(x)


def last_seen(e: Emitter, operand: Operand | None, mask: Matrix, reach: Vec) -> Vec:
    """Return one past the last key that a query may see."""
    limit = Variable(reach.at_least(0))
    if operand is not None:

        def hidden() -> Vec:
            last = mask.at(0, (limit.value - 1).at_least(0)).origin.load(operand.dtype)
            return (limit.value > 0) & (~last if operand.dtype == dtypes.bool_ else last.equals(-math.inf))

        with e.repeat(hidden):
            limit.value -= 1
    return limit.value


def weigh(
    e: Emitter, scores: Matrix, operand: Operand | None, mask: Matrix, scale: Vec, count: Vec, state: Pointer
) -> Vec:
    """Turn a query's scores into weights. Return the factor for what it has gathered from earlier blocks."""
    dtype = scale.dtype
    native = e.lanes(dtype)
    before = (state + 8).load(dtype)
    highest = Variable(before.splat(native))
    total = Variable(e.constant(0, dtype, native))

    def measure(key: Vec, lanes: int, tail: Mask) -> None:
        place = scores.at(0, key).origin
        x = place.load(dtype, lanes) * scale
        if operand is not None:
            given = tiles.load_along_row(e, operand, mask.at(0, key), lanes, tail)
            x = select(given, x, -math.inf) if operand.dtype == dtypes.bool_ else x + given
        x = kept(tail, x, -math.inf)
        place.store(x)
        highest.value = highest.value.at_least(x.folded(Vec.at_least, native))

    e.sweep(0, count, native, 2, measure)
    top = highest.value.folded(Vec.at_least)
    base = select(top.equals(-math.inf), 0, top)

    def exponentiate(key: Vec, lanes: int, tail: Mask) -> None:
        place = scores.at(0, key).origin
        weights = (place.load(dtype, lanes) - base).intrinsic("exp")
        place.store(weights)
        total.value += weights.folded(operator.add, native)

    e.sweep(0, count, native, 4, exponentiate)
    shrink = (before - base).intrinsic("exp")
    (state + 8).store(top)
    (state + 16).store((state + 16).load(dtype) * shrink + total.value.folded(operator.add))
    return shrink


def clear(e: Emitter, dtype: DType, row: Matrix, start: Vec | int, stop: Vec) -> None:
    with e.range(start, stop, e.lanes(dtype)) as column:
        row.at(0, column).origin.store(e.constant(0, dtype, e.lanes(dtype)))


def launches(kernel: AttentionStep, target: Target, threads: int) -> list[Launch]:
    q, k, v, scale, *mask, out = kernel.views
    views = [q, swapped(k), v, scale, *mask, out]
    code = AttentionKernel(Operand.of(q), Operand.of(swapped(k)), Operand.of(v), Operand.of(*mask) if mask else None)
    length, width = q.shape[-2:]
    keys, columns = v.shape[-2:]
    size = code.dtype.itemsize
    tile_width = tiles.tile_width(target, code.dtype)
    height = target.blocks.rows

    claims = claims_for(q, v, target, threads)
    blocks = max(pieces_of(length, _QUERIES), pieces_of(claims, batch_of(views)))
    queries = step_of(length, blocks, height)

    q_pitch = pitch_of(width, size)
    k_pitch = rounded(width, 16) * tile_width * size
    v_pitch = KEYS * tile_width * size
    scores_pitch = pitch_of(KEYS, size)
    sums_pitch = pitch_of(rounded(columns, tile_width), size)
    k_panels, v_panels, scores, sums, states, total = laid_out(
        rounded(queries, 16) * q_pitch,
        KEYS // tile_width * k_pitch,
        pieces_of(columns, tile_width) * v_pitch,
        height * scores_pitch,
        queries * sums_pitch,
        queries * STATE,
    )
    sizes = (width, keys, kernel.reach, KEYS, length <= height, kernel.is_strict)
    areas = (q_pitch, k_panels, k_pitch, v_panels, v_pitch, scores, scores_pitch, sums, sums_pitch, states)
    return [Launch(code, views, (length, columns), (queries, columns), sizes + areas, total).grained(claims)]


def claims_for(q: View, v: View, target: Target, threads: int) -> int:
    """Return how many shares the work is worth."""
    *batch, length, width = q.shape
    keys, columns = v.shape[-2:]
    strips = math.prod(batch) * pieces_of(length, target.blocks.rows)
    return claims_of(strips * keys * (width + columns), threads)
