"""A call that is made often goes native, and nothing shows it but the time."""

import functools
import gc
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import nkern as nk
from nkern import kernels
from nkern.native.code import description
from nkern.native.code.bridge import Measure
from nkern.native.shortcuts import READS_TENSORS
from nkern.runtime.running.executable import Executable
from nkern.runtime.running.program import Program

pytestmark = [pytest.mark.ranks, pytest.mark.cpu]


def heated(call, monkeypatch, calls=64):
    """Return the first result, and a later one for which Python ran no program."""
    first = call()
    for _ in range(calls):
        call()
    with monkeypatch.context() as patch:
        # Without the GIL, calls on tensors stay in Python.
        if READS_TENSORS:
            patch.setattr(Program, "run", None)
        return first, call()


@pytest.mark.parametrize("shape", [(5, 7), (300, 400)])
def test_kernels(shape, rng, compiled, monkeypatch):
    x, w, out = rng.normal(size=shape)[::-1], rng.normal(size=shape[1]), np.empty(shape)
    both = kernels.fuse(lambda x, by, mode: (x * (1 - by), nk.sum(x, axis=int(mode == "rows"))))
    for call in (lambda: kernels.layer_norm(x, w, None, 0.1), lambda: kernels.softmax(x, 0, out=out).copy()):
        assert np.array_equal(*heated(call, monkeypatch))
    heated(lambda: both(x, 0.5, "rows"), monkeypatch)
    heated(lambda: kernels.relu(out, out=out), monkeypatch)
    # Each of these differs from a call that has gone native in one thing alone.
    for by, mode, each in [(0.25, "rows", x), (2, "rows", x), (0.5, "columns", x), (0.5, "rows", x[::-1])]:
        scaled, total = both(each, by, mode)
        assert (scaled == each * (1 - by)).all() and np.allclose(total, each.sum(int(mode == "rows")))
    assert np.allclose(kernels.softmax(x, 1, out=out).sum(1), 1)
    flat = rng.normal(size=x.size + 1)
    expected = np.maximum(flat[:-1], 0)
    assert (kernels.relu(flat[:-1].reshape(shape), out=flat[1:].reshape(shape)).ravel() == expected).all()
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernels.softmax(x, 0, out=out)


def test_keywords_static_arguments_and_assignments(compiled, monkeypatch):
    x, y = np.arange(6.0).reshape(2, 3), np.zeros((2, 3))

    @functools.partial(kernels.fuse, static="axis")
    def gain(total, axis=0, by=1.0, less=0.0):
        total += nk.sum(nk.asarray(x), axis=axis, keepdims=True) * by - less

    heated(lambda: gain(y, 0, by=2.0), monkeypatch)
    gain(y, 1, by=2.0)
    gain(y, 0, less=2.0)
    assert (y == 133 * x.sum(0) + 2 * x.sum(1, keepdims=True) - 2).all()
    arrays = np.ones((4, 9))
    heated(lambda: kernels.adamw(*arrays, 1, 0.1), monkeypatch)
    with pytest.raises(nk.ArgumentError, match="lr"):
        kernels.adamw(*arrays, 1, -0.1)
    with pytest.raises(nk.ArgumentError, match="overlaps"):
        kernels.adamw(arrays[0], arrays[0], *arrays[2:], 1, 0.1)


def test_tensors(rng, monkeypatch):
    a = rng.normal(size=(7, 3))
    x = nk.asarray(a, sbp=nk.S(0))
    first, later = heated(lambda: x * 0.1, monkeypatch, 300)
    assert later.spec is first.spec and (later.numpy() == a * 0.1).all() and (first.numpy() == a * 0.1).all()
    later += 1
    assert np.isnan((x * np.nan).numpy()).all()
    assert (nk.grad(lambda x: nk.sum(x * 0.1))(x).numpy() == 0.1).all()
    assert (nk.jit(lambda: x * 0.1, donate=())().numpy() == a * 0.1).all()
    nk.jit(lambda x: x + 1, donate=0)(x)
    with pytest.raises(nk.SpentError):
        x * 0.1


