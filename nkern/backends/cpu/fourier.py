"""The code for fast Fourier transforms down the rows of a block, with one column in each lane.

A few columns at a time are copied to scratch memory in digit-reversed order, transformed there in float64, and copied
out. Lanes never mix, so neither does a NaN in one line reach another, nor do the threads change a bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.backends.cpu import tiles
from nkern.backends.cpu.emitter import Emitter, FunctionCode, Pointer, Record
from nkern.backends.cpu.tiles import Matrix
from nkern.backends.llvm.flow import Int, Variable
from nkern.backends.llvm.vectors import Vec, concatenated
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

RADICES = (4, 2, 3, 5)
# The parameters that follow the two operands' strides. Those from `radices` to `factors` are the addresses of tables.
_PARAMETERS = ("points", "scale", "radices", "places", "roots", "factors", "pitch_of_factors")
_ROOT_BYTES = dtypes.complex128.itemsize


@dataclass(frozen=True)
class Side:
    """The operand or the result: the dtype of a number's parts, and whether its columns are adjacent."""

    dtype: DType
    is_adjacent: bool


@dataclass(frozen=True)
class FourierKernel(FunctionCode):
    """Determines the code, which serves every length.

    A line of real numbers is taken as half as many complex ones, and `factors` are then the roots of its whole length.
    If the kernel `has_twiddles`, they are a matrix that multiplies its result.
    """

    source: Side
    result: Side
    is_inverse: bool
    is_real: bool = False
    has_twiddles: bool = False

    def write(self, e: Emitter) -> None:
        *_, start, stop, _ = e.arguments
        with e.range(start, stop, e.lanes(dtypes.float64)) as column:
            _Writer(self, e, column).write()


