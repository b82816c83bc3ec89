"""Every kind of Python and NumPy number gives NumPy's answer, at the first call and once calls are native."""

import enum
import itertools

import numpy as np
import pytest
from layouts import LONG, assert_matches

import nkern as nk
from nkern import kernels

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# Past the counts at which a compiled call, and then one on NumPy's target, goes native.
CALLS = 300


class Rate(float):
    pass


class Level(enum.IntEnum):
    LOW, HIGH = 2, 3


# Each kind's first number is passed again and again, and then the others.
NUMBERS = {
    "bool": [True, False],
    "int": [3, -2, 0, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**70],
    "float": [0.1, -2.5, 0.0, -0.0, 1e300, 5e-324, np.inf, np.nan],
    "complex": [0.5 + 2j, -1j],
    "IntEnum": [Level.HIGH, Level.LOW],
    "0-d array": [np.array(0.1), np.array(-2.5)],
    **{name: list(np.array([3, 2, 0], name)) for name in ("bool_", "int8", "int32", "int64", "uint8", "uint64")},
    **{name: list(np.array([0.1, -2.5, np.inf], name)) for name in ("float16", "float32", "float64")},
    "complex128": list(np.array([0.5 + 2j, -1j])),
}


def scaled(x, by):
    return x * by


def stepped(x, by):
    """The number has arithmetic of its own, which native code repeats in float64."""
    return x + (by * by + 1)


def as_tensor(x):
    return nk.asarray(x, sbp=nk.S(0))


def by_keyword(function):
    compiled = nk.jit(function)
    return lambda x, by: compiled(x, by=by)


def with_out(function):
    fused = kernels.fuse(function)
    return lambda x, by: fused(x, by, out=np.empty_like(function(x, by)))


# How a function is wrapped, and how its array is passed.
WAYS = {
    "eager": (lambda function: function, as_tensor),
    "jit": (nk.jit, as_tensor),
    "keyword": (by_keyword, as_tensor),
    "static": (lambda function: nk.jit(function, static=1), as_tensor),
    "fuse": (kernels.fuse, np.asarray),
    "out": (with_out, np.asarray),
}


def check(function, way, array, numbers):
    wrap, convert = WAYS[way]
    wrapped, x = wrap(function), convert(array)
    for _ in range(CALLS):
        wrapped(x, numbers[0])
    for number in numbers:
        try:
            expected = function(array, number)
        except OverflowError:
            with pytest.raises(OverflowError):
                wrapped(x, number)
        else:
            assert_matches(wrapped(x, number), expected, note=f"{way} {function.__name__} {array.dtype} {number!r}")


@pytest.mark.ranks(1, 3, 1)
@pytest.mark.filterwarnings("ignore::nkern.RetraceWarning")
@pytest.mark.parametrize("kind", NUMBERS)
def test_every_kind_of_number(kind):
    dtypes = ["float64", "float32", "int64"] if LONG else ["float64"]
    for dtype, way, function in itertools.product(dtypes, WAYS, [scaled, stepped]):
        if (kind, way) != ("0-d array", "static") and (LONG or function is scaled or way == "jit"):
            check(function, way, np.arange(1, 8).astype(dtype), NUMBERS[kind])


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize("kind", ["int", "float"])
def test_pythons_numbers_beside_other_dtypes(kind, dtype):
    for function in (scaled, stepped):
        check(function, "fuse", np.arange(1, 8).astype(dtype), NUMBERS[kind])


def test_a_subclass_of_float_is_static_or_refused():
    check(scaled, "eager", np.arange(7.0), [Rate(0.5), Rate(2)])
    check(scaled, "static", np.arange(7.0), [Rate(0.5), Rate(2)])
    with pytest.raises(nk.ArgumentTypeError, match="holds a Rate"):
        nk.jit(scaled)(nk.ones(2), Rate(2))


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64, float])
def test_the_kernels_own_numbers(kind, rng):
    g, x = rng.normal(size=(2, 3, 8))
    q = x.reshape(1, 1, 3, 8)
    calls = [
        lambda number: kernels.rms_norm(x, None, number),
        lambda number: kernels.rms_norm_backward(g, x, eps=number)[0],
        lambda number: kernels.layer_norm_backward(g, x, None, None, number)[0],
        lambda number: kernels.attention_backward(q, q, q, q, scale=number)[0],
    ]
    for call in calls if LONG else calls[:3]:
        expected, number = [call(2.0), call(3.0)], kind(2)
        for _ in range(CALLS):
            call(number)
        assert_matches(np.stack([call(number), call(kind(3))]), np.stack(expected))


@pytest.mark.parametrize("rate, step", [(np.float64(0.1), 1), (0.1, np.int64(1)), (np.float32(0.125), np.int32(1))])
def test_an_optimizers_numbers(rate, step, rng):
    ours = abs(rng.normal(size=(4, 9)))
    plain = ours.copy()
    for _ in range(CALLS):
        kernels.adamw(*ours, step, rate)
        kernels.adamw(*plain, int(step), float(rate))
    assert_matches(ours, plain, 1e-5)


def test_a_static_text_is_not_taken_for_a_keyword():
    choose = kernels.fuse(lambda x, which="a", b=None: x + (which == "b"), static="which")
    x = np.zeros(3)
    for _ in range(CALLS):
        choose(x, "b")
    assert (choose(x, "b")[0], choose(x, b=None)[0]) == (1, 0)


def test_an_empty_tuple_stays_one():
    def clear(x):
        x *= 0.5
        return ()

    fused, x = kernels.fuse(clear), np.ones(3)
    assert {fused(x) for _ in range(CALLS)} == {()} and x[0] == 0.5**CALLS


@pytest.mark.ranks
def test_ranks_outside_a_placement_still_hold_nothing():
    x = nk.ones(3, placement=nk.Placement("cpu", [0]))
    for function in (scaled, nk.jit(scaled)):
        results = [function(x, 2.0) for _ in range(CALLS)]
        assert {repr(result) for result in results} == {repr(results[0])}
        assert ("elsewhere" in repr(results[-1])) == (nk.rank() != 0)
