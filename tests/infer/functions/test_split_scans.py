"""A scan along a split axis has the exact properties that it has on one rank."""

import numpy as np
import pytest
from layouts import DEVICE, LONG, scattered

import nkern as nk

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

inf, nan = np.inf, np.nan
DTYPES = [nk.float64, nk.float32, *(pytest.param(x, marks=pytest.mark.long) for x in (nk.float16, nk.bfloat16))]


@pytest.fixture(params=["numpy", pytest.param("compiled", marks=pytest.mark.long)])
def either_target(request, setting):
    setting("NKERN_TARGET", request.param)


def split(array, rng):
    return scattered(array, nk.Placement(DEVICE), [nk.S(0)], rng)


def backwards_sum(x):
    return nk.grad(lambda y: nk.sum(nk.cumsum(y, 0) * x))(x)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "scan, identity, step",
    [(lambda x: nk.cumsum(x, 0), 0, 1), (backwards_sum, 0, -1), (lambda x: nk.cumprod(x, 0), 1, 1)],
    ids=["sum", "backwards", "prod"],
)
def test_it_never_falls_and_the_identity_repeats_a_value(scan, identity, step, dtype, either_target, rng):
    x = (identity + rng.random((41, 300)) * (rng.random((41, 300)) < 0.5) / 4).astype(dtype)
    for run in (scan, nk.jit(scan)):
        y, given = (each.astype(float)[::step] for each in (run(split(x, rng)).numpy(), x))
        np.testing.assert_allclose(
            y, (np.cumprod if identity else np.cumsum)(given, 0), 4 * nk.finfo(dtype).eps + 1e-14
        )
        assert (np.diff(y, axis=0) >= 0).all()
        assert (np.diff(y, axis=0)[given[1:] == identity] == 0).all()


@pytest.mark.cpu
@pytest.mark.parametrize("dtype, large", [(np.float64, 2.0**1023), (np.float32, 2.0**127)])
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_overflow_and_special_values_are_one_ranks(name, dtype, large, either_target, rng):
    """Each line is scanned alone, so that none takes the slow way for the sake of another."""
    values = [large, -large, 0.0, -0.0, -0.0] if name == "cumsum" else [large, 1 / large, 2.0**-20, -1.0]
    cuts = nk.asarray(np.zeros(24), sbp=nk.S(0)).spec.cuts
    lines = [rng.choice(values + [inf, -inf, nan, 0] * (at % 4 == 0), 24) for at in range(200 if LONG else 20)]
    # The second piece's own total overflows or underflows, and the running value does not.
    second = min(cuts[0][1], 20)
    for first, then in [(-large, large), (1 / large, large), (large, 1 / large), (0, large), (-0.0, -0.0)]:
        lines.append(np.full(24, -0.0 if name == "cumsum" else 1.0))
        lines[-1][[0, second, second + 1]] = first, then, then
    for line in lines:
        expected = getattr(np, name)(line).astype(dtype)
        found = getattr(nk, name)(nk.asarray(line.astype(dtype), sbp=nk.S(0))).numpy()
        np.testing.assert_array_equal(found, expected, str(line))
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_compiled_code_keeps_a_pieces_scan_in_64_bits(compiled):
    """In float32, the ones would be lost beside the second piece's first element."""
    for shape in [(6,), (6, 20)]:
        x = np.broadcast_to(np.float32([-(2**30), 0, 0, 2**30, 1, 1]), shape[::-1]).T.copy()
        np.testing.assert_array_equal(nk.cumsum(nk.asarray(x, sbp=nk.S(0)), 0).numpy(), np.cumsum(x, 0))


@pytest.mark.cpu
def test_ranks_take_turns_backwards_and_past_empty_pieces(rng):
    x = np.array([1e308, 1e308, -1e308, 0, 1e308, -1e308])
    for _ in range(4):
        np.testing.assert_array_equal(backwards_sum(split(x, rng)).numpy(), np.cumsum(x[::-1])[::-1])
        np.testing.assert_array_equal(nk.cumsum(split(x[::-1], rng)).numpy(), np.cumsum(x[::-1]))
