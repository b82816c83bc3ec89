"""Everything about a tensor but its values, and which part of it each rank holds."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import AxisError, PlacementError
from nkern.infer.layout.placement import Coordinates, Placement, as_placement
from nkern.infer.layout.sbp import SBP, B, S, SBPLike, per_mesh_axis, sbp_text
from nkern.infer.layout.scopes import current_scope, entered
from nkern.infer.layout.symbols import Symbol

if TYPE_CHECKING:
    from nkern.infer.layout.diagram import Layout

Cuts = tuple[int, ...]
Region = tuple[tuple[int, int], ...]

# In place of an SBP, this asks that a new tensor be split if it has `SPLIT_FROM` elements and several ranks.
AUTOMATIC: Any = "automatic"
SPLIT_FROM = 1_000_000
# What comes of such a tensor is made whole again if it has no more elements than this.
WHOLE_UP_TO = 2**15
# A shorter axis is likely to count components, as in a field of shape (9, nx, ny), which a program takes one by one.
_LONG_AXIS = 32


@dataclass(frozen=True, eq=False)
class Shard(Symbol):
    """The part of a tensor that one rank holds: where it starts in the whole, and its shape."""

    rank_local: ClassVar[bool] = True

    rank: int
    offsets: tuple[int, ...]
    shape: Shape

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes this shard from the whole array."""
        return tuple(slice(start, start + extent) for start, extent in zip(self.offsets, self.shape, strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class TensorSpec(Symbol):
    """A tensor's shape, dtype and layout, without its values. `create` makes one, and `x.spec` is a tensor's.

    Attributes:
        shape: the logical shape, that of the whole tensor.
        sbp: split, broadcast or partial sum, for each mesh axis.
        cuts: for each tensor axis, the bounds of its pieces, from 0 to its extent. An axis that several mesh
            axes split has a piece for each of their positions, in row-major order.
        batch_axis: the axis that counts samples. The choice of layouts leaves it split if it is.
        mirrored: whether each rank holds an independent value, which is never moved to another rank.
        boxing_disabled: whether an op that reads it may not move data between ranks. Its result inherits that.
        is_automatic: whether it comes of a split that nobody asked for, which nkern may therefore undo.
    """

    _is_plain = True
    _optional_field = "is_automatic"

    shape: Shape
    dtype: DType
    placement: Placement
    sbp: tuple[SBP, ...]
    cuts: tuple[Cuts, ...]
    batch_axis: int | None = None
    mirrored: bool = False
    boxing_disabled: bool = False
    is_automatic: bool = False

    def __post_init__(self) -> None:
        if len({entry.pending for entry in self.sbp} - {None}) > 1:
            raise PlacementError(f"sbp {self.sbp} mixes partial reductions, whose order would change the answer.")
        if dtypes.is_complex(self.dtype) and any(entry.pending not in (None, "sum") for entry in self.sbp):
            raise PlacementError(f"complex numbers can be a partial sum (P), but not {sbp_text(self.sbp)}.")
        if self.mirrored and any(entry is not B for entry in self.sbp):
            raise PlacementError(f"a mirrored tensor has no layout, so it cannot be {sbp_text(self.sbp)}.")
        for axis, (extent, cuts) in enumerate(zip(self.shape, self.cuts, strict=True)):
            pieces = math.prod(self.placement.shape[m] for m in self.splitters(axis))
            if len(cuts) != pieces + 1 or (cuts[0], cuts[-1]) != (0, extent) or list(cuts) != sorted(cuts):
                raise PlacementError(f"{cuts} does not cut an axis of {extent} into {pieces} pieces.")

    @classmethod
    def create(
        cls,
        shape: int | Sequence[int],
        dtype: dtypes.DTypeLike | None,
        placement: Placement | None = None,
        sbp: SBPLike | None = None,
        mirrored: bool = False,
    ) -> "TensorSpec":
        """Describe a new tensor, cut as `np.array_split` cuts. The scope gives the defaults.

        >>> spec = nk.infer.TensorSpec.create((10, 3), "float32", nk.Placement("cpu", range(4)), nk.S(0))
        >>> [spec.shard(rank).shape for rank in range(4)]
        [(3, 3), (3, 3), (2, 3), (2, 3)]
        """
        shape = as_shape(shape)
        placement = current_scope().placement if placement is None else as_placement(placement)
        if isinstance(sbp, str) and sbp == AUTOMATIC:
            return _automatic(shape, dtypes.as_dtype(dtype), placement)
        if sbp is None:
            scope = entered.get()
            default = scope.sbp_for(placement) if scope else (B,) * placement.ndim
            sbp = [entry if _fits(entry, len(shape)) else B for entry in default]
        return _created(shape, dtypes.as_dtype(dtype), placement, per_mesh_axis(sbp, placement.ndim), mirrored)

    def moved(self, placement: Placement | None = None, sbp: SBPLike | None = None) -> "TensorSpec":
        """Describe this tensor on another placement or SBP. What is left out is kept as far as it can be."""
        placement = self.placement if placement is None else as_placement(placement)
        if sbp is None and placement.shape == self.placement.shape:
            return replace(self, placement=placement)
        if sbp is None:
            kept = self.sbp if placement.ndim == len(self.sbp) else [entry for entry in self.sbp if entry is not B]
            sbp = [*kept, *[B] * placement.ndim][: placement.ndim]
        created = self.create(self.shape, self.dtype, placement, sbp)
        batch_axis = created.batch_axis if created.is_automatic else self.batch_axis
        return replace(created, batch_axis=batch_axis, boxing_disabled=self.boxing_disabled)

    def cut_at(self, cuts: Sequence[Cuts | None]) -> "TensorSpec":
        """Describe the tensor of this SBP that has these cuts, and so their shape. None keeps an axis as it is."""
        kept = tuple(new or old for new, old in zip(cuts, self.cuts, strict=True))
        return replace(self, shape=tuple(bounds[-1] for bounds in kept), cuts=kept)

    def transposed(self, axes: Sequence[int]) -> "TensorSpec":
        """Describe this tensor with its axes permuted."""
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            sbp=tuple(entry if entry.axis is None else S(axes.index(entry.axis)) for entry in self.sbp),
            cuts=tuple(self.cuts[axis] for axis in axes),
            batch_axis=None if self.batch_axis is None else axes.index(self.batch_axis),
        )

    def resolved(self, axes: Sequence[int] | None = None) -> "TensorSpec":
        """Describe this tensor once its pending reduction has been made, on the mesh `axes` or on all."""
        if not self.pending:
            return self
        sbp = [B if entry.pending and (axes is None or m in axes) else entry for m, entry in enumerate(self.sbp)]
        return replace(self, sbp=tuple(sbp), is_automatic=self.is_automatic and set(sbp) != {B})

    @property
    def ndim(self) -> int:
        """The number of tensor axes."""
        return len(self.shape)

    @functools.cached_property
    def size(self) -> int:
        """The number of elements in the whole tensor."""
        return math.prod(self.shape)

    @functools.cached_property
    def shard_shape(self) -> Shape:
        """The longest piece of each axis."""
        return tuple(max(b - a for a, b in itertools.pairwise(cuts)) for cuts in self.cuts)

    @property
    def shard_size(self) -> int:
        """The most elements that a shard can have."""
        return math.prod(self.shard_shape)

    @property
    def shard_bytes(self) -> int:
        """The most bytes that a shard can take."""
        return self.shard_size * self.storage_dtype.itemsize

    @functools.cached_property
    def pending(self) -> str | None:
        """For a partial tensor, the reduction that is still to be made, such as "sum". Otherwise None."""
        return next((entry.pending for entry in self.sbp if entry.pending), None)

    @functools.cached_property
    def is_split(self) -> bool:
        """Whether some mesh axis splits it, even if that has only one rank."""
        return any(entry.axis is not None for entry in self.sbp)

    @property
    def is_broadcast(self) -> bool:
        """Whether every rank of the placement holds the whole tensor."""
        return all(entry is B or extent == 1 for entry, extent in zip(self.sbp, self.placement.shape, strict=True))

    @functools.cached_property
    def is_replicated_on_host(self) -> bool:
        """Whether it is `B` on the CPU, with no mark that its results would inherit."""
        is_marked = self.mirrored or self.boxing_disabled
        return self.placement.device == "cpu" and set(self.sbp) == {B} and not is_marked

    @property
    def storage_dtype(self) -> DType:
        """The dtype of a shard. A partial sum of a half type is held as float32, to neither overflow nor round."""
        return dtypes.widened(self.dtype) if self.pending in ("sum", "prod") else self.dtype

    def splitters(self, axis: int) -> tuple[int, ...]:
        """Return the mesh axes that split a tensor axis, outermost first."""
        return tuple(m for m, entry in enumerate(self.sbp) if entry.axis == axis)

    def region(self, coordinates: Coordinates) -> Region:
        """Return the bounds, along each axis, of what the rank at a mesh position holds."""
        pieces = [0] * self.ndim
        for entry, extent, at in zip(self.sbp, self.placement.shape, coordinates, strict=True):
            if entry.axis is not None:
                pieces[entry.axis] = pieces[entry.axis] * extent + at
        return tuple((cuts[piece], cuts[piece + 1]) for cuts, piece in zip(self.cuts, pieces, strict=True))

    def shard(self, rank: int) -> Shard | None:
        """Return what `rank` holds, or None if it is outside the placement."""
        return _shard(self, rank)

    @property
    def layout(self) -> "Layout":
        """A drawing of which ranks hold which block. Print it.

        >>> pair = nk.Placement("cpu", [0, 1])
        >>> print(nk.infer.TensorSpec.create((4, 6), "float32", pair, nk.S(1)).layout)
        (4, 6) float32 S(1) on Placement("cpu", [0, 1])
        ┌────────────┬────────────┐
        │ rank 0     │ rank 1     │
        │ [0:4, 0:3] │ [0:4, 3:6] │
        └────────────┴────────────┘
        2 blocks. A shard is (4, 3), 48 B.
        """
        # Few programs draw, so `import nkern` does not pay for it.
        from nkern.infer.layout.diagram import Layout

        return Layout(self)

    def _repr_html_(self) -> str:
        return self.layout._repr_html_()

    def __repr__(self) -> str:
        return f"{self.shape} {self.dtype} {'mirrored' if self.mirrored else sbp_text(self.sbp)} on {self.placement}"


def even_cuts(extent: int, pieces: Sequence[int]) -> Cuts:
    """Cut `extent` as `np.array_split` does, into `pieces[0]` parts, each of those into `pieces[1]`, and so on."""
    sizes = [extent]
    for count in pieces:
        sizes = [size // count + (index < size % count) for size in sizes for index in range(count)]
    return (0, *itertools.accumulate(sizes))


def joined_cuts(spec: TensorSpec, shapes: Mapping[int, Shape]) -> list[Cuts | None]:
    """Return the cuts of each axis that give the ranks shards of these shapes, or None where there are none."""
    cuts: list[Cuts | None] = []
    for axis in range(spec.ndim):
        # For each piece of the axis, the extents that its holders have.
        extents: dict[tuple[int, ...], set[int]] = {}
        for rank, shape in shapes.items():
            position = spec.placement.coordinates(rank) or ()
            extents.setdefault(tuple(position[m] for m in spec.splitters(axis)), set()).add(shape[axis])
        bounds = (0, *itertools.accumulate(min(extents[piece]) for piece in sorted(extents)))
        cuts.append(bounds if all(len(found) == 1 for found in extents.values()) else None)
    return cuts


def _fits(entry: SBP, ndim: int) -> bool:
    return entry.axis is None or -ndim <= entry.axis < ndim


@functools.lru_cache(maxsize=1024)
def _created(shape: Shape, dtype: DType, placement: Placement, sbp: tuple[SBP, ...], mirrored: bool) -> TensorSpec:
    for entry in sbp:
        if not _fits(entry, len(shape)):
            raise AxisError(f"{entry} splits an axis that shape {shape} does not have.", "Split another, or use nk.B.")
    sbp = tuple(entry if entry.axis is None else S(entry.axis % len(shape)) for entry in sbp)
    cuts = tuple(
        even_cuts(extent, [count for entry, count in zip(sbp, placement.shape, strict=True) if entry.axis == axis])
        for axis, extent in enumerate(shape)
    )
    return TensorSpec(shape, dtype, placement, sbp, cuts, 0 if shape else None, mirrored)


@functools.lru_cache(maxsize=1024)
def _automatic(shape: Shape, dtype: DType, placement: Placement) -> TensorSpec:
    """Split the first long axis, or else the longest."""
    if placement.size == 1 or math.prod(shape) < SPLIT_FROM:
        return _created(shape, dtype, placement, (B,) * placement.ndim, False)
    least = max(_LONG_AXIS, placement.size)
    axis = next((axis for axis, extent in enumerate(shape) if extent >= least), shape.index(max(shape)))
    split = _created(shape, dtype, placement, (S(axis),) * placement.ndim, False)
    return replace(split, batch_axis=axis, is_automatic=True)


@functools.lru_cache(maxsize=1024)
def _shard(spec: TensorSpec, rank: int) -> Shard | None:
    coordinates = spec.placement.coordinates(rank)
    if coordinates is None:
        return None
    region = spec.region(coordinates)
    return Shard(rank, tuple(start for start, _ in region), tuple(stop - start for start, stop in region))
