"""Tensors as users meet them: creation, boxing, placements, and behaving as values."""

import copy
import itertools
import threading
import time

import numpy as np
import pytest
from layouts import DEVICE, address, assert_matches, every_sbp, placements, quarters, scattered

import nkern as nk
from nkern import B, P, S

pytestmark = pytest.mark.ranks


def test_boxing_between_any_layouts_and_placements(rng):
    size = nk.world_size()
    parts = [range(size // 2, size), range(size // 2 + 1), [0], [[size - 1]]]
    everywhere = [*placements()[::2], *(nk.Placement(DEVICE, ranks) for ranks in parts)]
    for source, target in itertools.product(everywhere, repeat=2):
        pairs = list(itertools.product(every_sbp(source, 2), every_sbp(target, 2)))
        for index in rng.permutation(len(pairs))[: 256 if source is target else 8]:
            before, after = pairs[index]
            whole = quarters(rng, [(5, 3), (2, 7), (0, 4)][rng.integers(5) % 3], [np.float16, np.int32][index % 2])
            x = scattered(whole, source, before, rng).to(target, after)
            assert (x.shape, x.placement, x.sbp) == (whole.shape, target, after)
            if nk.rank() in target:
                shard = x.spec.shard(nk.rank())
                assert x.local().shape == shard.shape
                assert_matches(x, whole, 0, f"{before} on {source} to {after} on {target}")


def test_other_pending_reductions(rng):
    whole = quarters(rng, (5, 3), np.float32)
    kinds = [P, P("max"), P("min"), P("prod"), S(1), B]
    for before, after in itertools.product(kinds, kinds):
        assert_matches(scattered(whole, nk.Placement(DEVICE), (before,), rng).to(sbp=after), whole, 0)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types_stay_pending_through_linear_ops(name, target, rng):
    a, b = (quarters(rng, shape, getattr(nk, name)) for shape in [(3, 5), (5, 4)])

    def linear(xp, product):
        product[1] -= product[0] + product[0]
        return xp.sum(xp.concat([product.T, -product.T])[[0, 7, 2]], axis=0)

    product = nk.asarray(a, sbp=S(1)) @ nk.asarray(b, sbp=S(0))
    result = linear(nk, product)
    assert (result.sbp, result.local().dtype) == ((P,), np.float32)
    assert_matches(result, linear(np, a.astype(float) @ b.astype(float)).astype(a.dtype))


def test_threads_of_the_same_name_meet():
    totals = {}

    def total(value):
        time.sleep(0.05 * ((value + nk.rank()) % 2))
        totals[value] = int(nk.sum(nk.full(6, value, sbp=S(0))))

    threads = [threading.Thread(target=total, args=(value,), name=f"summing {value}") for value in (1, 2)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert totals == {1: 6, 2: 12}


def test_cuts_are_array_splits_or_what_was_given():
    whole, rank, size = np.arange(14).reshape(7, 2), nk.rank(), nk.world_size()
    assert nk.asarray(whole, sbp=S(0)).local().tolist() == np.array_split(whole, size)[rank].tolist()
    x = nk.from_local(whole if rank == size - 1 else whole[:0], sbp=S(0))
    for kept in (x, x + 1, x[:, ::-1], nk.zeros_like(x), nk.asarray(x, nk.int8), x.reshape(7, 1, 2)):
        assert len(kept.local()) == (7 if rank == size - 1 else 0)
    assert x.to(sbp=S(0)).local().tolist() == np.array_split(whole, size)[rank].tolist()


def test_faults_reported_against_other_libraries(target):
    def split(values, dtype=float):
        return nk.asarray(values, dtype, sbp=S(0))

    assert [float(nk.mean(split(values))) for values in ([1, 2, 3, 4, 10], [7])] == [4, 7]
    assert float(nk.max(nk.exp(split([0, 0])))) == 1
    assert float(nk.sum(split([1, 2, 3, 4])) + 5) == 15
    assert float(nk.clip(nk.sum(nk.ones(6, sbp=S(0))), max=4)) == 4
    assert nk.argmax(nk.asarray([[0, 1, 2, 9, 3, 4]], sbp=S(1)), axis=1).numpy().tolist() == [3]
    for value in (30000, 2**-24):
        assert float(nk.mean(split([value] * 4, nk.float16))) == value
    mixed = nk.from_local(np.array([3.0, -1.0][nk.rank() % 2] + nk.world_size()), sbp=P)
    assert float(mixed * np.inf) == float(mixed * nk.asarray(np.inf)) == np.inf
    halves = nk.from_local(np.float16([60000, 60000, -60000, -60000, 0][nk.rank()]), sbp=P)
    assert halves.local().dtype == np.float32
    # Only a total that float16 cannot hold overflows, as in NumPy.
    assert float(halves / 4) == [15000, np.inf, 15000, 0, 0][nk.world_size() - 1]
    assert np.signbit(nk.asarray([-0.0, -0.0], sbp=S(0)).to(sbp=P).numpy()).all()


@pytest.mark.parametrize("sbp", [B, S(0), P])
def test_creation(sbp, target):
    cases = [
        ("zeros", [(5, 2)], {}),
        ("ones", [5], {"dtype": nk.int8}),
        ("full", [(3, 2), 7], {}),
        ("full", [(3, 2), np.float32(1.5)], {}),
        ("full", [(3, 2), [True, False]], {}),
        ("arange", [7], {}),
        ("arange", [9, -3, -4], {}),
        ("arange", [0.5, 2, 0.3], {"dtype": nk.float32}),
        ("arange", [3, 1], {}),
        ("linspace", [-1, 2, 7], {}),
        ("linspace", [0, 1, 4], {"endpoint": False}),
        ("eye", [5, 3], {"k": -1}),
        ("asarray", [[[1, 2], [3, 4], [5, 6]]], {"dtype": nk.float16}),
        ("ones_like", [np.zeros((4, 2), np.uint8)], {}),
        ("full_like", [np.zeros(4, np.float32), -2], {}),
    ]
    for name, arguments, options in cases:
        x = getattr(nk, name)(*arguments, **options, sbp=sbp)
        assert x.sbp == (sbp,)
        assert x.local().flags.c_contiguous
        assert_matches(x, getattr(np, name)(*arguments, **options), note=name)


def test_functions_beside_numpy(rng):
    a, b = quarters(rng, (3, 4, 5), float), quarters(rng, (5, 4, 2), float)
    index = np.array([[0, -1], [2, 1]])
    functions = [
        lambda xp, a, b: xp.tensordot(a, b, ([1, 2], [1, 0])),
        lambda xp, a, b: xp.tensordot(a, b, 1),
        lambda xp, a, b: xp.vecdot(a, b[:, :, 0].T),
        lambda xp, a, b: xp.stack([a, a * 2], axis=-2),
        lambda xp, a, b: xp.concat([a, b], axis=None),
        lambda xp, a, b: xp.squeeze(xp.moveaxis(xp.expand_dims(a, (0, 2)), 1, -1)),
        lambda xp, a, b: xp.matrix_transpose(xp.swapaxes(a, 0, 1)),
        lambda xp, a, b: xp.std(a, axis=(0, 2), correction=1, keepdims=True),
        lambda xp, a, b: xp.prod(a, axis=1) + xp.all(a, axis=1) + xp.argmin(a, axis=1),
        lambda xp, a, b: xp.clip(a, -1, b[:, 0, 0]) ** 3 + abs(a) ** 0.5 + (a + 9) ** -2,
        lambda xp, a, b: a[1, :, index],
        lambda xp, a, b: a[:, 1, index],
        lambda xp, a, b: a[..., [4, 0], None],
    ]
    for function, sbp in itertools.product(functions, [B, S(0), S(2)]):
        assert_matches(function(nk, nk.asarray(a, sbp=sbp), nk.asarray(b, sbp=sbp)), function(np, a, b))


def test_ranks_outside_a_placement_hold_the_shape_and_run_their_own_programs():
    last = nk.Placement("cpu", [nk.world_size() - 1])
    x = nk.asarray(np.ones((3, 2)), placement=last, sbp=S(0))
    y = nk.sum(x @ np.ones((2, 4)), axis=0)
    assert y.shape == (4,)
    if nk.rank() not in last:
        for ask in (y.numpy, y.local, lambda: float(y[0])):
            with pytest.raises(nk.PlacementError, match=r"\.to\(placement"):
                ask()
        with nk.scope(nk.Placement("cpu", range(nk.world_size() - 1))):
            assert int(nk.sum(nk.from_local(np.ones(2, int), sbp=S(0)))) == 2 * nk.world_size() - 2
    assert y.to(placement=nk.Placement("cpu")).numpy().tolist() == [6] * 4
    like = nk.empty_like(nk.ones((5, 2), nk.int8, sbp=S(1)), placement=last)
    assert (like.shape, like.dtype, like.placement, like.sbp) == ((5, 2), nk.int8, last, (S(1),))


def test_a_pending_sum_is_resolved_once():
    x = nk.sum(nk.ones((6, 3), sbp=S(0)), axis=0)
    addend = x.local().copy()
    with nk.comm.record() as calls:
        results = [x + 1, nk.exp(x), nk.jit(lambda x: x * x)(x), x.numpy(), repr(x)]
    assert [call.op for call in calls] == ["all_reduce"] * (nk.world_size() > 1)
    assert (x.sbp, x.local().tolist(), results[2].numpy().tolist()) == ((P,), addend.tolist(), [36] * 3)
    x *= 2
    assert (x + 1).numpy().tolist() == [13] * 3


@pytest.mark.parametrize("size", [10, 50000])
@pytest.mark.cpu
def test_arrays_and_copies_do_not_change_with_a_tensor(size, target):
    array = np.zeros(size)
    x, borrowed = nk.asarray(array, sbp=S(0)), nk.asarray(array, sbp=S(0), copy=False)
    assert np.shares_memory(borrowed.local(), array)
    watchers = [x.copy(), x.flatten(), copy.copy(x), nk.asarray(x, sbp=S(0)), nk.reshape(array, (-1, 1))]
    exported, whole = x.local(), x.numpy()
    x += 1
    x[::2] = 5
    borrowed[1:] = 3
    watchers[0][0] = 9
    assert not array.any() and not exported.any() and not whole.any()
    array += 1
    assert [float(nk.sum(w)) for w in watchers] == [9, 0, 0, 0, 0]
    assert (float(nk.sum(x)), float(nk.sum(borrowed))) == (3 * size, 3 * size - 3)
    with pytest.raises(ValueError, match="read-only"):
        x.local()[...] = 0


@pytest.mark.parametrize("size", [10, 50000])
def test_updates_are_in_place_when_nothing_shares_the_buffer(size, target):
    x, expected = nk.arange(size, dtype=float, sbp=S(0)), np.arange(size, dtype=float)
    home = address(x)
    for y in (x, expected):
        y += 1
        y[3:7] = -1
        y[y > 8] = 0
        y *= np.full(size, 2, np.float32)
    assert address(x) == home
    for y in (x, expected):
        y[1:] = y[:-1]
        y += y[::-1]
        y[2] += 5
    assert x.sbp == (S(0),)
    assert_matches(x, expected)


@pytest.mark.cpu
def test_conversions():
    x = nk.asarray([[1, 2], [3, 4]], sbp=S(0))
    assert (len(x), int(x[1, 0]), bool(x[0, 0] > 1), [10, 20][x[0, 0]]) == (2, 3, False, 20)
    assert [np.asarray(row).tolist() for row in x] == np.from_dlpack(x.to(sbp=B)).tolist() == [[1, 2], [3, 4]]
    assert f"{x[1, 1] / 3:.2f}" == "1.33"
    assert np.from_dlpack(nk.arange(3)[::-1]).strides == (8,)
    assert nk.clip(x.astype(nk.uint8), -1, 300).numpy().tolist() == [[1, 2], [3, 4]]
    assert "shape=(2, 2), dtype=int64, sbp=S(0)" in repr(x)
    if nk.world_size() > 1:
        with pytest.raises(BufferError, match="shard would pass for the whole"):
            np.from_dlpack(x)
