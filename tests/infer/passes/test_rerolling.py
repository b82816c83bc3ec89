"""Python loops under `jit`: which are rolled, and that they give NumPy's answer and the unrolled plan's bits."""

import contextlib
import functools
import re
from unittest import mock

import numpy as np
import pytest
from layouts import assert_matches, each_seed, every_sbp, limits, placements, scattered
from loop_programs import compiled, random_arguments, random_source
from programs import pick

import nkern as nk
from nkern.infer.passes.rerolling import rolling, stretches

# A GPU's plans stay unrolled.
pytestmark = pytest.mark.cpu


def unrolled():
    return mock.patch.object(rolling, "reroll", lambda values, outputs, *_: (values, outputs))


def eagerly_rolled():
    """Roll loops that are too short to be worth it."""
    return mock.patch.multiple(stretches, _MANY_OPS=2, _FEW_OPS=2, _SLOW_OPS=0, _BODY_OPS=4, _ELEMENTWISE_BODY_OPS=6)


def loops_of(plan):
    return [step for step, _ in plan.listed if step.kind == "loop"]


def bits(results):
    return [x.numpy().tobytes() for x in results]


def compare_random_programs(count, transform, reference, is_compiled=False):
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
        # How a sum groups its terms depends on what else is in its kernel: any if it is compiled, and on the NumPy
        # target one over two axes, which a broadcast operand keeps from being merged.
        if not re.search("mean" if is_compiled else r"\([abc] \* [abc]\)\.mean", source):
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
    assert compare_random_programs(4, lambda program: program, assert_as_numpy, is_compiled=True)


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


def assert_rolled_alike(function, *arrays, most_steps, sbp=nk.B):
    """Check a function of a namespace and arrays, with the limits that users have. Return both plans."""
    plans, results = [], []
    for way in (unrolled, contextlib.nullcontext):
        jitted = nk.jit(functools.partial(function, nk))
        tensors = [nk.asarray(x, sbp=sbp) for x in arrays]
        with way():
            plans.append(jitted.explain(*tensors))
            results.append([jitted(*tensors), *tensors])
    assert bits(results[1]) == bits(results[0])
    expected = [x.copy() for x in arrays]
    for x, y in zip(results[1], [function(np, *expected), *expected], strict=True):
        assert_matches(x, y)
    assert loops_of(plans[1]) and len(plans[1].listed) <= most_steps < len(plans[0].listed)
    return plans


def smoothed(u):
    return (u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, 1:-1, :-2]) / 4


def heat(xp, u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] = smoothed(u)
    return u[0] * 1


def test_each_further_step_of_a_stencil_is_one_kernel():
    def plan(steps):
        return nk.jit(functools.partial(heat, nk, steps=steps)).explain(nk.ones((70, 70, 70), placement=alone))

    alone = nk.Placement("cpu", [0])
    first, many = plan(1), plan(24)
    assert len(many.kernels) <= len(first.kernels) + 23
    assert many.memory["temporaries"] + many.memory["results"] <= 1.1 * 8 * 70**3


@pytest.mark.ranks
def test_time_steps_hold_no_more_memory(rng):
    function = functools.partial(heat, steps=120)
    before, after = assert_rolled_alike(function, rng.random((47, 30, 31)), most_steps=100, sbp=nk.S(0))
    assert after.peak_memory <= 1.02 * before.peak_memory
    assert after.traffic == before.traffic


@pytest.mark.ranks
def test_sweeps_inside_time_steps(rng, setting):
    setting("NKERN_TARGET", "numpy")

    def sweeps(xp, u, f):
        for _ in range(7):
            for i in range(1, len(u)):
                u[i] = 0.5 * u[i - 1] + f[i] / (i + 1)
            for i in range(len(u) - 2, -1, -1):
                u[i, 1:] = 0.25 * u[i + 1, 1:] + 0.5 * u[i, 1:]
        return u[0] * 1

    with mock.patch.object(stretches, "_MANY_OPS", 64):
        _, plan = assert_rolled_alike(sweeps, *rng.random((2, 60, 9)), most_steps=450, sbp=nk.S(1))
    assert any(loops_of(body) for loop in loops_of(plan) for body, _ in loop.loop.plans)


def test_nested_loops_over_elements(rng):
    def relax(xp, u):
        for _ in range(2):
            for i in range(1, 19):
                for j in range(1, 14):
                    u[i, j] = (u[i - 1, j] + u[i, j - 1] + u[i + 1, j] + u[i, j + 1]) / 4
        return u[1] * 1

    assert_rolled_alike(relax, rng.random((20, 15)), most_steps=50)


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64", "int8", "uint64"])
def test_numbers_that_vary(dtype, rng):
    def count(xp, x):
        for t in range(60):
            x[t % 5] = x[(t + 2) % 5] * (t % 2 + 2) % 7 if x.dtype.kind in "iu" else x[(t + 2) % 5] * -0.5 + t / 3
            x[5] = t * (1 + 1j) if x.dtype.kind == "c" else t
        return x * 1

    with eagerly_rolled():
        assert_rolled_alike(count, rng.integers(0, 5, (6, 3)).astype(dtype), most_steps=20)


