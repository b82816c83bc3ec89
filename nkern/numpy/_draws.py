"""Makes a tensor of a draw from one of NumPy's generators. Of a large one, a rank holds little more than its shard."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.arrays.checksums import checksum
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array
from nkern.infer.errors import TracingError
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.scopes import current_scope, entered
from nkern.infer.layout.spec import SPLIT_FROM, TensorSpec
from nkern.numpy import _fallback
from nkern.numpy._layouts import default_sbp
from nkern.runtime import draws, fingerprints, world
from nkern.runtime.direct import stamps, tensors
from nkern.runtime.draws import Drawn
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active, holds_tensors
from nkern.runtime.trees import flatten

# One of NumPy's generators, or under `jit` the run-time value that is one.
Source = Any

# Their elements depend on each other, or they have axes beyond `size`.
_WHOLE = {"choice", "dirichlet", "multinomial", "multivariate_hypergeometric", "multivariate_normal", "permutation"}
# How many elements a rank draws at a time.
_CHUNK = 2**16
_DRAW = stamps.digest("draw")


class Request(NamedTuple):
    """A call of a generator's method: its name, its arguments by name, and apart from those its `size`."""

    method: str
    arguments: Mapping[str, Any]
    size: Shape | None = None

    def of(self, generator: Any, size: int | Shape | None) -> Any:
        """Return a draw of some size."""
        sized = {} if size is None else {"size": size}
        method = getattr(generator, self.method)
        if self.method == "permutation":
            return method(self.arguments["x"])
        return method(**self.arguments, **sized)


def as_size(size: Any) -> Shape | None:
    """Return the argument `size` as a shape."""
    if size is None:
        return None
    is_one = not isinstance(size, list | tuple) and not getattr(size, "ndim", 0)
    return tuple(map(operator.index, [size] if is_one else size))


def draw(source: Source, request: Request) -> Any:
    """Return a draw as a tensor. A single number stays NumPy's, or under `jit` is a run-time number."""
    trace = active.get()
    if trace is not None:
        return _traced(trace, source, request)
    if isinstance(source, Number):
        raise TracingError("this generator was made inside a jit function.", "Make it outside, and pass it in.")
    name = f"numpy.random.{request.method}"
    request = request._replace(arguments={key: _as_numpy(name, x) for key, x in request.arguments.items()})
    spec = _piecewise_spec(source, request)
    if spec is not None:
        return _as_tensor(spec, _in_chunks(source, request, spec))
    return as_ours(request.of(source, request.size))


def as_ours(result: Any) -> Any:
    """Return what NumPy has just drawn, as a tensor if it is an array of numbers."""
    if type(result) is np.ndarray and result.ndim and result.size < SPLIT_FROM and entered.get() is None:
        kind = tensors.KINDS.get(result.dtype)
        if kind and result.flags.c_contiguous and tensors.is_on():
            # Its spec would cost more than a small draw does.
            x = tensors.new(result, kind, False)
            if tensors.has_peers:
                x._fingerprint = stamps.stamp(_DRAW, (result,))
            return x
    if not isinstance(result, np.ndarray) or result.dtype not in dtypes.SUPPORTED:
        return result
    spec = _spec_of(result.shape, result.dtype)
    return _as_tensor(spec, _own_part(result, spec))


def _as_numpy(name: str, x: Any) -> Any:
    if isinstance(x, Tensor):
        return _fallback.whole(name, x)
    return [_as_numpy(name, item) for item in x] if holds_tensors(x) else x


def _spec_of(shape: Shape, dtype: dtypes.DType) -> TensorSpec:
    """NumPy draws on the host, whatever the scope's device."""
    return TensorSpec.create(shape, dtype, current_scope().placement.on("cpu"), default_sbp()).resolved()


def _as_tensor(spec: TensorSpec, drawn: Drawn) -> Tensor:
    world.check_placement(spec.placement)
    is_shared = spec.placement.size > 1 and drawn.shard is not None
    fingerprint = fingerprints.of_new(spec, drawn.word) if is_shared else fingerprints.of_own()
    return _on_device(Tensor._new(spec, drawn.shard, fingerprint))


def _on_device(x: Tensor) -> Tensor:
    placement = current_scope().placement
    return x if x.placement is placement else x.to(placement)


def _own_part(whole: Array, spec: TensorSpec) -> Drawn:
    shard = spec.shard(world.rank())
    if shard is None:
        return Drawn(None, (0,))
    word = fingerprints.array_word(whole) if spec.placement.size > 1 else (0,)
    is_ready = shard.shape == whole.shape and whole.flags.c_contiguous and whole.flags.writeable
    return Drawn(whole if is_ready else memory.copy(memory.block(whole, shard.offsets, shard.shape)), word)


