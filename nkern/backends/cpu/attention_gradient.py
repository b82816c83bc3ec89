"""Attention's gradients, from the scores of only one block of queries at a time.

One call does a whole head, so no sum crosses threads. For each block it computes the weights P again, and from the
result's gradient G the scores' gradient D = P * (G V' - rowsum(P * G V')). Then q's gradient is D K, and k's and v's
gain D' Q and P' G. As in the forward kernel, keys past the last that a query may see are skipped.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Generic

from llvmlite.ir import Module

from nkern.backends.cpu import attention, tiles
from nkern.backends.cpu.attention import STATE, clear
from nkern.backends.cpu.emitter import SIGNATURE, Emitter, Pointer, kept
from nkern.backends.cpu.target import Target
from nkern.backends.cpu.tiles import Matrix, Operand
from nkern.backends.llvm.flow import Int, Variable, Word
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

# The blocks of scratch memory. Each is a row's or a panel's pitch, and an offset.
AREAS = ("q_rows", "g_rows", "q", "g", "k", "k_turned", "v_turned", "weights", "slopes", "for_q", "for_k", "for_v")
_KEYS = 256

# Writes the function that packs such an operand, and returns what calls it.
Packer = Callable[[Emitter, Operand], Callable[..., None]]


@dataclass(frozen=True)
class Layout(Generic[Word]):
    """The kernel's parameters after the strides. Those of its `AREAS` follow."""

    width: Word
    keys: Word
    reach: Word
    queries: Word
    states: Word


@dataclass(frozen=True)
class GradientKernel:
    """Determines the code. Its operands are q, k, v, the scale, G, any mask, and the three row-major gradients."""

    q: Operand
    k: Operand
    v: Operand
    g: Operand
    mask: Operand | None

    @property
    def dtype(self) -> DType:
        """The dtype of the scores and of the gradients."""
        return dtypes.widened(self.q.dtype)

    def emit(self, target: Target) -> Module:
        """Return the module."""
        e = Emitter(target, SIGNATURE)
        _Writer(e, self).write()
        return e.finish()


class _Writer:
    def __init__(self, e: Emitter, kernel: GradientKernel) -> None:
        self.e = e
        self.kernel = kernel
        self.dtype = kernel.dtype
        addresses, parameters, _, self.length, _, self.columns, scratch = e.arguments
        count = 9 if kernel.mask else 8
        operands = [Matrix.operand(addresses, parameters, index) for index in range(count)]
        self.q, self.k, self.v, scale, self.g, self.mask = operands[:6]
        self.results = operands[-3:]
        self.scale = scale.origin.load(self.dtype)
        numbers = (parameters[2 * count + index] for index in range(len(fields(Layout)) + 2 * len(AREAS)))
        self.at: Layout[Vec] = Layout(*(next(numbers) for _ in fields(Layout)))
        self.areas = {
            name: Matrix(scratch + offset, pitch, self.dtype.itemsize)
            for name, pitch, offset in zip(AREAS, numbers, numbers, strict=True)
        }
        self.states = scratch + self.at.states
        self.multiply, self.multiply_turned = (tiles.strip_multiplier(e, self.dtype, turns) for turns in (False, True))
        self.packers: dict[tuple[Packer, Operand], Callable[..., None]] = {}

    def pack(self, packer: Packer, operand: Operand, source: Matrix, rows: Vec, columns: Vec, area: str) -> None:
        if (packer, operand) not in self.packers:
            self.packers[packer, operand] = packer(self.e, operand)
        self.packers[packer, operand](*source.parts, rows, columns, *self.place(area))

    def place(self, area: str, row: Vec | int = 0, column: Vec | int = 0) -> tuple[Pointer, Int]:
        origin, pitch, _ = self.areas[area].at(row, column).parts
        return origin, pitch

    def write(self) -> None:
        e, at, kernel = self.e, self.at, self.kernel
        self.pack(tiles.panel_packer, kernel.k, self.k, at.keys, at.width, "k")
        for operand, x, depth, area in [
            (kernel.k, self.k, at.width, "k_turned"),
            (kernel.v, self.v, self.columns, "v_turned"),
        ]:
            turned = Matrix(x.origin, x.column_stride, x.row_stride)
            self.pack(tiles.panel_packer, operand.transposed, turned, depth, at.keys, area)
        sums = [("for_k", self.results[1], at.width), ("for_v", self.results[2], self.columns)]
        with e.range(0, at.keys) as key:
            for area, _, columns in sums:
                clear(e, self.dtype, self.areas[area].at(key, 0), e.int(0), columns)
        with e.range(0, self.length, at.queries) as first:
            self.block(first, (self.length - first).at_most(at.queries))
        for area, result, columns in sums:
            self.copy(self.areas[area], result, at.keys, columns)

    def block(self, first: Vec, count: Vec) -> None:
        e = self.e
        at = self.at
        kernel = self.kernel
        height = self.e.target.blocks.rows
        for name, operand, x, columns in [("q", kernel.q, self.q, at.width), ("g", kernel.g, self.g, self.columns)]:
            self.pack(tiles.row_packer, operand, x.at(first, 0), count, columns, f"{name}_rows")
            self.pack(tiles.panel_packer, operand, x.at(first, 0), count, columns, name)
        furthest = Variable(e.int(0))
        with e.range(0, count) as row:
            reach = (first + row + at.reach).at_most(at.keys)
            limit = attention.last_seen(e, kernel.mask, self.mask.at(first + row, 0), reach)
            furthest.value = furthest.value.at_least(limit)
            attention.begin(e, self.dtype, self.states + row * STATE, limit)
        # The keys' sums gain whole strips, so the block is padded with zeros to one.
        furthest.value = (furthest.value + (height - 1)) // height * height
        width = tiles.tile_width(e.target, self.dtype)
        size = self.dtype.itemsize
        with self.by_keys(count, furthest.value) as (top, rows, key, seen), e.when(seen > 0):
            for left, right, depth, result in [
                ("q_rows", "k_turned", at.width, "weights"),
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
            self.multiply(*slopes, rows, panels + key * (width * size), pitch, seen.at_least(0), at.width, *sums, key)
        self.copy(self.areas["for_q"], self.results[0].at(first, 0), count, at.width)
        for left, right, columns, result in [
            ("slopes", "q", at.width, "for_k"),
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
        height = self.e.target.blocks.rows
        with e.range(0, furthest.at_least(1), _KEYS) as key, e.range(0, count, height) as top:
            rows = (count - top).at_most(height)
            seen = Variable(e.int(0))
            with e.range(top, top + rows) as row:
                seen.value = seen.value.at_least((self.states + row * STATE)[0])
            yield top, rows, key, (seen.value - key).at_most(_KEYS)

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

        def gather(key: Vec, lanes: int, tail: Vec | None) -> None:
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

            def body(column: Vec, lanes: int, tail: Vec | None) -> None:
                x = source.at(row, column).origin.load(self.dtype, lanes)
                (result.at(row, 0).origin + column * self.dtype.itemsize).store(x, mask=tail)

            self.e.sweep(0, columns, self.e.lanes(self.dtype), 1, body)
