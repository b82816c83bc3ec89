"""How calls find each other: groups, instance keys, handles and `wait_for`."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import machines
import numpy as np
import pytest

import nkern as nk
from nkern import comm
from nkern.comm.service import engine

pytestmark = pytest.mark.comm


@pytest.mark.parametrize("by", ["size", "ranks", "communicator"])
def test_only_members_take_part(group, by):
    parity = nk.rank() % 2
    mates = [rank for rank in group.ranks if rank % 2 == parity]
    if by == "communicator":
        from mpi4py import MPI

        mates.reverse()
        half = comm.Group.from_mpi(MPI.COMM_WORLD.Split(parity, -nk.rank()))
    else:
        half = comm.Group(f"half {parity}", len(mates)) if by == "size" else comm.Group(7, ranks=mates[::-1])
    for _ in range(3 + parity):
        assert half.all_gather([nk.rank()]).tolist() == mates
    assert (half.ranks, half.rank, half.size) == (tuple(mates), mates.index(nk.rank()), len(mates))


def test_a_group_made_again_goes_on_counting(group):
    kept = comm.Group(np.int64(-3), np.int32(group.size))
    for turn in range(4):
        assert (kept if group.rank else comm.Group(-3, group.size)).all_reduce(turn) == turn * group.size


def test_key_spaces_are_apart(group):
    other = comm.Group("world", ranks=group.ranks)
    calls = [(group, {}), (other, {}), (other, {"instance": 0}), (other, {"instance": "0"})]
    calls += [(other, {"instance": "number 0"}), (other, {"instance": 0, "frame": 1})]
    calls += [(other, {"instance": 0, "iteration": 1}), (other, {"instance": -1}), (other, {"instance": -2})]
    calls += [(other, {"instance": '\ud800"\n{}'}), (other, {"instance": 2**70})]
    order = np.roll(range(len(calls)), group.rank).tolist()
    handles = {index: calls[index][0].all_reduce_async(index, **calls[index][1]) for index in order}
    assert float(nk.sum(nk.ones(9, sbp=nk.S(0)))) == 9
    assert all(handle.wait() == index * group.size for index, handle in handles.items())


def test_hundreds_in_flight_in_any_order_and_several_rounds_of_one_key(group):
    keys = [index % 100 for index in range(300)]
    random.Random(group.rank).shuffle(keys)
    rounds, handles = dict.fromkeys(keys, 0), []
    for key in keys:
        rounds[key] += 1
        value = key * 10 + rounds[key]
        handles.append((value, group.all_reduce_async(np.full(1 + key * 50, value), instance=key)))
    assert all((handle.wait() == value * group.size).all() for value, handle in handles)
    group.barrier()
    assert not [x for x in engine().live.values() if not x.failure] and not engine().held


def test_a_blocking_call_keeps_its_turn_behind_an_async_one(group):
    for turn in range(20):
        if (group.rank + turn) % 2:
            first = group.all_reduce_async(np.array(1), instance="turn")
            sums = [group.all_reduce(np.array(2), instance="turn"), first.wait()][::-1]
        else:
            sums = [group.all_reduce(np.array(value), instance="turn") for value in (1, 2)]
        assert sums == [group.size, 2 * group.size]


def test_threads_block_on_keys_in_any_order(group):
    def run(key):
        return [int(group.all_reduce(np.full(key * 9000 + 1, key + turn), instance=key)[-1]) for turn in range(10)]

    order = np.roll(range(4), group.rank).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, order)) == [[(key + turn) * group.size for turn in range(10)] for key in order]


def test_a_transfer_advances_while_nothing_calls_in(group):
    if "single-threaded" in machines.WORDS:
        pytest.skip("no other thread may call such an MPI")
    done = threading.Event()
    handle = group.all_reduce_async(np.ones(2**20))
    handle.add_done_callback(lambda _: done.set())
    deadline = time.monotonic() + 60
    while not done.is_set() and time.monotonic() < deadline:
        sum(range(10000))
    assert done.is_set() and handle.test() and (handle.wait() == group.size).all()


def test_callbacks_run_once_before_wait_returns_and_may_communicate(group, caplog):
    seen = []
    handle = group.all_reduce_async(1)
    handle.add_done_callback(lambda done: seen.append(int(group.all_reduce(done.wait(), instance="inner"))))
    handle.add_done_callback(lambda _: 1 / 0)
    assert handle.wait() == group.size and seen == [group.size**2]
    handle.add_done_callback(seen.append)
    assert seen == [group.size**2, handle] and "ZeroDivisionError" in caplog.text and not handle.cancel()


def test_a_callback_may_use_tensors_on_any_thread_and_does_not_hold_up_test(group):
    started, release, sums = threading.Event(), threading.Event(), []

    def callback(_):
        started.set()
        sums.append(float(nk.sum(nk.ones(7, sbp=nk.S(0)))))
        release.wait(60)

    if "single-threaded" not in machines.WORDS:
        handle = group.barrier_async(wait_for="go")
        handle.add_done_callback(callback)
        group.barrier(instance="go")
        if group.rank % 2 == 0:
            assert started.wait(60) and not handle.test()
        release.set()
        assert handle.wait() is None and sums == [7]


def test_testing_and_waiting_briefly_leave_it_running(several):
    if several.rank == 0:
        handle = several.barrier_async(instance="slow")
        assert not handle.test()
        with pytest.raises(comm.CollectiveTimeoutError, match="still running"):
            handle.wait(0.01)
    several.barrier()
    handle = handle if several.rank == 0 else several.barrier_async(instance="slow")
    while not handle.test():
        pass
    assert handle.wait() is None


def test_wait_for_orders_launches(group):
    ended, x = [], np.ones(4)[::2]
    # Its array is read only once the one that it waits for has written it.
    last = group.all_reduce_async(x, instance="last", wait_for=["middle"])
    first = group.all_reduce_async(np.ones(2**18), instance="first")
    middle = group.all_reduce_async(np.ones(2), out=x, instance="middle", wait_for=first)
    for handle in (first, middle, last):
        handle._instance.listeners.append(lambda instance: ended.append(instance.key))
    assert (last.wait() == group.size**2).all() and first.test()
    assert [key[1] for key in ended] == ["f", "m", "l"][3 - len(ended) :]
    assert group.all_reduce(1, wait_for=["first", last]) == group.size
    with pytest.raises(comm.CollectiveError):
        group.all_reduce(1, "sum", instance="bad")
    sending = group.send_async(x, group.rank, wait_for=["first", "bad"])
    assert (group.recv(2, float, group.rank) == x).all() and sending.wait() is None
    with pytest.raises(comm.CollectiveTimeoutError, match="its wait_for, 999"):
        group.all_reduce(1, instance="never", wait_for=[999], timeout=0.1)
