"""Seeded scans, alone and in micro-batches, beside NumPy's loops and finite differences. They also run on a GPU."""

import numpy as np
import pytest
import scan_programs
from layouts import DEVICE, EAGER_TO_SPLIT, assert_matches, each_seed, every_sbp, placements, scattered

import nkern as nk
from nkern import B


@pytest.mark.ranks(3, 1, 4)
def test_random_bodies_on_random_layouts(setting):
    setting("NKERN_TARGET", "numpy")
    for rng in each_seed(16):
        check_a_random_scan(rng)


def check_a_random_scan(rng):
    program, arrays = scan_programs.draw(rng), scan_programs.arguments(rng)
    meshes = [*placements(), nk.Placement(DEVICE, range(nk.world_size())[::-2])]
    mesh, everywhere = meshes[rng.integers(len(meshes))], nk.Placement(DEVICE)
    layouts = [every_sbp(mesh, x.ndim) for x in arrays]
    tensors = [scattered(x, mesh, own[rng.integers(len(own))], rng) for x, own in zip(arrays, layouts, strict=True)]
    wrap = [nk.jit, lambda f: f, lambda f: nk.jit(f, auto=True, cluster=EAGER_TO_SPLIT)][rng.integers(3)]

    def loss(xp, scan, *arguments):
        results = program(xp, scan, *arguments)
        return scan_programs.loss(xp, results), results

    grads, results = wrap(nk.grad(lambda *xs: loss(nk, nk.scan, *xs), (0, 1, 2), has_aux=True))(*tensors)
    for x, expected in zip(results, program(np, scan_programs.looped, *arrays), strict=True):
        assert_matches(x.to(everywhere, B), expected, 1e-9)
    for at, g in enumerate(grads):
        step = rng.normal(size=g.shape) * 1e-6
        ends = [[*arrays[:at], arrays[at] + side * step, *arrays[at + 1 :]] for side in (1, -1)]
        above, below = (loss(np, scan_programs.looped, *end)[0] for end in ends)
        np.testing.assert_allclose(np.sum(g.to(everywhere, B).numpy() * step), (above - below) / 2, 1e-5, 1e-12)


@pytest.mark.ranks(3, 1)
def test_compiled_micro_batches_of_a_scan_over_layers(compiled, rng):
    def loss(xp, scan, ws, x):
        h, _ = scan(lambda h, w: (xp.tanh(h @ w), []), x, ws, reverse=False)
        return xp.mean(h * h)

    ws, x = rng.normal(size=(3, 4, 4)), rng.normal(size=(7, 4))
    mean = nk.micro_batched(lambda ws, x: loss(nk, nk.scan, ws, x), 3)
    value, g = nk.value_and_grad(mean)(nk.asarray(ws, sbp=nk.S(0)), nk.asarray(x, sbp=nk.S(0)))
    assert_matches(value, loss(np, scan_programs.looped, ws, x))
    step = rng.normal(size=ws.shape) * 1e-6
    above, below = (loss(np, scan_programs.looped, ws + side * step, x) for side in (1, -1))
    np.testing.assert_allclose(np.sum(g.numpy() * step), (above - below) / 2, 1e-5)


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4, 2)])
def test_views_are_stacked(shape, rng):
    def views(_, x):
        return None, [x.T, x[::2, 1:], x[::-1, 0], x[1, 1]]

    xs = rng.normal(size=shape)
    _, expected = scan_programs.looped(views, None, xs, reverse=False)
    for found, wanted in zip(nk.scan(views, None, nk.asarray(xs))[1], expected, strict=True):
        assert_matches(found, wanted)
