"""The logic of scripts/gpu_check.py: deadlines, results as they come, and going on after a failure."""

import importlib
import signal
import sys
import time
from pathlib import Path

import pytest
from launch import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts are for Linux")

# It ignores interrupts, and so does a child that it starts in another session.
STUBBORN = "trap '' INT; setsid sleep 600 & echo $$ $! > {}; wait"


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


def shell(scripts, name, text):
    return scripts("runner").Job(name, ["bash", "-c", text])


def has_ended(pid):
    for _ in range(200):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_each_result_is_written_as_it_comes_and_a_failure_stops_nothing(scripts, tmp_path):
    runner = scripts("runner").Runner(tmp_path)
    jobs = [
        shell(scripts, "bad", "echo why; echo 1 failed; exit 3"),
        shell(scripts, "crash", "kill -KILL $$"),
        scripts("runner").Job("absent", [str(tmp_path / "no-such-tool")]),
        shell(scripts, "reader", f"grep 'FAILED.*bad: 1 failed' {tmp_path}/summary.txt && grep why {tmp_path}/log.txt"),
    ]
    runner.run(jobs, time.monotonic() + 600)
    assert runner.outcomes == {"bad": "FAILED", "crash": "FAILED", "absent": "NOT RUN", "reader": "passed"}


def test_jobs_run_side_by_side(scripts, tmp_path):
    runner = scripts("runner").Runner(tmp_path)
    meeting = "touch {0}/{1}; until [ -e {0}/{2} ]; do sleep 0.05; done"
    runner.run([shell(scripts, a, meeting.format(tmp_path, a, b)) for a, b in ["ab", "ba"]], time.monotonic() + 60, 2)
    assert runner.outcomes == {"a": "passed", "b": "passed"}


# A busy machine can keep a shell from answering within its grace.
@pytest.mark.timed
def test_what_hangs_is_ended_with_its_children(scripts, tmp_path, request):
    # Started in a shell's background, this process and its children would ignore interrupts. The check has a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    runner, start = scripts("runner").Runner(tmp_path, grace=0.5), time.monotonic()
    jobs = [
        shell(scripts, "stubborn", STUBBORN.format(tmp_path / "pids")),
        shell(scripts, "polite", "trap 'echo its last words; exit' INT; sleep 600"),
        shell(scripts, "late", "true"),
    ]
    runner.run(jobs, start + 2, 2)
    assert time.monotonic() - start < 10
    assert runner.outcomes == {"stubborn": "TIMED OUT", "polite": "TIMED OUT", "late": "NOT RUN"}
    assert "polite: its last words" in (tmp_path / "summary.txt").read_text()
    assert [has_ended(pid) for pid in (tmp_path / "pids").read_text().split()] == [True, True]


@pytest.mark.parametrize(
    "smoke, test, status, is_timed",
    [
        ("true", "true", 0, True),
        ("false", "true", 1, True),
        ("true", "sleep 600", 1, True),
        ("exit 3", "true", 1, False),
    ],
    ids=["all pass", "the smoke test fails", "a test hangs", "no GPU"],
)
def test_the_timings_get_their_time_and_the_status_is_honest(
    smoke, test, status, is_timed, scripts, monkeypatch, tmp_path
):
    check, runner = scripts("gpu_check"), scripts("runner")

    def script(name, *arguments, is_rehearsal):
        if name == "gpu_smoke.py":
            return ["bash", "-c", smoke]
        line = f'{{"summary": "{arguments[0]} took a while"}}'
        return ["flock", arguments[-1], "bash", "-c", f"echo '{line}' >> {arguments[-1]}/timings.jsonl"]

    monkeypatch.setattr(check, "_script", script)
    monkeypatch.setattr(check, "test_jobs", lambda is_rehearsal: [shell(scripts, "a test", test)])
    monkeypatch.setattr(check, "prepare", lambda *_: None)
    monkeypatch.setattr(check, "Runner", lambda folder: runner.Runner(folder, grace=0.05))
    monkeypatch.setattr(check.gpu_install, "lacking", list)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", str(tmp_path), "--minutes", "0.15"])
    assert check.main() == status
    assert (tmp_path / "summary.txt").read_text().count("took a while") == len(check.GROUPS) * is_timed
    assert {path.name for path in tmp_path.iterdir()} <= {"summary.txt", "log.txt", "timings.jsonl"}


def test_every_job_names_files_that_exist(scripts):
    jobs = scripts("gpu_check").test_jobs(is_rehearsal=False)
    files = [word for job in jobs for word in job.command if word.endswith(".py")]
    assert all(set(job.command) & set(files) for job in jobs)
    assert len(jobs) == len({job.name for job in jobs})
    assert all(Path(name).is_file() for name in files)
    assert {"mpiexec", "compute-sanitizer"} <= {job.command[0] for job in jobs}


def test_only_what_is_lacking_is_installed(scripts, monkeypatch):
    install = scripts("gpu_install")
    monkeypatch.setattr(
        install, "requirements", lambda: {"numpy": ">=1", "pytest": "<1", "absent": "", "mpi4py": "", "mpich": ">=4"}
    )
    monkeypatch.setattr(install, "_imports", lambda module: True)
    monkeypatch.setattr(install.shutil, "which", lambda name: name)
    assert install.lacking() == ["absent", "pytest<1"]
    monkeypatch.setattr(install.shutil, "which", lambda name: None)
    assert install.lacking() == ["absent", "mpi4py", "mpich>=4", "pytest<1"]
    monkeypatch.setattr(install, "_imports", lambda module: False)
    assert {"cuda-bindings==13.*", "cuda-core<2"} < set(install.lacking())
    assert scripts("gpu_wheels").requirements()["optree"].startswith(">=")
