"""Random NumPy statements give NumPy's answers, whether their calls are direct, native, planned or traced."""

import itertools

import numpy_statements as statements
import pytest
from layouts import LONG

import nkern as nk
from nkern.native import direct_methods
from nkern.runtime.direct import repeats

pytestmark = [pytest.mark.cpu, pytest.mark.ranks]
SHAPES = {"small": statements.SMALL, "medium": statements.MEDIUM, "large": statements.LARGE}
LENGTH = 25
ROUNDS = 10 if LONG else 1


@pytest.fixture(autouse=True)
def native_only_if_installed(monkeypatch):
    monkeypatch.setattr(repeats, "calls", itertools.repeat(0))
    yield
    direct_methods.uninstall()


@pytest.mark.parametrize(("size", "count"), [("small", 30), ("medium", 4), ("large", 4)])
def test_eagerly(size, count):
    for seed in range(count * ROUNDS):
        is_native = (seed + nk.rank()) % 2
        (direct_methods.install if is_native else direct_methods.uninstall)()
        program = statements.draw(seed, SHAPES[size], LENGTH)
        statements.check(program, statements.run_eagerly(program, seed))


def test_as_one_jit_function():
    for seed in range(4 * ROUNDS):
        program = statements.draw(seed, statements.SMALL, LENGTH, is_traceable=True)
        statements.check(program, statements.run_traced(program))


def test_with_some_writes_in_jit_functions():
    for seed in range(6 * ROUNDS):
        program = statements.draw(seed, statements.SMALL, LENGTH)
        statements.check(program, statements.run_mixed(program, seed))
