"""Every call that nkern makes to CuPy. Work goes on CuPy's current stream, and memory comes from its pools."""

import contextlib
import ctypes
import functools
import importlib.util
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import OutOfMemoryError, SetupError

# A kernel's parameters take at most 4 KiB.
MAX_PARAMETERS = 500
OLDEST = (8, 0)

_INSTALL = 'pip install "nkern[cuda13]", or "nkern[cuda12]" for a driver older than 580'
_TYPES = {"float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float32": "CUDA_R_32F", "float64": "CUDA_R_64F"}

# The GPU of this rank's tensors, once it has any. Until then, work goes to CuPy's current one.
_own: int | None = None


@functools.cache
def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = "CuPy is not installed" if getattr(error, "name", "") == "cupy" else f"CuPy cannot be loaded ({error})"
        raise SetupError(f'"cuda" cannot be used, because {" ".join(cause.split())}: {_INSTALL}.') from None
    if importlib.util.find_spec("numba_cuda") is None:
        raise SetupError(f'"cuda" cannot be used, because numba-cuda is not installed: {_INSTALL}.')
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no device")
    except RuntimeError as error:
        raise SetupError(
            f'"cuda" cannot be used, because no GPU answers ({str(error).partition(":")[0]}): install an NVIDIA driver '
            'that is as new as CuPy\'s CUDA, check CUDA_VISIBLE_DEVICES, or use "cpu".'
        ) from None
    return cupy


def device_count() -> int:
    """Return how many GPUs this process can see, or 0 if it cannot use any."""
    try:
        return int(_cupy().cuda.runtime.getDeviceCount())
    except SetupError:
        return 0


def claim(local_rank: int) -> None:
    """Take the GPU of a local rank. Ranks share GPUs if there are too few."""
    global _own
    _own = local_rank % _cupy().cuda.runtime.getDeviceCount()
    architecture(activate())


def activate(device: int | None = None) -> int:
    """Make a GPU current on this thread, by default ours, and return its number."""
    runtime = _cupy().cuda.runtime
    number: int = device if device is not None else runtime.getDevice() if _own is None else _own
    runtime.setDevice(number)
    return number


@functools.cache
def architecture(device: int) -> tuple[int, int]:
    """Return a GPU's compute capability."""
    major, minor = divmod(int(_cupy().cuda.Device(device).compute_capability), 10)
    if (major, minor) < OLDEST:
        raise SetupError(f'GPU {device} is sm_{major}{minor}, and nkern needs sm_80 or later: use another, or "cpu".')
    return major, minor


def allocate(nbytes: int) -> tuple[Any, int]:
    """Return what owns some device memory, and its address."""
    cuda = _cupy().cuda
    try:
        block = cuda.alloc(nbytes)
    except MemoryError:
        raise OutOfMemoryError(
            f"GPU {activate()} could not allocate {nbytes / 2**30:.2f} GiB: split the tensor over more ranks with "
            "sbp=nk.S(axis), or free others."
        ) from None
    return block, block.ptr


def pinned(nbytes: int) -> Array:
    """Return host bytes that the GPU can copy to and from while the host goes on."""
    return np.frombuffer(_cupy().cuda.alloc_pinned_memory(max(nbytes, 1)), np.uint8, nbytes)


def stream() -> Any:
    """Return the current stream."""
    return _cupy().cuda.get_current_stream()


def own_stream() -> Any:
    """Return the current stream of this rank's GPU, or None if it has taken none."""
    if _own is None:
        return None
    activate()
    return stream()


@contextlib.contextmanager
def current(stream: Any, device: int | None = None) -> Iterator[None]:
    """Make a stream, and its GPU, current on this thread. None changes nothing."""
    if stream is not None:
        activate(device)
    with stream or contextlib.nullcontext():
        yield


def new_stream() -> Any:
    """Return a stream that waits for no other."""
    return _cupy().cuda.Stream(non_blocking=True)


def synchronise() -> None:
    """Wait for the current stream."""
    stream().synchronize()


def mark() -> Any:
    """Return what waits, when it is called, for the work that is now on the current stream."""
    event = _cupy().cuda.Event(disable_timing=True)
    event.record(stream())
    return event.synchronize


