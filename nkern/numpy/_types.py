"""NumPy's scalar types and `ndarray`, as classes that also make tensors and know them by `isinstance`."""

import builtins
import functools
from types import GenericAlias
from typing import Any

import numpy as np

from nkern.api.creation import asarray, empty
from nkern.infer.errors import UnsupportedError
from nkern.infer.ir.numbers import Number
from nkern.numpy import _fallback
from nkern.numpy._layouts import default_sbp
from nkern.numpy._operands import has_data, is_supported, tensor
from nkern.numpy._writing import in_order
from nkern.runtime.tensor import Tensor


class _ScalarType(type):
    """A subclass of one of NumPy's types, which NumPy takes for that type. It has no instances of its own."""

    @property
    def theirs(cls) -> Any:
        return cls.__bases__[0]

    def __call__(cls, *args: Any) -> Any:
        x = args[0] if len(args) == 1 else None
        if isinstance(x, Number):
            return x.tape.apply(cls.theirs, x)
        if isinstance(x, Tensor) and not x.ndim:
            return x.astype(cls.theirs)[()]
        if has_data([x]):
            return tensor(x).astype(cls.theirs)
        result = cls.theirs(*args)
        return asarray(result) if isinstance(result, np.ndarray) else result

    def __instancecheck__(cls, instance: object) -> builtins.bool:
        if isinstance(instance, Tensor):
            return instance._is_scalar and issubclass(instance.dtype.type, cls.theirs)
        return isinstance(instance.example if isinstance(instance, Number) else instance, cls.theirs)

    def __subclasscheck__(cls, subclass: type) -> builtins.bool:
        return issubclass(subclass, cls.theirs)

    def __eq__(cls, other: object) -> builtins.bool:
        return other is cls or builtins.bool(cls.theirs == other)

    def __hash__(cls) -> int:
        return hash(cls.theirs)

    def __repr__(cls) -> str:
        return repr(cls.theirs)


@functools.cache
def _scalar_type(theirs: type) -> Any:
    return _ScalarType(theirs.__name__, (theirs,), {"__module__": "nkern.numpy", "__slots__": ()})


def __getattr__(name: str) -> Any:
    """Return a scalar type, such as `float32` or `integer`."""
    theirs: Any = getattr(np, name, None)
    is_scalar_type = isinstance(theirs, type) and issubclass(theirs, np.generic)
    if not is_scalar_type:
        raise AttributeError(name)
    return _scalar_type(theirs)


class _ArrayType(type):
    def __call__(
        cls, shape: Any, dtype: Any = float, buffer: Any = None, offset: int = 0, strides: Any = None, order: Any = None
    ) -> Any:
        if buffer is None and strides is None and is_supported(np.dtype(dtype)):
            return in_order(empty(shape, dtype, sbp=default_sbp()), order)
        return _fallback.call("numpy.ndarray", np.ndarray, (shape, dtype, buffer, offset, strides, order), {})

    def __instancecheck__(cls, instance: object) -> builtins.bool:
        return not instance._is_scalar if isinstance(instance, Tensor) else isinstance(instance, np.ndarray)

    def __subclasscheck__(cls, subclass: type) -> builtins.bool:
        return subclass is cls or issubclass(subclass, Tensor | np.ndarray)

    def __eq__(cls, other: object) -> builtins.bool:
        return other is cls or other is Tensor or other is np.ndarray

    def __hash__(cls) -> int:
        return hash(Tensor)

    def __getitem__(cls, parameters: Any) -> GenericAlias:
        return GenericAlias(cls, parameters)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(Tensor, name)


class ndarray(metaclass=_ArrayType):
    """Makes an empty tensor. To `isinstance`, it is the class of NumPy's arrays and of tensors that are no scalars."""

    __module__ = "nkern.numpy"

    def __init_subclass__(cls) -> None:
        raise UnsupportedError("a tensor's class cannot be subclassed.", "Keep the tensor in an attribute instead.")
