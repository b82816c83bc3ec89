"""Makes a tensor from each rank's own piece."""

import contextlib
from typing import Any

from nkern.codegen import foreign, memory
from nkern.codegen.cuda import driver
from nkern.codegen.cuda.arrays import copied
from nkern.comm.errors import ranks_text
from nkern.comm.letters import Bulletin
from nkern.comm.operations import Sides
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError, Error, PlacementError, TracingError, located, user_line
from nkern.infer.placement import Placement, as_placement
from nkern.infer.sbp import SBPLike
from nkern.infer.scopes import current_scope, entered
from nkern.infer.spec import TensorSpec, joined_cuts
from nkern.runtime import world
from nkern.runtime.collectives import series_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import active, can_borrow, plain_array


@located
def from_local(
    piece: Any, /, placement: Placement | None = None, sbp: SBPLike | None = None, *, copy: bool | None = None
) -> Tensor:
    """Return the tensor of which each rank passes its own piece, of any length along a split axis.

    Along a broadcast mesh axis the ranks must pass equal values, and along a pending one, addends. The ranks of the
    placement exchange their pieces' shapes. The piece is copied unless `copy=False`.

    A rank outside the placement may run the same line, with anything as its piece. It then waits for the shape.
    """
    if active.get() is not None:
        raise TracingError("it cannot be traced, since the shape depends on other ranks.", "Call it outside jit.")
    with contextlib.suppress(Error):
        # A piece that cannot be read is refused below, where the other ranks hear of it.
        piece = foreign.viewed(piece)
    if placement is None:
        placement = Placement("cuda") if entered.get() is None and driver.is_array(piece) else current_scope().placement
    placement = as_placement(placement)
    world.check_placement(placement)
    # Outsiders are told the spec without being waited for, since they need not call at all.
    bulletin = Bulletin(f"from_local at {user_line()} on {ranks_text(placement.ranks)}", min(placement.ranks))
    if world.rank() not in placement:
        text = bulletin.read()
        if text is None:
            raise PlacementError(f"it failed on {placement}, so there is no tensor.")
        return Tensor._holding(TensorSpec.from_bytes(text.encode()), None)
    whole = None
    try:
        array, whole = _agree(piece, placement, sbp, copy)
    finally:
        if world.rank() == bulletin.author and placement.size < world.world_size():
            outsiders = [rank for rank in range(world.world_size()) if rank not in placement]
            bulletin.post(outsiders, whole.to_bytes().decode() if whole else None)
    return Tensor._holding(
        whole, memory.read_only(array) if copy is False else copied(array, placement.device, whole.storage_dtype)
    )


def _agree(piece: Any, placement: Placement, sbp: SBPLike | None, copy: bool | None) -> tuple[Array, TensorSpec]:
    series = series_of(tuple(sorted(placement.ranks)))
    try:
        array = plain_array(piece)
        spec = TensorSpec.create(array.shape, array.dtype, placement, sbp)
        if copy is False and not can_borrow(piece, spec):
            raise ArgumentError("this piece has to be copied.", "Leave out copy=False.")
    except Error as error:
        series.refuse("from_local", error)
        raise
    terms = {"axes": str(array.ndim), "dtype": str(array.dtype), "sbp": str(spec.sbp), "placement": str(placement)}
    return array, _joined(spec, series.census("from_local", terms, array.shape))


def _joined(spec: TensorSpec, sides: Sides) -> TensorSpec:
    """Return the spec whose shards have the shapes that the members told each other."""
    shapes = dict(zip(sides.ranks, map(tuple, sides.details), strict=True))
    if None in (cuts := joined_cuts(spec, shapes)):
        axis = cuts.index(None)
        fix = f"Ranks that hold the same part of axis {axis} must pass the same extent. Is sbp={spec.sbp} right?"
        raise sides.mismatch("shape", [str(shape) for shape in shapes.values()], fix)
    return spec.cut_at(cuts)
