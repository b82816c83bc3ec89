"""Fixtures for every test, and a kernel cache that starts empty."""

import gc
import os
import tempfile
import zlib
from pathlib import Path

import dealing
import machines
import numpy as np
import pytest
from layouts import DEVICE, LONG, WIDTHS, forget_programs, limits

import nkern as nk
from nkern import comm
from nkern.infer.ir import verifier
from nkern.runtime import caching
from nkern.runtime.direct import tensors as direct_tensors

if "NKERN_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="nkern-tests-")
    os.environ["NKERN_CACHE_DIR"] = _cache.name

# Searching the imported libraries and the collected tests for cycles would take a tenth of each process's time.
gc.set_threshold(50_000)
machines.arrange()
verifier.is_on = True
ON_GPU = DEVICE == "cuda"


def pytest_addoption(parser):
    parser.addoption("--dealt", action="store_true", help="leave out the tests that another number of ranks makes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if item.get_closest_marker("long") and not LONG}
    if config.getoption("dealt"):
        left_out.update(dealing.dealt_elsewhere([item for item in items if item not in left_out], nk.world_size()))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if ON_GPU and item.get_closest_marker("cpu"):
        pytest.skip("it is about the CPU")
    if ON_GPU and item.get_closest_marker("large"):
        import gpu

        if gpu.is_interpreted():
            pytest.skip("it is too large for the interpreter")


@pytest.fixture
def cupy():
    """CuPy, on a GPU or else over the PTX interpreter."""
    import gpu

    if not gpu.HAS_COMPILERS:
        pytest.skip("it needs the extra cuda12 or cuda13")
    return gpu.start()


@pytest.fixture(autouse=ON_GPU)
def everything_on_the_gpu(cupy, monkeypatch):
    import carried

    carried.to_the_gpu(cupy, monkeypatch)
    with nk.scope(nk.Placement("cuda")):
        yield


@pytest.fixture
def group():
    return comm.world()


@pytest.fixture
def several(group):
    if group.size == 1:
        pytest.skip("it takes two ranks")
    return group


@pytest.fixture
def setting(monkeypatch):
    """Change one of nkern's environment variables. Plans made under another value are forgotten."""

    def change(name, value):
        monkeypatch.setenv(name, str(value))
        forget_programs()

    yield change
    forget_programs()


@pytest.fixture
def planned(monkeypatch):
    """Plan the eager calls that would be direct."""
    monkeypatch.setattr(direct_tensors, "is_on", lambda: False)


@pytest.fixture(params=["planned", "direct"][: 2 - ON_GPU])
def planned_or_direct(request):
    if request.param == "planned":
        request.getfixturevalue("planned")


@pytest.fixture(params=["numpy", "compiled"][ON_GPU:])
def target(request, setting):
    """Every call is planned for the target. `layouts.also_direct` adds a case in which small ones are not."""
    if request.param == "direct":
        setting("NKERN_TARGET", "numpy")
    else:
        request.getfixturevalue("planned")
        setting("NKERN_TARGET", request.param)
    return request.param


@pytest.fixture
def compiled(setting):
    setting("NKERN_TARGET", "compiled")


@pytest.fixture
def soon_native(monkeypatch):
    """Make a repeated call native from its third time on, rather than after 32 or 256."""
    monkeypatch.setattr(caching, "_HOT", 2)
    monkeypatch.setattr(caching, "_HOT_IN_NUMPY", 2)


@pytest.fixture(params=WIDTHS)
def width(request, setting, compiled):
    setting("NKERN_VECTOR", request.param)
    return request.param


@pytest.fixture
def small_limits(request):
    """Let small tensors take the ways that are meant for large ones, in about half of the tests on each rank count."""
    turn = zlib.crc32(request.node.name.encode()) + nk.world_size() + int(os.environ.get("NKERN_TEST_FLIP", 0))
    with limits(turn % 2):
        yield turn % 2


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def folder(tmp_path, group):
    """One that all the ranks share."""
    own = os.fsencode(tmp_path) if nk.rank() == 0 else b""
    return Path(os.fsdecode(group.all_gather(np.frombuffer(own, np.uint8)).tobytes()))


@pytest.fixture
def once(group):
    """Call a function on rank 0, while the others wait."""

    def call(function, *arguments):
        group.all_reduce(0)
        if nk.rank() == 0:
            function(*arguments)
        group.all_reduce(0)

    return call
