"""Boxing between layouts and placements, and the functions on a placement that leaves ranks out."""

import itertools
import math

import numpy as np
import pytest
from catalogue import planned
from layouts import DEVICE, LONG, assert_matches, every_sbp, limits, placements, quarters, scattered
from programs import pick
from vocabulary import FIXED_SHAPES, operands, results

import nkern as nk
from nkern import B, P, S
from nkern.infer import TensorSpec

PENDING = [P, P("max"), P("min")]


def random_placement(rng, size):
    """Return some of so many ranks, in any order, on a mesh of up to three axes."""
    ranks, mesh = rng.permutation(size)[: pick(rng, [size, rng.integers(1, size + 1)])], []
    for _ in range(rng.integers(3)):
        left = len(ranks) // math.prod(mesh)
        mesh.append(pick(rng, [n for n in range(1, left + 1) if left % n == 0]))
    return nk.Placement(DEVICE, ranks.reshape(*mesh, -1))


def owned(spec, rank):
    mask, shard = np.zeros(spec.shape, bool), spec.shard(rank)
    if shard:
        mask[shard.slices] = True
    return mask


def test_a_rank_receives_exactly_what_it_lacks(rng):
    for trial in range(40):
        here = random_placement(rng, 8)
        source, target = (
            TensorSpec.create((13, 7), nk.int8, placement, pick(rng, every_sbp(placement, 2, False)))
            for placement in (here, random_placement(rng, 8) if trial % 2 else here)
        )
        plans = [planned(lambda x, to=target: [x.to(to.placement, to.sbp)], [source], rank)[0] for rank in range(8)]
        lacking = [np.sum(owned(target, rank) & ~owned(source, rank)) for rank in range(8)]
        received = [
            sum(math.prod(shape) for step in plan.collectives for peer, _, shape in step.receives if peer != plan.rank)
            for plan in plans
        ]
        assert received == lacking, (source, target)
        assert sum(step.nbytes for plan in plans for step in plan.collectives) == sum(lacking)
        assert all(len(plan.collectives) <= 1 for plan in plans)


@pytest.mark.ranks(4)
def test_any_layout_on_any_mesh_becomes_any_other():
    if nk.world_size() != 4:
        pytest.skip("it takes four ranks")
    rng = np.random.default_rng(4)
    for trial in range(600 if LONG else 40):
        source = random_placement(rng, nk.world_size())
        target = random_placement(rng, nk.world_size()) if trial % 3 else source
        before, after = (pick(rng, every_sbp(placement, 2, pick(rng, PENDING))) for placement in (source, target))
        whole = quarters(rng, pick(rng, [(5, 3), (9, 2), (1, 6), (0, 2)]), pick(rng, [np.float16, np.int8, np.bool_]))
        x = scattered(whole, source, before, rng).to(target, after)
        assert (x.placement, x.sbp) == (target, after)
        if nk.rank() in target:
            assert_matches(x, whole, 0, f"{before} on {source} to {after} on {target}")


def test_operands_on_different_placements_are_told_to_move():
    x, y = (TensorSpec.create((8, 8), float, nk.Placement("cpu", ranks), S(0)) for ranks in ([0, 1], [1, 2]))

    def assign(key):
        return lambda x, y: x.__setitem__(key(y), y)

    functions = [
        *(nk.add, nk.matmul, nk.isin, nk.linalg.solve, nk.linalg.lstsq, nk.outer, nk.meshgrid),
        *(assign(key) for key in (lambda y: ..., lambda y: np.arange(8), lambda y: y[:, 0] > 0)),
        lambda x, y: nk.concat([x, y]),
        lambda x, y: nk.einsum("ij,jk", x, y),
        lambda x, y: x[y.astype(int)],
        lambda x, y: nk.take_along_axis(x, y.astype(int), 0),
        lambda x, y: nk.searchsorted(x[0], y),
        lambda x, y: nk.quantile(x, y[0]),
        lambda x, y: nk.segment_sum(x, y[0].astype(int), 3),
        lambda x, y: nk.pad(x, 1, constant_values=y[0, 0]),
        lambda x, y: nk.diff(x, prepend=y),
    ]
    for (at, function), are_small in itertools.product(enumerate(functions), [False, True]):
        with limits(are_small), pytest.raises(nk.PlacementError, match=r"\.to\("):
            nk.jit(function).explain(x, y)
            pytest.fail(f"function {at} took them")


@pytest.mark.ranks
def test_ranks_that_are_left_out_run_the_same_lines(small_limits, rng):
    size = nk.world_size()
    if size < 3:
        pytest.skip("it takes three ranks")
    some = nk.Placement(DEVICE, np.arange(size - 1, 0, -1).reshape((2, 2) if size == 5 else -1))
    for name in list(FIXED_SHAPES)[size % 3 :: 3 if LONG else 9]:
        arrays = operands(name, rng)
        tensors = [scattered(x, some, [S(0), B][: some.ndim][::-1], rng) for x in arrays]
        with np.errstate(all="ignore"):
            expected = results(name, np, *arrays)
        for result, wanted in zip(results(name, nk, *tensors), expected, strict=True):
            assert (result.shape, result.placement) == (np.shape(wanted), some), name
            assert_matches(result.to(nk.Placement(DEVICE), B), wanted, 1e-9, name)
    a = np.array([3, 0, 1, 3, 2, 0, 2])
    x = nk.asarray(a, placement=some, sbp=[S(0)] * some.ndim)
    for shaped_by_data in (lambda x: x[x > 1], np.unique, np.flatnonzero, np.bincount, lambda x: np.repeat(x, x)):
        assert_matches(shaped_by_data(x).to(nk.Placement(DEVICE), B), shaped_by_data(a))


@pytest.mark.ranks(4, 3)
@pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])
def test_a_broadcast_tensor_meets_any_mesh_of_its_ranks(wrap):
    a = np.arange(30.0).reshape(5, 6)

    def f(xp, x, w):
        y = xp.zeros((5, 6))
        y[...] = x * xp.arange(6)
        return xp.sum((w - x) * y)

    for mesh in placements()[1:]:
        x, w = nk.asarray(a, placement=mesh, sbp=(S(0), S(1))), nk.ones(6)
        value, gradient = wrap(nk.value_and_grad(lambda w, x: f(nk, x, w)))(w, x)
        assert float(value) == f(np, a, np.ones(6)) and gradient.placement is w.placement
        assert_matches(gradient, np.sum(a * np.arange(6), 0))
