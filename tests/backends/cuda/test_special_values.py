"""The routines that go through CuPy give NumPy's values at tiny, huge, zero, infinite and NaN operands."""

import numpy as np
import pytest

import nkern as nk
from nkern.infer.primitives.scalar_ops import holomorphic_names

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

UNARY = sorted(holomorphic_names() - {"divide", "pow"})
# Between them, these and the powers call every function of ours that corrects CuPy's.
SHORT = ["log1p", "expm1", "log2", "asin", "sqrt", "cos", "acosh", "sin", "tan"]


def paired(names):
    """Give each function in both dtypes. The short run takes some in one, by turns."""
    for name in names:
        for at, dtype in enumerate([np.complex128, np.complex64]):
            is_short = name in SHORT[at::2]
            yield pytest.param(name, dtype, marks=() if is_short else pytest.mark.long)


def grid(sizes, dtype):
    """Return every complex number whose parts are NaN, or have one of these sizes."""
    parts = np.array([*sizes, *np.negative(sizes), np.nan], np.finfo(dtype).dtype)
    z = np.empty((parts.size, parts.size), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def special(dtype):
    info = np.finfo(dtype)
    overflowing = np.log(info.max)
    tiny = [0.0, info.smallest_subnormal, info.tiny / 3, info.tiny, info.tiny**0.6, 1e-20, 1e-8, 1e-3]
    ordinary = [0.5, 0.6, 0.8, 1, 1 + info.eps, np.pi / 2, 2, 30, overflowing + 0.1, overflowing + 10]
    return grid([*tiny, *ordinary, 1e20, info.max**0.6, info.max / 3, info.max, np.inf], dtype)


def on_gpu(function, *operands):
    return function(*(nk.asarray(x, placement="cuda") for x in operands)).numpy()


def assert_numpys(found, expected, operands, ulps=8, slack=0, is_signed=True):
    """Each part is NumPy's but for rounding, or within `slack`. Where it `is_signed`, a zero has NumPy's sign."""
    assert found.dtype == expected.dtype
    info = np.finfo(found.dtype)
    is_right = np.ones(found.shape, bool)
    for a, b in [(found.real, expected.real), (found.imag, expected.imag)]:
        is_right &= np.isclose(a, b, ulps * info.eps, 2 * info.smallest_subnormal + slack, equal_nan=True)
        is_right &= (np.signbit(a) == np.signbit(b)) | (a != 0) | (b != 0) | np.logical_not(is_signed)
    columns = [x[~is_right] for x in np.broadcast_arrays(*operands, found, expected)]
    assert is_right.all(), f"{len(columns[0])} differ. Operands, ours and NumPy's:\n{np.stack(columns, 1)[:12]}"


@pytest.mark.parametrize("name, dtype", list(paired(UNARY)))
def test_functions_of_one_complex_number(name, dtype):
    z = special(dtype)
    expected = getattr(np, name)(z)
    if name == "expm1":
        # Here nkern follows the Array API standard, on a CPU too.
        expected = np.where(np.isfinite(z), expected, np.exp(z) - 1)
    # Its real part is a difference, in which the last bit of a term can be all that is left.
    term = np.minimum(z.imag**2, 2) if name == "expm1" else 0
    slack = 4 * np.finfo(dtype).eps * np.nan_to_num(term)
    assert_numpys(on_gpu(getattr(nk, name), z), expected, [z], slack=slack)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_quotients_have_numpys_bits(dtype):
    info = np.finfo(dtype)
    z = grid([0.0, info.tiny / 3, info.tiny**0.6, 1, 3, info.max**0.6, info.max, np.inf], dtype)
    assert_numpys(on_gpu(nk.divide, z[:, None], z), z[:, None] / z, [z[:, None], z], ulps=1)
    assert_numpys(on_gpu(lambda x: 1 / x, z), 1 / z, [z], ulps=1)


@pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.complex128, marks=pytest.mark.long)])
def test_powers(dtype):
    info = np.finfo(dtype)
    bases = grid([0.0, info.tiny / 3, 1e-8, 1, 3, info.max, np.inf], dtype)[:, None]
    exponents = np.append(grid([0.0, info.tiny, 0.5, 1, np.inf], dtype), np.array([2, 3, 4, -2, -7, 99, 100.3], dtype))
    expected = np.pow(bases, exponents)
    # The last bit of the logarithm is an error in the result's angle, and in the logarithm of its size.
    error = np.nan_to_num(abs(exponents * np.log(bases.astype(complex))), posinf=0)
    size = np.minimum(abs(expected), info.max)
    slack = np.nan_to_num(4 * info.eps * error * size, posinf=0)
    # That error can turn the sign of a zero, and C leaves it open if the angle is NaN.
    is_signed = np.isfinite(exponents * np.log(bases)) & ((slack == 0) | (bases.imag == 0))
    assert_numpys(on_gpu(nk.pow, bases, exponents), expected, [bases, exponents], slack=slack, is_signed=is_signed)


@pytest.mark.parametrize("dtype", [np.complex64, pytest.param(np.complex128, marks=pytest.mark.long)])
def test_sizes_and_angles(dtype):
    z = special(dtype)
    for name in ("abs", "angle"):
        assert_numpys(on_gpu(getattr(nk, name), z), getattr(np, name)(z), [z])


SUBNORMAL = {
    "cumprod": lambda x: nk.cumprod(nk.concatenate([x[:1], nk.ones_like(x) * 2])),
    "cumsum": lambda x: nk.cumsum(x),
    "sort": nk.sort,
    "searchsorted": lambda x: nk.searchsorted(nk.sort(x), x),
    "nonzero": lambda x: nk.nonzero(x)[0],
    "take": lambda x: x[x != 0],
    "prod": lambda x: nk.prod(nk.stack([x, nk.ones_like(x) * 2]), axis=0),
    "cumprod's gradient": nk.grad(lambda x: nk.real(nk.sum(nk.cumprod(x)))),
    "repeat's gradient": lambda x: nk.grad(lambda y: nk.real(nk.sum(nk.repeat(y, [2, 0, 1, 1]) * x)))(x),
}


@pytest.mark.parametrize(
    "dtype", [nk.float32, *(pytest.param(x, marks=pytest.mark.long) for x in (nk.bfloat16, nk.complex64))]
)
@pytest.mark.parametrize("name", SUBNORMAL)
def test_subnormal_numbers_are_kept(name, dtype):
    x = (np.array([2, 1, 4, 3]) * 2.0**-131).astype(dtype)
    found, expected = (SUBNORMAL[name](nk.asarray(x, placement=device)).numpy() for device in ("cuda", "cpu"))
    assert expected.any()
    assert found.tobytes() == expected.tobytes(), (found, expected)
