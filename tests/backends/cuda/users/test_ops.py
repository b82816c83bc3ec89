"""Users' own `cuda.jit` kernels in `nk.op`, against NumPy.

Numba cannot compile an `assert` that pytest has rewritten: PYTEST_DONT_REWRITE.
"""

import math

import numpy as np
import pytest
from layouts import assert_matches, scattered
from users_kernels import MARKS, cuda, float32, scaled, there

import nkern as nk
from nkern import S, kernels
from nkern.backends.cuda import compiler

pytestmark = MARKS


@pytest.mark.gpu_ranks
@pytest.mark.parametrize("sbp", [nk.B, S(0), S(1), nk.P])
def test_any_layout_under_jit_and_grad(sbp, rng):
    a = rng.integers(-9, 9, (1, 301)).astype(np.float32)
    x = scattered(a, nk.Placement("cuda"), (sbp,), rng)
    assert_matches(scaled(x).numpy(), 2 * a)
    assert_matches(scaled(x.T[::-2], 0.5).numpy(), a.T[::-2] / 2)

    def loss(x, factor):
        return nk.sum(scaled(x, factor) ** 2)

    for gradient in (nk.grad(loss), nk.jit(nk.grad(loss))):
        assert_matches(gradient(x, 3.0).numpy(), 18 * a)
    assert scaled(x[:0]).shape == (0, 301)


@pytest.mark.gpu_ranks
def test_halos_offsets_and_several_results(rng):
    @nk.op("n -> n, n", halo={"n": 1}, dtype=(nk.float64, nk.int32))
    @cuda.jit
    def differences(x, out, offset, global_shape):
        i = cuda.grid(1)
        if i < x.size:
            out[0][i] = x[min(i + 1, x.size - 1)] - x[max(i - 1, 0)]
            out[1][i] = global_shape[0] - (offset[0] + i)

    a = rng.normal(size=23)
    found, left = differences(there(a, S(0)))
    padded = np.pad(a, 1, mode="edge")
    assert_matches(found.numpy(), padded[2:] - padded[:-2])
    assert left.tolist() == list(range(23, 0, -1))


@pytest.mark.gpu_ranks
@pytest.mark.parametrize("length", [1, 700])
def test_reductions_have_a_thread_for_each_element_of_the_operand(length, rng):
    @nk.op("n -> ", reduction="sum")
    @cuda.jit
    def total(x, out):
        i = cuda.grid(1)
        if i < x.size:
            cuda.atomic.add(out, 0, x[i])

    @nk.op("n -> bins", reduction="max")
    @cuda.jit
    def largest(x, bins, out):
        i = cuda.grid(1)
        if i < x.size:
            cuda.atomic.max(out, x[i] % bins, x[i])

    a = rng.integers(0, 1000, length, dtype=np.int32)
    assert int(total(there(a, S(0)))) == a.sum()
    assert largest(there(a, S(0)), 3).tolist() == [a[a % 3 == k].max(initial=-(2**31)) for k in range(3)]


def test_operands_may_be_numpys_or_have_no_axes(cupy):
    @nk.op("n, n, -> n")
    @cuda.jit
    def axpy(x, y, a, out):
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            out[i] = a[0] * x[i] + y[i]

    a = np.arange(5.0)
    result = axpy(a, there(a), there(3.0))
    assert (result.placement.device, result.tolist()) == ("cuda", (4 * a).tolist())
    assert kernels.fuse(axpy)(cupy.asarray(a), a, np.array(2.0)).tolist() == (3 * a).tolist()


ONE = np.float32(1)


def test_options(calls):
    @nk.op("n -> n", dtype=nk.complex128)
    @cuda.jit
    def shift(x, out, by=0.0, *, negated=False, weights=(1, 0), most=None, mode="plain", size=ONE):
        i = cuda.grid(1)
        if i < x.size:
            y = -x[i] if negated else x[i]
            if most is not None:
                y = min(y, most)
            if mode == "doubled":
                y *= 2
            out[i] = weights[0] * y + weights[1] + by + (size - 1)

    x = there(np.arange(3.0))
    assert shift(x, 0.1).tolist() == [0.1, 1.1, 2.1]
    compiles = calls(compiler, "build")
    assert shift(x, 0.2, size=0.1).tolist() == (np.arange(3) + 0.2 + (float(np.float32(0.1)) - 1)).tolist()
    assert not compiles
    assert shift(x, 2j, negated=True, weights=(2, 1)).tolist() == [1 + 2j, -1 + 2j, -3 + 2j]
    assert shift(x, 1, most=1, mode="doubled").tolist() == [1, 3, 3]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types(dtype, rng):
    @nk.op("n, n -> n")
    @cuda.jit
    def mixed(x, y, out):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = math.exp(x[i]) if x[i] > 0 else -x[i] * y[i]
            out[i] += max(abs(y[i]), x[i]) / 2 + float32(x[i]) * float(x[i]) + int(y[i])

    x, y = (there(rng.normal(size=(37, 2))).astype(dtype)[:, 0] for _ in range(2))
    a, b = x.numpy().astype(float), y.numpy().astype(float)
    assert mixed(x, y).dtype == x.dtype
    expected = np.where(a > 0, np.exp(a), -a * b) + np.maximum(abs(b), a) / 2 + a**2 + np.trunc(b)
    assert np.allclose(mixed(x, y).numpy().astype(float), expected, rtol=0.02, atol=0.02)


def test_blocks_are_aligned_and_can_be_reshaped(cupy):
    @nk.op("m n -> m n", whole="m n")
    @cuda.jit
    def reversed_pairs(x, out):
        assert x.ctypes.data % 16 == 0 and out.ctypes.data % 16 == 0
        i = cuda.grid(1)
        if i < x.size // 2:
            pairs = x.reshape(-1, 2)
            out.reshape(x.size)[2 * i] = pairs[i, 1]
            out.reshape(x.size)[2 * i + 1] = pairs[i, 0]

    a = np.arange(13, dtype=np.float32)
    unaligned = cupy.asarray(a)[1:].reshape(2, 6)
    assert kernels.fuse(reversed_pairs)(unaligned).tolist() == a[1:].reshape(-1, 2)[:, ::-1].reshape(2, 6).tolist()
    with pytest.raises(ValueError, match="size"):
        reversed_pairs(there(np.ones((3, 3), np.float32)))
