"""How a plan says what its values were made from, so that a run can give each a fingerprint."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """A digest of some ops, and the positions of the sources that they read, in order of first use."""

    digest: int
    sources: tuple[int, ...]


class Source(NamedTuple):
    """The "input" or the "number" with an index, a value that is "received", or one that is "derived" by a recipe."""

    kind: str
    number: int = 0
    recipe: Recipe | None = None


class Subject(NamedTuple):
    """What a collective moves.

    Attributes:
        recipe: None for a rank that does not hold it.
        received: if it goes to other ranks, the source that is then its senders' fingerprint.
    """

    recipe: Recipe | None
    received: int | None = None
