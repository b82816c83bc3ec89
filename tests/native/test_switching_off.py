"""With `NKERN_NATIVE_CALLS=0`, Python makes every call, and the results are the same."""

import numba
import numpy as np
import pytest
from launch import script

import nkern as nk
from nkern import kernels
from nkern.runtime.running.program import Program

pytestmark = pytest.mark.cpu

CALLS = 6


@pytest.fixture
def runs(monkeypatch):
    """The programs that Python has run."""
    ran, run = [], Program.run

    def counted(program, *arguments):
        ran.append(program)
        return run(program, *arguments)

    monkeypatch.setattr(Program, "run", counted)
    return ran


def eager(a):
    x = nk.asarray(a, sbp=nk.S(0))
    return lambda: x * 3.0


def jitted(a):
    x, tripled = nk.asarray(a, sbp=nk.S(0)), nk.jit(lambda x, by: x * by)
    return lambda: tripled(x, 3.0)


def fused(a):
    tripled = kernels.fuse(lambda x: x * 3.0)
    return lambda: tripled(a)


@pytest.mark.ranks
@pytest.mark.parametrize("make", [eager, jitted, fused])
def test_repeated_calls_stay_in_python(make, rng, setting, soon_native, runs):
    setting("NKERN_NATIVE_CALLS", 0)
    a = rng.normal(size=(7, 3))
    call = make(a)
    results = [call() for _ in range(CALLS)]
    assert len(runs) == CALLS
    for result in results:
        np.testing.assert_array_equal(np.asarray(result), a * 3)


@pytest.mark.parametrize("value, expected_runs", [("0", CALLS), ("1", 0)])
def test_compiled_code_still_calls_kernels(value, expected_runs, setting, runs):
    setting("NKERN_NATIVE_CALLS", value)
    tripled = kernels.fuse(lambda x: x * 3.0)

    @numba.njit
    def repeated(x):
        for _ in range(CALLS):
            x = tripled(x)
        return x

    np.testing.assert_array_equal(repeated(np.arange(5.0)), np.arange(5.0) * 3**CALLS)
    assert len(runs) == expected_runs


def test_no_native_call_is_even_imported():
    source = """
        import os, sys
        os.environ["NKERN_NATIVE_CALLS"] = "0"
        import nkern as nk
        x = nk.zeros(3)
        for _ in range(600):
            x += 1.0
        print(x.tolist(), sorted(name for name in sys.modules if name.startswith("nkern.native.")))
    """
    assert script(source).stdout == "[600.0, 600.0, 600.0] []\n"


def test_a_bad_value_is_refused(setting):
    setting("NKERN_NATIVE_CALLS", "off")
    with pytest.raises(nk.SetupError, match="NKERN_NATIVE_CALLS is 'off'"):
        kernels.relu(np.ones(3))
