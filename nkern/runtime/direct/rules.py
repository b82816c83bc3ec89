"""NumPy's form of each function that can run with no plan, with nkern's meaning where the two differ.

A form takes the operands, as arrays and numbers, and then the options. It gives a result with memory of its own. It
returns None, or raises, for a call that is to be planned.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.functions import arithmetic, filling, norms, padding, products, reductions, shapes, sorting, stacking
from nkern.infer.functions.registry import declaration_of
from nkern.infer.primitives import elementwise, scalar_ops

Form = Callable[..., Any]

_COMPLEX_NUMBERS = frozenset([complex, np.complex64, np.complex128])


def broadcast_size(*operands: Any) -> int:
    """Return how many elements an elementwise result has, or 0 if that is no more than an operand has."""
    shapes = {x.shape for x in operands if type(x) is np.ndarray}
    return 0 if len(shapes) < 2 else np.broadcast(*operands).size


def is_complex(x: Any) -> bool:
    """Return whether an array or a number is complex."""
    return type(x) in _COMPLEX_NUMBERS or (type(x) is np.ndarray and x.dtype.kind == "c")


def _never(*operands: Any) -> bool:
    return False


def _always(*operands: Any) -> bool:
    return True


def _are_real(*operands: Any) -> bool:
    return not any(map(is_complex, operands))


class Rule(NamedTuple):
    """How to make a call with NumPy.

    Attributes:
        result_size: gives that from the operands, if it can be more than the largest of them has.
        is_exact: tells from the operands whether a kernel gives the same bits, and so may take over.
        uses_blas: whether its bits could depend on how many threads NumPy's BLAS has.
    """

    form: Form
    result_size: Callable[..., int] | None = None
    is_exact: Callable[..., bool] = _never
    uses_blas: bool = False


# By a call's name, and then by its function or that function's declared body.
RULES: dict[str, dict[object, Rule]] = {}


def add(name: str, function: object, rule: Rule) -> None:
    """Give a rule to the calls of a function that have this name."""
    RULES.setdefault(name, {})[function] = rule


def _rule(body: Callable[..., object], result_size: Callable[..., int] | None = None) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        add(body.__name__.removesuffix("_"), body, Rule(form, result_size))
        return form

    return register


# Functions of each element


def _of_reals(form: Form) -> Form:
    return lambda *operands: None if any(map(is_complex, operands)) else form(*operands)


def scaled(op: np.ufunc, z: Any, factor: Any) -> Any:
    """Return a complex product or quotient, in which a real factor scales each part."""
    dtype = np.result_type(z, factor)
    z = np.asarray(z, dtype)
    if z.ndim and z.flags.c_contiguous and np.ndim(factor) == 0:
        return op(z.view(dtypes.part(dtype)), factor).view(dtype)
    if np.shape(factor) == z.shape or not z.ndim:
        result = np.empty_like(z if z.ndim else factor, dtype)
    else:
        result = np.nditer([z, factor, None], ["zerosize_ok"], op_dtypes=[None, None, dtype]).operands[2]
    op(z.real, factor, out=result.real)
    op(z.imag, factor, out=result.imag)
    return result


def _multiply(a: Any, b: Any) -> Any:
    if is_complex(a):
        return np.multiply(a, b) if is_complex(b) else scaled(np.multiply, a, b)
    return scaled(np.multiply, b, a) if is_complex(b) else np.multiply(a, b)


def _divide(a: Any, b: Any) -> Any:
    return scaled(np.divide, a, b) if is_complex(a) and not is_complex(b) else np.divide(a, b)


_FORMS: dict[str, Form] = {
    "multiply": _multiply,
    "divide": _divide,
    "pow": np.power,
    # NumPy takes the larger of complex numbers, and its `expm1` of them misses some special cases.
    **{name: _of_reals(getattr(np, name)) for name in ("maximum", "minimum", "expm1")},
}
# NumPy fuses the multiplications and additions of a product of complex numbers.
_EXACT: dict[str, Callable[..., bool]] = {
    "add": _always,
    "subtract": _always,
    "multiply": lambda *factors: not all(map(is_complex, factors)),
    "divide": lambda *operands: not is_complex(operands[1]),
}

for _name, _declaration in arithmetic.ELEMENTWISE.items():
    _op = getattr(scalar_ops, _name, None)
    if isinstance(_op, elementwise.ScalarFunction) and _op.summary and hasattr(np, _name):
        _exact = _EXACT.get(_name, _are_real) if _op.is_exact else _never
        _each = Rule(_FORMS.get(_name, getattr(np, _name)), broadcast_size if _op.arity > 1 else None, _exact)
        add(_name, _op, _each)
        add(_name, _declaration.body, _each)

for _name in ("isnan", "isinf", "isfinite", "logical_not"):
    add(_name, arithmetic.ELEMENTWISE[_name].body, Rule(getattr(np, _name)))
for _name in ("logical_and", "logical_or", "logical_xor"):
    add(_name, arithmetic.ELEMENTWISE[_name].body, Rule(getattr(np, _name), broadcast_size))
add("real", arithmetic.real_, Rule(lambda z: None if z.ndim else z.real.copy()))
add("imag", arithmetic.imag_, Rule(lambda z: None if z.ndim else z.imag.copy()))
add("sign", arithmetic.sign, Rule(_of_reals(np.sign)))
add("Tensor.copy", arithmetic.positive, Rule(lambda x: np.array(x, order="C")))
add("copy", arithmetic.positive, Rule(np.array))
add("positive", arithmetic.positive, Rule(np.array))
add("flatten", shapes.reshape, Rule(lambda x, _: np.asarray(x).flatten()))
add("conj", elementwise.conj, Rule(lambda z: np.conj(z) if is_complex(z) else None))
add("conj", arithmetic.conj_, RULES["conj"][elementwise.conj])


@_rule(arithmetic.round_)
def _round(x: Any, decimals: object) -> Any:
    return np.rint(x) if type(decimals) is int and decimals == 0 and x.dtype.kind == "f" else None


@_rule(arithmetic.clip, broadcast_size)
def _clip(x: Any, low: Any, high: Any, *by_numpys_names: Any) -> Any:
    is_plain = low is not None and high is not None and all(bound is None for bound in by_numpys_names)
    if not is_plain or np.result_type(x, low, high).kind != "f" or x.dtype.kind != "f":
        return None
    return np.minimum(np.maximum(x, low), high)


def _simple_power(x: Any, exponent: float, exponent_type: type) -> Any:
    """As `arithmetic.simple_power` does it, so that a kernel gives the same bits."""
    if x.dtype.kind == "b" or exponent in (1, -0.5):
        return None
    dtype = dtypes.promote(x.dtype, exponent_type)
    if exponent < 0 and dtype.kind not in "fc":
        return None
    result = base = x if x.dtype == dtype else x.astype(dtype)
    if exponent == 0.5:
        return np.sqrt(base)
    if exponent < 0:
        result = base = np.divide(1, base)
    for _ in range(int(abs(exponent)) - 1):
        result = np.multiply(result, base)
    return result


add("pow", arithmetic.simple_power, Rule(_simple_power, is_exact=_are_real))
add("square", arithmetic.square, Rule(lambda x: _simple_power(x, 2, int), is_exact=_are_real))


def _where(condition: Any, a: Any, b: Any) -> Any:
    """NumPy would wrap an integer that does not fit."""
    if a is None or b is None:
        return None
    dtype = np.result_type(a, b)
    return np.where(condition, np.asarray(a, dtype), np.asarray(b, dtype))


def _astype(x: Any, dtype: object) -> Any:
    target = dtypes.as_dtype(dtype)
    if is_complex(x) and target.kind != "c":
        return None
    return np.asarray(x).astype(target)


add("where", elementwise.where, Rule(_where, broadcast_size, is_exact=_always))
add("astype", elementwise.astype, Rule(_astype))


def _filled_like(fill_value: int, x: Any, dtype: object, *layout: object) -> Any:
    if any(option is not None for option in layout):
        return None
    return np.full_like(x, fill_value, None if dtype is None else dtypes.as_dtype(dtype))


for _body in filling.FILLED_LIKE:
    _name = declaration_of(_body).name
    add(_name, _body, Rule(functools.partial(_filled_like, int(_name == "ones_like"))))

# Reductions

# As a kernel does, single precision is summed in double.
_SUMMED_IN: dict[DType, DType] = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}
_add_up: Form = np.add.reduce


def _is_plain_axis(x: Any, axis: object) -> bool:
    """NumPy lets a 0-d array have axis 0."""
    return axis is None or x.ndim > 0


def _total(x: Any, axis: Any, keepdims: bool) -> Any:
    wide = _SUMMED_IN.get(x.dtype)
    total = _add_up(x, axis, wide, keepdims=keepdims)
    return total if wide is None else total.astype(x.dtype)


@_rule(reductions.sum_)
def _sum(x: Any, axis: Any, dtype: object, keepdims: bool) -> Any:
    return _total(x, axis, keepdims) if dtype is None and _is_plain_axis(x, axis) else None


@_rule(reductions.mean)
def _mean(x: Any, axis: Any, dtype: object, keepdims: bool) -> Any:
    if dtype is not None or not x.size or is_complex(x) or not _is_plain_axis(x, axis):
        return None
    total = _total(x if x.dtype.kind == "f" else x.astype(np.float64), axis, keepdims)
    return total / (x.size // total.size)


@_rule(reductions.var)
def _var(x: Any, axis: Any, dtype: object, correction: Any, ddof: Any, keepdims: bool) -> Any:
    mean = _mean(x, axis, dtype, True)
    if mean is None or (correction and ddof) or not {type(correction), type(ddof)} <= {int, float}:
        return None
    deviation = np.subtract(x, mean)
    freedom = max(x.size // mean.size - (correction or ddof), 0)
    return np.divide(_total(np.multiply(deviation, deviation), axis, keepdims), freedom)


@_rule(reductions.std)
def _std(x: Any, *options: Any) -> Any:
    variance = _var(x, *options)
    return None if variance is None else np.sqrt(variance)


def _reduced(op: np.ufunc, x: Any, axis: Any, keepdims: bool) -> Any:
    return op.reduce(x, axis, keepdims=keepdims) if not is_complex(x) and _is_plain_axis(x, axis) else None


def _position(name: str, x: Any, axis: Any, keepdims: bool) -> Any:
    return getattr(x, name)(axis, keepdims=keepdims) if not is_complex(x) and x.ndim else None


_rule(reductions.max_)(functools.partial(_reduced, np.maximum))
_rule(reductions.min_)(functools.partial(_reduced, np.minimum))
_rule(reductions.any_)(functools.partial(_reduced, np.logical_or))
_rule(reductions.all_)(functools.partial(_reduced, np.logical_and))
_rule(reductions.argmax)(functools.partial(_position, "argmax"))
_rule(reductions.argmin)(functools.partial(_position, "argmin"))


@_rule(reductions.prod)
def _prod(x: Any, axis: Any, dtype: object, keepdims: bool) -> Any:
    """A product that is not finite may have met a zero after overflowing."""
    product = _reduced(np.multiply, x, axis, keepdims) if dtype is None else None
    return product if product is not None and np.isfinite(product).all() else None


@_rule(reductions.count_nonzero)
def _count_nonzero(x: Any, axis: Any, keepdims: bool) -> Any:
    return np.int64(np.count_nonzero(x)) if axis is None and not keepdims else None


@_rule(reductions.cumsum)
def _cumsum(x: Any, axis: Any, dtype: object) -> Any:
    if dtype is not None or not x.ndim:
        return None
    wide = _SUMMED_IN.get(x.dtype)
    return x.cumsum(axis) if wide is None else x.cumsum(axis, wide).astype(x.dtype)


@_rule(norms.norm)
def _norm(x: Any, order: object, axis: Any, keepdims: bool) -> Any:
    """Only the Euclidean one. A float32's squares are summed in float64, where they neither overflow nor vanish."""
    if order is not None or x.dtype.kind != "f" or not x.ndim:
        return None
    squares = _add_up(np.multiply(x, x, dtype=np.float64), axis, keepdims=keepdims)
    return np.sqrt(squares).astype(x.dtype)


