"""What the tests of users' own `cuda.jit` kernels share."""

import textwrap

import numpy as np
import pytest

import nkern as nk

cuda = pytest.importorskip("numba_cuda") and pytest.importorskip("numba.cuda")
float32 = pytest.importorskip("numba").float32

MARKS = [pytest.mark.cuda, pytest.mark.usefixtures("cupy"), pytest.mark.filterwarnings("ignore:Grid size")]


def there(array, sbp=None):
    return nk.asarray(array, placement="cuda", sbp=sbp)


def defined(text, **names):
    """Return the names that some source defines."""
    namespace = {"cuda": cuda, "np": np, **names}
    exec(textwrap.dedent(text), namespace)
    return namespace


@cuda.jit
def scale(x, out, factor=2.0):
    i = cuda.grid(1)
    if i < x.size:
        out.ravel()[i] = x.ravel()[i] * factor


scaled = nk.op("... -> ...", gradient=lambda g, x, factor: scaled(g, factor))(scale)
