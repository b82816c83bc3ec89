"""Finds an argument's container that a traced function changes, and can also reach in another way.

A function is traced on copies of its arguments' containers, so a store into a copy would not show in the same object
passed twice or captured, nor a store into that in the copy. Such a container is given as it is, like a captured one.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any

from nkern.runtime.guards.effects import Arguments, Journal, follow
from nkern.runtime.guards.sources import Source
from nkern.runtime.trees import one_level


def with_originals(copy: object, original: object, shared: Collection[int]) -> Any:
    """Return the copy of an argument, but with the caller's own object wherever its id is `shared`."""
    if copy is original or id(original) in shared:
        return original
    children, structure = one_level(copy)
    if structure.is_leaf():
        return copy
    pairs = zip(children, one_level(original)[0], strict=True)
    return structure.unflatten([with_originals(child, theirs, shared) for child, theirs in pairs])


class Aliases:
    """What a trace assumes about which objects its arguments' containers are.

    Attributes:
        shared: the containers that were not copied, each with its place among the arguments.
        sources: the captured objects that must not be among the copied containers.
    """

    def __init__(self, journal: Journal, captured: Sequence[Source]) -> None:
        self.shared = journal.shared
        self._assigned = journal.assigned
        assigned_kinds = {journal.kinds[path] for path in self._assigned}
        kinds = assigned_kinds | {type(source.value) for source in journal.holders}
        self._paths = [path for path, kind in journal.kinds.items() if kind in kinds]
        written = list(dict.fromkeys(journal.holders)) if self._paths else []
        self._written = len(written)
        self.sources = written + [source for source in captured if type(source.value) in assigned_kinds]

    def conflicts(self, arguments: Arguments, captured: Sequence[object]) -> set[int]:
        """Return the ids of the containers that should not be copied. `captured` has the values of `sources`."""
        ids = {path: id(follow(arguments, path)) for path in self._paths}
        routes = collections.Counter([*ids.values(), *map(id, captured)])
        changed = [ids[path] for path in self._assigned] + [id(x) for x in captured[: self._written]]
        return {key for key in changed if routes[key] > 1}.intersection(ids.values())

    def hold(self, arguments: Arguments, captured: Sequence[object]) -> bool:
        """Return whether a later call's containers are related as those of the traced one were."""
        if any(follow(arguments, path) is not x for path, x in self.shared):
            return False
        return not self._paths or not self.conflicts(arguments, captured)
