"""Checkpoints: trees of tensors and plain values, saved on one layout and loaded on any."""

import contextlib
import errno
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from nkern.arrays.transfers import to_host
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, DTypeError, Error, ShapeError, located
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.scopes import current_scope
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.paths import PathLike
from nkern.io import checkpoint_folder, trees
from nkern.io.checkpoint_index import FORMAT, PER_RANK_FORMAT, Index, file_name, index_bytes, new_token, read_index
from nkern.io.checkpoint_shards import ShardReader, share_out, tensor_entry, write_shards
from nkern.io.errors import about, file_error
from nkern.io.file_group import FileGroup
from nkern.io.loading import SAME_FILE, Layouts, matching, placement_or_default, sbp_for, tensor_of
from nkern.io.per_rank import Choice, PerRank, PerRankEntry, own_node
from nkern.io.writing import SAME_TENSORS, SHARED_FOLDER, all_savable, reduced
from nkern.runtime import world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array


@located
def save(path: PathLike, tree: object) -> None:
    """Write a tree of tensors and plain values to the folder `path`. Each rank of its tensors writes its own part.

    A checkpoint that is already there stays whole until the new one is, whatever goes wrong. Plain values and arrays
    must be the same on every rank, unless `per_rank` marks them.

    >>> nk.save("checkpoint", {"step": 7, "w": nk.arange(4, sbp=nk.S(0))})
    >>> nk.load("checkpoint")["step"]
    7
    """
    placements = [spec.placement for spec in trees.specs_in(tree)]
    # A rank that holds none of the tensors has state of its own too.
    if any(isinstance(x, PerRank) for x in trees.leaves_in(tree)):
        placements.append(current_scope().placement)
    group = FileGroup("save", placements)
    if not group.is_member:
        group.outcome()
        return
    with group.working_on(path) as path, contextlib.ExitStack() as claim:
        with group.step(SAME_TENSORS) as step:
            encoded = trees.Encoded(tree)
            tensors = all_savable(encoded.arrays, group, step.facts)
            step.facts += encoded.lines
        group.compare(list(tensors.values()))
        tensors = {name: reduced(x) for name, x in tensors.items()}
        if encoded.marked:
            tensors |= _gather_marked(group, encoded)
        with group.step() as step:
            if group.is_leader:
                step.own = claim.enter_context(checkpoint_folder.claimed(path)), new_token()
        folder, token = step.by_rank[group.leader]
        with group.step() as step:
            writers = share_out(tensors)
            rank = world.rank()
            own = {name: regions[rank] for name, regions in writers.items() if rank in regions}
            if own:
                try:
                    step.own = write_shards(os.path.join(folder, file_name(token, rank)), tensors, own)
                except FileNotFoundError:
                    raise _unshared(group, group.leader) from None
        checksums = {rank: each for rank, each in step.by_rank.items() if each}
        with group.step():
            if group.is_leader:
                for rank in checksums:
                    if not os.path.exists(os.path.join(folder, file_name(token, rank))):
                        raise _unshared(group, rank)
                entries = {name: tensor_entry(x, writers[name], token) for name, x in tensors.items()}
                files = {file_name(token, rank): each for rank, each in checksums.items()}
                form = PER_RANK_FORMAT if encoded.marked else FORMAT
                checkpoint_folder.commit(path, folder, token, index_bytes(form, encoded.node, entries, files))
                claim.close()


def _gather_marked(group: FileGroup, encoded: trees.Encoded) -> dict[str, Tensor]:
    """Put every rank's marked values in the tree's JSON. Return their arrays, each as a tensor on its own rank."""
    with group.step() as step:
        arrays = {}
        for name, x in encoded.own_arrays.items():
            with about(repr(name)):
                array = plain_array(x)
                arrays[name] = array if isinstance(array, np.ndarray) else to_host(array)
        types = {name: (x.shape, x.dtype.name) for name, x in arrays.items()}
        step.own = {"nodes": [node for _, node in encoded.marked], "types": types}
    for at, (place, _) in enumerate(encoded.marked):
        values = [(rank, each["nodes"][at]) for rank, each in step.by_rank.items()]
        place["per_rank"] = PerRankEntry(world_size=world.world_size(), values=values)
    tensors = {}
    for rank, each in step.by_rank.items():
        for name, (shape, dtype) in each["types"].items():
            spec = TensorSpec.create(tuple(shape), dtypes.as_dtype(dtype), Placement("cpu", [rank]), B)
            tensors[name] = Tensor._holding(spec, arrays.get(name))
    return tensors


