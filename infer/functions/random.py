"""Random tensors, as functions of a key and of each element's position in the whole. So no layout changes a bit.

A key is 64 bits, held as an int64. An element's own 64 bits are the Threefry block of the key and a counter: its
row-major position, under a stream in the top four bits.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import ShapeLike, as_axis, as_shape, broadcast_shapes
from nkern.infer.dtypes import DType, float64, int64, uint64
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, RangeError, ShapeError
from nkern.infer.functions.indexing import take
from nkern.infer.functions.marks import takes
from nkern.infer.functions.reductions import position
from nkern.infer.functions.registry import KeyBits, RunTimeFloat, function
from nkern.infer.functions.relayout import laid_out_as
from nkern.infer.functions.shapes import broadcast_to, reshape
from nkern.infer.functions.sorting import argsort
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.layout.sbp import B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.batches import in_whole_batch
from nkern.infer.primitives.elementwise import Operand, as_value, astype, is_scalar, where, widen

# The streams besides that of a draw's first bits: its further bits, the keys of `split`, and that under `fold_in`.
FURTHER, SPLIT, FOLD = (stream << 60 for stream in (1, 2, 3))

# A kernel is slow on rows shorter than this, once the tensor has `_MANY` elements.
_SHORT_ROW = 64
_MANY = 4096

Bits = Callable[[int], Value]


@takes(scalars=(0, 1))
def block(key: Operand, counter: Operand) -> Value:
    """Return the Threefry block of two integers, of which at least one is a value, as a key."""
    tensors = [x for x in (key, counter) if isinstance(x, Value)]
    for x in tensors:
        if x.shape or x.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"it needs one integer, not a {x.dtype} tensor of shape {x.shape}.")
    beside = tensors[-1]
    words = [_word(beside.graph, x, beside.spec) for x in (key, counter)]
    return astype(scalar_ops.threefry(*words), int64)


def _word(graph: Graph, x: Operand, spec: TensorSpec) -> Value:
    """Return an int64 as a uint64 that every rank of a tensor holds."""
    if isinstance(x, Value):
        return astype(graph.box(x, x.spec.moved(spec.placement, B)), uint64)
    return astype(graph.scalar(x, int64, spec.placement), uint64)


def _draw(graph: Graph, key: Operand, spec: TensorSpec, transform: Callable[[Bits], Value]) -> Value:
    """Return `transform(bits)` laid out as `spec`, where `bits(stream)` gives each element's uint64."""
    layout = spec.resolved()
    shape = spec.shape
    axis = spec.ndim - 1
    # Short rows are drawn as longer ones. That costs the fusion with consumers, which a reshape stops.
    while spec.size >= _MANY and axis > 0 and math.prod(shape[axis:]) < _SHORT_ROW and not spec.splitters(axis):
        axis -= 1
    layout = reshape(graph.full(layout, 0), (*shape[:axis], math.prod(shape[axis:]))).spec if shape else layout
    counter = graph.full(replace(layout, dtype=int64), 0)
    for axis in range(layout.ndim):
        # The counters are split first, so that each rank works out only its own shard.
        along = graph.box(graph.iota(layout.shape, axis, spec.placement), replace(layout, dtype=int64))
        counter = counter * layout.shape[axis] + along if axis else in_whole_batch(along)
    word = _word(graph, key, spec)
    counter = astype(counter, uint64)
    result = transform(lambda stream: scalar_ops.threefry(word, counter | stream if stream else counter))
    return graph.box(reshape(astype(result, spec.dtype), shape), spec)


def _leading(bits: Value, count: int) -> Value:
    return astype(bits >> 64 - count, dtypes.int32 if count < 32 else int64)


def _working_float(dtype: DType) -> DType:
    if not dtypes.is_float(dtype):
        raise DTypeError(f"it draws floats, not {dtype}.", "Pass a dtype such as nk.float32.")
    return dtypes.widened(dtype)


