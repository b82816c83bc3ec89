"""Runs the routines with CuPy."""

from contextlib import AbstractContextManager
from types import ModuleType

from nkern.backends.cuda import complexes, driver
from nkern.backends.routines.place import Place, known
from nkern.backends.routines.routine import Routine
from nkern.backends.routines.table import ROUTINES
from nkern.infer.dtypes import Array
from nkern.infer.primitives.scalar_ops import holomorphic_names


def _map(place: Place, *operands: Array, function: str) -> None:
    complexes.apply(place.xp, known(function, holomorphic_names()), operands, place.out[0])


class CupyRoutine(Routine):
    """A routine on a GPU."""

    routines = ROUTINES | {"map": _map}

    def library(self) -> AbstractContextManager[ModuleType]:
        return driver.library()

    def is_out_of_memory(self, error: Exception) -> bool:
        return driver.is_out_of_memory(error)

    def make_room(self) -> bool:
        # CuPy has freed its own pool before it gives up.
        return False
