"""Checkpoints: trees of tensors and plain values, saved on one layout and loaded on any."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Mapping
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
from nkern.io import folders, trees
from nkern.io.errors import about, file_error
from nkern.io.file_group import Team
from nkern.io.index import FORMAT, PER_RANK_FORMAT, Index, file_name, index_bytes, new_token, read_index
from nkern.io.loading import SAME_FILE, Layouts, matching, placement_or_default, sbp_for, tensor_of
from nkern.io.per_rank import Choice, PerRank, own_node, stored
from nkern.io.pieces import Pieces, entry, share_out, write_pieces
from nkern.io.writing import SAME_TENSORS, SHARED_FOLDER, reduced, savable
from nkern.runtime import world
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array


@located
def save(path: PathLike, tree: Any) -> None:
    """Write a tree of tensors and plain values to the folder `path`. Each rank of its tensors writes its own part.

    A checkpoint that is already there stays whole until the new one is, whatever goes wrong. Plain values and arrays
    must be the same on every rank, unless `per_rank` marks them.
    """
    placements = [spec.placement for spec in trees.specs_in(tree)]
    # A rank that holds none of the tensors has state of its own too.
    if any(isinstance(x, PerRank) for x in trees.leaves_in(tree)):
        placements.append(current_scope().placement)
    team = Team("save", placements)
    if not team.is_member:
        team.outcome()
        return
    with team.working(path) as path, contextlib.ExitStack() as claim:
        with team.step(SAME_TENSORS) as step:
            encoded, tensors = trees.Encoded(tree), {}
            for name, x in encoded.arrays.items():
                with about(repr(name)):
                    tensors[name], fact = savable(name, x, team)
                step.facts.append(fact)
            step.facts += encoded.lines
        team.compare(list(tensors.values()))
        tensors = {name: reduced(x) for name, x in tensors.items()}
        if encoded.marked:
            tensors |= _gather_marked(team, encoded)
        with team.step() as step:
            if team.is_leader:
                step.mine = claim.enter_context(folders.claimed(path)), new_token()
        folder, token = step.everyones[0]
        with team.step() as step:
            writers, rank = share_out(tensors), world.rank()
            if own := {name: regions[rank] for name, regions in writers.items() if rank in regions}:
                try:
                    step.mine = write_pieces(os.path.join(folder, file_name(token, rank)), tensors, own)
                except FileNotFoundError:
                    raise _unshared(team, team.ranks[0]) from None
        sums = {rank: each for rank, each in zip(team.ranks, step.everyones, strict=True) if each}
        with team.step():
            if team.is_leader:
                for rank in sums:
                    if not os.path.exists(os.path.join(folder, file_name(token, rank))):
                        raise _unshared(team, rank)
                entries = {name: entry(x, writers[name], token) for name, x in tensors.items()}
                files = {file_name(token, rank): each for rank, each in sums.items()}
                form = PER_RANK_FORMAT if encoded.marked else FORMAT
                folders.commit(path, folder, token, index_bytes(form, encoded.node, entries, files))
                claim.close()


def _gather_marked(team: Team, encoded: trees.Encoded) -> dict[str, Tensor]:
    """Put every rank's marked values in the tree's JSON. Return their arrays, each as a tensor on its own rank."""
    with team.step() as step:
        arrays = {}
        for name, x in encoded.own_arrays.items():
            with about(repr(name)):
                array = plain_array(x)
                arrays[name] = array if isinstance(array, np.ndarray) else to_host(array)
        kinds = {name: (x.shape, x.dtype.name) for name, x in arrays.items()}
        step.mine = {"nodes": [node for _, node in encoded.marked], "kinds": kinds}
    for at, (place, _) in enumerate(encoded.marked):
        place["per_rank"] = stored(team.ranks, [each["nodes"][at] for each in step.everyones])
    tensors = {}
    for rank, each in zip(team.ranks, step.everyones, strict=True):
        for name, (shape, dtype) in each["kinds"].items():
            spec = TensorSpec.create(tuple(shape), dtypes.as_dtype(dtype), Placement("cpu", [rank]), B)
            tensors[name] = Tensor._holding(spec, arrays.get(name))
    return tensors


def _unshared(team: Team, writer: int) -> Error:
    return file_error(errno.ENOENT, team.path, f"what rank {writer} has written is not to be found", SHARED_FOLDER)


@located
def load(
    path: PathLike,
    like: Any = None,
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
    """
    specs = list(trees.specs_in(like))
    where = placement_or_default(placement) if placement is not None or not specs else None
    team = Team("load", [spec.placement for spec in specs] if where is None else [where])

    def tree_of(folder: str, index: Index, make: Callable[[Pieces, str, TensorSpec | None, bool], Any]) -> Any:
        pieces = Pieces(folder, index)

        def leaf(kind: str, name: str, model: Any) -> Any:
            if kind == "per_rank":
                return marked(name, *model)
            spec = _spec(pieces, name, model, where, sbp) if kind == "tensor" else None
            return make(pieces, name, spec, kind == "scalar")

        def marked(name: str, saved: dict[str, Any], model: Any) -> Any:
            if per_rank == "all":
                return {rank: trees.decoded_like(node, model, leaf, True) for rank, node in saved["values"]}
            return trees.decoded_like(own_node(saved, name, team.is_member), model, leaf, True)

        return trees.decoded_like(index["tree"], like, leaf, strict)

    if not team.is_member:
        folder, index = team.outcome()
        return tree_of(folder, index, _read)
    with team.working(path) as path:
        with team.step(SAME_FILE) as step:
            if per_rank not in ("own", "all"):
                raise ArgumentError(f"per_rank is {per_rank!r:.60}.", 'Pass "own" or "all".')
            index = read_index(path)
            if isinstance(sbp, Mapping):
                matching(path, sbp, index["tensors"])
            step.facts = [f"an index with the checksum {index['checksum']}", f"per_rank={per_rank!r}"]
            # A dry run finds what is wrong with the arguments before anything is read.
            with about(path):
                tree_of(path, index, functools.partial(_note_layout, step.facts))
        with team.step():
            tree = tree_of(path, index, _read)
        team.news = path, index
    return tree


def _spec(pieces: Pieces, name: str, model: TensorSpec | None, where: Placement | None, sbp: Layouts) -> TensorSpec:
    shape, dtype = pieces.kind(name)
    if model is None:
        if where is None:
            raise ArgumentError(
                f"{name!r} was saved as a tensor, but `like` has none there.", "Add one, for its layout."
            )
        with about(repr(name)):
            return TensorSpec.create(shape, dtype, where, sbp_for(sbp, name, len(shape), where))
    if model.shape != shape:
        raise ShapeError(f"{name!r} was saved with shape {shape}, but `like` has {model.shape}.")
    if model.dtype != dtype:
        raise DTypeError(f"{name!r} was saved as {dtype}, but `like` has {model.dtype}.", "Convert it after loading.")
    with about(repr(name)):
        return model.moved(where, sbp_for(sbp, name, len(shape), where or model.placement))


def _note_layout(facts: list[str], pieces: Pieces, name: str, spec: TensorSpec | None, is_scalar: bool) -> None:
    if spec is not None:
        facts.append(f"{name} {spec} {spec.cuts}")


def _read(pieces: Pieces, name: str, spec: TensorSpec | None, is_scalar: bool) -> Any:
    if spec is not None:
        return tensor_of(spec, functools.partial(pieces.read, name), pieces.origin(name))
    shape, _ = pieces.kind(name)
    array = pieces.read(name, (0,) * len(shape), shape)
    return array[()] if is_scalar else array
