"""`from_rank` and `in_step`, on ranks that differ."""

import collections

import numpy as np
import pytest

import nkern as nk
from nkern import comm

pytestmark = [pytest.mark.ranks, pytest.mark.cpu]
Pair = collections.namedtuple("Pair", "first second")


def values(seed):
    rng = np.random.default_rng(seed)
    return {
        "arrays": [rng.random((3, seed + 2)).T, np.empty((0, seed)), np.array(seed), np.arange(4, dtype=">i4") + seed],
        "odd": [np.array(["é", str(seed)]), np.array([seed], "M8[D]"), np.ones(2, [("a", "f4", (2,)), ("b", "u1")])],
        "half": np.full(3, seed, nk.bfloat16),
        "large": rng.random(300_000),
        "plain": (seed, -0.0, float("inf"), 1j, b"\xff", "\udc80", None, np.float32(seed)),
        seed: rng.bit_generator.state,
    }


@pytest.mark.parametrize("others", [None, object(), "own"], ids=["none", "anything", "own"])
def test_every_rank_gets_one_ranks_tree(others):
    last = nk.world_size() - 1
    given = values(nk.rank()) if nk.rank() == last or others == "own" else others
    found, expected = nk.from_rank(given, last), values(last)
    assert repr(found) == repr(expected)
    assert found["large"].tobytes() == expected["large"].tobytes()
    assert nk.rank() != last or not np.shares_memory(found["large"], given["large"])


def test_containers_are_the_same_on_every_rank():
    assert repr(nk.from_rank(Pair(nk.rank(), [nk.rank()]))) == "Pair(first=0, second=[0])"
    found = nk.from_rank(Pair(1, 2) if nk.rank() == 0 else None)
    assert found == (1, 2) and (type(found) is tuple) == (nk.world_size() > 1)


def test_some_ranks_agree_among_themselves(several):
    rest = nk.Placement("cpu", range(1, several.size))
    if nk.rank() == 0:
        with pytest.raises(nk.PlacementError):
            nk.from_rank(0, 1, placement=rest)
        return
    assert nk.from_rank(nk.rank(), 1, placement=rest) == 1
    assert list(nk.in_step(range(nk.rank()), placement=rest)) == [0]


def test_what_cannot_be_sent_raises_on_every_rank():
    for value, message in [
        ({"a": {1, 2}}, "'a' is a set, which cannot be sent"),
        (np.array([None]), "Python objects"),
        (np.ma.array([1]), "mask"),
        ([nk.ones(2)], "'0' is a tensor"),
    ]:
        with pytest.raises(nk.ArgumentTypeError, match=f"on rank 0: .*{message}"):
            nk.from_rank(value if nk.rank() == 0 else None)
    with pytest.raises(nk.ArgumentError, match="rank is 99"):
        nk.from_rank(1, 99)
    with pytest.raises(nk.TracingError):
        nk.jit(lambda: nk.from_rank(1))()
    assert nk.from_rank(nk.rank()) == 0


def test_ranks_that_pass_different_options_raise(several):
    with pytest.raises(comm.CollectiveError, match="disagree on rank"):
        nk.from_rank(1, nk.rank())
    with pytest.raises(comm.CollectiveError, match="disagree on longest"):
        list(nk.in_step([1], longest=nk.rank() == 0))


def test_a_loop_ends_with_the_shortest_or_the_longest():
    own, size = list(range(2 + nk.rank())), nk.world_size()
    totals = [float(nk.from_local(np.array([i]), sbp=nk.S(0)).sum()) for i in nk.in_step(own)]
    assert totals == [0, size]
    assert list(nk.in_step(own, longest=True, fill=-1)) == own + [-1] * (size - 1 - nk.rank())
    assert list(nk.in_step(range(nk.rank()))) == []
    with pytest.raises(nk.ArgumentError, match="longest=True"):
        nk.in_step(own, fill=0)


@pytest.mark.parametrize(
    "fail, kind",
    [(lambda: {}["k"], KeyError), (lambda: open(""), FileNotFoundError), (b"\xff".decode, UnicodeError)],  # noqa: SIM115
)
def test_one_loaders_exception_reaches_every_rank(fail, kind):
    last, seen = nk.world_size() - 1, []

    def loader():
        yield 1
        yield fail() if nk.rank() == last else 2

    with pytest.raises(kind, match=f"(?s)the loader of rank {last} raised .*test_agreeing.py") as caught:
        seen.extend(nk.in_step(loader()))
    assert seen == [1] and isinstance(caught.value, comm.CollectiveError)
    assert isinstance(caught.value.__cause__, kind) == (nk.rank() == last)
    with pytest.raises(TypeError, match="not iterable"):
        list(nk.in_step(None if nk.rank() == last else [1]))
