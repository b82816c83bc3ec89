"""What newcomers write either does what they mean, or names the fix."""

import dataclasses
import importlib
import re

import numpy as np
import pytest
from launch import script

import nkern as nk
from nkern import infer
from nkern.infer import missing_names

A = np.arange(12.0).reshape(3, 4)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "args, kwargs, sbp, dtype",
    [
        ((nk.S(1),), {}, nk.S(1), "float64"),
        (([nk.B],), {}, nk.B, "float64"),
        ((nk.float32,), {}, nk.S(0), "float32"),
        ((np.float64,), {}, nk.S(0), "float64"),
        (("float16", nk.S(1), "cpu"), {}, nk.S(1), "float16"),
        (("cpu", nk.S(1)), {}, nk.S(1), "float64"),
        ((None, nk.B), {}, nk.B, "float64"),
        (((nk.S(1),),), {"dtype": nk.float32}, nk.S(1), "float32"),
    ],
)
def test_to_takes_its_targets_in_any_order(args, kwargs, sbp, dtype):
    def moved(x):
        return x.to(*args, **kwargs)

    x = nk.asarray(A, sbp=nk.S(0))
    for y in (moved(x), nk.jit(moved)(x)):
        assert y.sbp == sbp and y.dtype == dtype
        np.testing.assert_array_equal(y.numpy(), A)
        y[0] = -1
        np.testing.assert_array_equal(x.numpy(), A)
    np.testing.assert_array_equal(nk.grad(lambda x: (moved(x) ** 2).sum())(x).numpy(), 2 * A)
    with infer.Job("moves") as job:
        y = moved(job.add_op("input", name="x", shape=A.shape, dtype=A.dtype, sbp=nk.S(0)).output)
        assert y.sbp == sbp and y.dtype == dtype
    job.discard()


@pytest.mark.parametrize(
    "source, words",
    [
        ("x.to(nk.S(0), nk.B)", "sbp is given twice"),
        ("x.to(nk.float32, dtype=nk.int8)", "dtype is given twice"),
        ("x.to('cpu', x.placement)", "placement is given twice"),
        ("x.to('B')", "pass nk.B"),
        ("x.to(0)", "pass nk.S(0)"),
        ("x.to('gpu')", '"cuda"'),
        ("x.to(x)", "y.sbp"),
        ("x.to(placement=nk.S(0))", "sbp=nk.S(0)"),
        ("x.to(sbp=nk.float32)", "dtype=nk.float32"),
        ("nk.asarray(A, nk.S(0))", "sbp=nk.S(0)"),
        ("nk.asarray(A.tolist(), nk.S(0))", "sbp=nk.S(0)"),
        ("nk.asarray(A, 'cpu')", 'placement="cpu"'),
        ("nk.asarray(A, x.placement)", "placement=nk.Placement("),
        ("nk.zeros(3, (nk.S(0), nk.B))", "sbp=(nk.S(0), nk.B)"),
        ("nk.full(3, 1.0, nk.B)", "sbp=nk.B"),
        ("nk.eye(3, nk.S(0))", "sbp=nk.S(0)"),
        ("nk.arange(3, nk.S(0))", "sbp=nk.S(0)"),
        ("nk.random.normal(nk.random.key(0), 3, nk.S(0))", "sbp=nk.S(0)"),
        ("nk.from_local(A, nk.S(0))", "sbp=nk.S(0)"),
        ("nk.scope(nk.S(0)).__enter__()", "sbp=nk.S(0)"),
        ("nk.ones(3, sbp='S(0)')", "sbp=nk.S(0)"),
        ("nk.ones(3, sbp=0)", "sbp=nk.S(0)"),
        ("nk.ones(3, sbp=nk.S)", "sbp=nk.S(axis)"),
        ("nk.ones(3, placement=nk.S(0))", "sbp=nk.S(0)"),
        ("nk.ones(3, device=nk.S(0))", "sbp=nk.S(0)"),
    ],
)
def test_a_misplaced_argument_is_told_its_place(source, words):
    with pytest.raises(nk.Error, match=re.escape(words)):
        eval(source, globals() | {"x": nk.asarray(A)})


def test_a_layout_of_one_axis_equals_its_entry():
    x = nk.asarray(A, sbp=nk.S(0))
    for layout in (x.sbp, x.spec.sbp):
        assert layout == nk.S(0) == layout == (nk.S(0),)
        assert layout != nk.S(1) != layout and not (layout != nk.S(0))  # noqa: SIM202
        assert layout in (nk.B, nk.S(0)) and nk.S(0) in layout and layout in {(nk.S(0),)}
    assert nk.B != (nk.B, nk.B) and nk.B != () and nk.B != "B"


@pytest.mark.parametrize("namespace", missing_names.NAMESPACES)
def test_the_stubs_give_each_namespaces_names(namespace):
    module = importlib.import_module(f"nkern.{namespace}".removesuffix("."))
    assert set(missing_names.names_in(namespace)) == set(module.__all__)


@pytest.mark.parametrize(
    "source, kind, words",
    [
        ("nk.softmax", AttributeError, "Use nk.nn.softmax or nk.kernels.softmax."),
        ("nk.AdamW", AttributeError, "nk.optim.AdamW"),
        ("nk.svd", AttributeError, "nk.linalg.svd"),
        ("nk.nn.tanh", AttributeError, "Use nk.tanh."),
        ("nk.optim.grad", AttributeError, "Use nk.grad."),
        ("nk.kernels.exp", AttributeError, "Use nk.exp."),
        ("nk.comm.rank", AttributeError, "Use nk.rank."),
        ("nk.nothing", AttributeError, "module 'nkern' has no attribute 'nothing'"),
        ("nk.ones(2).softmax", AttributeError, "Use nk.nn.softmax(x)."),
        ("nk.ones(2).exp()", AttributeError, "Use nk.exp(x)."),
        ("from nkern import softmax", ImportError, "from nkern.nn import softmax"),
        ("from nkern.nn import tanh", ImportError, "from nkern import tanh"),
    ],
)
def test_a_name_says_where_it_lives(source, kind, words):
    with pytest.raises(kind, match=re.escape(words)):
        exec(source)


def test_a_probe_imports_nothing():
    script("""
        import sys
        before = set(sys.modules)
        assert not hasattr(nk, "softmax") and not hasattr(nk, "nothing") and set(sys.modules) == before
        x = nk.ones(2)
        assert not hasattr(x, "exp") and "exp" not in dir(x) and "sum" in dir(x)
    """)


@dataclasses.dataclass
class Layer:
    w: object
    heads: object = None


def resumed_as_dicts():
    optimizer, params = nk.optim.AdamW(), Layer(nk.ones(3))
    return optimizer.update(params, optimizer.init(vars(params)), params)


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda: nk.grad(lambda p: p["a"].w.sum())({"a": Layer(nk.ones(3), 4)}), r"no gradient\. That is 'a\.heads'"),
        (lambda: nk.optim.SGD().init([Layer(nk.ones(3), 4)]), r"the leaf '0\.heads' is 4"),
        (lambda: nk.optim.SGD([nk.ones(3)]), r"init\(params\)"),
        (lambda: nk.jit(lambda c: c.w, static=0)(Layer(2)), "frozen=True"),
        (resumed_as_dicts, r"the state must have the parameters' tree[^{]*$"),
    ],
)
def test_a_mistake_in_a_tree_names_the_part_and_the_fix(mistake, words):
    with pytest.raises(nk.Error, match=words):
        mistake()
