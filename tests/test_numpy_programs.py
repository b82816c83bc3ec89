"""The programs that were written for NumPy give its results with only the import changed, and with `jit` added."""

import importlib.util
import sys

import numpy as np
import pytest
from launch import ROOT
from layouts import assert_matches, forget_programs

import nkern as nk

pytestmark = [pytest.mark.ranks(3, 1, 2), pytest.mark.large]

_found = importlib.util.spec_from_file_location("numpy_programs", ROOT / "benchmarks/numpy_programs/__init__.py")
programs = importlib.util.module_from_spec(_found)
_found.loader.exec_module(programs)

LOWERED = {"SPLIT_FROM": 10, "WHOLE_UP_TO": 3, "PLANNED_FROM": 10}
QUICK = {
    "eager": programs.NAMES[::2],
    "jit": ["wave_2d", "maxwell_2d", "mandelbrot", "option_pricing", "triangular_solve", "lu"],
}
CASES = [
    (name, mode) if name in QUICK[mode] else pytest.param(name, mode, marks=pytest.mark.long)
    for mode, names in [("eager", programs.NAMES), ("jit", programs.TRACEABLE)]
    for name in names
]


@pytest.fixture(autouse=True)
def tiny_arrays_are_split(monkeypatch):
    """Each module that has imported a limit holds its own copy."""
    for name in ("nkern.numpy._draws", "nkern.numpy._fallback", "nkern.runtime.compiling"):
        importlib.import_module(name)
    for module in [module for name, module in sys.modules.items() if name.startswith("nkern.")]:
        for limit in LOWERED.keys() & vars(module).keys():
            monkeypatch.setattr(module, limit, LOWERED[limit])
    forget_programs()
    yield
    forget_programs()


def check_calls(name, mode, count):
    """Each call goes on from the state that the last one left in its arguments."""
    reference, plain = programs.prepared(name, "numpy", "TINY")
    run, arguments = programs.prepared(name, mode, "TINY")
    for call in range(count):
        expected, found = reference(*plain), run(*arguments)
        if not isinstance(expected, tuple):
            expected, found = (expected,), (found,)
        for ours, theirs in zip([*found, *arguments], [*expected, *plain], strict=True):
            assert isinstance(ours, nk.Tensor) or not isinstance(theirs, np.ndarray)
            assert_matches(ours if isinstance(ours, nk.Tensor) else np.asarray(ours), theirs, 1e-9, f"call {call}")


@pytest.mark.parametrize("name, mode", CASES)
def test_the_results_are_numpys(name, mode):
    check_calls(name, mode, 2)


@pytest.mark.long
@pytest.mark.parametrize("name", programs.TRACEABLE)
def test_the_results_stay_so_when_loops_are_long_enough_to_roll(name, monkeypatch):
    for library in ("numpy", "nkern.numpy"):
        sizes = programs.load(name, library).TINY
        counts = sizes.keys() & {"steps", "sweeps", "iterations"}
        for key in counts or sizes:
            monkeypatch.setitem(sizes, key, 3 * sizes[key] + 2)
    check_calls(name, "jit", 1)


@pytest.mark.cpu
@pytest.mark.long
@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("name", ["diffusion_1d", "maxwell_2d", "triangular_solve", "gauss_seidel"])
def test_the_results_stay_so_when_calls_go_native(name, mode):
    check_calls(name, mode, 320)


def test_the_arrays_are_split_on_several_ranks():
    _, (u, *_) = programs.prepared("diffusion_1d", "eager", "TINY")
    assert u.spec.is_split == (nk.world_size() > 1)


def test_every_program_is_listed():
    files = {path.stem for path in (ROOT / "benchmarks/numpy_programs").glob("[a-z]*.py")}
    assert files == set(programs.NAMES)
