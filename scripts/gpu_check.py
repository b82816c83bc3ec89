"""Tests nkern on a GPU and times it beside torch, within 8 minutes and with no network.

    python scripts/gpu_check.py results

The folder gets summary.txt, log.txt, timings.jsonl and kernels.jsonl, which grow as the results come. A failure stops
nothing else. The exit status is 0 only if everything ran and passed. Packages that this Python lacks are installed in
a temporary folder, from the wheels that gpu_wheels.py gathered.
"""

import argparse
import json
import os
import re
import runpy
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu_install
from gpu_wheels import FOLDER, ROOT
from runner import NOT_RUN, PASSED, Job, Runner, machine

# gpu_smoke.py's exit status when there is nothing to test.
NO_GPU = 3
# The shares of the whole time after which installing, the smoke test, the tests and the timings have ended.
INSTALLED, SMOKED, TESTED, TIMED = 0.12, 0.25, 0.75, 0.97
# Each has a process of its own, so that one fault cannot spoil all the timings.
GROUPS = ["training", "decoding", "softmax", "norms", "arrays", "matmul", "attention"]

_TESTS = ROOT / "tests"
_PYTHON = [sys.executable, "-P"]
# A test that hangs or crashes leaves its stack in the log.
_PYTEST = [*_PYTHON, "-m", "pytest", "-q", "-ra", "--tb=short", "-pno:cacheprovider", "-ofaulthandler_timeout=120"]
_ON_GPU = {"NKERN_TEST_DEVICE": "cuda"}
# Several ranks of one job may wait for each other's compiling, but not for ever.
_ON_RANKS = {"NKERN_TIMEOUT": "90"}
_SANITIZED = {
    "memcheck": "test_device and not (gpt or too_little or collectives) or beyond_a_row or decoding_splits",
    "racecheck": "cupy_arrays and kernels or whole_block or share_one_launch or decoding_splits",
    "synccheck": "cupy_arrays and kernels or whole_block or share_one_launch or decoding_splits",
    "initcheck": "cupy_arrays and kernels or whole_block or long_reductions",
}
_SANITIZED_FILES = [str(_TESTS / f"backends/cuda/test_{name}.py") for name in ("device", "schedules", "attention")]


def _script(name: str, *arguments: str, is_rehearsal: bool) -> list[str]:
    """Return the command for a script beside this one."""
    script = str(ROOT / "scripts" / name)
    if is_rehearsal:
        return [*_PYTHON, str(_TESTS / "support/gpu.py"), script, *arguments, "--tiny"]
    return [sys.executable, script, *arguments]


def _pytest(name: str, *options: str) -> list[str]:
    return [*_PYTEST, str(_TESTS / f"{name}.py"), *options]


def sanitizer_jobs() -> list[Job]:
    """Without CuPy's pool each array is an allocation, whose bounds compute-sanitizer then knows."""
    jobs = []
    for tool, selection in _SANITIZED.items():
        # Libraries probe the driver with calls that are meant to fail.
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        command = [*sanitizer, "--print-limit=20", *_PYTEST, *_SANITIZED_FILES, "-k", selection]
        jobs.append(Job(f"compute-sanitizer {tool}", command, {"NKERN_TEST_POOL": "0"}))
    return jobs


def test_jobs(is_rehearsal: bool) -> list[Job]:
    """Return the tests. Those that say the most, or take the longest, are first."""
    suites = runpy.run_path(str(_TESTS / "support/gpu_suites.py"))
    pair = ["mpiexec", "-n", "2"]
    jobs = [
        Job("backends/cuda/test_device", _pytest("backends/cuda/test_device")),
        Job(
            "backends/cuda/test_device on 2 ranks",
            [*pair, *_pytest("backends/cuda/test_device", "-m", "gpu_ranks")],
            _ON_RANKS,
        ),
    ]
    if shutil.which("compute-sanitizer") or not is_rehearsal:
        jobs += sanitizer_jobs()
    jobs += [Job(name, _pytest(name, "-k", selection)) for name, selection in suites["OWN"].items()]
    for part in ("test_gradients", "not test_gradients"):
        jobs.append(Job(f"{suites['VOCABULARY']}, {part}", _pytest(suites["VOCABULARY"], "-k", part), _ON_GPU))
    jobs += [Job(name, _pytest(name), _ON_GPU | suites["SEEDS"]) for name in suites["OPS"] + suites["FEATURES"]]
    for name in suites["ON_RANKS"]:
        settings = _ON_GPU | _ON_RANKS | suites["SEEDS_ON_RANKS"]
        jobs.append(Job(f"{name} on 2 ranks", [*pair, *_pytest(name, "-m", "ranks")], settings))
    return jobs


