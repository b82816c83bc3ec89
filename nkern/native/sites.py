"""Python's side of the calls that users' compiled code makes to kernels: typing, planning, and any rare kind."""

import ctypes
import functools
import itertools
import json
import logging
import re
import struct
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu import calling
from nkern.backends.cpu.entries import FRAME
from nkern.backends.cpu.loader import load
from nkern.backends.cpu.target import host_target
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError, DTypeError, Error, IndexingError, SetupError, TracingError
from nkern.native import njit
from nkern.native.entries import Call, Table
from nkern.native.njit import Kind
from nkern.runtime import destinations, native_hook
from nkern.runtime.fused import Fused
from nkern.runtime.guards.guard import Check
from nkern.runtime.program import Program
from nkern.runtime.results import Place
from nkern.runtime.tensor import Tensor

# The shapes for which one call in the user's code is kept ready.
MOST_SHAPES = 4096
# After its kernel's captured data has changed so many times, Python makes all of a call's runs.
_MOST_TABLES = 64
# How many sets of shapes are tried in finding the type of a result.
_TRIES = 200
_NUMBERS: dict[str, Any] = {"bool": bool, "int": int, "float": float}

_log = logging.getLogger("nkern")
_STALE = "Save the file of the compiled function again, or delete its __pycache__."
# Compiled code may call at any time, so neither is ever let go.
_kernels: dict[str, Fused] = {}
_sites: dict[str, "_Site"] = {}
_lock = threading.RLock()


def numba_type(kernel: Fused) -> Any:
    """Return a kernel's type. Another process finds the kernel by a module's name for it, or else by its contents."""
    modules = sorted(sys.modules.copy().items(), key=lambda pair: pair[0] != kernel.__module__)
    names = (
        [name, key] for name, x in modules for key, value in [*getattr(x, "__dict__", {}).items()] if value is kernel
    )
    home, digest = next(names, None), _digest(kernel)
    _kernels[reference := json.dumps([kernel._birth, home, digest])] = kernel
    return njit.KernelType(reference, frozenset(kernel._static), result_kind, bool(home or digest))


def _digest(kernel: Fused) -> str | None:
    return njit.digest((kernel._function, sorted(kernel._static, key=repr)))


def _kernel(reference: str) -> Fused:
    """A name may have been bound again, so it counts only if its kernel was also made at the same point."""
    if reference not in _kernels:
        birth, home, digest = json.loads(reference)
        named = home and getattr(sys.modules.get(home[0]), home[1], None)
        is_same = isinstance(named, Fused) and named._birth == birth
        found: list[Any] = [named] if is_same else [x for x in [*Fused.living] if digest and _digest(x) == digest]
        if not found:
            raise SetupError(f"Numba's cache has code that calls the kernel {birth}, which is gone.", _STALE)
        _kernels[reference] = found[0]
    return _kernels[reference]


def _built(kind: Kind, leaf: Callable[[Kind], Any]) -> Any:
    return (
        tuple(_built(x, leaf) for x in kind[1])
        if kind[0] == "tuple"
        else kind[1]
        if kind[0] == "constant"
        else leaf(kind)
    )


def _leaves(kinds: Sequence[Kind]) -> Iterator[Kind]:
    for kind in kinds:
        yield from _leaves(kind[1]) if kind[0] == "tuple" else [kind] * (kind[0] != "constant")


def _kind_of(result: Any, is_top: bool = True) -> Kind:
    if isinstance(result, Tensor | np.ndarray):
        if result.dtype.itemsize == 2 and result.dtype.kind not in "iu":
            raise DTypeError(f"Numba has no {result.dtype}.")
        return ["array", result.dtype.name, result.ndim, True]
    if is_top and (result is None or isinstance(result, tuple)):
        return ["constant", None] if result is None else ["tuple", [_kind_of(x, False) for x in result]]
    raise TracingError("in compiled code a kernel must return an array, a tuple of arrays or None.")


