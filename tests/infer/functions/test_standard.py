"""The namespace beside array-api-strict's, and random calls beside NumPy's.

NKERN_TEST_ROUNDS multiplies how many calls of each function are drawn.
"""

import array
import inspect
import os
import zlib

import numpy as np
import pytest
from drawn import ARGUMENTS, converted, draw, function
from layouts import assert_matches, every_sbp, placements, scattered

import nkern as nk
from nkern import S, infer

pytestmark = [pytest.mark.ranks(3, 1, 4, 1, 2, 1), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ROUNDS = int(os.environ.get("NKERN_TEST_ROUNDS", 1))


def test_every_name_and_parameter_of_the_standard():
    strict = pytest.importorskip("array_api_strict")
    pairs = [(strict, nk), (strict.linalg, nk.linalg), (strict.fft, nk.fft), (type(strict.ones(1)), nk.Tensor)]
    for theirs, ours in pairs:
        for name in getattr(theirs, "__all__", None) or [x for x in vars(theirs) if x[0] != "_" or x[-1] == "_"]:
            if "strict" in name.lower() or name in ("Device", "__buffer__", "__dict__", "__new__", "__str__"):
                continue
            reference, found = getattr(theirs, name), getattr(ours, name)
            if inspect.isfunction(reference):
                wanted, signature = inspect.signature(reference).parameters.values(), inspect.signature(found)
                signature.bind(*(0 for x in wanted if x.kind < x.VAR_POSITIONAL))
                signature.bind(
                    *(0 for x in wanted if x.kind is x.POSITIONAL_ONLY),
                    **{x.name: 0 for x in wanted if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)},
                )


def test_what_is_new_in_2025_12():
    x = nk.arange(6, sbp=S(0))
    assert x.__array_namespace__(api_version="2025.12").__array_api_version__ == "2025.12"
    sequences = [nk.meshgrid(x, x), nk.meshgrid(), nk.broadcast_arrays(x, x), nk.__array_namespace_info__().devices()]
    assert {type(each) for each in sequences} == {tuple}
    assert nk.expand_dims(x, (0, -1)).shape == (1, 6, 1) and nk.permute_dims(x[None], (-1, -2)).shape == (6, 1)
    assert int(nk.searchsorted(x, 2.5)) == 3 and nk.broadcast_shapes((2, 1), (3,)) == (2, 3)
    assert bool(nk.isin(4, x)) and nk.isin(x, 1, invert=True).tolist() == [True, False, *[True] * 4]
    assert nk.linalg.eig(nk.eye(2))._fields == ("eigenvalues", "eigenvectors")
    assert {"stream", "max_version", "dl_device", "copy"} < set(inspect.signature(nk.Tensor.__dlpack__).parameters)


def differs_by_design(name, arguments, keywords):
    """Return whether a call is one of those on which nkern follows the standard, or no quirk of NumPy's."""
    arrays = [np.asarray(x) for x in arguments if isinstance(x, np.ndarray | int | float | complex | np.generic)]
    kinds, first = {x.dtype.kind for x in arrays}, arrays[0] if arrays else np.ones(1)
    is_odd = not all(np.isfinite(x).all() for x in arrays)
    return (
        ("c" in kinds and is_odd and any(x in name for x in ("mul", "div", "pow", "expm1", "reciprocal", "unique")))
        or (name in ("angle", "conj", "round") and first.dtype == bool)
        or (name == "reciprocal" and first.dtype.kind in "biu")
        or (name.startswith("fft") and first.dtype == np.float16)
        or (name.endswith("quantile") and (type(arguments[1]) is int or np.ndim(arguments[1]) == 2))
        or (not first.size and any(x in name for x in ("quantile", "fft", "pinv", "bincount", "take", "average")))
        or (name in ("interp", "unique_inverse") and is_odd)
    )


@pytest.mark.parametrize("name", ARGUMENTS)
def test_random_calls(name, small_limits, setting):
    setting("NKERN_TARGET", os.environ.get("NKERN_TARGET", "numpy"))
    for trial in range(3 * ROUNDS):
        rng = np.random.default_rng([zlib.crc32(name.encode()), trial, nk.world_size()])
        (arguments, keywords), placement = draw(name, rng), placements()[-1]

        def spread(x, rng=rng, placement=placement):
            options = every_sbp(placement, x.ndim, pending=False)
            return scattered(x, placement, options[rng.integers(len(options))], rng)

        def results(xp, convert, arguments=arguments, keywords=keywords):
            found = function(xp, name)(*converted(arguments, convert), **converted(keywords, convert))
            return [np.asarray(x) for x in (found if isinstance(found, tuple | list) else [found])]

        try:
            expected = None if differs_by_design(name, arguments, keywords) else results(np, np.array)
        except (TypeError, ValueError, LookupError, ArithmeticError):
            expected = None
        try:
            found = results(nk, spread)
        except nk.Error as error:
            # Complex numbers have no order here, and a 0-d tensor has no axis 0.
            assert expected is None or "complex" in error.cause or "for 0 dimensions" in error.cause, f"trial {trial}"
            continue
        sizes = [x.real.itemsize for x in (*found, *arguments) if isinstance(x, np.ndarray) and x.dtype.kind in "fc"]
        for pair in zip(found, expected, strict=True) if expected else ():
            assert_matches(*pair, {2: 2e-2, 4: 1e-4, 8: 1e-9}[min(sizes, default=8)], f"trial {trial}")


