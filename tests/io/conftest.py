"""A way to make one rank fail."""

import contextlib
import errno
import os

import pytest

import nkern as nk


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
