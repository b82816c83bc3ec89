"""Derivatives of functions that have many results: in one direction, or as whole matrices."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.api.creation import arange, asarray, zeros
from nkern.api.functions import conj, moveaxis, reshape, stack
from nkern.api.gradients import WatchedCall, name_of, release
from nkern.api.mapping import vmap
from nkern.api.staging import Staged
from nkern.arrays import foreign
from nkern.arrays.devices import is_cupy_array
from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_ints
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    ShapeError,
    TracingError,
    UnsupportedError,
    located,
)
from nkern.infer.functions.marks import gives_arrays, may_share
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.elementwise import astype
from nkern.runtime.dispatch import call, is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace
from nkern.runtime.trees import flatten

Function = Callable[..., Any]

_TENSOR_LIKE = (Tensor, np.ndarray, np.generic, Number, int, float, complex)


@located
def vjp(f: Function, /, *primals: object, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)`, and the function that takes that result's gradient and gives a tuple of the primals'.

    The second function may be called many times. With `has_aux`, `f` returns `(result, aux)`, and `aux` comes third.

    >>> y, pull = nk.vjp(lambda x: x**2, nk.asarray([1.0, 3.0]))
    >>> pull(nk.asarray([1.0, 10.0]))[0].tolist()
    [2.0, 60.0]
    """
    overrides.refuse("vjp", primals, {})
    linear = _Linearized(f, range(len(primals)), primals, {}, has_aux)

    @located
    def pull(gradient: object, /) -> Any:
        given = _leaves_like(linear.structure, gradient, "the gradient", "the result")
        seeds = {at: x for at, x in enumerate(given) if x is not None and dtypes.is_inexact(linear.specs[at].dtype)}
        return linear.pulled({at: _fitted("gradient", x, linear.specs[at]) for at, x in seeds.items()})

    result = linear.structure.unflatten(linear.results)
    return (result, pull, linear.aux) if has_aux else (result, pull)


