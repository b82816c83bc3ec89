"""Remembers the eager calls that lead from the arguments of `grad` to its result, so that they can be walked back."""

import contextvars
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nkern.arrays import foreign
from nkern.arrays.devices import DeviceArray, is_cupy_array
from nkern.infer import dtypes
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime.tensor_data import Tensor

# Gives the gradients of a call's operands from that of its result.
Pull = Callable[[Tensor], Sequence[Tensor | None]]

# One token for each eager gradient that is being taken, on any thread.
sessions: set[object] = set()
numbers = itertools.count()
# Whether one of them is this thread's.
is_taking = contextvars.ContextVar("is_taking", default=False)
# Inside a function that has a custom gradient, the first number that is its own. No gradient passes through its calls.
customised_from = contextvars.ContextVar("customised_from", default=math.inf)


@dataclass(eq=False, repr=False)
class Origin:
    """The call that made a tensor.

    Attributes:
        sessions: the gradients whose arguments it depends on.
        operands: as they were then. One that is to be computed again is replaced by its own origin.
        parents: each operand's origin, or None if it has no gradient.
        pull: a custom gradient.
        push: for forward mode, what gives its tangent from its parents'. By default that is worked out from `pull`.
        spec: with a custom gradient, that of the tensor.
    """

    sessions: frozenset[object]
    name: str = ""
    function: Any = None
    operands: list[Any] = field(default_factory=list)
    static: tuple[Any, ...] = ()
    parents: list["Origin | None"] = field(default_factory=list)
    pull: Callable[[Any], Sequence[Any]] | None = None
    push: Callable[[Sequence[Any]], Any] | None = None
    spec: TensorSpec | None = None
    number: int = field(default_factory=numbers.__next__)

    @property
    def is_live(self) -> bool:
        """Whether a gradient that depends on it is still being taken."""
        return not self.sessions.isdisjoint(sessions)


def origin_of(x: object) -> Origin | None:
    """Return the origin of anything, if it is a tensor whose gradient is being taken."""
    origin: Origin | None = getattr(x, "_origin", None)
    return origin if origin is not None and origin.is_live else None


def snapshot(x: Tensor) -> Tensor:
    """Return a tensor that stays as `x` is now. It shares the shard, which is therefore not overwritten."""
    x._check_usable()
    copy = x._holding(x.spec, x._shard, x._fingerprint)
    copy._hold(x.spec, x._shard, x._reduced_copy)
    copy._origin = x._origin
    return copy


def save(operands: Sequence[object]) -> list[Any] | None:
    """Return the operands of a call that is about to be made, if any has a gradient."""
    if not any(map(origin_of, operands)):
        return None
    return list(map(_as_it_is_now, operands))


def _as_it_is_now(x: object) -> object:
    if isinstance(x, Tensor):
        return snapshot(x)
    if x is None or np.isscalar(x):
        return x
    if not isinstance(x, DeviceArray):
        x = foreign.viewed(x)
    if is_cupy_array(x):
        x = DeviceArray.of(x)
    return x.copy() if isinstance(x, DeviceArray) else np.array(x)


def record(result: Tensor, name: str, function: object, operands: list[Any], static: tuple[object, ...] = ()) -> Origin:
    """Note how a tensor was made. Only a float or a complex number keeps the note."""
    parents = list(map(origin_of, operands))
    depends = frozenset[object]().union(*(parent.sessions for parent in parents if parent))
    origin = Origin(depends, name, function, operands, static, parents)
    result._origin = origin if dtypes.is_inexact(result.dtype) else None
    return origin


def record_pull(result: Tensor, name: str, inputs: Sequence[Tensor], pull: Pull) -> Origin:
    """Note that a tensor has a custom gradient, which needs none of its inputs' values."""
    origin = record(result, name, None, list(inputs))
    origin.operands = []
    origin.pull = pull
    origin.spec = result.spec
    return origin
