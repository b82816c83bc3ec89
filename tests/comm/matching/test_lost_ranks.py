"""Ranks that stop, die, dawdle or wait for each other. A hang would show as the subprocess's timeout."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from launch import environment, find, script

START = "import os, signal, threading, time\nfrom nkern import comm\ng = comm.world()\n"
# These wait for seconds, so the quick run tries one transport.
TRANSPORTS = pytest.mark.parametrize(
    "env", [{}, pytest.param({"NKERN_SHARED_MEMORY": 0}, marks=pytest.mark.long)], ids=["shared memory", "mpi"]
)


def job(source, ranks, **options):
    return script(START + textwrap.dedent(source), ranks, **{"timeout": 90, **options})


def test_ranks_that_wait_for_each_other_all_raise_at_once():
    source = """
        calls = [
            lambda: comm.Group("pair", ranks=[0, 1]).all_reduce(1, instance="a"),
            lambda: g.recv(1, int, 2),
            lambda: nk.ones(3, sbp=nk.S(0), placement=nk.Placement("cpu", [0, 2])).numpy(),
        ]
        try:
            calls[g.rank]()
        except comm.DeadlockError as error:
            os.write(1, f"{error}\\n".encode())
    """
    out = job(source, 3).stdout
    assert out.count("ranks 0-2 are waiting for each other") == 3
    assert all(f"is waiting in {name}" in out for name in ('all_reduce "a"', "recv number 0", "all_gather of tensors"))


def test_a_rank_that_another_thread_can_free_is_not_deadlocked():
    source = """
        if g.rank:
            threading.Timer(4.5, g.barrier, kwargs={"instance": "a"}).start()
        for key in "b" if g.rank else "ab":
            g.barrier(instance=key)
    """
    assert "waiting" not in job(source, 2).stderr


@pytest.mark.timed
def test_a_rank_that_is_compiling_is_waited_for_and_one_that_holds_the_gil_is_named():
    source = """
        import ctypes
        from nkern.backends.cpu import loader
        from nkern.backends.cpu import merge
        from nkern.backends.cpu import target

        class Slow(merge.Merge):
            def emit(self, target):
                time.sleep(2.5)
                return super().emit(target)

        g.barrier()
        if g.rank:
            loader.load(Slow("add", np.dtype("f"), time.time()), target.host_target())
        g.barrier(timeout=1)
        other = g.barrier_async(instance="other") if g.rank else None
        if g.rank == 0:
            ctypes.PyDLL(None).sleep(3)
        try:
            g.barrier(timeout=0.5)
        except TimeoutError as error:
            os.write(1, f"{error}\\n".encode())
        (other or g.barrier_async(instance="other")).wait()
    """
    result = job(source, 2)
    assert "rank 1 is compiling at <string>:" in result.stderr
    assert result.stdout.count("rank 0 does not answer") == 2


@TRANSPORTS
@pytest.mark.timed
def test_a_rank_killed_mid_transfer_ends_the_job_and_leaves_nothing_of_ours(env):
    source = """
        x = np.ones(2**23)
        g.all_reduce(x, out=x)
        if g.rank == 1:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGKILL]).start()
        while True:
            g.all_reduce(x, "max", out=x)
    """
    before = set(os.listdir("/dev/shm"))
    assert job(source, 3, env=env, check=False).returncode != 0
    # MPICH leaves a file of its own.
    left = set(os.listdir("/dev/shm")) - before
    assert all(name.startswith(("mpich_shm", "sm_segment", "ucx")) for name in left)


@TRANSPORTS
@pytest.mark.timed
def test_a_rank_frozen_mid_transfer_fails_it_and_writes_nothing_late(env):
    source = """
        x, out = np.ones(2**24), np.empty(2**25)
        other = int(g.all_gather([os.getpid()])[1])
        g.all_gather(x, out=out)
        if g.rank == 0:
            # Its first element shows that the fast path has begun, and a number in the order that the engine has.
            out[2**24] = 0
            def freeze():
                while not (out[2**24] or [c for c in comm.service.engine().live.values() if c.order]):
                    time.sleep(0.0002)
                time.sleep(0.002)
                os.kill(other, signal.SIGSTOP)
            threading.Thread(target=freeze).start()
        try:
            g.all_gather(x, out=out, timeout=1, instance=1)
            g.all_gather(x, out=out, timeout=1, instance=2)
        except comm.CollectiveTimeoutError as error:
            os.write(1, f"{error}\\n".encode())
        out[...] = -1
        if g.rank == 0:
            os.kill(other, signal.SIGCONT)
        for turn in range(3):
            assert (g.all_reduce(x, instance="after") == 2).all()
        assert (out == -1).all()
    """
    out = job("import nkern.comm.service\n" + textwrap.dedent(source), 2, env=env).stdout
    assert "rank 1 does not answer" in out


@pytest.mark.timed
def test_what_a_sender_changes_after_giving_up_is_not_taken_for_its_message():
    source = """
        from nkern.comm.service import engine

        x, other, start = np.ones(10**5), int(g.all_gather([os.getpid()])[1]), engine().endpoint.start

        def freeze(*arguments):
            engine().endpoint.start, requests = start, start(*arguments)
            os.kill(os.getpid(), signal.SIGSTOP)
            return requests

        def once_frozen(*arguments):
            # Any sooner, the receiver could take the whole message before it stops, and the send would succeed.
            while "(stopped)" not in open(f"/proc/{other}/status").read():
                time.sleep(0.01)
            return start(*arguments)

        engine().endpoint.start = freeze if g.rank else once_frozen
        try:
            if g.rank:
                g.broadcast_recv(x.shape, x.dtype)
            else:
                g.broadcast_send(x, out=x, timeout=1)
        except comm.CollectiveTimeoutError:
            x[...] = -7
            os.kill(other, signal.SIGCONT)
            print("failed", end="")
    """
    assert job(source, 2, env={"NKERN_SHARED_MEMORY": 0}).stdout == "failed" * 2


def test_tensors_do_not_go_on_one_call_apart_after_a_timeout():
    source = """
        x = nk.ones(2, sbp=nk.S(0))
        x.numpy()
        os.environ["NKERN_TIMEOUT"] = "0.3"
        try:
            g.rank or x.numpy()
        except comm.CollectiveTimeoutError:
            pass
        g.barrier(timeout=60)
        for step in range(5):
            try:
                assert (x * step).numpy().tolist() == [step] * 2
            except comm.CollectiveError:
                pass
    """
    job(source, 2)


@pytest.mark.parametrize("busy", ["g.barrier(instance=g.rank)", "while True: g.all_reduce(np.ones(2**20))"])
@pytest.mark.timed
def test_ctrl_c_ends_the_job(busy):
    source = f"import numpy as np\n{START}g.barrier()\nprint('ready', flush=True)\n{busy}"
    command = [find(), "-n", "2", sys.executable, "-c", source]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        try:
            assert process.stdout.read(5) == b"ready"
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert b"waiting for each other" not in process.communicate(timeout=20)[1]
            assert process.returncode != 0
        finally:
            process.terminate()


@pytest.mark.timed
def test_what_was_started_is_finished_at_exit_and_an_unseen_failure_is_logged():
    source = """
        if g.rank == 0:
            g.send_async(np.arange(10**6), 1)
            g.barrier_async(instance="alone").add_done_callback(lambda _: time.sleep(0.3) or os.write(2, b"called"))
            g.barrier_async(instance="held", wait_for="never")
        else:
            time.sleep(0.5)
            print(g.recv(10**6, int, 0)[-1])
    """
    result = job(source, 2)
    assert result.stdout == "999999\n" and "called" in result.stderr
    assert "rank 1 ended without taking part" in result.stderr and "ended before it could start" in result.stderr


def test_a_daemon_thread_does_not_keep_the_job_alive():
    source = """
        threading.Thread(target=lambda: [g.barrier() for _ in iter(int, 1)], daemon=True).start()
        time.sleep(0.3)
    """
    assert job(source, 2, env={"NKERN_SHARED_MEMORY": 0}).returncode == 0


@pytest.mark.parametrize("start", ["MPI.Init()", "MPI.Init_thread()"])
@pytest.mark.long
def test_users_may_start_and_finalise_mpi_themselves(start):
    source = f"""
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        {start}
        from nkern import comm
        world = MPI.COMM_WORLD
        mine = np.zeros(1)
        request = world.Irecv(mine, MPI.ANY_SOURCE, MPI.ANY_TAG)
        if nk.rank():
            assert comm.Group(1, size=2).all_reduce_async(np.ones(10**5)).wait()[0] == 2
        world.Barrier()
        assert not request.Test()
        world.Barrier()
        world.Send(np.ones(1), (world.rank + 1) % 3)
        request.Wait()
        group = comm.world()
        assert group.all_reduce(mine) == group.all_reduce(mine) == 3
        MPI.Finalize()
        try:
            group.all_reduce(mine)
        except comm.CollectiveError as error:
            print("finalised" in str(error), end="")
    """
    result = script(source, 3, timeout=90)
    assert (result.stdout, result.stderr) == ("True" * 3, "")


def test_a_forked_child_is_refused_and_leaves_its_parent_alone():
    source = """
        x = np.ones(2)
        for _ in range(3):
            g.all_reduce(x)
        if not os.fork():
            try:
                g.all_reduce(x)
            except comm.CollectiveError as error:
                os.write(1, str(error).encode())
            os._exit(0)
        os.wait()
        assert g.all_reduce(x)[0] == 2
    """
    assert job(source, 2).stdout.count("forked") == 2


def test_a_shortage_of_shared_memory_on_one_rank_sends_all_to_mpi():
    source = """
        import resource
        g.all_reduce(np.ones(9), hint="direct")
        if g.rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        with comm.record() as calls:
            assert g.all_reduce(np.ones(9))[0] == g.all_reduce(np.ones(9))[0] == 2
        print(calls[1].transport, end="")
    """
    assert job(source, 2).stdout == "mpimpi"


@pytest.mark.timed
def test_a_rank_that_blocks_after_the_last_collective_is_named():
    source = """
        g.barrier()
        if g.rank == 0:
            threading.Event().wait()
        if g.rank == 2:
            threading.Thread(target=lambda: threading.Event().wait()).start()
    """
    result = job(source, 4, env={"NKERN_TIMEOUT": 5}, check=False)
    line = START.count("\n") + 5
    assert result.returncode and "longer than NKERN_TIMEOUT" in result.stderr
    assert "Rank 1 has ended" in result.stderr and "for ranks 0, 2 to end" in result.stderr
    assert f"rank 0 is running <string>:{line}\n  rank 2 is running <string>:{line + 2}" in result.stderr


@pytest.mark.long
def test_a_rank_that_works_on_alone_is_only_warned_of():
    source = """
        comm.launcher.DEFAULT_TIMEOUT = 0.5
        if g.rank == 1:
            time.sleep(2)
            print("done")
    """
    result = job(source, 3, env={"NKERN_TIMEOUT": "", "NKERN_WARN_AFTER": 0.3})
    assert result.stdout == "done\n" and "rank 1 is running" in result.stderr and "Rank 2" not in result.stderr
