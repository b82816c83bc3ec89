"""The stand-in for CuPy's streams, memory, launches and cuBLAS. Its GPU is the PTX interpreter.

Work on a stream is not done until something waits for it, so a wait that nkern leaves out gives a wrong answer.
"""

import collections
import ctypes
import math
import threading
import weakref

import ml_dtypes
import numpy as np
import ptx

from nkern.infer.plan.views import extent_in_bytes

MEMCPY_DEFAULT = 4
CAPACITY = 2**32

memory = ptx.Memory()
# There are two GPUs. They share one memory, so this holds each that was current for an allocation or a stream's use.
used = set()
sources, _kernels, _lock, _local = {}, [], threading.RLock(), threading.local()
_streams = weakref.WeakValueDictionary()
_pinned = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self._waiting, self._queued, self._done = id(self), collections.deque(), 0, 0
        _streams[self.ptr] = self

    def queue(self, action):
        self._waiting.append(action)
        self._queued += 1
        if len(self._waiting) > 256:
            self.synchronize()

    def run_until(self, count):
        with _lock:
            while self._waiting and self._done < count:
                self._done += 1
                self._waiting.popleft()()

    def synchronize(self):
        self.run_until(math.inf)

    def __enter__(self):
        _local.__dict__.setdefault("stack", []).append(self)
        return self

    def __exit__(self, *args):
        _local.stack.pop()


_default = Stream()


def getDevice():
    return getattr(_local, "device", 0)


def setDevice(device):
    _local.device = Device(device).id


def get_current_stream(device_id=-1):
    used.add(getDevice())
    return (getattr(_local, "stack", None) or [_default])[-1]


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._mark = None

    def record(self, stream=None):
        self._mark = stream, stream._queued

    def synchronize(self):
        self._mark[0].run_until(self._mark[1])


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = getDevice() if device is None else device
        assert self.id in (0, 1)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        memory.bytes(ptr, size)
        self.ptr, self.owner = ptr, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class _Pooled:
    """As in CuPy's pool, a block is free again in the order of the stream that it was taken on."""

    def __init__(self, size):
        self.ptr, stream = memory.allocate(size), get_current_stream()
        weakref.finalize(
            self, lambda at=self.ptr: stream._waiting.append(lambda: (memory.free(at), _uncount(stream)))
        ).atexit = False


def _uncount(stream):
    stream._done -= 1


def alloc(size):
    if size > CAPACITY:
        raise MemoryError
    return MemoryPointer(_Pooled(size), 0)


def alloc_pinned_memory(size):
    block = np.full(size, 0xFF, np.uint8)
    _pinned[block.ctypes.data] = block
    return block


def _bytes(address, size):
    """Return some bytes, and whether they are "device", "pinned" or "pageable" ones."""
    try:
        memory.bytes(address, 1)
    except ptx.PtxError:
        is_pinned = any(start <= address < start + block.size for start, block in list(_pinned.items()))
        return np.ctypeslib.as_array(
            (ctypes.c_uint8 * size).from_address(address)
        ), "pinned" if is_pinned else "pageable"
    return memory.bytes(address, size), "device"


def memcpyAsync(dst, src, size, kind, stream):
    (target, to), (source, of) = _bytes(dst, size), _bytes(src, size)
    assert kind == MEMCPY_DEFAULT and "device" in (to, of)
    source = source.copy() if of == "pageable" else source

    def copy():
        assert (_bytes(dst, size)[1], of if of == "pageable" else _bytes(src, size)[1]) == (to, of), "it was freed"
        target[...] = source

    _streams[stream].queue(copy)


def memsetAsync(ptr, value, size, stream):
    _streams[stream].queue(lambda: memory.bytes(ptr, size).fill(value))


def moduleLoadData(image):
    _kernels.append((ptx.Kernel(sources[image]), sources[image]))
    return len(_kernels) - 1


def moduleGetFunction(module, funcname):
    assert f".entry {funcname}(" in _kernels[module][1]
    return module


def launchKernel(
    f,
    grid_dim_x,
    grid_dim_y,
    grid_dim_z,
    block_dim_x,
    block_dim_y,
    block_dim_z,
    shared_mem_bytes,
    stream,
    kernel_params,
    extra,
):
    kernel, _ = _kernels[f]
    assert 0 < grid_dim_x < 2**31 and (grid_dim_y, grid_dim_z, block_dim_y, block_dim_z, shared_mem_bytes, extra) == (
        1,
        1,
        1,
        1,
        0,
        0,
    )
    parameters = [
        ctypes.c_int64.from_address(at).value
        for at in (ctypes.c_int64 * kernel.parameter_count).from_address(kernel_params)
    ]
    _streams[stream].queue(lambda: kernel.launch(memory, grid_dim_x, block_dim_x, parameters))


def viewed(address, shape, strides, dtype):
    low, high = extent_in_bytes(address, shape, strides, dtype)
    return (
        np.ndarray(shape, dtype, memory.bytes(low, high - low), address - low, strides)
        if high > low
        else np.empty(shape, dtype)
    )


_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
blas = {"stream": None, "pointers": 1, "math": 3}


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
    wide = np.dtype({68: np.float32, 70: np.float64}[computeType])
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

    _streams[blas["stream"]].queue(multiply)
