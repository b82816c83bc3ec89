"""Optimizers, with PyTorch's arithmetic. An update is a composite: it fuses, and works in place if donated."""

from dataclasses import dataclass
from typing import Any

from nkern.creation import asarray, zeros_like
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError, TracingError, UnsupportedError, located
from nkern.infer.job import optimizers
from nkern.infer.job.numbers import Number
from nkern.runtime import tape
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit import Jitted, flattener
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace

__all__ = ["SGD", "AdamW"]


class _OnTrees(optimizers.Optimizer):
    @located
    def init(self, params: Any) -> dict[str, Any]:
        """Return the state for a tree of tensors: the count of steps, and moments that are laid out as they are."""
        leaves, structure = _parameters(params)
        state: dict[str, Any] = {"step": 0}
        for name in self._moments:
            state[name] = structure.unflatten([zeros_like(p, dtype=dtypes.widened(p.dtype)) for p in leaves])
        return state

    @located
    def update(self, grads: Any, state: dict[str, Any], params: Any, lr: Any = None) -> tuple[Any, dict[str, Any]]:
        """Return the new parameters and state. `lr` overrides the rate. A gradient of None leaves its parameter be."""
        if not isinstance(state, dict) or state.keys() != {"step", *self._moments}:
            raise ArgumentTypeError("the state is not this optimizer's.", "Call update(grads, state, params).")
        if lr is not None and not isinstance(lr, Tensor | Number):
            optimizers.check_rate("lr", lr)
        if tape.sessions and any(map(tape.origin_of, flattener()((grads, state, params, lr))[0])):
            raise UnsupportedError("an eager gradient cannot pass through an update.", "Take it under nk.jit.")
        step = state["step"]
        if isinstance(step, Tensor) and is_tracing():
            raise TracingError("the count of steps is a tensor.", 'Pass int(state["step"]) to the jit function.')
        state = state if isinstance(step, Number) else {**state, "step": optimizers.as_step(step)}
        arguments = (self, grads, state, params, self.lr if lr is None else lr)
        return _updated(*arguments) if is_tracing() else _update._run(arguments, {}, None)


@dataclass(frozen=True)
class SGD(optimizers.SGD, _OnTrees):
    """Gradient descent, with momentum if it is not zero. Weight decay is added to the gradient."""


@dataclass(frozen=True)
class AdamW(optimizers.AdamW, _OnTrees):
    """Adam, with weight decay that is apart from the gradient."""


def _parameters(params: Any) -> tuple[list[Tensor], Any]:
    leaves, structure = flattener()(params)
    for p in leaves:
        if not isinstance(p, Tensor) or not dtypes.is_float(p.dtype):
            raise ArgumentTypeError(f"a parameter is {p!r:.60}.", "Pass a tree of floating-point tensors.")
    return leaves, structure


def _updated(optimizer: _OnTrees, grads: Any, state: Any, params: Any, lr: Any) -> tuple[Any, dict[str, Any]]:
    (leaves, structure), step, names = _parameters(params), state["step"] + 1, optimizer._moments
    try:
        others = [structure.flatten_up_to(tree) for tree in (grads, *(state[name] for name in names))]
    except ValueError as error:
        raise ArgumentError(f"the gradients and the state must have the parameters' tree: {error}") from None
    rows, trace = [], current_trace()
    for p, g, *moments in zip(leaves, *others, strict=True):
        if any(getattr(x, "shape", None) != p.shape for x in (p if g is None else g, *moments)):
            raise ShapeError(f"a parameter of shape {p.shape} has a gradient or a state of another shape.")
        if g is None:
            rows.append([p, *moments])
            continue
        g = g if isinstance(g, Tensor) else asarray(g, placement=p.placement)
        value, gradient, *kept = map(trace.value, (p, g, *moments))
        rate = trace.value(lr.to(placement=p.placement)) if isinstance(lr, Tensor) else lr
        trace.graph.begin(type(optimizer).__name__)
        rows.append(list(map(Tensor._tracing, optimizers.updated(optimizer, rate, step, value, gradient, kept))))
    trees = [structure.unflatten([row[at] for row in rows]) for at in range(1 + len(names))]
    return trees[0], {"step": step, **dict(zip(names, trees[1:], strict=True))}


_updated.__name__ = "update"
_update = Jitted(_updated, static=0)
# It serves every tree, so many traces are no mistake.
_update._watch.silence()
