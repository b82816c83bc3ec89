"""NumPy programs with the import changed, and then with `nk.jit` added; and the first calls of long loops."""

import functools
import json
import statistics
import subprocess
import sys
import tempfile

import first_calls
import program_cases
import pytest
from numpy_programs import LOOPS, TRACEABLE, WHOLE_ARRAYS
from workers import environment

pytestmark = pytest.mark.programs
TOLERANCE, ROUNDS, FIRST_CALLS = 1e-9, 7, 3
# Most of their time goes to drawing NumPy's numbers, which JAX does not give.
DRAWING = ["option_pricing", "ising"]
# Numba has no FFT.
SPECTRAL = ["vorticity", "schrodinger"]
CACHES = pytest.mark.parametrize("cache", ["empty", "warm"])


@pytest.fixture
def is_tiny(request):
    return request.config.option.tiny


@pytest.fixture
def case(name, is_tiny):
    return [program_cases.program, name, "TINY" if is_tiny else "FULL"]


@pytest.mark.group("eager programs")
@pytest.mark.parametrize("name", WHOLE_ARRAYS)
def test_eager_program(contest, case):
    contest.run(case, ["nkern", "NumPy"], TOLERANCE, ROUNDS, also=["nkern on 2 ranks"])
    contest.judge(0.5)
    for ours in contest.ours[1:]:
        contest.judge(None, ours=ours, name=f"{contest.name} on 2 ranks", group="split programs")


@pytest.mark.group("eager loops")
@pytest.mark.parametrize("name", LOOPS)
def test_eager_loop(contest, case):
    contest.run(case, ["nkern", "NumPy"], TOLERANCE, ROUNDS)
    contest.judge(1 / 10)


@pytest.mark.group("jit programs")
@pytest.mark.parametrize("name", TRACEABLE)
def test_jit_program(contest, case, name):
    compilers = []
    if name in WHOLE_ARRAYS and name not in DRAWING:
        compilers = ["JAX"] if name in SPECTRAL else ["Numba", "JAX"]
    contest.run(case, ["nkern jit", "NumPy", *compilers], TOLERANCE, ROUNDS)
    contest.judge(4, beside=["NumPy"], name=contest.name)
    if compilers:
        contest.judge(1.5, beside=compilers, name=f"{contest.name} compilers", group="jit beside compilers")


def first_call_timers(name, contenders, steps, cache, folder):
    """Return a timer for each contender, which starts a new process. All their results must agree."""
    sums = []

    def seconds(contender):
        kernels = folder if cache == "warm" else tempfile.mkdtemp(dir=folder)
        command = [sys.executable, first_calls.__file__, name, contender, str(steps)]
        settings = environment(contender) | {"NKERN_CACHE_DIR": str(kernels)}
        figures = json.loads(subprocess.check_output(command, env=settings))
        sums.append(figures["sum"])
        assert sums[-1] == pytest.approx(sums[0], rel=1e-4)
        return figures["seconds"]

    for contender in contenders:
        if cache == "warm" and contender.startswith("nkern"):
            seconds(contender)
    return {contender: functools.partial(seconds, contender) for contender in contenders}


@pytest.mark.group("first calls")
@CACHES
def test_first_stencil_call(contest, cache, is_tiny, tmp_path):
    timers = first_call_timers("stencil", ["nkern", "NumPy"], 30 if is_tiny else 3000, cache, tmp_path)
    timers["NumPy"]()
    seconds = contest.once(lambda: [timers["nkern"]() for _ in range(1 if is_tiny else FIRST_CALLS)])
    contest.figure("time", statistics.median(seconds), "s", 2)


@pytest.mark.group("first calls")
@CACHES
def test_first_lstm_gradient(contest, cache, is_tiny, tmp_path):
    contest.ours = ["nkern", "nkern scan"]
    timers = first_call_timers("lstm", contest.present(*contest.ours, "JAX"), 8 if is_tiny else 512, cache, tmp_path)
    contest.race(timers, 1 if is_tiny else FIRST_CALLS)
    contest.judge(1)
    contest.judge(1, ours="nkern scan", name=f"{contest.name} scan")
