"""Stencil loops that make several steps in each sweep give the bits of those that make one, and of NumPy."""

import numpy as np
import pytest
from layouts import each_seed, placements, scattered
from stencil_programs import StencilProgram, blocking_small_grids, in_numpy, never_blocking, sweeps_of

import nkern as nk

pytestmark = pytest.mark.cpu


def check_random_program(rng, with_unblocked):
    """Return whether the program was blocked."""
    program = StencilProgram(rng)
    dtype = [np.float64, np.float32][rng.integers(2)]
    coefficient, *fields = (rng.random(program.shape).astype(dtype) / 2 for _ in range(program.fields + 1))
    xs = rng.random(rng.integers(2, 14)).astype(dtype)
    reverse = bool(rng.integers(2))
    expected = in_numpy(program, fields, coefficient, xs[::-1] if reverse else xs)

    placement = placements()[rng.integers(len(placements()))]
    sbp = [nk.S(int(rng.integers(len(program.shape)))) for _ in range(placement.ndim)]
    cuts = rng.integers(2**32)
    is_uneven = rng.integers(2)

    def laid_out(array):
        if is_uneven:
            return scattered(array, placement, sbp, np.random.default_rng(cuts))
        return nk.asarray(array.copy(), placement=placement, sbp=sbp)

    def run(fields, coefficient, xs):
        return nk.scan(
            lambda carry, x: (program.step(nk, list(carry), coefficient, x), None), fields, xs, None, reverse
        )

    def arguments():
        return list(map(laid_out, fields)), laid_out(coefficient), nk.asarray(xs, placement=placement)

    note = f"{program.names} on {program.shape}, {sbp}"
    with blocking_small_grids(int(rng.integers(2, 7)), int(rng.choice([256, 2048]))):
        blocked = nk.jit(run, donate=[0][: rng.integers(2)])
        is_blocked = bool(sweeps_of(blocked.explain(*arguments())))
        found, _ = blocked(*arguments())
    for field, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(field.numpy(), wanted, note)
    if with_unblocked:
        with never_blocking():
            unblocked, _ = nk.jit(run)(*arguments())
        for field, wanted in zip(found, unblocked, strict=True):
            assert field.numpy().tobytes() == wanted.numpy().tobytes(), note
    print(is_blocked, note)
    return is_blocked


@pytest.mark.ranks
def test_random_programs_without_tiles(setting):
    setting("NKERN_TARGET", "numpy")
    assert np.mean([check_random_program(rng, True) for rng in each_seed(40)]) > 0.5


@pytest.mark.ranks
@pytest.mark.parametrize("threads", [1, 2])
def test_random_programs(setting, threads):
    setting("NKERN_NUM_THREADS", threads)
    assert np.mean([check_random_program(rng, False) for rng in each_seed(16)]) > 0.5
