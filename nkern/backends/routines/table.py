"""Each routine, by its name. It takes a `Place`, its operands and its options.

It fills the results, or returns what to copy to them.
"""

from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import NamedTuple, cast

import numpy as np

from nkern.arrays.devices import DeviceArray
from nkern.backends.routines import ordering
from nkern.backends.routines.ordering import along, flipped
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError
from nkern.infer.primitives.scalar_ops import holomorphic_names

Results = Sequence[Array | float] | None

_LAPACK = ("cholesky", "det", "eig", "eigh", "eigvalsh", "inv", "qr", "slogdet", "solve", "svd")
_OF_INTEGERS = {"gcd", "lcm"}
_TRANSFORMS = ("fft", "ifft", "rfft", "irfft")


class Place(NamedTuple):
    """The array library, the results, and where each operand's block begins in its tensor."""

    xp: ModuleType
    out: Sequence[Array]
    origins: Sequence[tuple[int, ...]]


def known(name: str, names: Collection[str]) -> str:
    """Return a name that may come from a stored job, having refused one that is not listed."""
    if name not in names:
        raise ArgumentError(f"there is no routine {name!r:.60}.")
    return name


def _widened(xp: ModuleType, x: Array) -> Array:
    """Return a copy, with floats in 64 bits. CuPy flushes subnormal float32 to zero, so our own kernel converts."""
    dtype = dtypes.promote(x.dtype, dtypes.float64) if dtypes.is_inexact(x.dtype) else x.dtype
    return x.astype(dtype) if xp is np else DeviceArray.of(x).copy(dtype).exported()


def _unflushed(xp: ModuleType, x: Array) -> Array:
    """Return the same values, in a dtype in which the library keeps subnormal numbers."""
    is_flushed = xp is not np and x.dtype.name in ("bfloat16", "float32", "complex64")
    return _widened(xp, x) if is_flushed else x


def _store(xp: ModuleType, target: Array, values: Array) -> None:
    """Convert and copy an array of the target's shape, keeping subnormal numbers."""
    if xp is np:
        target[...] = values
    else:
        DeviceArray.of(target)[...] = DeviceArray.of(values)


def _map(place: Place, *operands: Array, function: str) -> None:
    getattr(np, known(function, holomorphic_names() | _OF_INTEGERS))(*operands, out=place.out[0])


def _scan(place: Place, x: Array, before: Array, kind: str, axis: int, backwards: bool) -> None:
    """A running float32 sum would stall at 2**24, so floats run in 64 bits."""
    xp = place.xp
    out = flipped(place.out[0], axis, backwards)
    running = _widened(xp, flipped(x, axis, backwards))
    head = running[along(axis, slice(1))]
    combine, accumulate = (xp.add, xp.cumsum) if kind == "sum" else (xp.multiply, xp.cumprod)
    if head.size:
        combine(head, _unflushed(xp, before), out=head)
    _store(xp, out, accumulate(running, axis, running.dtype))


def _product(place: Place, x: Array, axis: int) -> None:
    """Only stored jobs name this one, for a split `cumprod` of complex numbers."""
    xp = place.xp
    _store(xp, place.out[0], xp.prod(_unflushed(xp, x), axis, keepdims=True))


def _sort(place: Place, x: Array, axis: int, descending: bool) -> None:
    xp = place.xp
    (out,) = place.out
    if xp is not np and x.dtype == dtypes.float32:
        # The other way looks for zeros, and CuPy would take subnormal numbers for those.
        out[...] = xp.take_along_axis(x, ordering.order(xp, x, axis, descending), axis)
    else:
        ordering.sort(xp, x, axis, descending, out)


def _argsort(place: Place, x: Array, axis: int, descending: bool) -> None:
    _ranked(place, x, ordering.order(place.xp, x, axis, descending), axis, *place.out)


