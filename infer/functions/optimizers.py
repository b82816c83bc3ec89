"""The optimizers' arithmetic, which is PyTorch's, and schedules for their rates. Half types are worked in float32."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError
from nkern.infer.functions.arithmetic import root_of_squares
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.relayout import laid_out_as, moved
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.phases import united
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.elementwise import astype, widen

# A learning rate, or a schedule: a function from the count of steps so far to one.
Rate = float | Callable[[int], float]
# Under `jit`, the rate and the count of steps are run-time numbers. Each may be a 0-d tensor too.
_RateNow = float | Number | Value
_Count = int | Number | Value


@dataclass(frozen=True)
class Optimizer:
    """It is frozen because `jit` would not see a change."""

    lr: Rate

    def _check(self, *names: str) -> None:
        for name in names if callable(self.lr) else ("lr", *names):
            check_rate(name, getattr(self, name))

    @property
    def _moments(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _step(self, lr: _RateNow, step: _Count, p: Value, g: Value, *moments: Value) -> tuple[Value, ...]:
        raise NotImplementedError


def updated(
    optimizer: Optimizer, lr: _RateNow, step: _Count, p: Value, g: Value, moments: Sequence[Value]
) -> list[Value]:
    """Return a parameter and its moments after a step, counted from 1, laid out as they were."""
    wide = widen(p)
    lr = _beside(wide, lr) if isinstance(step, Value) else lr
    news = optimizer._step(lr, step, wide, laid_out_as(astype(g, wide.dtype), wide), *moments)
    return [laid_out_as(astype(new, old.dtype), old) for new, old in zip(news, (p, *moments), strict=True)]


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with momentum if it is not zero. Weight decay is added to the gradient."""

    lr: Rate = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        self._check("momentum", "dampening", "weight_decay")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ArgumentError("Nesterov momentum needs a momentum, and no dampening.")

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _step(self, lr: _RateNow, step: _Count, p: Value, g: Value, *moments: Value) -> tuple[Value, ...]:
        g = g + p * float(self.weight_decay) if self.weight_decay else g
        if not moments:
            return (p - g * lr,)
        # The first step is not dampened.
        velocity = moments[0] * float(self.momentum) + g * _beside(p, 1 - float(self.dampening) * (step > 1))
        direction = g + velocity * float(self.momentum) if self.nesterov else velocity
        return p - direction * lr, velocity


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam, with weight decay that is apart from the gradient."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ArgumentError(f"betas is {self.betas!r}.", "Pass two numbers.")
        object.__setattr__(self, "betas", tuple(self.betas))
        self._check("eps", "weight_decay")
        for beta in self.betas:
            check_rate("each of betas", beta, below=1)

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("mean", "square")

    def _step(self, lr: _RateNow, step: _Count, p: Value, g: Value, *moments: Value) -> tuple[Value, ...]:
        first, second = map(float, self.betas)
        mean = moments[0] * first + g * (1 - first)
        square = moments[1] * second + g * g * (1 - second)
        spread = root_of_squares(square) * _beside(p, (1 - second**step) ** -0.5) + float(self.eps)
        corrected = lr / _beside(p, 1 - first**step)
        return p * (1 - lr * float(self.weight_decay)) - mean / spread * corrected, mean, square


def _beside(p: Value, factor: _RateNow) -> _RateNow:
    """Round what is made from a tensor of steps as a number would be, so that it does not widen the whole update."""
    return astype(factor, p.dtype) if isinstance(factor, Value) else factor


def clipped(grads: Sequence[Value], max_norm: object) -> list[Value]:
    """Return the gradients' joint norm, and then each of them scaled as PyTorch's `clip_grad_norm_` does."""
    graph = grads[0].graph
    dtype = dtypes.promote(*(dtypes.widened(g.dtype) for g in grads))
    everywhere = united([g.placement for g in grads])
    # Sums that are pending alike are added up where they lie, so there is one reduction for each kind of layout.
    alike: dict[TensorSpec, list[Value]] = {}
    for g in grads:
        wide = astype(g, dtype)
        squares = reduce(wide * wide, "sum", None, False)
        alike.setdefault(squares.spec, []).append(squares)
    totals: dict[Placement, list[Value]] = {}
    for spec, parts in alike.items():
        totals.setdefault(spec.placement, []).append(moved(_sum(parts), None, B))
    norm = root_of_squares(_sum([moved(_sum(parts), everywhere, B) for parts in totals.values()]))
    scale = scalar_ops.minimum(graph.tape.apply(_limit, max_norm) / (norm + 1e-6), 1)
    scales = {place: moved(scale, place, B) for place in totals}
    return [norm, *(astype(widen(g) * scales[g.placement], g.dtype) for g in grads)]


