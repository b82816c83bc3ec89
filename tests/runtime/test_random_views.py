"""Seeded random programs that write through views, on random layouts, against NumPy.

NKERN_TEST_SEEDS=first:last runs a longer or different range.
"""

import functools

import numpy as np
import pytest
from layouts import assert_matches, each_seed, every_sbp, placements, quarters, scattered
from programs import number, pick
from view_programs import random_program, run

import nkern as nk

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def laid_out(arrays, placement, rng):
    return [scattered(x, placement, pick(rng, every_sbp(placement, x.ndim)), rng) for x in arrays]


def assert_all_match(tensors, arrays):
    for at, (x, expected) in enumerate(zip(tensors, arrays, strict=True)):
        assert_matches(x, expected, 0, f"item {at}")


def replicated(arrays, placement, rng):
    return [nk.asarray(x) for x in arrays]


@pytest.mark.parametrize("laid_out", [laid_out, replicated])
def test_eager_and_jit_calls_in_turn(laid_out):
    """The middle steps are one `jit` call, so views go in, overlap, are written to, and come out."""
    for rng in each_seed(36):
        first, steps = random_program(rng, 14)
        start, stop = sorted(number(rng, 0, len(steps)) for _ in "ab")
        with nk.scope(placement := placements()[0] if laid_out is replicated else pick(rng, placements())):
            pool = run(nk, steps[:start], *laid_out(first, placement, rng))
            expected = run(np, steps[:start], *first)
            assert_all_match(pool[::2], expected[::2])
            captured = number(rng, 0, len(pool)) if rng.random() < 0.4 else 0
            try:
                pool = nk.jit(functools.partial(run, nk, steps[start:stop], *pool[:captured]))(*pool[captured:])
            except nk.UnsupportedError as error:
                assert "a tensor indexes one of them" in str(error)
                pool = run(nk, steps[start:stop], *pool)
            pool, expected = run(nk, steps[stop:], *pool), run(np, steps[start:], *expected)
            assert_all_match(pool, expected)
            for x in pool if laid_out is replicated else ():
                # This compares the ranks' fingerprints.
                nk.stack([x] * nk.world_size()).to(sbp=nk.S(0)).numpy()


@pytest.mark.parametrize("laid_out", [laid_out, replicated])
def test_gradients(laid_out):
    """The programs are affine in their arrays, so one small difference gives NumPy's derivative."""
    for rng in each_seed(16):
        first, steps = random_program(rng, 10)
        weights = [quarters(rng, np.shape(x), float) for x in run(np, steps, *(x.copy() for x in first))]

        def loss(xp, *arrays, steps=steps, weights=weights):
            return sum(xp.sum(xp.real(x) * w) for x, w in zip(run(xp, steps, *arrays), weights, strict=True))

        first = [x + rng.random(x.shape) / 64 for x in first]
        directions = [quarters(rng, x.shape, x.dtype) / 2**20 for x in first]
        change = loss(np, *(np.asarray(x + d) for x, d in zip(first, directions, strict=True)))
        change -= loss(np, *(np.array(x) for x in first))
        with nk.scope(placement := placements()[0] if laid_out is replicated else pick(rng, placements())):
            gradient = pick(rng, [lambda f: f, nk.jit])(nk.grad(functools.partial(loss, nk), (0, 1)))
            found = gradient(*laid_out(list(map(np.asarray, first)), placement, rng))
        predicted = sum(np.vdot(g.numpy(), d).real for g, d in zip(found, directions, strict=True))
        assert predicted == pytest.approx(change, rel=1e-4, abs=1e-9)