def _top_k(place: Place, x: Array, axis: int, descending: bool) -> None:
    count = place.out[0].shape[axis]
    _ranked(place, x, ordering.first(place.xp, x, count, axis, descending), axis, *place.out[::-1])


def _ranked(place: Place, x: Array, order: Array, axis: int, positions: Array, values: Array | None = None) -> None:
    place.xp.add(order, place.origins[0][axis], out=positions)
    if values is not None and values.size:
        values[...] = place.xp.take_along_axis(x, order, axis)


def _best(place: Place, x: Array, kind: str, axis: int) -> None:
    order = (place.xp.argmax if kind == "max" else place.xp.argmin)(x, axis, keepdims=True)
    _ranked(place, x, order, axis, *place.out)


def _searchsorted(place: Place, line: Array, wanted: Array, side: str) -> Results:
    xp = place.xp
    return [xp.searchsorted(_unflushed(xp, line), _unflushed(xp, wanted), side) if line.size else 0]


def _put(place: Place, index: Array, values: Array, axis: int) -> None:
    xp = place.xp
    (out,) = place.out
    origin = place.origins[0][axis]
    index = index - origin if origin else index
    if index.size and (xp is not np or index.view(np.uint64).max() >= out.shape[axis]):
        kept = xp.flatnonzero((index >= 0) & (index < out.shape[axis]))
        index, values = index[kept], values[along(axis, kept)]
    if xp is not np and index.size > 1:
        # On a GPU any of those that collide could win, so only the last of each is written.
        order = ordering.order(xp, index, 0)
        last = xp.concatenate([order[:-1][index[order[:-1]] != index[order[1:]]], order[-1:]])
        index, values = index[last], values[along(axis, last)]
    out[along(axis, index)] = values


def _sources(xp: ModuleType, chosen: Array) -> Array:
    """Return each position as often as a mask, or a count for each, says."""
    if chosen.dtype == dtypes.bool_:
        return cast(Array, xp.flatnonzero(chosen))
    if xp is np:
        return np.repeat(np.arange(len(chosen)), chosen)
    ends = xp.cumsum(chosen, 0, dtypes.int64)
    return cast(Array, xp.searchsorted(ends, xp.arange(int(ends[-1])), "right"))


def _select(place: Place, x: Array, chosen: Array, axis: int) -> None:
    # In its default mode, NumPy's `take` writes to a buffer first.
    options = {"mode": "clip"} if place.xp is np else {}
    place.xp.take(x, _sources(place.xp, chosen), axis, place.out[0], **options)


def _restore(place: Place, values: Array, chosen: Array, axis: int) -> None:
    xp = place.xp
    (out,) = place.out
    out[...] = 0
    if chosen.dtype == dtypes.bool_:
        out[along(axis, _sources(xp, chosen))] = values
        return
    some = xp.flatnonzero(chosen)
    if some.size:
        starts = (xp.cumsum(chosen, 0, dtypes.int64) - chosen)[some]
        wide = _widened(xp, values)
        if xp is np:
            out[along(axis, some)] = np.add.reduceat(wide, starts, axis)
        else:
            sums = _run_sums(xp, wide, chosen, axis)[along(axis, starts)]
            out[along(axis, some)] = DeviceArray.of(sums).copy(out.dtype).exported()


def _run_sums(xp: ModuleType, x: Array, lengths: Array, axis: int) -> Array:
    """Add to each slice those after it in its run. CuPy's `reduceat` would let one infinity spoil every later run."""
    runs = _sources(xp, lengths)
    longest = int(lengths.max())
    step = 1
    while step < longest:
        is_same = (runs[step:] == runs[:-step])[(..., *[None] * (x.ndim - 1 - axis))]
        head = x[along(axis, slice(-step))]
        xp.add(head, xp.where(is_same, x[along(axis, slice(step, None))], 0), out=head)
        step *= 2
    return x


def _nonzero(place: Place, mask: Array) -> None:
    place.xp.add(place.xp.flatnonzero(mask), place.origins[0][0], out=place.out[0])