def _sum(values: Sequence[Value]) -> Value:
    return functools.reduce(scalar_ops.add, values)


def _limit(max_norm: object) -> float:
    if not (isinstance(max_norm, numbers.Real) and float(max_norm) > 0):
        raise ArgumentError(f"max_norm is {max_norm!r:.60}.", "Pass a number above 0.")
    return float(max_norm)


def as_step(step: object) -> int:
    count = as_int(step, "the count of steps")
    if count < 0:
        raise ArgumentError(f"the count of steps is {count}.")
    return count


def check_step(lr: object, step: object) -> None:
    """Refuse a learning rate, or the number of a step, that no update can use."""
    check_rate("lr", lr)
    if as_int(step, "step") < 1:
        raise ArgumentError(f"step is {step}.", "Count the steps from 1.")


def check_rate(name: str, value: object, below: float = math.inf) -> None:
    """Refuse a setting that is not a number from 0 up to `below`."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < below):
        fix = f"Pass a number that is at least 0 and below {below}."
        if isinstance(value, list | dict):
            fix += " Parameters go to init(params), and not to the optimizer."
        raise ArgumentError(f"{name} is {value!r:.60}.", fix)


@dataclass(frozen=True)
class _Schedule:
    """Python works out a rate before each run, so a new one plans nothing anew."""

    peak: float
    steps: int
    warmup: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        for name in ("peak", "final"):
            check_rate(name, getattr(self, name))
        if not 0 <= as_int(self.warmup, "warmup") <= as_int(self.steps, "steps"):
            raise ArgumentError(f"warmup is {self.warmup}.", f"Pass a count from 0 to steps, which is {self.steps}.")

    def __call__(self, step: Any) -> Any:
        """Return the rate of the update that follows `step` others."""
        if isinstance(step, Number):
            return step.tape.apply(self, step)
        step = as_int(step, "the step")
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        done = (step - self.warmup) / (self.steps - self.warmup) if step < self.steps else 1.0
        return self.final + (self.peak - self.final) * float(self._left(done, math))

    def _left(self, done: Any, xp: ModuleType) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class LinearSchedule(_Schedule):
    """Rises to `peak` over `warmup` steps, falls in a straight line to `final` after `steps` in all, and stays."""

    def _left(self, done: Any, xp: ModuleType) -> Any:
        return 1 - done


@dataclass(frozen=True)
class CosineSchedule(_Schedule):
    """Rises to `peak` over `warmup` steps, falls along half a cosine to `final` after `steps` in all, and stays.

    >>> schedule = nk.optim.CosineSchedule(peak=1.0, steps=6, warmup=2)  # pass it as an optimizer's lr
    >>> [round(schedule(step), 2) for step in range(7)]
    [0.5, 1.0, 1.0, 0.85, 0.5, 0.15, 0.0]
    """

    def _left(self, done: Any, xp: ModuleType) -> Any:
        return (1 + xp.cos(math.pi * done)) / 2


def rate_at(schedule: Callable[[int], float], step: int) -> float:
    """Return what any function of the step gives, having checked it."""
    rate = schedule(step)
    check_rate(f"the learning rate after {step} steps", rate)
    return float(rate)


def traced_rate(schedule: Callable[[Any], Any], step: Any) -> Any:
    """Return a schedule's rate in a scan, where the count of steps is a tensor."""
    if not isinstance(schedule, _Schedule):
        return schedule(step)
    xp, warmup, steps = step.__array_namespace__(), schedule.warmup, schedule.steps
    done = xp.where(step < steps, (step - warmup) / max(steps - warmup, 1), 1.0)
    falling = schedule.final + (schedule.peak - schedule.final) * schedule._left(done, xp)
    return xp.where(step < warmup, schedule.peak * (step + 1) / max(warmup, 1), falling)
