"""The op types that are not simply a public function.

They stand for a tensor's methods, take more attributes than the function of the same name, give a tensor where that
gives a Python bool, make up a scan, or are SciPy's, which `nk.special` cannot trace.
"""

import functools
import importlib
import inspect
import itertools
import string
from collections.abc import Sequence
from typing import Literal

import numpy as np

import nkern as nk
from nkern.api import custom
from nkern.api.bodies import check_carries, scan_length
from nkern.api.public import TensorLike
from nkern.infer.arguments import Axes, as_axis, as_ints
from nkern.infer.builder.attributes import Subscript
from nkern.infer.builder.op_types import Function, OpType, make_type
from nkern.infer.dtypes import DType, DTypeLike
from nkern.infer.errors import ArgumentError, DTypeError, JobError, ShapeError
from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Value
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike, per_mesh_axis
from nkern.infer.primitives.elementwise import is_scalar
from nkern.infer.primitives.loops import Parameter, element_spec
from nkern.infer.transforms.loops import Carry, Scanned, add_scan, scanned
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace

WRITTEN: dict[str, Function] = {}


def _op_type(function: Function) -> Function:
    WRITTEN[function.__name__.removeprefix("_")] = function
    return function


@_op_type
def _to(x: TensorLike, placement: Placement | None = None, sbp: SBPLike | None = None) -> Tensor:
    return nk.asarray(x).to(placement, sbp)


@_op_type
def _flatten(x: TensorLike) -> Tensor:
    return nk.asarray(x).flatten()


@_op_type
def _index(x: TensorLike, key: Subscript) -> Tensor:
    return nk.asarray(x)[key]


@_op_type
def _assign(x: TensorLike, value: TensorLike, key: Subscript) -> Tensor:
    result = nk.asarray(x).copy()
    result[key] = value
    return result


@_op_type
def _slice(
    x: TensorLike, start: int | None = None, stop: int | None = None, step: int | None = None, axis: int = 0
) -> Tensor:
    tensor = nk.asarray(x)
    return tensor[(*[slice(None)] * as_axis(axis, tensor.ndim), slice(start, stop, step))]


@_op_type
def _split(
    x: TensorLike,
    indices_or_sections: int | Sequence[int] | None = None,
    axis: int = 0,
    *,
    sizes: int | Sequence[int] | None = None,
) -> list[Tensor]:
    if indices_or_sections is not None:
        if sizes is not None:
            raise ArgumentError("sizes and indices_or_sections say the same thing.", "Pass only one.")
        return nk.split(x, indices_or_sections, axis)
    if sizes is None:
        raise JobError("split needs the attribute 'sizes' or 'indices_or_sections'.", kind="attribute_missing")
    shape = nk.asarray(x).shape
    sizes = as_ints(sizes, "each of sizes")
    extent = shape[as_axis(axis, len(shape))]
    if min(sizes, default=-1) < 0:
        raise ShapeError(f"sizes is {sizes}.", "Pass at least one, and none that is negative.")
    if sum(sizes) != extent:
        raise ShapeError(f"sizes {sizes} do not add up to the {extent} of axis {axis}.")
    return nk.split(x, list(itertools.accumulate(sizes[:-1])), axis)


@_op_type
def _quantile(
    x: TensorLike,
    q: TensorLike,
    axis: Axes = None,
    *,
    method: Literal["linear", "lower", "higher", "nearest", "midpoint"] = "linear",
    keepdims: bool = False,
    skip_nan: bool = False,
) -> Tensor:
    return (nk.nanquantile if skip_nan else nk.quantile)(x, q, axis, method=method, keepdims=keepdims)


@_op_type
def _stop_gradient(x: TensorLike) -> Tensor:
    stopped: Tensor = nk.stop_gradient(x)
    return stopped


@_op_type
def _allclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    return nk.all(nk.isclose(a, b, rtol, atol, equal_nan))


@_op_type
def _array_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return nk.all(nk.equal(a, b)) if nk.asarray(a).shape == nk.asarray(b).shape else nk.full((), False)


@_op_type
def _scan_carry(
    x: TensorLike, beside: TensorLike, dtype: DTypeLike | None = None, layout: SBPLike | None = None
) -> tuple[Tensor, Tensor]:
    """Give the carry that a step of a scan takes, and its first value."""
    initial = _value(x, beside)
    initial = initial if dtype is None else initial.astype(dtype)
    spec = initial.resolved or initial.spec
    if layout is not None and per_mesh_axis(layout, spec.placement.ndim) != spec.sbp:
        spec = spec.moved(sbp=layout)
    return Tensor._tracing(initial.graph.add(Parameter(spec))), Tensor._tracing(initial)


