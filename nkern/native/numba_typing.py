"""Finds the kernel that compiled code names, and the type of its result before any shapes are known."""

import contextlib
import functools
import hashlib
import importlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import serialize

from nkern.infer.errors import ArgumentError, DTypeError, Error, IndexingError, SetupError, TracingError
from nkern.native.numba_kinds import (
    STALE,
    ArrayKind,
    CallKind,
    ConstantKind,
    Kind,
    LeafKind,
    NumberKind,
    TupleKind,
    leaves,
)
from nkern.runtime.jit.fused import Fused
from nkern.runtime.tensor import Tensor

# How many sets of shapes are tried in finding the type of a result, and how many extents they are made from.
_TRIES, _EXTENTS = 200, 8
_PYTHON_NUMBERS: dict[str, Any] = {"bool": bool, "int": int, "float": float}

# Compiled code may call at any time, so none is ever let go.
_kernels: dict[str, Fused] = {}


def reference_to(kernel: Fused) -> tuple[str, bool]:
    """Return a text that names a kernel, and whether another process could find the kernel by it.

    That looks for a module's name for the kernel, and otherwise for one with the same contents.
    """
    home = _home(kernel)
    digest = _digest(kernel)
    reference = json.dumps([kernel._birth, home, digest])
    _kernels[reference] = kernel
    return reference, bool(home or digest)


def _home(kernel: Fused) -> tuple[str, str] | None:
    """Return a module and its name for a kernel. The kernel's own module is looked at first."""
    modules = sorted(sys.modules.copy().items(), key=lambda pair: pair[0] != kernel.__module__)
    for module_name, module in modules:
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is kernel:
                return module_name, name
    return None


def _digest(kernel: Fused) -> str | None:
    """Return a hash of the function and all that it closes over, as Numba's cache takes it, if it can."""
    with contextlib.suppress(Exception):
        contents = serialize.dumps((kernel._function, sorted(kernel._static, key=repr)))
        return hashlib.sha256(contents).hexdigest()[:32]
    return None


def kernel_of(reference: str) -> Fused:
    """Return the kernel that a text names."""
    if reference not in _kernels:
        _kernels[reference] = _found(*json.loads(reference))
    return _kernels[reference]


def _found(birth: str, home: list[str] | None, digest: str | None) -> Fused:
    # One of our own is found by its public name, since where it is defined may change from one release to the next.
    if home and home[0].startswith("nkern."):
        own: Fused = getattr(importlib.import_module("nkern.kernels"), home[1])
        return own
    named = getattr(sys.modules.get(home[0]), home[1], None) if home else None
    # A name may have been bound again, so it counts only if its kernel was also made at the same point.
    if isinstance(named, Fused) and _lasting(named._birth) == _lasting(birth):
        return named
    for kernel in list(Fused.living) if digest else ():
        if _digest(kernel) == digest:
            return kernel
    raise SetupError(f"Numba's cache has code that calls the kernel {birth}, which is gone.", STALE)


def _lasting(birth: str) -> str:
    """Return what no release changes of where a kernel was made. It may be a user's kernel of a function of ours."""
    return birth.rpartition(".")[2] if birth.startswith("nkern.") else birth


def kind_of(result: object) -> Kind:
    """Return the kind of what a kernel gives."""
    if result is None:
        return ConstantKind(None)
    return TupleKind(tuple(map(_array_kind, result))) if isinstance(result, tuple) else _array_kind(result)


def _array_kind(result: object) -> ArrayKind:
    if not isinstance(result, Tensor | np.ndarray):
        raise TracingError("in compiled code a kernel must return an array, a tuple of arrays or None.")
    if result.dtype.itemsize == 2 and result.dtype.kind not in "iu":
        raise DTypeError(f"Numba has no {result.dtype}.")
    return ArrayKind(result.dtype.name, result.ndim)


def result_kind(call: CallKind) -> Kind:
    """Return what a call gives. Its shapes are not known yet, so it is traced with any that fit each other."""
    if call.has_out:
        return call.named["out"]
    kernel = kernel_of(call.reference)
    count = sum(isinstance(kind, ArrayKind) for kind in leaves(call.arguments))
    extents = [24, 1]
    errors: list[Error] = []
    tried: set[tuple[int, ...]] = set()
    for _ in range(_TRIES):
        # Each array has one extent along all its axes. Those choices come first that give all arrays the same.
        choices = itertools.chain(((x,) * count for x in extents), itertools.product(extents, repeat=count))
        choice = next((x for x in choices if x not in tried), None)
        if choice is None:
            break
        tried.add(choice)
        args, kwargs = call.built(functools.partial(_example, iter(choice)))
        kwargs.pop("out", None)
        try:
            _, results, structure = kernel._trace(kernel._signature(args, kwargs), args, kwargs)
            return kind_of(structure.unflatten(results))
        except (ArgumentError, IndexingError) as error:
            errors.append(error)
            extents = list(dict.fromkeys([*extents, *_extents_in(error)]))[:_EXTENTS]
    errors[0].fix += " If only other shapes would do, pass out=, which tells Numba the result's type."
    raise errors[0]


def _extents_in(error: Error) -> list[int]:
    """An error tells the extents of what the function captures, or the indices that it takes for granted."""
    numbers = [int(digits) for digits in re.findall(r"\b\d+\b", error.cause)]
    if isinstance(error, IndexingError):
        return [index + 1 for index in numbers]
    return [extent for extent in numbers if extent]


def number_of(kind: NumberKind, value: float) -> object:
    """Return a value as the type of number that a kernel is to be given."""
    number_type = _PYTHON_NUMBERS.get(kind.type) or np.dtype(kind.type).type
    return number_type(value)


def _example(extents: Iterator[int], kind: LeafKind) -> object:
    if isinstance(kind, NumberKind):
        return number_of(kind, kind.example)
    return np.broadcast_to(np.zeros((), kind.dtype), (next(extents),) * kind.ndim)