def _check_numbers(*bounds: object) -> None:
    if not all(map(is_scalar, bounds)):
        raise ArgumentTypeError("low and high must be numbers.", "For bounds that vary, scale and shift the result.")


def _last_float(low: float, high: float, dtype: DType) -> float:
    """Return the largest float below `high`."""
    first, end = (dtypes.scalar_array(x, dtype) for x in (low, high))
    if not (first < end and float(end) - float(first) <= float(np.finfo(dtypes.widened(dtype)).max)):
        raise ArgumentError(f"there is no finite range of {dtype} from {low} to {high}.", "Pass low below high.")
    return float(np.nextafter(end, first))


def uniform(graph: Graph, spec: TensorSpec, key: Operand, low: Any, high: Any) -> Value:
    """Without bounds, it is from 0 to 1. What would round to the upper bound becomes the float below it."""
    dtype = _working_float(spec.dtype)
    places = np.finfo(dtype).nmant + 1
    is_plain = low is None and dtype == spec.dtype
    low, high = (0.0, 1.0) if low is None else (low, high)
    _check_numbers(low, high)

    def transform(bits: Bits) -> Value:
        unit = astype(_leading(bits(0), places), dtype) * 2.0**-places
        if is_plain:
            return unit
        last = graph.tape.apply(_last_float, low, high, spec.dtype)
        start = as_value(low, dtype, unit)
        return scalar_ops.minimum.apply(dtype, unit * (as_value(high, dtype, unit) - start) + start, last)

    return _draw(graph, key, spec, transform)


def normal(graph: Graph, spec: TensorSpec, key: Operand) -> Value:
    """The distribution function is inverted. Floats are densest near zero, so that is where the tails are put."""
    dtype = _working_float(spec.dtype)

    def transform(bits: Bits) -> Value:
        signed = astype(astype(bits(0), int64) | 1, dtype) * 2.0**-63
        return scalar_ops.copysign(scalar_ops.normal_tail(abs(signed)), signed)

    return _draw(graph, key, spec, transform)


def _span(low: int, high: int, dtype: DType) -> int:
    """Return how many integers the range holds, or 0 for 2**64."""
    if not all(isinstance(x, int | np.integer) for x in (low, high)):
        raise ArgumentTypeError(f"low and high must be integers, not {low!r} and {high!r}.")
    if low >= high:
        raise ArgumentError(f"there is no integer from {low} up to {high}.", "Pass low below high.")
    if low < np.iinfo(dtype).min or int(high) - 1 > np.iinfo(dtype).max:
        raise RangeError(f"the integers from {low} up to {high} do not fit {dtype}.", "Choose a wider dtype.")
    return (int(high) - int(low)) % 2**64


def integers(graph: Graph, spec: TensorSpec, key: Operand, low: Any, high: Any, is_narrow: bool) -> Value:
    """It is the whole part of the span times a random fraction: of 64 bits, or of 128 for a span beyond 2**32.

    `is_narrow` promises that the span is within that, which saves work and changes no value.
    """
    if spec.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"it draws integers, not {spec.dtype}.", "Pass a dtype such as nk.int64.")
    _check_numbers(low, high)
    span = graph.scalar(graph.tape.apply(_span, low, high, spec.dtype), uint64, spec.placement)

    def transform(bits: Bits) -> Value:
        first = bits(0)
        whole = scalar_ops.multiply_high(first, span)
        if spec.dtype.itemsize == 8 and not is_narrow:
            further = scalar_ops.multiply_high(bits(FURTHER), where(span > 2**32, span, 0))
            whole = where(span == 0, first, whole + (first * span + further < further))
        return scalar_ops.add.apply(spec.dtype, whole, low)

    return _draw(graph, key, spec, transform)


def _threshold(p: float) -> int:
    if not 0 <= p <= 1:
        raise ArgumentError(f"p is {p}.", "Pass a probability, from 0 to 1.")
    return math.ceil(float(p) * 2**53)


