"""Very many collectives, and very large ones. The long run makes them at full size, and takes 16 GiB of memory."""

import pytest
from launch import script
from layouts import LONG

TRANSPORTS = pytest.mark.parametrize("env", [{}, {"NKERN_SHARED_MEMORY": 0}], ids=["shared memory", "mpi"])


@pytest.mark.parametrize(
    "env", [{}, pytest.param({"NKERN_SHARED_MEMORY": 0}, marks=pytest.mark.long)], ids=["shared memory", "mpi"]
)
@pytest.mark.timed
def test_memory_stays_flat(env):
    """Every key is new. Python's own count of its blocks shows a leak long before the resident size does."""
    count = 10**6 if LONG else 100000
    source = f"""
        import gc, resource, sys
        g, x = nk.comm.world(), np.ones(4)

        def run(keys):
            for key in keys:
                if key % 50:
                    g.all_reduce(x, instance=key if key % 2 else None)
                else:
                    g.all_reduce_async(x, instance=str(key)).wait()
            gc.collect()
            return sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        nk.comm.matching.keys.REMEMBERED_KEYS = 64
        before, after = run(range(-9000, 0)), run(range({count}))
        assert after[0] - before[0] < 1000 and after[1] - before[1] < 4096, (before, after)
    """
    script(source, 2, env=env, timeout=3000)


@TRANSPORTS
def test_results_are_freed_without_the_garbage_collector(env):
    source = """
        import gc, time, weakref
        g, x = nk.comm.world(), np.ones(2**16)
        gc.disable()
        calls = [g.all_reduce, g.all_gather, g.all_to_all, g.reduce_scatter, lambda x: g.all_reduce_async(x).wait()]
        results = [weakref.ref(call(x)) for call in calls * 2]
        g.barrier()
        for _ in range(500):
            time.sleep(0.01 * any(result() is not None for result in results))
        assert all(result() is None for result in results), results
    """
    script(source, 2, env=env)


def test_a_report_to_the_watchdog_keeps_no_callers_arrays():
    source = """
        import gc, weakref
        from nkern.comm.matching.reports import report_on
        from nkern.comm.service import engine

        def caller():
            x = np.ones(3)
            with engine().lock:
                report_on(engine(), 0)
            return weakref.ref(x)

        nk.comm.world().barrier()
        gc.disable()
        assert caller()() is None
    """
    script(source)


@pytest.mark.long
@TRANSPORTS
def test_arrays_over_2_gib(env):
    source = """
        g, count = nk.comm.world(), 2**31 + 8
        x = np.zeros(count, np.uint8)
        for hint in ("auto", "auto", "mpi"):
            x[-1] = 7 - g.rank
            y = g.broadcast_recv(count, x.dtype, hint=hint) if g.rank else g.broadcast_send(x, hint=hint)
            assert y[-1] == y.sum() == 7
            del y
            y = g.all_gather(x[: 8 if g.rank == 0 else None], hint=hint)
            assert y.size == count + 8 and y[-1] == y.sum() == 6
            del y
            assert g.all_to_all(x, hint=hint).sum() == g.reduce_scatter(x, hint=hint).sum() == 13 * g.rank
            wide = x.view(np.int32)
            assert g.all_reduce(wide, out=wide, hint=hint) is wide and x[-1] == x.sum() == 13
    """
    script(source, 2, env=env)
