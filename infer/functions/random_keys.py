"""The key that determines a random draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.infer.errors import ArgumentTypeError


@dataclass(frozen=True)
class Key:
    """What determines a draw. Make one with `key`, `split` or `fold_in`.

    Attributes:
        bits: a signed 64-bit integer, and the key's one leaf in a tree. Being a Python number, it belongs to no
            placement and is a run-time value under `jit`. It is a 0-d tensor only if a tensor went into the key.
    """

    bits: Any


Key.__module__ = "nkern.random"


def bits_of(key: Key) -> object:
    """Return a key as an operand, refusing what is not a key."""
    if not isinstance(key, Key):
        raise ArgumentTypeError(f"{key!r:.60} is not a key.", "Make one from a seed with nk.random.key(seed).")
    return as_number(key.bits)


def as_number(x: object) -> object:
    """Return NumPy's scalar or 0-d array as a Python number, and anything else as it is."""
    return x.item() if isinstance(x, np.generic | np.ndarray) and not x.ndim else x
