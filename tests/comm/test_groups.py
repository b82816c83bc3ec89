import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layouts import assert_matches, quarters

import nkern as nk
from nkern import comm
from nkern.comm.transports import messages

pytestmark = pytest.mark.ranks


@pytest.fixture
def group():
    return comm.world()


@pytest.fixture
def several(group):
    if group.size == 1:
        pytest.skip("one rank cannot disagree")
    return group


@pytest.mark.parametrize("shape", [(), (0, 2), (7, 3), (9001, 2)])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_collectives_beside_numpy(group, shape, dtype, rng, monkeypatch):
    monkeypatch.setattr(messages, "SEGMENT", 2**13)
    everyone = np.stack([quarters(rng, shape, dtype) for _ in group.ranks])
    mine = np.asfortranarray(everyone[group.rank]).reshape(shape)
    for merge, function in [("add", np.sum), ("mul", np.prod), ("min", np.min), ("max", np.max)]:
        assert_matches(group.all_reduce(mine, merge), function(everyone, 0).astype(dtype))
    assert_matches(group.all_reduce(mine, final="div"), everyone.mean(0).astype(dtype))
    assert_matches(group.all_gather(mine), np.concatenate(everyone) if shape else everyone)
    sent = group.broadcast_send(mine) if group.rank == group.size - 1 else group.broadcast_recv(shape, dtype)
    assert_matches(sent, everyone[-1])
    if shape:
        parts = np.array_split(everyone, group.size, 1)[group.rank]
        assert_matches(group.reduce_scatter(mine), parts.sum(0).astype(dtype))
        assert_matches(group.all_to_all(mine), np.concatenate(parts))
        expected = everyone.sum(0).astype(dtype)
        assert group.all_reduce(mine, out=mine) is mine
        assert_matches(mine, expected)


def test_unequal_gathers_halves_and_special_values(group):
    assert group.all_gather(np.full(group.rank, group.rank)).tolist() == [r for r in group.ranks for _ in range(r)]
    assert group.all_reduce(np.float16(60000), final="div") == 60000
    assert group.all_reduce(np.ones(2, nk.bfloat16)).tolist() == [group.size] * 2
    assert np.isnan(group.all_reduce(np.nan if group.rank == 0 else 1.0, "max"))
    bits = group.all_gather(group.all_reduce(np.random.default_rng(group.rank).normal(size=(1, 9001))))
    assert (bits == bits[0]).all()


def test_only_members_take_part(group):
    mates = [rank for rank in group.ranks if rank % 2 == nk.rank() % 2]
    half = comm.Group(key=7, ranks=mates[::-1])
    for _ in range(1 + nk.rank() % 2):
        assert half.all_gather(nk.rank()).tolist() == mates


def test_keys_match_in_any_order_across_threads(group):
    keys = [{"instance": "a"}, {"instance": "a", "iteration": 1}, {"instance": 1}, {"instance": "1"}]
    order = np.roll(range(4), group.rank).tolist()
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda index: int(group.all_reduce(index, **keys[index])), order))
    assert sums == [index * group.size for index in order]


def test_members_that_disagree_all_raise_and_carry_on(several):
    group, odd = several, several.rank == 1
    calls = [
        (lambda: group.all_gather(np.ones(() if odd else (2, 3))), r"(?s)\(2, 3\).*rank 1: \(\) +test_groups.py:\d+"),
        (lambda: group.all_reduce(np.ones(2, "f" if odd else "d")), "(?s)float64.*float32"),
        (lambda: group.all_reduce(1, "max" if odd else "add"), "merge=max"),
        (lambda: group.barrier() if odd else group.all_reduce(1), "barrier"),
        (lambda: group.broadcast_recv((), int), "Exactly one"),
        (lambda: group.all_reduce(1, "sum" if odd else "add"), "on rank 1.*merge is one of"),
        (lambda: group.all_reduce(np.ones(2), out=np.ones(2 + odd)), "on rank 1.*out must be"),
        (lambda: group.all_gather(np.ones(1), out=np.ones(group.size + odd)), "Its shape is"),
        (lambda: nk.ones(4 + odd, sbp=nk.S(0)).numpy(), r"\(5,\) float64 S\(0\) -> B"),
    ]
    for call, pattern in calls:
        with pytest.raises(comm.CollectiveError, match=pattern):
            call()
    assert group.all_reduce(1) == group.size


def test_a_timeout_names_the_keys_and_the_missing_rank(several):
    several.barrier()
    if several.rank < 2:
        pair, (mine, theirs) = comm.Group("pair", ranks=[0, 1]), ["ab", "ba"][several.rank]
        time.sleep(0.1)
        with pytest.raises(
            TimeoutError, match=f'(?s)"{mine}".*for rank {1 - several.rank}.*instead started "{theirs}"'
        ):
            pair.all_reduce(1, instance=mine, timeout=1.5)


@pytest.mark.parametrize("ranks", [[], [99], "ab", [0, 0]])
def test_bad_groups_are_refused(ranks):
    with pytest.raises(comm.CollectiveError):
        comm.Group(1, ranks=ranks)
