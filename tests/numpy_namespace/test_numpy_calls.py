"""Each call in `numpy_calls` gives what NumPy's does, and leaves nothing to NumPy."""

import ast
import contextlib
import warnings

import numpy
import numpy_calls
import pytest
from layouts import DEVICE, LONG, assert_matches, placements, scattered

import nkern as nk
import nkern.numpy
from nkern.numpy import _fallback

CALLS = [call for table in numpy_calls.TABLES for call in numpy_calls.calls(table)]


def as_function(call, namespace):
    """Return a function of the arrays that a call names, which gives its value; and those names."""
    tree = ast.parse(call.lstrip("!"))
    names = sorted({x.id for x in ast.walk(tree) if isinstance(x, ast.Name)} & numpy_calls.ARRAYS.keys())
    if isinstance(tree.body[-1], ast.Expr):
        tree.body[-1] = ast.Return(tree.body[-1].value)
    scope = {"np": namespace, "__name__": __name__}
    exec(f"def function({', '.join(names)}): {'; '.join(map(ast.unparse, tree.body))}", scope)
    return scope["function"], names


def assert_same(found, expected, note):
    if isinstance(expected, tuple | list):
        assert type(found) is type(expected) and len(found) == len(expected), note
        for each, wanted in zip(found, expected, strict=True):
            assert_same(each, wanted, note)
    elif isinstance(expected, numpy.ndarray | numpy.generic):
        assert isinstance(found, nk.Tensor) or numpy.isscalar(found), note
        tolerance = 1e-10 if expected.dtype in (float, complex) else None
        assert_matches(found if isinstance(found, nk.Tensor) else numpy.asarray(found), expected, tolerance, note)
    else:
        assert found == expected, note


def check(call, convert, transform=lambda function: function, namespace=nkern.numpy):
    theirs, names = as_function(call, numpy)
    arrays = [numpy_calls.ARRAYS[name].copy() for name in names]
    tensors = list(map(convert, arrays))
    with warnings.catch_warnings(action="ignore"):
        expected = theirs(*arrays)
    found = transform(as_function(call, namespace)[0])(*tensors)
    assert_same(found, expected, call)
    assert_same(tensors, arrays, f"what {call} leaves")


def has_no_kernel(call):
    return DEVICE == "cuda" and ("gcd" in call or "lcm" in call)


def is_traceable(call):
    return call[0] != "!" and not has_no_kernel(call)


@contextlib.contextmanager
def no_fallback(call):
    """Small whole tensors are the only ones that a user's function is called on one element or line at a time."""

    def refuse(name, x):
        is_looped = x.spec.is_broadcast and ("vectorize" in call or "apply_along_axis" in call)
        assert is_looped or has_no_kernel(call), f"{call} falls back"
        return x.numpy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fallback, "whole", refuse)
        yield


def share(calls, count, turn):
    """The quick run takes one call in so many."""
    return calls if LONG else calls[turn::count]


@pytest.mark.parametrize("table", numpy_calls.TABLES)
@pytest.mark.parametrize("sbp", [nk.B, nk.S(0)], ids=["with no plan", "planned"])
def test_eagerly(table, sbp):
    for call in numpy_calls.calls(table):
        with no_fallback(call):
            check(call, lambda array: nk.asarray(array, sbp=sbp))


@pytest.mark.parametrize("table", numpy_calls.TABLES)
def test_under_jit(table, setting):
    setting("NKERN_TARGET", "compiled" if LONG else "numpy")
    for call in numpy_calls.calls(table):
        if is_traceable(call):
            check(call, nk.asarray, nk.jit)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("table", numpy_calls.TABLES)
def test_on_uneven_shards(table, rng, setting):
    setting("NKERN_TARGET", "numpy")

    def split(array):
        return scattered(array, placements()[0], (nk.S(int(rng.integers(array.ndim))),), rng)

    for at, call in enumerate(share(numpy_calls.calls(table), 3, 1)):
        with no_fallback(call):
            check(call, split, nk.jit if at % 3 == 0 and is_traceable(call) else lambda function: function)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("table", ["ufuncs", "folds", "creation", "statistics", "views"])
def test_ranks_agree_on_calls_that_take_no_plan(table):
    """Summing each result into a split tensor compares its fingerprint."""

    def compared(function):
        def call(*tensors):
            result = function(*tensors)
            for x in (*tensors, *(result if isinstance(result, tuple) else [result])):
                if isinstance(x, nk.Tensor):
                    assert (nk.ones(3, sbp=nk.S(0)) * nk.any(x)).sum() in (0, 3)
            return result

        return call

    for call in share(numpy_calls.calls(table), 2, 0):
        check(call, nk.asarray, compared)


@pytest.mark.parametrize("table", ["ufuncs", "folds", "reductions", "indexing", "mathematics", "linalg"])
def test_numpys_own_functions_reach_these(table):
    for call in share(numpy_calls.calls(table), 4, 2):
        _, arrays = as_function(call, numpy)
        # NumPy does not look for tensors inside the lists that these are given.
        if arrays and "[v[0]" not in call and "reduce([" not in call:
            with no_fallback(call):
                check(call, nk.asarray, namespace=numpy)