# Products


def _product_size(a: Any, b: Any) -> int:
    """Return at least the size of a product of stacks of matrices."""
    if a.ndim < 2 or b.ndim < 2:
        return 1
    return max(a.size // max(a.shape[-1], 1), 1) * max(b.size // max(b.shape[-2], 1), 1)


def _outer_size(a: Any, b: Any) -> int:
    return int(np.size(a) * np.size(b))


def _dot(a: Any, b: Any) -> Any:
    return np.matmul(a, b) if b.ndim <= 2 else None


def _inner(a: Any, b: Any) -> Any:
    return np.matmul(a, b) if b.ndim == 1 else None


add("matmul", products.matmul, Rule(np.matmul, _product_size, uses_blas=True))
add("dot", products.dot, Rule(_dot, _product_size, uses_blas=True))
add("inner", products.inner, Rule(_inner, uses_blas=True))


@_rule(products.outer, _outer_size)
def _outer(a: Any, b: Any) -> Any:
    return _multiply(a.reshape(-1, 1), b.reshape(1, -1))


# Rearranging


@_rule(padding.roll)
def _roll(x: Any, shift: Any, axis: Any) -> Any:
    """NumPy's own takes several microseconds to get ready."""
    if not x.size or not x.ndim:
        return None
    if type(shift) is not int or type(axis) is not int:
        is_whole = np.asarray(shift).dtype.kind in "iu"
        return np.roll(x, shift, axis) if is_whole else None
    if not -x.ndim <= axis < x.ndim:
        return None
    result = np.empty_like(x)
    source, target = x.swapaxes(0, axis), result.swapaxes(0, axis)
    cut = -shift % len(source)
    target[: len(source) - cut] = source[cut:]
    target[len(source) - cut :] = source[:cut]
    return result


@_rule(padding.diff)
def _diff(x: Any, prepend: Any, append: Any, n: object, axis: int) -> Any:
    return np.diff(x, 1, axis) if prepend is None and append is None and type(n) is int and n == 1 else None


@_rule(sorting.sort)
def _sort(x: Any, axis: Any, kind: object, descending: bool, stable: bool) -> Any:
    return np.sort(x, axis, "stable") if kind is None and not descending and not is_complex(x) else None


@_rule(sorting.argsort)
def _argsort(x: Any, axis: Any, kind: object, descending: bool, stable: bool) -> Any:
    return np.argsort(x, axis, "stable") if kind is None and not descending and x.ndim and not is_complex(x) else None


def stacked(*arguments: Any) -> Any:
    """Return arrays and numbers of one shape joined along a new axis, which is the last argument."""
    *items, axis = arguments
    return np.array(items) if axis == 0 else np.stack(items, axis)


def joined_size(*arrays: Any) -> int:
    """Return how many elements some operands have in all."""
    return sum(map(np.size, arrays))


def _joined(join: Form, *arguments: Any) -> Any:
    *arrays, axis = arguments
    return join(arrays, axis)


_rule(shapes.concat, joined_size)(functools.partial(_joined, np.concatenate))
_rule(shapes.stack, joined_size)(functools.partial(_joined, np.stack))
_rule(stacking.hstack, joined_size)(lambda *arrays: np.hstack(arrays))
_rule(stacking.vstack, joined_size)(lambda *arrays: np.vstack(arrays))
_rule(stacking.append, joined_size)(np.append)
