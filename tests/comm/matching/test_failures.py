"""Every member hears what went wrong, and the next collective works."""

import signal
import time

import machines
import numpy as np
import pytest

import nkern as nk
from nkern import comm

pytestmark = pytest.mark.comm

LINE = r" +test_failures.py:\d+"


@pytest.fixture
def pair(several, request):
    """Ranks 0 and 1. Every rank leaves together, so that none is late for the next test."""
    several.barrier()
    yield comm.Group(request.node.name, ranks=[0, 1]) if several.rank < 2 else None
    several.barrier()


def test_members_that_disagree_all_raise_and_carry_on(several):
    group, odd = several, several.rank == 1
    calls = [
        (lambda: group.all_gather(np.ones(() if odd else (2, 3))), rf"(?s)\(2, 3\){LINE}.*rank 1: \(\){LINE}"),
        (lambda: group.all_reduce(np.ones((1, 2) if odd else 2)), rf"(?s)on shape.*\(2,\).*{LINE}.*\(1, 2\).*{LINE}"),
        (lambda: group.all_reduce(np.ones(2, "f" if odd else "i")), "(?s)on dtype.*int32.*float32"),
        (lambda: group.all_reduce(1, "max" if odd else "add"), "(?s)merge=add.*merge=max"),
        (lambda: group.all_reduce(1, final="div" if odd else "id"), "(?s)final=id.*final=div"),
        (lambda: group.all_reduce(1, hint="ring" if odd else "auto"), "on hint"),
        (lambda: group.barrier() if odd else group.all_reduce(1), "(?s)on operation.*all_reduce.*barrier"),
        (lambda: group.broadcast_recv((), int), "Exactly one"),
        (lambda: group.broadcast_send(np.ones(2)), rf"on the sender.\n  ranks 0-\d: sends{LINE}"),
        (lambda: group.all_reduce(1, "sum" if odd else "add"), "on rank 1.*merge is one of"),
        (lambda: group.all_reduce(np.ones(2), out=np.ones(2 + odd)), "on rank 1.*out must be"),
        (lambda: group.all_gather(np.ones(1), out=np.ones(group.size + odd)), "the result's shape"),
        (lambda: group.reduce_scatter(np.ones(1), out=np.ones(1)), "the result's shape"),
        (lambda: nk.ones(4 + odd, sbp=nk.S(0)).numpy(), r"\(5,\) float64 S\(0\) -> B"),
    ]
    for call, pattern in calls * 2:
        with pytest.raises(comm.CollectiveError, match=pattern):
            call()
        assert group.all_reduce(np.ones(2)).tolist() == [group.size] * 2


def test_bad_arguments_are_named(group):
    frozen, x = np.broadcast_to(np.ones(1), 2), np.ones(2)
    calls = [
        (lambda: group.all_reduce(np.array(["a"])), "dtype <U1"),
        (lambda: group.all_reduce(nk.ones(2)), "not tensors"),
        (lambda: group.all_reduce(np.ma.ones(2)), "mask"),
        (lambda: group.all_reduce([[1], [1, 2]]), "inhomogeneous"),
        (lambda: group.all_reduce(x, ["add"]), "merge is one of"),
        (lambda: group.all_reduce(True, final="div"), "bools"),
        (lambda: group.all_reduce(x, out=frozen), "read-only"),
        (lambda: group.all_reduce(x, out=[0, 0]), "not list"),
        (lambda: group.all_reduce(x, out=np.ones(2, "f")), "not float32"),
        (lambda: group.all_reduce(x, timeout=0), "positive"),
        (lambda: group.all_reduce(x, timeout=float("nan")), "positive"),
        (lambda: group.all_reduce(x, hint="pigeon"), "hint is one of"),
        (lambda: group.all_reduce(x, subdiv_offsets=[9]), "subdiv_offsets holds"),
        (lambda: group.all_reduce(x, subdiv_offsets=[0], hint="direct"), "is for hint"),
        (lambda: group.all_reduce_async(x, wait_for=[1.5]), "float"),
        (lambda: group.all_reduce(x, instance=1.5), "an int or a str"),
        (lambda: group.all_reduce(x, instance="k" * 10**6), "at most"),
        (lambda: group.all_reduce(x, root=0), "no option 'root'"),
        (lambda: group.all_gather(x, subdiv_offsets=[0]), "no option"),
        (lambda: group.barrier(out=x), "no option"),
        (lambda: group.all_gather(1.0), "no axis 0"),
        (lambda: group.reduce_scatter(1.0), "scalar"),
        (lambda: group.all_to_all(np.ones(()) if group.size == 1 else np.ones(1)), "equal parts"),
        (lambda: group.broadcast_recv(-1, int), "negative"),
        (lambda: group.send(x, group.size), "position"),
        (lambda: comm.Group(1.5, 1), "int or str key"),
        (lambda: comm.Group(1), "size or a list"),
        (lambda: comm.Group(1, 0), "size 0"),
        (lambda: comm.Group("large", group.size + 1), "the job has"),
        (lambda: comm.Group.from_mpi(None), "intracommunicator"),
        *((lambda ranks=ranks: comm.Group(1, ranks=ranks), "ranks") for ranks in ([], [99], "ab", [0, 0])),
    ]
    for call, pattern in calls:
        assert group.all_reduce(x).tolist() == [group.size] * 2
        with pytest.raises(comm.CollectiveError, match=pattern):
            call()
    assert comm.Group("large", group.size).all_reduce(1) == group.size