def prepare(scratch: Path, is_rehearsal: bool) -> None:
    """Set the environment that every job inherits. Whatever they write goes to `scratch`."""
    gpu_install.prepend("PATH", Path(sys.executable).parent)
    gpu_install.prepend("PYTHONPATH", ROOT)
    gpu_install.find_toolkit()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("NKERN_CACHE_DIR", str(scratch / "kernels"))
    os.environ.update(
        CUPY_CACHE_DIR=str(Path(os.environ["NKERN_CACHE_DIR"]) / "cupy"),
        NKERN_TEST_INTERPRETER="1" if is_rehearsal else "0",
        NKERN_TEST_LONG="" if is_rehearsal else "1",
        # Where packages are read-only and have no bytecode, each process would compile them again.
        PYTHONPYCACHEPREFIX=str(scratch / "bytecode"),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        HF_HUB_OFFLINE="1",
        TORCHINDUCTOR_COMPILE_THREADS="2",
        # The jobs have a core each, on which OpenBLAS's waiting threads would spin.
        OPENBLAS_NUM_THREADS="1",
        # Open MPI otherwise refuses root.
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )


def install(runner: Runner, wheels: Path, prefix: Path, deadline: float) -> bool:
    """Install what is lacking, and return whether nothing now is."""
    packages = gpu_install.lacking()
    if not packages:
        return True
    if not any(wheels.glob("*.whl")):
        fix = f"run scripts/gpu_wheels.py where there is a network, and bring {wheels.name}/ here"
        runner.record("install", NOT_RUN, 0, f"this Python lacks {' '.join(packages)}")
        runner.say(f"There are no wheels in {wheels}: {fix}.")
        return False
    runner.run([Job("install", gpu_install.command(packages, wheels, prefix))], deadline)
    gpu_install.activate(prefix)
    return runner.outcomes["install"] == PASSED


def timing_jobs(folder: Path, ready_by: float, is_rehearsal: bool) -> list[Job]:
    arguments = ["--within", str(max(ready_by - time.monotonic(), 1)), str(folder)]
    commands = {group: _script("gpu_timings.py", group, *arguments, is_rehearsal=is_rehearsal) for group in GROUPS}
    return [Job(f"timing {group}", command) for group, command in commands.items()]


def check(runner: Runner, options: argparse.Namespace, scratch: Path) -> None:
    start, is_rehearsal = time.monotonic(), options.rehearse

    def after(share: float) -> float:
        return start + share * 60 * float(options.minutes)

    prepare(scratch, is_rehearsal)
    if not install(runner, options.wheels, scratch / "prefix", after(INSTALLED)):
        return
    runner.run([Job("smoke test", _script("gpu_smoke.py", is_rehearsal=is_rehearsal))], after(SMOKED))
    if runner.statuses.get("smoke test") == NO_GPU:
        return
    tests = [job for job in test_jobs(is_rehearsal) if re.search(options.only, job.name)]
    groups = [
        job for job in timing_jobs(options.folder, after(TESTED), is_rehearsal) if re.search(options.only, job.name)
    ]
    (timings := options.folder / "timings.jsonl").touch()
    earlier = timings.stat().st_size
    # The groups compile while the tests run. Then each in turn has the machine to itself.
    with ThreadPoolExecutor() as pool, machine(options.folder, is_alone=False):
        timing = pool.submit(runner.run, groups, after(TIMED), len(GROUPS))
        runner.run(tests, after(TESTED), options.jobs)
    timing.result()
    for line in timings.read_bytes()[earlier:].splitlines():
        runner.say(f"    {json.loads(line)['summary']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="where the results are appended")
    add("--minutes", type=float, default=8, help="the time by which it has ended (%(default)s)")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="the tests that run at once (%(default)s)")
    add("--only", default="", type=re.compile, metavar="PATTERN", help="run only the tests and timings so named")
    add("--wheels", type=Path, default=FOLDER, help="the folder that gpu_wheels.py filled")
    add("--rehearse", action="store_true", help="use the PTX interpreter and tiny sizes, with torch on the CPU")
    options = parser.parse_args()
    if options.minutes <= 0 or options.jobs < 1:
        parser.error("--minutes and --jobs must be positive")

    runner = Runner(options.folder)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop())
    where = "the PTX interpreter, so its timings mean nothing" if options.rehearse else "a GPU"
    runner.say(f"{time.strftime('%F %T')}: nkern on {where}")
    with tempfile.TemporaryDirectory(prefix="nkern-gpu-", ignore_cleanup_errors=True) as scratch:
        check(runner, options, Path(scratch))
    others = [name for name, outcome in runner.outcomes.items() if outcome != PASSED]
    runner.say(f"{len(runner.outcomes) - len(others)} of {len(runner.outcomes)} passed.")
    if others:
        runner.say(f"See {options.folder / 'log.txt'} for: {'; '.join(others)}")
    return 1 if others else 0


if __name__ == "__main__":
    sys.exit(main())
