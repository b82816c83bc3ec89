"""Tells the kinds of captured objects apart, and looks into them without running any of the user's code."""

import collections
import contextlib
import random
import types
from typing import Any

import numpy as np

from nkern.arrays.devices import is_cupy_array
from nkern.infer import dtypes
from nkern.infer.ir.numbers import Number, is_wide
from nkern.runtime.guards.libraries import library_of
from nkern.runtime.tensor import Tensor

MISSING: Any = object()
SEQUENCES = (list, tuple, collections.deque)
CONTAINERS = (dict, set, frozenset, *SEQUENCES)
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)
# The flag of a class that is written in C.
_IMMUTABLE_TYPE = 1 << 8
_PLAIN_BASES = ("builtins", "abc", "typing", "types", None)


def is_number(x: object) -> bool:
    """Return whether `x` could be a run-time number."""
    is_numpys = isinstance(x, np.integer | np.floating) and x.dtype in dtypes.SUPPORTED
    return is_numpys or (type(x) in (int, float) and not is_wide(x))


def is_generator(x: object) -> bool:
    """Return whether `x` is a generator of random numbers, which a draw changes."""
    if isinstance(x, random.Random):
        return True
    kind = type(x)
    if library_of(kind) == "numpy" and kind.__module__.startswith("numpy.random"):
        return kind.__name__ != "SeedSequence"
    return kind.__name__ == "Generator" and library_of(kind) == "torch"


def is_traced(x: object) -> bool:
    """Return whether `x` stands for a value that exists only at run time."""
    return type(x) is Number or (type(x) is Tensor and x._value is not None)


def is_record(x: object) -> bool:
    """Return whether `x` is an instance whose attributes no library reads, so that any other of its class would do."""
    kind = type(x)
    if kind is types.SimpleNamespace:
        return True
    is_users = library_of(kind) is None and not isinstance(x, type | types.ModuleType)
    is_users &= not kind.__flags__ & _IMMUTABLE_TYPE
    return is_users and not isinstance(x, SCALARS) and all(library_of(base) in _PLAIN_BASES for base in kind.__mro__)


def host_array(x: object) -> Any:
    """Return the values of any library's array as NumPy's, or None if `x` is no array."""
    if isinstance(x, np.ndarray | bytearray | memoryview) or type(x).__module__ == "array":
        return np.asarray(x)
    if is_cupy_array(x) and hasattr(x, "get"):
        return x.get()
    if library_of(type(x)) in ("torch", "pandas") and hasattr(x, "__array__"):
        with contextlib.suppress(TypeError, RuntimeError):
            return np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)
    return None


def item(container: Any, key: Any) -> Any:
    """Return an item, or MISSING."""
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    try:
        return container[key]
    except LookupError:
        return MISSING


def cell_value(cell: types.CellType) -> Any:
    """Return what a closure's cell holds, or MISSING."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def flat(container: object) -> Any:
    """Return a copy of a container's contents that can be compared with a later one."""
    if isinstance(container, set | frozenset):
        return set(container)
    values = values_of(container)
    keys = keys_of(container) if isinstance(container, dict) else None
    return keys, list(map(type, values)), values


def keys_of(mapping: dict[Any, Any]) -> list[Any]:
    """Return a dict's keys in order."""
    return list(
        collections.OrderedDict.keys(mapping) if isinstance(mapping, collections.OrderedDict) else dict.keys(mapping)
    )


def values_of(container: Any) -> list[Any]:
    return [item(container, key) for key in keys_of(container)] if isinstance(container, dict) else list(container)
