"""Kernels inside users' compiled code, the backward kernels, and the text of a kernel."""

import contextlib
import ctypes
import importlib
import json
import re

import numba
import numpy as np
import pytest
import reference
from launch import run

import nkern as nk
from nkern import kernels
from nkern.native import numba_bridge
from nkern.native.numba_kinds import CallKind

WEIGHTS = np.linspace(-1, 1, 35).reshape(7, 5)


@kernels.fuse
def blended(x, y, share):
    mixed = x * (1 - share) + y / share**2.0
    return mixed @ WEIGHTS, nk.sum(mixed)


@numba.njit(parallel=True)
def rows(x, lengths, shares):
    out, totals = np.zeros((len(x), 5)), np.zeros(len(x))
    for i in numba.prange(len(x)):
        out[i], totals[i] = blended(x[i], x[0, ::-1], shares[i])
        ragged = out[i, : lengths[i]]
        kernels.softmax(ragged, out=ragged)
    return out, totals


@pytest.mark.long
def test_in_a_parallel_loop_python_is_needed_only_for_new_shapes(rng, monkeypatch):
    x, lengths, shares = rng.normal(size=(40, 7)), rng.integers(1, 6, 40), rng.random(40) + 0.5
    mixed = x * (1 - shares[:, None]) + x[0, ::-1] / shares[:, None] ** 2
    expected = mixed @ WEIGHTS
    for row, length in zip(expected, lengths, strict=True):
        row[:length] = reference.softmax(row[:length])
    for _ in range(2):
        out, totals = rows(x, lengths, shares)
        np.testing.assert_allclose(out, expected, atol=1e-12)
        np.testing.assert_allclose(totals, mixed.sum(1))
        monkeypatch.setattr(numba_bridge._Bridge, "_arguments", None)


@numba.njit
def everything(x, ids, axis, mean, square):
    y = kernels.gelu(kernels.layer_norm(x, x[0], None, 1e-3), "tanh")
    kernels.log_softmax(y, axis, out=y[::-1])
    dx, dw = kernels.rms_norm_backward(y, x, x[1])
    kernels.adamw(dx, y, mean, square, axis + 1, lr=0.1, betas=(0.5, 0.75))
    picked = kernels.embedding(ids, kernels.matmul(x.T, y))
    return dx, dw, picked, kernels.logsumexp(x, (0, 1), True), kernels.cross_entropy(picked, ids, reduction="sum")


@pytest.mark.parametrize("shape", [(3, 4), (700, 800)], ids=["small", "on the thread pool"])
def test_compiled_code_gets_what_python_does(shape, rng, compiled):
    x, ids = rng.normal(size=shape).astype(np.float32), np.array([1, 3, 0])
    for axis in (0, 1):
        found, expected = (f(x, ids, axis, *np.ones((2, *shape), np.float32)) for f in (everything, everything.py_func))
        for a, b in zip(found, expected, strict=True):
            assert np.array_equal(a, b) and np.shape(a) == b.shape
    with pytest.raises(nk.IndexingError, match="999"):
        everything(x, ids + 996, 0, *np.ones((2, *shape), np.float32))
    with pytest.raises(nk.AxisError):
        everything(x, ids, 2, *np.ones((2, *shape), np.float32))


def test_mistakes_are_named(caplog):
    with pytest.raises(numba.TypingError, match="needs a floating-point operand"):
        numba.njit(lambda x: kernels.softmax(x))(np.arange(3))
    call = numba.njit(lambda x, share: blended(x, x, share)[1])
    assert call(np.ones(7), 1.0) == 7
    with pytest.raises(ZeroDivisionError):
        numba.njit(lambda f, x, t: f(x, t))(kernels.fuse(lambda x, t: x * (1 / t)), np.ones(2), 0.0)
    product = kernels.fuse(lambda x, by: x * by)
    scaled = numba.njit(lambda x, by: product(x, by))
    assert scaled(np.full(1, 2, np.int8), np.int32(100)) == 200
    with pytest.raises(OverflowError):
        scaled(np.ones(1), np.uint64(2**63))
    with pytest.raises(nk.ShapeError):
        call(np.ones(6), 1.0)
    with contextlib.suppress(SystemError, nk.ShapeError):
        rows(np.ones((9, 6)), np.ones(9, int), np.ones(9))
    assert "failed in a parallel loop" in caplog.text and "cannot be multiplied" in caplog.text


CACHED = """
import sys, numba, numpy as np, nkern as nk
from nkern import kernels

scaled = kernels.fuse(lambda x: nk.exp(x) * 2)

def make(power):
    raised = kernels.fuse(lambda x: x**power)
    return numba.njit(cache=True)(lambda x: raised(x))

@numba.njit(cache=True, parallel=True)
def f(x):
    for i in numba.prange(len(x)):
        x[i] = kernels.relu(scaled(x[i]))
    return x.sum()

@numba.njit(cache=True)
def apply(kernel, x):
    return kernel(x)

def compiled(kernel):
    return numba.njit("f8[::1](f8[::1])", cache=True)(lambda x: kernel(x))

k = kernels.fuse(lambda x: x * 2)
double = compiled(k)
k = kernels.fuse(lambda x: x * 3)
assert apply(k, double(np.ones(1))) == 6
made = [make(power) for power in (2, 3)[:: int(sys.argv[1])]][:: int(sys.argv[1])]
print(f(np.zeros((4, 3))), [float(g(np.full(1, 2.0))[0]) for g in made], end=" ")
print([len(g.stats.cache_hits) for g in (f, apply, *made)])
"""


