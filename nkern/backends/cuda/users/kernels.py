"""Launches a numba-cuda dispatcher, from nkern's cache and on CuPy's current stream. Only a compile imports Numba."""

import builtins
import functools
import math
from typing import Any

from nkern.arrays.devices import DeviceArray
from nkern.arrays.transfers import to_host
from nkern.backends import cache
from nkern.backends.cuda import driver, loader
from nkern.backends.cuda.code import MOST_WORDS, Architecture, Code
from nkern.backends.cuda.users import arguments, grids, notes
from nkern.backends.cuda.users.arguments import Argument, ArgumentType
from nkern.backends.cuda.users.grids import Grid
from nkern.backends.cuda.users.snapshots import Dispatcher, Snapshot
from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError

_SOURCES = ("backends/cuda/users/*.py",)
# The options of `cuda.jit` that change a kernel's code here.
_OPTIONS = ("fastmath", "launch_bounds", "max_registers")
# The options that only Numba's own launch can honour.
_REFUSED = ("link", "extensions")

# Kernels that are alike share their code, even if a function defines one anew at each call.
_binaries: dict[Code, "_Binary"] = {}


def kernel_of(dispatcher: Dispatcher) -> "Kernel":
    """Return a dispatcher's kernel, which lives as long as it does."""
    if "_nkern_kernel" not in vars(dispatcher):
        dispatcher._nkern_kernel = Kernel(dispatcher)
    kernel: Kernel = dispatcher._nkern_kernel
    return kernel


class _Binary:
    """A kernel that is compiled for some types."""

    def __init__(self, text: str, image: bytes, entry: str) -> None:
        ptx, self.notes = notes.split(text)
        self.habits = grids.Habits.of(ptx, self.notes.indexings)
        # It gives the loaded function that may use so much dynamic shared memory.
        self.function = functools.cache(functools.partial(driver.load, image, entry))


class Kernel:
    """A user's kernel. It is compiled again when a global or a function that it reads is changed."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.name = str(dispatcher.py_func.__name__)
        given = dispatcher.targetoptions
        for option in _REFUSED:
            if given.get(option):
                fix = "Launch it as kernel[blocks, threads](...) in a Python function, and make that the op."
                raise UnsupportedError(f"{self.name} has the option {option}, which needs Numba's own launch.", fix)
        self._dispatcher = dispatcher
        self._options: dict[str, Any] = {name: given.get(name) for name in _OPTIONS}
        bounds = self._options["launch_bounds"]
        self._most_threads: int | None = bounds[0] if isinstance(bounds, tuple | list) else bounds
        self._state: tuple[Snapshot, dict[object, _Binary]] | None = None

    def snapshot(self) -> Snapshot:
        return self._current()[0]

    def _current(self) -> tuple[Snapshot, dict[object, _Binary]]:
        """Return the kernel as it is now, and what has been compiled from that."""
        if self._state is None or not self._state[0].is_current():
            self._state = Snapshot(self._dispatcher), {}
        return self._state

    def launch(self, given: tuple[Argument, ...], grid: Grid | None) -> None:
        """Queue the kernel, by default on a grid that covers its arrays. If it can raise, wait to see if it does."""
        cluster = getattr(self._dispatcher.py_func, "cluster", 1)
        threads = grids.THREADS
        if grid:
            grids.check(self.name, grid, self._most_threads, cluster)
            # Only a few sizes are compiled for.
            threads = max(threads, 1 << (math.prod(grid.threads) - 1).bit_length())
        snapshot, binaries = self._current()
        key = tuple(map(arguments.type_of, given)), self._most_threads or threads, cluster
        if key not in binaries:
            binaries[key] = self._binary(snapshot, *key)
        binary = binaries[key]
        if not grid:
            shapes = tuple(x.shape for x in arguments.arrays_in(given))
            grid = grids.covering(self.name, binary.habits, shapes, self._most_threads, cluster)
        if 0 in grid.blocks:
            return
        function = binary.function(grid.shared_bytes)
        if not binary.notes.can_raise:
            driver.launch_grid(function, *grid, [0, *arguments.words_of(given)])
            return
        status = DeviceArray.empty((1,), dtypes.int32)
        driver.clear(status.address, status.nbytes)
        driver.launch_grid(function, *grid, [status.address, *arguments.words_of(given)])
        (found,) = to_host(status).tolist()
        if found:
            raise self._exception(snapshot, binary.notes.raises.get(found))

    def _binary(self, snapshot: Snapshot, kinds: tuple[ArgumentType, ...], threads: int, cluster: int) -> _Binary:
        if arguments.word_count(kinds) >= MOST_WORDS:
            raise UnsupportedError(f"the arguments of {self.name} do not fit in a launch.", "Pass fewer.")
        text = f"{snapshot.digest} {kinds} {self._options} {cache.generator_digest(_SOURCES)}"
        code = Code(text, self.name, (), threads, cluster)

        def write(code: Code, architecture: Architecture) -> tuple[str, bytes, str]:
            from nkern.backends.cuda.users import lowering

            return lowering.compiled(snapshot, kinds, self._options, code, architecture)

        if snapshot.is_complete and code in _binaries:
            return _binaries[code]
        compiled = loader.compiled(code, driver.own_architecture(), write, snapshot.is_complete)
        binary = _Binary(compiled.ptx, compiled.image, code.entry)
        if snapshot.is_complete:
            _binaries[code] = binary
        return binary

    def _exception(self, snapshot: Snapshot, raised: notes.Raise | None) -> BaseException:
        if raised is None:
            return RuntimeError(f"the kernel {self.name} called a library's function, which raised an exception.")
        place = f"in the kernel {self.name}" + (f", at {raised.line}" if raised.line else "")
        kind = snapshot.exceptions.get(raised.kind) or vars(builtins).get(raised.kind, RuntimeError)
        error: BaseException = kind(f"{raised.message} ({place})" if raised.message else place)
        return error
