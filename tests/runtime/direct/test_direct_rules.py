"""A call that needs no plan means what the planned call does, for every dtype."""

import itertools
import operator

import numpy as np
import pytest
from layouts import forget_programs

import nkern as nk
from nkern.infer.functions.arithmetic import ELEMENTWISE
from nkern.runtime import dispatch
from nkern.runtime.direct.rules import RULES

pytestmark = pytest.mark.cpu
DTYPES = ["bool", "int8", "uint64", "int64", "float32", "float64", "complex64"]
NUMBERS = [True, 3, -2, 300, 0.5, 2j]
OF_EACH = [name for name in RULES if name in ELEMENTWISE and name != "clip"]
BINARY = [name for name in OF_EACH if len(ELEMENTWISE[name].operands) == 2]
OF_ONE = [
    *(getattr(nk, name) for name in OF_EACH if name not in BINARY),
    *(lambda x, n=n: x**n for n in (-2, -1, -0.5, 0.5, 1, 2, 2.0, 3, 4)),
    *(nk.sum, nk.prod, nk.mean, nk.var, nk.std, nk.max, nk.min, nk.any, nk.all, nk.argmax, nk.count_nonzero),
    *(nk.cumsum, nk.linalg.norm, nk.sort, nk.argsort, nk.diff, nk.ones_like, nk.copy, operator.neg, operator.invert),
    lambda x: x.sum(axis=0, keepdims=True),
    lambda x: x.mean(axis=-1),
    lambda x: x.var(axis=0, ddof=1),
    lambda x: x.argmin(axis=1),
    lambda x: x.astype("float32"),
    lambda x: x.flatten(),
    lambda x: x @ x.T,
    lambda x: nk.roll(x, -1, 1),
    lambda x: nk.roll(x, (1, 2), (0, 1)),
    lambda x: nk.clip(x, -1, 2.5),
    lambda x: nk.where(x != 0, x, 300),
    lambda x: nk.outer(x, x),
    lambda x: nk.dot(x, x[0]),
    lambda x: nk.concat([x, x], axis=1),
    lambda x: nk.stack([x, x], axis=-1),
]


def sample(dtype):
    if np.dtype(dtype).kind == "c":
        return np.array([[1 + 2j, 0, -3j], [7 + 1j, 2, -1.5]], dtype)
    values = [[1.5, 0, -3], [np.inf, 2, np.nan]] if np.dtype(dtype).kind == "f" else [[1, 0, -3], [100, 2, 5]]
    return np.array(values).astype(dtype)


def outcome(function, operands):
    try:
        result = function(*(nk.asarray(x) if isinstance(x, np.ndarray) else x for x in operands))
    except (nk.Error, TypeError) as error:
        return type(error)
    return result.numpy()


def assert_as_planned(function, cases):
    found = [outcome(function, operands) for operands in cases]
    # No direct call takes a tensor that has this mark.
    planned = lambda *operands: function(*(nk.disable_boxing(x) if nk.Tensor is type(x) else x for x in operands))  # noqa: E731
    for operands, ours in zip(cases, found, strict=True):
        expected = outcome(planned, operands)
        if isinstance(expected, type) or isinstance(ours, type):
            assert ours is expected, operands
        else:
            np.testing.assert_allclose(ours, expected, rtol=1e-6, strict=True, err_msg=str(operands))


@pytest.mark.parametrize("function", OF_ONE)
def test_a_function_of_one_operand(function):
    cases = [(sample(dtype),) for dtype in DTYPES]
    assert_as_planned(function, [*cases, (np.array(2.5),), (np.zeros((2, 0)),)])


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_operands(name):
    pairs = itertools.combinations_with_replacement(DTYPES[1:], 2)
    cases = [(sample(a), sample(b)[0]) for a, b in [("bool", "bool"), *pairs]][::2]
    cases += [(sample(dtype), number) for dtype, number in itertools.product(DTYPES, NUMBERS)][::5]
    assert_as_planned(getattr(nk, name), cases)


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "iand"])
def test_an_operator_in_place(name):
    cases = [(sample(a), sample(b)[1]) for a, b in itertools.product(DTYPES, repeat=2)][::3]
    cases += [(sample(dtype), number) for dtype, number in itertools.product(DTYPES, NUMBERS)][::5]
    assert_as_planned(getattr(operator, name), cases)


def test_a_real_factor_scales_each_part():
    z = nk.asarray([[complex(np.inf, 1)], [2j]])
    assert (z * 2).tolist() == [[complex(np.inf, 2)], [4j]]
    assert (z / nk.asarray([1.0, 2.0]))[0].tolist() == [complex(np.inf, 1), complex(np.inf, 0.5)]


EXACT = [name for name in OF_EACH if any(x.is_exact(1.0, 1.0) for x in RULES[name].values()) and name != "pow"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("subtract", "divide") else pytest.mark.long) for x in EXACT]
)
def test_a_kernel_that_may_take_over_gives_the_same_bits(name):
    declared = ELEMENTWISE[name]
    rule = RULES[name][declared.body]
    x = np.array([0.0, -0.0, 1 / 3, -7.0, 1e-310, 1e30, np.inf])
    z = np.stack(np.broadcast_arrays(x[:, None], x), -1).reshape(-1).view(complex).reshape(-1, 1)
    columns = [x[:, None], x[:5, None].astype("float32"), x[:4, None].astype("int16"), z]
    cases = [(a,) for a in columns] if len(declared.operands) == 1 else itertools.product(columns, [x, 0.1, -3])
    for operands in [*cases, (x, z)[: len(declared.operands)]]:
        try:
            with np.errstate(all="ignore"):
                expected = rule.form(*operands)
        except TypeError:
            continue
        if expected is not None and rule.is_exact(*operands):
            found = dispatch.call_on_arrays(name, declared.apply, operands, None)
            assert found.dtype == expected.dtype
            for part in (np.real, np.imag):
                np.testing.assert_array_equal(part(found), part(expected))
                assert (np.signbit(part(found)) == np.signbit(part(expected)))[~np.isnan(part(found))].all(), operands


def test_a_kernel_takes_over_a_repeated_call_and_changes_no_bit(setting):
    setting("NKERN_TARGET", "")
    a = np.random.default_rng(0).standard_normal((300, 300))
    x = nk.asarray(a)
    expected = a[1:, 1:] / a[:-1, :-1] * a[0, 0]
    for _ in range(80):
        assert np.array_equal((x[1:, 1:] / x[:-1, :-1] * x[0, 0]).numpy(), expected)
    assert len(dispatch.kernel_cache.programs) == 2
    assert not dispatch.eager_cache.programs
    forget_programs()
