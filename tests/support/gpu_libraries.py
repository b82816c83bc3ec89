"""NumPy in the place of cuBLAS, Thrust, cuSOLVER and cuFFT, which come as machine code that only a GPU runs."""

import ctypes
import functools

import cupy
import cupyx
import ml_dtypes
import numpy as np
from gpu_hooks import replace
from gpu_runtime import current_stream, streams, viewed

from nkern.infer.ir.views import row_major

# cuBLAS's codes for types and for arithmetic, from its headers.
_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_ARITHMETIC = {68: np.float32, 70: np.float64}
# A handle starts with modes that nkern must change: numbers on the device, and TF32.
blas = {"stream": None, "pointers": 1, "math": 3}


def create():
    return 1


def destroy(handle):
    pass


def setStream(handle, stream):
    blas["stream"] = stream


def setPointerMode(handle, mode):
    blas["pointers"] = mode


def getPointerMode(handle):
    return blas["pointers"]


def setMathMode(handle, mode):
    blas["math"] = mode


def getMathMode(handle):
    return blas["math"]


def gemmStridedBatchedEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    strideA,
    B,
    Btype,
    ldb,
    strideB,
    beta,
    C,
    Ctype,
    ldc,
    strideC,
    batchCount,
    computeType,
    algo,
):
    """C = alpha op(A) op(B), by columns, with the checks and the combinations of types that cuBLAS documents."""
    wide = np.dtype(_ARITHMETIC[computeType])
    assert Atype == Btype and (Atype == 1) == (wide == np.float64) and (Ctype == Atype or (Ctype == 0 and Atype != 1))
    assert (blas["pointers"], blas["math"], algo) == (0, 16, -1) and min(m, n, k, batchCount) > 0
    assert [np.frombuffer(ctypes.string_at(at, wide.itemsize), wide)[0] for at in (alpha, beta)] == [1, 0]

    def matrices(address, code, rows, columns, pitch, step, turned):
        dtype, (rows, columns) = np.dtype(_TYPES[code]), (columns, rows) if turned else (rows, columns)
        assert rows <= pitch < 2**31 and step >= 0 and address % dtype.itemsize == 0
        found = viewed(address, (batchCount, rows, columns), [n * dtype.itemsize for n in (step, 1, pitch)], dtype)
        return found.mT if turned else found

    def multiply():
        a, b = matrices(A, Atype, m, k, lda, strideA, transa), matrices(B, Btype, k, n, ldb, strideB, transb)
        c = matrices(C, Ctype, m, n, ldc, strideC, False)
        assert not np.shares_memory(c, a) and not np.shares_memory(c, b)
        with np.errstate(all="ignore"):
            c[...] = a.astype(wide) @ b.astype(wide)

    streams[blas["stream"]].queue(multiply)


def _rows(address, shape, dtype):
    dtype = np.dtype(dtype)
    assert 0 not in shape
    if dtype == ml_dtypes.bfloat16:
        raise NotImplementedError(f"Sorting arrays with dtype '{dtype}' is not supported")
    return viewed(address, tuple(shape), row_major(tuple(shape), dtype), dtype)


def sort(dtype, data_start, keys_start, shape, descending=False):
    assert not descending
    rows = _rows(data_start, shape, dtype)
    current_stream().queue(lambda: rows.sort(stable=True))


def argsort(dtype, idx_start, data_start, keys_start, shape, descending=False):
    assert not descending
    rows, order = _rows(data_start, shape, dtype), _rows(idx_start, shape, np.int64)
    current_stream().queue(lambda: np.copyto(order, rows.argsort(stable=True)))


def _fetched(x):
    """Return an argument as NumPy takes it. Where CuPy wants one of its arrays, it refuses NumPy's."""
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(x, cupy.ndarray):
        return x
    current_stream().synchronize()
    return viewed(x.data.ptr, x.shape, x.strides, x.dtype).copy()


def _on_host(function):
    """Return a function of NumPy's arrays as one of CuPy's, with the same parameters."""

    @functools.wraps(function)
    def wrapper(*arguments, **options):
        result = function(*map(_fetched, arguments), **options)
        return tuple(map(cupy.asarray, result)) if isinstance(result, tuple) else cupy.asarray(result)

    return wrapper


def _solver(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        assert cupyx.geterr()["linalg"] == "raise", "cuSOLVER's failures would pass in silence"
        return function(*arguments, **options)

    return _on_host(wrapper)


def _of_one_matrix(name):
    def function(a):
        return getattr(np.linalg, name)(a)

    function.__name__ = name
    return function


def qr(a, mode="reduced"):
    return np.linalg.qr(a, mode)


def solve(a, b):
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K) for multidimensional b")
    return np.linalg.solve(a, b)


def svd(a, full_matrices=True, compute_uv=True):
    return np.linalg.svd(a, full_matrices, compute_uv)


def matmul(x1, x2):
    return np.matmul(x1, x2)


def _transform(name):
    def function(a, n=None, axis=-1, norm=None):
        assert a.size, "CuPy does not promise to take an empty array"
        return getattr(np.fft, name)(a, n, axis, norm)

    function.__name__ = name
    return _on_host(function)


def install():
    modes = [setStream, setPointerMode, getPointerMode, setMathMode, getMathMode]
    replace(cupy.cuda.cublas, [create, destroy, *modes, gemmStridedBatchedEx])
    replace(cupy, [_on_host(matmul)])
    replace(cupy.cuda.thrust, [sort, argsort])
    plain = map(_of_one_matrix, ["cholesky", "det", "eig", "eigh", "eigvalsh", "inv", "slogdet"])
    replace(cupy.linalg, map(_solver, [*plain, qr, solve, svd]))
    replace(cupy.fft, map(_transform, ["fft", "ifft", "rfft", "irfft"]))
