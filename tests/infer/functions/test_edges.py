"""Signed zeros, infinities, mixed integers and pending sums give NumPy's answers, on split tensors."""

import itertools
import operator

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def split(array):
    return nk.asarray(array, sbp=nk.S(0))


def assert_same_bits(found, expected):
    found = found.numpy()
    assert_matches(found, expected, 0)
    assert found.tobytes() == np.asarray(expected).tobytes(), (found, expected)


@pytest.fixture(params=[lambda f: f, nk.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


def test_a_pending_sum_is_scaled_once_it_is_reduced(wrap):
    ones, far = split(np.ones(7)), split(np.float32([1e30, -1e30, 0]))
    assert [float(y) for y in wrap(lambda x: (nk.mean(x), nk.std(x), nk.var(x)))(ones)] == [1, 0, 0]
    scalings = wrap(lambda x, by: (nk.sum(x) * 1e10, by * nk.sum(x), nk.sum(x) / 1e-10, (x @ nk.ones_like(x)) * by))
    assert [float(y) for y in scalings(far, 1e10)] == [0] * 4
    assert complex(wrap(lambda z: nk.mean(z))(split(np.full(7, 1 + 1j)))) == 1 + 1j
    # The weight's gradient is a pending sum, which the backward pass scales.
    assert float(wrap(nk.grad(lambda w, x: nk.sum(x * (w * 1e10))))(nk.ones((), nk.float32), far)) == 0


@pytest.mark.parametrize("dtype, count", [("float32", 100), ("float64", 1000)])
def test_a_zero_outweighs_a_part_of_a_product_that_overflows(dtype, count, wrap):
    x = np.arange(count, dtype=dtype)
    assert float(wrap(nk.prod)(split(x))) == 0
    assert np.isnan(float(wrap(nk.prod)(split(np.append(x, np.inf)))))


def test_a_mean_needs_no_permission_to_reduce():
    x = nk.disable_boxing(split(np.ones(7)))
    assert float(nk.mean(x)) == 1
    assert float(nk.grad(lambda w: nk.sum(x * nk.disable_boxing(w * 2)))(1.0)) == 14


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "complex128"])
def test_a_sort_keeps_equal_elements_in_their_order(dtype, rng):
    line = np.tile([0.0, -0.0, 1, -1], 20)
    lines = rng.choice([0.0, -0.0, 1, -2, np.nan, -np.nan][: 4 if dtype == "complex128" else 6], (70, 3))
    for array, axis in [(line, 0), (lines, 0), (lines.T, 1), (lines, 1)]:
        array = array.astype(dtype)
        rising = np.argsort(array, axis, stable=True)
        falling = array.shape[axis] - 1 - np.flip(np.argsort(np.flip(array, axis), axis, stable=True), axis)
        for descending, order in [(False, rising), (True, falling)]:
            found = nk.sort(split(array), axis=axis, descending=descending)
            assert_same_bits(found, np.take_along_axis(array, order, axis))


def test_signs_of_zeros_and_infinities(target):
    zeros = np.array([complex(x, y) for x in (0.0, -0.0) for y in (0.0, -0.0)])
    assert_same_bits(nk.sign(split(zeros)), np.sign(zeros))
    x = np.array([0.0, -0.0, np.inf, -np.inf, 4])
    for exponent in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        assert_matches(split(x) ** exponent, x**exponent, note=str(exponent))


