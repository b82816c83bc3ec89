"""The routines that the `call` primitives name: what NumPy, or on a GPU CuPy, does better than a kernel of ours.

Each takes a `Place`, its operands and its options. It fills the results, or returns what to copy to them.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray, public
from nkern.backends import ordering
from nkern.backends.cuda import complexes, driver
from nkern.backends.ordering import along, flipped
from nkern.backends.recurrences import recurrence
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, OutOfMemoryError
from nkern.infer.passes.steps import Kernel
from nkern.infer.primitives.scalar_ops import holomorphic_names

_LAPACK = ("cholesky", "det", "eig", "eigh", "eigvalsh", "inv", "qr", "slogdet", "solve", "svd")


class Place(NamedTuple):
    """The array library, the results, and where each operand's block begins in its tensor."""

    xp: Any
    out: Sequence[Any]
    origins: Sequence[tuple[int, ...]]

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first operand's origin."""
        return self.origins[0]


class Routine:
    """A step of the kind "call", which is called with an array for each of its views."""

    def __init__(self, kernel: Kernel) -> None:
        assert kernel.call is not None
        self._call, self._writes, self._is_on_gpu = kernel.call, kernel.writes, kernel.device == "cuda"
        self._function = kernel.call.function or named(ROUTINES, kernel.call.routine)
        self._options = dict(kernel.call.options)

    def __call__(self, arrays: Sequence[Any]) -> None:
        arrays = list(map(public, arrays))
        out, can_fail = arrays[-self._writes :], bool(self._call.failure)
        # CuPy refuses some empty operands.
        if not any(x.size for x in out):
            return
        with driver.library() if self._is_on_gpu else contextlib.nullcontext(np) as xp, np.errstate(all="ignore"):
            try:
                place = Place(xp, out, self._call.origins)
                results = self._function(place, *arrays[can_fail : -self._writes], **self._options)
            except np.linalg.LinAlgError:
                if not can_fail:
                    raise
                arrays[0][0], results = 1, [np.nan] * len(out)
            except (MemoryError, RuntimeError) as error:
                if not driver.is_out_of_memory(error):
                    raise
                # NumPy's own temporaries do not come from the pool. A routine that updates cannot start again.
                if not (self._is_on_gpu or self._call.updates) and memory.pool.free_idle():
                    return self(arrays)
                fix = "Split the tensor over more ranks, along an axis that this can keep."
                raise OutOfMemoryError(f"this rank has no room to run {self._call.routine}: {error}", fix) from None
            for target, result in zip(out, results or (), strict=False):
                target[...] = result


def named(table: Any, name: str) -> Any:
    """Return an entry of a table, for a name that may come from a stored job."""
    if name not in table:
        raise ArgumentError(f"there is no routine {name!r:.60}.")
    return table[name] if isinstance(table, dict) else name


def _widened(xp: Any, x: Any) -> Any:
    """Return a copy, with floats in 64 bits. CuPy flushes subnormal float32 to zero, so our own kernel converts."""
    dtype = dtypes.promote(x.dtype, dtypes.float64) if dtypes.is_inexact(x.dtype) else x.dtype
    return x.astype(dtype) if xp is np else DeviceArray.of(x).copy(dtype).exported()


def _unflushed(xp: Any, x: Any) -> Any:
    """Return the same values, in a dtype in which the library keeps subnormal numbers."""
    is_flushed = xp is not np and x.dtype.name in ("bfloat16", "float32", "complex64")
    return _widened(xp, x) if is_flushed else x


def _store(xp: Any, target: Any, values: Any) -> None:
    """Convert and copy an array of the target's shape, keeping subnormal numbers."""
    if xp is np:
        target[...] = values
    else:
        DeviceArray.of(target)[...] = DeviceArray.of(values)


def _map(place: Place, *operands: Any, function: str) -> None:
    function = named(holomorphic_names(), function)
    if place.xp is np:
        getattr(np, function)(*operands, out=place.out[0])
    else:
        complexes.apply(place.xp, function, operands, place.out[0])


def _scan(place: Place, x: Any, before: Any, kind: str, axis: int, backwards: bool) -> None:
    """A running float32 sum would stall at 2**24, so floats run in 64 bits."""
    xp, out = place.xp, flipped(place.out[0], axis, backwards)
    running = _widened(xp, flipped(x, axis, backwards))
    head = running[along(axis, slice(1))]
    if head.size:
        (xp.add if kind == "sum" else xp.multiply)(head, _unflushed(xp, before), out=head)
    _store(xp, out, (xp.cumsum if kind == "sum" else xp.cumprod)(running, axis, running.dtype))


def _product(place: Place, x: Any, axis: int) -> None:
    """Only stored jobs name this one, for a split `cumprod` of complex numbers."""
    xp = place.xp
    _store(xp, place.out[0], xp.prod(_unflushed(xp, x), axis, keepdims=True))


def _sort(place: Place, x: Any, axis: int, descending: bool) -> None:
    xp, (out,) = place.xp, place.out
    if xp is not np and x.dtype == dtypes.float32:
        # The other way looks for zeros, and CuPy would take subnormal numbers for those.
        out[...] = xp.take_along_axis(x, ordering.order(xp, x, axis, descending), axis)
    else:
        ordering.sort(xp, x, axis, descending, out)


def _argsort(place: Place, x: Any, axis: int, descending: bool) -> None:
    _ranked(place, x, ordering.order(place.xp, x, axis, descending), axis, *place.out)


