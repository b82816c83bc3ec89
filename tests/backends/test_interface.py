"""How a plan's steps are shared out among the back ends."""

import numpy as np
import pytest

import nkern as nk
from nkern import kernels
from nkern.backends.cpu.backend import CpuBackend
from nkern.backends.cuda.backend import CudaBackend
from nkern.backends.numpy.backend import NumpyBackend


@pytest.fixture
def bound(monkeypatch, setting):
    """The name of the back end and the number of steps in each call of `bind`, once a plan is compiled."""
    setting("NKERN_TARGET", "compiled")
    calls = []
    for backend in (CpuBackend, NumpyBackend):

        def bind(self, steps, original=backend.bind):
            calls.append((self.name, len(steps)))
            return original(self, steps)

        monkeypatch.setattr(backend, "bind", bind)
    return calls


def test_consecutive_kernels_are_one_batch_and_a_routine_goes_to_numpy(bound, rng):
    x = rng.normal(size=(8, 8))
    found = kernels.fuse(lambda x: nk.sort(x @ x @ x) @ x)(x)
    np.testing.assert_allclose(found, np.sort(x @ x @ x) @ x)
    assert bound == [("compiled", 2), ("numpy", 1), ("compiled", 1)]


def test_a_batch_ends_at_a_check_so_that_a_bad_index_overwrites_nothing(bound):
    @kernels.fuse
    def update(x, index):
        x[...] = x[index] @ x

    x = np.ones((2, 2))
    with pytest.raises(nk.IndexingError):
        update(x, np.array([0, 5]))
    np.testing.assert_array_equal(x, 1)
    assert len(bound) > 1


def test_a_plan_for_a_gpu_leaves_the_host_nothing():
    spec = nk.infer.TensorSpec.create((8, 8), nk.float32, nk.Placement("cpu", [0]), nk.B)
    plan = nk.jit(lambda x: nk.sort(nk.exp(x.to("cuda"))).to("cpu")).explain(spec)
    assert len(plan.copies) == len(plan.kernels) == 2
    for step in plan.steps:
        assert CudaBackend.takes(step)
        assert not CpuBackend.takes(step) and not NumpyBackend.takes(step)