@pytest.mark.parametrize("function", [lambda x, w: nk.exp(x), lambda x, w: nk.sum(x, axis=1), lambda x, w: x @ w])
def test_inexact_calls_stay_on_numpy(function, rng, monkeypatch):
    x, y = (nk.asarray(rng.normal(size=(11, 9)) * by, nk.float32, sbp=nk.S(0)) for by in (1, 1e3))
    w = nk.asarray(rng.normal(size=(9, 9)), nk.float32)
    other, references = function(y, w), sys.getrefcount(x._shard)
    first, later = heated(lambda: function(x, w), monkeypatch, 300)
    assert later.spec is first.spec and later.local().tobytes() == first.local().tobytes()
    assert not np.shares_memory(later.local(), function(x, w).local())
    dropped, remaining = weakref.ref(function(x, w)._shard), sys.getrefcount(x._shard)
    assert dropped() is None and remaining == references
    with np.errstate(all="raise"):
        assert function(y, w).local().tobytes() == other.local().tobytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Executable, "run", lambda *_: 1 / 0)
        function(x, w)


def test_repeated_and_captured_tensors(compiled, monkeypatch):
    x, y, w = nk.ones(3), nk.zeros(3), nk.ones(3)
    step = nk.jit(lambda a, b: a - b + w)
    heated(lambda: step(x, x), monkeypatch)
    w += 1
    assert (step(x, x).tolist(), step(x, y).tolist()) == ([2] * 3, [3] * 3)
    nk.jit(lambda w: -w, donate=0)(w)
    with pytest.raises(nk.SpentError):
        step(x, x)


def test_faults_and_references(compiled, monkeypatch):
    table, ids = nk.ones((4, 2)), np.array([1, 2])
    step = nk.jit(lambda table, ids: nk.nn.embedding(ids, table))
    heated(lambda: step(table, ids), monkeypatch)
    counts = [sys.getrefcount(x) for x in (table._shard, ids, step(table, ids).spec)]
    results = [weakref.ref(step(table, ids)) for _ in range(100)]
    assert [sys.getrefcount(x) for x in (table._shard, ids, step(table, ids).spec)] == counts
    assert not any(x() for x in results)
    with pytest.raises(nk.IndexingError):
        step(table, ids + 2)
    program = weakref.ref(step._find((table, ids), {}).version.program)
    step = None
    gc.collect()
    assert program() is None


def test_updates_in_place(monkeypatch):
    x, expected = nk.zeros((7, 3), sbp=nk.S(0)), np.zeros((7, 3))

    def step(y):
        y += 0.5
        y[:, 1] = 2
        y *= 0.5

    heated(lambda: step(x) or step(expected), monkeypatch, 300)
    kept, view, copy, before = x.local(), x[:, 2], nk.stop_gradient(x), expected.copy()
    own = kept.copy()
    for y in (x, expected):
        y -= 7.0
        step(y)
    assert (kept == own).all() and (copy.numpy() == before).all() and (view.numpy() == expected[:, 2]).all()
    for holds in (lambda: x.local(), lambda: nk.stop_gradient(x), lambda: x[:, 2]):
        held = holds()
        step(x), step(expected)
        assert (x.numpy() == expected).all()
        assert (
            np.array_equal(held, expected[:, 2])
            if held.ndim == 1
            else not np.shares_memory(x.local(), getattr(held, "_shard", held))
        )
    borrowed = nk.asarray(array := np.zeros((7, 3)), sbp=nk.S(0), copy=False)
    step(borrowed)
    assert not array.any()


def test_a_change_to_a_generator_misses_the_cache(monkeypatch):
    before, read = description.source_digest(), Path.read_bytes
    assert before in repr(Measure())
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "calls.py"))
    assert description.source_digest.__wrapped__() != before
