"""Chooses the layouts of stored arrays, and makes tensors of them."""

import fnmatch
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import HOST, AnyArray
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
from nkern.io.file_group import FileGroup
from nkern.io.reading import StoredArray
from nkern.runtime import fingerprints, views, world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tensor_data import View

# One SBP for all tensors, or one for each name or pattern of names.
Layouts = SBPLike | Mapping[str, SBPLike] | None

SAME_FILE = "Every rank must see the same file, and pass the same arguments."


@dataclass(frozen=True)
class PlannedLoad:
    """A stored array, and the tensor that it is to become. With `is_transposed`, its axes are stored in reverse."""

    stored: StoredArray
    spec: TensorSpec
    is_transposed: bool = False

    def read(self, starts: Shape, shape: Shape) -> Array:
        """Return a block of the tensor."""
        order = -1 if self.is_transposed else 1
        out = memory.empty(shape[::order], self.spec.dtype)
        self.stored.read(starts[::order], out)
        return out.T if self.is_transposed else out

    def tensor(self, origin: str) -> Tensor:
        """Return the tensor, whose axes have the order that they would have in NumPy's array."""
        tensor = tensor_of(self.spec, self.read, origin)
        axes = range(self.spec.ndim)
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


def matching(path: str, patterns: Iterable[object], names: Collection[str]) -> list[str]:
    """Return the names that are listed or that fit a pattern. A pattern that finds none is taken for a mistake."""
    found: list[str] = []
    for pattern in patterns:
        if isinstance(pattern, str) and pattern in names:
            found.append(pattern)
            continue
        matches = [name for name in names if _matches(name, pattern)]
        if not matches:
            import difflib

            near = difflib.get_close_matches(str(pattern), names, cutoff=0)
            fix = f"The nearest names are {', '.join(map(repr, near))}." if near else ""
            raise MissingNameError(f"{path} has nothing named {pattern!r}.", fix)
        found += matches
    return list(dict.fromkeys(found))


def _matches(name: str, pattern: object) -> bool:
    # Only `*` is special, since names have brackets of their own.
    return isinstance(pattern, str) and fnmatch.fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


def tensor_of(spec: TensorSpec, read: Callable[[Shape, Shape], Array], origin: str) -> Tensor:
    """Return a tensor whose shard is `read(starts, shape)`. `origin` tells it from tensors of other files."""
    shard = spec.shard(world.rank())
    position = spec.placement.coordinates(world.rank())
    if shard is None or position is None:
        return Tensor._new(spec, None, 0)
    world.check_placement(spec.placement)
    # Of the ranks whose values are yet to be reduced, only the first reads. The rest hold the identity.
    if spec.pending and any(at and entry.pending for at, entry in zip(position, spec.sbp, strict=True)):
        held: AnyArray = np.full(shard.shape, dtypes.identity(spec.pending, spec.dtype), spec.storage_dtype)
    else:
        held = read(shard.offsets, shard.shape).astype(spec.storage_dtype, copy=False)
    held = held if spec.placement.device == HOST else to_device(held)
    return Tensor._new(spec, held, fingerprints.of_new(spec, (digest(origin),)))


def load_all(
    name: str, path: PathLike, placement: Placement, choose: Callable[[str], dict[str, PlannedLoad]]
) -> dict[str, Tensor]:
    """Load the arrays that `choose` finds at a path, on the ranks of a placement."""
    group = FileGroup(name, [placement])
    if not group.is_member:
        return {key: Tensor._new(TensorSpec.from_bytes(text.encode()), None, 0) for key, text in group.outcome()}
    with group.working_on(path) as path:
        with group.step(SAME_FILE) as step:
            chosen = choose(path)
            step.facts = [f"{key} {each.spec}" for key, each in chosen.items()]
            for file in dict.fromkeys(each.stored.file for each in chosen.values()):
                # Each machine may have a copy of its own.
                step.facts.append(f"{file.path}: {file.version if group.shares_a_machine else file.size}")
        with group.step():
            tensors = {key: each.tensor(f"{os.path.basename(path)} {key}") for key, each in chosen.items()}
        if len(group.ranks) < world.world_size():
            group.result = [(key, x.spec.to_bytes().decode()) for key, x in tensors.items()]
    return tensors