def bernoulli(graph: Graph, spec: TensorSpec, key: Operand, p: Operand) -> Value:
    """It is whether a uniform float64 is below `p`. For one number, that is asked of the integers."""
    if not isinstance(p, Value):
        limit = graph.scalar(graph.tape.apply(_threshold, p), int64, spec.placement)
        return _draw(graph, key, spec, lambda bits: _leading(bits(0), 53) < limit)
    if broadcast_shapes(p.shape, spec.shape) != spec.shape:
        raise ShapeError(f"p, of shape {p.shape}, does not broadcast to {spec.shape}.")
    unit = uniform(graph, replace(spec.resolved(), dtype=float64), key, None, None)
    return graph.box(unit < graph.box(p, p.spec.moved(spec.placement, None)), spec)


@function("random")
def categorical(key: KeyBits, logits: Value, axis: int = -1, shape: ShapeLike | None = None) -> Value:
    """Return int64 positions along an axis, each with the probability that `softmax(logits, axis)` gives it.

    There is one for each row of logits, or there are as many as `shape` says, to which the other axes must broadcast.
    """
    # The winner has the largest sum of its logit and Gumbel noise, which float64 keeps true for rare classes.
    if not dtypes.is_float(logits.dtype):
        raise DTypeError(f"logits must be floats, not {logits.dtype}.", "Cast them with astype(nk.float32).")
    axis = as_axis(axis, logits.ndim)
    batch = logits.shape[:axis] + logits.shape[axis + 1 :]
    shape = batch if shape is None else as_shape(shape)
    if broadcast_shapes(shape, batch) != shape:
        raise ShapeError(f"the logits' other axes, {batch}, do not broadcast to {shape}.")
    axis += len(shape) - len(batch)
    logits = broadcast_to(logits, (*shape[:axis], logits.shape[axis - len(shape) - 1], *shape[axis:]))

    def gumbel(bits: Bits) -> Value:
        unit = astype(_leading(bits(0), 53) | 1, float64) * 2.0**-53
        return -scalar_ops.portable_log(-scalar_ops.portable_log(unit))

    noise = _draw(logits.graph, key, replace(logits.spec.resolved(), dtype=float64), gumbel)
    return position(noise + logits, "max", axis, False)


def permutation(graph: Graph, spec: TensorSpec, key: Operand) -> Value:
    """Return the positions that sort 64 random bits each. The sort is stable, so no layout changes a tie."""
    bits = _draw(graph, key, spec.resolved(), lambda bits: bits(0))
    return graph.box(argsort(bits), spec)


@takes(scalars=(0,))
def shuffled(key: Operand, x: Value, axis: int) -> Value:
    """Return `x` in a random order along an axis, laid out as it was."""
    axis = as_axis(axis, x.ndim)
    spec = TensorSpec.create(x.shape[axis], int64, x.placement, [S(0) if entry.axis == axis else B for entry in x.sbp])
    return laid_out_as(take(x, permutation(x.graph, spec, key), axis), x)


def _kept_scale(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - float(p))


@function("nn")
def dropout(x: Value, p: RunTimeFloat, key: KeyBits) -> Value:
    """Return `x` with each element zeroed with probability `p`, and the rest divided by `1 - p`.

    >>> nk.unique(nk.nn.dropout(nk.ones(100), 0.5, nk.random.key(0))).tolist()
    [0.0, 2.0]
    """
    # As in PyTorch it is a product, so NaN is not dropped. A backward pass keeps only the bools.
    if not dtypes.is_float(x.dtype):
        raise DTypeError(f"it needs a floating-point operand, not {x.dtype}.", "Cast it with astype(nk.float32).")
    if not is_scalar(p):
        raise ArgumentTypeError("p must be a number.")
    graph = x.graph
    wide = widen(x)
    kept = ~bernoulli(graph, replace(x.spec.resolved(), dtype=dtypes.bool_), key, p)
    return astype(scalar_ops.multiply.apply(wide.dtype, wide * kept, graph.tape.apply(_kept_scale, p)), x.dtype)
