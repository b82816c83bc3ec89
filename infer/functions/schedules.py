"""Learning rates that change with the step. Python works them out before each run, so they plan nothing anew."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError
from nkern.infer.functions.optimizers import check_rate
from nkern.infer.ir.numbers import Number


@dataclass(frozen=True)
class _Schedule:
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
        return self.final + (self.peak - self.final) * self._left(done)

    def _left(self, done: float) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class LinearSchedule(_Schedule):
    """Rises to `peak` over `warmup` steps, falls in a straight line to `final` after `steps` in all, and stays."""

    def _left(self, done: float) -> float:
        return 1 - done


@dataclass(frozen=True)
class CosineSchedule(_Schedule):
    """Rises to `peak` over `warmup` steps, falls along half a cosine to `final` after `steps` in all, and stays."""

    def _left(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2


def rate_at(schedule: Callable[[int], float], step: int) -> float:
    """Return what any function of the step gives, having checked it."""
    rate = schedule(step)
    check_rate(f"the learning rate after {step} steps", rate)
    return float(rate)