def _top_k(place: Place, x: Any, axis: int, descending: bool) -> None:
    count = place.out[0].shape[axis]
    _ranked(place, x, ordering.first(place.xp, x, count, axis, descending), axis, *place.out[::-1])


def _ranked(place: Place, x: Any, order: Any, axis: int, positions: Any, values: Any = None) -> None:
    place.xp.add(order, place.offsets[axis], out=positions)
    if values is not None and values.size:
        values[...] = place.xp.take_along_axis(x, order, axis)


def _best(place: Place, x: Any, kind: str, axis: int) -> None:
    order = (place.xp.argmax if kind == "max" else place.xp.argmin)(x, axis, keepdims=True)
    _ranked(place, x, order, axis, *place.out)


def _searchsorted(place: Place, line: Any, wanted: Any, side: str) -> list[Any]:
    xp = place.xp
    return [xp.searchsorted(_unflushed(xp, line), _unflushed(xp, wanted), side) if line.size else 0]


def _put(place: Place, index: Any, values: Any, axis: int) -> None:
    xp, (out,) = place.xp, place.out
    index = index - place.offsets[axis] if place.offsets[axis] else index
    if index.size and (xp is not np or index.view(np.uint64).max() >= out.shape[axis]):
        kept = xp.flatnonzero((index >= 0) & (index < out.shape[axis]))
        index, values = index[kept], values[along(axis, kept)]
    if xp is not np and index.size > 1:
        # On a GPU any of those that collide could win, so only the last of each is written.
        order = ordering.order(xp, index, 0)
        last = xp.concatenate([order[:-1][index[order[:-1]] != index[order[1:]]], order[-1:]])
        index, values = index[last], values[along(axis, last)]
    out[along(axis, index)] = values


def _sources(xp: Any, chosen: Any) -> Any:
    """Return each position as often as a mask, or a count for each, says."""
    if chosen.dtype == dtypes.bool_:
        return xp.flatnonzero(chosen)
    if xp is np:
        return np.repeat(np.arange(len(chosen)), chosen)
    ends = xp.cumsum(chosen, 0, dtypes.int64)
    return xp.searchsorted(ends, xp.arange(int(ends[-1])), "right")


def _select(place: Place, x: Any, chosen: Any, axis: int) -> None:
    # In its default mode, NumPy's `take` writes to a buffer first.
    options = {"mode": "clip"} if place.xp is np else {}
    place.xp.take(x, _sources(place.xp, chosen), axis, place.out[0], **options)


def _restore(place: Place, values: Any, chosen: Any, axis: int) -> None:
    xp, (out,) = place.xp, place.out
    out[...] = 0
    if chosen.dtype == dtypes.bool_:
        out[along(axis, _sources(xp, chosen))] = values
    elif (some := xp.flatnonzero(chosen)).size:
        starts = (xp.cumsum(chosen, 0, dtypes.int64) - chosen)[some]
        wide = _widened(xp, values)
        if xp is np:
            out[along(axis, some)] = np.add.reduceat(wide, starts, axis)
        else:
            sums = _run_sums(xp, wide, chosen, axis)[along(axis, starts)]
            out[along(axis, some)] = DeviceArray.of(sums).copy(out.dtype).exported()


def _run_sums(xp: Any, x: Any, lengths: Any, axis: int) -> Any:
    """Add to each slice those after it in its run. CuPy's `reduceat` would let one infinity spoil every later run."""
    runs, step, longest = _sources(xp, lengths), 1, int(lengths.max())
    while step < longest:
        is_same = (runs[step:] == runs[:-step])[(..., *[None] * (x.ndim - 1 - axis))]
        head = x[along(axis, slice(-step))]
        xp.add(head, xp.where(is_same, x[along(axis, slice(step, None))], 0), out=head)
        step *= 2
    return x


def _nonzero(place: Place, mask: Any) -> None:
    place.xp.add(place.xp.flatnonzero(mask), place.offsets[0], out=place.out[0])


def _lapack(place: Place, *operands: Any, function: str, **options: Any) -> Sequence[Any]:
    if function == "solve":
        # CuPy does not broadcast the stacks.
        operands = tuple(place.xp.broadcast_to(x, place.out[0].shape[:-2] + x.shape[-2:]) for x in operands)
    results = getattr(place.xp.linalg, named(_LAPACK, function))(*operands, **options)
    return results if isinstance(results, tuple | list) else [results]


def _triangle(place: Place, block: Any) -> None:
    """Give Q and R of some rows. If they are fewer than the columns, so are Q's columns that are filled."""
    *bases, triangle = place.out
    if bases:
        bases[0][..., : triangle.shape[-2]], triangle[...] = place.xp.linalg.qr(block)
    else:
        triangle[...] = place.xp.linalg.qr(block, "r")


def _matmul(place: Place, a: Any, b: Any) -> list[Any]:
    return [place.xp.matmul(a[..., : b.shape[-2]], b)]


def _fft(place: Place, x: Any, function: str, **options: Any) -> list[Any] | None:
    transform = getattr(place.xp.fft, named(("fft", "ifft", "rfft", "irfft"), function))
    if place.xp is not np:
        return [transform(x, **options)]
    transform(x, **options, out=place.out[0])
    return None


_FUNCTIONS: list[Callable[..., Any]] = [_map, _scan, _product, _sort, _argsort, _top_k, _searchsorted, _put, _select]
_FUNCTIONS += [_best, _restore, _nonzero, _lapack, _triangle, _matmul, _fft]
ROUTINES = {function.__name__[1:]: function for function in _FUNCTIONS} | {"recurrence": recurrence}
