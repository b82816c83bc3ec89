"""How a plan says what its values were made from, so that a run can give each a fingerprint."""

import enum
from typing import NamedTuple


class Recipe(NamedTuple):
    """A digest of some ops, and the positions of the sources that they read, in order of first use."""

    digest: int
    sources: tuple[int, ...]


class SourceKind(enum.Enum):
    """Where a run finds a fingerprint that its recipes read."""

    INPUT = enum.auto()
    NUMBER = enum.auto()
    RECEIVED = enum.auto()
    DERIVED = enum.auto()


class Source(NamedTuple):
    """An input and a run-time number have an index, which is `number`. What is derived has a `recipe`."""

    kind: SourceKind
    number: int = 0
    recipe: Recipe | None = None


class Subject(NamedTuple):
    """What a collective moves. A rank that does not hold it has no `recipe`."""

    recipe: Recipe | None
    # If it goes to other ranks, the source that is then its senders' fingerprint.
    received: int | None = None
