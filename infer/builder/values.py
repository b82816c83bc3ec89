"""What a job's tensor is in the graph: one value, or one for each rank and for each item of a list."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nkern.infer.ir.graph import Value
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec


@dataclass(frozen=True, eq=False)
class JobValue:
    """The values of a tensor.

    Attributes:
        rows: for each part of a mirrored tensor, its items. A global tensor has one row, and a plain one has one item.
        mirrored_on: the placement whose ranks each hold a part, if it is mirrored.
        is_pinned: whether it belongs to a GPU's op but is kept on the host. Its values are then on the ranks' "cpu".
        is_view: whether a `Tensor` made in the same way would be a view.
        is_bounded: whether it is made from a mirrored input, so that a launch may give it another shape.
    """

    rows: tuple[tuple[Value, ...], ...]
    is_list: bool = False
    mirrored_on: Placement | None = None
    is_pinned: bool = False
    is_view: bool = False
    is_bounded: bool = False

    @classmethod
    def of(cls, value: Value) -> "JobValue":
        """Return the global tensor of one value."""
        return cls(((value,),))

    @property
    def values(self) -> list[Value]:
        """All its values, row by row."""
        return [x for row in self.rows for x in row]

    @property
    def first(self) -> Value:
        """Its first value, which has the dtype and the device of all."""
        return self.rows[0][0]

    @property
    def placement(self) -> Placement:
        """The ranks that hold it, with the device that it belongs to."""
        placement = self.mirrored_on or self.first.placement
        return placement.on("cuda") if self.is_pinned else placement

    @property
    def spec(self) -> TensorSpec:
        """Its description. The static shape of a list or a mirrored tensor is the bound of its items or parts."""
        first, values = self.first.spec, self.values
        is_mirrored = self.mirrored_on is not None
        if not self.is_list and not is_mirrored:
            return replace(first, placement=self.placement) if self.is_pinned else first
        shape = tuple(map(max, zip(*(x.shape for x in values), strict=True)))
        sbp = first.sbp if not is_mirrored and all(x.sbp == first.sbp for x in values) else B
        bound = TensorSpec.create(shape, first.dtype, self.placement, sbp, is_mirrored)
        return replace(bound, batch_axis=first.batch_axis, boxing_disabled=any(x.spec.boxing_disabled for x in values))

    def part(self, index: int) -> "JobValue":
        """Return one rank's part, as a global tensor of that rank alone."""
        return replace(self, rows=(self.rows[index],), mirrored_on=None)

    def item(self, index: int) -> "JobValue":
        """Return one item of a list."""
        return replace(self, rows=tuple((row[index],) for row in self.rows), is_list=False)

    def mapped(self, function: Callable[[Value], Value]) -> "JobValue":
        """Return the tensor of the same structure that a function makes of each value."""
        return replace(self, rows=tuple(tuple(map(function, row)) for row in self.rows))