@dataclass(frozen=True)
class _Complex:
    real: Vec
    imag: Vec

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "_Complex") -> "_Complex":
        real = self.real.fma(other.real, -(self.imag * other.imag))
        imag = self.real.fma(other.imag, self.imag * other.real)
        return _Complex(real, imag)

    def scaled(self, factor: Vec | float) -> "_Complex":
        return _Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imag)

    def times_minus_i(self) -> "_Complex":
        return _Complex(self.imag, -self.real)

    def swapped(self) -> "_Complex":
        return _Complex(self.imag, self.real)


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """Return the transform of 2 or 4 numbers, or of an odd count."""
    count = len(x)
    if count == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if count == 4:
        even, odd = _butterfly(x[::2]), _butterfly(x[1::2])
        turned = odd[1].times_minus_i()
        return [even[0] + odd[0], even[1] + turned, even[0] - odd[0], even[1] - turned]
    half = range(1, count // 2 + 1)
    sums = [x[k] + x[-k] for k in half]
    differences = [x[k] - x[-k] for k in half]
    results = [sum(sums, x[0])] * count
    for frequency in half:
        angles = [math.tau * (frequency * k % count) / count for k in half]
        cosines = [term.scaled(math.cos(angle)) for term, angle in zip(sums, angles, strict=True)]
        sines = [term.scaled(math.sin(angle)) for term, angle in zip(differences, angles, strict=True)]
        even_part = sum(cosines, x[0])
        odd_part = sum(sines[1:], sines[0]).times_minus_i()
        results[frequency] = even_part + odd_part
        results[-frequency] = even_part - odd_part
    return results


class _Columns:
    """One vector's worth of the columns of a complex matrix."""

    def __init__(self, e: Emitter, matrix: Matrix, side: Side, first: Vec, stop: Vec) -> None:
        self._matrix = matrix
        self._side = side
        self._lanes = lanes = e.lanes(dtypes.float64)
        self._mask = e.first(2 * (stop - first), 2 * lanes)
        # Lanes past the last column have its address.
        self._columns = [(first + lane).at_most(stop - 1) for lane in range(lanes)]

    def load(self, row: Int) -> _Complex:
        dtype = self._side.dtype
        if self._side.is_adjacent:
            parts = self._at(row, 0).load(dtype, 2 * self._lanes, self._mask)
        else:
            parts = concatenated([self._at(row, lane).load(dtype, 2) for lane in range(self._lanes)])
        real, imag = (parts.shuffle(range(part, parts.lanes, 2)).to(dtypes.float64) for part in (0, 1))
        return _Complex(real, imag)

    def store(self, row: Int, x: _Complex) -> None:
        picks = [lane + part * self._lanes for lane in range(self._lanes) for part in (0, 1)]
        parts = x.real.shuffle(picks, x.imag).to(self._side.dtype)
        if self._side.is_adjacent:
            self._at(row, 0).store(parts, mask=self._mask)
            return
        # Backwards, so that the last column's own lane overwrites what those past it store.
        for lane in reversed(range(self._lanes)):
            self._at(row, lane).store(parts.shuffle([2 * lane, 2 * lane + 1]))

    def _at(self, row: Int, lane: int) -> Pointer:
        return self._matrix.at(row, self._columns[lane]).origin


class _Writer:
    """An inverse transform is a forward one with the real and imaginary parts swapped in scratch memory."""

    def __init__(self, kernel: FourierKernel, e: Emitter, column: Vec) -> None:
        _, parameters, *_, stop, scratch = e.arguments
        self._kernel = kernel
        self._e = e
        self._scratch: Pointer = scratch
        self._lanes = e.lanes(dtypes.float64)
        source, result = tiles.operands(e, 2)
        self._source = _Columns(e, source, kernel.source, column, stop)
        self._result = _Columns(e, result, kernel.result, column, stop)
        own = Record(parameters + 4 * 8, _PARAMETERS)
        self._points = own["points"]
        self._scale = own["scale"].viewed(dtypes.float64)
        self._radices = own.follow("radices")
        self._places = own.follow("places")
        self._roots = own.follow("roots")
        self._factors = own.follow("factors")
        twiddles = Matrix(self._factors, own["pitch_of_factors"], _ROOT_BYTES)
        self._twiddles = _Columns(e, twiddles, Side(dtypes.float64, True), column, stop)

    def write(self) -> None:
        kernel = self._kernel
        if kernel.is_real and kernel.is_inverse:
            self._read_half_spectrum()
        else:
            with self._e.range(0, self._points) as row:
                self._enter(row, self._source.load(row))
        self._transform()
        if kernel.is_real and not kernel.is_inverse:
            self._write_half_spectrum()
            return
        with self._e.range(0, self._points) as row:
            x = self._load(row)
            x = x * self._twiddles.load(row) if kernel.has_twiddles else x.scaled(self._scale)
            self._result.store(row, x.swapped() if kernel.is_inverse else x)

    def _enter(self, row: Int, x: _Complex) -> None:
        self._store(self._places[row], x.swapped() if self._kernel.is_inverse else x)

    def _transform(self) -> None:
        """Each pass joins `radix` neighbouring transforms of `length` points into one."""
        e = self._e
        length, passes = Variable(e.int(1)), Variable(e.int(0))
        with e.repeat(lambda: length.value < self._points):
            chosen = self._radices[passes.value]
            for radix in RADICES:
                with e.when(chosen.equals(radix)):
                    self._pass(radix, length.value)
            length.value *= chosen
            passes.value += 1

    def _pass(self, radix: int, length: Vec) -> None:
        spacing = self._points // (length * radix)
        with self._e.range(0, self._points, length * radix) as group:
            self._join([group + length * part for part in range(radix)], None)
            with self._e.range(1, length) as position:
                self._join([group + position + length * part for part in range(radix)], position * spacing)

    def _join(self, rows: Sequence[Vec], power: Vec | None) -> None:
        """Transform some rows, having multiplied them by the successive powers of a root, unless that is 1."""
        x = list(map(self._load, rows))
        if power is not None:
            x[1:] = [x[part] * _root(self._roots, power * part) for part in range(1, len(x))]
        for row, y in zip(rows, _butterfly(x), strict=True):
            self._store(row, y)

    def _read_half_spectrum(self) -> None:
        """The imaginary parts of the first and the last frequency are ignored."""
        first = self._source.load(0).real
        last = self._source.load(self._points).real
        self._enter(0, _Complex(first + last, first - last))
        with self._e.range(1, self._points // 2 + 1) as row:
            mirror = self._points - row
            factor = _root(self._factors, row).times_minus_i().conjugate()
            low, high = _untangled(self._source.load(row), self._source.load(mirror), factor)
            self._enter(mirror, high)
            self._enter(row, low)

    def _write_half_spectrum(self) -> None:
        ends = self._load(0)
        zero = ends.real.constant(0)
        self._result.store(0, _Complex((ends.real + ends.imag) * self._scale, zero))
        self._result.store(self._points, _Complex((ends.real - ends.imag) * self._scale, zero))
        half = self._scale * 0.5
        with self._e.range(1, self._points // 2 + 1) as row:
            mirror = self._points - row
            factor = _root(self._factors, row).times_minus_i()
            low, high = _untangled(self._load(row).scaled(half), self._load(mirror).scaled(half), factor)
            self._result.store(mirror, high)
            self._result.store(row, low)

    def _load(self, row: Int) -> _Complex:
        real, imag = (at.load(dtypes.float64, self._lanes) for at in self._parts(row))
        return _Complex(real, imag)

    def _store(self, row: Int, x: _Complex) -> None:
        real, imag = self._parts(row)
        real.store(x.real)
        imag.store(x.imag)

    def _parts(self, row: Int) -> tuple[Pointer, Pointer]:
        real = self._scratch + row * (self._lanes * _ROOT_BYTES)
        return real, real + self._lanes * dtypes.float64.itemsize


def _root(table: Pointer, power: Vec) -> _Complex:
    at = table + power * _ROOT_BYTES
    return _Complex(at.load(dtypes.float64), (at + dtypes.float64.itemsize).load(dtypes.float64))


def _untangled(low: _Complex, high: _Complex, factor: _Complex) -> tuple[_Complex, _Complex]:
    """Convert a frequency and its mirror image, between a real line's spectrum and that of its pairs of elements."""
    even = low + high.conjugate()
    odd = (low - high.conjugate()) * factor
    return even + odd, (even - odd).conjugate()
