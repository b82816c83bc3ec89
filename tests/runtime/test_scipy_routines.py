"""Libraries that were written for NumPy's arrays alone, given those of `nkern.numpy`."""

import numpy
import pytest
from numpy.lib.stride_tricks import as_strided
from scipy import linalg, optimize, sparse
from scipy.sparse.linalg import LinearOperator, gmres

import nkern as nk
import nkern.numpy

pytestmark = [pytest.mark.ranks(2), pytest.mark.cpu]


def minimum(a, b, method):
    return optimize.minimize(lambda p: p @ a @ p / 2 - b @ p, b, jac=lambda p: a @ p - b, method=method).x


CALLS = {
    "L-BFGS-B": lambda a, b: minimum(a, b, "L-BFGS-B"),
    "SLSQP": lambda a, b: minimum(a, b, "SLSQP"),
    "gmres": lambda a, b: gmres(LinearOperator(a.shape, lambda v: a @ v, dtype=float), b)[0],
    "circulant": lambda a, b: linalg.circulant(b),
    "scaled": lambda a, b: (b[1] * sparse.diags([b], [0]) / b[2] ** 2).toarray(),
    "sum": lambda a, b: a + sparse.eye_array(5),
}


def operands(np):
    b = np.linspace(1, 2, 5)
    return np.exp(-9 * (b[:, None] - b) ** 2) + np.eye(5), b


@pytest.mark.parametrize("name", CALLS)
def test_scipy_gives_what_it_does_for_numpy(name):
    a, b = operands(nkern.numpy)
    found = CALLS[name](a.to(nk.S(0)), b)
    numpy.testing.assert_allclose(found, CALLS[name](*operands(numpy)), atol=1e-6)


def test_a_job_that_is_not_involved_changes_nothing():
    column = nkern.numpy.arange(3.0)
    with nk.infer.Job("beside") as job:
        job.add_op("input", name="x", shape=1, dtype=float)
        found = linalg.circulant(column)
    job.discard()
    numpy.testing.assert_array_equal(found, linalg.circulant(numpy.arange(3.0)))


def test_a_surface_is_drawn_alike():
    figures = pytest.importorskip("matplotlib.figure")

    def heights(np):
        a, b = operands(np)
        axes = figures.Figure().add_subplot(projection="3d")
        return axes.plot_surface(*np.meshgrid(b, b), a, cmap="viridis").get_array()

    numpy.testing.assert_allclose(heights(nkern.numpy), heights(numpy))


def test_numpys_as_strided_refuses_a_view():
    column = operands(nkern.numpy)[0][:, 1]
    with pytest.raises(ValueError, match="stride_tricks"):
        as_strided(column, (4, 2), column.strides * 2)
