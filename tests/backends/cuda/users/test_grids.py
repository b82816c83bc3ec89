"""The grid on which a user's kernel is launched.

Numba cannot compile an `assert` that pytest has rewritten: PYTEST_DONT_REWRITE.
"""

import numpy as np
import pytest
from users_kernels import MARKS, cuda, defined, float32, scale, there

import nkern as nk
from nkern import S
from nkern.backends.cuda import driver

pytestmark = MARKS


INDEXED = {
    "rows by x": "i, j = cuda.grid(2)",
    "rows by y": "j, i = cuda.grid(2)",
    "by hand": "i = cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y; j = cuda.grid(1)",
    "a row of blocks for each row": "i = cuda.blockIdx.y; j = cuda.grid(1)",
    "a block for each row": "i = cuda.blockIdx.x; j = cuda.threadIdx.x",
    "converted": "i = np.int32(cuda.blockIdx.x); j = cuda.threadIdx.x",
    "two warps for each row": "i = cuda.grid(1) >> 6; j = cuda.threadIdx.x % 64",
}


@pytest.mark.parametrize("indices", INDEXED)
def test_the_default_grid_visits_each_element_once(indices):
    text = f"""
        @cuda.jit
        def visit(x, out):
            {INDEXED[indices]}
            if i < x.shape[0] and j < x.shape[1]:
                cuda.atomic.add(out, (i, j), x[i, j])
        """
    visit = nk.op("m n -> m n")(defined(text)["visit"])
    for shape in [(3, 40), (40, 3)]:
        a = np.arange(120, dtype=np.int32).reshape(shape)
        assert visit(there(a)).tolist() == a.tolist()


def test_a_grid_of_three_dimensions(calls):
    @nk.op("a b c -> c a b")
    @cuda.jit
    def rotated(x, out):
        k, i, j = cuda.grid(3)
        if i < x.shape[0] and j < x.shape[1] and k < x.shape[2]:
            out[k, i, j] = x[i, j, k]

    a = np.arange(270.0).reshape(3, 5, 18)
    launches = calls(driver, "launch_grid")
    assert rotated(there(a)).tolist() == a.transpose(2, 0, 1).tolist()
    assert launches[0][1:3] == ((3, 1, 2), (8, 8, 4))


def test_launch_bounds_give_the_block_of_a_tiled_kernel(rng):
    @nk.op("m n -> n m")
    @cuda.jit(launch_bounds=64)
    def transposed(x, out):
        tile = cuda.shared.array((8, 8), float32)
        j, i = cuda.grid(2)
        if i < x.shape[0] and j < x.shape[1]:
            tile[cuda.threadIdx.y, cuda.threadIdx.x] = x[i, j]
        cuda.syncthreads()
        row, column = cuda.blockIdx.x * 8 + cuda.threadIdx.y, cuda.blockIdx.y * 8 + cuda.threadIdx.x
        if row < out.shape[0] and column < out.shape[1]:
            out[row, column] = tile[cuda.threadIdx.x, cuda.threadIdx.y]

    a = rng.normal(size=(11, 29)).astype(np.float32)
    assert transposed(there(a)).tolist() == a.T.tolist()


def test_a_kernel_that_never_asks_where_it_is_runs_once():
    @nk.op("n -> ", whole="n")
    @cuda.jit
    def serial(x, out):
        for value in x:
            cuda.atomic.add(out, 0, value)

    assert float(serial(there(np.ones(300)))) == 300


@cuda.jit
def reverse_rows(x, out):
    row = cuda.shared.array(0, float32)
    row[cuda.threadIdx.x] = x[cuda.blockIdx.x, cuda.threadIdx.x]
    cuda.syncthreads()
    out[cuda.blockIdx.x, cuda.threadIdx.x] = row[cuda.blockDim.x - 1 - cuda.threadIdx.x]


@pytest.mark.gpu_ranks
def test_launch_chooses_the_grid_and_the_shared_memory(rng):
    reverse = nk.op("m n -> m n", whole="n", launch=lambda x: (*x.shape, x[0].nbytes))(reverse_rows)
    for shape in [(3, 7), (1, 300)]:
        a = rng.normal(size=shape).astype(np.float32)
        assert reverse(there(a, S(0))).tolist() == a[:, ::-1].tolist()
    assert nk.op("n -> n", whole="n", launch=(1, 2))(scale)(there(np.ones(3))).tolist() == [2, 2, 0]


def test_a_kernel_may_have_as_much_shared_memory_as_the_gpu():
    def reversed_with(nbytes):
        reverse = nk.op("m n -> m n", whole="m n", launch=(1, 3, nbytes))(reverse_rows)
        return reverse(there(np.float32([[1, 2, 3]])))

    assert reversed_with(96 * 1024).tolist() == [[3, 2, 1]]
    with pytest.raises(nk.ArgumentError, match="1048576 bytes of dynamic shared memory"):
        reversed_with(2**20)


def test_a_grid_that_cannot_be_guessed_or_launched_is_refused():
    @cuda.jit
    def staged(x, out):
        slots = cuda.shared.array(128, float32)
        slots[cuda.threadIdx.x] = x[0, 0]
        cuda.syncthreads()
        out[0, 0] = slots[5]

    @cuda.jit
    def flattened(x, out):
        i, j = cuda.grid(2)
        out.ravel()[i * x.shape[1] + j] = 1

    @cuda.jit
    def by_pairs(x, out):
        for row in range(2 * cuda.blockIdx.x, 2 * cuda.blockIdx.x + 2):
            out[row, 0] = 1

    @cuda.jit
    def by_thread(x, out):
        out[cuda.blockIdx.x, cuda.threadIdx.x] = 1

    x = there(np.ones((2, 300), np.float32))
    for kernel, launch, message in [
        (reverse_rows, None, "dynamic shared memory"),
        (staged, None, "launch_bounds=256"),
        (flattened, None, "cannot tell how many blocks"),
        (by_pairs, None, "cannot tell how many blocks"),
        (by_thread, None, "axis of 300 by threadIdx.x"),
        (by_thread, (1, 2048), "from 1 to 1024"),
        (by_thread, ((1, 70000), 32), "65535"),
        (by_thread, lambda x: (x.size / 256, 256), r"is \(2.34"),
    ]:
        with pytest.raises(nk.Error, match=message):
            nk.op("m n -> m n", whole="m n", launch=launch)(kernel)(x)
