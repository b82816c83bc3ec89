"""`should_stop` is true on every rank at the same call."""

import multiprocessing
import signal
import subprocess
import sys
import time

import handlers
import pytest
from launch import environment, find

import nkern as nk
from nkern import comm


@pytest.fixture(autouse=True)
def own_handlers():
    with handlers.restored():
        yield


@pytest.mark.ranks
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_one_ranks_signal_stops_all(number):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    assert nk.should_stop() is False
    is_chosen = nk.rank() == nk.world_size() - 1
    if is_chosen:
        signal.raise_signal(number)
    assert nk.should_stop() is True and nk.should_stop()
    assert bool(heard) == (is_chosen and number == signal.SIGUSR1)


def test_a_second_ctrl_c_raises_and_a_new_cell_starts_afresh():
    nk.should_stop()
    signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert not nk.should_stop()
    signal.raise_signal(signal.SIGINT)
    assert nk.should_stop()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_still_be_terminated():
    nk.should_stop()
    context = multiprocessing.get_context("fork")
    started = context.Event()
    worker = context.Process(target=lambda: (started.set(), time.sleep(20)))
    worker.start()
    started.wait()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.ranks
def test_misuse_is_named(several):
    with pytest.raises(nk.TracingError):
        nk.jit(lambda: nk.should_stop())()
    x = nk.ones(8, sbp=nk.S(0))
    with pytest.raises(comm.CollectiveError, match="should_stop"):
        nk.should_stop() if nk.rank() == 0 else x.numpy()


LOOP = """
import os, nkern as nk
w, steps = nk.zeros(8, sbp=nk.S(0)), 0
while not nk.should_stop():
    w += 1
    steps += 1
    if steps == 1 and nk.rank() == 0:
        os.write(1, b"started\\n")
nk.save({path!r}, {{"w": w, "steps": steps}})
"""


@pytest.mark.parametrize("name", ["SIGTERM", *(pytest.param(x, marks=pytest.mark.long) for x in ("SIGINT", "SIGUSR1"))])
def test_the_launcher_forwards_a_signal(name, tmp_path):
    if name != "SIGUSR1" and "HYDRA" not in subprocess.getoutput(f"{find()} --version"):
        pytest.skip("Open MPI's launcher kills the job on this signal")
    command = [find(), "-n", "2", sys.executable, "-c", LOOP.format(path=str(tmp_path / "run"))]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"started\n"
            job.send_signal(getattr(signal, name))
            assert job.wait(60) == 0
        finally:
            job.kill()
    saved = nk.load(tmp_path / "run")
    assert saved["w"].tolist() == [saved["steps"]] * 8
