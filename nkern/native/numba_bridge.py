"""Python's side of the calls that users' compiled code makes to kernels: planning them, and making any rare kind.

A bridge serves one call in the user's code, whose dtypes and numbers of axes are fixed. So of `call_key`, its table
needs only the rest: each array's extents and strides, and the static numbers.
"""

import ctypes
import functools
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu.loader import load
from nkern.backends.cpu.target import host_target
from nkern.infer.dtypes import Array
from nkern.infer.errors import TracingError
from nkern.native.code.bridge import BRIDGE, Measure, Run
from nkern.native.code.calls import FRAME
from nkern.native.numba_kinds import STALE, ArrayKind, CallKind, Kind, LeafKind, leaves
from nkern.native.numba_typing import kernel_of, kind_of, number_of
from nkern.native.table import NativeCall, Table
from nkern.runtime import native_hook
from nkern.runtime.guards.guard import Check
from nkern.runtime.guards.versions import Call
from nkern.runtime.jit.fused import Fused
from nkern.runtime.running import destinations
from nkern.runtime.running.program import Program
from nkern.runtime.running.results import Place

# The shapes for which one call in the user's code is kept ready.
_MOST_SHAPES = 4096
# After its kernel's captured data has changed so many times, Python makes all of a call's runs.
_MOST_TABLES = 64

_log = logging.getLogger("nkern")
# Compiled code may call at any time, so none is ever let go.
_bridges: dict[str, "_Bridge"] = {}
_lock = threading.RLock()


def _told(method: Callable[..., object]) -> Callable[..., Any]:
    """Numba loses an error that is raised on one of its own threads, so that is logged too."""

    @functools.wraps(method)
    def wrapper(*arguments: object) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            if sys._getframe().f_back is None:
                _log.error("A kernel failed in a parallel loop, which may hide that. %s", error)
            raise

    return wrapper


@_told
def bind(text: str) -> int:
    """Return the address of the bridge that a text describes."""
    with _lock:
        if text not in _bridges:
            _bridges[text] = _Bridge(CallKind.from_text(text))
        return memory.address(_bridges[text].words)


