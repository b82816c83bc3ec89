"""Following bytecode lives with other tracers and threads, and holds for random programs."""

import argparse
import dataclasses
import dis
import logging
import random
import sys
import threading
import types
import warnings

import numpy as np
import pytest
from captured import Script

import nkern as nk
from nkern import kernels
from nkern.runtime.guards import frames
from nkern.runtime.guards.idioms import Texts


def test_a_large_dict_is_not_searched_for_texts():
    texts, text, uses = Texts(), "a", []
    texts.made(text, [], [lambda: uses.append(1)])
    texts.use([dict.fromkeys(range(1000), text)])
    assert not uses
    texts.use([{"name": text}])
    assert uses


def test_the_warning_names_the_variable():
    script = Script("box.depth = 0\ndef f(x): return x * len(range(box.depth))")
    with pytest.warns(nk.RetraceWarning, match=r"box\.depth keeps changing"):
        for _ in range(13):
            script.run("box.depth += 1")
            script.check(1)


def test_another_tracer_still_sees_each_line():
    lines, state = [], {"k": 1.0}

    def f(x):
        y = x * state["k"]
        return y

    def tracer(frame, event, _):
        if frame.f_code is f.__code__ and event == "line":
            lines.append(frame.f_lineno - f.__code__.co_firstlineno)
        return tracer

    jitted, x, outer = nk.jit(f), nk.ones(1), sys.gettrace()
    sys.settrace(tracer)
    try:
        jitted(x), jitted(x)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
    state["k"] = 2.0
    assert lines == [1, 2] and jitted(x).tolist() == [2]


def test_a_debugger_that_takes_over_leaves_nothing_stale():
    script, outer = Script("import sys\ndef f(x):\n sys.settrace(None)\n return x * lr"), sys.gettrace()
    try:
        script.check()
        script.run("lr = 2.0")
        script.check()
    finally:
        sys.settrace(outer)


def test_threads_trace_at_once():
    barrier, results = threading.Barrier(2), {}

    def work(name):
        state = types.SimpleNamespace(k=1.0)
        kernel = kernels.fuse(lambda x: (barrier.wait(10), x * state.k)[1])
        for state.k in (1.0, name):
            results[name] = kernel(np.ones(1)).tolist()

    threads = [threading.Thread(target=work, args=(name,)) for name in (2.0, 3.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {2.0: [2.0], 3.0: [3.0]}


@pytest.mark.parametrize("module", [argparse, dataclasses, pytest.param(dis, marks=pytest.mark.long), logging])
def test_depths_stay_within_the_stack(module):
    with open(module.__file__, encoding="utf-8") as file:
        codes = [compile(file.read(), "", "exec")]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        depths = frames.stack_depths(code).values()
        assert min(depths) >= 0 and max(depths) <= code.co_stacksize, code


STATE = """
box.k, box.w, box.on, box.t = 1.5, w + 1, True, 0
d, ws = {"a": 0.25, "b": [A * 3, 2]}, [w * 0.5]
def g(x): return nk.tanh(x) * lr
"""
TERMS = (
    *("lr", "n", "w", "A", "box.k", "box.w", "d['a']", "d['b'][0]", "d['b'][-1]", "d.get('c', 1.0)", "g(x)", "x"),
    *("sum(ws)", "len(ws)", "np.cos(A)", "A[n % 3]", "math.cos(lr)", "(x if box.on else 2.0)", "(1 if lr > 1 else x)"),
    "box.t",
)
STATEMENTS = ("box.t += 1", "box.k = box.k * 0.5 + 1", "box.on = not box.on", "d['a'] = lr", "pass", "pass")
EDITS = (
    *("lr = {0}", "n += 1", "w = w * {0}", "w += {0}", "A[1] = {0}", "A = A + {0}", "box.k = {0}", "box.w = w"),
    *("box.w = box.w - {0}", "box.on = not box.on", "d['a'] = {0}", "d['b'][0] *= {0}", "d['b'].append({0})"),
    *("d['c'] = {0}", "d.pop('c', 0)", "d = dict(d)", "ws.append(w * {0})", "ws[0] = A", "box = copy.copy(box)"),
    "def g(x): return nk.sin(x) + {0}",
)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(x, marks=pytest.mark.long) for x in range(6, 200))])
def test_random_changes(seed):
    rng = random.Random(seed)
    lines = [f" {rng.choice(STATEMENTS)}\n y = y {rng.choice('+-*')} {rng.choice(TERMS)}\n" for _ in range(5)]
    text = f"{STATE}def f(x):\n y = x\n{''.join(lines)} return nk.sum(y)"
    script = Script(text, lambda f: nk.grad(nk.jit(f)), nk.grad) if seed % 2 else Script(text)
    with warnings.catch_warnings(action="ignore", category=nk.RetraceWarning):
        for _ in range(12):
            script.check(1)
            script.run(rng.choice(EDITS).format(rng.choice([0.5, 1.25, 2.0])))


@pytest.mark.cuda
def test_a_captured_array_on_a_gpu_is_read_where_it_lies(cupy):
    state, x = {"w": cupy.asarray(np.ones(4, np.float32))}, cupy.asarray(np.arange(4, dtype=np.float32))
    kernel = kernels.fuse(lambda x: x * state["w"])
    assert kernel(x).get().tolist() == [0, 1, 2, 3]
    state["w"] = cupy.asarray(np.full(4, 2, np.float32))
    assert kernel(x).get().tolist() == [0, 2, 4, 6]