def _lapack(place: Place, *operands: Array, function: str, **options: object) -> Results:
    if function == "solve":
        # CuPy does not broadcast the stacks.
        operands = tuple(place.xp.broadcast_to(x, place.out[0].shape[:-2] + x.shape[-2:]) for x in operands)
    results = getattr(place.xp.linalg, known(function, _LAPACK))(*operands, **options)
    return results if isinstance(results, tuple | list) else [results]


def _triangle(place: Place, block: Array) -> None:
    """Give Q and R of some rows. If they are fewer than the columns, so are Q's columns that are filled."""
    *bases, triangle = place.out
    if bases:
        bases[0][..., : triangle.shape[-2]], triangle[...] = place.xp.linalg.qr(block)
    else:
        triangle[...] = place.xp.linalg.qr(block, "r")


def _matmul(place: Place, a: Array, b: Array) -> Results:
    return [place.xp.matmul(a[..., : b.shape[-2]], b)]


def _fft(place: Place, x: Array, function: str, **options: object) -> Results:
    transform = getattr(place.xp.fft, known(function, _TRANSFORMS))
    if place.xp is not np:
        return [transform(x, **options)]
    transform(x, **options, out=place.out[0])
    return None


def _sliding_sums(place: Place, x: Array, kernel: Array, start: int, stop: int) -> None:
    """Give the sum of the products with the kernel at each position. Only `start` to `stop` is not padding."""
    (out,) = place.out
    (origin,) = place.origins[0]
    low = min(max(start - origin, 0), x.size)
    signal = x[low : max(stop - origin, 0)]
    out[...] = 0
    if signal.size == x.size >= kernel.size:
        out[: x.size - kernel.size + 1] = place.xp.convolve(x, kernel[::-1], "valid")
    elif signal.size:
        first = low - (kernel.size - 1)
        sums = place.xp.convolve(signal, kernel[::-1], "full")
        out[max(first, 0) : low + signal.size] = sums[max(-first, 0) :]


def _recurrence(place: Place, a: Array, b: Array, axis: int, backwards: bool) -> None:
    """Fill the result with the s for which `s[i] = a[i] * s[i - 1] + b[i]` along an axis, from 0."""
    xp = place.xp
    a, b, out = (flipped(x, axis, backwards) for x in (a, b, place.out[0]))
    _solve(xp.multiply, a, b, out, axis)
    if xp.flatnonzero(out != out).size:
        # A term that has a factor of 0 is absent, even if its other factors have overflowed.
        _solve(lambda x, y: xp.where((x == 0) | (y == 0), 0, x * y), a, b, out, axis)


def _solve(times: Callable[[Array, Array], Array], a: Array, b: Array, out: Array, axis: int) -> None:
    """Two steps in a row are one step of the same form. That gives the odd positions, and those give the even ones."""
    first = along(axis, slice(1))
    out[first] = b[first]
    if out.shape[axis] > 1:
        odd, before = along(axis, slice(1, None, 2)), along(axis, slice(0, -1, 2))
        _solve(times, times(a[odd], a[before]), times(a[odd], b[before]) + b[odd], out[odd], axis)
    if out.shape[axis] > 2:
        even, before = along(axis, slice(2, None, 2)), along(axis, slice(1, -1, 2))
        out[even] = times(a[even], out[before]) + b[even]


ROUTINES: dict[str, Callable[..., Results]] = {
    "map": _map,
    "scan": _scan,
    "product": _product,
    "sort": _sort,
    "argsort": _argsort,
    "top_k": _top_k,
    "best": _best,
    "searchsorted": _searchsorted,
    "put": _put,
    "select": _select,
    "restore": _restore,
    "nonzero": _nonzero,
    "lapack": _lapack,
    "triangle": _triangle,
    "matmul": _matmul,
    "fft": _fft,
    "sliding_sums": _sliding_sums,
    "recurrence": _recurrence,
}
