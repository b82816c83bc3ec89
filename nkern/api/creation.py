"""Functions that make tensors. Each takes `placement=` and `sbp=`, whose defaults come from the scope.

`device` is the array API standard's name for `placement`.
"""

import math
from typing import Any

import numpy as np

from nkern.api.public import TensorLike, public, unwrapped_public
from nkern.arrays import foreign
from nkern.arrays.devices import HOST, device_of
from nkern.infer import dtypes
from nkern.infer.arguments import ShapeLike, as_int, as_shape
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, RangeError, TracingError, located
from nkern.infer.functions import memory_order, relayout
from nkern.infer.functions.filling import filled_with, placement_or_device
from nkern.infer.functions.marks import gives_arrays, takes
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number, constant_difference, note_refused
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.misplaced import fix_for
from nkern.infer.primitives import elementwise, scalar_ops
from nkern.infer.primitives.elementwise import Operand, is_scalar
from nkern.runtime import views, work_arrays, world
from nkern.runtime.direct import creating, rules
from nkern.runtime.dispatch import call, stacked
from nkern.runtime.intake import own_part
from nkern.runtime.tensor import Tensor
from nkern.runtime.tensor_data import View
from nkern.runtime.tracing import active, can_borrow, current_trace, holds_tensors, plain_array

# NumPy's name for the class.
ndarray = Tensor
Where = Placement | None
How = SBPLike | None


@gives_arrays
def _converted(x: Value, dtype: DTypeLike | None, placement: Where, sbp: How) -> Value:
    x = x if dtype is None else relayout.cast(x, dtype)
    return x.graph.box(x, x.spec.moved(placement, sbp))


