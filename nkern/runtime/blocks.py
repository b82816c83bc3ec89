"""Runs a user's function on one rank's blocks, and checks what it gives."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import is_cupy_array
from nkern.backends.routines.place import Place
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentTypeError, DTypeError, ShapeError

# The parameters that nkern fills in, if a function has them.
SUPPLIED = ("out", "offset", "global_shape")


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """Return a function's parameters, or None if it does not tell them, as a ufunc does not."""
    if hasattr(function, "nin"):
        return None
    try:
        return inspect.signature(getattr(function, "py_func", function))
    except ValueError:
        return None


class BlockFunction:
    """A routine. Its arrays are the operands' blocks, and then the run-time numbers."""

    def __init__(self, function: Callable[..., Any], name: str, reduction: str | None, casts: bool) -> None:
        self._function, self._name, self._reduction, self._casts = function, name, reduction, casts
        signature = signature_of(function)
        self._supplied = [name for name in SUPPLIED if signature and name in signature.parameters]
        # Numba's declared signatures refuse read-only arrays.
        self._needs_copies = not getattr(function, "_can_compile", True)

    def __call__(
        self,
        place: Place,
        *arrays: Any,
        numbers: Sequence[str],
        static: Sequence[tuple[str, Any]],
        axes: Sequence[tuple[int, int, int, bool]],
    ) -> None:
        """`axes` has, for each factor, an operand and axis that show it, its extent, and whether it is reduced."""
        count, several = len(arrays) - len(numbers), len(place.out) > 1
        if any(is_reduced and extent and not arrays[at].shape[axis] for at, axis, extent, is_reduced in axes):
            # Many functions refuse to reduce nothing.
            for out in place.out:
                out[...] = dtypes.identity(self._reduction or "sum", out.dtype)
            return
        supplied = {
            "out": tuple(place.out) if several else place.out[0],
            "offset": tuple(place.origins[at][axis] for at, axis, _, _ in axes),
            "global_shape": tuple(extent for _, _, extent, _ in axes),
        }
        options = {name: x.item() for name, x in zip(numbers, arrays[count:], strict=True)}
        options |= {**dict(static), **{name: supplied[name] for name in self._supplied}}
        for out in place.out if "out" in options else ():
            out[...] = 0 if self._reduction in (None, "sum") else dtypes.identity(self._reduction or "", out.dtype)
        returned = self._function(*map(self._prepared, arrays[:count]), **options)
        if "out" in options and returned is None:
            return
        if several and not (isinstance(returned, tuple | list) and len(returned) == len(place.out)):
            raise ArgumentTypeError(f"{self._name} must return {len(place.out)} arrays, as its signature says.")
        for out, result in zip(place.out, returned if several else [returned], strict=True):
            if result is not out:
                out[...] = self._checked(foreign.viewed(result), out, arrays[:count])

    def _prepared(self, x: Any) -> Any:
        """Every layout gives the function the same kind of array, so Numba compiles it once."""
        x = x if x.flags.c_contiguous and not self._needs_copies else x.copy()
        return memory.read_only(x) if isinstance(x, np.ndarray) and not self._needs_copies else x

    def _checked(self, result: Any, out: Any, operands: Sequence[Any]) -> Any:
        result = np.asarray(result) if isinstance(result, int | float | complex | np.generic) else result
        if not (isinstance(result, np.ndarray) or is_cupy_array(result)):
            fix = "Return an array, or take a parameter out and fill that."
            raise ArgumentTypeError(f"{self._name} returned a {type(result).__name__}.", fix)
        if result.ndim and is_cupy_array(result) != is_cupy_array(out):
            fix = "Return CuPy's arrays for tensors on the GPU, or pass host=True for a function of NumPy's."
            raise ArgumentTypeError(f"{self._name} returned an array on another device than its operands'.", fix)
        if result.shape != out.shape:
            raise ShapeError(
                f"{self._name} returned shape {result.shape} for blocks of {[x.shape for x in operands]}, "
                f"but its signature says {out.shape}.",
                "Take extents from the arrays that it is given, which are this rank's blocks.",
            )
        kinds = ["bifc".index(dtypes.kind(dtypes.as_dtype(x.dtype)).replace("u", "i")) for x in (result, out)]
        would_wrap = out.dtype in dtypes.INTEGERS and not np.can_cast(result.dtype, out.dtype)
        if kinds[0] > kinds[1] or (not self._casts and (kinds[0] < kinds[1] or would_wrap)):
            raise DTypeError(
                f"{self._name} returned {result.dtype}, but {out.dtype} was expected.", "Pass dtype= to op."
            )
        return result if result.ndim or is_cupy_array(result) else result.astype(out.dtype)[()]