@pytest.mark.parametrize("count", [6, 600])
def test_isin_is_exact_across_signs(count):
    signed = np.array([2**60 + 1, 2**60 + 2, -1, 5, -(2**63)])
    unsigned = np.array([2**64 - 1, 2**63, *range(2**60, 2**60 + 2 * count, 2)], np.uint64)
    for x, among in [(signed, unsigned), (unsigned[:5], np.tile(signed, count // 5))]:
        expected = np.array([item in among.tolist() for item in x.tolist()])
        assert_matches(nk.isin(split(x), split(among)), expected)
        assert_matches(nk.isin(split(x), split(among), invert=True), ~expected)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_integers_compare_with_python_integers_of_any_size(dtype, wrap):
    limits = np.iinfo(dtype)
    array = np.array([limits.min, 0, 1, limits.max - 1, limits.max], dtype)

    def results(x, number):
        return [compare(*pair) for compare in COMPARISONS for pair in ((x, number), (number, x))]

    compared, x = wrap(results), split(array)
    for number in (1, -1, 300, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63) - 1, 10**400):
        expected = np.array([results(item, number) for item in array.tolist()]).T
        assert_matches(nk.stack(compared(x, number)), expected, note=str(number))
        for side, compare in [("left", operator.lt), ("right", operator.le)]:
            assert int(nk.searchsorted(x, number, side)) == sum(compare(item, number) for item in array.tolist())
    assert_matches(wrap(lambda x: x < 2**64)(x), np.ones(5, bool))


def test_other_operands_promote_as_in_numpy(wrap):
    small, single = np.uint8([5, 2, 200, 7]), np.float32([0.1, 0.2, 0.3, 0.4])
    calls = [
        lambda xp, x: xp.diff(x, prepend=0),
        lambda xp, x: xp.diff(x, append=-1.5),
        lambda xp, x: xp.clip(x, np.int64(-300), np.int64(-200)),
        lambda xp, x: xp.clip(x, np.float64(0.15), None),
        lambda xp, x: xp.clip(x, 0, 300),
        lambda xp, x: xp.searchsorted(xp.sort(x), 0.1, "right"),
        lambda xp, x: xp.append(x, 2**63),
        lambda xp, x: (x > 3) ** 2,
    ]
    for array in (small, single):
        found = wrap(lambda x: [call(nk, x) for call in calls])(split(array))
        for index, call in enumerate(calls):
            assert_matches(found[index], call(np, array), note=f"{index} of {array.dtype}")


@pytest.mark.filterwarnings("error::nkern.GatherWarning")
def test_a_ufunc_leaves_the_masked_places_of_out(wrap):
    a, b, old = np.arange(1.0, 8), np.array([1.0, 0, 2, 0, 0, 4, 8]), np.arange(10.0, 17)

    def divided(a, b, out):
        assert np.divide(a, b, out=out, where=b != 0) is out
        return out

    expected = divided(a, b, old.copy())
    for first, second in itertools.product([a, split(a)], [b, split(b)]):
        assert_matches(wrap(divided)(first, second, split(old)), expected)
    gradient = wrap(nk.grad(lambda b: nk.sum(divided(a, b, nk.zeros_like(b)))))(split(b))
    assert_matches(gradient, np.divide(-a, b**2, out=np.zeros(7), where=b != 0))
    # The negative exponents are left out, so they are no error.
    exponents, out = split(np.array([2, -1, 3])), split(np.array([7, 7, 7]))
    assert np.power(2, exponents, out=out, where=exponents > 0).tolist() == [4, 7, 8]


@pytest.mark.filterwarnings("ignore::nkern.GatherWarning")
def test_numpys_functions_take_out_as_numpy_does():
    a, mask = np.array([[1.5, -8, 27], [64, 1e-9, 3]]), np.array([True, False, True])
    calls = [
        (lambda x, out: np.cbrt(x, out=out, where=mask), a.shape, float),
        (lambda x, out: np.add(x, 1, out, where=False), a.shape, float),
        (lambda x, out: np.add(x, 1, out, where=[1, 0, 1]), a.shape, float),
        (lambda x, out: np.einsum("ij,kj->ik", *[x.astype(np.int8)] * 2, out=out), (2, 2), float),
        (lambda x, out: np.add(x[0], 1, out=out, where=mask), a.shape, np.float32),
        (lambda x, out: np.add(x, 0.25, out=out, casting="unsafe"), a.shape, int),
        (lambda x, out: np.multiply.outer(x[:, 0], x[0], out=out, where=mask), a.shape, float),
        (lambda x, out: np.clip(x, 0, 2, out=out, where=mask), a.shape, float),
        (lambda x, out: np.clip(x, 0, 2, out, where=mask), a.shape, float),
        (lambda x, out: np.sum(x, axis=1, out=out, where=mask), (2,), float),
        (lambda x, out: np.add.reduce(x, out=out, where=mask), (3,), float),
        (lambda x, out: np.sum(x.astype(np.float32), axis=0, out=out), (3,), float),
        (lambda x, out: np.cumsum(x.astype(np.float32), 1, out=out), a.shape, float),
    ]
    for index, (call, shape, dtype) in enumerate(calls):
        old = np.full(shape, 9, dtype)
        out = split(old)
        assert call(split(a), out) is out
        assert_matches(out, call(a, old), note=str(index))
    with pytest.raises(nk.ShapeError, match="out has"):
        np.sum(split(a), out=nk.zeros(3))
    out = split(a)
    assert np.divmod(split(a), 2, out=(None, out))[1] is out
    assert_matches(out, a % 2)


def test_numpys_functions_have_numpys_meanings(rng):
    tall = (rng.normal(size=(10**6, 2)) * [1, 20]).astype(np.float32)
    x = split(tall)
    assert_matches(np.linalg.pinv(x) @ (x @ np.float32([3, 1])), np.float32([3, 1]), 1e-3)
    assert_matches(np.linalg.pinv(x, rtol=None)[:, :9], np.linalg.pinv(tall, rtol=None)[:, :9])
    small = np.int8([-128, 5, 3])
    assert_matches(np.fabs(split(small)), np.fabs(small))
    for found, expected in zip(np.divmod(np.int64(7), split(small)), np.divmod(np.int64(7), small), strict=True):
        assert_matches(found, expected)
