"""A function is declared once, and its public forms all come from that declaration."""

import inspect
import os
import pickle
import pydoc
import re
from collections.abc import Sequence

import numpy as np
import pytest
import stubs
from launch import ROOT

import nkern as nk
from nkern.api import kernels, public
from nkern.api.namespaces import public_functions
from nkern.infer.functions import registry
from nkern.infer.functions.registry import Operand, RunTimeFloat, function
from nkern.infer.ir.graph import Value

FUNCTIONS = public_functions()


@pytest.fixture
def declare(monkeypatch):
    """Gives `function`, for declarations that are forgotten after the test."""
    monkeypatch.setattr(registry, "_declared", dict(registry.declarations()))
    return function


def test_one_declaration_gives_the_function_and_both_kernels(declare):
    @declare("nn", kernel=True)
    def scaled_square(x: Value, power: int = 2, bias: Value | None = None, scale: RunTimeFloat = 1.0) -> Value:
        """Return `scale * x ** power + bias`."""
        result = x**power * scale
        return result if bias is None else result + bias

    ours = public.from_declaration(registry.declaration_of(scaled_square))
    derived = kernels.declared_kernels()
    x, bias, g = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), np.array([7.0, 8.0, 9.0]), np.full((2, 3), 0.5)
    np.testing.assert_allclose(ours(x, 3, scale=2.0).numpy(), 2 * x**3)
    np.testing.assert_allclose(nk.jit(lambda x, s: ours(x, bias=bias, scale=s))(x, 3.0).numpy(), 3 * x**2 + bias)
    out = np.empty_like(x)
    assert derived["scaled_square"](x, bias=bias, out=out) is out
    np.testing.assert_allclose(out, x**2 + bias)
    np.testing.assert_allclose(derived["scaled_square_backward"](g, x, 3), g * 3 * x**2)
    for_x, for_bias = derived["scaled_square_backward"](g, x, bias=bias, scale=2.0)
    np.testing.assert_allclose(for_x, g * 4 * x)
    np.testing.assert_allclose(for_bias, g.sum(0))


def test_the_annotations_say_what_each_parameter_is(declare):
    @declare
    def mixed_(a: Operand, /, flag: bool, b: Value | None = None, *, rest: Sequence[Value] = ()) -> list[Value]:
        return [a if flag else b, *rest]

    declaration = registry.find("mixed")
    roles = [(x.name, x.is_weak, x.is_optional, x.is_variadic) for x in declaration.operands]
    assert roles == [("a", True, False, False), ("b", False, True, False), ("rest", False, False, True)]
    assert [x.name for x in declaration.options] == ["flag"]
    results = public.from_declaration(declaration)(1, False, [2], rest=[[3], [4, 5]])
    assert type(results) is list
    assert [x.tolist() for x in results] == [[2], [3], [4, 5]]


def test_a_mistaken_declaration_is_refused(declare):
    with pytest.raises(TypeError, match="sum is declared twice"):
        declare(name="total", aliases=["sum"])(lambda x: x)

    @declare
    def ambiguous(first: Sequence[Value], second: Sequence[Value]) -> Value:
        return first[0]

    with pytest.raises(TypeError, match="only the last operand of ambiguous may be variadic"):
        public.from_declaration(registry.find("ambiguous"))

    @declare(kernel=True, gradients=["y"])
    def misspelt(x: Value) -> Value:
        return x

    with pytest.raises(TypeError, match="misspelt has no operand 'y'"):
        kernels.declared_kernels()


def test_every_declaration_is_public_under_each_of_its_names():
    for name, declaration in registry.declarations().items():
        assert FUNCTIONS[name] is public.from_declaration(declaration)
        assert pickle.loads(pickle.dumps(FUNCTIONS[name])) is FUNCTIONS[name]


def test_help_shows_the_real_signature_with_tensors():
    assert inspect.signature(nk.sum).return_annotation is nk.Tensor
    assert inspect.signature(nk.linalg.slogdet).return_annotation.__args__ == (nk.Tensor,)
    shown = re.sub(r"\s+", " ", pydoc.plain(pydoc.render_doc(nk.nn.layer_norm)))
    assert "in module nkern.nn" in shown
    assert "eps: float = 1e-05" in shown
    assert "Value" not in shown


def test_a_wrong_call_is_refused_by_python_itself():
    with pytest.raises(TypeError, match=r"^sum\(\) got an unexpected keyword argument 'axes'"):
        nk.sum(np.ones(2), axes=0)
    with pytest.raises(nk.ArgumentTypeError, match=r"concat: it takes a sequence(.|\n)*test_declarations.py"):
        nk.concat(3)


def test_a_small_tensor_may_be_an_option():
    x = np.arange(6.0).reshape(2, 3)
    for axis in (0, 1):
        assert nk.sum(x, nk.asarray(axis)).tolist() == x.sum(axis).tolist()
        assert float(nk.var(x, ddof=nk.asarray(axis))) == pytest.approx(x.var(ddof=axis))
    assert nk.reshape(x, nk.asarray([3, 2])).shape == (3, 2)


def test_the_stubs_are_current():
    pytest.importorskip("ruff")
    stale = [path for path, text in stubs.stubs().items() if not stubs.is_current(path, text)]
    assert not stale, "Run python tests/support/reference_page.py."


def test_mypy_sees_the_signatures(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    source = """
import numpy as np
import nkern as nk
from nkern import kernels
reveal_type(nk.nn.silu)
reveal_type(nk.sum(np.ones(2), axis=0))
reveal_type(kernels.softmax(np.ones(2), axis=0))
reveal_type(nk.linalg.eigh([[1.0]]).eigenvalues)
nk.sum(nk.ones(2), axes=0)
kernels.gelu(np.ones(2), "fast")
"""
    (tmp_path / "user.py").write_text(source)
    monkeypatch.chdir(ROOT)
    report = api.run([str(tmp_path / "user.py"), "--cache-dir", os.devnull])[0]
    revealed = re.findall(r'Revealed type is "(.*)"', re.sub(r"\w+\.(?=\w)", "", report))
    assert revealed[:2] == ["def (x: TensorLike) -> Tensor", "Tensor"]
    assert revealed[2].startswith("ndarray")
    assert revealed[3] == "Tensor"
    assert re.findall(r"error: .*\[(.*)\]$", report, re.MULTILINE) == ["call-arg", "arg-type"]