@public
def asarray(
    obj: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: Where = None,
    copy: bool | None = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return a tensor of `obj`, which every rank passes whole. Each keeps its own part, and nothing is sent.

    The data is copied unless `copy=False`; a borrowed array is never written to. A tensor is returned itself, unless
    it is given another dtype, a `placement`, an `sbp` or `copy=True`.

    Args:
        placement: the device and the ranks that hold it. By default it is the scope's, or else every rank, on "cpu".
        sbp: split `S(axis)`, broadcast `B` or partial sum `P`. By default it is the scope's, or else `B`.

    >>> x = nk.asarray([[1, 2], [3, 4], [5, 6]], sbp=nk.S(0))  # the rows are divided among the ranks
    >>> x.shape, x.sbp
    ((3, 2), (S(0),))
    """
    has_layout = placement is not None or sbp is not None
    placement = placement_or_device(placement, device)
    if isinstance(obj, Number):
        return full((), obj, dtype, placement=placement, sbp=sbp)
    if isinstance(obj, Tensor):
        is_same = (dtype is None or dtypes.as_dtype(dtype) == obj.dtype) and obj.spec.moved(placement, sbp) is obj.spec
        if copy is False and not is_same:
            raise ArgumentError("another dtype or layout needs a copy.", "Leave out copy=False.")
        if copy is False or (copy is None and is_same and not has_layout and not obj._is_scalar):
            return obj
        return call("asarray", _converted, (obj,), dtype, placement, sbp)
    if copy is not False and holds_tensors(obj):
        joined: Tensor = stacked(obj)
        is_as_wanted = dtype is None and placement is None and sbp is None
        return joined if is_as_wanted else call("asarray", _converted, (joined,), dtype, placement, sbp)
    obj = foreign.viewed(obj)
    array = _data(obj, dtype)
    if placement is None and entered.get() is None and device_of(array) != HOST:
        placement = Placement(device_of(array))
    spec = TensorSpec.create(array.shape, array.dtype if dtype is None else dtype, placement, sbp)
    if dtypes.is_complex(array.dtype) and dtypes.kind(spec.dtype) not in "bc":
        fix = "Take the real part."
        raise DTypeError(f"converting {array.dtype} to {spec.dtype} would lose the imaginary part.", fix)
    if copy is False and (spec.pending or not can_borrow(obj, spec)):
        raise ArgumentError("this conversion needs a copy.", "Leave out copy=False.")
    trace = active.get()
    rank = 0 if trace is not None and trace.is_local else world.rank()
    if trace is None:
        world.check_placement(spec.placement)
    elif spec.placement.device != HOST and device_of(array) == HOST:
        # Planning needs no GPU, so the constant stays on the host.
        return asarray(array, spec.dtype, placement=spec.placement.on("cpu"), sbp=spec.sbp).to(spec.placement)
    tensor = Tensor._new(spec.resolved() if spec.pending else spec, *own_part(array, spec, rank, copy is False))
    order = memory_order.of_copy(array)
    if order:
        views.attach(tensor, View(None, order))
    tensor = tensor if trace is None else trace.constant(tensor)
    return tensor.to(sbp=spec.sbp) if spec.pending else tensor


@located
def from_dlpack(x: object, /, *, device: Where = None, copy: bool | None = None) -> Tensor:
    """Return `asarray` of another library's array, by DLPack. Only with `copy=False` is its memory borrowed."""
    if not hasattr(x, "__dlpack__"):
        raise _NoDLPackError(f"a {type(x).__name__} does not offer DLPack.", "Use nk.asarray.")
    return asarray(x, device=device, copy=copy)


class _NoDLPackError(ArgumentTypeError, AttributeError):
    """The standard asks for an AttributeError."""


def _data(obj: object, dtype: DTypeLike | None) -> dtypes.Array:
    """Python numbers go straight to `dtype`, so that one that does not fit is refused and none is rounded twice."""
    if dtype is None or not isinstance(obj, list | tuple | int | float | complex) or isinstance(obj, np.generic):
        return plain_array(obj)
    if not isinstance(obj, int):
        plain_array(obj)
    try:
        with np.errstate(all="ignore"):
            return np.array(obj, dtypes.as_dtype(dtype))
    except TypeError as error:
        raise DTypeError(f"{error}.", "Choose a complex dtype.") from None
    except (OverflowError, ValueError) as error:
        raise RangeError(f"{error}.", "Choose a wider dtype.") from None


@takes(scalars=(0,))
@gives_arrays
def _full(value: Operand, shape: ShapeLike, dtype: DTypeLike | None, placement: Where, sbp: How) -> Value:
    dtype = dtypes.promote(elementwise.type_of(value)) if dtype is None else dtype
    return filled_with(current_trace().graph, TensorSpec.create(shape, dtype, placement, sbp), value)


@public
def full(
    shape: ShapeLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: Where = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return a tensor filled with one value.

    >>> nk.full((2, 2), 7).tolist()
    [[7, 7], [7, 7]]
    """
    if isinstance(fill_value, np.generic):
        dtype = fill_value.dtype if dtype is None else dtype
        fill_value = fill_value.item()
    x = call("full", _full, (fill_value,), shape, dtype, placement_or_device(placement, device), sbp)
    return work_arrays.marked(x, sbp)


@unwrapped_public
def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Where = None, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return a tensor of zeros, float64 by default.

    >>> x = nk.zeros((1000, 3), nk.float32, sbp=nk.S(0))  # each rank allocates only its own rows
    >>> x.shape, x.dtype
    ((1000, 3), dtype('float32'))
    """
    x = call("zeros", _full, (0.0,), shape, dtype, placement_or_device(placement, device), sbp)
    return work_arrays.marked(x, sbp)


@unwrapped_public
def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Where = None, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return a tensor of ones, float64 by default."""
    x = call("ones", _full, (1.0,), shape, dtype, placement_or_device(placement, device), sbp)
    return work_arrays.marked(x, sbp)


@unwrapped_public
def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Where = None, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return a tensor whose values are unspecified, but the same on every rank that holds a copy."""
    x = call("empty", _full, (0.0,), shape, dtype, placement_or_device(placement, device), sbp)
    return work_arrays.marked(x, sbp)


@takes(scalars=(0, 1, 2), none=(2,))
def _steps(
    start: Operand, step: Operand, last: Operand | None, count: int, dtype: DTypeLike | None, placement: Where, sbp: How
) -> Value:
    graph = current_trace().graph
    spec = TensorSpec.create(count, dtype, placement, sbp)
    position = graph.iota((count,), 0, spec.placement)
    values = position * step + start
    values = values if last is None else elementwise.where(position == count - 1, last, values)
    if spec.dtype in dtypes.INTEGERS and last is not None:
        values = scalar_ops.floor(values)
    return graph.box(elementwise.astype(values, spec.dtype), spec)


rules.add("asarray", _converted, rules.Rule(creating.converted))
rules.add("arange", _steps, rules.Rule(creating.steps))
for _name in ("full", "zeros", "ones", "empty"):
    rules.add(_name, _full, rules.Rule(creating.full))


def _plain(x: object, what: str) -> Any:
    x = np.asarray(x).item() if isinstance(x, np.generic | np.ndarray | Tensor) and x.size == 1 else x
    if not isinstance(x, int | float | complex | Number):
        raise ArgumentTypeError(f"{what} must be a number, not {x!r}.", fix_for(x))
    return x


@public
def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    *,
    device: Where = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return `start`, `start + step` and so on, short of `stop`. Under `jit`, `arange(i, i + n)` may move with `i`.

    >>> nk.arange(0, 10, 3, sbp=nk.S(0)).tolist()
    [0, 3, 6, 9]
    """
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (_plain(x, "each of start, stop and step") for x in bounds)
    span = constant_difference(stop, start)
    span = stop - start if span is None else span
    if isinstance(span, Number) or isinstance(step, Number):
        note_refused(span, step)
        raise TracingError("the length depends on a run-time number.", "List that number in jit(..., static=...).")
    if step == 0 or isinstance(span / step, complex) or not math.isfinite(span / step):
        raise ArgumentError(f"there is no finite range from {start} to {stop} in steps of {step}.")
    # Integers are divided exactly, since a float would round a long span.
    count = -(-span // step) if isinstance(span, int) and isinstance(step, int) else math.ceil(span / step)
    count = max(count, 0)
    dtype = dtypes.promote(dtypes.int64, *map(elementwise.type_of, (start, stop, step))) if dtype is None else dtype
    are_integers = isinstance(start, int) and isinstance(step, int)
    if are_integers and not all(-(2**63) <= x < 2**63 for x in (start, step, start + max(count - 1, 0) * step)):
        # The arithmetic is in int64, where a uint64's wraps around to the right bits.
        is_exact = dtypes.as_dtype(dtype) == dtypes.uint64 and 0 <= start < 2**64
        if not is_exact and dtypes.as_dtype(dtype) in dtypes.INTEGERS:
            raise RangeError(f"the range from {start} to {stop} does not fit {dtype}.", "Pass another dtype.")
        start, step = ((x + 2**63) % 2**64 - 2**63 if is_exact else float(x) for x in (start, step))
    return call("arange", _steps, (start, step, None), count, dtype, placement_or_device(placement, device), sbp)


@public
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: Where = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`.

    >>> nk.linspace(0, 1, 5).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    start = _plain(start, "start") * 1.0
    stop = _plain(stop, "stop") * 1.0
    (num,) = as_shape(as_int(num, "num"))
    step = (stop - start) / max(num - bool(endpoint), 1)
    last = stop if endpoint and num > 1 else start + (num - 1) * step
    dtype = dtypes.promote(elementwise.type_of(step)) if dtype is None else dtype
    return call("linspace", _steps, (start, step, last), num, dtype, placement_or_device(placement, device), sbp)


def _eye(shape: ShapeLike, k: int, dtype: DTypeLike | None, placement: Where, sbp: How) -> Value:
    graph = current_trace().graph
    spec = TensorSpec.create(shape, dtypes.float64 if dtype is None else dtype, placement, sbp)
    rows, columns = (graph.iota(spec.shape, axis, spec.placement) for axis in (0, 1))
    return graph.box(elementwise.astype(rows + as_int(k, "k") == columns, spec.dtype), spec)


@unwrapped_public
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: Where = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return a matrix with ones on the diagonal `k`, and zeros elsewhere.

    >>> nk.eye(2, 3, k=1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    shape = (n_rows, n_rows if n_cols is None else n_cols)
    return call("eye", _eye, (), shape, k, dtype, placement_or_device(placement, device), sbp)


@public
def array(
    obj: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return `asarray`, by default as a new tensor."""
    return asarray(obj, dtype, copy=copy, placement=placement, sbp=sbp)


@unwrapped_public
def identity(n: int, dtype: DTypeLike | None = None, *, placement: Where = None, sbp: How = None) -> Tensor:
    """Return the square `eye`."""
    return eye(n, dtype=dtype, placement=placement, sbp=sbp)


@public
def copy(x: TensorLike, /) -> Tensor:
    """Return a new tensor with the same values and layout."""
    return x.__copy__() if isinstance(x, Tensor) else asarray(x)


@public
def fftfreq(
    n: int,
    /,
    d: float = 1.0,
    *,
    dtype: DTypeLike | None = None,
    device: Where = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return the frequency of each of `fft`'s results, for samples `d` apart."""
    index = arange(n, device=device, placement=placement, sbp=sbp)
    return _frequencies(call("where", elementwise.where, (2 * index < n, index, index - n)), n, d, dtype)


@public
def rfftfreq(
    n: int,
    /,
    d: float = 1.0,
    *,
    dtype: DTypeLike | None = None,
    device: Where = None,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return the frequency of each of `rfft`'s results.

    >>> nk.fft.rfftfreq(4, d=0.5).tolist()
    [0.0, 0.5, 1.0]
    """
    return _frequencies(arange(as_int(n, "n") // 2 + 1, device=device, placement=placement, sbp=sbp), n, d, dtype)


def _frequencies(index: Tensor, n: int, d: float, dtype: DTypeLike | None) -> Tensor:
    if not is_scalar(d) and getattr(d, "shape", None) != ():
        raise ArgumentTypeError(f"d must be a number, not {d!r:.60}.")
    if as_int(n, "n") < 1 or (isinstance(d, int | float) and d == 0):
        raise ArgumentError(f"{n} points that are {d} apart have no frequencies.")
    dtype = dtypes.as_dtype(dtype)
    if not dtypes.is_float(dtype):
        raise DTypeError(f"frequencies cannot be {dtype}.", "Pass a real floating-point dtype.")
    return (index * (1.0 / (n * d))).astype(dtype)