class _Bridge:
    """One call in compiled code.

    Attributes:
        words: its `BRIDGE`.
    """

    def __init__(self, kind: CallKind) -> None:
        self._kind = kind
        self._kernel = kernel_of(kind.reference)
        arrays = [x for x in leaves(kind.arguments) if isinstance(x, ArrayKind)]
        are_static = [x.is_static for x in leaves(kind.arguments) if not isinstance(x, ArrayKind)]
        # The parts of a frame.
        self._key_words = sum(2 * x.ndim for x in arrays) + are_static.count(True)
        self._extents_at = len(FRAME) + self._key_words + len(arrays) + are_static.count(False)
        self._addresses_at = self._extents_at + sum(x.ndim for x in kind.new_arrays)
        self._frame = ctypes.c_int64 * (self._addresses_at + len(kind.new_arrays))
        self._new_arrays = kind.new_arrays
        self._table = Table()
        # The guards of the native calls, and the earlier tables, which another thread may still be reading.
        self._guards: dict[Hashable, Callable[[], bool]] = {}
        self._retired: list[Table] = []
        self._callbacks = {"plan": self._plan, "interpret": self._interpret, "check": self._check}
        self._code = {"measure": load(Measure(), host_target()), "run": load(Run(memory.DATA_OFFSET), host_target())}
        fields = {
            "measure": self._code["measure"].address,
            "run": self._code["run"].address,
            "plan": id(self._callbacks["plan"]),
            "interpret": id(self._callbacks["interpret"]),
            "table": memory.address(self._table.buckets),
            "key_words": self._key_words,
            "extents_at": self._extents_at,
            "check": 0,
        }
        self.words = np.array([fields[name] for name in BRIDGE], np.int64)

    def _arguments(self, frame: Any) -> tuple[tuple[Any, ...], dict[str, Any], list[tuple[object, int]]]:
        """Return a call's arguments, and each that is not wholly in the key with its place in the frame."""
        key = iter(frame[len(FRAME) :])
        placed: list[tuple[object, int]] = []

        def leaf(kind: LeafKind) -> object:
            place = len(FRAME) + self._key_words + len(placed)
            x: object
            if isinstance(kind, ArrayKind):
                shape = tuple(itertools.islice(key, kind.ndim))
                strides = tuple(itertools.islice(key, kind.ndim))
                x = _array(frame[place], shape, strides, kind)
            else:
                word = next(key) if kind.is_static else frame[place]
                x = number_of(kind, np.int64(word).view(np.float64).item() if kind.is_float else word)
            if isinstance(kind, ArrayKind) or not kind.is_static:
                placed.append((x, place))
            return x

        args, kwargs = self._kind.built(leaf)
        return args, kwargs, placed

    def _check(self, _: int) -> int:
        for check in self._guards.values():
            if not check():
                with _lock:
                    self._retired.append(self._table)
                    self._table = Table()
                    self._guards = {}
                    self.words[BRIDGE.index("table")] = memory.address(self._table.buckets)
                break
        return 0

    @_told
    def _plan(self, address: int) -> int:
        frame: Any = self._frame.from_address(address)
        args, kwargs, placed = self._arguments(frame)
        out = kwargs.pop("out", None)
        outs = [] if out is None else list(out if isinstance(out, tuple) else [out])
        key = tuple(frame[len(FRAME) :][: self._key_words])
        out_places = [place for x in outs for each, place in placed if each is x]
        places = [place for _, place in placed if place not in out_places]
        with _lock:
            call = self._kernel._find(args, kwargs)
            program = call.version.program
            extents: list[int] = []
            if out is None:
                extents = self._result_extents(call)
            else:
                destinations.checked_outs(outs, program.result_specs)
            frame[self._extents_at : self._addresses_at] = extents
            # The leaves that follow the arguments are captured.
            captured = call.leaves[len(places) :]
            if key not in self._table.addresses and self._can_go_native(call, captured):
                self._add_guard(call, captured)
                results = out_places or range(self._addresses_at, len(frame))
                self._table.add(key, NativeCall(program, call.leaves, places, results, outs), 1, extents)
            frame[FRAME.index("call")] = self._table.addresses.get(key, 0)
        return 0

    def _result_extents(self, call: Call) -> list[int]:
        """Return those of all the results, having checked that they are of the kind that Numba compiled for."""
        program, structure = call.version.program, call.version.structure
        results = [_stand_in(program, x) for x in program.results.returned[: structure.num_leaves]]
        found, compiled = kind_of(structure.unflatten(results)), self._kind.result
        if found != compiled:
            raise TracingError(
                f"{self._kernel._name} gives {_text(found)} for these arguments, but Numba compiled this call "
                f"for {_text(compiled)}.",
                f"Pass out=, or write the options in the call. If the kernel has changed: {STALE}",
            )
        return [extent for x in results for extent in x.shape]

    def _can_go_native(self, call: Call, captured: Sequence[object]) -> bool:
        if not native_hook.is_on() or call.version.effects.stores or call.version.unseen:
            return False
        # A native call keeps its captured arrays alive. So once anything has changed, Python finds them at each call.
        if captured and (self._retired or any(type(x) is not np.ndarray for x in captured)):
            return False
        return len(self._table.addresses) < _MOST_SHAPES and len(self._retired) < _MOST_TABLES

    def _add_guard(self, call: Call, captured: Sequence[object]) -> None:
        guard = call.version.guard
        if guard.reads_data or captured:
            whereabouts = _whereabouts(captured)
            check = functools.partial(_is_unchanged, guard.check, whereabouts)
            # Another thread may be going through the old dict.
            self._guards = {**self._guards, (guard.key, whereabouts): check}
            self.words[BRIDGE.index("check")] = id(self._callbacks["check"])

    @_told
    def _interpret(self, address: int) -> int:
        frame = self._frame.from_address(address)
        args, kwargs, _ = self._arguments(frame)
        extents = iter(frame[self._extents_at :])
        made = [
            _array(start, tuple(itertools.islice(extents, kind.ndim)), None, kind)
            for kind, start in zip(self._new_arrays, frame[self._addresses_at :], strict=True)
        ]
        if made:
            kwargs["out"] = made[0] if isinstance(self._kind.result, ArrayKind) else tuple(made)
        Fused.__call__(self._kernel, *args, **kwargs)
        return 0


def _whereabouts(arrays: Sequence[object]) -> Hashable:
    return tuple([type(x) is np.ndarray and (memory.address(x), x.shape, x.strides, x.dtype) for x in arrays])


def _is_unchanged(guard: Check, whereabouts: Hashable) -> bool:
    """Return whether a kernel captures what it did, with its arrays in the same memory."""
    captured = guard()
    return captured is not None and _whereabouts(captured) == whereabouts


def _stand_in(program: Program, returned: object) -> Any:
    """Return an array of a result's shape and dtype, or the result itself if it is no array."""
    if type(returned) is not Place:
        return returned
    spec = program.plan.output_specs[returned.position]
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


def _text(kind: Kind) -> str:
    return " and ".join(f"{x.ndim}-d {x.dtype}" for x in leaves([kind]) if isinstance(x, ArrayKind)) or "None"


def _array(address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, kind: ArrayKind) -> Array:
    # NumPy takes a null address, which an empty array may have, for no data.
    data = (address or 1, not kind.is_writable)
    interface = {"data": data, "shape": shape, "strides": strides, "typestr": np.dtype(kind.dtype).str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
