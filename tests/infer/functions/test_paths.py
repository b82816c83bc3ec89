"""Every function beside NumPy, down each path that a user can meet: on NumPy's target, compiled, and native."""

import zlib

import numpy as np
import pytest
from layouts import LONG, assert_matches
from vocabulary import CASES, FIXED_SHAPES, operands, results

import nkern as nk
from nkern import kernels
from nkern.native import shortcuts
from nkern.runtime.running.program import Program

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
PATHS = ["eager", "compiled", "jit", "fuse"]


def paths_of(name):
    """The quick run gives each case the eager path and one that compiles."""
    others = PATHS[1:] if name in FIXED_SHAPES else ["compiled"]
    quick = ["eager", others[zlib.crc32(name.encode()) % len(others)]]
    return [pytest.param(name, path, marks=[] if path in quick else [pytest.mark.long]) for path in ["eager", *others]]


def as_tensor(x):
    return nk.asarray(x, sbp=nk.S(0))


def down(path, function):
    """Return a function of tensors as one of arrays."""
    if path == "fuse":
        return kernels.fuse(function)
    wrapped = nk.jit(function) if path == "jit" else function
    return lambda *arrays: wrapped(*map(as_tensor, arrays))


def check_path(name, path, setting):
    """Each call has new values, so a native one cannot pass with what it saw before."""
    if path == "compiled":
        setting("NKERN_TARGET", "compiled")
    function = down(path, lambda *xs: tuple(results(name, nk, *xs)))
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    for call in range(6 if LONG else 4):
        arrays = operands(name, rng)
        for index, (found, expected) in enumerate(zip(function(*arrays), results(name, np, *arrays), strict=True)):
            assert_matches(found, expected, 1e-9, f"result {index} of call {call}")


@pytest.mark.parametrize("name, path", [case for name in CASES for case in paths_of(name)])
def test_values(name, path, soon_native, setting):
    check_path(name, path, setting)


@pytest.mark.long
@pytest.mark.ranks
@pytest.mark.parametrize("name", CASES)
def test_values_on_ranks(name, soon_native, setting):
    if nk.world_size() != 3:
        pytest.skip("three ranks give uneven shards")
    for path in ["eager", "jit"] if name in FIXED_SHAPES else ["eager"]:
        check_path(name, path, setting)


@pytest.mark.parametrize("path", PATHS if shortcuts.READS_TENSORS else ["fuse"])
def test_each_path_does_reach_native_code(path, soon_native, setting, monkeypatch):
    runs, run = [], Program.run

    def counted(*arguments):
        runs[-1] += 1
        return run(*arguments)

    monkeypatch.setattr(Program, "run", counted)
    setting("NKERN_TARGET", "compiled" if path == "compiled" else "")
    function = down(path, lambda x: (nk.exp(x) * 2, nk.sum(x, axis=1)))
    for _ in range(3):
        runs.append(0)
        function(np.ones((4, 3)))
    assert runs[0] > 0 == runs[2]
