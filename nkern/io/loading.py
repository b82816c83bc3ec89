"""Chooses the layouts of stored arrays, and makes tensors of them."""

import fnmatch
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST
from nkern.arrays.transfers import to_device
from nkern.comm.matching.keys import digest
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array
from nkern.infer.functions import memory_order
from nkern.infer.layout.placement import Placement, as_placement
from nkern.infer.layout.sbp import B, SBPLike, per_mesh_axis
from nkern.infer.layout.scopes import current_scope
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.paths import PathLike
from nkern.io.errors import MissingNameError
from nkern.io.file_group import Team
from nkern.io.reading import Stored
from nkern.runtime import fingerprints, views, world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tensor_data import View

# One SBP for all tensors, or one for each name or pattern of names.
Layouts = SBPLike | Mapping[str, SBPLike] | None

SAME_FILE = "Every rank must see the same file, and pass the same arguments."


@dataclass(frozen=True)
class Wanted:
    """A stored array, and the tensor that it is to become. With `is_transposed`, its axes are stored in reverse."""

    stored: Stored
    spec: TensorSpec
    is_transposed: bool = False

    def read(self, starts: Shape, shape: Shape) -> Array:
        """Return a block of the tensor."""
        order = -1 if self.is_transposed else 1
        self.stored.read(starts[::order], out := memory.empty(shape[::order], self.spec.dtype))
        return out.T if self.is_transposed else out

    def tensor(self, origin: str) -> Tensor:
        """Return the tensor, whose axes have the order that they would have in NumPy's array."""
        tensor, axes = tensor_of(self.spec, self.read, origin), range(self.spec.ndim)
        if self.is_transposed and (order := memory_order.in_order(tensor.shape, axes[::-1])):
            views.attach(tensor, View(None, order))
        return tensor


def placement_or_default(placement: Placement | None) -> Placement:
    """Return the placement that a caller has named, or else the scope's."""
    return current_scope().placement if placement is None else as_placement(placement)


def sbp_for(layouts: Layouts, name: str, ndim: int, placement: Placement) -> SBPLike | None:
    """Return a tensor's SBP, if it is given one. As in a scope, one that is for all splits only axes that exist."""
    if layouts is None:
        return None
    if not isinstance(layouts, Mapping):
        return [x if x.axis is None or -ndim <= x.axis < ndim else B for x in per_mesh_axis(layouts, placement.ndim)]
    if name in layouts:
        return layouts[name]
    return next((sbp for pattern, sbp in layouts.items() if _matches(name, pattern)), None)


def matching(path: str, patterns: Iterable[Any], names: Collection[str]) -> list[str]:
    """Return the names that are listed or that fit a pattern. A pattern that finds none is taken for a mistake."""
    found: list[str] = []
    for pattern in patterns:
        is_name = isinstance(pattern, str) and pattern in names
        if not (more := [pattern] if is_name else [name for name in names if _matches(name, pattern)]):
            raise missing(path, pattern, names)
        found += more
    return list(dict.fromkeys(found))


def missing(path: str, name: Any, names: Collection[str]) -> MissingNameError:
    """Return the error for a name that is not among those of a file."""
    import difflib

    near = difflib.get_close_matches(str(name), names, cutoff=0)
    fix = f"The nearest names are {', '.join(map(repr, near))}." if near else ""
    return MissingNameError(f"{path} has nothing named {name!r}.", fix)


def _matches(name: str, pattern: Any) -> bool:
    # Only `*` is special, since names have brackets of their own.
    return isinstance(pattern, str) and fnmatch.fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


def tensor_of(spec: TensorSpec, read: Callable[[Shape, Shape], Array], origin: str) -> Tensor:
    """Return a tensor, given what reads the block that has some starts and a shape, and what tells it from others."""
    shard, position = spec.shard(world.rank()), spec.placement.coordinates(world.rank())
    if shard is None or position is None:
        return Tensor._new(spec, None, 0)
    world.check_placement(spec.placement)
    if spec.pending and any(at and entry.pending for at, entry in zip(position, spec.sbp, strict=True)):
        held: Any = np.full(shard.shape, dtypes.identity(spec.pending, spec.dtype), spec.storage_dtype)
    else:
        held = read(shard.offsets, shard.shape).astype(spec.storage_dtype, copy=False)
    held = held if spec.placement.device == HOST else to_device(held)
    return Tensor._new(spec, held, fingerprints.of_new(spec, (digest(origin),)))


def load_all(
    name: str, path: PathLike, placement: Placement, choose: Callable[[str], dict[str, Wanted]]
) -> dict[str, Tensor]:
    """Load the arrays that `choose` finds at a path, on the ranks of a placement."""
    team = Team(name, [placement])
    if not team.is_member:
        return {key: Tensor._new(TensorSpec.from_bytes(text.encode()), None, 0) for key, text in team.outcome()}
    with team.working(path) as path:
        with team.step(SAME_FILE) as step:
            chosen = choose(path)
            step.facts = [f"{key} {each.spec}" for key, each in chosen.items()]
            for source in dict.fromkeys(each.stored.source for each in chosen.values()):
                # Each machine may have a copy of its own.
                step.facts.append(f"{source.path}: {source.version if team.shares_a_machine else source.size}")
        with team.step():
            tensors = {key: each.tensor(f"{os.path.basename(path)} {key}") for key, each in chosen.items()}
        if len(team.ranks) < world.world_size():
            team.news = [(key, x.spec.to_bytes().decode()) for key, x in tensors.items()]
    return tensors
