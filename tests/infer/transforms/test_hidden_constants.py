"""Nothing becomes a constant to a gradient in silence: not an op that lacks a rule, nor a tensor read as a number."""

import cmath
import math

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern.infer.functions import solvers
from nkern.infer.ir.op import OPS
from nkern.infer.ir.scalar import SCALAR_OPS

V = np.array([3.0, 4.0])


@pytest.mark.parametrize("wrap", [lambda f: f, nk.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "name, f",
    [
        ("sinh", nk.sinh),
        ("floor", nk.floor),
        ("sinh", lambda x: nk.real(nk.sinh(x * 1j))),
        ("concat", lambda x: nk.concat([x, x])),
    ],
)
def test_an_op_without_a_rule_is_refused(name, f, wrap, monkeypatch, setting):
    setting("NKERN_TARGET", "numpy")
    if name in SCALAR_OPS:
        monkeypatch.setitem(vars(SCALAR_OPS[name]), "gradients", ())
    else:
        monkeypatch.delattr(OPS[name], "gradient")
    with pytest.raises(nk.UnsupportedError, match=f"'{name}' has no rule"):
        wrap(nk.grad(lambda x: nk.sum(f(x))))(V)


def test_a_routine_without_a_rule_is_refused(monkeypatch, setting):
    setting("NKERN_TARGET", "numpy")
    monkeypatch.setattr(solvers, "derived", lambda result, *_: result)
    with pytest.raises(nk.UnsupportedError, match="'lapack' has no rule"):
        nk.grad(nk.linalg.det)(np.eye(2))


def stored(y):
    array = np.zeros(1)
    array[0] = y
    return array


LOSSY = {
    "float": float,
    "complex": lambda y: complex(y).real,
    "math": math.sqrt,
    "cmath": lambda y: cmath.exp(y).real,
    "float64": np.float64,
    "float32": np.float32,
    "array": lambda y: np.array([y]),
    "assignment": stored,
    "fromiter": lambda y: np.fromiter([y], float),
    "tolist": lambda y: y.tolist(),
    "dlpack": np.from_dlpack,
    "from_local": nk.from_local,
    "map_shards": lambda y: nk.map_shards(np.exp, y),
    "NumPy's own function": np.emath.sqrt,
    "arange": lambda y: nk.arange(y, 30),
    "correction": lambda y: nk.var(nk.arange(40.0), correction=y),
    "ord": lambda y: nk.linalg.norm(nk.ones(2), y),
    "base": lambda y: nk.nn.rotary(nk.ones((2, 4)), base=y),
    "range": lambda y: nk.histogram(V, 2, (0, y))[1],
    "bins": lambda y: nk.histogram(V, y * V)[1],
    "high": lambda y: nk.random.uniform(nk.random.key(0), (2,), high=y),
    "dropout": lambda y: nk.nn.dropout(V, y / 50, nk.random.key(0)),
}


@pytest.mark.parametrize("name", LOSSY)
def test_what_would_drop_a_gradient_is_refused(name):
    with pytest.raises((nk.Error, ValueError)) as caught:
        nk.grad(lambda v: nk.sum(LOSSY[name](nk.sum(v * v)) * nk.sum(v)))(V)
    # NumPy raises an error of its own from ours.
    assert isinstance(caught.value, nk.Error) or isinstance(caught.value.__cause__, nk.TracingError)


CARRIED = {
    "cbrt": np.cbrt,
    "initial": lambda y: np.max(nk.ones(2), initial=y),
    "array": lambda y: nk.array([y, 2 * y]),
    "from_dlpack": nk.from_dlpack,
    "fftfreq": lambda y: nk.fft.fftfreq(4, y),
    "fill": lambda y: nk.full(3, y, nk.float64),
    "pad": lambda y: nk.pad(V, 1, constant_values=(y, 2 * y)),
    "eps": lambda y: nk.nn.layer_norm(V, eps=y)[0],
    "q": lambda y: nk.percentile(V, y),
    "nan": lambda y: nk.nan_to_num(np.array([np.nan]), nan=y),
    "prepend": lambda y: nk.diff(V, prepend=y),
    "left": lambda y: nk.interp(0, V, V, left=y),
    "scale": lambda y: nk.nn.attention(*[V.reshape(1, 1, 2, 1) / 20] * 3, scale=y),
    "positions": lambda y: nk.nn.rotary(V[None], y),
    "correction": lambda y: nk.nanvar(np.arange(40.0), correction=y),
}


@pytest.mark.parametrize("name", CARRIED)
def test_an_option_that_takes_a_tensor_carries_its_gradient(name):
    def f(y):
        return nk.sum(CARRIED[name](y))

    expected = (float(f(nk.asarray(25 + 1e-5))) - float(f(nk.asarray(25 - 1e-5)))) / 2e-5
    assert expected != 0 and float(nk.grad(f)(25.0)) == pytest.approx(expected, 1e-5)


@pytest.mark.ranks
def test_item_is_a_constant_and_printing_and_branching_work():
    def f(v):
        y = nk.sum(v * v)
        assert (f"{y:.3f}", int(y), round(y), math.floor(y / 2), math.ceil(y / 2)) == ("25.000", 25, 25, 12, 13)
        assert y > 24 and max(y, 1) is y and str(y) == "25.0" and float(nk.stop_gradient(y)) == 25
        with pytest.raises(nk.TracingError, match=r"x\.item\(\)"):
            math.sqrt(y)
        return nk.sum(v / math.sqrt(y.item())), y

    gradient, y = nk.grad(f, has_aux=True)(nk.asarray(V, sbp=nk.S(0)))
    assert_matches(gradient, np.array([0.2, 0.2]))
    assert float(y) == 25


def test_a_function_with_its_own_gradient_may_read_its_arguments():
    @nk.custom_gradient
    def erf(x):
        slope = 2 / math.sqrt(math.pi) * math.exp(-x * x)
        return nk.asarray(math.erf(x)), lambda g: (g * slope,)

    assert float(nk.grad(erf)(0.5)) == pytest.approx(float(nk.grad(nk.erf)(0.5)))
    with pytest.raises(nk.TracingError, match="float"):
        nk.grad(lambda y: nk.custom_gradient(lambda x: (x * float(y), lambda g: (g,)))(y))(0.5)