def result_kind(reference: str, positional: list[Kind], named: dict[str, Kind]) -> Kind:
    """Return what a call gives. Its shapes are not known yet, so it is traced with any that fit each other."""
    if named.get("out", ["constant"])[0] != "constant":
        return named["out"]
    kernel, extents, errors = _kernel(reference), [24, 1], list[Error]()
    named = {name: kind for name, kind in named.items() if name != "out"}
    count = sum(kind[0] == "array" for kind in _leaves([*positional, *named.values()]))
    tried: set[tuple[int, ...]] = set()
    for _ in range(_TRIES):
        choices = itertools.chain(((x,) * count for x in extents), itertools.product(extents, repeat=count))
        if (choice := next((x for x in choices if x not in tried), None)) is None:
            break
        tried.add(choice)
        example = functools.partial(_example, iter(choice))
        args = tuple(_built(x, example) for x in positional)
        kwargs = {name: _built(x, example) for name, x in named.items()}
        try:
            _, results, structure = kernel._trace(kernel._signature(args, kwargs), args, kwargs)
            return _kind_of(structure.unflatten(results))
        except (ArgumentError, IndexingError) as error:
            errors.append(error)
            # The error tells the extents of what the function captures, or takes for granted.
            found = [int(x) + isinstance(error, IndexingError) for x in re.findall(r"\b\d+\b", error.cause)]
            extents = [*dict.fromkeys([*extents, *filter(None, found)])][:8]
    errors[0].fix += " If only other shapes would do, pass out=, which tells Numba the result's type."
    raise errors[0]


def _number(kind: Kind, value: Any) -> Any:
    return (_NUMBERS.get(kind[1]) or np.dtype(kind[1]).type)(value)


def _example(extents: Iterator[int], kind: Kind) -> Any:
    if kind[0] == "number":
        return _number(kind, kind[3])
    return np.broadcast_to(np.zeros((), kind[1]), (next(extents),) * kind[2])


