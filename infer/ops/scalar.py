"""The table of scalar ops that `map` applies. Each target gives every entry its own code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScalarOp:
    """A function of elements.

    Attributes:
        kinds: the kinds of dtype that it takes: "b", "i", "u" and "f". Its operands share one dtype.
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
    "add": ScalarOp(2, "biuf", linear=True),
    "subtract": ScalarOp(2, "iuf", linear=True),
    "negative": ScalarOp(1, "iuf", linear=True),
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
    # The first operand of `where` is a bool. `cast` gives the dtype in the op's configuration.
    "where": ScalarOp(3, "biuf"),
    "cast": ScalarOp(1, "biuf"),
    # check(valid, value) gives `value`, and reports it as a fault where `valid` is false.
    "check": ScalarOp(2, "iu"),
}

CONDITIONAL = ("where", "check")
