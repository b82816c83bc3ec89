"""Fixtures for every test, and a kernel cache that starts empty."""

import os
import tempfile

import machines
import numpy as np
import pytest

from nkern import comm
from nkern.runtime import dispatch

if "NKERN_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="nkern-tests-")
    os.environ["NKERN_CACHE_DIR"] = _cache.name

machines.arrange()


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
        dispatch.eager_cache.programs.clear()

    yield change
    dispatch.eager_cache.programs.clear()


@pytest.fixture(params=["numpy", "compiled"])
def target(request, setting):
    setting("NKERN_TARGET", request.param)
    return request.param


@pytest.fixture
def compiled(setting):
    setting("NKERN_TARGET", "compiled")


@pytest.fixture(params=["avx512", "avx2", "portable"])
def width(request, setting, compiled):
    setting("NKERN_VECTOR", request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
