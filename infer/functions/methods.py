"""Supplies the operators and methods of values and tensors."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.infer.dtypes import as_dtype
from nkern.infer.errors import ArgumentTypeError
from nkern.infer.functions import arithmetic, keys, products, reductions, shapes, wrappers
from nkern.infer.functions.registry import Composite, declaration_of
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.operators import Operators
from nkern.infer.primitives import elementwise, scalar_ops

_MIXES = (bool, int, float, complex, Number, np.ndarray, np.generic, list, tuple)
_EXPORTS = ("__dlpack__", "__cuda_array_interface__")


def _binary(name: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operators, other: Any) -> Any:
        if not (isinstance(other, (Operators, _MIXES)) or any(hasattr(type(other), name) for name in _EXPORTS)):
            return NotImplemented
        return self._call(name, function, (other, self) if reflected else (self, other))

    return method


def _pair(op: elementwise.ScalarFunction) -> tuple[Any, Any]:
    return _binary(op.name, op), _binary(op.name, op, reflected=True)


def no_out(name: str) -> ArgumentTypeError:
    """Return the error for a method's `out`, which is there because NumPy's functions pass None for it."""
    return ArgumentTypeError(f"{name} cannot take out=.", "Assign its result, as in out[...] = result.")


def _method(body: Composite) -> Callable[..., Any]:
    """Return a declared function of one operand as a method."""
    declaration = declaration_of(body)
    name = declaration.name
    _, *options = declaration.signature.parameters.values()
    parameters = [
        inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
        inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=None),
        *options,
    ]
    signature = inspect.Signature(sorted(parameters, key=lambda x: x.kind))
    statements = [
        "if out is not None:",
        f"    raise _no_out({name!r})",
        f"return self._call({name!r}, _apply, (self,), {wrappers.names_source(declaration.options)})",
    ]
    method = wrappers.wrapper(name, signature, statements, {"_apply": declaration.apply, "_no_out": no_out})
    method.__doc__ = f"See `nk.{name}`."
    return method


class _Supplied(Operators):
    __slots__ = ()

    def _unary(self, name: str, function: Callable[..., Any], *static: Any) -> Any:
        result: Any = self._call(name, function, (self,), *static)
        return result

    @property
    def T(self) -> Any:
        """The tensor with its axes reversed."""
        return self._unary("T", shapes.transpose, None)

    @property
    def mT(self) -> Any:
        """The tensor with its last two axes swapped."""
        return self._unary("mT", shapes.swapaxes, -1, -2)

    __add__, __radd__ = _pair(scalar_ops.add)
    __sub__, __rsub__ = _pair(scalar_ops.subtract)
    __mul__, __rmul__ = _pair(scalar_ops.multiply)
    __truediv__, __rtruediv__ = _pair(scalar_ops.divide)
    __floordiv__, __rfloordiv__ = _pair(scalar_ops.floor_divide)
    __mod__, __rmod__ = _pair(scalar_ops.remainder)
    __and__, __rand__ = _pair(scalar_ops.bitwise_and)
    __or__, __ror__ = _pair(scalar_ops.bitwise_or)
    __xor__, __rxor__ = _pair(scalar_ops.bitwise_xor)
    __lshift__, __rlshift__ = _pair(scalar_ops.bitwise_left_shift)
    __rshift__, __rrshift__ = _pair(scalar_ops.bitwise_right_shift)
    __lt__, __gt__ = _pair(scalar_ops.less)[0], _pair(scalar_ops.greater)[0]
    __le__, __ge__ = _pair(scalar_ops.less_equal)[0], _pair(scalar_ops.greater_equal)[0]
    __eq__, __ne__ = _pair(scalar_ops.equal)[0], _pair(scalar_ops.not_equal)[0]
    __matmul__, __rmatmul__ = _binary("matmul", products.matmul), _binary("matmul", products.matmul, True)
    _power, __rpow__ = _pair(scalar_ops.pow)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) in (int, float) and exponent in arithmetic.SIMPLE_POWERS:
            return self._unary("pow", arithmetic.simple_power, exponent, type(exponent))
        return self._power(exponent)

    def __neg__(self) -> Any:
        return self._unary("negative", scalar_ops.negative)

    def __pos__(self) -> Any:
        return self._unary("positive", arithmetic.positive)

    def __abs__(self) -> Any:
        return self._unary("abs", scalar_ops.abs)

    def __invert__(self) -> Any:
        return self._unary("bitwise_invert", scalar_ops.bitwise_invert)

    def __getitem__(self, key: Any) -> Any:
        template, arrays = keys.separate(key)
        result: Any = self._call("index", keys.get, (self, *arrays), template, None)
        return result

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """See `nk.astype`."""
        if not copy and self.dtype == as_dtype(dtype):
            return self
        return self._unary("astype", elementwise.astype, dtype)

    def reshape(self, *shape: Any) -> Any:
        """Return the same elements in another shape, given as one tuple or as its extents. One may be -1."""
        return self._unary("reshape", shapes.reshape, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        """Return the tensor with its axes permuted, or reversed if none are given."""
        return self._unary("transpose", shapes.transpose, axes[0] if len(axes) == 1 else axes or None)

    sum = _method(reductions.sum_)
    mean = _method(reductions.mean)
    max = _method(reductions.max_)
    min = _method(reductions.min_)
    argmax = _method(reductions.argmax)
    argmin = _method(reductions.argmin)


for _name, _member in vars(_Supplied).items():
    if callable(_member) or isinstance(_member, property):
        setattr(Operators, _name, _member)
# As for NumPy's arrays, `==` compares the elements.
Operators.__hash__ = None  # type: ignore[assignment, method-assign]