def test_a_group_whose_members_disagree_fails_on_all(several):
    if several.size > 2 and several.rank < 2:
        with pytest.raises(comm.MismatchError, match=f"(?s)group size.*size 2{LINE}.*size 3{LINE}"):
            comm.Group("sizes", 2 + several.rank).barrier()
        with pytest.raises(comm.MismatchError, match=f"(?s)ranks 0-1{LINE}.*ranks 0-2{LINE}"):
            comm.Group("lists", ranks=range(2 + several.rank)).barrier()
    comm.Group("bound", ranks=several.ranks)
    with pytest.raises(comm.MismatchError, match="stays bound"):
        comm.Group("bound", 1)
    several.barrier()


def test_a_timeout_warns_first_and_names_the_keys_and_the_missing_rank(pair, caplog):
    if pair:
        mine, theirs = ["ab", "ba"][pair.rank]
        pattern = f'(?s)"{mine}".*for rank {1 - pair.rank}.*(is waiting in|gave up on) all_reduce "{theirs}"'
        with pytest.raises(comm.CollectiveTimeoutError, match=pattern):
            pair.all_reduce(1, instance=mine, timeout=1)
        assert f"for rank {1 - pair.rank}" in caplog.text
        assert pair.all_reduce(1, instance="c") == 2


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_member_fails_too_and_its_data_lands_nowhere(pair, late):
    if pair:
        out = np.zeros(2**17)
        for _ in range(2):
            pair.all_reduce(out, out=out, instance="step")
        if pair.rank == late:
            pair.barrier_async(instance="given up").wait()
        with pytest.raises(comm.CollectiveTimeoutError, match=f"for rank {late}"):
            pair.all_reduce(np.ones(2**17), out=out, instance="step", timeout=None if pair.rank == late else 0.1)
        if pair.rank != late:
            pair.barrier(instance="given up")
        assert (pair.all_reduce(np.full(2**17, 2.0), instance="step") == 4).all() and not out.any()


@pytest.mark.parametrize("canceller", [0, 1])
def test_cancelling_fails_that_instance_alone_on_every_member(pair, canceller):
    if pair:
        other = pair.all_reduce_async(1, instance="other")
        if pair.rank == canceller:
            handle = pair.all_reduce_async(1, instance="doomed")
            assert handle.cancel() and handle.test()
        pair.barrier()
        with pytest.raises(comm.CancelledError, match=f"rank {canceller} cancelled it"):
            handle.wait() if pair.rank == canceller else pair.all_reduce(1, instance="doomed")
        assert other.wait() == pair.all_reduce(1, instance="doomed") == 2


def test_a_cancellation_that_races_the_verdict_has_one_outcome(group):
    for turn in range(60):
        handle = group.all_reduce_async(np.ones(5000))
        if group.rank == turn % group.size:
            time.sleep(turn % 7 * 1e-4)
            handle.cancel()
        try:
            outcome = handle.wait()[0]
        except comm.CancelledError:
            outcome = -1
        assert set(group.all_gather([float(outcome)]).tolist()) in ({-1}, {group.size})


def test_an_interrupted_transfer_fails_on_all_and_the_next_one_works(pair, monkeypatch):
    if pair:
        pair.barrier()
        with monkeypatch.context() as patch, pytest.raises(comm.CollectiveError, match=r"on rank 1.*MemoryError"):
            if pair.rank == 1:
                patch.setattr("nkern.comm.matching.progress.bytes_of", lambda _: (_ for _ in ()).throw(MemoryError()))
            pair.all_reduce_async(np.ones(2**18)).wait()
        for _ in range(3):
            assert (pair.all_reduce(np.ones(2**18)) == 2).all()


def test_an_exception_from_anywhere_in_a_call_reaches_the_others(pair):
    class Opaque:
        def __array__(self, **_):
            raise RuntimeError("it needs its gradient")

    def interrupt(*_):
        raise KeyboardInterrupt

    if pair:
        x, handler = np.ones(3), signal.signal(signal.SIGALRM, interrupt)
        for delay in (0.005, 0.1):
            for _ in range(3):
                pair.all_reduce(x, instance="step")
            if pair.rank == 0:
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    pair.all_reduce(x, instance="step")
            pair.barrier_async().wait()
            if pair.rank == 1:
                with pytest.raises(comm.CancelledError, match="KeyboardInterrupt"):
                    pair.all_reduce(x, instance="step")
        signal.signal(signal.SIGALRM, handler)
        with pytest.raises(comm.CollectiveError, match="needs its gradient"):
            pair.all_reduce(Opaque() if pair.rank else x, instance="step")
        assert pair.all_reduce(2 * x, instance="step")[0] == 4


def test_waiting_yields_the_core(pair):
    if pair and machines.SHARES_MEMORY:
        pair.barrier()
        start = time.process_time()
        time.sleep(pair.rank)
        pair.barrier()
        assert time.process_time() - start < 0.3
