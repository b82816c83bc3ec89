"""Applies the optimizers to trees of tensors."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optree import PyTreeSpec

from nkern.api.creation import asarray
from nkern.api.functions import zeros_like
from nkern.infer import dtypes
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    TracingError,
    UnsupportedError,
    located,
    user_line,
)
from nkern.infer.functions import optimizers
from nkern.infer.functions.optimizers import rate_at, traced_rate
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import tape
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.listening import unreported
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace
from nkern.runtime.trees import flatten, leaf_name

_MASKS = ("decay", "frozen")


class _OnTrees(optimizers.Optimizer):
    @located
    def init(self, params: object, *, decay: object = None, frozen: object = None) -> dict[str, Any]:
        """Return the state for a tree of tensors: a dict of the "step" count and the moments, in the same layouts.

        Each mask is a function from a parameter to a bool, or a tree of bools in which one may stand for a subtree.
        For a tree of `TensorSpec`s the moments are such specs too.

        Args:
            decay: the parameters to which weight decay applies, by default all.
            frozen: those that no update changes. They have no moments.
        """
        leaves, structure = _parameters(params, (Tensor, TensorSpec))
        given = {name: mask for name, mask in zip(_MASKS, (decay, frozen), strict=True) if mask is not None}
        masks = {name: _mask(name, mask, leaves, structure) for name, mask in given.items()}
        pairs = list(zip(leaves, masks.get("frozen", [False] * len(leaves)), strict=True))
        moments = {name: [None if is_frozen else _zeros(p) for p, is_frozen in pairs] for name in self._moments}
        return {"step": 0, **{name: structure.unflatten(items) for name, items in (moments | masks).items()}}

    @located
    def update(
        self, grads: object, state: dict[str, Any], params: object, lr: Any = None, *, max_norm: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Return the new parameters and state. A gradient of None leaves its parameter unchanged.

        Args:
            lr: overrides the rate: a number, a 0-d tensor or a schedule.
            max_norm: first clips the gradients of the parameters that are not frozen, as `clip_by_global_norm` does.
        """
        if not isinstance(state, dict) or state.keys() - set(_MASKS) != {"step", *self._moments}:
            raise ArgumentTypeError("the state is not this optimizer's.", "Call update(grads, state, params).")
        step = state["step"]
        lr = self.lr if lr is None else lr
        if isinstance(step, Tensor) and is_tracing():
            if not current_trace().is_repeating:
                raise TracingError("the count of steps is a tensor.", 'Pass int(state["step"]) to the jit function.')
            if step.ndim or step.dtype.kind not in "iu":
                raise ArgumentTypeError(f"the count of steps is {step.spec}.", "Pass one integer.")
            lr = traced_rate(lr, step) if callable(lr) else lr
        elif isinstance(step, Number):
            lr = step.tape.apply(rate_at, lr, step) if callable(lr) else lr
        else:
            state = {**state, "step": optimizers.as_step(step)}
            lr = rate_at(lr, state["step"]) if callable(lr) else lr
        if not isinstance(lr, Tensor | Number):
            optimizers.check_rate("lr", lr)
        return _applied(_update, replace(self, lr=0.0), grads, state, params, lr, max_norm)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class SGD(optimizers.SGD, _OnTrees):
    """Gradient descent, with momentum if it is not zero. Weight decay is added to the gradient.

    Its state has the "step" count and, with momentum, each parameter's "velocity".

    >>> optimizer, w = nk.optim.SGD(lr=0.25), nk.asarray([1.0, 2.0])
    >>> w, state = optimizer.update(nk.grad(lambda w: nk.sum(w**2))(w), optimizer.init(w), w)
    >>> w.tolist()
    [0.5, 1.0]
    """


@dataclass(frozen=True)
class AdamW(optimizers.AdamW, _OnTrees):
    """Adam, with decoupled weight decay.

    Its state has the "step" count, and the running "mean" and "square" of each parameter's gradient.

    >>> optimizer, params = nk.optim.AdamW(lr=0.1), {"w": nk.ones(2)}
    >>> state = optimizer.init(params)
    >>> params, state = optimizer.update({"w": nk.asarray([5.0, -5.0])}, state, params)
    >>> params["w"].numpy().round(3).tolist(), sorted(state)
    ([0.899, 1.099], ['mean', 'square', 'step'])
    """


@located
def clip_by_global_norm(grads: object, max_norm: float) -> tuple[Any, Tensor]:
    """Return a tree of gradients scaled down so that their joint norm is at most `max_norm`, and the norm that it was.

    They may have any layouts and placements, and each element counts once. The norm is on all of their ranks.

    >>> grads, norm = nk.optim.clip_by_global_norm([nk.asarray(3.0), nk.asarray(4.0)], max_norm=1.0)
    >>> [round(float(g), 3) for g in grads], float(norm)
    ([0.6, 0.8], 5.0)
    """
    return _applied(_clip, grads, max_norm)  # type: ignore[no-any-return]


def _applied(function: Jitted, *arguments: object) -> Any:
    if tape.sessions and any(map(tape.origin_of, flatten(arguments)[0])):
        raise UnsupportedError("an eager gradient cannot pass through an update.", "Take it under nk.jit.")
    return function._function(*arguments) if is_tracing() else function._run(arguments, {}, None)


