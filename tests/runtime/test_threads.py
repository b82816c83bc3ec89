import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from launch import script

import nkern as nk
from nkern import kernels
from nkern.arrays import memory
from nkern.runtime.running.program import Program


def work(x):
    q = x.reshape(1, 3, 100, -1)[..., :40]
    return [
        kernels.softmax(x),
        kernels.softmax(x, 0),
        kernels.matmul(x, x.T),
        kernels.matmul(x[:1], x.T),
        kernels.matmul(x.reshape(-1, 30).T, x.reshape(-1, 30)),
        kernels.matmul(x[:, :20], x[:20]),
        kernels.matmul(x.astype(nk.bfloat16), x.T.astype(nk.bfloat16)),
        kernels.attention(q, q, q, causal=True),
        nk.sum(x).numpy(),
    ]


def test_the_thread_count_changes_no_bit(setting, rng):
    x = rng.normal(size=(300, 1001)).astype(np.float32)
    results = []
    for threads in (1, 2, 3, 7):
        setting("NKERN_NUM_THREADS", threads)
        results.append([array.tobytes() for array in work(x)])
    assert all(result == results[0] for result in results)


def test_python_threads_call_at_once(setting, rng):
    setting("NKERN_NUM_THREADS", 3)
    inputs = rng.normal(size=(4, 300, 1001)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [*inputs] * 5))
    for found, expected in zip(results, [*map(work, inputs)] * 5, strict=True):
        assert all(map(np.array_equal, found, expected))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads another thread's clock")
def test_a_worker_that_went_idle_while_python_ran_joins_the_next_call():
    result = script(
        """
        import sys, threading, time
        from nkern.backends.cpu.runner import _ACTIVE
        from nkern.backends.cpu.thread_pool import ThreadPool
        pool = ThreadPool(2)
        def call(_):
            pool._words[_ACTIVE // 8] = 1
            (worker,) = (x for x in threading.enumerate() if x.name == "nkern-1")
            clock, deadline = time.pthread_getcpuclockid(worker.ident), time.monotonic() + 20
            enough = time.clock_gettime(clock) + 0.02
            while time.clock_gettime(clock) < enough and time.monotonic() < deadline:
                time.sleep(0.01)
            pool._words[_ACTIVE // 8] = 0
            print(time.monotonic() < deadline)
        sys.setswitchinterval(60)
        pool._lead(call, b"")
        sum(range(10**7))
        pool._lead(call, b"")
        """,
        timeout=120,
    )
    assert result.stdout == "True\nTrue\n"


def test_a_forked_child_computes_and_compiles():
    result = script(
        """
        import multiprocessing
        x = np.ones((300, 300))
        def child(scale):
            return nk.kernels.matmul(x, x)[0, 0] + nk.kernels.fuse(lambda x: nk.tanh(x - 1) + x * scale)(x)[0, 0]
        nk.kernels.matmul(x, x)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print([float(value) for value in [*pool.map(child, [1, 2]), child(3)]])
        """,
        env={"NKERN_NUM_THREADS": 2},
        timeout=120,
    )
    assert result.stdout == "[301.0, 302.0, 303.0]\n"


def test_ranks_share_the_cores_for_kernels_and_blas():
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("cores cannot be chosen here")
    cores = sorted(os.sched_getaffinity(0))[:2]
    result = script(
        f"""
        import os, threadpoolctl
        from nkern.runtime.cores import thread_count
        os.sched_setaffinity(0, {cores})
        nk.rank()
        print({{thread_count(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}})
        """,
        2,
    )
    assert result.stdout.count("{1}") == 2


@pytest.mark.parametrize("name", ["NKERN_NUM_THREADS", "NKERN_TARGET", "NKERN_VECTOR"])
def test_a_bad_setting_is_named(name, setting):
    setting(name, "many")
    with pytest.raises(nk.SetupError, match=name):
        kernels.relu(np.ones(2**15))


def test_memory_is_aligned_reused_and_bounded(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_BYTES", 2**22)
    monkeypatch.setattr(memory.pool, "workspace_bytes", 0)
    memory.pool.shrink(0)
    view = memory.empty((2**17,), nk.float32)[5:]
    first = memory.address(view) - 20
    assert first % 64 == 0
    assert memory.address(other := memory.empty((2**17,), nk.float32)) != first
    del view
    assert memory.address(memory.empty((2**17,), nk.float32)) == first != memory.address(other)
    for size in range(20):
        memory.empty((2**20 + size * 2**16,), nk.uint8)
    assert 0 < memory.pool.idle_bytes <= 2**22


def test_a_workspace_beyond_the_bound_is_kept_for_the_next_call(monkeypatch):
    for name in ("IDLE_BYTES", "IDLE_WHILE_GROWING"):
        monkeypatch.setattr(memory, name, 2**21)
    monkeypatch.setattr(memory.pool, "workspace_bytes", 0)
    f, x = kernels.fuse(lambda x: nk.sum((x @ x.T) @ x)), np.ones((1500, 8), np.float32)
    f(x)
    monkeypatch.setattr(memory.pool, "_fresh", None)
    assert f.explain(x).arena > 2**23 and f(x) == pytest.approx(1500**2 * 64)


def test_a_tensor_that_one_thread_changes_while_another_reads_it():
    """Without the GIL the two run at once. A read may see old and new elements, but none from elsewhere."""
    source = """
        import sys, threading
        sys.setswitchinterval(1e-5)
        x, one, steps = nk.zeros(8), nk.ones(8), 5000
        step = nk.jit(lambda x, one: x + one)
        def change():
            global x
            for _ in range(steps):
                x += one
        writer = threading.Thread(target=change)
        writer.start()
        while writer.is_alive():
            for seen in ((x + one).numpy(), step(x, one).numpy()):
                assert ((1 <= seen) & (seen <= steps + 1)).all(), seen
        print(x.tolist() == [steps] * 8)
    """
    assert script(source).stdout == "True\n"


@pytest.mark.parametrize("change, error", [("assign", "another thread"), ("donate", "donated")])
def test_a_tensor_that_changes_after_its_plan_was_chosen_is_refused(change, error, monkeypatch):
    x, run = nk.ones(4000)[::1000], Program.run
    changes = {"assign": lambda: x.__iadd__(nk.ones(4)), "donate": lambda: nk.jit(nk.negative, donate=0)(x)}

    def overtaken(program, *arguments):
        monkeypatch.setattr(Program, "run", run)
        changes[change]()
        return run(program, *arguments)

    double = nk.jit(lambda x: x * 2)
    double(x)
    monkeypatch.setattr(Program, "run", overtaken)
    with pytest.raises(nk.Error, match=error):
        double(x)
