"""The fingerprints of what is made with no plan. A world of one needs none."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkern.comm.errors import Failure
from nkern.comm.matching import keys
from nkern.infer.functions.view_steps import Step
from nkern.runtime.fingerprints import Word, array_word, history, number_word, user_place
from nkern.runtime.tensor_data import Tensor

digest = functools.lru_cache(maxsize=1024)(keys.digest)

VIEW = digest("view")
# Python's hashes of these differ between processes.
NONE, ELLIPSIS = digest("None"), digest("...")
# Python's hash of -1 is that of -2.
MINUS_ONE = digest("-1")
# At least so many of our frames lie between the user's and the search for it.
_OWN_FRAMES = 3


def stamp(call: int, operands: Sequence[Any]) -> int | Failure:
    """Return the fingerprint of a result, from the digest of a call and its tensors, arrays and numbers.

    A view's is found from its base's at each use. So it does not matter whether some rank has read it alone.
    """
    record: list[Any] = [call]
    for x in operands:
        if type(x) is Tensor:
            base = x._root
            found = x._fingerprint if base is None else base._fingerprint
            if type(found) is Failure:
                return found
            if base is not None:
                found = hash((x._path_digest, found))
            record.append(found)
        else:
            record.append(_word(x))
    made = tuple(record)
    code, offset = user_place(_OWN_FRAMES)
    history.append((made, code, offset))
    return hash(made)


def _word(x: Any) -> Word:
    """Return what a record holds for an operand that is no tensor."""
    if type(x) is np.ndarray:
        return array_word(x)
    return (NONE,) if x is None else number_word(x.item() if isinstance(x, np.generic) else x)


def note_view(x: Tensor) -> None:
    """Add a new view to the history, so that a divergence can be traced to its line."""
    stamp(x._path_digest, (x._root,))


def of_view(x: Tensor) -> int | Failure:
    """Return the fingerprint that a view has now."""
    found = x._base._fingerprint
    return found if type(found) is Failure else hash((x._path_digest, found))


def of_path(path: tuple[Any, ...]) -> int:
    """Return the digest of the way from a base to a view."""
    found = VIEW
    for step in path:
        found = hash((found, position(step)))
    return found


def position(key: Any) -> Any:
    """Return a key, a step or a call's options as integers and tuples of them, which hash alike on every rank."""
    kind = type(key)
    if kind is int:
        return MINUS_ONE if key == -1 else key
    if kind is tuple or kind is list:
        return tuple(map(position, key))
    if kind is slice:
        return (position(key.start), position(key.stop), position(key.step))
    if key is None:
        return NONE
    if key is Ellipsis:
        return ELLIPSIS
    if isinstance(key, int | np.integer | np.bool_):
        return position(int(key))
    if isinstance(key, float | np.inexact):
        return number_word(key)
    if isinstance(key, Step | str):
        return digest(repr(key))
    return digest(np.dtype(key).str) if isinstance(key, np.dtype | type) else digest(repr(key))
