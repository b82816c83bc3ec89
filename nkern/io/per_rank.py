"""State that each rank has its own of, such as a generator's, in a checkpoint."""

from typing import Literal, TypedDict

from nkern.comm.errors import ranks_text
from nkern.infer.errors import ArgumentError
from nkern.runtime import world

Choice = Literal["own", "all"]


class PerRankEntry(TypedDict):
    """What a checkpoint's index holds for one marked value. `values` has each rank and the JSON of its value."""

    world_size: int
    values: list[tuple[int, object]]


class PerRank:
    """What `per_rank` returns. `value` is what it was given."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"per_rank({self.value!r})"


def per_rank(value: object) -> PerRank:
    """Mark a part of a tree for `save` as each rank's own. `load` gives each rank its value back, without the mark.

    It may be an array, a plain value or a tree of them, such as a generator's `bit_generator.state`, and its shapes
    and keys may differ between the ranks.
    """
    return PerRank(value)


def own_node(entry: PerRankEntry, name: str, is_member: bool) -> object:
    """Return the JSON of this rank's value. A rank that neither saved one nor takes part in the load gets None."""
    nodes = dict(entry["values"])
    fix = 'Pass per_rank="all" to get a dict of every saved rank\'s value, or leave it out of `like` with strict=False.'
    if entry["world_size"] != world.world_size():
        sizes = f"a job of {entry['world_size']}, but this job has {world.world_size()}"
        raise ArgumentError(f"{name!r} was saved for each rank of {sizes}.", fix)
    if is_member and world.rank() not in nodes:
        raise ArgumentError(f"{name!r} was saved for {ranks_text(nodes)}, and not for rank {world.rank()}.", fix)
    return nodes.get(world.rank())
