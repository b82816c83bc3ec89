"""Every scalar op beside NumPy, on special values, at each vector width."""

import functools
import itertools
import math

import mpmath
import numpy as np
import pytest
from layouts import DEVICE, also_direct, at_each_width, long
from scipy import special

import nkern as nk
from nkern import kernels
from nkern.infer.functions import arithmetic
from nkern.infer.ir.scalar import SCALAR_OPS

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


def together(function, *arguments):
    """On a GPU, each compilation is expensive, and the kernels of one job share one."""
    return (nk.jit(function) if DEVICE == "cuda" else function)(*arguments)


def applied(calls):
    """Return the result of each function that is named, given its operands."""
    results = together(lambda calls: {name: getattr(nk, name)(*x) for name, x in calls.items()}, calls)
    return {name: x.numpy() for name, x in results.items()}


def is_unary(name):
    return len(arithmetic.ELEMENTWISE[name].operands) == 1


ROUNDED = {"exp", "expm1", "log", "log1p", "log2", "log10", "pow", "hypot", "atan2", "logaddexp", "angle"}
ROUNDED |= {"deg2rad", "rad2deg"}
ROUNDED |= {form.format(name) for name in ("sin", "cos", "tan") for form in ("{}", "a{}", "{}h", "a{}h")}


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", *long("uint16", "int64", "float16", "float64")])
@also_direct
def test_ops_match_numpy(dtype, target):
    values = edge_values(np.dtype(dtype))
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    names = arithmetic.ELEMENTWISE.keys() - {"erf", "reciprocal", "clip"}
    if target == "compiled" and dtype != "float16":
        # These are a cast and then a float's code, which has its own test.
        names -= ROUNDED & SCALAR_OPS.keys() - {"exp", "atan2", "pow"}
    # Between two float16 zeros NumPy's nextafter stays, and the standard's moves. It has a test of its own.
    names -= {"nextafter"} if dtype == "float16" else set()
    calls, expected = {}, {}
    # NumPy's dtypes for these of a bool are accidents.
    for name in sorted(names - {"round", "angle", "conj"} if dtype == "bool" else names):
        operands = [a] if is_unary(name) else [a, abs(b) % 70 if name == "pow" and b.dtype.kind == "i" else b]
        try:
            expected[name], calls[name] = getattr(np, name)(*operands), operands
        except TypeError:
            if name not in ("positive", "sign"):
                with pytest.raises(nk.DTypeError):
                    getattr(nk, name)(*operands)
    for name, found in applied(calls).items():
        # logaddexp is a sum that cancels near zero, in NumPy too.
        assert_same(found, expected[name], name, 32 if name == "logaddexp" else 4 * (name in ROUNDED))


@also_direct
def test_every_cast_matches_numpy(target):
    dtypes = [nk.bool, nk.int8, nk.uint8, nk.int32, nk.uint64, nk.float16, nk.bfloat16, nk.float32, nk.float64]
    for old in dtypes:
        x = edge_values(old)
        fitting = x if old.kind in "biu" else x[(x.astype(float) > -1) & (x.astype(float) < 127)]
        operands = [fitting if new.kind in "iu" else x for new in dtypes]
        results = together(lambda operands: list(map(nk.astype, operands, dtypes)), operands)
        for x, new, found in zip(operands, dtypes, results, strict=True):
            assert_same(found.numpy(), x.astype(new), f"{old} to {new}")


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


