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
    xs = rng.random(rng.integers(2, 24)).astype(dtype)
    reverse = bool(rng.integers(2))
    expected = in_numpy(program, fields, coefficient, xs[::-1] if reverse else xs)

    placement = placements()[rng.integers(len(placements()))]
    entries = [nk.B, *map(nk.S, [*range(len(program.shape))] * 3)]
    sbp = [entries[rng.integers(len(entries))] for _ in range(placement.ndim)]
    cutting = rng.choice(["even", "alike", "apart"])
    seed = rng.integers(2**32)

    def laid_out(array, number):
        if cutting == "even":
            return nk.asarray(array.copy(), placement=placement, sbp=sbp)
        cuts = np.random.default_rng(seed + number if cutting == "apart" else seed)
        return scattered(array.copy(), placement, sbp, cuts)

    is_unrolled = rng.integers(4) == 0

    def run(fields, coefficient, xs):
        if is_unrolled:
            for x in xs[::-1] if reverse else xs:
                program.step(nk, fields, coefficient, x)
            return fields, None
        return nk.scan(
            lambda carry, x: (program.step(nk, list(carry), coefficient, x), None), fields, xs, None, reverse
        )

    def arguments():
        tensors = [laid_out(field, number) for number, field in enumerate(fields, 1)]
        return tensors, laid_out(coefficient, 0), nk.asarray(xs, placement=placement)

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
    return is_blocked


@pytest.mark.ranks
def test_random_programs_without_tiles(setting):
    setting("NKERN_TARGET", "numpy")
    assert sum(check_random_program(rng, True) for rng in each_seed(30)) > 1


@pytest.mark.ranks
@pytest.mark.parametrize("threads", [1, 2, 9])
def test_random_programs(setting, threads):
    setting("NKERN_NUM_THREADS", threads)
    assert sum(check_random_program(rng, False) for rng in each_seed(12)) > 1


