"""Attention that holds the scores of only one strip of queries against one block of keys.

Each query keeps the highest score and the total weight that it has seen. When a block raises the highest, what
has been gathered so far is scaled down to match. Keys past the last that a query may see are skipped, so a
causal product costs half, and a mostly empty cache costs little.
"""

import math
import operator
from dataclasses import dataclass, fields
from typing import Generic

from llvmlite.ir import Module

from nkern.backends.cpu import halves, tiles
from nkern.backends.cpu.emitter import SIGNATURE, Emitter, Pointer, kept
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.llvm.flow import Variable, Word
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

# The bytes kept for each query: how many keys it may see, its highest score and its total weight.
STATE = 24


@dataclass(frozen=True)
class Layout(Generic[Word]):
    """The kernel's parameters after the strides: its sizes, and the offsets and pitches in its scratch."""

    width: Word
    keys: Word
    reach: Word
    key_step: Word
    thin: Word
    strict: Word
    q_pitch: Word
    k_panels: Word
    k_pitch: Word
    v_panels: Word
    v_pitch: Word
    scores: Word
    scores_pitch: Word
    sums: Word
    sums_pitch: Word
    states: Word


@dataclass(frozen=True)
class AttentionKernel:
    """Determines the code of attention. Its operands are q, k transposed, v, the scale, any mask, and the result."""

    q: Operand
    k: Operand
    v: Operand
    mask: Operand | None

    @property
    def dtype(self) -> DType:
        """The dtype of the scores."""
        return dtypes.widened(self.q.dtype)

    def emit(self, target: Target) -> Module:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        addresses, parameters, first_row, last_row, _, columns, scratch = e.arguments
        count = 6 if self.mask else 5
        operands = [Matrix.operand(addresses, parameters, index) for index in range(count)]
        q = operands[0].at(first_row, 0)
        k = operands[1]
        v = operands[2]
        scale = operands[3].origin.load(self.dtype)
        mask = operands[4].at(first_row, 0)
        out = operands[-1].at(first_row, 0)
        at: Layout[Vec] = Layout(*(parameters[2 * count + index] for index in range(len(fields(Layout)))))
        size = self.dtype.itemsize
        height = target.blocks.rows
        rows = last_row - first_row
        scores, sums = (
            Matrix(scratch + at.scores, at.scores_pitch, size),
            Matrix(scratch + at.sums, at.sums_pitch, size),
        )
        states = scratch + at.states
        multiply = tiles.strip_multiplier(e, self.dtype)

        tiles.row_packer(e, self.q)(*q.parts, rows, at.width, scratch, at.q_pitch)
        furthest = Variable(e.int(0))
        with e.range(0, rows) as row:
            limit = last_seen(e, self.mask, mask.at(row, 0), (first_row + row + at.reach).at_most(at.keys))
            limit = select(at.strict.equals(0), limit, at.keys)
            furthest.value = furthest.value.at_least(limit)
            begin(e, self.dtype, states + row * STATE, limit)
            clear(e, self.dtype, sums.at(row, 0), e.int(0), columns)
        with e.range(0, furthest.value, at.key_step) as key:
            keys = (furthest.value - key).at_most(at.key_step)
            with e.when(at.thin.equals(0)):
                tiles.panel_packer(e, self.k)(*k.at(0, key).parts, at.width, keys, scratch + at.k_panels, at.k_pitch)
                tiles.panel_packer(e, self.v)(*v.at(key, 0).parts, keys, columns, scratch + at.v_panels, at.v_pitch)
            with e.range(0, rows, height) as top:
                bottom = (top + height).at_most(rows)
                needed = Variable(e.int(0))
                with e.range(top, bottom) as row:
                    needed.value = needed.value.at_least(((states + row * STATE)[0] - key).at_most(keys))
                seen = needed.value
                queries = (scratch + top * at.q_pitch, at.q_pitch, bottom - top)
                weights = (scores.origin, at.scores_pitch, bottom - top)
                to_scores = (at.width, seen, scores.origin, at.scores_pitch, 0)
                to_sums = (seen, columns, sums.at(top, 0).origin, at.sums_pitch, 1)
                with e.when(seen > 0):
                    with e.when(at.thin.equals(0)):
                        multiply(*queries, scratch + at.k_panels, at.k_pitch, *to_scores)
                    with e.when(at.thin.differs(0)):
                        tiles.thin_multiplier(e, self.k)(*queries, *k.at(0, key).parts, *to_scores)
                    with e.range(top, bottom) as row:
                        state = states + row * STATE
                        line = scores.at(row - top, 0)
                        own = (state[0] - key).at_most(seen).at_least(0)
                        shrink = weigh(e, line, self.mask, mask.at(row, key), scale, own, state)
                        clear(e, self.dtype, line, own, seen)
                        with e.range(0, columns, e.lanes(self.dtype)) as column:
                            place = sums.at(row, column).origin
                            place.store(place.load(self.dtype, e.lanes(self.dtype)) * shrink)
                    with e.when(at.thin.equals(0)):
                        multiply(*weights, scratch + at.v_panels, at.v_pitch, *to_sums)
                    with e.when(at.thin.differs(0)):
                        tiles.thin_multiplier(e, self.v)(*weights, *v.at(key, 0).parts, *to_sums)
        with e.range(0, rows) as row:
            total = (states + row * STATE + 16).load(self.dtype)
            total = select(total.equals(0) & at.strict.differs(0), math.nan, total)
            self._write(e, sums.at(row, 0), total, out.at(row, 0), columns)
        return e.finish()

    def _write(self, e: Emitter, sums: Matrix, total: Vec, out: Matrix, columns: Vec) -> None:
        """Divide by the total weight. A query that saw no key gives zeros."""
        factor = 1 / total

        def body(column: Vec, lanes: int, tail: Vec | None) -> None:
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

    def measure(key: Vec, lanes: int, tail: Vec | None) -> None:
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

    def exponentiate(key: Vec, lanes: int, tail: Vec | None) -> None:
        place = scores.at(0, key).origin
        weights = e.elementary("exp", place.load(dtype, lanes) - base)
        place.store(weights)
        total.value += weights.folded(operator.add, native)

    e.sweep(0, count, native, 4, exponentiate)
    shrink = e.elementary("exp", before - base)
    (state + 8).store(top)
    (state + 16).store((state + 16).load(dtype) * shrink + total.value.folded(operator.add))
    return shrink


def clear(e: Emitter, dtype: DType, row: Matrix, start: Vec, stop: Vec) -> None:
    with e.range(start, stop, e.lanes(dtype)) as column:
        row.at(0, column).origin.store(e.constant(0, dtype, e.lanes(dtype)))
