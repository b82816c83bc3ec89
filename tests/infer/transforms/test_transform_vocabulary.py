"""Every function under `vmap` beside a Python loop, and under `jvp` beside finite differences, on awkward layouts."""

import zlib

import differentiable
import numpy as np
import pytest
import vocabulary
from layouts import assert_matches, every_sbp, placements, scattered

import nkern as nk

pytestmark = [pytest.mark.ranks(3, 1, 2, 4), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

EXAMPLES = 4
QUICK = {"assignment", "cross_entropy", "attention", "boxing", "take", "layer_norm", "vectors"}
QUICK |= {"sort", "top_k", "searchsorted", "assigning by arrays", "complex scans", "solve of complex128", "real fft"}


@pytest.fixture(autouse=True)
def nothing_compiled(setting):
    setting("NKERN_TARGET", "numpy")


def from_vocabulary(name):
    return (lambda *xs: vocabulary.results(name, nk, *xs)), lambda rng: vocabulary.operands(name, rng)


def from_derivatives(name):
    function, *shapes = differentiable.CASES[name]

    def drawn(rng):
        return [
            np.asarray(rng.uniform(0.25, 2, s) * (1 if type(s) is list else rng.choice([-1, 1], s))) for s in shapes
        ]

    return (lambda *xs: [function(*xs)]), drawn


# For each name, a function that gives a list of tensors, and one that draws its operands.
TRACEABLE = {name: from_derivatives(name) for name in differentiable.CASES}
TRACEABLE |= {f"{name}'" if name in TRACEABLE else name: from_vocabulary(name) for name in vocabulary.FIXED_SHAPES}
CASES = TRACEABLE | {f"free {name}": from_vocabulary(name) for name in vocabulary.FREE_SHAPES}


def each_case(cases, needs_floats=False):
    names = [name for name, (_, drawn) in cases.items() if not needs_floats or floats(drawn(np.random.default_rng(0)))]
    marked = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.long]) for name in names]
    return pytest.mark.parametrize("name", marked)


def floats(arrays):
    return [at for at, x in enumerate(arrays) if x.dtype.kind in "fc"]


def generator(name, salt):
    return np.random.default_rng([zlib.crc32(f"{name}{salt}".encode()), nk.world_size()])


def anywhere(arrays, rng):
    placement = placements()[rng.integers(len(placements()))]
    options = [every_sbp(placement, x.ndim) for x in arrays]
    return [scattered(x, placement, own[rng.integers(len(own))], rng) for x, own in zip(arrays, options, strict=True)]


def batch(drawn, rng):
    """Return each example's arrays, the same as `vmap` takes them, and their axes. At least one is mapped."""
    examples = [drawn(rng) for _ in range(EXAMPLES)]
    axes = [None if rng.random() < 0.3 else int(rng.integers(x.ndim + 1)) for x in examples[0]]
    if set(axes) == {None}:
        axes[rng.integers(len(axes))] = 0
    examples = [[examples[0][at] if axis is None else own[at] for at, axis in enumerate(axes)] for own in examples]
    columns = zip(*examples, strict=True)
    wholes = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in zip(columns, axes, strict=True)]
    return examples, wholes, tuple(axes)


def loss_of(function):
    return lambda *xs: sum(nk.sum(nk.sin(nk.real(y * (0.6 + 0.8j)) / 8)) for y in function(*xs))


@each_case(TRACEABLE)
def test_vmap_is_a_loop(name, small_limits):
    rng = generator(name, small_limits)
    function, drawn = CASES[name]
    examples, wholes, axes = batch(drawn, rng)
    tensors = anywhere(wholes, rng)
    found = nk.vmap(function, axes)(*tensors)
    looped = [[y.numpy() for y in function(*map(nk.asarray, own))] for own in examples]
    for at, (y, expected) in enumerate(zip(found, zip(*looped, strict=True), strict=True)):
        assert_matches(y, np.stack(expected), 1e-9, f"result {at}, axes {axes} of {[x.spec for x in tensors]}")


@each_case(TRACEABLE, needs_floats=True)
def test_gradients_inside_and_outside_vmap(name):
    rng = generator(name, "gradient")
    function, drawn = CASES[name]
    examples, wholes, axes = batch(drawn, rng)
    varied = floats(wholes)
    loss = loss_of(function)
    tensors = anywhere(wholes, rng)
    gradient = nk.jit(nk.grad(loss, varied))
    looped = [[g.numpy() for g in gradient(*map(nk.asarray, own))] for own in examples]
    inside = nk.vmap(nk.grad(loss, varied), axes)(*tensors)
    outside = nk.jit(nk.grad(lambda *xs: nk.vmap(loss, axes)(*xs).sum(), varied))(*tensors)
    for at, a, b, expected in zip(varied, inside, outside, zip(*looped, strict=True), strict=True):
        note = f"operand {at}, axes {axes} of {[x.spec for x in tensors]}"
        assert_matches(a, np.stack(expected), 1e-7, note)
        assert_matches(b, sum(expected) if axes[at] is None else np.stack(expected, axes[at]), 1e-7, note)


@pytest.mark.parametrize("is_traced", [False, True])
@each_case(CASES, needs_floats=True)
def test_jvp_is_the_slope(name, is_traced):
    rng = generator(name, is_traced)
    function, drawn = CASES[name]
    arrays, directions = drawn(rng), drawn(rng)
    varied = floats(arrays)
    tensors = anywhere(arrays, rng)

    def with_floats(others, xs):
        given = dict(zip(varied, xs, strict=True))
        return function(*(given.get(at, x) for at, x in enumerate(others)))

    def pushed(*xs):
        return nk.jvp(lambda *own: with_floats(xs, own), [xs[at] for at in varied], [directions[at] for at in varied])

    def at_step(step):
        moved = [nk.asarray(arrays[at] + step * directions[at]) for at in varied]
        return [y.numpy() for y in with_floats(list(map(nk.asarray, arrays)), moved)]

    results, tangents = (nk.jit(pushed) if is_traced and name in TRACEABLE else pushed)(*tensors)
    for at, (y, t, above, below) in enumerate(zip(results, tangents, at_step(1e-6), at_step(-1e-6), strict=True)):
        assert t.spec is y.spec.resolved()
        expected = (above - below) / 2e-6 if above.dtype.kind in "fc" else np.zeros_like(above)
        assert_matches(t, expected, 2e-5, f"result {at} of {[x.spec for x in tensors]}")
