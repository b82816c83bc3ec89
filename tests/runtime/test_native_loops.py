"""A loop on the CPU takes no Python for each iteration, and yet can be interrupted, waited for and shared."""

import concurrent.futures
import sys
import time

import numpy as np
import pytest
from launch import script
from layouts import assert_matches, long

import nkern as nk
from nkern import B, S
from nkern.runtime.running import loops
from nkern.runtime.running.executable import Executable
from nkern.runtime.running.loop_segments import Segment

pytestmark = pytest.mark.cpu


def work_in_python(f, *arguments):
    """Return how often Python runs a plan, a step or a body's arithmetic during a call."""
    watched = {Executable.run.__code__, Segment.work_out.__code__}
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code in watched and calls.append(1))
    try:
        f(*arguments)
    finally:
        sys.setprofile(None)
    return len(calls)


def smoothed(i, u):
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u / abs(u).max()


def by_rows(i, u):
    u[i % 7] += 0.9**i * u[(i + 3) % 7]
    return u


def by_columns(i, u):
    u[:, i % 4 : i % 4 + 2] *= 1 - u[:, -1:] / (i + 50)
    return u


def transposed(i, u):
    return (u + u.T / 2) / 1.5


def branching(i, u):
    return nk.cond((i % 2 == 0) & (u.sum() > 0), lambda: u / 2, lambda: nk.fori_loop(0, i % 3, by_rows, u))


def drawing(i, u):
    return u + nk.random.normal(nk.random.fold_in(nk.random.key(0), i), (7,), "float64")


def scattered(i, u):
    at = nk.argmax(u[:, 0])
    u[at] = u[at] / 2
    return u


def in_parts(i, u):
    return nk.scan(lambda total, row: (total / 2 + row, total + row), 0 * u[0], u)[1] / 2


@pytest.mark.ranks(2, 1)
@pytest.mark.parametrize("body", [smoothed, by_rows, by_columns, transposed, branching, drawing, scattered, in_parts])
def test_an_iteration_takes_no_python(body, monkeypatch):
    a = np.random.default_rng(0).uniform(1, 2, (7, 7))
    repeated = nk.jit(lambda u, n: nk.fori_loop(0, n, body, u))
    for sbp in (S(0), S(1)) if nk.world_size() > 1 else (B,):
        u = nk.asarray(a, sbp=sbp)
        # A profile makes Python run each iteration.
        with monkeypatch.context() as patch:
            patch.setattr(loops, "timelines", True)
            expected = repeated(u, 9).numpy()
        assert np.array_equal(repeated(u, 9).numpy(), expected)
        # A rank that is kept waiting leaves that one collective to Python.
        assert 1 <= work_in_python(repeated, u, 60) < 30


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", ["complex64", *long("float32", "int16")])
def test_every_change_of_layout_is_made_natively(dtype):
    a = np.arange(60).reshape(3, 4, 5).astype(dtype)
    layouts = [S(2), B, S(1), S(2), nk.P, S(1), S(0), nk.P, B, S(0)]

    def body(i, x):
        for sbp in layouts:
            x = (x + 1).to(sbp=sbp)
        return x

    repeated = nk.jit(lambda x: nk.fori_loop(0, 4, body, x))
    for _ in range(2):
        assert_matches(repeated(nk.asarray(a, sbp=S(0))), a + 4 * len(layouts))


@pytest.mark.ranks(2)
def test_a_rank_that_is_late_is_waited_for():
    a = np.random.default_rng(0).uniform(1, 2, (7, 7))
    u = nk.asarray(a, sbp=S(0))
    repeated = nk.jit(lambda u: nk.fori_loop(0, 20, smoothed, u))
    for i in range(20):
        a = smoothed(i, a)
    for late in (None, 0, nk.world_size() - 1):
        time.sleep(0.15 if nk.rank() == late else 0)
        assert_matches(repeated(u), a)


def test_threads_run_one_loop_at_once():
    repeated = nk.jit(lambda u: nk.fori_loop(0, 2000, by_rows, u))
    arrays = np.random.default_rng(0).uniform(size=(4, 7, 7))
    repeated(nk.asarray(arrays[0]))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(repeated, map(nk.asarray, arrays)))
    for a, found in zip(arrays, results, strict=True):
        for i in range(2000):
            a = by_rows(i, a)
        assert_matches(found, a)


def test_a_large_loop_is_shared_among_threads(setting):
    setting("NKERN_THREADS", 2)
    a = np.random.default_rng(0).uniform(1, 2, (500, 500))
    found = nk.jit(lambda u: nk.fori_loop(0, 3, smoothed, u))(nk.asarray(a))
    for i in range(3):
        a = smoothed(i, a)
    assert_matches(found, a)


def test_ctrl_c_ends_an_endless_loop():
    result = script(
        """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for donate in ((), 0):
            spin = nk.jit(lambda x: nk.while_loop(lambda x: x.sum() > 0, lambda x: x * 1.0, x), donate=donate)
            spin(nk.zeros(3))
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                spin(nk.ones(3))
            except KeyboardInterrupt:
                print("interrupted", spin(nk.zeros(3)).tolist())
        """,
        timeout=120,
    )
    assert result.stdout.count("interrupted [0.0, 0.0, 0.0]") == 2


def test_the_watchdog_names_a_loops_collective():
    result = script(
        """
        import os, time
        total = nk.jit(lambda x: nk.fori_loop(0, 50, lambda i, x: x / x.sum(), x))
        x = nk.ones(4, sbp=nk.S(0))
        total(x).numpy()
        os.environ["NKERN_TIMEOUT"] = "0.5"
        if nk.rank():
            time.sleep(2)
        else:
            try:
                total(x)
            except nk.comm.CollectiveTimeoutError as error:
                print(error)
        """,
        2,
        timeout=120,
        check=False,
    )
    assert "all_reduce" in result.stdout and "rank 1" in result.stdout, result.stdout + result.stderr


def test_a_transfer_in_which_a_rank_stands_still_is_finished():
    result = script(
        """
        import os, signal, subprocess, sys
        from nkern.comm.keyspace import KeySpace

        resumed = []
        resume = KeySpace.resume
        KeySpace.resume = lambda *arguments: resumed.append(resume(*arguments))
        gathered = nk.jit(lambda x: nk.fori_loop(0, 8, lambda i, x: (x + 1).to(sbp=nk.P).to(sbp=nk.B), x))
        x = nk.zeros(2**20, "float64")
        gathered(x)
        for attempt in range(1, 60):
            if nk.rank():
                pause = f"sleep 0.005; kill -STOP {os.getpid()}; sleep 0.1; kill -CONT {os.getpid()}"
                child = subprocess.Popen(pause, shell=True)
            assert (gathered(x).local() == 8).all()
            if nk.rank():
                child.wait()
            if nk.comm.world().all_reduce(np.array([len(resumed)]))[0]:
                print("resumed")
                break
        """,
        2,
        timeout=120,
    )
    assert "resumed" in result.stdout
