"""Puts together a stand-in for the calls that nkern makes to CuPy, and starts it where there is no GPU.

Names and parameters are CuPy's, which a test checks.
"""

import functools
import importlib.util
import sys
import types

from gpu_arrays import FUNCTIONS, SOLVERS, UFUNCS, asarray, errstate, ndarray, on_gpu, solver, take, transform, ufunc
from gpu_runtime import (
    MEMCPY_DEFAULT,
    Device,
    Event,
    MemoryPointer,
    Stream,
    UnownedMemory,
    alloc,
    alloc_pinned_memory,
    blas,
    gemmStridedBatchedEx,
    get_current_stream,
    getDevice,
    launchKernel,
    memcpyAsync,
    memsetAsync,
    moduleGetFunction,
    moduleLoadData,
    setDevice,
    sources,
)

from nkern.codegen.cuda import driver, loader

HAS_COMPILERS = importlib.util.find_spec("numba_cuda") is not None


def _module(name, *functions, **members):
    module = types.ModuleType(name)
    vars(module).update({x.__name__: x for x in functions}, **members)
    return module


runtime = _module(
    "runtime",
    memcpyAsync,
    memsetAsync,
    getDevice,
    setDevice,
    getDeviceCount=lambda: 2,
    memcpyDefault=MEMCPY_DEFAULT,
    CUDA_R_32F=0,
    CUDA_R_64F=1,
    CUDA_R_16F=2,
    CUDA_R_16BF=14,
)
cublas = _module(
    "cublas",
    gemmStridedBatchedEx,
    setStream=lambda handle, stream: blas.update(stream=stream),
    setPointerMode=lambda handle, mode: blas.update(pointers=mode),
    setMathMode=lambda handle, mode: blas.update(math=mode),
    getPointerMode=lambda handle: blas["pointers"],
    getMathMode=lambda handle: blas["math"],
    CUBLAS_OP_N=0,
    CUBLAS_OP_T=1,
    CUBLAS_COMPUTE_32F=68,
    CUBLAS_COMPUTE_64F=70,
    CUBLAS_POINTER_MODE_HOST=0,
    CUBLAS_GEMM_DEFAULT=-1,
)
cuda = _module(
    "cuda",
    *(Stream, Event, Device, UnownedMemory, MemoryPointer, alloc, alloc_pinned_memory, get_current_stream),
    get_cublas_handle=lambda: 1,
    runtime=runtime,
    cublas=cublas,
    driver=_module("driver", moduleLoadData, moduleGetFunction, launchKernel),
)
_pool = types.SimpleNamespace(free_all_blocks=lambda: None)
STAND_IN = _module(
    "cupy",
    *(ndarray, asarray, take),
    cuda=cuda,
    get_default_memory_pool=lambda: _pool,
    linalg=_module("linalg", **{name: solver(function) for name, function in SOLVERS.items()}),
    fft=_module("fft", **{name: transform(name) for name in ("fft", "ifft", "rfft", "irfft")}),
    **{name: on_gpu(function) for name, function in FUNCTIONS.items()},
    **{name: ufunc(name) for name in (*UFUNCS.split(), "arcsinh", "arccosh", "arctanh", "matmul")},
)


@functools.cache
def start():
    """Return CuPy if it has a GPU. Otherwise put the stand-in in its place, and return that."""
    if driver.device_count():
        return sys.modules["cupy"]
    compiled = loader.compiled

    def remembered(code, architecture):
        found = compiled(code, architecture)
        sources[found.cubin] = found.ptx
        return found

    loader.compiled, sys.modules["cupy"] = remembered, STAND_IN
    sys.modules["cupyx"] = _module("cupyx", errstate)
    return STAND_IN
