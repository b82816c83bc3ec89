"""A folder that all ranks share, and ways to prepare it and to make one rank fail."""

import contextlib
import errno
import os
from pathlib import Path

import numpy as np
import pytest

import nkern as nk


@pytest.fixture
def folder(tmp_path, group):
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


@pytest.fixture
def failing(monkeypatch):
    """Make a function of `os` fail on one rank, by default the last."""

    @contextlib.contextmanager
    def broken(name, number=errno.ENOSPC, rank=-1):
        def fail(*_):
            raise OSError(number, os.strerror(number))

        with monkeypatch.context() as patch:
            if nk.rank() == rank % nk.world_size():
                patch.setattr(os, name, fail)
            yield

    return broken
