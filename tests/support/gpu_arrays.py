"""The stand-in for CuPy's array and its functions, which are NumPy's on the interpreter's memory."""

import contextlib
import functools
import math
import operator
import threading

import numpy as np
from gpu_runtime import Device, MemoryPointer, alloc, get_current_stream, viewed

from nkern.infer.plan.views import row_major

_local = threading.local()


class ndarray:
    """As much of CuPy's array as nkern and these tests use."""

    __cuda_array_interface__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.shape, self.dtype, self.size = tuple(shape), np.dtype(dtype), math.prod(shape)
        self.strides = row_major(self.shape, self.dtype) if strides is None else tuple(strides)
        self.data, self.device = memptr or alloc(self.size * self.dtype.itemsize), Device()

    def _memory(self):
        return viewed(self.data.ptr, self.shape, self.strides, self.dtype)

    def _like(self, view):
        offset = view.ctypes.data - self.data.mem.ptr if view.size else 0
        return ndarray(view.shape, view.dtype, MemoryPointer(self.data.mem, offset), view.strides)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, ndarray) for item in key):
            return on_gpu(operator.getitem)(self, key)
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


def on_gpu(function):
    """Return a function of NumPy's arrays as one of CuPy's, with the same parameters."""

    @functools.wraps(function)
    def wrapper(*arguments, **options):
        result = function(*_on_host(arguments), **{name: _on_host(x) for name, x in options.items()})
        return tuple(map(asarray, result)) if isinstance(result, tuple) else asarray(result)

    return wrapper


class ufunc:
    def __init__(self, name):
        self._function = on_gpu(getattr(np, name))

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
    result = on_gpu(np.take)(a, indices, axis)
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


def solver(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        assert getattr(_local, "raises", False), "cuSOLVER's failures would pass in silence"
        return function(*arguments, **options)

    return on_gpu(wrapper)


def transform(name):
    return on_gpu(lambda a, n=None, axis=-1, norm=None: getattr(np.fft, name)(_filled(a), n, axis, norm))


for _name in ("add", "sub", "rsub", "and", "eq", "ne", "lt", "ge"):
    setattr(ndarray, f"__{_name}__", on_gpu(getattr(np.ndarray, f"__{_name}__")))
for _name in ("astype", "min", "max"):
    setattr(ndarray, _name, on_gpu(getattr(np.ndarray, _name)))

UFUNCS = "add multiply divide power sqrt exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh"
FUNCTIONS = {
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
SOLVERS = {
    **{name: (lambda f: lambda a: f(a))(getattr(np.linalg, name)) for name in ("cholesky", "det", "eig", "eigh")},
    **{name: (lambda f: lambda a: f(a))(getattr(np.linalg, name)) for name in ("eigvalsh", "inv", "slogdet")},
    "qr": lambda a, mode="reduced": np.linalg.qr(a, mode),
    "solve": _solve,
    "svd": lambda a, full_matrices=True, compute_uv=True: np.linalg.svd(a, full_matrices, compute_uv),
}
