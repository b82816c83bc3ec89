"""Supplies the operators and methods of values and tensors."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.infer.dtypes import DTypeLike, as_dtype
from nkern.infer.errors import Error
from nkern.infer.functions import arithmetic, products, reductions, shapes, subscripts, wrappers
from nkern.infer.functions.registry import Composite, declaration_of
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.operators import Operators
from nkern.infer.primitives import elementwise, scalar_ops
from nkern.infer.tracebacks import trim

_Method = Callable[..., object]

# An operator leaves any other operand to that operand's own method.
_MIXES = (Operators, bool, int, float, complex, Number, np.ndarray, np.generic, list, tuple)
_EXPORTS = ("__dlpack__", "__cuda_array_interface__")

# The declared function that each operator stands for.
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "bitwise_invert"}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_REFLECTABLE = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "matmul": "matmul",
}
_REDUCTIONS = (reductions.sum_, reductions.mean, reductions.max_, reductions.min_, reductions.argmax, reductions.argmin)


def operator_function(name: str) -> Composite:
    """Return the function of values that an operator applies, from its public name."""
    composites: dict[str, Composite] = {"matmul": products.matmul, "positive": arithmetic.positive}
    return composites.get(name) or getattr(scalar_ops, name)


def _unary(name: str) -> _Method:
    function = operator_function(name)

    def method(self: Operators) -> object:
        return self._call(name, function, (self,))

    return method


def _binary(name: str, is_reflected: bool = False) -> _Method:
    function = operator_function(name)

    def method(self: Operators, other: object) -> object:
        if not (isinstance(other, _MIXES) or any(hasattr(type(other), export) for export in _EXPORTS)):
            return NotImplemented
        try:
            return self._call(name, function, (other, self) if is_reflected else (self, other))
        except Error as error:
            trim(error)
            raise

    return method


def _reduction(body: Composite) -> _Method:
    """Return a declared function of one operand as a method."""
    declaration = declaration_of(body)
    name = declaration.name
    _, *options = declaration.signature.parameters.values()
    parameters = [
        inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD),
        inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Any),
        inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD, annotation=Any),
        *options,
    ]
    signature = inspect.Signature(sorted(parameters, key=lambda x: x.kind))
    by_name = ", ".join(f"{x.name}={x.name}" for x in options)
    statements = [
        "if out is not None or options:",
        f"    return self._with_options({name!r}, {by_name}, out=out, **options)",
        f"return self._call({name!r}, _apply, (self,), {wrappers.names_source(declaration.options)})",
    ]
    method = wrappers.wrapper(name, signature, statements, {"_apply": declaration.apply})
    method.__doc__ = f"See `nk.{name}`. It also takes the options of `np.{name}`."
    return method


_power = _binary("pow")


class _Written(Operators):
    """The methods that are more than a call of a declared function."""

    __slots__ = ()

    @property
    def T(self) -> Any:
        """The tensor with its axes reversed."""
        return self._call("T", shapes.transpose, (self,))

    @property
    def mT(self) -> Any:
        """The tensor with its last two axes swapped."""
        return self._call("mT", shapes.matrix_transpose, (self,))

    def __pow__(self, exponent: object) -> Any:
        if type(exponent) in (int, float) and exponent in arithmetic.SIMPLE_POWERS:
            return self._call("pow", arithmetic.simple_power, (self,), exponent, type(exponent))
        return _power(self, exponent)

    def __getitem__(self, key: object) -> Any:
        template, arrays = subscripts.separate(key)
        return self._call("index", subscripts.get, (self, *arrays), template, None)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Any:
        """See `nk.astype`."""
        if not copy and self.dtype == as_dtype(dtype):
            return self
        return self._call("astype", elementwise.astype, (self,), dtype)

    def reshape(self, *shape: object) -> Any:
        """Return the same elements in another shape, given as one tuple or as its extents. One may be -1."""
        return self._call("reshape", shapes.reshape, (self,), shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: object) -> Any:
        """Return the tensor with its axes permuted, or reversed if none are given."""
        return self._call("transpose", shapes.transpose, (self,), axes[0] if len(axes) == 1 else axes or None)


_members = {
    **{f"__{operator}__": _unary(name) for operator, name in _UNARY.items()},
    **{f"__{operator}__": _binary(name) for operator, name in (_COMPARISONS | _REFLECTABLE).items()},
    **{f"__r{operator}__": _binary(name, is_reflected=True) for operator, name in _REFLECTABLE.items()},
    **{declaration_of(body).name: _reduction(body) for body in _REDUCTIONS},
    **{name: member for name, member in vars(_Written).items() if callable(member) or isinstance(member, property)},
    # As for NumPy's arrays, `==` compares the elements.
    "__hash__": None,
}
for _name, _member in _members.items():
    setattr(Operators, _name, _member)
