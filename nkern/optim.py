"""Optimizers, with PyTorch's arithmetic. An update is a composite: it fuses, and works in place if donated."""

import numbers
from dataclasses import dataclass
from typing import Any

from nkern.creation import zeros_like
from nkern.elementwise import sqrt
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError, located
from nkern.infer.job.arithmetic import astype, laid_out_as
from nkern.infer.job.graph import Value
from nkern.infer.job.numbers import Number
from nkern.runtime.dispatch import call
from nkern.runtime.jit import Jitted, flattener
from nkern.runtime.tensor import Tensor

__all__ = ["SGD", "AdamW"]


@dataclass(frozen=True)
class _Optimizer:
    """It is frozen because `jit` would not see a change. Pass a changing rate to `update`."""

    lr: float

    @property
    def _moments(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _step(self, lr: Any, step: Any, p: Tensor, g: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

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
            _check("lr", lr)
        return _update(self, grads, state, params, self.lr if lr is None else lr)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class SGD(_Optimizer):
    """Gradient descent, with momentum if it is not zero. Weight decay is added to the gradient."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            _check(name, getattr(self, name))
        if self.nesterov and (not self.momentum or self.dampening):
            raise ArgumentError("Nesterov momentum needs a momentum, and no dampening.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _step(self, lr: Any, step: Any, p: Tensor, g: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        g = g + p * float(self.weight_decay) if self.weight_decay else g
        if not moments:
            return (p - g * lr,)
        # The first step is not dampened.
        velocity = moments[0] * float(self.momentum) + g * (1 - float(self.dampening) * (step > 1))
        return p - (g + velocity * float(self.momentum) if self.nesterov else velocity) * lr, velocity


@dataclass(frozen=True)
class AdamW(_Optimizer):
    """Adam, with weight decay that is apart from the gradient."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ArgumentError(f"betas is {self.betas!r}.", "Pass two numbers.")
        object.__setattr__(self, "betas", tuple(self.betas))
        for name in ("lr", "eps", "weight_decay"):
            _check(name, getattr(self, name))
        for beta in self.betas:
            _check("each of betas", beta, below=1)

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("mean", "square")

    def _step(self, lr: Any, step: Any, p: Tensor, g: Tensor, *moments: Tensor) -> tuple[Tensor, ...]:
        first, second = map(float, self.betas)
        mean, square = moments[0] * first + g * (1 - first), moments[1] * second + g * g * (1 - second)
        spread = sqrt(square) * (1 - second**step) ** -0.5 + float(self.eps)
        return p * (1 - lr * float(self.weight_decay)) - mean / spread * (lr / (1 - first**step)), mean, square


def _check(name: str, value: Any, below: float = float("inf")) -> None:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < below):
        raise ArgumentError(f"{name} is {value!r}.", f"Pass a number that is at least 0 and below {below}.")


def _parameters(params: Any) -> tuple[list[Tensor], Any]:
    leaves, structure = flattener()(params)
    for p in leaves:
        if not isinstance(p, Tensor) or not dtypes.is_float(p.dtype):
            raise ArgumentTypeError(f"a parameter is {p!r:.60}.", "Pass a tree of floating-point tensors.")
    return leaves, structure


def _as(x: Value, like: Value) -> Value:
    return laid_out_as(astype(x, like.dtype), like)


def _updated(optimizer: _Optimizer, grads: Any, state: Any, params: Any, lr: Any) -> tuple[Any, dict[str, Any]]:
    (leaves, structure), step, names = _parameters(params), state["step"] + 1, optimizer._moments
    try:
        others = [structure.flatten_up_to(tree) for tree in (grads, *(state[name] for name in names))]
    except ValueError as error:
        raise ArgumentError(f"the gradients and the state must have the parameters' tree: {error}") from None
    rows = []
    for p, g, *moments in zip(leaves, *others, strict=True):
        if any(getattr(x, "shape", None) != p.shape for x in (p if g is None else g, *moments)):
            raise ShapeError(f"a parameter of shape {p.shape} has a gradient or a state of another shape.")
        if g is None:
            rows.append([p, *moments])
            continue
        wide = p.astype(dtypes.widened(p.dtype))
        news = optimizer._step(lr, step, wide, call("update", _as, (g, wide)), *moments)
        rows.append([call("update", _as, pair) for pair in zip(news, (p, *moments), strict=True)])
    trees = [structure.unflatten([row[at] for row in rows]) for at in range(1 + len(names))]
    return trees[0], {"step": step, **dict(zip(names, trees[1:], strict=True))}


_updated.__name__ = "update"
_update = Jitted(_updated, static=0)
