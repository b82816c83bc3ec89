"""First and second derivatives at zeros, ties, knots, plateaus and equal singular values."""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from layouts import LONG, every_sbp, placements, scattered
from singular_points import PLAIN, RECORDED, SMOOTH, directions, named, weighted_sum

import nkern as nk

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = SMOOTH | PLAIN | RECORDED
TORCH = json.loads((Path(__file__).parents[2] / "data" / "gradients_torch.json").read_text())
# The shapes of these depend on the data.
EAGER_ONLY = ("unique", "histogram", "Tensor")
# An eager gradient of these is refused.
TRACED_ONLY = ("optim.",)
# An eager gradient finds the limit at these ties in a way of its own.
TIED = [name for name in SMOOTH if name.startswith(("linalg.eig", "linalg.svd", "linalg.lstsq"))]

# These give no float that depends smoothly on a tensor, or raise if its gradient is being taken.
NOT_DIFFERENTIABLE = """
    all allclose any argmax argmin argsort argwhere array_equal count_nonzero flatnonzero nanargmax nanargmin nonzero
    searchsorted unravel_index isclose isfinite isin isinf isnan signbit linalg.matrix_rank
    equal not_equal less less_equal greater greater_equal logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    arange linspace eye identity empty empty_like ones ones_like zeros zeros_like
    from_rank in_step per_rank should_stop
    from_local map_shards load load_npy load_safetensors save save_npy save_safetensors
    random.bernoulli random.categorical random.fold_in random.integers random.key random.normal random.split
    random.uniform
    broadcast_shapes can_cast finfo iinfo isdtype result_type calibrate profile rank world_size scope S stop_gradient
"""
# These take a function, and have test files of their own.
TRANSFORMS = """
    grad value_and_grad custom_gradient micro_batched mixed_precision op
    scan fori_loop while_loop cond vmap vjp jvp jacobian hessian
"""


@pytest.fixture(autouse=True)
def on_numpy(setting):
    """Compiling every case is left to the long run."""
    setting("NKERN_TARGET", "numpy")


def test_every_differentiable_function_has_a_case():
    spaces = {"": nk, **{f"{name}.": getattr(nk, name) for name in ("linalg", "fft", "nn", "optim", "random")}}
    public = {prefix + name: getattr(space, name) for prefix, space in spaces.items() for name in space.__all__}
    known = [named(nk, name.split()[0]) for name in (*CASES, *NOT_DIFFERENTIABLE.split(), *TRANSFORMS.split())]
    functions = {name: x for name, x in public.items() if callable(x) and not isinstance(x, type | nk.SBP)}
    assert len(functions) > 250
    assert [name for name, x in functions.items() if not any(x is other for other in known)] == []
    assert set(TORCH) == {"source", *RECORDED}


def loss(xp, name, *xs):
    """Where differences are taken, the sine makes the gradient that reaches the function depend on its arguments."""
    results = CASES[name][0](xp, *xs)
    if name not in RECORDED:
        results = [xp.sin(y) for y in results] if isinstance(results, tuple | list) else xp.sin(results)
    return weighted_sum(xp, results)


def derivatives(name, *xs):
    """Return the gradient, and the Hessian times a direction."""
    everything = tuple(range(len(xs)))

    def slope(*xs):
        first = nk.grad(functools.partial(loss, nk, name), everything)(*xs)
        return weighted_sum(nk, first, directions(CASES[name][1:])), first

    second, first = nk.grad(slope, everything, has_aux=True)(*xs)
    return first, second


def flat(parts):
    return np.concatenate([np.ravel(x).view(float) for x in parts])


def differences(name):
    """Return what `derivatives` should, by central differences for each real number among the arguments."""
    arrays = CASES[name][1:]
    point, direction = flat(arrays), flat(directions(arrays))
    ends = np.cumsum([x.nbytes // 8 for x in arrays])[:-1]

    def at(step):
        parts = np.split(point + step, ends)
        return loss(np, name, *(part.view(x.dtype).reshape(x.shape) for part, x in zip(parts, arrays, strict=True)))

    def gradient(step, size):
        return np.array([at(step + unit) - at(step - unit) for unit in np.eye(len(point)) * size]) / (2 * size)

    size = 3e-5
    return gradient(0, 1e-6), (gradient(direction * size, size) - gradient(-direction * size, size)) / (2 * size)


def check(name, is_traced, make=nk.asarray):
    function = functools.partial(derivatives, name)
    if name.startswith(TRACED_ONLY) or (is_traced and not name.startswith(EAGER_ONLY)):
        function = nk.jit(function)
    found = [flat([x.numpy() for x in parts]) for parts in function(*map(make, CASES[name][1:]))]
    if name in RECORDED:
        for order, ours, text in zip(("first", "second"), found, TORCH[name], strict=True):
            theirs = np.array(text.split(), float)
            is_defined = ~np.isnan(theirs)
            np.testing.assert_allclose(ours[is_defined], theirs[is_defined], 1e-8, 1e-10, err_msg=order)
    else:
        for order, ours, expected in zip(("first", "second"), found, differences(name), strict=True):
            tolerance = {"first": 1e-7, "second": 2e-5}[order] * max(1, abs(expected).max())
            np.testing.assert_allclose(ours, expected, 0, tolerance, equal_nan=False, err_msg=order)


def sweep(names, step):
    """Return the names, of which only one in `step` is tried outside the long run."""
    return [pytest.param(name, marks=[pytest.mark.long] * bool(at % step)) for at, name in enumerate(names)]


def on_an_awkward_layout(name):
    rng = np.random.default_rng([zlib.crc32(name.encode()), nk.world_size()])
    placement = placements()[rng.integers(len(placements()))]

    def make(x):
        # The first layout splits nothing.
        layouts = every_sbp(placement, x.ndim, pending=False)[bool(x.ndim) :]
        return scattered(x, placement, layouts[rng.integers(len(layouts))], rng)

    return make


@pytest.mark.parametrize("name", [*SMOOTH, *RECORDED, *sweep(PLAIN, 4)])
def test_under_jit(name):
    check(name, is_traced=True)


@pytest.mark.parametrize("name", [*sweep(TIED, 1), *sweep([name for name in CASES if name not in TIED], 12)])
def test_eagerly(name):
    check(name, is_traced=False)


@pytest.mark.ranks
@pytest.mark.parametrize("name", sweep(SMOOTH | RECORDED, 16))
def test_on_uneven_and_empty_shards(name):
    if LONG and nk.world_size() > 1 and zlib.crc32(name.encode()) % 4 != nk.world_size() % 4:
        pytest.skip("another number of ranks tries it")
    check(name, zlib.crc32(name.encode()) % 3 > 0, on_an_awkward_layout(name))


@pytest.mark.long
@pytest.mark.parametrize("name", SMOOTH | RECORDED)
def test_compiled(name, compiled):
    check(name, is_traced=True)
