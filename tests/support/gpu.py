"""A stand-in for the calls that nkern makes to CuPy. Its GPU is the PTX interpreter, and its libraries are NumPy.

Work on a stream is not done until something waits for it, so a wait that nkern leaves out gives a wrong answer. Names
and parameters are CuPy's, which a test checks. With a real GPU, `start` leaves CuPy alone.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import math
import operator
import sys
import threading
import types
import weakref

import ml_dtypes
import numpy as np
import ptx

from nkern.codegen.cuda import driver, loader
from nkern.infer.plan.views import extent_in_bytes, row_major

CAPACITY = 2**32
HAS_COMPILERS = importlib.util.find_spec("numba_cuda") is not None

memory = ptx.Memory()
# There are two GPUs. They share one memory, so this holds each that was current for an allocation or a stream's use.
used = set()
_sources, _kernels, _lock, _local = {}, [], threading.RLock(), threading.local()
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
    assert kind == runtime.memcpyDefault and "device" in (to, of)
    source = source.copy() if of == "pageable" else source

    def copy():
        assert (_bytes(dst, size)[1], of if of == "pageable" else _bytes(src, size)[1]) == (to, of), "it was freed"
        target[...] = source

    _streams[stream].queue(copy)


def memsetAsync(ptr, value, size, stream):
    _streams[stream].queue(lambda: memory.bytes(ptr, size).fill(value))


def moduleLoadData(image):
    _kernels.append((ptx.Kernel(_sources[image]), _sources[image]))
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


def _view(address, shape, strides, dtype):
    low, high = extent_in_bytes(address, shape, strides, dtype)
    return (
        np.ndarray(shape, dtype, memory.bytes(low, high - low), address - low, strides)
        if high > low
        else np.empty(shape, dtype)
    )


_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_blas = {"stream": None, "pointers": 1, "math": 3}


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
    assert (_blas["pointers"], _blas["math"], algo) == (0, 16, -1) and min(m, n, k, batchCount) > 0
    assert [np.frombuffer(ctypes.string_at(at, wide.itemsize), wide)[0] for at in (alpha, beta)] == [1, 0]

    def matrices(address, code, rows, columns, pitch, step, turned):
        dtype, (rows, columns) = np.dtype(_TYPES[code]), (columns, rows) if turned else (rows, columns)
        assert rows <= pitch < 2**31 and step >= 0 and address % dtype.itemsize == 0
        found = _view(address, (batchCount, rows, columns), [n * dtype.itemsize for n in (step, 1, pitch)], dtype)
        return found.mT if turned else found

    def multiply():
        a, b = matrices(A, Atype, m, k, lda, strideA, transa), matrices(B, Btype, k, n, ldb, strideB, transb)
        c = matrices(C, Ctype, m, n, ldc, strideC, False)
        assert not np.shares_memory(c, a) and not np.shares_memory(c, b)
        with np.errstate(all="ignore"):
            c[...] = a.astype(wide) @ b.astype(wide)

    _streams[_blas["stream"]].queue(multiply)


class ndarray:
    """As much of CuPy's array as nkern and these tests use."""

    __cuda_array_interface__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape, self.dtype, self.size = tuple(shape), np.dtype(dtype), math.prod(shape)
        self.strides = row_major(self.shape, self.dtype) if strides is None else tuple(strides)
        self.data, self.device = memptr or alloc(self.size * self.dtype.itemsize), Device()

    def _memory(self):
        return _view(self.data.ptr, self.shape, self.strides, self.dtype)

    def _like(self, view):
        offset = view.ctypes.data - self.data.mem.ptr if view.size else 0
        return ndarray(view.shape, view.dtype, MemoryPointer(self.data.mem, offset), view.strides)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, ndarray) for item in key):
            return _on_gpu(operator.getitem)(self, key)
        return self._like(self._memory()[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        """It happens in the stream's own time. A position that is written twice could keep either value."""
        key, value = _on_host((key, value))
        written = np.arange(self.size).reshape(self.shape)[key]
        assert len(np.unique(written)) == np.size(written)

        def write():
            with np.errstate(all="ignore"):
                self._memory()[key] = value

        get_current_stream().queue(write)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def itemsize(self):
        return self.dtype.itemsize

    @property
    def T(self):
        return self._like(self._memory().T)

    def get(self):
        get_current_stream().synchronize()
        return self._memory().copy()

    def __len__(self):
        return self.shape[0]

    def tolist(self):
        return self.get().tolist()

    @property
    def flags(self):
        return self._memory().flags

    def copy(self):
        return asarray(self.get())

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy and dl_device != (1, 0):
            raise BufferError("copy=True only supported for copy to CPU.")
        return self._memory().__dlpack__(max_version=max_version)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


def asarray(a):
    result = ndarray(np.shape(a), np.asarray(a).dtype)
    result._memory()[...] = a
    return result


def _on_host(x):
    """Return an argument as NumPy takes it. Where CuPy wants one of its arrays, it refuses NumPy's."""
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(x)(map(_on_host, x)) if isinstance(x, tuple | list) else x.get() if isinstance(x, ndarray) else x


def _on_gpu(function):
    """Return a function of NumPy's arrays as one of CuPy's, with the same parameters."""

    @functools.wraps(function)
    def wrapper(*arguments, **options):
        result = function(*_on_host(arguments), **{name: _on_host(x) for name, x in options.items()})
        return tuple(map(asarray, result)) if isinstance(result, tuple) else asarray(result)

    return wrapper


class ufunc:
    def __init__(self, name):
        self._function = _on_gpu(getattr(np, name))

    def __call__(self, *operands, out=None):
        result = self._function(*operands)
        assert out is None or np.can_cast(result.dtype, out.dtype, "same_kind")
        return _stored(result, out)


def _stored(result, out):
    if out is None:
        return result
    out[...] = result
    return out


def take(a, indices, axis=None, out=None):
    result = _on_gpu(np.take)(a, indices, axis)
    assert out is None or (out.shape, out.dtype) == (result.shape, result.dtype)
    return _stored(result, out)


def _filled(a):
    """CuPy does not promise to take an empty array here."""
    assert a.size
    return a


def _solve(a, b):
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K) for multidimensional b")
    return np.linalg.solve(a, b)


@contextlib.contextmanager
def errstate(*, linalg=None):
    _local.raises = linalg == "raise"
    try:
        yield
    finally:
        _local.raises = False


def _solver(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        assert getattr(_local, "raises", False), "cuSOLVER's failures would pass in silence"
        return function(*arguments, **options)

    return _on_gpu(wrapper)


def _transform(name):
    return _on_gpu(lambda a, n=None, axis=-1, norm=None: getattr(np.fft, name)(_filled(a), n, axis, norm))


for _name in ("add", "sub", "rsub", "and", "eq", "ne", "lt", "ge"):
    setattr(ndarray, f"__{_name}__", _on_gpu(getattr(np.ndarray, f"__{_name}__")))
for _name in ("astype", "min", "max"):
    setattr(ndarray, _name, _on_gpu(getattr(np.ndarray, _name)))

_UFUNCS = (
    "add multiply divide power sqrt exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh"
)
_FUNCTIONS = {
    "arange": lambda start: np.arange(start),
    "argmax": lambda a, axis=None, dtype=None, out=None, keepdims=False: np.argmax(a, axis, keepdims=keepdims),
    "argmin": lambda a, axis=None, dtype=None, out=None, keepdims=False: np.argmin(a, axis, keepdims=keepdims),
    "argsort": lambda a, axis=-1, kind=None: np.argsort(_filled(a), axis, {"stable": "stable"}[kind]),
    "broadcast_to": lambda array, shape: np.broadcast_to(array, shape),
    "concatenate": lambda tup: np.concatenate(tup),
    "cumprod": lambda a, axis=None, dtype=None: np.cumprod(a, axis, dtype),
    "cumsum": lambda a, axis=None, dtype=None: np.cumsum(a, axis, dtype),
    "flatnonzero": lambda a: np.flatnonzero(a),
    "prod": lambda a, axis=None, dtype=None, out=None, keepdims=False: np.prod(a, axis, keepdims=keepdims),
    "searchsorted": lambda a, v, side="left": np.searchsorted(a, v, side),
    "sort": lambda a, axis=-1: np.sort(_filled(a), axis, stable=True),
    "take_along_axis": lambda a, indices, axis: np.take_along_axis(_filled(a), indices, axis),
    "where": lambda condition, x, y: np.where(condition, x, y),
}
_SOLVERS = {
    **{name: (lambda f: lambda a: f(a))(getattr(np.linalg, name)) for name in ("cholesky", "det", "eig", "eigh")},
    **{name: (lambda f: lambda a: f(a))(getattr(np.linalg, name)) for name in ("eigvalsh", "inv", "slogdet")},
    "qr": lambda a, mode="reduced": np.linalg.qr(a, mode),
    "solve": _solve,
    "svd": lambda a, full_matrices=True, compute_uv=True: np.linalg.svd(a, full_matrices, compute_uv),
}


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
    memcpyDefault=4,
    CUDA_R_32F=0,
    CUDA_R_64F=1,
    CUDA_R_16F=2,
    CUDA_R_16BF=14,
)
cublas = _module(
    "cublas",
    gemmStridedBatchedEx,
    setStream=lambda handle, stream: _blas.update(stream=stream),
    setPointerMode=lambda handle, mode: _blas.update(pointers=mode),
    setMathMode=lambda handle, mode: _blas.update(math=mode),
    getPointerMode=lambda handle: _blas["pointers"],
    getMathMode=lambda handle: _blas["math"],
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
    linalg=_module("linalg", **{name: _solver(function) for name, function in _SOLVERS.items()}),
    fft=_module("fft", **{name: _transform(name) for name in ("fft", "ifft", "rfft", "irfft")}),
    **{name: _on_gpu(function) for name, function in _FUNCTIONS.items()},
    **{name: ufunc(name) for name in (*_UFUNCS.split(), "arcsinh", "arccosh", "arctanh", "matmul")},
)


@functools.cache
def start():
    """Return CuPy if it has a GPU. Otherwise put the stand-in in its place, and return that."""
    if driver.device_count():
        return sys.modules["cupy"]
    compiled = loader.compiled

    def remembered(code, architecture):
        found = compiled(code, architecture)
        _sources[found.cubin] = found.ptx
        return found

    loader.compiled, sys.modules["cupy"] = remembered, STAND_IN
    sys.modules["cupyx"] = _module("cupyx", errstate)
    return STAND_IN
