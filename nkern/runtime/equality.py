"""Keys that keep apart values which Python calls equal, but which a traced function could tell from each other.

Such are 2, 2.0 and True; 0.0 and -0.0; and tuples, dataclasses and trees that hold those.
"""

import contextlib
import functools
import numbers
from collections.abc import Hashable, Mapping, Set
from typing import Any

import numpy as np

from nkern.infer.symbols import Symbol

# These are their own keys.
_PLAIN = {type(None), int, str, type(...)}
# Two of these that are equal, and of one type, are the same.
_EXACT = (int, str, bytes, np.integer, np.bool_, np.dtype, Symbol)
# The text of these tells all that they hold.
_SPELLED = (numbers.Number, np.generic, range, slice)


def exact_key(x: Any, outer: tuple[int, ...] = ()) -> Hashable:
    """Return a key that is equal only for the same value. `outer` has the ids of the objects that hold `x`.

    It raises a TypeError if `x` itself cannot be hashed.
    """
    kind: Any = type(x)
    if kind is tuple:
        return tuple([item if type(item) in _PLAIN else exact_key(item, outer) for item in x])
    if isinstance(x, _EXACT) or kind.__eq__ is object.__eq__:
        return kind, x
    if isinstance(x, _SPELLED):
        return kind, repr(x)
    return kind, hash(x), x, _contents_key(x, outer)


def _contents_key(x: Any, outer: tuple[int, ...]) -> Hashable:
    """Return a key for the items and attributes of an object that has an equality of its own."""
    if id(x) in outer:
        return None
    parts = list(x.items() if isinstance(x, Mapping) else x if isinstance(x, tuple | list | Set) else ())
    # This gives the instance's dict and its slots, and refuses built-in types that have neither.
    with contextlib.suppress(TypeError):
        parts.append(object.__getstate__(x))
    return tuple([_part_key(part, (*outer, id(x))) for part in parts])


def _part_key(part: Any, outer: tuple[int, ...]) -> Hashable:
    """What cannot be hashed, such as an array that the object's own equality passes over, is told by its identity."""
    if isinstance(part, Mapping | tuple | list | Set):
        return type(part), _contents_key(part, outer)
    try:
        return exact_key(part, outer)
    except TypeError:
        return id(part)


def tree_key(structure: Any) -> Hashable:
    """Return a key for a tree's structure, whose own equality takes the dict keys 1 and 1.0 for one."""
    return structure if structure.is_leaf() or _has_only_text(structure) else (structure, repr(structure))


@functools.lru_cache(maxsize=1024)
def _has_only_text(structure: Any) -> bool:
    """Return whether all that the nodes hold besides their children is text."""
    return structure.walk([True] * structure.num_leaves, _is_text_node)  # type: ignore[no-any-return]


def _is_text_node(kind: type, data: Any, children: tuple[bool, ...]) -> bool:
    is_text = data is None or isinstance(data, type) or (type(data) is list and all(type(x) is str for x in data))
    return is_text and all(children)
