"""The shape of a tensor that a feed may make smaller. An extent that the user takes from it is a plain number, which
ops may then hold, so a launch must not change that extent.
"""

from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

from nkern.infer.arguments import Shape


class BoundedShape(tuple[int, ...]):
    """A shape that reports each axis whose extent is taken from it. Printing and comparing it take none."""

    _report: Callable[[int], None]

    @classmethod
    def of(cls, shape: Shape, report: Callable[[int], None]) -> "BoundedShape":
        """Return `shape`, which calls `report` with those axes."""
        bounded = cls(shape)
        bounded._report = report
        return bounded

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        extents = super().__getitem__(key)
        axes = range(len(self))[key]
        for axis in axes if isinstance(axes, range) else [axes]:
            self._report(axis)
        return extents

    def __iter__(self) -> Iterator[int]:
        yield from self[:]

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __radd__(self, other: Any) -> Any:
        return other + self[:]

    def __mul__(self, count: SupportsIndex) -> Any:
        return self[:] * count

    __rmul__ = __mul__

    def __reduce__(self) -> tuple[type[Shape], tuple[Shape]]:
        return tuple, (self[:],)
