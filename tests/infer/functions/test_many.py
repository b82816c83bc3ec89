"""The ways that functions take for many ranks or many values, and for ranks that hold nothing."""

import numpy as np
import pytest
from layouts import DEVICE, assert_matches, placements, scattered

import nkern as nk
from nkern.infer.functions import factorising

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("dtype", [float, complex])
def test_triangles_meet_in_a_tree(dtype, monkeypatch, rng):
    monkeypatch.setattr(factorising, "_FAN_IN", 2)
    for rows in (9, 14, 60):
        a = rng.normal(size=(rows, 4 if dtype is float else 8)).view(dtype)
        x = scattered(a, nk.Placement(DEVICE), [nk.S(0)], rng)
        found = nk.jit(lambda x: (*nk.linalg.qr(x), nk.linalg.qr(x, "r")))(x)
        for result, expected in zip(found, (*np.linalg.qr(a), np.linalg.qr(a, "r")), strict=True):
            assert_matches(result, expected)


def test_no_rank_holds_every_triangle_or_every_candidate():
    line = nk.Placement("cpu", range(512))
    tall, long = (nk.infer.TensorSpec.create(shape, float, line, nk.S(0)) for shape in [(2**17, 128), 2**26])
    assert nk.jit(nk.linalg.qr).explain(tall).peak_memory < 100 * 128 * 128 * 8
    assert nk.jit(lambda x: nk.top_k(x, 2**24)).explain(long).peak_memory < 10 * 2**17 * 8


def test_many_values(rng):
    a, among = rng.integers(0, 3000, 2**16), rng.integers(0, 3000, 600)
    x = nk.asarray(a, sbp=nk.S(0))
    assert_matches(nk.isin(x, nk.asarray(among, sbp=nk.S(0))), np.isin(a, among))
    assert_matches(nk.top_k(x, 40_000, mode="smallest").indices, np.argsort(a, stable=True)[:40_000])


def test_a_mask_needs_nothing_of_ranks_outside_the_placement():
    x = nk.arange(4.0, placement=nk.Placement(DEVICE, [nk.world_size() - 1]), sbp=nk.S(0))
    x[x > 1] = np.array([7.0, 8.0])
    assert x[np.array([True, False, True, True])].to(nk.Placement(DEVICE)).tolist() == [0, 7, 8]


def test_assigning_one_number_by_a_mask_sends_nothing():
    def clear(x):
        x[x > 0] = 0

    mesh = nk.Placement("cpu", [[0, 1], [2, 3]])
    assert not nk.jit(clear).explain(nk.infer.TensorSpec.create((64, 64), float, mesh, (nk.S(0), nk.S(1)))).collectives


def test_the_gradient_through_a_pending_mask(rng):
    a, mask, mesh = rng.normal(size=(7, 6)), rng.random(7) < 0.5, placements()[-1]
    x, chosen = scattered(a, mesh, (nk.B, nk.S(1)), rng), scattered(mask, mesh, (nk.P, nk.S(0)), rng)
    assert_matches(nk.grad(lambda x: x[chosen].sum())(x), mask[:, None] * np.ones(6))


def test_a_split_is_kept_on_any_number_of_ranks(rng):
    x = nk.asarray(rng.normal(size=(40, 3)), sbp=nk.S(0))
    kept = [nk.sort(x, 0), nk.argsort(x, 0), x.cumsum(0), nk.flip(x), nk.roll(x, 1, 0), nk.linalg.svd(x, False).U]
    assert {y.sbp for y in kept} == {(nk.S(0),)}
