"""The class of NumPy's ufuncs, on tensors."""

import functools
import importlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nkern as nk
from nkern.infer import dtypes, overrides
from nkern.infer.arguments import Axes, as_axes, as_axis
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, ShapeError
from nkern.infer.functions import arithmetic, indexing, subscripts
from nkern.infer.functions.marks import takes
from nkern.infer.functions.registry import Composite
from nkern.infer.functions.shapes import broadcast_to
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.primitives.elementwise import SCALARS, as_value, astype, type_of, where
from nkern.numpy import _fallback, _folds, _small
from nkern.numpy._declaring import recovered
from nkern.numpy._operands import ArrayLike, has_data, operand, shape_of, tensor, with_tensors
from nkern.numpy._writing import accumulating, check_cast, into
from nkern.runtime.direct import writing
from nkern.runtime.direct.calls import rule_for
from nkern.runtime.dispatch import call, call_many
from nkern.runtime.methods import writes
from nkern.runtime.tensor import Tensor

# The ufuncs whose folds are functions of this package.
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}
_SCANS = {"add": "cumsum", "multiply": "cumprod"}
_ASSOCIATIVE = {*_REDUCTIONS, "fmax", "fmin", "gcd", "lcm", "hypot", "logaddexp", "logaddexp2", "logical_xor"}
_ASSOCIATIVE |= {"bitwise_and", "bitwise_or", "bitwise_xor"}
_NUMBERS = frozenset((int, float, complex, np.int64, np.float64))
# The operator that a call is if `out` is its first operand, and whether the second will do too.
_IN_PLACE: dict[str, tuple[Callable[[Any, Any], Any], bool]] = {
    "add": (operator.iadd, True),
    "multiply": (operator.imul, True),
}
_IN_PLACE |= {"subtract": (operator.isub, False), "divide": (operator.itruediv, False)}
_NEAREST = {"fabs": "abs", "rint": "round"}
_WHOLE = (Ellipsis,)
_OPTIONS = {"out", "where", "dtype", "casting", "order", "subok"}


class _AlsoNumPys(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, np.ufunc) or super().__instancecheck__(instance)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leave to NumPy's ufunc the calls of a method that have no data, or that the method declines."""

    @functools.wraps(function)
    def method(self: "ufunc", *args: Any, **kwargs: Any) -> Any:
        name = f"numpy.{self.__name__}.{function.__name__}"
        theirs = getattr(self.theirs, function.__name__)
        if isinstance(kwargs.get("out"), tuple):
            (kwargs["out"],) = kwargs["out"]
        try:
            # NumPy's `at` writes even to a read-only array.
            result = NotImplemented if function.__name__ == "at" else _small.evaluate(name, theirs, args, kwargs)
            is_ours = self.nout == 1 and self.theirs.signature is None and has_data([*args, *kwargs.values()])
            if result is NotImplemented and is_ours:
                result = function(self, *args, **kwargs)
        except Error as error:
            return recovered(error, name, theirs, args, kwargs)
        return _fallback.call(name, theirs, args, kwargs) if result is NotImplemented else result

    return method