def copy(target: int, source: int, nbytes: int) -> None:
    """Queue a copy between any two addresses."""
    if nbytes:
        runtime = _cupy().cuda.runtime
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream().ptr)


def clear(address: int, nbytes: int) -> None:
    """Queue the zeroing of device memory."""
    _cupy().cuda.runtime.memsetAsync(address, 0, nbytes, stream().ptr)


def load(cubin: bytes, name: str) -> int:
    """Return a function of a cubin, on the current GPU. It stays loaded, since a launch of it may be queued."""
    driver = _cupy().cuda.driver
    return int(driver.moduleGetFunction(driver.moduleLoadData(cubin), name))


class _Parameters(threading.local):
    """The driver takes the address of each parameter, and copies them all before the launch returns."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * MAX_PARAMETERS)()
        start = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_int64 * MAX_PARAMETERS)(*range(start, start + 8 * MAX_PARAMETERS, 8))
        self.address = ctypes.addressof(self._pointers)


_parameters = _Parameters()


def launch(function: int, blocks: int, threads: int, parameters: Sequence[int]) -> None:
    """Queue a kernel, whose parameters are all int64."""
    cuda = _cupy().cuda
    struct.pack_into(f"{len(parameters)}q", _parameters.values, 0, *parameters)
    cuda.driver.launchKernel(
        function, blocks, 1, 1, threads, 1, 1, 0, cuda.get_current_stream().ptr, _parameters.address, 0
    )


class Matrices(NamedTuple):
    """How a stack of matrices lies, in elements: from one line to the next, and from one matrix to the next."""

    dtype: DType
    by_columns: bool
    pitch: int
    step: int


def multiply(addresses: Sequence[int], layouts: Sequence[Matrices], batch: int, m: int, k: int, n: int) -> None:
    """Queue c = a @ b, for c by rows. cuBLAS reads by columns, so it is asked for b' @ a'."""
    cuda = _cupy().cuda
    try:
        blas, handle = cuda.cublas, cuda.get_cublas_handle()
    except (ImportError, OSError, RuntimeError) as error:
        raise SetupError(f"cuBLAS cannot be loaded ({error}): {_INSTALL}.") from None
    a, b, c = (
        (address, getattr(cuda.runtime, _TYPES[x.dtype.name]), x.pitch, x.step)
        for address, x in zip(addresses, layouts, strict=True)
    )
    turns = [blas.CUBLAS_OP_T if x.by_columns else blas.CUBLAS_OP_N for x in (layouts[1], layouts[0])]
    wide = dtypes.widened(layouts[0].dtype)
    factors = np.array([1, 0], wide)
    one, zero = factors.ctypes.data, factors.ctypes.data + wide.itemsize
    compute = blas.CUBLAS_COMPUTE_64F if wide == dtypes.float64 else blas.CUBLAS_COMPUTE_32F
    pointers, mathematics = blas.getPointerMode(handle), blas.getMathMode(handle)
    blas.setStream(handle, stream().ptr)
    blas.setPointerMode(handle, blas.CUBLAS_POINTER_MODE_HOST)
    # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which CuPy does not name. It leaves TF32 off too.
    blas.setMathMode(handle, 16)
    try:
        blas.gemmStridedBatchedEx(
            handle, *turns, n, m, k, one, *b, *a, zero, *c, batch, compute, blas.CUBLAS_GEMM_DEFAULT
        )
    finally:
        blas.setPointerMode(handle, pointers)
        blas.setMathMode(handle, mathematics)


def is_array(x: Any) -> bool:
    """Return whether `x` is a CuPy array, without importing CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(x, cupy.ndarray)


def described(x: Any) -> tuple[int, int]:
    """Return a CuPy array's address and GPU."""
    return x.data.ptr, x.device.id


def wrapped(owner: Any, address: int, bounds: tuple[int, int], shape: Shape, strides: Shape, dtype: DType) -> Any:
    """Return a CuPy array of memory that lies within `bounds`, and that `owner` keeps alive."""
    cupy = _cupy()
    if 0 in shape:
        return cupy.ndarray(shape, dtype)
    memory = cupy.cuda.UnownedMemory(bounds[0], bounds[1] - bounds[0], owner, activate())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, address - bounds[0]), strides)