def _parameters(params: object, kinds: tuple[type, ...] = (Tensor,)) -> tuple[list[Any], PyTreeSpec]:
    leaves, structure = flatten(params)
    for at, p in enumerate(leaves):
        if not isinstance(p, kinds) or not dtypes.is_float(p.dtype):  # type: ignore[attr-defined]
            name = leaf_name(structure, at)
            leaf = f"the leaf {name!r}" if name else "a leaf"
            raise ArgumentTypeError(f"{leaf} is {p!r:.60}.", "Pass a tree of floating-point tensors.")
    return leaves, structure


def _zeros(p: Tensor | TensorSpec) -> Tensor | TensorSpec:
    wide = dtypes.widened(p.dtype)
    return replace(p, dtype=wide) if isinstance(p, TensorSpec) else zeros_like(p, dtype=wide)


def _mask(name: str, mask: object, leaves: Sequence[object], structure: PyTreeSpec) -> list[bool]:
    """Return a mask's entry for each parameter."""
    if callable(mask):
        entries = list(map(mask, leaves))
    else:
        marks, prefix = flatten(mask)
        try:
            subtrees = prefix.flatten_up_to(structure.unflatten(range(len(leaves))))
        except ValueError as error:
            raise ArgumentError(f"{name} must have the parameters' tree, or the top of it: {error}") from None
        found = {at: mark for mark, subtree in zip(marks, subtrees, strict=True) for at in flatten(subtree)[0]}
        entries = [found.get(at) for at in range(len(leaves))]
    for entry in entries:
        if not isinstance(entry, bool | dtypes.bool_.type):
            raise ArgumentTypeError(f"{name} gives {entry!r:.60} for a parameter.", "Give True or False for each.")
    return list(map(bool, entries))


def _clipped(grads: object, max_norm: Any) -> tuple[Any, Tensor]:
    leaves, structure = _parameters(grads)
    trace = current_trace()
    if not leaves:
        raise ArgumentError("there are no gradients to clip.")
    values = list(map(trace.value, leaves))
    trace.graph.begin("clip_by_global_norm", user_line())
    norm, *scaled = map(Tensor._tracing, unreported(optimizers.clipped, values, max_norm))
    return structure.unflatten(scaled), norm


def _updated(optimizer: _OnTrees, grads: Any, state: dict[str, Any], params: object, lr: Any, max_norm: Any) -> Any:
    leaves, structure = _parameters(params)
    step = state["step"] + 1
    names = optimizer._moments
    grads = _matching(structure, grads, "the gradients", "Note that value_and_grad returns (value, gradients).")
    fix = "Use the state from init(params). To load it with its classes, pass like= to nk.load."
    others = [_matching(structure, state[name], "the state", fix) for name in names]
    decay = _mask("decay", state.get("decay", True), leaves, structure)
    frozen = _mask("frozen", state.get("frozen", False), leaves, structure)
    grads = [None if is_frozen else _as_gradient(g, p) for p, g, is_frozen in zip(leaves, grads, frozen, strict=True)]
    if max_norm is not None and any(g is not None for g in grads):
        grads, _ = _clipped(grads, max_norm)
    rows = []
    trace = current_trace()
    line = user_line()
    without_decay = replace(optimizer, weight_decay=0.0)  # type: ignore[call-arg]
    for p, g, decays, *moments in zip(leaves, grads, decay, *others, strict=True):
        if g is None:
            rows.append([p, *moments])
            continue
        if any(getattr(x, "shape", None) != p.shape for x in (g, *moments)):
            raise ShapeError(f"a parameter of shape {p.shape} has a gradient or a state of another shape.")
        value, gradient, *kept = map(trace.value, (p, g, *moments))
        rate, count = (trace.value(x.to(placement=p.placement)) if isinstance(x, Tensor) else x for x in (lr, step))
        trace.graph.begin(type(optimizer).__name__, line)
        settings = optimizer if decays else without_decay
        values = unreported(optimizers.updated, settings, rate, count, value, gradient, kept)
        rows.append(list(map(Tensor._tracing, values)))
    trees = [structure.unflatten([row[at] for row in rows]) for at in range(1 + len(names))]
    return trees[0], {**state, "step": step, **dict(zip(names, trees[1:], strict=True))}


def _matching(structure: PyTreeSpec, tree: Any, name: str, fix: str) -> list[Any]:
    """Return what a tree has in the place of each parameter."""
    try:
        return structure.flatten_up_to(tree)
    except ValueError as error:
        # optree ends by printing the whole tree.
        difference = re.sub(r"[;,] (value|tuple|list|dict): .*", "", str(error), flags=re.DOTALL)
        raise ArgumentError(f"{name} must have the parameters' tree. {difference}.", fix) from None


def _as_gradient(g: object, p: Tensor) -> Tensor | None:
    return g if g is None or isinstance(g, Tensor) else asarray(g, placement=p.placement)


def _for_every_tree(function: Callable[..., object], name: str, **options: Any) -> Jitted:
    """It stands for an eager call, so many traces are no mistake, and nobody has asked for machine code."""
    function.__name__ = name
    jitted = Jitted(function, **options)
    jitted._watch.silence()
    jitted._wants_code = False
    return jitted


_update = _for_every_tree(_updated, "update", static=0)
_clip = _for_every_tree(_clipped, "clip_by_global_norm")