@located
def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """Return `f(*primals)`, and its derivative in the direction of `tangents`, which have the primals' tree.

    With `has_aux`, `f` returns `(result, aux)`, and `aux` comes third.

    >>> y, slope = nk.jvp(lambda x: x**2, [nk.asarray([1.0, 3.0])], [nk.asarray([1.0, 10.0])])
    >>> slope.tolist()
    [2.0, 60.0]
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentTypeError("primals and tangents must be tuples or lists.", "For one argument, pass (x,), (t,).")
    overrides.refuse("jvp", (*primals, *tangents), {})
    given = _leaves_like(flatten(tuple(primals))[1], tuple(tangents), "the tangents", "the primals")
    # The function may write to a tangent, so those are read first.
    given = [x.copy() if isinstance(x, Tensor | np.ndarray) else x for x in given]
    linear = _Linearized(f, range(len(primals)), primals, {}, has_aux)
    specs = linear.watched.specs
    found = linear.pushed({at: _fitted("tangent", x, specs[at]) for at, x in enumerate(given) if x is not None})
    result = linear.structure.unflatten(linear.results)
    return (result, found, linear.aux) if has_aux else (result, found)


@located
def jacobian(
    f: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    forward: bool = False,
) -> Function:
    """Return the function that gives the derivative of each element of the result of `f` for each of an argument's.

    It has the result's tree, whose every leaf is the argument's tree. The result's axes come before the argument's.

    Args:
        argnums, has_aux: as for `grad`.
        holomorphic: promises that `f` has a complex derivative. It is needed if `f` takes and gives complex numbers.
        forward: use `jvp` rather than `vjp`. That is cheaper if the result is larger than the argument.

    >>> nk.jacobian(lambda x: x * x[0])(nk.asarray([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    name = name_of(f)
    as_ints(argnums, "each of argnums")
    inner = f._function if isinstance(f, Jitted) else f

    def matrices(*args: object, **kwargs: object) -> Any:
        linear = _Linearized(inner, argnums, args, kwargs, has_aux)
        found = _matrices(linear, isinstance(argnums, numbers.Integral), bool(holomorphic), bool(forward))
        return (found, linear.aux) if has_aux else found

    def without_writes(*args: object, **kwargs: object) -> Any:
        with current_trace().repeating(TracingError("the function assigns into a tensor from outside it.")):
            return matrices(*args, **kwargs)

    without_writes.__name__ = name
    staged = Staged(without_writes, "jacobian", inner, (argnums, has_aux, holomorphic, forward))

    @located
    def jacobian(*args: object, **kwargs: object) -> object:
        overrides.refuse("jacobian", args, kwargs)
        if not is_tracing():
            # A function that needs values, or has a while_loop, is run eagerly instead, and gone through row by row.
            with contextlib.suppress(TracingError, UnsupportedError):
                return staged(*args, **kwargs)
        return matrices(*args, **kwargs)

    wrapped = functools.wraps(inner)(jacobian)
    return f._like(wrapped) if isinstance(f, Jitted) else wrapped


@located
def hessian(
    f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Return the function that gives the second derivatives of `f`: the forward `jacobian` of its reverse one.

    >>> nk.hessian(lambda x: x[0] * x[1] ** 2)(nk.asarray([2.0, 3.0])).tolist()
    [[0.0, 6.0], [6.0, 4.0]]
    """
    return jacobian(jacobian(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic, forward=True)


class _Linearized:
    """A call of a function, through which gradients can be pulled back and tangents pushed on.

    Attributes:
        results, structure, specs: the leaves of its result, their tree, and the layouts of their tangents.
    """

    def __init__(
        self, f: Function, argnums: object, args: Sequence[object], kwargs: dict[str, object], has_aux: bool
    ) -> None:
        name = name_of(f)
        self.watched = WatchedCall(f, argnums, args, kwargs)
        value: Any = self.watched.value
        if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise ArgumentTypeError(f"with has_aux, {name} must return a pair: its result and anything else.")
        result = value[0] if has_aux else value
        self.aux: Any = value[1] if has_aux else None
        leaves, self.structure = flatten(result)
        for x in leaves:
            if not _is_tensor_like(x):
                fix = "Return tensors, and anything else as the second of a pair, with has_aux=True."
                raise ArgumentTypeError(f"{name} returned a {type(x).__name__}.", fix)
        self.results = [x if isinstance(x, Tensor) else asarray(x) for x in leaves]
        self.specs = [x.spec.resolved() for x in self.results]
        self._nodes = list(map(self.watched.way.node, self.results))
        release(value)

    def pulled(self, seeds: dict[int, Tensor]) -> Any:
        """Return the tuple of the arguments' gradients, given those of some results, by their positions."""
        return self.watched.gradients([self._nodes[at] for at in seeds], list(seeds.values()))

    def pushed(self, seeds: dict[int, Tensor]) -> Any:
        """Return the result's tangent, given those of some of the arguments' leaves, by their positions."""
        found = self.watched.way.tangents(self._nodes, [seeds.get(at) for at in range(len(self.watched.given))])
        return self.structure.unflatten(map(self.watched.laid_out, found, self.results, self.specs))


def _matrices(linear: _Linearized, has_one_argument: bool, holomorphic: bool, forward: bool) -> Any:
    """Return the Jacobian, a row or a column of blocks at a time."""
    results, arguments = linear.results, linear.watched.given
    _check_dtypes(results, arguments, holomorphic)
    if forward:
        columns = [_responses(linear.pushed, at, x, results, holomorphic) for at, x in enumerate(arguments)]
        rows = [[moveaxis(column[at], 0, -1) for column in columns] for at in range(len(results))]
    else:
        rows = [_responses(linear.pulled, at, y, arguments, holomorphic) for at, y in enumerate(results)]
        # A gradient is conjugate to the derivative.
        rows = [[conj(block) if holomorphic else block for block in row] for row in rows]
    trees = []
    for y, row in zip(results, rows, strict=True):
        blocks = [reshape(block, (*y.shape, *x.shape)) for block, x in zip(row, arguments, strict=True)]
        tree = linear.watched.structure.unflatten(blocks)
        trees.append(tree[0] if has_one_argument else tree)
    return linear.structure.unflatten(trees)


def _check_dtypes(results: Sequence[Tensor], arguments: Sequence[Tensor], holomorphic: bool) -> None:
    for y in results:
        if not dtypes.is_inexact(y.dtype):
            raise DTypeError(f"a result of {y.dtype} has no derivative.", "Return it as aux, with has_aux=True.")
    is_complex = [[dtypes.is_complex(x.dtype) for x in each] for each in (results, arguments)]
    if holomorphic and not all(map(all, is_complex)):
        raise DTypeError("with holomorphic=True, the arguments and results must be complex.", "Cast them with astype.")
    if not holomorphic and all(map(any, is_complex)):
        fix = "Pass holomorphic=True if it has one, or return the real and imaginary parts."
        raise DTypeError("a complex result need not have a derivative for a complex argument.", fix)


def _responses(
    apply: Callable[[dict[int, Tensor]], Any], at: int, x: Tensor, others: Sequence[Tensor], holomorphic: bool
) -> list[Tensor]:
    """Return the leaves that a linear map gives for a 1 in each element of `x` in turn, stacked along a first axis."""
    spec = x.spec.resolved()
    has_two_parts = dtypes.is_complex(x.dtype) and not holomorphic

    def response(position: Tensor) -> list[Tensor]:
        unit = call("jacobian", _unit, [position], spec)
        found = flatten(apply({at: unit}))[0]
        if has_two_parts:
            found = [a + 1j * b for a, b in zip(found, flatten(apply({at: unit * 1j}))[0], strict=True)]
        return found

    positions = arange(x.size, placement=x.placement, sbp=B)
    if is_tracing():
        return list(vmap(response)(positions))
    if not x.size:
        return [zeros((0, *y.shape), y.dtype, placement=y.placement, sbp=B) for y in others]
    return list(map(stack, zip(*map(response, positions), strict=True)))


@gives_arrays
def _unit(position: Value, spec: TensorSpec) -> Value:
    """Return zeros, with a 1 at a position in row-major order."""
    graph = position.graph
    counted = replace(spec, dtype=dtypes.int64)
    flat = graph.full(counted, 0)
    for axis, extent in enumerate(spec.shape):
        flat = flat * extent + graph.box(graph.iota(spec.shape, axis, spec.placement), counted)
    return astype(flat == position, spec.dtype)


def _is_tensor_like(x: object) -> bool:
    return isinstance(x, _TENSOR_LIKE) or is_cupy_array(x)


def _leaves_like(structure: Any, tree: object, subject: str, other: str) -> list[Any]:
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError as error:
        raise ArgumentError(f"{subject} must have the tree of {other}: {error!s:.200}") from None


def _fitted(kind: str, x: object, spec: TensorSpec) -> Tensor:
    """Return a gradient or a tangent that the user gave, with the dtype and the placement of its tensor."""
    x = foreign.viewed(x)
    if not _is_tensor_like(x):
        raise ArgumentTypeError(f"a {kind} is a {type(x).__name__}, where a tensor of shape {spec.shape} is needed.")
    shape = getattr(x, "shape", ())
    if shape != spec.shape:
        raise ShapeError(f"a {kind} has shape {shape}, but its tensor has shape {spec.shape}.")
    x = x if isinstance(x, Tensor) else asarray(x, placement=spec.placement, sbp=B)
    return call(kind, _seed, [x], spec)


@may_share
@gives_arrays
def _seed(x: Value, spec: TensorSpec) -> Value:
    return x.graph.box(astype(x, spec.dtype), spec)