@_op_type
def _scan_row(x: TensorLike, beside: TensorLike) -> tuple[Tensor, Tensor]:
    """Give the row that a step of a scan takes, and the whole tensor in the layout in which it is scanned."""
    whole = _value(x, beside)
    scan_length([whole], None)
    sequence = scanned(whole)
    return Tensor._tracing(sequence.parameter), Tensor._tracing(whole.graph.box(whole, sequence.layout))


@_op_type
def _scan(
    *operands: TensorLike, carries: int, sequences: int, length: int | None = None, reverse: bool = False
) -> list[Tensor]:
    """Take the second outputs of the carries' and the rows' ops, then their first, the next carries, and each `y`."""
    count = carries + sequences
    if min(carries, sequences) < 0 or not 0 < 2 * count + carries <= len(operands):
        raise ArgumentError(f"{len(operands)} inputs do not fit {carries} carries and {sequences} sequences.")
    values = [_value(x, operands[0]) for x in operands]
    parameters = list(map(_parameter, values[count : 2 * count]))
    following, outputs = values[2 * count : 2 * count + carries], values[2 * count + carries :]
    check_carries(parameters[:carries], values[:carries])
    check_carries(parameters[:carries], following)
    steps = scan_length(values[carries:count], length)
    rows = [Scanned(x, x.spec, row) for x, row in zip(values[carries:count], parameters[carries:], strict=True)]
    if any(x.parameter.spec is not element_spec(x.layout) for x in rows):
        raise ArgumentError("a row is not that of its sequence.", "Call nk.scan on the job's tensors.")
    handed_on = list(map(Carry, values, parameters, following))
    last, stacked = add_scan(values[0].graph, steps, reverse, handed_on, rows, outputs)
    return list(map(Tensor._tracing, (*last, *stacked)))


def _value(x: TensorLike, beside: TensorLike) -> Value:
    """Return an operand's value. An array or a number takes the placement of another operand."""
    trace = current_trace()
    return trace.value(x if isinstance(x, Tensor) else trace.call("scan", lambda x, _: x, (x, beside), ()))


def _parameter(x: Value) -> Value:
    while isinstance(x.op, Box):
        x = x.inputs[0]
    if not isinstance(x.op, Parameter):
        raise ArgumentError("an input is no scan_carry or scan_row op's.", "Call nk.scan on the job's tensors.")
    return x


@functools.cache
def special_type(name: str) -> OpType | None:
    """Return the type of one of `nk.special`'s functions, which is an op on the host, as a user might write it."""
    if name.startswith("_") or not hasattr(nk.special, name):
        return None
    ufunc = inspect.unwrap(getattr(importlib.import_module("scipy.special"), name))
    applied = _hosted(f"special.{name}", ufunc)

    def function(*operands: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
        tensors = [x for x in operands if not is_scalar(x)]
        # As in NumPy, a Python number takes the type of the arrays.
        arrays = [np.array(x, nk.result_type(*tensors, x)) if is_scalar(x) else x for x in operands]
        if dtype is not None:
            arrays = [nk.astype(x, dtype) for x in arrays]
        result: Tensor = applied(*nk.broadcast_arrays(*arrays))
        return result

    names = ["x"] if ufunc.nin == 1 else list(string.ascii_lowercase[: ufunc.nin])
    parameters = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY) for x in names]
    parameters.append(inspect.Parameter("dtype", inspect.Parameter.KEYWORD_ONLY, default=None))
    return make_type(applied.__name__, function, parameters, {x: x for x in names}, hosted=(*names, "out"))


def _hosted(name: str, ufunc: np.ufunc) -> custom.Op:
    def result_dtype(*given: DType) -> DType:
        try:
            return np.asarray(ufunc(*(np.empty(0, x) for x in given))).dtype
        except TypeError as error:
            raise DTypeError(str(error)) from None

    def blocks(*operands: object) -> object:
        return ufunc(*operands)

    blocks.__name__ = name
    signature = ", ".join(["..."] * ufunc.nin) + " -> ..."
    return nk.op(signature, dtype=result_dtype, host=True)(blocks)
