"""What passes and back ends know of a scalar op. Most are declared in `primitives/scalar_ops.py`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import ArgumentError

# Each op by the name that stored jobs hold. Declaring an op adds it.
SCALAR_OPS: dict[str, "ScalarOp"] = {}

# Up to this cost, which is a square root's, computing a value twice is no slower than keeping it in memory.
_CHEAP = 12


@dataclass(frozen=True, eq=False, repr=False)
class ScalarOp:
    """A function of elements. There is one object for each, so compare them with `is`.

    Attributes:
        kinds: the kinds of dtype that it takes, from "biufc". One that takes complex numbers acts on their two parts
            separately, so that kernels see only real ones.
        reference: the same function of NumPy's arrays, or None if it is not a function of its operands alone.
        has_condition: whether its first operand is a bool. The other operands share one dtype.
        result_type: its result's dtype, given that one.
        is_linear: whether it takes pending sums and gives one.
        is_scaling: whether it multiplies or divides, which must wait until a pending sum is made.
        is_exact: whether NumPy and the compiled code give the same bits.
        cost: its time for one float32 element, in additions.
    """

    name: str
    arity: int
    kinds: str
    reference: Callable[..., Array] | None
    _: KW_ONLY
    has_condition: bool = False
    result_type: Callable[[DType], DType] = lambda dtype: dtype
    is_linear: bool = False
    is_scaling: bool = False
    is_exact: bool = False
    cost: float = 1

    def __post_init__(self) -> None:
        if SCALAR_OPS.setdefault(self.name, self) is not self:
            raise ArgumentError(f"the scalar op {self.name!r} is declared twice.")

    @property
    def is_expensive(self) -> bool:
        """Whether a kernel should keep its result rather than compute it twice."""
        return self.cost > _CHEAP

    def __repr__(self) -> str:
        return self.name


def find_scalar_op(name: object) -> ScalarOp:
    """Return the op that a stored job or a configuration names."""
    if not isinstance(name, str) or name not in SCALAR_OPS:
        raise ArgumentError(f"there is no scalar op {name!r:.60}.")
    return SCALAR_OPS[name]


# The result's dtype is that of the node that applies it.
cast = ScalarOp("cast", 1, "biufc", np.asarray)
# `check(valid, value)` gives `value`, and reports it as a fault where `valid` is false.
check = ScalarOp("check", 2, "iu", None, has_condition=True)
