"""Gradients of functions of tensors, eager or under `jit`."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nkern.api.creation import asarray, ones
from nkern.api.functions import zeros_like
from nkern.arrays import foreign
from nkern.arrays.devices import is_cupy_array
from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_ints
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, located, trimmed
from nkern.infer.functions.marks import gives_arrays, may_share
from nkern.infer.functions.relayout import moved
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.overrides import Overriding
from nkern.infer.primitives.elementwise import astype
from nkern.runtime import tape
from nkern.runtime.differentiation import differentiator
from nkern.runtime.dispatch import call
from nkern.runtime.guards.libraries import passes_on
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import flatten, flatten_holders, leaf_name, unassigned

Function = Callable[..., Any]


def grad(f: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Function:
    """Return the function that gives the gradient of `f`. See `value_and_grad`.

    With `has_aux`, it gives `(gradient, aux)`.

    >>> nk.grad(lambda x: nk.sum(x**2))(nk.asarray([1.0, 3.0])).tolist()
    [2.0, 6.0]
    """
    return _differentiated(f, argnums, has_aux, lambda value, gradient: (gradient, value[1]) if has_aux else gradient)


def value_and_grad(f: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Function:
    """Return the function that gives `f`'s result, which must be one float, and its gradient.

    A gradient has the tree, shapes, dtypes and layouts of its argument, except that none of it is a partial sum.

    Args:
        argnums: the position of the argument to differentiate, or several, which give a tuple of gradients.
        has_aux: whether `f` returns `(result, aux)`. That pair is passed on, and only `result` is differentiated.

    >>> def loss(params, x):
    ...     return nk.mean((x * params["w"]) ** 2)
    >>> value, grads = nk.value_and_grad(loss)({"w": nk.asarray(2.0)}, nk.asarray([1.0, 3.0], sbp=nk.S(0)))
    >>> float(value), float(grads["w"])
    (20.0, 20.0)
    """
    return _differentiated(f, argnums, has_aux, lambda value, gradient: (value, gradient))


def stop_gradient(tree: object) -> Any:
    """Return the same tensors, through which no gradient passes.

    >>> float(nk.grad(lambda x: x * nk.stop_gradient(x))(nk.asarray(3.0)))
    3.0
    """
    leaves, structure = flatten_holders(tree, _is_tensor)
    return structure.unflatten(list(map(_stopped, leaves)))


def _is_tensor(x: object) -> bool:
    return isinstance(x, Tensor | Overriding)


def _stopped(x: object) -> object:
    if isinstance(x, Overriding):
        return x._override(stop_gradient, (x,), {})
    return differentiator().stopped(x) if isinstance(x, Tensor) else x


def custom_gradient(f: Function) -> Function:
    """Give a function its own gradient.

    `f(*args)` returns `(result, pull)`, where the result is one tensor. `pull(g)` takes the result's gradient, and
    returns a tuple with each argument's, in that argument's tree, or None. Keyword arguments get no gradient.

    >>> @nk.custom_gradient
    ... def rounded(x):
    ...     return nk.round(x), lambda g: (g,)  # the gradient passes straight through
    >>> float(nk.grad(rounded)(nk.asarray(0.3)))
    1.0
    """
    name = name_of(f)

    @located
    @functools.wraps(f)
    def customised(*args: object, **kwargs: object) -> Tensor:
        overrides.refuse("custom_gradient", args, kwargs)
        way = differentiator()
        leaves, structure = flatten_holders(args, _is_tensor)
        first = way.now()
        leaves = [way.alias(x) if isinstance(x, Tensor) else x for x in leaves]
        inputs = [x for x in leaves if isinstance(x, Tensor)]
        token = tape.customised_from.set(next(tape.numbers))
        try:
            # The function may assign into its arguments.
            own = [way.alias(x) if isinstance(x, Tensor) else x for x in leaves]
            copies = structure.unflatten(own)
            with unassigned(name, copies, args):
                returned = f(*copies, **kwargs)
        finally:
            tape.customised_from.reset(token)
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        if not (is_pair and isinstance(returned[0], Tensor) and callable(returned[1])):
            raise ArgumentTypeError(f"{name} must return a tensor and the function that gives its gradients.")

        def pull(g: Tensor) -> list[Tensor | None]:
            parts = zip(_for_each_leaf(name, returned[1](g), args), leaves, strict=True)
            return [fitted_gradient(name, part, x) for part, x in parts if isinstance(x, Tensor)]

        return way.customised(name, returned[0], inputs, pull, first)

    return customised


def recompute(f: Function) -> Function:
    """Return `f`, made to keep none of its intermediate tensors for a gradient, which computes them again instead."""
    name_of(f)

    @functools.wraps(f)
    def forgetful(*args: object, **kwargs: object) -> object:
        overrides.refuse("recompute", args, kwargs)
        way = differentiator()
        first = way.now()
        returned = f(*args, **kwargs)
        way.recompute(_tensors_in(returned), first)
        return returned

    passes_on(forgetful)
    return forgetful


def mixed_precision(f: Function, dtype: DTypeLike = "bfloat16") -> Function:
    """Return `f`, made to compute in a half type on float32 arguments, which are then master weights.

    The arguments' float32 tensors are cast to `dtype`, and the results that have it are cast back. So are gradients.
    """
    name = name_of(f)
    half = dtypes.as_dtype(dtype)
    if not dtypes.is_half(half):
        raise DTypeError(f"mixed_precision: {half} is not a half type.", "Pass nk.bfloat16 or nk.float16.")

    def cast(tree: object, old: dtypes.DType, new: dtypes.DType) -> Any:
        leaves, structure = flatten_holders(tree, lambda x: _has_dtype(x, old))
        return structure.unflatten([_array_of(x).astype(new) if _has_dtype(x, old) else x for x in leaves])

    @trimmed
    @functools.wraps(f)
    def halved(*args: object, **kwargs: object) -> object:
        copies = cast((args, kwargs), dtypes.float32, half)
        with unassigned(name, copies, (args, kwargs)):
            returned = f(*copies[0], **copies[1])
        return cast(returned, half, dtypes.float32)

    return f._like(halved) if isinstance(f, Jitted) else halved


def _has_dtype(x: object, dtype: dtypes.DType) -> bool:
    return isinstance(x, Tensor | np.ndarray | Overriding) and _array_of(x).dtype == dtype


def _array_of(x: object) -> Any:
    """A job's op stands for its output."""
    return getattr(x, "output", x) if isinstance(x, Overriding) else x


