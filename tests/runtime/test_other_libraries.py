"""Other libraries' arrays go in without a copy, and NumPy's functions stay on the shards."""

import array

import numpy as np
import pytest
import reference

import nkern as nk
from nkern import comm, kernels
from nkern.arrays import foreign

pytestmark = [pytest.mark.ranks, pytest.mark.cpu]


class Exporter:
    """Offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return foreign.exported(self.array, **options)

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dlpack_objects_are_used_where_they_lie(dtype, rng, group):
    dtype = getattr(nk, dtype)
    x, out = rng.normal(size=(6, 10)).astype(dtype)[::2, 1:], np.zeros((9, 3), dtype).T
    assert np.shares_memory(nk.from_dlpack(Exporter(x), copy=False).local(), x)
    assert kernels.softmax(Exporter(x), out=(given := Exporter(out))) is given
    np.testing.assert_allclose(out.astype(float), reference.softmax(x.astype(float)), rtol=1e-2)
    assert (kernels.fuse(lambda a, b: a + b)(Exporter(x), x) == x + x).all()
    group.all_reduce(Exporter(x), "max", out=Exporter(out))
    assert (out == x).all()
    assert (foreign.viewed(Exporter(nk.asarray(x).numpy())) == x).all()
    assert ((nk.asarray(x, sbp=nk.S(0)) - Exporter(x)).numpy() == 0).all()


def test_buffers_are_used_where_they_lie(group):
    numbers = array.array("f", [-1, 2])
    kernels.relu(numbers, out=numbers)
    group.all_reduce(memoryview(numbers), out=numbers)
    assert list(numbers) == [0, 2 * group.size]
    with pytest.raises(ValueError, match="read-only"):
        kernels.relu(np.ones(2, np.uint8), out=bytes(2))


def test_an_export_that_fails_is_named_on_every_rank(group):
    bad = Exporter(np.ones(2, ">f4" if nk.rank() == 0 else "<f4"))
    with pytest.raises(comm.CollectiveError, match="Exporter cannot be read as an array"):
        group.all_reduce(bad)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch(dtype, group):
    torch = pytest.importorskip("torch")
    t = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype)).T
    ours = nk.asarray(t, copy=False)
    back = torch.from_dlpack(ours)
    assert (back.data_ptr(), back.dtype, back.stride()) == (t.data_ptr(), t.dtype, t.stride())
    torch.testing.assert_close(kernels.softmax(t, out=torch.empty_like(t)), torch.softmax(t, -1))
    group.all_reduce(t, out=(total := torch.empty_like(t)))
    assert torch.equal(total, t * group.size)
    with pytest.raises(nk.ArgumentTypeError, match="detach"):
        kernels.relu(t.requires_grad_())
    with pytest.raises(nk.ArgumentTypeError, match="resolve_neg"):
        kernels.relu(torch.ones(2, dtype=torch.complex64).conj().imag)


CALLS = """
    np.exp(x); np.fabs(x); a - x; np.float64(2) * x; a.T @ x; np.divmod(x, 2)[1]; np.add.reduce(x); np.sum(x)
    np.maximum.reduce(x, 1, keepdims=True); np.add.accumulate(x); np.subtract.outer(x[0], x); np.mean(x, 1)
    np.std(x, 0, None, None, 1); np.clip(x, 0, None); np.clip(x, a_min=0, a_max=1); np.where(x > 0, x, 0)
    np.where(x > 0)[1]; np.concatenate([x, a], 1); np.stack((x, x), axis=-1); np.transpose(x); np.reshape(x, -1)
    np.sort(x, 0); np.argmax(x, axis=0); np.dot(x, a.T); np.einsum('ij,ij->i', x, x); np.zeros_like(x); np.roll(x, 1)
    np.linalg.norm(x, axis=1); np.linalg.solve(x.T @ x, a[0]); np.fft.rfft(x); np.percentile(x, 30, axis=1)
    np.take(x, [4, 1]); np.cumsum(x); np.round(x, 1); np.pad(x, 1); np.diff(x, 2, 0); np.tile(x, 2); np.flip(x)
    np.reciprocal(np.argmax(x, 0) + 1)
"""


def test_numpy_dispatches(rng):
    a = rng.normal(size=(5, 3))
    x = nk.asarray(a, sbp=nk.S(0))
    for call in CALLS.strip().replace("\n", ";").split(";"):
        found, expected = (eval(call.strip(), {"np": np, "a": a, "x": each}) for each in (x, a))
        assert isinstance(found, nk.Tensor), call
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-12, err_msg=call)
    with comm.record() as calls:
        assert np.sin(x).sbp == (nk.S(0),) and np.shape(x) == a.shape and np.size(x, 1) == 3
        assert np.multiply(x, 2, out=x) is x
    assert not calls
    gradient = nk.jit(nk.grad(lambda x: np.sum(np.sin(x))))(x)
    np.testing.assert_allclose(gradient.numpy(), np.cos(2 * a))


def test_torch_learns_of_a_kernels_writes():
    torch = pytest.importorskip("torch")
    increment = kernels.fuse(lambda x: x.__iadd__(1))
    for write in (lambda b: kernels.relu(b, out=b), increment):
        saved = torch.tensor([-1.0, 2, 3])
        loss = (torch.ones(3, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
