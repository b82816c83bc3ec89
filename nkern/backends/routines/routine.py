"""Runs a step that calls a routine, and turns the library's failures into ours."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import AnyArray, public
from nkern.backends.routines.table import ROUTINES, Place, Results, known
from nkern.infer.dtypes import Array
from nkern.infer.errors import OutOfMemoryError
from nkern.infer.ir.steps import RoutineStep

_NUMPY = contextlib.nullcontext(np)


class Routine:
    """A `RoutineStep`, which is called with an array for each of its views.

    This runs it with NumPy. A GPU's back end overrides `routines` and the public methods.
    """

    routines = ROUTINES

    def __init__(self, kernel: RoutineStep) -> None:
        self._call = kernel.call
        self._writes = kernel.writes
        self._function = kernel.call.function or self.routines[known(kernel.call.routine, self.routines)]
        for is_mapped in reversed(kernel.call.mapped):
            self._function = functools.partial(_for_each_row, self._function, is_mapped)
        self._options = dict(kernel.call.options)

    def library(self) -> contextlib.AbstractContextManager[ModuleType]:
        """Give the array library, for a block."""
        return _NUMPY

    def is_out_of_memory(self, error: Exception) -> bool:
        """Return whether an error of the library's says that there is no room."""
        return isinstance(error, MemoryError)

    def make_room(self) -> bool:
        """Free the memory that is idle but out of the library's reach, and return whether there was any."""
        return memory.pool.free_idle()

    def __call__(self, given: Sequence[AnyArray]) -> None:
        arrays = list(map(public, given))
        out = arrays[-self._writes :]
        # CuPy refuses some empty operands.
        if not any(x.size for x in out):
            return
        # A routine that can fail has its fault's words first.
        can_fail = bool(self._call.failure)
        operands = arrays[can_fail : -self._writes]
        with self.library() as xp, np.errstate(all="ignore"):
            try:
                results = self._function(Place(xp, out, self._call.origins), *operands, **self._options)
            except np.linalg.LinAlgError:
                if not can_fail:
                    raise
                arrays[0][0] = 1
                results = [np.nan] * len(out)
            except (MemoryError, RuntimeError) as error:
                if not self.is_out_of_memory(error):
                    raise
                # A routine that updates its operand cannot start again.
                if not self._call.updates and self.make_room():
                    return self(given)
                fix = "Split the tensor over more ranks, along an axis that this can keep."
                raise OutOfMemoryError(f"this rank has no room to run {self._call.routine}: {error}", fix) from None
            for target, result in zip(out, results or (), strict=False):
                target[...] = result


def _for_each_row(
    function: Callable[..., Results], is_mapped: Sequence[bool], place: Place, *operands: Array, **options: object
) -> None:
    """Call a routine for each row of its results, on that row of each operand that `is_mapped`."""
    origins = [origin[1:] if has_rows else origin for origin, has_rows in zip(place.origins, is_mapped, strict=True)]
    # A routine that updates its first operand is not given that one.
    given = list(zip(operands, is_mapped[len(is_mapped) - len(operands) :], strict=True))
    for row in range(place.out[0].shape[0]):
        out = [x[row, ...] for x in place.out]
        rows = [x[row, ...] if has_rows else x for x, has_rows in given]
        results = function(Place(place.xp, out, origins), *rows, **options)
        for target, result in zip(out, results or (), strict=False):
            target[...] = result
