"""What a routine is given besides its operands and its options."""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import NamedTuple

from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError


class Place(NamedTuple):
    """The array library, the results, and where each operand's block begins in its tensor."""

    xp: ModuleType
    out: Sequence[Array]
    origins: Sequence[tuple[int, ...]]


def known(name: str, names: Collection[str]) -> str:
    """Return a name that may come from a stored job, having refused one that is not listed."""
    if name not in names:
        raise ArgumentError(f"there is no routine {name!r:.60}.")
    return name