def _unshared(group: FileGroup, writer: int) -> Error:
    return file_error(errno.ENOENT, group.path, f"what rank {writer} has written is not to be found", SHARED_FOLDER)


@located
def load(
    path: PathLike,
    like: object = None,
    *,
    placement: Placement | None = None,
    sbp: Layouts = None,
    strict: bool = True,
    per_rank: Choice = "own",
) -> Any:
    """Return the tree that `save` wrote to `path`. Each rank reads its own part, and checks it.

    Args:
        like: a tree whose tensors, or specs, give the layouts. Their shapes and dtypes must be those saved.
        placement: that of every tensor. By default it is that in `like`, or else the scope's.
        sbp: one for all tensors, or a dict from names such as "params/0/w", in which `*` stands for any text.
        strict: whether it is an error that `like` leaves out something that was saved.
        per_rank: what a value that `per_rank` marked becomes: this rank's "own", which needs as many ranks as saved
            it, or with "all", a dict from each of those ranks to its value.

    >>> nk.save("weights", {"w": nk.ones((4, 6), sbp=nk.S(0))})
    >>> nk.load("weights", sbp={"w": nk.S(1)})["w"].sbp  # any layout, on any number of ranks
    (S(1),)
    """
    specs = list(trees.specs_in(like))
    where = placement_or_default(placement) if placement is not None or not specs else None
    group = FileGroup("load", [spec.placement for spec in specs] if where is None else [where])

    def tree_of(folder: str, index: Index, layouts: list[str] | None = None) -> object:
        """Read the tree. If `layouts` is given, read nothing, and add each tensor's layout to that."""
        shards = ShardReader(folder, index)

        def read_array(kind: str, name: str, model: TensorSpec | None) -> object:
            if kind != "tensor":
                if layouts is not None:
                    return None
                shape, _ = shards.type_of(name)
                array = shards.read(name, (0,) * len(shape), shape)
                return array[()] if kind == "scalar" else array
            spec = _spec(shards, name, model, where, sbp)
            if layouts is None:
                return tensor_of(spec, functools.partial(shards.read, name), shards.origin(name))
            layouts.append(f"{name} {spec} {spec.cuts}")
            return None

        def read_marked(name: str, saved: PerRankEntry, model: object) -> object:
            if per_rank == "all":
                return {rank: decoder.decode(node, model) for rank, node in saved["values"]}
            return decoder.decode(own_node(saved, name, group.is_member), model)

        decoder = trees.Decoder(read_array, read_marked)
        return decoder.decode(index["tree"], like, strict)

    if not group.is_member:
        folder, index = group.outcome()
        return tree_of(folder, index)
    with group.working_on(path) as path:
        with group.step(SAME_FILE) as step:
            if per_rank not in ("own", "all"):
                raise ArgumentError(f"per_rank is {per_rank!r:.60}.", 'Pass "own" or "all".')
            index = read_index(path)
            if isinstance(sbp, Mapping):
                matching(path, sbp, index["tensors"])
            step.facts = [f"an index with the checksum {index['checksum']}", f"per_rank={per_rank!r}"]
            # A dry run finds what is wrong with the arguments before anything is read.
            with about(path):
                tree_of(path, index, step.facts)
        with group.step():
            tree = tree_of(path, index)
        group.result = path, index
    return tree


def _spec(
    shards: ShardReader, name: str, model: TensorSpec | None, where: Placement | None, sbp: Layouts
) -> TensorSpec:
    shape, dtype = shards.type_of(name)
    if model is None:
        if where is None:
            fix = "Add one, for its layout."
            raise ArgumentError(f"{name!r} was saved as a tensor, but `like` has none there.", fix)
        with about(repr(name)):
            return TensorSpec.create(shape, dtype, where, sbp_for(sbp, name, len(shape), where))
    if model.shape != shape:
        raise ShapeError(f"{name!r} was saved with shape {shape}, but `like` has {model.shape}.")
    if model.dtype != dtype:
        raise DTypeError(f"{name!r} was saved as {dtype}, but `like` has {model.dtype}.", "Convert it after loading.")
    with about(repr(name)):
        return model.moved(where, sbp_for(sbp, name, len(shape), where or model.placement))