def neighbours(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def heat(xp, t, u):
    u[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + neighbours(u))
    return (u,)


def jacobi(xp, t, a, b):
    b[1:-1, 1:-1] = 0.25 * neighbours(a)
    a[1:-1, 1:-1] = 0.25 * neighbours(b)
    return a, b


def wave(xp, t, older, old, new, speeds):
    new[1:-1, 1:-1] = 2 * old[1:-1, 1:-1] - older[1:-1, 1:-1] + 0.1 * speeds[1:-1, 1:-1] * neighbours(old)
    return old, new, older, speeds


def driven_wave(xp, t, older, old, time):
    new = 2 * old - older
    new[1:-1, 1:-1] += 0.1 * neighbours(old)
    new[20, 9] += time * t
    return old, new, time + 0.5


def staggered(xp, t, ex, ey, hz, source):
    ey[0] = source[t]
    ey[1:-1] -= 0.5 * (hz[1:] - hz[:-1])
    ex[:, 1:-1] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
    hz -= 0.7 * (ex[:, 1:] - ex[:, :-1] + ey[1:] - ey[:-1])
    return ex, ey, hz, source


def life(xp, t, u):
    alive = (u > 0.5).astype(np.uint8)
    rows = alive + xp.roll(alive, 1, 0) + xp.roll(alive, -1, 0)
    count = rows + xp.roll(rows, 1, 1) + xp.roll(rows, -1, 1) - alive
    return (((count == 3) | ((count == 2) & (u > 0.5))).astype(u.dtype),)


def components_last(xp, t, u):
    return heat(xp, t, u)


def components_first(xp, t, f):
    density = f[0] + f[1] + f[2]
    for at, shift in enumerate([(0, 1), (1, -1), (-1, 0)]):
        f[at] = xp.roll(0.5 * f[at] + 0.125 * density, shift, (0, 1))
    return (f,)


def profile_and_ramp(xp, t, u, top):
    u[1:-1, 1:-1] = 0.25 * neighbours(u) + xp.arange(len(u) - 2)[:, None] * 0.125
    u[0] = top
    u[:, :2] = u[:, 3:1:-1]
    return u, top


def complex_heat(xp, t, u):
    u[1:-1, 1:-1] = u[1:-1, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:]
    return (u,)


GRID = (41, 37)
SHAPES = {
    heat: [GRID],
    jacobi: [GRID] * 2,
    wave: [GRID] * 4,
    driven_wave: [GRID, GRID, ()],
    staggered: [(41, 38), (42, 37), GRID, (11,)],
    life: [GRID],
    components_last: [(*GRID, 3)],
    components_first: [(3, *GRID)],
    profile_and_ramp: [GRID, (37,)],
    complex_heat: [GRID],
}


def states(step, rng):
    """Return a step's arguments as arrays and as tensors, whose grids are split by rows."""
    arrays = [rng.random(shape) for shape in SHAPES[step]]
    if step is complex_heat:
        arrays = [x + 1j * x[::-1] for x in arrays]
    rows = nk.S(1 if step is components_first else 0)
    return arrays, [nk.asarray(np.copy(x), sbp=rows if np.ndim(x) > 1 else nk.B) for x in arrays]


def looped(step):
    return lambda count, state: nk.fori_loop(0, count, lambda t, state: step(nk, t, *state), tuple(state))


def assert_as_numpy(found, step, arrays, count):
    state = [np.copy(x) for x in arrays]
    for t in range(count):
        state = step(np, t, *state)
    for tensor, array in zip(found, state, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.ranks
@pytest.mark.parametrize("step", SHAPES, ids=lambda step: step.__name__)
def test_schemes(step, rng, setting):
    setting("NKERN_NUM_THREADS", 2)
    arrays, tensors = states(step, rng)
    with blocking_small_grids():
        run = nk.jit(looped(step), static=0)
        assert [sweep.iterations for sweep in sweeps_of(run.explain(11, tensors))] == [4, 3]
        assert_as_numpy(run(11, tensors), step, arrays, 11)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.ranks
@pytest.mark.parametrize("step", [heat, jacobi, wave, staggered, life], ids=lambda step: step.__name__)
def test_python_loops(step, rng):
    def run(state):
        for t in range(11 if step is staggered else 25):
            state = step(nk, t, *state)
        return state

    arrays, tensors = states(step, rng)
    with blocking_small_grids():
        jitted = nk.jit(run)
        assert sweeps_of(jitted.explain(tensors))
        assert_as_numpy(jitted(tensors), step, arrays, 11 if step is staggered else 25)


@pytest.mark.ranks
@pytest.mark.parametrize("step", [wave, life], ids=["wave", "life"])
def test_run_time_bounds(step, rng):
    arrays, tensors = states(step, rng)
    with blocking_small_grids():
        run = nk.jit(looped(step))
        plan = run.explain(5, tensors)
        assert sweeps_of(plan)
        for count in [-1, 0, 1, 4, 6, 11]:
            assert run.explain(count, tensors) is plan
            assert_as_numpy(run(count, tensors), step, arrays, count)


@pytest.mark.ranks
def test_within_another_loop_and_many_calls(rng):
    def relax(u):
        def cycle(_, u):
            (u,) = looped(heat)(5, [u])
            return u / nk.max(u)

        u[...] = nk.fori_loop(0, 2, cycle, u)

    (expected,), (u,) = states(heat, rng)
    with blocking_small_grids():
        run = nk.jit(relax)
        assert sweeps_of(run.explain(u))
        for _ in range(40):
            run(u)
    for _ in range(80):
        for t in range(5):
            heat(np, t, expected)
        expected /= expected.max()
    np.testing.assert_array_equal(u.numpy(), expected)


@pytest.mark.ranks
def test_gradient(rng):
    def loss(u):
        return nk.sum(looped(heat)(6, [u])[0] ** 2)

    _, (u,) = states(heat, rng)
    with blocking_small_grids():
        gradient = nk.jit(nk.grad(loss))
        assert sweeps_of(gradient.explain(u))
        blocked = gradient(u)
    with never_blocking():
        np.testing.assert_array_equal(blocked.numpy(), nk.jit(nk.grad(loss))(u).numpy())


def planned(step, shape=(4000, 4000), count=96, placement=None, sbp=nk.B):
    u = nk.infer.TensorSpec.create(shape, "float64", placement or nk.Placement("cpu", [0]), sbp)
    return nk.jit(lambda u: looped(step)(count, [u])).job(u).plan(rank=0)


def test_ranks_exchange_once_for_each_sweep():
    plan = planned(heat, placement=nk.Placement("cpu", range(2)), sbp=nk.S(0))
    assert [(step.nbytes, times) for step, times in plan.listed if step.kind == "edges"] == [(32 * 4000 * 8, 3)]
    assert "96 iterations, 32 in each sweep" in repr(plan)


def test_a_donated_grid_needs_one_more():
    u = nk.zeros((1000, 1000), dtype=nk.float64, sbp=nk.B)
    plan = nk.jit(lambda u: looped(heat)(64, [u]), donate=0).explain(u)
    assert sweeps_of(plan)
    assert plan.peak_memory == 2 * u.nbytes


def test_nothing_is_blocked_without_fusion():
    u = nk.zeros((1000, 1000), dtype=nk.float64, sbp=nk.B)
    assert not sweeps_of(nk.jit(lambda u: looped(heat)(64, [u]), fuse="none").explain(u))


def normalised(xp, t, u):
    return heat(xp, t, u / xp.max(u))


def transposed(xp, t, u):
    return (u + u.T,)


def from_one_point(xp, t, u):
    return (u - u[7, 7],)


@pytest.mark.parametrize(
    "step, options",
    [
        (normalised, {}),
        (transposed, {}),
        (from_one_point, {}),
        (heat, {"shape": (300, 300)}),
        (heat, {"count": 3}),
        (heat, {"placement": nk.Placement("cuda", [0])}),
        (heat, {"shape": (40, 10**6), "placement": nk.Placement("cpu", range(4)), "sbp": nk.S(0)}),
    ],
)
def test_other_loops_run_as_they_are(step, options):
    assert not sweeps_of(planned(step, **options))


@pytest.mark.ranks
def test_a_large_grid(rng, folder):
    array = rng.random((601, 1301 * nk.world_size()))
    run = nk.jit(looped(heat), static=0)
    tensors = [nk.asarray(array.copy(), sbp=nk.S(0))]
    assert sweeps_of(run.explain(9, tensors))
    with nk.profile(folder / "timeline.json"):
        found = run(9, tensors)
    assert nk.rank() or "sweep" in (folder / "timeline.json").read_text()
    assert_as_numpy(found, heat, [array], 9)


@pytest.mark.ranks
@pytest.mark.parametrize("static", [(), 0])
def test_ranks_that_differ_are_found_out(several, rng, static):
    _, (u,) = states(heat, rng)
    with blocking_small_grids(), pytest.raises(nk.comm.DivergenceError):
        nk.jit(looped(heat), static=static)(8 + 4 * bool(nk.rank()), [u])


@pytest.mark.ranks
@pytest.mark.parametrize("static", [(), 0])
def test_a_fault_before_the_loop_is_raised_on_every_rank(rng, static):
    def run(count, u, columns):
        return looped(heat)(count, [nk.take_along_axis(u, columns, axis=1)])[0]

    (array,), (u,) = states(heat, rng)
    columns = np.tile(np.arange(GRID[1]), (GRID[0], 1))
    with blocking_small_grids():
        jitted = nk.jit(run, static=static)
        good = nk.asarray(columns.copy(), sbp=nk.S(0))
        assert sweeps_of(jitted.explain(9, u, good))
        columns[-1, -1] = 1000
        with pytest.raises(IndexError):
            jitted(9, u, nk.asarray(columns, sbp=nk.S(0))).numpy()
        assert_as_numpy([jitted(9, u, good)], heat, [array], 9)


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", [nk.bfloat16, nk.int16, nk.complex64])
def test_dtypes(dtype, rng):
    def step(xp, t, u):
        u[1:-1] = u[:-2] - nk.roll(u[2:], 1, 1)
        return (u,)

    u = nk.asarray(rng.integers(-3, 4, GRID), sbp=nk.S(0)).astype(dtype)
    with blocking_small_grids():
        run = nk.jit(looped(step), static=0)
        assert sweeps_of(run.explain(7, [u]))
        (blocked,) = run(7, [u])
    with never_blocking():
        (unblocked,) = nk.jit(looped(step), static=0)(7, [u])
    assert blocked.numpy().tobytes() == unblocked.numpy().tobytes()