def _told(method: Callable[..., Any]) -> Callable[..., Any]:
    """Numba loses an error that is raised on one of its own threads, so that is logged too."""

    @functools.wraps(method)
    def wrapper(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            if sys._getframe().f_back is None:
                _log.error("A kernel failed in a parallel loop, which may hide that. %s", error)
            raise

    return wrapper


@_told
def bind(text: str) -> int:
    """Return the address of the site that a text describes."""
    with _lock:
        if text not in _sites:
            version, *description = json.loads(text)
            if version != njit.FORMAT:
                raise SetupError(f"Numba's cache has a call of the format {version}, from another nkern.", _STALE)
            _sites[text] = _Site(*description)
        return memory.address(_sites[text].words)


class _Site:
    def __init__(self, reference: str, positional: list[Kind], named: dict[str, Kind], result: Kind) -> None:
        self._kernel, self._positional, self._named, self._result = _kernel(reference), positional, named, result
        leaves = list(_leaves([*positional, *named.values()]))
        self._key_words = sum(2 * kind[2] if kind[0] == "array" else kind[2] for kind in leaves)
        self._extents_at = len(FRAME) + self._key_words + sum(x[0] == "array" or not x[2] for x in leaves)
        has_out = named.get("out", ["constant"])[0] != "constant"
        self._made = [] if has_out else list(_leaves([result]))
        self._addresses_at = self._extents_at + sum(kind[2] for kind in self._made)
        self._frame = ctypes.c_int64 * (self._addresses_at + len(self._made))
        self._table, self._callbacks = Table(), (self._plan, self._interpret, self._check)
        # The guards of the entries, and the earlier tables, which another thread may still be reading.
        self._guards: dict[Hashable, Callable[[], bool]] = {}
        self._retired: list[Table] = []
        self._code = [load(x, host_target()) for x in (calling.Measure(), calling.Run(memory.DATA_OFFSET))]
        fields = {
            **dict(zip(("measure", "run"), (x.address for x in self._code), strict=True)),
            **dict(zip(("plan", "interpret"), map(id, self._callbacks[:2]), strict=True)),
            "table": memory.address(self._table.buckets),
            "key_words": self._key_words,
            "extents_at": self._extents_at,
            "check": 0,
        }
        self.words = np.array([fields[name] for name in calling.SITE], np.int64)

    def _arguments(self, frame: Any) -> tuple[tuple[Any, ...], dict[str, Any], list[tuple[Any, int]]]:
        """Return a call's arguments, and each that is not in the key with its place in the frame."""
        key, places = iter(frame[len(FRAME) :]), itertools.count(len(FRAME) + self._key_words)
        placed = []

        def leaf(kind: Kind) -> Any:
            if kind[0] == "array":
                shape, strides = (tuple(itertools.islice(key, kind[2])) for _ in range(2))
                x = _array(frame[at := next(places)], shape, strides, kind)
            else:
                word = next(key) if kind[2] else frame[at := next(places)]
                x = _number(kind, struct.unpack("d", struct.pack("q", word))[0] if "float" in kind[1] else word)
                if kind[2]:
                    return x
            placed.append((x, at))
            return x

        args = tuple(_built(kind, leaf) for kind in self._positional)
        return args, {name: _built(kind, leaf) for name, kind in self._named.items()}, placed

    def _check(self, _: int) -> int:
        for check in self._guards.values():
            if not check():
                with _lock:
                    self._retired.append(self._table)
                    self._table, self._guards = Table(), {}
                    self.words[calling.SITE.index("table")] = memory.address(self._table.buckets)
                break
        return 0

    @_told
    def _plan(self, address: int) -> int:
        args, kwargs, placed = self._arguments(frame := self._frame.from_address(address))
        out, key = kwargs.pop("out", None), tuple(frame[len(FRAME) :][: self._key_words])
        outs = [] if out is None else list(out) if isinstance(out, tuple) else [out]
        with _lock:
            version, leaves, *_ = self._kernel._find(args, kwargs)
            program, structure = version.program, version.structure
            results = [_stand_in(program, x) for x in program.results.returned[: structure.num_leaves]]
            if out is not None:
                destinations.checked_outs(outs, program.result_specs)
            elif (found := _kind_of(structure.unflatten(results))) != self._result:
                raise TracingError(
                    f"{self._kernel._name} gives {_text(found)} for these arguments, but Numba compiled this call "
                    f"for {_text(self._result)}.",
                    f"Pass out=, or write the options in the call. If the kernel has changed: {_STALE}",
                )
            extents = [n for x in results for n in x.shape] if out is None else []
            frame[self._extents_at : self._addresses_at] = extents
            given = [at for x in outs for each, at in placed if each is x]
            places = [at for _, at in placed if at not in given]
            # An entry keeps its captured arrays alive, so once anything has changed Python finds them at each call.
            captured = leaves[len(places) :]
            is_fixed = all(type(x) is np.ndarray and not self._retired for x in captured)
            needs_python = not native_hook.is_on() or not is_fixed or version.effects.stores or version.unseen
            has_room = len(self._table.addresses) < MOST_SHAPES and len(self._retired) < _MOST_TABLES
            if has_room and not needs_python and key not in self._table.addresses:
                if version.guard.reads_data or captured:
                    check = functools.partial(_is_unchanged, version.guard.check, wheres := _whereabouts(captured))
                    self._guards = {**self._guards, (version.guard.key, wheres): check}
                    self.words[calling.SITE.index("check")] = id(self._callbacks[2])
                made = range(self._addresses_at, len(frame))
                self._table.add(key, Call(program, leaves, places, given or made, outs), 1, results=extents)
            frame[FRAME.index("entry")] = self._table.addresses.get(key, 0)
        return 0

    @_told
    def _interpret(self, address: int) -> int:
        args, kwargs, _ = self._arguments(frame := self._frame.from_address(address))
        extents, addresses = iter(frame[self._extents_at :]), frame[self._addresses_at :]
        made = [
            _array(start, tuple(itertools.islice(extents, kind[2])), None, kind)
            for kind, start in zip(self._made, addresses, strict=True)
        ]
        if made:
            kwargs["out"] = tuple(made) if self._result[0] == "tuple" else made[0]
        Fused.__call__(self._kernel, *args, **kwargs)
        return 0


def _whereabouts(arrays: Sequence[Any]) -> Hashable:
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
    return " and ".join(f"{x[2]}-d {x[1]}" for x in _leaves([kind])) or "None"


def _array(address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, kind: Kind) -> Array:
    # NumPy takes a null address, which an empty array may have, for no data.
    data = (address or 1, not kind[3])
    interface = {"data": data, "shape": shape, "strides": strides, "typestr": np.dtype(kind[1]).str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