class ufunc(metaclass=_AlsoNumPys):
    """One of NumPy's ufuncs, computed by a function of values. Its other attributes are those of NumPy's."""

    def __init__(self, theirs: np.ufunc, function: Composite, name: str = "") -> None:
        """`name` is that of `nk`'s function, if it has this one."""
        self.theirs = theirs
        self.__name__ = theirs.__name__
        self.__module__ = "nkern.numpy"
        self.__doc__ = theirs.__doc__
        self.nin = theirs.nin
        self.nout = theirs.nout
        self.nargs = theirs.nargs
        self.ntypes = theirs.ntypes
        self.types = theirs.types
        self.identity = theirs.identity
        self.signature = theirs.signature
        self.resolve_dtypes = theirs.resolve_dtypes
        self._name = name or theirs.__name__
        self._full_name = f"numpy.{theirs.__name__}"
        self._function = function
        self._has_rule = rule_for(self._name, function) is not None
        loops = {"d" * self.nin + "->d", "d" * self.nin + "->?"}
        self._takes_floats = theirs.signature is None and not loops.isdisjoint(theirs.types)

    def __repr__(self) -> str:
        return repr(self.theirs)

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *args: Any, **options: Any) -> Any:
        has_tensor = len(args) == self.nin and (type(args[0]) is Tensor or type(args[-1]) is Tensor)
        try:
            if not has_tensor or options or overrides.active:
                result = self._general(args, dict(options))
            elif self._takes_floats and (result := _small.of_scalars(self.theirs, args)) is not None:
                return result
            elif self._has_rule:
                return call(self._name, self._function, args)
            elif (result := _small.evaluate(self._full_name, self.theirs, args, options)) is NotImplemented:
                return (call if self.nout == 1 else call_many)(self._name, self._function, args)
        except Error as error:
            return recovered(error, self._full_name, self.theirs, args, options)
        if result is NotImplemented:
            return _fallback.call(self._full_name, self.theirs, args, options)
        return result

    def _general(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if not options and _NUMBERS.issuperset(map(type, args)):
            return self.theirs(*args)
        if len(args) + len(options) == self.nargs == self.nin + 1:
            out = options.get("out") if options else args[-1]
            result = self._into(out, args[: self.nin]) if type(out) is Tensor else None
            if result is not None:
                return result
        number = next((x for x in args if isinstance(x, Number)), None)
        are_numbers = all(isinstance(x, (*SCALARS, np.generic)) for x in args)
        if number is not None and are_numbers and not options and self.nout == 1:
            return number.tape.apply(self.theirs, *args)
        if not self.nin <= len(args) <= self.nargs or not has_data([*args, *options.values()]):
            return NotImplemented
        if overrides.find(args, options):
            return NotImplemented if options or len(args) > self.nin else self._in_job(*args)
        operands = list(map(with_tensors, args[: self.nin]))
        if all(isinstance(x, SCALARS) for x in operands):
            operands[0] = tensor(operands[0])
        if self.__name__ == "vecdot" and "axis" in options:
            axis = options.pop("axis")
            operands = [nk.moveaxis(x, axis, -1) for x in operands]
        outs = options.get("out", tuple(args[self.nin :]))
        outs = [*(outs if isinstance(outs, tuple) else [outs]), *[None] * self.nout][: self.nout]
        outs = [None if x is Ellipsis else x for x in outs]
        if options.keys() - _OPTIONS or not all(isinstance(x, Tensor | None) for x in outs):
            return NotImplemented
        casting = options.get("casting", "same_kind")
        if options.get("dtype") is not None or casting != "same_kind":
            operands = self._converted(operands, options.get("dtype"), casting)
        mask = options.get("where", True)
        mask = None if mask is True else _as_mask(mask)
        if self.nout == 1 and outs[0] is not None:
            writes.update(self._name, _writing(self._function, self.nin), outs[0], (*operands, mask), casting)
            return outs[0]
        results = call_many(self._name, self._function, operands)
        if mask is not None:
            results = tuple(
                nk.where(mask, x, False if out is None else out) for x, out in zip(results, outs, strict=True)
            )
        results = tuple(into(out, x, casting) for x, out in zip(results, outs, strict=True))
        return results if self.nout > 1 else results[0]

    def _into(self, out: Tensor, operands: Sequence[Any]) -> Any:
        """Return `out` after a call that has no other option, if an operator or an assignment is the quickest way."""
        if self._name in _IN_PLACE and out.shape and all(type(x) is Tensor or type(x) in _NUMBERS for x in operands):
            update, commutes = _IN_PLACE[self._name]
            first, second = operands
            if first is out or (commutes and second is out):
                return update(out, second if first is out else first)
        return _assigned(out, self(*operands)) if _small.is_small(out) else None

    def _in_job(self, *operands: Any) -> Any:
        """A job's ops are `nk`'s functions, a few of which treat integers as the standard does."""
        name = _NEAREST.get(self._name, self._name)
        if name == "divmod":
            return nk.floor_divide(*operands), nk.remainder(*operands)
        if not hasattr(nk, name):
            return NotImplemented
        if self.nin > 1 or dtypes.is_inexact(operands[0].dtype):
            return getattr(nk, name)(*operands)
        taken, given = self.resolve_dtypes((operands[0].dtype, None))
        return getattr(nk, name)(operands[0].astype(taken, copy=False)).astype(given, copy=False)

    def _converted(self, operands: Sequence[Any], dtype: Any, casting: Any) -> list[Any]:
        """Return the operands in the dtypes of the loop that NumPy would choose."""
        operands = [x if isinstance(x, SCALARS) else operand(x) for x in operands]
        kinds = [x.type if isinstance(x, Number) else getattr(x, "dtype", type(x)) for x in operands]
        kinds = [dtypes.bool_ if kind is bool else kind for kind in kinds]
        wanted = None if dtype is None else np.dtype(dtype)
        signature = (None,) * self.nin + (wanted,) * self.nout
        loop = self.theirs.resolve_dtypes((*kinds, *[None] * self.nout), signature=signature, casting=casting)
        return [_cast(x, taken) for x, taken in zip(operands, loop, strict=False)]

    def _folded(self, x: ArrayLike, dtype: Any) -> Any:
        """Return an operand in the dtype of a fold."""
        x = tensor(x)
        if dtype is None:
            dtype = self.theirs.reduce(np.ones(1, x.dtype)).dtype
        return x.astype(dtype, copy=False)

    @_method
    def reduce(
        self,
        array: ArrayLike,
        /,
        axis: Axes = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        """Fold some axes."""
        if self.__name__ not in _ASSOCIATIVE:
            return NotImplemented
        axis = None if not shape_of(array) and axis in (0, -1) else axis
        if self.__name__ in ("add", "multiply"):
            return _function(_REDUCTIONS[self.__name__])(array, axis, dtype, out, keepdims, initial, where)
        x = self._folded(array, dtype)
        if self.__name__ in ("maximum", "minimum"):
            return _function(_REDUCTIONS[self.__name__])(x, axis, out, keepdims, initial, where)
        axes = as_axes(axis, x.ndim)
        if self.identity is None and (where is not True or 0 in x.shape):
            return NotImplemented
        identity = None if self.identity is None else np.array(self.identity).astype(x.dtype)
        x = x if where is True else nk.where(where, x, identity)
        if self.__name__ in _REDUCTIONS:
            result = _function(_REDUCTIONS[self.__name__])(x, axis, keepdims=keepdims)
        elif 0 in x.shape:
            result = nk.full_like(x.sum(axis, keepdims=keepdims), identity, x.dtype)
        else:
            result = call("reduce", _folds.reduced, (x,), self._function, axes, bool(keepdims))
            result = result if identity is None else self(identity, result)
        return into(out, result if initial is None else self(_cast(initial, x.dtype), result), "unsafe")

    @_method
    def accumulate(self, array: ArrayLike, /, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        """Return the running fold along an axis."""
        if self.__name__ not in _ASSOCIATIVE:
            return NotImplemented
        x = self._folded(array, accumulating(array, dtype, out))
        axis = as_axis(axis, x.ndim)
        if self.__name__ in _SCANS:
            return _function(_SCANS[self.__name__])(x, axis, x.dtype, out)
        return into(out, call("accumulate", _folds.accumulated, (x,), self._function, axis), "unsafe")

    @_method
    def reduceat(self, array: ArrayLike, /, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        """Return the fold from each index to the next."""
        if self.__name__ not in _ASSOCIATIVE:
            return NotImplemented
        x = self._folded(array, accumulating(array, dtype, out))
        result = call("reduceat", _folds.reduced_between, (x, indices), self._function, as_axis(axis, x.ndim))
        return into(out, result, "unsafe")

    @_method
    def outer(self, a: ArrayLike, b: ArrayLike, /, **options: Any) -> Any:
        """Return the ufunc of each element of `a` with each of `b`."""
        if self.nin != 2:
            raise ArgumentError(f"{self.__name__} has no outer product, since it takes one operand.")
        a = operand(a)
        b = operand(b)
        return self(a.reshape(a.shape + (1,) * b.ndim), b, **options)

    @_method
    def at(self, a: Any, indices: Any, b: ArrayLike = None, /) -> Any:
        """Apply the ufunc in place at some positions, as often as each is named."""
        # A negative power of integers would raise with some of them written.
        may_be_direct = type(a) is Tensor and self.__name__ != "power"
        if may_be_direct and writing.write(_small.apply_at, self.theirs, a, indices, b):
            return None
        is_sum = self.__name__ in ("add", "subtract")
        if not isinstance(a, Tensor) or not a.ndim or b is None or not (is_sum or self.__name__ in _ASSOCIATIVE):
            return NotImplemented
        b = b if isinstance(b, SCALARS) else operand(b)
        if is_sum and not dtypes.is_inexact(a.dtype) and dtypes.is_inexact(arithmetic.own_dtype(b)):
            # NumPy truncates after each term.
            return NotImplemented
        key = indices if isinstance(indices, tuple) else (indices,)
        arrays = [operand(x) for x in key if x is not None and x is not Ellipsis and not isinstance(x, slice)]
        if len(arrays) < len(key) or any(x.dtype not in dtypes.INTEGERS for x in arrays):
            positions = nk.arange(a.size, placement=a.placement).reshape(a.shape)[indices]
            writes.update("at", _applied_at, a, (b, positions), (a.size,), self)
        else:
            writes.update("at", _applied_at, a, (b, *arrays), a.shape[: len(arrays)], self)
        return None


class Power(ufunc):
    """`np.power(x, 2)` is as quick as `x ** 2`."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        is_plain = len(args) == 2 and not options and type(args[0]) is Tensor and type(args[1]) in (int, float)
        # The square of bools is int8 by the operator, and int64 by the ufunc.
        if is_plain and args[0].dtype != dtypes.bool_:
            return args[0] ** args[1]
        return super().__call__(*args, **options)


def _assigned(out: Tensor, result: Any) -> Tensor:
    if result.dtype != out.dtype:
        check_cast(result.dtype, out.dtype, "same_kind")
    _check_fit(result, out)
    out[...] = result
    return out


def _check_fit(result: Any, out: Tensor | Value) -> None:
    """An assignment would drop leading axes of extent 1, which a ufunc does not."""
    if result.ndim > out.ndim:
        raise ShapeError(f"the result has shape {result.shape}, but out has {out.shape}.")


def _function(name: str) -> Any:
    return getattr(importlib.import_module("nkern.numpy"), name)


def _cast(x: Any, dtype: dtypes.DType) -> Any:
    return nk.asarray(x, dtype) if isinstance(x, Number) else operand(x).astype(dtype, copy=False)


def _as_mask(mask: Any) -> Any:
    mask = operand(mask) if hasattr(mask, "dtype") or has_data([mask]) else np.asarray(mask, bool)
    if mask.dtype != dtypes.bool_:
        raise ArgumentTypeError(f"where= is {mask.dtype}.", "Pass bools.")
    return mask


@functools.cache
def _writing(function: Composite, count: int) -> Composite:
    """Return what gives the new value of `out`, from that, a ufunc's operands, a mask or None, and the casting rule."""

    @takes(scalars=[at + 1 for at in getattr(function, "scalar_positions", ())], none=(count + 1,))
    def written(out: Value, *arguments: Any) -> Value:
        *operands, mask, casting = arguments
        if mask is not None:
            # What is left out must raise no error, and put no NaN in a gradient.
            operands = [where(mask, x, True) if isinstance(x, Value) else x for x in operands]
        result = function(*operands)
        check_cast(result.dtype, out.dtype, casting)
        _check_fit(result, out)
        result = astype(result, out.dtype)
        return subscripts.assign(out, result if mask is None else where(mask, result, out), _WHOLE, None)

    return written


@takes(scalars=(1,))
def _applied_at(x: Value, given: Any, *arguments: Any) -> Value:
    """Return `x` after `ufunc.at`, from the index arrays, the extents of the leading axes they index, and the ufunc."""
    *arrays, extents, applied = arguments
    count = math.prod(extents)
    rest = x.shape[len(extents) :] if extents == x.shape[: len(extents)] else ()
    rows = x.reshape(count, *rest)
    index = as_value(0, dtypes.int64, x)
    for array, extent in zip(arrays, extents, strict=True):
        index = index * extent + indexing.positions(array, extent)
    values = given if isinstance(given, Value) else as_value(given, dtypes.promote(x.dtype, type_of(given)), x)
    values = broadcast_to(values, index.shape + rest).reshape(index.size, *rest)
    if not index.size:
        return x
    if applied.__name__ in ("add", "subtract"):
        signed = values if applied.__name__ == "add" else -astype(values, dtypes.promote(x.dtype, values.dtype))
        rows = _folds.added_at(rows, index.reshape(-1), signed)
    else:
        values = astype(values, dtypes.promote(x.dtype, values.dtype))
        rows = _folds.combined_at(rows, index.reshape(-1), values, applied._function)
    return subscripts.assign(x, rows.reshape(x.shape), _WHOLE, None)
