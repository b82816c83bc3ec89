"""A number argument whose value a `jit` function needs gets a plan for each value, and the others stay inputs."""

import contextlib
import math

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import kernels
from nkern.runtime.running.program import Program

pytestmark = pytest.mark.ranks

NEEDING = {
    "branch": lambda xp, x, n: x if n > 1 else -x,
    "set": lambda xp, x, n: x if n in {1, 3} else -x,
    "slice": lambda xp, x, n: x[1 : 2 * n + 1],
    "shape": lambda xp, x, n: xp.ones((n, 2)),
    "arange": lambda xp, x, n: xp.arange(n) * 1.0,
    "reshape": lambda xp, x, n: x.reshape(n, -1),
    "axis": lambda xp, x, n: xp.sum(x, axis=n - 1),
    "range": lambda xp, x, n: sum(x * k for k in range(n + 1)),
    "list": lambda xp, x, n: x * [3, 4, 5][n],
    "math": lambda xp, x, n: x * math.sqrt(n),
    "numpy": lambda xp, x, n: x * np.cos(n),
    "method": lambda xp, x, n: x * n.bit_length(),
    "text": lambda xp, x, n: x * {"at 1": 5, "at 2": 6}[f"at {n}"],
}


@pytest.mark.parametrize("name", NEEDING)
def test_each_value_gets_its_own_plan(name):
    x, function = np.arange(20.0).reshape(5, 4), NEEDING[name]
    jitted = nk.jit(lambda x, n: function(nk, x, n))
    for n in (2, 1, 2):
        assert_matches(jitted(nk.asarray(x, sbp=nk.S(0)), n), function(np, x, n))


def test_other_numbers_stay_inputs():
    @nk.jit
    def decay(x, rate, options):
        x = x * rate
        for _ in range(options["steps"]):
            x = x * rate + options["shift"] * np.sqrt(options["gain"])
        return x

    def plan(rate, steps, shift):
        options = {"steps": steps, "shift": shift, "gain": 4.0}
        expected = decay.__wrapped__(np.ones(3), rate, options)
        assert_matches(decay(nk.ones(3, dtype=nk.float64), rate, options), expected)
        return decay.explain(nk.ones(3, dtype=nk.float64), rate, options)

    first = plan(0.5, 2, 1.0)
    assert plan(0.5, 3, 1.0) is not first
    assert plan(0.25, 2, 3.0) is first


def test_isinstance_sees_a_number():
    scale = nk.jit(lambda x, by: x * by if isinstance(by, float) else x)
    assert [float(scale(nk.ones(()), by)) for by in (2.0, 3.0, 2)] == [2, 3, 1]


@pytest.mark.cpu
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_native_call_serves_only_its_value(by_keyword, compiled, soon_native, monkeypatch):
    jitted = nk.jit(lambda x, by, n: sum([x * by] * n))
    x = nk.ones(3)

    def call(by, n):
        return float((jitted(x, by, n=n) if by_keyword else jitted(x, by, n)).local()[0])

    for n in [2] * 5 + [3] * 5 + [2, 4, 3]:
        assert call(0.5, n) == 0.5 * n
    with monkeypatch.context() as patch:
        patch.setattr(Program, "run", None)
        assert [call(2.0, 2), call(1.0, 3)] == [4, 3]


def test_a_rank_that_explains_alone_plans_as_the_others():
    function = nk.jit(lambda x, mode, n: x[:n] if mode else x * n)
    x = nk.ones(7, sbp=nk.S(0))
    if nk.rank() == 0:
        function.explain(x, 1, 3)
    assert float(function(x, 0, 3).sum()) == 21


def test_a_count_that_keeps_changing_warns():
    first = nk.jit(lambda x, n: x[:n])
    with pytest.warns(nk.RetraceWarning, match="argument 1 keeps changing"):
        for n in range(14):
            first(nk.ones(20), n)


def test_an_error_of_the_function_is_still_raised():
    with pytest.raises(nk.ShapeError):
        nk.jit(lambda x, n: x + nk.ones(n))(nk.ones(4), 3)


@pytest.mark.parametrize("name", ["branch", "slice", "shape", "arange"])
def test_jobs_and_kernels_ask_for_static(name):
    def function(x, n):
        return NEEDING[name](nk, x, n)

    with pytest.raises(nk.TracingError, match="static"):
        nk.jit(function).job(nk.ones(4), 2)
    with pytest.raises(nk.TracingError, match="static"):
        kernels.fuse(function)(np.ones(4), 2)


def or_else(function, kind):
    try:
        return function()
    except kind:
        return -1


def suppressed(n):
    with contextlib.suppress(TypeError):
        return len(range(n))
    return -1


@pytest.mark.parametrize(
    "number_of",
    [
        lambda n: or_else(lambda: int(n), TypeError),
        lambda n: or_else(lambda: [3, 5, 7][n], Exception),
        lambda n: or_else(lambda: 6 // n, ZeroDivisionError),
        suppressed,
    ],
)
def test_a_function_that_catches_the_error_gets_the_value_too(number_of):
    function = nk.jit(lambda x, n: x + number_of(n))
    for n in range(3):
        assert function(nk.zeros(2), n).tolist() == [number_of(n)] * 2


def test_a_captured_number_whose_error_is_caught_is_not_taken_for_the_next():
    state = {"n": 3}
    function = nk.jit(lambda x: x + or_else(lambda: 6 // state["n"], ZeroDivisionError))
    for n, expected in [(3, 2), (0, -1), (2, 3), (0, -1), (6, 1)]:
        state["n"] = n
        assert function(nk.zeros(2)).tolist() == [expected] * 2


def test_catching_does_not_hide_that_a_counter_has_no_value():
    function = nk.jit(lambda x: nk.fori_loop(0, 3, lambda i, x: x + or_else(lambda: int(i), TypeError), x))
    with pytest.raises(nk.TracingError, match="counter"):
        function(nk.zeros(2))


def test_catching_another_error_leaves_a_number_to_run_time():
    traces = []

    @nk.jit
    def function(x, n):
        traces.append(None)
        return x[n] + or_else(lambda: {}["missing"], KeyError)

    assert [float(function(nk.arange(3.0), n)) for n in range(3)] == [-1, 0, 1]
    assert len(traces) == 1