def _piecewise_spec(generator: Any, request: Request) -> TensorSpec | None:
    """Return the layout of a large draw that is split along one axis, if drawing it in parts gives the same numbers."""
    if request.size is None or math.prod(request.size) < SPLIT_FROM or request.method in _WHOLE:
        return None
    if min(request.size) < 0 or any(np.ndim(x) for x in request.arguments.values()):
        return None
    dtype = request.of(generator, 0).dtype
    # Narrower integers are cut from 32-bit words, and each call throws away what is left of its last.
    if dtype.itemsize < 4:
        return None
    spec = _spec_of(request.size, dtype)
    split_axes = [axis for axis, cuts in enumerate(spec.cuts) if len(cuts) > 2]
    return spec if len(split_axes) == 1 else None


def _in_chunks(generator: Any, request: Request, spec: TensorSpec) -> Drawn:
    """Go through the whole stream, and keep this rank's elements. Most distributions cannot skip ahead."""
    axis = next(axis for axis, cuts in enumerate(spec.cuts) if len(cuts) > 2)
    period = math.prod(spec.shape[axis:])
    inner = math.prod(spec.shape[axis + 1 :])
    shard = spec.shard(world.rank())
    start, length = (shard.offsets[axis] * inner, shard.shape[axis] * inner) if shard else (0, 0)
    kept = np.empty((spec.size // period, length), spec.dtype)
    word = 0
    for rows, first, count in _chunks(len(kept), period):
        chunk = request.of(generator, (rows.stop - rows.start, count))
        word = hash((word, checksum(chunk)))
        low, high = max(first, start), min(first + count, start + length)
        if low < high:
            kept[rows, low - start : high - start] = chunk[:, low - first : high - first]
    return Drawn(kept.reshape(shard.shape) if shard else None, (word,))


def _chunks(rows: int, columns: int) -> Iterator[tuple[slice, int, int]]:
    """Cut a matrix in row-major order, into some rows, a first column and a count of columns."""
    together = max(_CHUNK // columns, 1)
    for row in range(0, rows, together):
        for first in range(0, columns, _CHUNK):
            yield slice(row, min(row + together, rows)), first, min(_CHUNK, columns - first)


def _traced(trace: Trace, source: Source, request: Request) -> Any:
    leaves, tree = flatten(dict(request.arguments))
    if any(isinstance(x, Tensor) for x in leaves):
        raise TracingError(
            f"under jit, {request.method} is drawn before the call runs, so a tensor cannot be its parameter.",
            "Pass numbers or NumPy's arrays, or compute it from uniform or normal numbers.",
        )
    leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]

    def requested(values: Sequence[object]) -> Request:
        return request._replace(arguments=tree.unflatten(values))

    # Tracing must leave the stream where it is, so another generator shows what the draw gives.
    generator = source.example if isinstance(source, Number) else source
    scratch = _scratch(isinstance(generator, np.random.RandomState))
    example = requested([x.example if isinstance(x, Number) else x for x in leaves])
    operands = (source, *leaves)
    spec = _piecewise_spec(scratch, example)
    if spec is not None:
        drawer = _drawer(_in_chunks, requested, spec)
        return _on_device(draws.traced_draw(trace, drawer, operands, spec))
    result = example.of(scratch, request.size)
    if isinstance(result, int | float | np.number | np.bool_):
        return draws.at_each_call(trace, lambda source, *values: requested(values).of(source, None), operands, result)
    if not isinstance(result, np.ndarray) or result.dtype not in dtypes.SUPPORTED:
        raise TracingError(f"under jit, {request.method} can draw only numbers.", "Draw a position instead.")
    spec = _spec_of(result.shape, result.dtype)
    return _on_device(draws.traced_draw(trace, _drawer(_at_once, requested, spec), operands, spec))


def _drawer(
    way: Callable[[Any, Request, TensorSpec], Drawn], requested: Callable[[Sequence[object]], Request], spec: TensorSpec
) -> Callable[..., Drawn]:
    return lambda generator, *values: way(generator, requested(values), spec)


def _at_once(generator: Any, request: Request, spec: TensorSpec) -> Drawn:
    whole = request.of(generator, request.size)
    if (whole.shape, whole.dtype) != (spec.shape, spec.dtype):
        cause = f"{request.method} gave {spec.shape} {spec.dtype} when it was traced, and now {whole.shape}."
        raise TracingError(cause, "List the number that it depends on in jit(..., static=...).")
    part = _own_part(whole, spec)
    # A call holds all its draws at once. Outside the pool, so much memory would be mapped afresh at every call.
    is_unpooled = whole.nbytes >= memory.POOLED_FROM and part.shard is whole
    return part._replace(shard=memory.copy(whole)) if is_unpooled else part


@functools.cache
def _scratch(is_legacy: bool) -> Any:
    return np.random.RandomState(0) if is_legacy else np.random.default_rng(0)
