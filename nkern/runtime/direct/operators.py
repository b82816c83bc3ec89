"""The commonest operators, on real tensors and numbers. They do what `calls` would, in a fraction of the steps."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.comm.timeline import timelines
from nkern.infer.errors import Error
from nkern.infer.tracebacks import trim
from nkern.runtime.direct import kernels, repeats, stamps, tensors
from nkern.runtime.direct.calls import PLANNED_FROM, REFUSALS, VARYING_PLANNED_FROM
from nkern.runtime.direct.kernels import Kernels
from nkern.runtime.direct.tensors import REAL, REFUSED, elements, new
from nkern.runtime.tape import sessions
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active

Method = Callable[..., Any]

# Python's operators reach NumPy's scalars without a ufunc, which would take ten times as long.
BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
UNARY = {"neg": "negative", "abs": "abs", "invert": "bitwise_invert"}
# What each method makes of a scalar, and of which kinds of dtype.
CONVERSIONS: dict[str, tuple[Callable[[Any], object], str]] = {
    "__bool__": (bool, "biuf"),
    "__float__": (float, "biuf"),
    "__int__": (int, "biu"),
    "__index__": (int, "iu"),
}

NUMBERS = frozenset([float, int, np.float64, np.int64])
_COMPILED_FROM = kernels.WORTHWHILE_FROM
_copy_quiet = QUIET.copy


def binary(
    symbol: str, function: Method, general: Method, planned: Method, compiled: Kernels, is_reflected: bool = False
) -> Method:
    """Return the method of one of `BINARY` or `COMPARISONS`.

    It leaves a call that is sure to need a plan to `planned`, and any other that it does not make to `general`.
    """
    name = (BINARY | COMPARISONS)[symbol]
    evaluate = getattr(operator, f"__{symbol}__")
    digest = stamps.digest(name)
    is_exact = getattr(function, "is_exact", False)

    def method(self: Tensor, other: Any) -> Any:
        try:
            if next(repeats.calls) == repeats.NATIVE_FROM:
                repeats.go_native()
            a = None if self._direct == REFUSED else elements(self)
            if a is None:
                return planned(self, other)
            if self._direct != REAL or sessions or timelines or active.get() is not None:
                return general(self, other)
            shape_varies = self._shape_varies
            size = a.size
            if type(other) is Tensor:
                b = elements(other)
                if b is None:
                    return planned(self, other)
                if other._direct != REAL:
                    return general(self, other)
                shape_varies = shape_varies or other._shape_varies
                if b.ndim:
                    # Broadcasting may give a result that is larger than either.
                    if size > 1 and a.shape != b.shape and size * b.size >= _COMPILED_FROM:
                        return general(self, other)
                    size = max(size, b.size)
            elif type(other) in NUMBERS:
                b = other
            else:
                return general(self, other)
            if is_reflected:
                a, b = b, a
            try:
                if size >= PLANNED_FROM and (not shape_varies or size >= VARYING_PLANNED_FROM):
                    data = None
                elif size >= _COMPILED_FROM and is_exact and (size >= PLANNED_FROM or kernels.has_gaps(a, b)):
                    data = compiled.evaluate(name, function, evaluate, (a, b), ())
                else:
                    data = _copy_quiet().run(evaluate, a, b)
            except REFUSALS:
                data = None
            if data is None:
                return planned(self, other)
        except Error as error:
            trim(error)
            raise
        result = new(data, REAL, shape_varies if data.ndim else None)
        if tensors.has_peers:
            result._fingerprint = stamps.stamp(digest, (other, self) if is_reflected else (self, other))
        return result

    return method


def unary(symbol: str, general: Method) -> Method:
    """Return the method of one of `UNARY`."""
    evaluate = getattr(operator, symbol)
    digest = stamps.digest(UNARY[symbol])

    def method(self: Tensor) -> Any:
        a = None if self._direct == REFUSED else elements(self)
        data = None
        is_watched = sessions or timelines or active.get() is not None
        if a is not None and a.size < _COMPILED_FROM and self._direct == REAL and not is_watched:
            try:
                data = _copy_quiet().run(evaluate, a)
            except REFUSALS:
                data = None
        if data is None:
            try:
                return general(self)
            except Error as error:
                trim(error)
                raise
        result = new(data, REAL, self._shape_varies if data.ndim else None)
        if tensors.has_peers:
            result._fingerprint = stamps.stamp(digest, (self,))
        return result

    return method


def scalar_types(kinds: str) -> frozenset[type]:
    """Return the types of NumPy's scalars that have some kinds of dtype."""
    return frozenset(dtype.type for dtype in tensors.KINDS if dtype.kind in kinds)


def conversion(convert: Callable[[Any], Any], kinds: str, general: Method) -> Method:
    """Return a method such as `__float__`, which reads a scalar of one of some `kinds` of dtype itself."""
    types = scalar_types(kinds)

    def method(self: Tensor) -> Any:
        number = self._shard
        if type(number) in types and type(self._fingerprint) is int and not sessions and active.get() is None:
            return convert(number)
        try:
            return general(self)
        except Error as error:
            trim(error)
            raise

    def item(self: Tensor, *position: Any) -> Any:
        return general(self, *position) if position else method(self)

    made: Method = item if general.__name__ == "item" else method
    made.__name__ = general.__name__
    made.__doc__ = general.__doc__
    return made
