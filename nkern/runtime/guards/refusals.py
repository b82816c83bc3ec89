"""What a traced function may not do, because a program could not do it again at each call."""

import io
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nkern.infer.errors import TracingError, user_line
from nkern.runtime.draws import Stream
from nkern.runtime.guards.libraries import library_of
from nkern.runtime.guards.objects import is_generator
from nkern.runtime.guards.sources import Source, Sources

_DRAW_FIX = "Draw with nkern.numpy.random, or with nk.random from a key that is passed in, or pass the numbers in."
_COLLECTIVE_FIX = "Call it outside and pass the result in, or compute with tensors, whose collectives are planned."
_SEEDERS = {"seed", "manual_seed", "set_state", "setstate", "set_rng_state"}
_STATE_READERS = {"get_state", "getstate", "initial_seed"}
_MAKERS = {"default_rng", "RandomState", "Random", "SeedSequence", "PCG64", "MT19937", "Philox", "SFC64"}
_FILE_READERS = {"next", "read", "readline", "readlines"}
_ENTROPY = {"urandom", "uuid4", "token_bytes", "randbelow"}
# These may draw from NumPy's or PyTorch's global generator without being given it.
DRAWING_LIBRARIES = ("scipy", "sklearn", "torch", "pandas")


class Refusals:
    """Checks the calls that one trace makes to libraries.

    Attributes:
        error: the refusal, kept in case the function catches it.
    """

    def __init__(self, name: str, sources: Sources) -> None:
        self._name = name
        self._sources = sources
        self._seeded: set[int | str] = set()
        self.error: TracingError | None = None

    def refuse(self, deed: str, fix: str, line: str = "") -> TracingError:
        cause = f"it {deed}, which would happen only when it is traced, not at each call."
        return self.refuse_because(cause, fix, line)

    def refuse_because(self, cause: str, fix: str, line: str = "") -> TracingError:
        self.error = TracingError(cause, fix)
        self.error.op = self._name
        self.error.line = line or user_line()
        return self.error

    def array_write(self, source: Source, line: str = "") -> TracingError:
        fix = "Pass the array as an argument, or keep that state in a tensor."
        return self.refuse(f"writes into the captured array {source.name}", fix, line)

    def check_call(self, library: str | None, name: str, arguments: Sequence[object]) -> None:
        """Refuse a draw or a collective. A method's arguments start with its instance."""
        first = arguments[0] if arguments else None
        if name in _SEEDERS and library in ("numpy", "random", "_random", "torch"):
            is_method = is_generator(first)
            if all(x is None for x in arguments[is_method:]):
                raise self.refuse("seeds a generator from the system", _DRAW_FIX)
            self._seeded.add(self._identity(first) if is_method else str(library))
            return
        is_unseeded = name in _MAKERS and library in ("numpy", "random") and first is None
        if is_unseeded or name in _ENTROPY or isinstance(first, random.SystemRandom):
            raise self.refuse("draws random numbers that have no seed", _DRAW_FIX)
        if library == "numpy" and name in ("sample", "ranf"):
            self._check_draw(getattr(np.random.random, "__self__", None))
        for x in arguments:
            if is_generator(x) and name not in _STATE_READERS:
                self._check_draw(x)
            elif isinstance(x, Stream) and library in DRAWING_LIBRARIES:
                raise self.refuse(f"has {library} draw random numbers", _DRAW_FIX)
        if _communicates(first, name):
            raise self.refuse(f"calls {name} on plain values", _COLLECTIVE_FIX)
        source = self._sources.of(first) if isinstance(first, io.IOBase) and name in _FILE_READERS else None
        if source is not None:
            raise self.refuse(f"reads on in the file {source.name}", "Read it outside, and pass the values in.")
        if library in ("queue", "_queue", "multiprocessing") and name in ("get", "get_nowait", "recv"):
            raise self.refuse("takes from a queue", "Take the item outside, and pass it in.")

    def check_not_iterator(self, source: Source) -> None:
        """Refuse to advance a captured iterator. One of the user's own classes is followed instead."""
        x = source.value
        is_followed = library_of(getattr(type(x), "__next__", None)) is None
        if isinstance(x, Iterator) and not is_followed and not isinstance(x, io.IOBase):
            raise self.refuse(f"advances the iterator {source.name}", "Take the item outside, and pass it in.")

    def check_global_states(self, before: dict[str, Any]) -> None:
        """Refuse the call that has just ended if it drew from a global generator."""
        for library, state in global_states().items():
            if before.get(library, state) != state and library not in self._seeded:
                raise self.refuse(f"draws from the global generator of {library}", _DRAW_FIX)

    def _identity(self, generator: object) -> int | str:
        if generator is getattr(np.random.random, "__self__", None):
            return "numpy"
        return "random" if generator is getattr(random.random, "__self__", None) else id(generator)

    def _check_draw(self, generator: object) -> None:
        identity = self._identity(generator)
        source = self._sources.of(generator)
        if identity in self._seeded:
            return
        if isinstance(identity, str):
            raise self.refuse(f"draws from the global generator of {identity}", _DRAW_FIX)
        if source is not None:
            raise self.refuse(f"draws from the generator {source.name}", _DRAW_FIX)


def global_states() -> dict[str, Any]:
    _, words, *rest = np.random.get_state()
    states: dict[str, Any] = {"numpy": (np.asarray(words).tobytes(), rest)}
    torch = sys.modules.get("torch")
    if torch is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def _communicates(x: object, method: str) -> bool:
    kind = type(x)
    if kind.__module__ == "nkern.comm.group":
        return not method.startswith("_") and hasattr(kind, method)
    is_communicator = kind.__module__ == "mpi4py.MPI" and hasattr(kind, "Barrier")
    return is_communicator and hasattr(kind, method) and not method.startswith(("Get_", "Is_", "_"))
