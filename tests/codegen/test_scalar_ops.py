"""Every scalar op beside NumPy, on special values, at each vector width."""

import itertools
import math

import mpmath
import numpy as np
import pytest

import nkern as nk
from nkern import kernels
from nkern.infer.job import arithmetic

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edge_values(dtype):
    if dtype == nk.bool:
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 64, limits.max, limits.max - 1, -1, -2, -7, limits.min, limits.min + 1]
        return np.array([value for value in values if value >= limits.min], dtype)
    limits = np.finfo(np.float32 if dtype == nk.bfloat16 else dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 100, limits.max, np.inf, np.nan]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)


def assert_same(found, expected, note, ulps=0):
    assert found.dtype == expected.dtype, note
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, note)
        return
    unit = 2.0**-7 if found.dtype == nk.bfloat16 else np.finfo(found.dtype).eps
    least = 0 if found.dtype == nk.bfloat16 else np.finfo(found.dtype).smallest_subnormal
    found, expected = found.astype(float), expected.astype(float)
    np.testing.assert_allclose(found, expected, ulps * float(unit), ulps * float(least), err_msg=note)
    # Which of two zeros is the larger differs between NumPy's own builds.
    if "imum" not in note:
        np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]), note)


ROUNDED = {"exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "pow"}


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"])
def test_ops_match_numpy(dtype, target):
    values = edge_values(np.dtype(dtype))
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    for name in {**arithmetic.UNARY, **arithmetic.BINARY}.keys() - {"erf", "reciprocal"}:
        operands = [a] if name in arithmetic.UNARY else [a, abs(b) % 70 if name == "pow" and b.dtype.kind == "i" else b]
        try:
            expected = getattr(np, name)(*operands)
        except TypeError:
            if name not in ("positive", "sign"):
                with pytest.raises(nk.DTypeError):
                    getattr(nk, name)(*operands)
            continue
        if (name, dtype) != ("round", "bool"):
            assert_same(getattr(nk, name)(*operands).numpy(), expected, name, 4 * (name in ROUNDED))


def test_every_cast_matches_numpy(target):
    dtypes = [nk.bool, nk.int8, nk.uint8, nk.int32, nk.uint64, nk.float16, nk.bfloat16, nk.float32, nk.float64]
    for old, new in itertools.product(dtypes, dtypes):
        x = edge_values(old)
        if old.kind not in "biu" and new.kind in "iu":
            x = x[(x.astype(float) > -1) & (x.astype(float) < 127)]
        assert_same(nk.astype(x, new).numpy(), x.astype(new), f"{old} to {new}")


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves_convert_exactly(name, width, rng):
    dtype = getattr(nk, name)
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    assert_same(nk.astype(every, nk.float32).numpy(), wide, "widening")
    ties = wide[:-1] / 2 + wide[1:] / 2
    samples = np.concatenate(
        [wide, ties, np.nextafter(ties, np.inf), rng.integers(0, 2**32, 50000, np.uint32).view("f")]
    )
    assert_same(nk.astype(samples, dtype).numpy(), samples.astype(dtype), "rounding")
    just_above = ties.astype(float) * (1 + 2.0**-40)
    assert_same(nk.astype(just_above, nk.float16).numpy(), just_above.astype(np.float16), "rounding once")
    assert_same((nk.asarray(every) * every[::-1] + every).numpy(), every * every[::-1] + every, "arithmetic")


def samples(name, dtype, rng, count):
    limits = np.finfo(dtype)
    anywhere = np.exp(rng.uniform(math.log(limits.smallest_subnormal), math.log(limits.max), count))
    if name == "log":
        return np.concatenate([anywhere, rng.uniform(0.5, 2, count), 1 + rng.normal(0, 1e-4, count)]).astype(dtype)
    reach = (math.log(limits.smallest_subnormal), math.log(limits.max) - 1e-4) if name == "exp" else (-20, 20)
    small = anywhere[anywhere < 1]
    return np.concatenate([small, -small, rng.uniform(*reach, count), rng.normal(0, 1, 2 * count)]).astype(dtype)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
def test_polynomials_are_within_4_ulp(name, width, rng):
    function = kernels.fuse(getattr(nk, name))
    x = samples(name, np.float32, rng, 100000)
    exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(x.astype(float))
    assert np.max(abs(function(x) - exact) / np.spacing(abs(exact).astype(np.float32))) < 4
    x = samples(name, np.float64, rng, 1500)
    with mpmath.workprec(120):
        pairs = [
            (found, getattr(mpmath, name)(value)) for found, value in zip(function(x).tolist(), x.tolist(), strict=True)
        ]
        assert max(abs(found - exact) / math.ulp(float(exact)) for found, exact in pairs) < 4
    for dtype in (nk.float32, nk.float64):
        x = edge_values(dtype)
        expected = np.vectorize(math.erf)(x).astype(dtype) if name == "erf" else getattr(np, name)(x)
        assert_same(function(x), expected, name, 4)


def test_gelu_is_as_accurate_as_its_formula(width, rng):
    x = np.concatenate([samples("erf", np.float32, rng, 100000), edge_values(nk.float32)])
    x = x[~(abs(x) < 1e-30)]
    exact = x * np.vectorize(math.erfc)(x.astype(float) / -math.sqrt(2)) / 2
    np.testing.assert_allclose(kernels.gelu(x).astype(float) / x, exact / x, 0, 2e-7)
    assert kernels.gelu(np.float32([-1e30, -0.0, 1e30, np.inf])).tolist() == [0, 0, np.float32(1e30), np.inf]


@pytest.mark.cpu
def test_promotion_and_weak_scalars_match_numpy():
    dtypes = [nk.bool, nk.int8, nk.uint8, nk.int64, nk.uint64, nk.float16, nk.float32]
    others = [True, 2, 2.0, 0.5, -1.0, np.float64(2), np.int16(2), *(np.ones(2, dtype) for dtype in dtypes)]
    for dtype, other in itertools.product(dtypes, others):
        x = np.ones(2, dtype)
        for operation in (lambda a, b: a * b, lambda a, b: b / a, lambda a, b: a < b, lambda a, b: b**a):
            assert_same(operation(nk.asarray(x), other).numpy(), operation(x, other), f"{dtype} with {other!r}")
        assert (nk.asarray(x) ** other).dtype == np.pow(x, other).dtype
    half = nk.ones(2, nk.bfloat16)
    found = [(half + other).dtype for other in (2.0, np.int8(1), np.float16(1), np.int32(1))]
    assert found == [nk.bfloat16, nk.bfloat16, nk.float32, nk.float64]


def test_integers_compare_exactly():
    big = np.array([2**63, 2**63 - 1, 0], np.uint64)
    signed = np.array([-1, 2**63 - 2, 0])
    for name in ("less", "greater_equal", "equal", "not_equal"):
        for a, b in [(big, signed), (signed, big), (big, -1), (-1, big), (big, 2**63), (signed.astype(np.int8), 300)]:
            np.testing.assert_array_equal(getattr(nk, name)(a, b).numpy(), getattr(np, name)(a, b))