@pytest.mark.ranks
def test_the_gradient_of_a_recurrence_keeps_what_it_would_unrolled(rng):
    def loss(w, xs):
        h, outputs = xs[0] * 0, []
        for x in xs:
            h = nk.tanh(h @ w + x) * nk.nn.sigmoid(x)
            outputs.append(h)
        return nk.sum(nk.stack(outputs) ** 2)

    w, xs = nk.asarray(rng.normal(size=(8, 8)) / 4), nk.asarray(rng.normal(size=(150, 7, 8)), sbp=nk.S(1))
    plans, results = [], []
    for way in (unrolled, contextlib.nullcontext):
        function = nk.jit(nk.grad(loss, argnums=(0, 1)))
        with way():
            plans.append(function.explain(w, xs))
            results.append(function(w, xs))
    assert bits(results[1]) == bits(results[0])
    assert len(loops_of(plans[1])) == 2 and len(plans[1].listed) < 120
    assert plans[1].peak_memory <= 1.05 * plans[0].peak_memory
    assert plans[1].traffic == plans[0].traffic


def test_a_fault_names_its_line_in_the_loop():
    def gather(x, positions):
        total = x[:3] * 1
        for t in range(40):
            total = total * 0.5
            total = total + x[positions + t]
        return total

    line = f"test_rerolling.py:{gather.__code__.co_firstlineno + 4}"
    with eagerly_rolled():
        function = nk.jit(gather)
        x = nk.arange(45.0)
        plan = function.explain(x, nk.arange(3))
        assert loops_of(plan) and line in str(plan)
        assert_matches(function(x, nk.arange(3)), gather(np.arange(45.0), np.arange(3)))
        with pytest.raises(IndexError, match="45"):
            function(x, nk.arange(3) + 20).numpy()


@pytest.mark.ranks(2)
def test_ranks_whose_loops_differ_in_a_number_are_found_out(several):
    def decay(x):
        for t in range(40):
            x = x * (0.5 + t / 100 + (t == 20) * nk.rank())
        return x.sum()

    with eagerly_rolled(), pytest.raises(nk.comm.MismatchError):
        nk.jit(decay)(nk.ones(9, sbp=nk.S(0)))


def test_a_python_loop_inside_fori_loop(rng):
    def body(k, x):
        for i in range(1, 30):
            x[k, i] = 0.5 * x[k, i - 1] + k * i
        return x

    x = rng.random((4, 30))
    with eagerly_rolled():
        function = nk.jit(lambda x: nk.fori_loop(0, 4, body, x))
        assert len(loops_of(function.explain(nk.asarray(x)))) == 2
        found = function(nk.asarray(x))
    assert_matches(found, functools.reduce(lambda x, k: body(k, x), range(4), x))


def test_a_running_total_does_not_keep_every_step():
    def averaged(u):
        total = u * 1
        for _ in range(60):
            u = (nk.roll(u, 1, 0) + nk.roll(u, -1, 0)) / 2
            total = total + u
        return total

    u = nk.ones((200, 200), placement=nk.Placement("cpu", [0]))
    with unrolled():
        assert nk.jit(averaged).explain(u).memory["temporaries"] <= 16 * u.nbytes


@pytest.mark.ranks
def test_an_argument_that_is_strided_on_only_some_ranks(rng):
    def relax(x, w):
        for _ in range(40):
            x = x * 0.5 + (x * w).sum() / 100
        return x

    # Only the first rank has two rows, and one row is row-major in either order.
    x, w = rng.random((2, nk.world_size() + 1, 3))
    with eagerly_rolled():
        found = nk.jit(relax)(nk.asarray(x, sbp=nk.S(0)), nk.asarray(w.T.copy(), sbp=nk.S(1)).T)
    assert_matches(found, relax(x, w))


def sweep_from(x, first):
    x = x * 1
    for t in range(30):
        x[:, t % 7] = x[:, (t + 3) % 7] * 0.5 + x[:, first] / 4 + t
    return x


@pytest.mark.ranks
def test_with_automatic_layout(rng, target):
    x = rng.random((5, 7))
    with eagerly_rolled():
        function = nk.jit(sweep_from, auto=True)
        assert loops_of(function.explain(nk.asarray(x, sbp=nk.S(0)), 2))
        for first in (2, 6):
            assert_matches(function(nk.asarray(x, sbp=nk.S(0)), first), sweep_from(x, first))


@pytest.mark.ranks
def test_inside_micro_batches(rng, target):
    def loss(first, x):
        return sweep_from(x, first).mean()

    x = rng.random((12, 7))
    with eagerly_rolled():
        function = nk.micro_batched(loss, 3)
        assert len(loops_of(function.explain(2, nk.asarray(x)))) == 2
        for first in (2, 6):
            assert_matches(function(first, nk.asarray(x)), loss(first, x))


def test_in_a_tensor_whose_value_tracing_needs(target):
    def scaled(xp, x):
        return x * float(sweep_from(xp.ones((2, 7)), 2)[0, 0])

    with eagerly_rolled():
        assert_matches(nk.jit(functools.partial(scaled, nk))(nk.ones(2)), scaled(np, np.ones(2)))
