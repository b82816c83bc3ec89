"""The table of scalar ops that `map` applies. Each target gives every entry its own code.

An op that takes complex numbers acts on their two parts separately, so the targets see only real ones.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScalarOp:
    """A function of elements.

    Attributes:
        kinds: the kinds of dtype that it takes: "b", "i", "u", "f" and "c". Its operands share one dtype.
        predicate: whether it gives a bool. Otherwise it gives its operands' dtype.
        linear: whether it takes pending sums and gives one.
        dear: whether a kernel should keep its result rather than compute it twice.
    """

    arity: int
    kinds: str
    predicate: bool = False
    linear: bool = False
    dear: bool = False


def _each(names: str, op: ScalarOp) -> dict[str, ScalarOp]:
    return dict.fromkeys(names.split(), op)


SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(2, "biufc", linear=True),
    "subtract": ScalarOp(2, "iufc", linear=True),
    "negative": ScalarOp(1, "iufc", linear=True),
    "divide": ScalarOp(2, "f"),
    "abs": ScalarOp(1, "biuf"),
    "bitwise_invert": ScalarOp(1, "biu"),
    **_each("multiply maximum minimum", ScalarOp(2, "biuf")),
    **_each("floor_divide remainder pow", ScalarOp(2, "iuf", dear=True)),
    **_each("bitwise_and bitwise_or bitwise_xor", ScalarOp(2, "biu")),
    **_each("bitwise_left_shift bitwise_right_shift", ScalarOp(2, "iu")),
    **_each("equal not_equal less less_equal greater greater_equal", ScalarOp(2, "biuf", predicate=True)),
    **_each("sqrt floor ceil trunc round", ScalarOp(1, "f")),
    # `ndtr` is the normal distribution function.
    **_each("exp expm1 log log1p tanh erf ndtr sin cos", ScalarOp(1, "f", dear=True)),
    **_each("tan asin acos atan sinh cosh asinh acosh atanh log2 log10", ScalarOp(1, "f", dear=True)),
    **_each("atan2 hypot nextafter", ScalarOp(2, "f", dear=True)),
    "copysign": ScalarOp(2, "f"),
    # These make random numbers, and give the same bits on every target. The first two take only uint64.
    "threefry": ScalarOp(2, "u", dear=True),
    "multiply_high": ScalarOp(2, "u"),
    **_each("portable_log normal_tail", ScalarOp(1, "f", dear=True)),
    # These take a complex number apart, and put one together.
    **_each("real imag", ScalarOp(1, "c", linear=True)),
    "complex": ScalarOp(2, "f", linear=True),
    # The first operand of `where` is a bool. `cast` gives the dtype in the op's configuration.
    "where": ScalarOp(3, "biufc"),
    "cast": ScalarOp(1, "biufc"),
    # check(valid, value) gives `value`, and reports it as a fault where `valid` is false.
    "check": ScalarOp(2, "iu"),
}

CONDITIONAL = ("where", "check")