def samples(name, dtype, count):
    """Return operands from everywhere, and more from where the function's reductions and branches are."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    least, most = math.log(limits.smallest_subnormal), math.log(limits.max)
    parts = [
        np.exp(rng.uniform(least, most, count)),
        2 ** rng.uniform(-30, 64, count),
        rng.uniform(0, 1, count),
        rng.uniform(0, 6, 2 * count),
        rng.uniform(0, -least, count),
        1 + rng.normal(0, 1, count) * 2 ** rng.uniform(-limits.nmant, 0, count),
        np.round(2 ** rng.uniform(0, 42, count)) * (math.pi / 2),
    ]
    x = (np.concatenate(parts) * rng.choice([-1, 1], 8 * count)).astype(dtype)
    if is_unary(name):
        return [x]
    near = rng.uniform(least, most, len(x)) / np.log(abs(x)) if name == "pow" else x * rng.normal(0, 9, len(x))
    return [x, np.choose(rng.integers(0, 3, len(x)), [rng.permutation(x), near, np.round(near)]).astype(dtype)]


def with_edges(operands):
    edges = np.meshgrid(*[edge_values(operands[0].dtype)] * len(operands))
    return [np.concatenate([edge.ravel(), x]) for edge, x in zip(edges, operands, strict=True)]


@functools.cache
def exact_values(name, dtype):
    """Return operands, and the function of them as a float64 and what that leaves out."""
    operands = with_edges(samples(name, dtype, 100 if DEVICE == "cuda" else 20000 if dtype == nk.float32 else 300))
    rounded = (special.erf if name == "erf" else getattr(np, name))(*(x.astype(float) for x in operands))
    rest = np.zeros_like(rounded)
    function = getattr(mpmath, {"pow": "power", "log2": "log"}.get(name, name))
    with mpmath.workprec(120):
        for at in np.flatnonzero(np.isfinite([rounded, *operands]).all(0) & (rounded != 0) & (dtype == nk.float64)):
            arguments = [float(x[at]) for x in operands]
            if 0 not in arguments:
                rest[at] = function(*arguments, *[2] * (name == "log2")) - rounded[at]
    return operands, rounded, rest


@at_each_width([nk.float32, nk.float64])
def test_functions_are_within_4_ulp(dtype, width):
    names = sorted({*ROUNDED, "erf"} & SCALAR_OPS.keys())
    for name, found in applied({name: exact_values(name, dtype)[0] for name in names}).items():
        _, rounded, rest = exact_values(name, dtype)
        expected = rounded.astype(dtype)
        is_special = ~np.isfinite(expected) | (rounded == 0)
        assert_same(found[is_special], expected[is_special], name)
        unit = np.spacing(np.minimum(abs(expected), np.finfo(dtype).max * dtype.type(0.75)))
        assert np.max((abs(found - rounded - rest) / unit)[~is_special]) < 4, name


@at_each_width([nk.float32, nk.float64])
def test_exact_functions_are_exact(dtype, width):
    operands = with_edges(samples("remainder", dtype, 100 if DEVICE == "cuda" else 5000))
    for name, found in applied(dict.fromkeys(("remainder", "floor_divide", "nextafter"), operands)).items():
        assert_same(found, getattr(np, name)(*operands), name)


@pytest.mark.cpu
@at_each_width([nk.float32, nk.float64])
def test_whole_powers_and_their_logarithms_are_exact(dtype, width):
    limit = 2 ** np.finfo(dtype).nmant
    cases = [(base, n, base**n) for base in range(-200, 200) for n in range(64) if abs(base**n) < limit]
    base, n, power = np.array(cases, dtype).T.copy()
    assert_same(nk.pow(base, n).numpy(), power, "pow")
    n = np.arange(-37, 39, dtype=dtype)
    assert_same(nk.log2(np.exp2(n)).numpy(), n, "log2")
    assert_same(nk.log10(np.array([f"1e{k:.0f}" for k in n], dtype)).numpy(), n, "log10")


@pytest.mark.cpu
def test_a_rare_operand_changes_no_other_lane(compiled, rng):
    x = rng.uniform(0, 9, 200).astype(np.float32)
    mixed = np.where(np.arange(200) % 7, x, -1e30)
    for function in (nk.sin, lambda x: nk.pow(x, x)):
        np.testing.assert_array_equal(function(mixed).numpy()[mixed > 0], function(x).numpy()[mixed > 0])
    # An operand that is the same all along a row has one lane.
    assert_same(
        kernels.fuse(lambda a, b: nk.sin(a) * b)(mixed[:, None], x[:9]), np.sin(mixed[:, None]) * x[:9], "sin", 4
    )


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_divide_exactly(dtype, compiled, rng):
    """A divisor that is the same along a row has code of its own. Rounding would first show beside its multiples."""
    limits = np.iinfo(dtype)
    anywhere = rng.integers(limits.min, limits.max, (2, 400), dtype) >> rng.integers(0, limits.bits, (2, 400), dtype)
    a, b = (np.concatenate([edge_values(np.dtype(dtype)), x]) for x in anywhere)
    multiples = a // b[:, None] * b[:, None]
    a, b = np.hstack([a + 0 * multiples, multiples, multiples - 1]), b[:, None]
    both = kernels.fuse(lambda a, b: a // b * 3 ^ a % b)
    for divisors in (b, b + 0 * a):
        assert_same(both(a, divisors), a // b * 3 ^ a % b, dtype)


def test_gelu_is_as_accurate_as_its_formula(width):
    x = np.concatenate([*samples("erf", np.float32, 1000 if DEVICE == "cuda" else 50000), edge_values(nk.float32)])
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
        assert (nk.asarray(x) ** other).dtype == (x**other).dtype
    half = nk.ones(2, nk.bfloat16)
    found = [(half + other).dtype for other in (2.0, np.int8(1), np.float16(1), np.int32(1))]
    assert found == [nk.bfloat16, nk.bfloat16, nk.float32, nk.float64]


def test_integers_compare_exactly():
    big = np.array([2**63, 2**63 - 1, 0], np.uint64)
    signed = np.array([-1, 2**63 - 2, 0])
    for name in ("less", "greater_equal", "equal", "not_equal"):
        for a, b in [(big, signed), (signed, big), (big, -1), (-1, big), (big, 2**63), (signed.astype(np.int8), 300)]:
            np.testing.assert_array_equal(getattr(nk, name)(a, b).numpy(), getattr(np, name)(a, b))
