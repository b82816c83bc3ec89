"""Gradients whose plain formulas overflow, underflow or cancel, and `interp` at special values."""

import itertools
import math

import numpy as np
import pytest
from layouts import LONG
from singular_points import TURN

import nkern as nk

pytestmark = [pytest.mark.ranks(1, 1, 3), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

inf, nan = np.inf, np.nan
f32, f64 = np.float32, np.float64


@pytest.fixture(params=["numpy", pytest.param("compiled", marks=pytest.mark.long)], autouse=True)
def each_target(request, setting):
    if nk.world_size() > (2 if request.param == "compiled" else 3):
        pytest.skip("more ranks would only add empty shards")
    setting("NKERN_TARGET", request.param)


def assert_gradient(f, x, expected):
    for gradient in (nk.grad(f), nk.jit(nk.grad(f))):
        found = gradient(nk.asarray(x, sbp=nk.S(0))).numpy()
        assert found.dtype == x.dtype
        np.testing.assert_allclose(found, expected, 1e-5 if x.dtype == f32 else 1e-10, equal_nan=False)


@pytest.mark.parametrize("dtype, size", [(f32, 10), (f64, 1e10)])
def test_det_whose_partial_products_overflow(dtype, size):
    values = np.array([size, 1 / size] * 45, dtype)
    assert_gradient(nk.linalg.det, np.diag(values), np.diag(1 / values))


def test_det_of_rows_of_very_different_sizes():
    rows = np.array([[1e150], [1], [1e-150]])
    assert_gradient(nk.linalg.det, rows * TURN, np.linalg.det(TURN) * TURN / rows)


def test_det_that_itself_underflows():
    assert_gradient(nk.linalg.det, np.eye(2, dtype=f32) * f32(1e-30), np.eye(2) * 1e-30)


def test_det_of_nan_spoils_only_its_own_matrix():
    found = nk.grad(lambda a: nk.sum(nk.linalg.det(a)))(np.stack([np.eye(2), np.full((2, 2), nan)])).numpy()
    np.testing.assert_allclose(found, [np.eye(2), np.full((2, 2), nan)], atol=1e-15)


@pytest.mark.parametrize(
    "f, x, expected",
    [
        (nk.prod, f32([1e-30, 1e-30]), [1e-30, 1e-30]),
        (nk.prod, f64([1e200, 1e200]), [1e200, 1e200]),
        (nk.prod, f32([1e30, 1e30, 1e-30, 1e-30]), [1e-30, 1e-30, 1e30, 1e30]),
        (nk.prod, f64([inf, 2]), [2, inf]),
        (nk.prod, f64([5, 0, 1e200, 1e200]), [0, inf, 0, 0]),
        (lambda x: nk.cumprod(x)[-1], f32([1e-30, 1e-30, 1e30]), [1, 1, 0]),
        (lambda x: nk.cumprod(x)[-1], f64([1e-200, 1e-200, 1e200]), [1, 1, 0]),
        (lambda x: nk.cumprod(x)[1], f64([2, 3, nan, inf]), [3, 2, 0, 0]),
        (lambda x: x[0] / x[1], f32([1e-30, 1e-25]), [1e25, -1e20]),
        (lambda x: x[0] / x[1], f32([1e30, 1e25]), [1e-25, -1e-20]),
        (lambda x: nk.atan2(x[0], x[1]), f32([3e-30, 4e-30]), [1.6e29, -1.2e29]),
        (lambda x: nk.atan2(x[0], x[1]), f32([3e30, 4e30]), [1.6e-31, -1.2e-31]),
        (lambda x: nk.logaddexp(x[0], x[1]), f64([0, -50]), [1, math.exp(-50)]),
        (lambda x: nk.sum(nk.acosh(x)), f32([1e30]), [1e-30]),
        (lambda x: nk.sum(x**0.0), f64([0, 5e-324, inf, nan]), [0, 0, 0, 0]),
        (lambda x: nk.sum(nk.nn.logsumexp(x)), f64([[-inf, -inf], [0, -inf]]), [[0, 0], [1, 0]]),
        (lambda y: nk.interp(0.25, [0, 1, 2], y), f64([inf, 4, nan]), [0.75, 0.25, 0]),
        (lambda x: nk.sum(nk.interp(x, [0, 1, 2], [inf, 4, 6])), f64([-inf, -1, 1.5, 3, inf]), [0, 0, 2, 0, 0]),
    ],
)
def test_known_gradients(f, x, expected):
    assert_gradient(f, x, expected)


@pytest.mark.parametrize("order", [2, 3, -1.5])
@pytest.mark.parametrize("dtype, size", [(f32, 1e30), (f32, 1e-30), (f64, 1e300), (f64, 1e-160), (f64, 1e-300)])
def test_a_norms_gradient_does_not_depend_on_the_scale(order, dtype, size):
    x = np.array([3.0, -4.0])
    expected = np.sign(x) * (abs(x) / np.linalg.norm(x, order)) ** (order - 1)
    assert_gradient(lambda x: nk.linalg.norm(x, order), (x * size).astype(dtype), expected)


@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_singular_vectors_of_a_huge_or_tiny_matrix(size):
    def f(a):
        return nk.linalg.svd(a).U[0, 0] ** 2

    a = TURN * [3, 2, 1] @ TURN
    assert_gradient(f, f32(a * size), nk.grad(f)(a).numpy() / size)


def test_vectors_of_equal_eigenvalues_give_nan_only_if_they_are_used():
    def rebuilt(a):
        values, vectors = nk.linalg.eigh(a)
        return (vectors * values @ vectors.T)[0, 1]

    assert np.isnan(nk.grad(rebuilt)(np.eye(2)).numpy()).any()
    expected = [[0, 0, 0.25], [0, 0, 0], [0.25, 0, 0]]
    assert_gradient(lambda a: (v := nk.linalg.eigh(a)[1])[0, 2] * v[2, 2], np.diag([1.0, 1, 3]), expected)


def test_third_derivatives():
    def along(f, direction, *others):
        def slope(x):
            return nk.sum(nk.grad(f)(x) * direction)

        return along(slope, *others) if others else nk.jit(nk.grad(slope))

    first, second, third = np.eye(3)
    for product in (nk.prod, lambda x: nk.cumprod(x)[-1]):
        np.testing.assert_array_equal(along(product, first, second)(np.zeros(3)).numpy(), third)
    found = along(nk.linalg.det, np.diag(first), np.diag(second))(np.eye(3))
    np.testing.assert_allclose(found.numpy(), np.diag(third), atol=1e-14)


KNOTS = [[0, 1, 2], [0, 1, 1], [0, 0, 1], [-inf, 0, inf], [0, 1, nan], [-1e308, 1e308, inf], [1], [inf, inf]]


@pytest.mark.parametrize("knots", KNOTS, ids=str)
def test_interp_has_numpys_special_values(knots):
    x = np.array([-inf, -1, 0, 0.5, 1, 1.5, 2, 3, inf, nan])
    lines = list(itertools.product([4.0, -0.0, inf, -inf, nan], repeat=len(knots)))[
        :: 1 if LONG and nk.world_size() == 1 else 11
    ]
    for values in [*lines, [complex(inf, 1), complex(2, -inf), 3][: len(knots)]]:
        for ends in ((), (7.0, nan)):
            found = nk.interp(nk.asarray(x, sbp=nk.S(0)), f64(knots), np.array(values), *ends).numpy()
            expected = np.interp(x, knots, values, *ends)
            np.testing.assert_allclose(found.view(float), expected.view(float), 1e-15, err_msg=f"{values} {ends}")
