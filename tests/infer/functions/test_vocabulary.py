"""Every function beside NumPy, and its gradient beside finite differences, on awkward layouts.

NKERN_TEST_ROUNDS=n tries each on n layouts.
"""

import os
import zlib

import numpy as np
import pytest
from layouts import assert_matches, every_sbp, placements, scattered
from vocabulary import CASES, FIXED_SHAPES, operands, results

import nkern as nk

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ROUNDS = int(os.environ.get("NKERN_TEST_ROUNDS", 1))


def trials(name, salt):
    """Give arrays, and the same as tensors. In the first trial each is split."""
    for trial in range(ROUNDS):
        rng = np.random.default_rng([zlib.crc32(f"{name}{salt}".encode()), trial, nk.world_size()])
        arrays, placement = operands(name, rng), placements()[-1 if trial == 0 else rng.integers(len(placements()))]
        options = [[s for s in every_sbp(placement, x.ndim) if trial or s[-1].axis is not None] for x in arrays]
        tensors = [
            scattered(x, placement, each[rng.integers(len(each))], rng) for x, each in zip(arrays, options, strict=True)
        ]
        yield rng, arrays, tensors, f"trial {trial}: {[x.spec for x in tensors]}"


@pytest.mark.parametrize("name", CASES)
def test_values(name, small_limits):
    for rng, arrays, tensors, note in trials(name, small_limits):
        is_traced = name in FIXED_SHAPES and rng.random() < 0.5
        found = (nk.jit if is_traced else lambda f: f)(lambda *xs: results(name, nk, *xs))(*tensors)
        for index, (result, expected) in enumerate(zip(found, results(name, np, *arrays), strict=True)):
            assert_matches(result, expected, 1e-9, f"result {index}, {note}")


@pytest.mark.ranks(3, 1, 1, 4, 1, 2)
@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if any(x[1](1).dtype.kind in "fc" for x in case[1:])]
)
def test_gradients(name, small_limits):
    for rng, arrays, tensors, note in trials(name, "gradient"):
        weights = [rng.normal(size=np.shape(y)) + 1j * rng.normal(size=np.shape(y)) for y in results(name, np, *arrays)]
        varied = tuple(at for at, x in enumerate(arrays) if x.dtype.kind in "fc")

        def loss(xp, *xs, weights=weights):
            return sum(xp.sum(xp.real(y * w)) for y, w in zip(results(name, xp, *xs), weights, strict=True))

        gradient = nk.grad(lambda *xs: loss(nk, *xs), varied)
        found = (nk.jit(gradient) if name in FIXED_SHAPES and rng.random() < 0.7 else gradient)(*tensors)
        for at, g in zip(varied, found, strict=True):
            step = 1e-6 * operands(name, rng)[at]
            ends = [loss(np, *arrays[:at], arrays[at] + side * step, *arrays[at + 1 :]) for side in (1, -1)]
            assert g.sbp == tensors[at].spec.resolved().sbp
            np.testing.assert_allclose(
                np.vdot(g.numpy(), step).real * 1e6, (ends[0] - ends[1]) / 2e-6, 2e-5, 1e-5, err_msg=note
            )


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cumulative_sum", "cumulative_prod"])
def test_plans_and_errors_use_the_name_that_was_called(name):
    function = getattr(nk, name)
    x = nk.ones((3, 2))
    assert f" {name} " in str(nk.jit(lambda x: function(x, axis=0)).explain(x))
    with pytest.raises(nk.AxisError, match=f"^{name}: "):
        function(x, axis=2)
