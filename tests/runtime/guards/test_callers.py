"""Captured state is followed for every kind of caller: static arguments, shortcuts, transforms, ranks and Numba."""

import weakref

import numpy as np
import pytest
from captured import Script

import nkern as nk
from nkern import kernels


def test_a_static_argument_may_be_mutable():
    class Model:
        scale = 1.0

        @nk.jit(static=0)
        def forward(self, x):
            self.last = x * self.scale
            return self.last

    first, second, x = Model(), Model(), nk.ones(2)
    for scale in (2.0, 3.0, 4.0):
        first.scale = scale
        assert first.forward(x).tolist() == first.last.tolist() == [scale] * 2
        assert second.forward(x).tolist() == [1, 1]


class Named:
    def __init__(self, scale):
        self.scale = scale

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return True


def test_static_arguments_that_were_one_object_may_part():
    f = nk.jit(lambda x, a, b: x * a.scale * b.scale, static=(1, 2))
    two = Named(2.0)
    assert [f(nk.ones(1), two, other).item() for other in (two, Named(3.0), two)] == [4, 6, 4]


def test_static_arguments_that_were_apart_may_be_one_object():
    @nk.jit(static=(1, 2))
    def f(x, a, b):
        a.scale = a.scale * x
        return x * b.scale

    x, shared = nk.full((), 5.0), Named(2.0)
    assert f(x, Named(2.0), Named(2.0)).item() == 10
    assert f(x, shared, shared).item() == 50


def test_an_equal_static_argument_is_read_itself():
    f = nk.jit(lambda x, named: x * named.scale, static=1)
    assert [f(nk.ones(1), Named(scale)).item() for scale in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_a_rebound_tensor_is_let_go():
    script = Script("p = {'w': w + 1}\ndef f(x): return x * p['w']")
    script.check(300)
    old = weakref.ref(script.spaces[1]["p"]["w"])
    script.run("p = {'w': w + 2}")
    assert old() is None
    script.check()


@pytest.mark.parametrize("wrap", [nk.jit, kernels.fuse])
def test_changes_are_seen_past_the_shortcut(wrap, monkeypatch):
    x = np.array([1.0, 2.0, 3.0])
    text = "def g(x): return x + A\ndef f(x): return g(x) * lr if flag else -x"
    script = Script(text, wrap, x=nk.asarray(x) if wrap is nk.jit else x)
    for change in ("lr = 2.0", "flag = False", "flag = True", "A[0] = 5", "A = A + 1", "lr = 3.0"):
        script.check(260 if len(script.traces) < 4 else 1)
        script.run(change)
    with monkeypatch.context() as patched:
        patched.setattr(script.wrapped, "_run", None)
        for _ in range(3):
            script.run("lr += 1; A += 1; flag = not flag")
            script.check()
    script.run("def g(x): return x - A\nflag = True")
    script.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["gradient", "micro-batches", "auto"])
def test_transforms_see_changes(kind):
    wrap, plain = {
        "gradient": (lambda f: nk.grad(nk.jit(f)), nk.grad),
        "micro-batches": (lambda f: nk.micro_batched(f, 2, batch=0), lambda f: f),
        "auto": (nk.jit(auto=True), lambda f: f),
    }[kind]
    x = nk.asarray(np.arange(12.0).reshape(4, 3), sbp=nk.S(0))
    script = Script("def f(x): return nk.mean(x * x * w * lr + A * x)", wrap, plain, x)
    for change in ("lr = 2.0", "w = w + 1", "A[0] = 7", "lr = 3.0", ""):
        script.check(1)
        script.run(change)


@pytest.mark.ranks(2)
def test_one_rank_may_trace_again_alone():
    script = Script("def f(x): return nk.sum(x * lr)", x=nk.ones(4, sbp=nk.S(0)))
    for value in (1.0, 2.0, 1.0, 0.5):
        if nk.rank() == 0:
            script.wrapped.explain(script.x)
        script.run(f"lr = {value}")
        script.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("term", ["x * lr + 0.5", "x ** (4 * lr)", "x * x[n] * lr"])
def test_one_rank_may_run_with_other_numbers_alone(term):
    script = Script(f"def f(x): return {term}", x=nk.arange(4.0))
    split = nk.ones(4, sbp=nk.S(0))
    for change in ("", "", "lr = 0.25", "lr = 0.5; n = 3", "n = 2"):
        script.run(change)
        assert nk.sum(script.wrapped(script.x) * split).item() == nk.sum(script.plain(script.x)).item()
        if nk.rank() == 0:
            script.run("old = lr, n; lr, n = 1.0, 1")
            script.wrapped(script.x)
            script.run("lr, n = old")


@pytest.mark.parametrize("term", ["A", "1"])
def test_compiled_code_sees_a_kernels_data_change(term):
    numba = pytest.importorskip("numba")
    script = Script(f"def f(x): return x * lr + {term} if flag else -x", kernels.fuse, x=np.ones(3))
    kernel = script.wrapped
    script.wrapped = numba.njit(lambda x: kernel(x))
    for change in ("flag = False", "flag = True", "lr = 2.0", "A[0] = 7", ""):
        script.check()
        script.run(change)


@pytest.mark.parametrize(
    "change", ["A[0] = 7", "A = A + 1", "A = A[::-1]", "A = A[:1]", "A = A.astype('f4')", "A = 2.5"]
)
def test_compiled_code_follows_a_captured_array(change):
    numba = pytest.importorskip("numba")
    script = Script("def f(x): return x * A", kernels.fuse, x=np.ones(3))
    kernel = script.wrapped
    script.wrapped = numba.njit(lambda x: kernel(x))
    for _ in range(2):
        script.check()
        script.run(change)
    script.check()


@pytest.mark.parametrize("kind", ["custom_gradient", "op"])
def test_what_a_users_gradient_reads_is_followed(kind):
    settings = {"flips": False}

    def pull(g, *_):
        return (-g if settings["flips"] else g,)

    if kind == "op":
        same = nk.op("... -> ...", gradient=pull)(lambda x: x)
    else:
        same = nk.custom_gradient(lambda x: (x * 1, pull))
    gradient = nk.jit(nk.grad(lambda x: same(x).sum()))
    for flips in (False, True, False):
        settings["flips"] = flips
        assert gradient(nk.ones(2)).tolist() == [-1 if flips else 1] * 2