@pytest.mark.long
def test_numbas_cache_works(tmp_path):
    (path := tmp_path / "user.py").write_text(CACHED)
    outputs = [run(["-W", "error", path, order]).stdout for order in (1, -1)]
    assert outputs == ["24.0 [4.0, 8.0] [0, 0, 0, 0]\n", "24.0 [4.0, 8.0] [1, 1, 1, 1]\n"]
    cached = b"".join(file.read_bytes() for file in tmp_path.rglob("*.nb[ic]"))
    # A name in quotes is a kernel's, and one in angle brackets is in a comment. Any other is a module to import.
    imported = set(re.findall(rb'(?<!["<])nkern\.(?:api|backends|native|runtime)\.[a-z_]+', cached))
    assert imported and all(name.startswith(b"nkern.runtime.sites") for name in imported)


def released_call(kernel, *kinds):
    """Return the text by which code that version 0.1.0 compiled asks for a call."""
    return json.dumps(["nkern-site/1", json.dumps([*kernel, "a digest that is out of date"]), *kinds])


exponential = kernels.fuse(nk.exp)
ROW = ["array", "float64", 1, True]


@pytest.mark.parametrize(
    "kernel, options, expected",
    [
        (["nkern.kernels.softmax #1", ["nkern.kernels", "softmax"]], [], reference.softmax),
        (["nkern.elementwise.exp #1", [__name__, "exponential"]], [], np.exp),
        (["nkern.training_kernels.relu_backward #1", ["nkern.training_kernels", "relu_backward"]], [ROW], np.positive),
    ],
)
def test_code_that_an_earlier_release_cached_still_runs(kernel, options, expected):
    """It does here what that machine code does: imports a module, binds a text, fills a frame and makes two calls."""
    x, out = np.arange(1.0, 4.0), np.zeros(3)
    text = released_call(kernel, [ROW, *options], {}, ROW)
    bridge = importlib.import_module("nkern.runtime.sites").bind(text)
    count = 1 + len(options)
    frame = np.array([0, 0, 0, *[3, 8] * count, *[x.ctypes.data] * count, 0, out.ctypes.data])
    for function in (ctypes.c_int64 * 2).from_address(bridge):
        assert not ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(function)(bridge, frame.ctypes.data)
    assert frame[-2] == 3
    np.testing.assert_allclose(out, expected(x))


def test_the_text_of_a_call_keeps_its_format():
    betas = ["tuple", [["number", "float", True, 0.5], ["constant", "tanh"]]]
    text = released_call(["a.f #1", None], [ROW], {"betas": betas}, ["constant", None])
    assert CallKind.from_text(text).to_text() == text


IDS = np.array([2, 0, 2])
BACKWARDS = {
    **{name: ([(3, 4)], {}) for name in ("softmax", "log_softmax", "logsumexp", "relu", "silu", "sigmoid")},
    "gelu": ([(3, 4)], {"approximate": "tanh"}),
    "layer_norm": ([(3, 4), (4,), (4,)], {"eps": 0.1}),
    "rms_norm": ([(3, 4), (4,)], {}),
    "matmul": ([(2, 3, 4), (4, 5)], {}),
    "attention": ([(1, 2, 3, 4), (1, 1, 3, 4), (1, 1, 3, 2)], {"causal": True}),
    "rotary": ([(3, 4)], {"positions": 5}),
    "embedding": ([IDS, (3, 4)], {}),
    "cross_entropy": ([(3, 4), IDS], {}),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_backward_kernels_match_finite_differences(name, rng):
    assert {f"{x}_backward" for x in BACKWARDS} == {x for x in kernels.__all__ if "backward" in x}
    (shapes, options), forward = BACKWARDS[name], getattr(kernels, name)
    operands = [x if x is IDS else rng.normal(size=x) for x in shapes]
    g = rng.normal(size=(y := forward(*operands, **options)).shape)
    found = getattr(kernels, f"{name}_backward")(g, *([y] if "softmax" in name else operands), **options)
    floats = [at for at, x in enumerate(operands) if x is not IDS]
    for at, gradient in zip(floats, found if floats[1:] else [found], strict=True):
        step = rng.normal(size=operands[at].shape) * 1e-6
        high, low = (forward(*operands[:at], operands[at] + s, *operands[at + 1 :], **options) for s in (step, -step))
        np.testing.assert_allclose(np.sum(gradient * step), np.sum(g * (high - low)) / 2, rtol=1e-5)


def test_the_gradient_of_a_kernel_is_a_kernel(rng):
    np.testing.assert_allclose(nk.grad(kernels.logsumexp)(x := rng.normal(size=5)), reference.softmax(x))


def test_adamw_updates_in_place(rng, target):
    p, g, mean, square = arrays = rng.random((4, 50))
    first, second = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
    stepped = p * (1 - 0.1 * 0.01) - 0.1 * first / (1 - 0.9**3) / (np.sqrt(second / (1 - 0.999**3)) + 1e-8)
    expected = [stepped, g.copy(), first, second]
    kernels.adamw(p, g, mean, square, 3, 0.1)
    with pytest.raises(nk.ArgumentError, match="from 1"):
        kernels.adamw(p, g, mean, square, 0, 0.1)
    np.testing.assert_allclose(arrays, expected)


@pytest.mark.parametrize("form, text", [("program", "= exp(v"), ("llvm", "define void"), ("assembly", "entry:")])
def test_a_kernel_shows_its_code(form, text):
    assert text in kernels.softmax.source(np.ones((8, 64), np.float32), form=form)


@pytest.mark.cuda
def test_a_kernel_shows_its_ptx(cupy):
    text = blended.source(np.ones((3, 7)), np.ones(7), 0.5, form="ptx")
    assert ".entry" in text and "cuBLAS" in text
