"""Keys that keep apart values which Python calls equal, but which a traced function could tell from each other.

Such are 2, 2.0 and True; 0.0 and -0.0; and tuples, dataclasses and trees that hold those.
"""

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Hashable, Mapping, Set
from typing import Any, cast

import numpy as np

from nkern.infer.ir.operators import Described
from nkern.infer.layout.symbols import Symbol

# These are their own keys.
_PLAIN = {type(None), int, str, type(...)}
# Two of these that are equal, and of one type, are the same.
_EXACT = (int, str, bytes, np.integer, np.bool_, np.dtype, Symbol, type)
# The text of these tells all that they hold.
_SPELLED = (numbers.Number, np.generic, range, slice)
# How far to look into an object that has an equality of its own, at each call.
_DEPTH, _ITEMS = 4, 32


def exact_key(x: Any) -> Hashable:
    """Return a key that is equal only for the same value. It raises a TypeError if `x` cannot be hashed."""
    kind: Any = type(x)
    if kind is tuple:
        return tuple([item if type(item) in _PLAIN else exact_key(item) for item in x])
    if isinstance(x, _EXACT) or kind.__eq__ is object.__eq__:
        return kind, x
    if isinstance(x, Described):
        raise TypeError("a tensor may change, and so is no key")
    if isinstance(x, _SPELLED):
        return kind, repr(x)
    if isinstance(x, tuple):
        return kind, exact_key(tuple(x))
    if isinstance(x, frozenset):
        return kind, frozenset(map(exact_key, x))
    if dataclasses.is_dataclass(x):
        fields = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
        return kind, hash(x), tuple(map(_field_key, fields)), cast(Hashable, x)
    return kind, hash(x), x, _types_in(x, _DEPTH)


def _field_key(field: object) -> Hashable:
    """What cannot be hashed, such as an array that the dataclass does not compare, is told by its identity."""
    try:
        return exact_key(field)
    except TypeError:
        return id(field)


def _types_in(x: object, depth: int) -> Hashable:
    """Return the types that an object holds, and the signs of its zeros. Its own equality answers for the values.

    So a counter or a growing list that it does not compare gives it no new key.
    """
    kind: Any = type(x)
    if isinstance(x, float | np.floating):
        return kind, bool(x == 0 and np.signbit(x))
    if not depth or isinstance(x, _EXACT) or kind.__eq__ is object.__eq__:
        return (kind,)
    if isinstance(x, Mapping | tuple | list | Set):
        items = itertools.islice(x.values() if isinstance(x, Mapping) else x, _ITEMS)
        found = [_types_in(item, depth - 1) for item in items]
        return kind, tuple(found) if isinstance(x, Mapping | tuple) else frozenset(found)
    # This gives the instance's dict and its slots, and refuses built-in types that have neither.
    with contextlib.suppress(TypeError):
        return kind, _types_in(object.__getstate__(x), depth - 1)
    return (kind,)
