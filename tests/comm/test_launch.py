"""How jobs start and end. A hang would show as the subprocess's timeout."""

import sys

import pytest
from launch import find, run, script

WAIT = "nk.sum(nk.ones(9, sbp=nk.S(0))).numpy()"


@pytest.mark.parametrize("launcher", ["mpiexec", "mpirun"])
def test_both_launchers_work(launcher):
    assert script(f"print(int({WAIT}), end='')", 2, launcher=launcher).stdout == "99"


@pytest.mark.parametrize(
    "culprit",
    ["nk.rank() == 1", "nk.rank() >= 0", "'1' in (os.getenv('PMI_RANK'), os.getenv('OMPI_COMM_WORLD_RANK'))"],
    ids=["one rank", "every rank", "before MPI starts"],
)
def test_an_exception_prints_one_traceback_and_ends_the_job(culprit):
    result = script(f"import os\nif {culprit}: raise KeyError('planted')\n{WAIT}", 3, timeout=60, check=False)
    assert result.returncode != 0
    assert result.stderr.count("Traceback") == result.stderr.count("KeyError: 'planted'") == 1


@pytest.mark.parametrize("status", [0, 3])
def test_a_rank_that_leaves_early_is_named(status):
    result = script(f"if nk.rank() == 1: raise SystemExit({status})\n{WAIT}", 3, timeout=60, check=False)
    assert result.returncode != 0
    assert "rank 1 ended without taking part" in result.stderr


def test_a_rank_that_never_starts_mpi_is_not_waited_for_in_silence():
    source = "import os, time\nif '1' in (os.getenv('PMI_RANK'), os.getenv('OMPI_COMM_WORLD_RANK')): time.sleep(600)\n"
    result = script(source + WAIT, 2, env={"NKERN_TIMEOUT": 2}, timeout=60, check=False)
    assert result.returncode != 0
    assert "first use of nkern" in result.stderr


def test_a_job_starts_quietly_with_no_timeout_and_no_warnings():
    assert "Traceback" not in script(WAIT, 2, env={"NKERN_TIMEOUT": "inf", "NKERN_WARN_AFTER": "inf"}).stderr


def test_a_sleeping_rank_is_named_at_the_timeout():
    source = f"import os, time\nif nk.rank() == 2: time.sleep(600)\nos.environ['NKERN_TIMEOUT'] = '2'\n{WAIT}"
    result = script(source, 3, timeout=60, check=False)
    assert result.returncode != 0
    assert " s for rank 2" in result.stderr


def test_an_index_fault_that_nothing_reads_still_fails_the_job():
    result = script("nk.take(nk.ones(3), nk.asarray([0, 7], sbp=nk.S(0)))", 2, timeout=60, check=False)
    assert result.returncode != 0
    assert "index 7 is out of range" in result.stderr


def test_a_launcher_of_another_mpi_is_refused():
    result = script("nk.rank()", env={"SLURM_STEP_NUM_TASKS": 2}, timeout=60, check=False)
    assert result.returncode != 0
    assert "each believes that it is rank 0 of 1" in result.stderr


def test_without_an_mpi_library_one_rank_works_and_more_are_refused():
    missing = {"MPI4PY_LIBMPI": "no-such-library.so"}
    assert (
        script(f"print(nk.rank(), nk.world_size(), {WAIT}, nk.comm.world().all_reduce(2))", env=missing).stdout
        == "0 1 9.0 2\n"
    )
    assert "pip install mpich" in script("nk.rank()", 2, env=missing, timeout=60, check=False).stderr


def test_users_own_mpi_works_before_and_after():
    for first, second in [("from mpi4py import MPI", "nk.rank()"), ("nk.rank()", "from mpi4py import MPI")]:
        source = f"{first}\n{second}\nrequest = MPI.COMM_WORLD.isend(7, 1 - nk.rank())\n{WAIT}\n"
        assert script(source + "print(MPI.COMM_WORLD.recv(), end=''); request.wait()", 2, timeout=60).stdout == "77"


CHILDREN = """
import multiprocessing, subprocess, sys
import nkern as nk

here = nk.rank(), nk.world_size()


def work(count):
    return nk.rank(), nk.world_size(), float(nk.sum(nk.ones(count, sbp=nk.S(0)))), int(nk.comm.world().all_reduce(1))


if __name__ == "__main__":
    for method in sys.argv[1:]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(work, [5]) == [(0, 1, 5, 1)]
    child = [sys.executable, "-c", "import nkern as nk; print(nk.rank(), nk.world_size())"]
    for options in ({}, {"close_fds": False, "start_new_session": True}):
        assert subprocess.check_output(child, **options) == b"0 1\\n"
    assert work(5) == (*here, 5, 2)
    print("done", end="")
"""


def test_a_ranks_children_are_worlds_of_one(tmp_path):
    (path := tmp_path / "children.py").write_text(CHILDREN)
    assert run([path, "spawn", "forkserver"], 2, timeout=120).stdout == "donedone"


@pytest.mark.parametrize("first", ["import nkern", ""], ids=["imported", "not imported"])
def test_a_child_that_is_forked_before_mpi_starts_leaves_the_place_to_its_parent(first):
    source = f"""{first}
import multiprocessing
def size():
    import nkern
    return nkern.world_size()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(f"{{pool.apply(size)}}{{size()}}", end="")
"""
    assert run(["-c", source], 2, timeout=120).stdout == "1212"


def test_a_rank_may_launch_a_job_of_its_own():
    if "Open MPI" in script("from nkern.comm import launcher; print(launcher.name())", 1).stdout:
        pytest.skip("Open MPI refuses that")
    inner = [find(), "-n", "2", sys.executable, "-c", "import nkern; print(nkern.world_size(), end='')"]
    assert script(f"import subprocess; nk.rank(); subprocess.run({inner!r})", 1, timeout=120).stdout == "22"


def test_shared_memory_needs_no_memfd_in_pythons_os():
    source = """
        import os
        vars(os).pop("memfd_create", None)
        nk.comm.world().all_reduce(np.ones(2))
        print("memfd:nkern" in open("/proc/self/maps").read(), end="")
    """
    assert sys.platform != "linux" or script(source, 2).stdout == "TrueTrue"