def test_complex_special_cases():
    inf, nan = np.inf, np.nan
    z = nk.asarray([complex(inf, 0), complex(-inf, 2), complex(-inf, inf), complex(nan, 0), 1e-20j], sbp=S(0))
    np.testing.assert_equal(nk.expm1(z).numpy().view(float), [inf, 0, -1, 0, -1, 0, nan, 0, -5e-41, 1e-20])
    assert nk.sign(z).tolist()[:2] == [1, -1]


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_nextafter_steps_through_every_half(name, target):
    x = np.arange(2**16, dtype=np.uint16).view(getattr(nk, name))
    for toward in np.array([np.inf, -np.inf, 1, np.nan], x.dtype):
        assert_matches(nk.nextafter(nk.asarray(x, sbp=S(0)), toward), np.nextafter(x, toward), 0)


def test_a_rank_is_not_lost_to_a_narrow_dtype(rng):
    a = (rng.normal(size=(100_000, 3)) * [1, 1e-3, 1]).astype(np.float32)
    a[:, 2] = a[:, 0]
    for rcond in (None, 1e-6):
        found, expected = nk.linalg.lstsq(nk.asarray(a, sbp=S(0)), a[:, 1], rcond), np.linalg.lstsq(a, a[:, 1], rcond)
        assert_matches(found[0], expected[0])
        assert int(found[2]) == 2
    assert nk.linalg.lstsq(nk.zeros((2, 2)), nk.ones(2), -1)[0].tolist() == [0, 0]
    assert int(nk.linalg.matrix_rank(nk.eye(200, dtype=nk.bfloat16))) == 200


def test_lists_of_tensors_are_operands():
    def loss(x):
        return nk.mean([[x.sum(), 1.0], x[[x.argmax(), 0]] ** 2])

    x = nk.asarray([1.0, 3.0, 2.0], placement=placements()[1], sbp=(nk.B, S(0)))
    assert float(loss(x)) == float(nk.jit(loss)(x)) == 4.25
    assert nk.grad(loss)(x).tolist() == [0.75, 1.75, 0.25]
    x[x > 1] = [x[0], x[1]]
    assert x.tolist() == [1, 1, 3]


def test_what_numpy_users_expect_of_a_tensor():
    a = np.array([[3.0, 1.5], [0.0, 2.0], [7.0, 4.0]])
    x = nk.asarray(a, sbp=S(0))
    for reduction in (np.sum, np.mean, np.std, np.max, np.argmin, np.any, np.cumsum):
        assert_matches(reduction(x, 0), reduction(a, 0))
    assert_matches(x.mean(0, nk.float32), a.mean(0, np.float32))
    assert_matches(nk.clip(x, a_min=1, a_max=3), a.clip(1, 3))
    assert_matches(divmod(9, x + 1)[1], 9 % (a + 1))
    assert (round(x[0, 1]), x.itemsize, isinstance(x, nk.ndarray)) == (2, 8, True)
    x.sort(0, kind="stable")
    assert_matches(x, np.sort(a, 0))
    assert x.sbp == (S(0),)


def test_creation_at_the_edges():
    assert nk.arange(2**64 - 1, 2**63 - 9, -(2**62), dtype=nk.uint64).tolist() == [
        2**64 - 1 - n * 2**62 for n in range(3)
    ]
    assert nk.arange(0, 2**65, 2**64, dtype=nk.float32).tolist() == [0, 2.0**64]
    lent = array.array("d", [1.0])
    x, lent[0] = nk.asarray(lent, placement=nk.Placement("cpu"), copy=False), 2.0
    assert x.tolist() == [2.0]


def test_special_functions_keep_the_layout():
    special = pytest.importorskip("scipy.special")
    a, last = np.arange(1.0, 15).reshape(7, 2), nk.Placement(placements()[0].device, [nk.world_size() - 1])
    x = nk.asarray(a, sbp=S(0))
    y = nk.special.betainc(x, a[0], 0.5)
    assert y.sbp == x.sbp
    assert_matches(y, special.betainc(a, a[0], 0.5))
    assert_matches(nk.special.gammaln(x.sum(0)), special.gammaln(a.sum(0)))
    assert_matches(nk.special.gamma(x.to(last)).to(x.placement), special.gamma(a))
    assert not hasattr(nk.special, "logsumexp")


@pytest.mark.parametrize(
    "op, attributes, expected",
    [
        ("roll", {"shift": 1, "axis": 0}, lambda a: np.roll(a, 1, 0)),
        ("pad", {"pad_width": ((1, 0), (0, 2)), "value": 3}, lambda a: np.pad(a, ((1, 0), (0, 2)), constant_values=3)),
        ("cumulative_sum", {"axis": 0}, lambda a: a.cumsum(0)),
        ("top_k", {"k": 2, "axis": 0}, lambda a: np.sort(a, 0)[:-3:-1]),
        ("einsum", {"subscripts": "ij->j"}, lambda a: a.sum(0)),
        ("qr", {"output": 1}, lambda a: np.linalg.qr(a, "r")),
        ("rfft", {"axis": 0}, lambda a: np.fft.rfft(a, axis=0)),
    ],
)
def test_the_job_builder_has_them(op, attributes, expected, rng):
    a, job = rng.normal(size=(7, 3)), infer.Job("vocabulary")
    try:
        y = job.add_op(op, job.add_op("input", name="x", shape=a.shape, dtype=float, sbp=S(0)), **attributes).output
        job.complete([y])
        assert_matches(job.launch({"x": a}).result()[y.name], expected(a))
    finally:
        job.discard()


@pytest.mark.parametrize("name", ["less", "less_equal", "greater", "greater_equal"])
def test_complex_numbers_compare_as_numpys_do(name):
    parts = [-1, 0, 1, np.inf, np.nan]
    z = np.array([complex(x, y) for x in parts for y in parts])
    with np.errstate(invalid="ignore"):
        expected = getattr(np, name)(z[:, None], z)
    assert np.array_equal(getattr(nk, name)(nk.asarray(z[:, None], sbp=S(0)), z).numpy(), expected)
