"""Python loops under `jit`: which are rolled, and that they give NumPy's answer and the unrolled plan's bits."""

import functools
from unittest import mock

import numpy as np
import pytest
from layouts import assert_matches, each_seed, every_sbp, limits, placements, scattered
from loop_programs import compiled, random_arguments, random_source
from programs import pick

import nkern as nk
from nkern.infer.passes.rerolling import rolling, stretches


def unrolled():
    return mock.patch.object(rolling, "reroll", lambda values, outputs, *_: (values, outputs))


def eagerly_rolled():
    """Roll loops that are too short to be worth it."""
    return mock.patch.multiple(stretches, _MANY_OPS=2, _FEW_OPS=2, _SLOW_OPS=0, _BODY_OPS=4, _ELEMENTWISE_BODY_OPS=6)


def loops_of(plan):
    return [step for step, _ in plan.listed if step.kind == "loop"]


def bits(results):
    return [x.numpy().tobytes() for x in results]


def compare_random_programs(count, transform, reference):
    """Return how many of the programs were rolled."""
    rolled = 0
    for rng in each_seed(count):
        source = random_source(rng)
        print(source)
        program = compiled(source)
        arrays = random_arguments(rng)
        placement = pick(rng, placements())
        sbps = [pick(rng, every_sbp(placement, x.ndim, pending=False)) for x in arrays]
        results = []
        with nk.scope(placement), limits(rng.random() < 0.5):
            first = [scattered(x, placement, sbp, rng) for x, sbp in zip(arrays, sbps, strict=True)]
            for way in (unrolled, eagerly_rolled):
                tensors = [x * 1 for x in first]
                function = nk.jit(transform(functools.partial(program, nk)))
                with way():
                    rolled += bool(loops_of(function.explain(*tensors, 0.25)))
                    results.append([*function(*tensors, 0.25), *tensors])
        assert bits(results[1]) == bits(results[0])
        reference(functools.partial(program, np), arrays, results[1], rng)
    return rolled


def assert_as_numpy(program, arrays, results, rng):
    for x, expected in zip(results, [*program(*arrays, 0.25), *arrays], strict=True):
        assert_matches(x, expected, 1e-10)


@pytest.mark.ranks
def test_random_programs(setting):
    setting("NKERN_TARGET", "numpy")
    assert compare_random_programs(16, lambda program: program, assert_as_numpy)


@pytest.mark.ranks
def test_random_programs_compiled(setting):
    setting("NKERN_TARGET", "compiled")
    assert compare_random_programs(4, lambda program: program, assert_as_numpy)


def loss_of(program, *arguments):
    *arrays, rate = arguments
    return sum((x * x).sum() for x in program(*(x * 1 for x in arrays), rate))


def assert_as_differences(program, arrays, gradients, rng):
    directions = [1e-6 * rng.normal(size=x.shape) for x in arrays]
    above, below = (
        loss_of(program, *(x + sign * d for x, d in zip(arrays, directions, strict=True)), 0.25) for sign in (1, -1)
    )
    change = sum((g.numpy() * d).sum() for g, d in zip(gradients, directions, strict=False))
    np.testing.assert_allclose(change, (above - below) / 2, rtol=1e-5, atol=1e-10)


@pytest.mark.ranks
def test_gradients_of_random_programs(setting):
    setting("NKERN_TARGET", "numpy")

    def gradient(program):
        return nk.grad(functools.partial(loss_of, program), argnums=(0, 1, 2, 3, 4))

    assert compare_random_programs(4, gradient, assert_as_differences)