def name_of(f: object) -> str:
    """Return what errors call a function, having refused what is none."""
    if not callable(f):
        raise ArgumentTypeError(f"{f!r:.60} is not a function.", "Pass the function, not its result.")
    return str(getattr(f, "__name__", "the function"))


def _differentiated(f: Function, argnums: object, has_aux: bool, choose: Function) -> Function:
    name = name_of(f)
    positions = as_ints(argnums, "each of argnums")
    inner = f._function if isinstance(f, Jitted) else f

    @located
    def grad(*args: object, **kwargs: object) -> object:
        overrides.refuse("grad", args, kwargs)
        watched = WatchedCall(inner, argnums, args, kwargs)
        result = _scalar(name, watched.value, has_aux)
        seed = ones(result.shape, result.dtype, placement=result.placement, sbp=B)
        gradients = watched.gradients([watched.way.node(result)], [seed])
        release(watched.value)
        return choose(watched.value, gradients[0] if isinstance(argnums, numbers.Integral) else gradients)

    wrapped = functools.wraps(inner)(grad)
    passes_on(wrapped, reads=positions)
    # The gradient of a compiled function is compiled with it.
    return f._like(wrapped) if isinstance(f, Jitted) else wrapped


class WatchedCall:
    """A call of a function, made so that it can be differentiated for the arguments at some positions.

    Attributes:
        structure, given, specs: the tree of the tuple of those arguments, its leaves, and their gradients' layouts.
        value: what the function returned.
    """

    def __init__(self, f: Function, argnums: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        name = name_of(f)
        positions = as_ints(argnums, "each of argnums")
        if len({at % len(args) for at in positions if -len(args) <= at < len(args)}) < len(positions):
            fix = "Pass each argument to differentiate by position, and name it once."
            raise ArgumentError(f"argnums is {argnums}, but {name} was given {len(args)} positional arguments.", fix)
        self.way = differentiator()
        leaves, self.structure = flatten(tuple(args[at] for at in positions))
        self.given = [_differentiable(x, self.structure, at) for at, x in enumerate(leaves)]
        self.specs = [x.spec.resolved() for x in self.given]
        arguments = list(args)
        with self.way.watching(self.given) as watched:
            copies = self.structure.unflatten(watched)
            for at, tree in zip(positions, copies, strict=True):
                arguments[at] = tree
            before = list(map(_contents, watched))
            with unassigned(name, copies, ()):
                self.value = f(*arguments, **kwargs)
            # A view that is read only now still has to be on the way back.
            for x in _tensors_in(self.value):
                x._bring_up_to_date()
        changed = [x for x, copy, old in zip(self.given, watched, before, strict=True) if _contents(copy) is not old]
        if changed:
            _refuse_overlap(name, changed, _tensors_in((args, kwargs)))

    def gradients(self, nodes: Sequence[object], seeds: Sequence[Tensor]) -> Any:
        """Return the tuple of the arguments' gradients, given those of some results."""
        found = self.way.gradients(nodes, seeds)
        return self.structure.unflatten(map(self.laid_out, found, self.given, self.specs))

    def laid_out(self, part: Tensor | None, x: Tensor, spec: TensorSpec) -> Tensor:
        """Return the gradient or the tangent of `x` as a new tensor of some spec. None stands for zeros."""
        if part is None:
            part = zeros_like(self.way.stopped(x), sbp=B if x.spec.pending else None)
        return call("grad", _laid_out, (part,), spec)


def _contents(x: Tensor) -> object:
    """Return what a write to a watched tensor replaces."""
    return x._origin if x._value is None else x._value


def _refuse_overlap(name: str, changed: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
    """The function gets a copy of each tensor that is differentiated, so a write to one reaches no other."""
    for x in changed:
        if sum(map(x._overlaps, arguments)) > 1:
            fix = "Pass their base, and take the views inside the function."
            raise ArgumentError(f"{name} writes to an argument that is differentiated and overlaps another.", fix)


def _differentiable(x: object, structure: Any, at: int) -> Tensor:
    """Return a leaf of the tuple of arguments that are differentiated, as a tensor."""

    def place() -> str:
        _, _, inside = leaf_name(structure, at).partition(".")
        return f" That is {inside!r}." if inside else ""

    x = foreign.viewed(x)
    if not isinstance(x, Tensor | np.ndarray | np.generic | Number | int | float | complex) and not is_cupy_array(x):
        fix = "Pass it in an argument that is not in argnums."
        raise ArgumentTypeError(f"a {type(x).__name__} has no gradient.{place()}", fix)
    tensor = x if isinstance(x, Tensor) else asarray(x)
    if not dtypes.is_inexact(tensor.dtype):
        fix = "Cast it to a float, or pass it in an argument that is not in argnums."
        raise DTypeError(f"an argument of {tensor.dtype} has no gradient.{place()}", fix)
    return tensor


def _scalar(name: str, value: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        raise ArgumentTypeError(f"with has_aux, {name} must return a pair: its result and anything else.")
    result = value[0] if has_aux else value
    if not isinstance(result, Tensor):
        fix = "Return a tensor that is computed with nk's functions. For a pair of results, pass has_aux=True."
        raise ArgumentTypeError(f"{name} returned a {type(result).__name__}.", fix)
    if result.ndim:
        raise ShapeError(f"{name} returned shape {result.shape}, but a gradient needs one number.", "Return its sum.")
    if not dtypes.is_float(result.dtype):
        raise DTypeError(f"{name} returned {result.dtype}, but a gradient needs a float.")
    return result


def release(tree: object) -> None:
    """Cut a result loose from the eager calls that made it, unless an outer gradient needs them."""
    for x in _tensors_in(tree):
        for each in (x, x._base):
            if each._origin is not None and not each._origin.is_live:
                each._origin = None


def _tensors_in(tree: object) -> list[Tensor]:
    return [x for x in flatten_holders(tree, _is_tensor)[0] if isinstance(x, Tensor)]


def _laid_out(g: Value, spec: TensorSpec) -> Value:
    return g.graph.box(astype(g, spec.dtype), spec)


def _for_each_leaf(name: str, parts: object, args: Sequence[object]) -> list[object]:
    parts = (parts,) if len(args) == 1 and not isinstance(parts, tuple) else parts
    if not isinstance(parts, tuple | list) or len(parts) != len(args):
        raise ArgumentError(f"the gradient of {name} must return a tuple of {len(args)}, one for each argument.")
    found: list[object] = []
    for part, argument in zip(parts, args, strict=True):
        leaves, structure = flatten_holders(argument, _is_tensor)
        try:
            found += [None] * len(leaves) if part is None else structure.flatten_up_to(part)
        except ValueError as error:
            raise ArgumentError(f"a gradient of {name} does not have its argument's tree: {error}") from None
    return found


def fitted_gradient(name: str, part: object, x: Tensor) -> Tensor | None:
    """Return what a user's function gave as the gradient of `x`, in the dtype and placement of `x`."""
    if part is None:
        return None
    if not isinstance(part, Tensor) or part.shape != x.shape:
        found = f"shape {part.shape}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
        raise ShapeError(f"the gradient of {name} gave {found} for an argument of shape {x.shape}.")
    if not dtypes.is_inexact(x.dtype):
        return part
    return call("grad", _on_placement, (part,), x.dtype, x.placement)


@may_share
@gives_arrays
def _on_placement(g: Value, dtype: dtypes.DType, placement: Placement) -> Value:
    return moved(astype(g, dtype), placement, None)
