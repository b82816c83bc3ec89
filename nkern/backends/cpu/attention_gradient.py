"""Attention's gradients, from the scores of only one block of queries at a time.

One call does a whole head, so no sum crosses threads. For each block it computes the weights P again, and from the
result's gradient G the scores' gradient D = P * (G V' - rowsum(P * G V')). Then q's gradient is D K, and k's and v's
gain D' Q and P' G. As in the forward kernel, keys past the last that a query may see are skipped.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nkern.backends.cpu import attention, tiles
from nkern.backends.cpu.attention import KEYS, STATE, clear
from nkern.backends.cpu.emitter import Emitter, FunctionCode, Mask, Pointer, kept
from nkern.backends.cpu.launch import Launch, laid_out, pitch_of
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.cutting import pieces_of, rounded
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.steps import AttentionGradientStep

# The blocks of scratch memory. Each is a row's or a panel's pitch, and an offset.
AREAS = ("q_rows", "g_rows", "q", "g", "k", "k_turned", "v_turned", "weights", "slopes", "for_q", "for_k", "for_v")

# Writes the function that packs such an operand, and returns what calls it.
Packer = Callable[[Emitter, Operand], Callable[..., None]]


@dataclass(frozen=True)
class GradientKernel(FunctionCode):
    """Its operands are q, k, v, the scale, G, any mask, and the three row-major gradients.

    After their strides, its parameters are four sizes, the offset of the queries' states, and then its `AREAS`.
    """

    q: Operand
    k: Operand
    v: Operand
    g: Operand
    mask: Operand | None

    @property
    def dtype(self) -> DType:
        """The dtype of the scores and of the gradients."""
        return dtypes.widened(self.q.dtype)

    def write(self, e: Emitter) -> None:
        _Writer(e, self).write()


class _Writer:
    def __init__(self, e: Emitter, kernel: GradientKernel) -> None:
        self.e = e
        self.kernel = kernel
        self.dtype = kernel.dtype
        _, parameters, _, self.length, _, self.columns, scratch = e.arguments
        count = 9 if kernel.mask else 8
        operands = tiles.operands(e, count)
        self.q, self.k, self.v, scale, self.g, self.mask = operands[:6]
        self.results = operands[-3:]
        self.scale = scale.origin.load(self.dtype)
        self.width, self.keys, self.reach, self.queries, states = parameters.words(5, 2 * count)
        numbers = (parameters[2 * count + 5 + index] for index in range(2 * len(AREAS)))
        self.areas = {
            name: Matrix(scratch + offset, pitch, self.dtype.itemsize)
            for name, pitch, offset in zip(AREAS, numbers, numbers, strict=True)
        }
        self.states = scratch + states
        self.multiply, self.multiply_turned = (tiles.strip_multiplier(e, self.dtype, turns) for turns in (False, True))
        self.packers: dict[tuple[Packer, Operand], Callable[..., None]] = {}

    def pack(self, packer: Packer, operand: Operand, source: Matrix, rows: Vec, columns: Vec, area: str) -> None:
        if (packer, operand) not in self.packers:
            self.packers[packer, operand] = packer(self.e, operand)
        self.packers[packer, operand](*source, rows, columns, *self.place(area))

    def place(self, area: str, row: Vec | int = 0, column: Vec | int = 0) -> tuple[Pointer, Int]:
        return self.areas[area].at(row, column)[:2]

    def write(self) -> None:
        e = self.e
        kernel = self.kernel
        self.pack(tiles.panel_packer, kernel.k, self.k, self.keys, self.width, "k")
        self.pack(tiles.panel_packer, kernel.k.transposed, self.k.transposed, self.width, self.keys, "k_turned")
        self.pack(tiles.panel_packer, kernel.v.transposed, self.v.transposed, self.columns, self.keys, "v_turned")
        sums = [("for_k", self.results[1], self.width), ("for_v", self.results[2], self.columns)]
        with e.range(0, self.keys) as key:
            for area, _, columns in sums:
                clear(e, self.dtype, self.areas[area].at(key, 0), 0, columns)
        with e.range(0, self.length, self.queries) as first:
            self.block(first, (self.length - first).at_most(self.queries))
        for area, result, columns in sums:
            self.copy(self.areas[area], result, self.keys, columns)

    def block(self, first: Vec, count: Vec) -> None:
        e = self.e
        kernel = self.kernel
        height = e.target.blocks.rows
        for name, operand, x, columns in [("q", kernel.q, self.q, self.width), ("g", kernel.g, self.g, self.columns)]:
            self.pack(tiles.row_packer, operand, x.at(first, 0), count, columns, f"{name}_rows")
            self.pack(tiles.panel_packer, operand, x.at(first, 0), count, columns, name)
        furthest = Variable(e.int(0))
        with e.range(0, count) as row:
            reach = (first + row + self.reach).at_most(self.keys)
            limit = attention.last_seen(e, kernel.mask, self.mask.at(first + row, 0), reach)
            furthest.value = furthest.value.at_least(limit)
            attention.begin(e, self.dtype, self.states + row * STATE, limit)
        # The keys' sums gain whole strips, so the block is padded with zeros to one.
        furthest.value = (furthest.value + (height - 1)) // height * height
        width = tiles.tile_width(e.target, self.dtype)
        size = self.dtype.itemsize
        with self.by_keys(count, furthest.value) as (top, rows, key, seen), e.when(seen > 0):
            for left, right, depth, result in [
                ("q_rows", "k_turned", self.width, "weights"),
                ("g_rows", "v_turned", self.columns, "slopes"),
            ]:
                turned = self.place(right, key // width)
                self.multiply(*self.place(left, top), rows, *turned, depth, seen, *self.place(result, top, key), 0)
        with e.range(0, count) as row:
            self.differentiate(row, self.mask.at(first + row, 0), furthest.value)
        with self.by_keys(count, furthest.value) as (top, rows, key, seen), e.when((seen > 0) | key.equals(0)):
            panels, pitch = self.place("k")
            slopes = self.place("slopes", top, key)
            sums = self.place("for_q", top)
            self.multiply(*slopes, rows, panels + key * (width * size), pitch, seen.at_least(0), self.width, *sums, key)
        self.copy(self.areas["for_q"], self.results[0].at(first, 0), count, self.width)
        for left, right, columns, result in [
            ("slopes", "q", self.width, "for_k"),
            ("weights", "g", self.columns, "for_v"),
        ]:
            with e.range(0, furthest.value, height) as key:
                strip = (*self.place(left, 0, key), height)
                self.multiply_turned(*strip, *self.place(right), count, columns, *self.place(result, key), 1)

    @contextlib.contextmanager
    def by_keys(self, count: Vec, furthest: Vec) -> Iterator[tuple[Vec, Vec, Vec, Vec]]:
        """Visit each strip of a block with some keys at a time, which then stay in L2.

        Give its first row and how many it has, and the first key and how many of them it sees.
        """
        e = self.e
        height = e.target.blocks.rows
        with e.range(0, furthest.at_least(1), KEYS) as key, e.range(0, count, height) as top:
            rows = (count - top).at_most(height)
            seen = Variable(e.int(0))
            with e.range(top, top + rows) as row:
                seen.value = seen.value.at_least((self.states + row * STATE)[0])
            yield top, rows, key, (seen.value - key).at_most(KEYS)

    def differentiate(self, row: Vec, mask: Matrix, furthest: Vec) -> None:
        """Turn a query's scores into P, and its G V' into D. Both are zero past the keys that it sees."""
        e = self.e
        dtype = self.dtype
        state = self.states + row * STATE
        weights = self.areas["weights"].at(row, 0)
        slopes = self.areas["slopes"].at(row, 0)
        own = state[0]
        attention.weigh(e, weights, self.kernel.mask, mask, self.scale, own, state)
        total = (state + 16).load(dtype)
        native = e.lanes(dtype)
        factor = select(total.equals(0), 0, 1 / total)
        along = Variable(e.constant(0, dtype, native))

        def gather(key: Vec, lanes: int, tail: Mask) -> None:
            weight, slope = (x.at(0, key).origin.load(dtype, lanes) for x in (weights, slopes))
            along.value += kept(tail, weight * slope, 0).folded(operator.add, native)

        e.sweep(0, own, native, 2, gather)
        mean = along.value.folded(operator.add) * factor
        with e.range(0, own, native) as key:
            weight, slope = (x.at(0, key).origin for x in (weights, slopes))
            share = weight.load(dtype, native) * factor
            weight.store(share)
            slope.store(share * (slope.load(dtype, native) - mean))
        for x in (weights, slopes):
            clear(e, dtype, x, own, furthest)

    def copy(self, source: Matrix, result: Matrix, rows: Vec, columns: Vec) -> None:
        with self.e.range(0, rows) as row:

            def body(column: Vec, lanes: int, tail: Mask) -> None:
                x = source.at(row, column).origin.load(self.dtype, lanes)
                (result.at(row, 0).origin + column * self.dtype.itemsize).store(x, mask=tail)

            self.e.sweep(0, columns, self.e.lanes(self.dtype), 1, body)


def launches(kernel: AttentionGradientStep, target: Target, threads: int) -> list[Launch]:
    q, k, v, _, g, *mask = kernel.views[:-3]
    mask_operand = Operand.of(*mask) if mask else None
    code = GradientKernel(Operand.of(q), Operand.of(k), Operand.of(v), Operand.of(g), mask_operand)
    length, width = q.shape[-2:]
    keys, columns = v.shape[-2:]
    size = code.dtype.itemsize
    tile_width = tiles.tile_width(target, code.dtype)
    # A short block wastes less beside a causal diagonal, and a long one reads the keys' sums less often.
    queries = 48 if length <= 512 else 96
    # The keys' sums gain whole strips.
    padded_keys = keys + target.blocks.rows

    def rows_of(count: int, extent: int) -> tuple[int, int]:
        return pitch_of(rounded(extent, tile_width), size), count

    def panels_of(depth: int, extent: int) -> tuple[int, int]:
        return rounded(depth, 16) * tile_width * size, pieces_of(extent, tile_width)

    # The pitch of each area's rows or panels, and their number.
    by_name = {
        "q_rows": rows_of(queries, width),
        "g_rows": rows_of(queries, columns),
        "q": panels_of(queries, width),
        "g": panels_of(queries, columns),
        "k": panels_of(keys, width),
        "k_turned": panels_of(width, keys),
        "v_turned": panels_of(columns, keys),
        "weights": rows_of(queries, padded_keys),
        "slopes": rows_of(queries, padded_keys),
        "for_q": rows_of(queries, width),
        "for_k": rows_of(padded_keys, width),
        "for_v": rows_of(padded_keys, columns),
    }
    areas = [by_name[name] for name in AREAS]
    *offsets, total = laid_out(queries * STATE, *(pitch * count for pitch, count in areas))
    extra: tuple[int, ...] = (width, keys, kernel.reach, queries, 0)
    for (pitch, _), offset in zip(areas, offsets, strict=True):
        extra += (pitch, offset)
    launch = Launch(code, kernel.views, (length, columns), (length, columns), extra, total)
    return [launch.grained(attention.claims_for(q, v, target, threads))]
