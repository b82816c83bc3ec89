"""Tensors that have one value everywhere, and are shaped and laid out like another."""

from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError
from nkern.infer.functions.marks import gives_arrays
from nkern.infer.functions.registry import Composite, function
from nkern.infer.functions.shapes import broadcast_to
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.elementwise import Operand, astype


def placement_or_device(placement: Placement | None, device: Placement | None) -> Placement | None:
    """Return whichever was given: `device` is the array API standard's name for `placement`."""
    if placement is not None and device is not None and placement is not device:
        raise ArgumentError("placement= and device= name the same thing, and differ.", "Pass only one.")
    return device if placement is None else placement


def filled_with(graph: Graph, spec: TensorSpec, value: Operand) -> Value:
    """Return a number, or a value that broadcasts, at every position of a tensor."""
    if not isinstance(value, Value):
        return graph.full(spec, value)
    return graph.box(broadcast_to(astype(value, spec.dtype), spec.shape), spec)


@function
@gives_arrays
def full_like(
    x: Value,
    /,
    fill_value: Operand,
    dtype: DTypeLike | None = None,
    *,
    device: Placement | None = None,
    placement: Placement | None = None,
    sbp: SBPLike | None = None,
) -> Value:
    """Return `full` with the shape, dtype and layout of `x`, unless it is given others. Nothing is sent."""
    spec = x.spec.moved(placement_or_device(placement, device), sbp)
    if dtype is not None:
        spec = replace(spec, dtype=dtypes.as_dtype(dtype))
    return filled_with(x.graph, spec, fill_value)


def _declare_like(name: str, fill_value: int) -> Composite:
    def body(
        x: Value,
        /,
        dtype: DTypeLike | None = None,
        *,
        device: Placement | None = None,
        placement: Placement | None = None,
        sbp: SBPLike | None = None,
    ) -> Value:
        return full_like(x, fill_value, dtype, device=device, placement=placement, sbp=sbp)

    body.__doc__ = f"Return `{name}` with the shape, dtype and layout of `x`, unless it is given others."
    return function(name=f"{name}_like")(gives_arrays(body))


FILLED_LIKE = (_declare_like("zeros", 0), _declare_like("ones", 1), _declare_like("empty", 0))
