"""An op's attributes: the symbols that stand for arrays, slices, keys and tensors, and the check of their values."""

import base64
import collections.abc
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from nkern.infer.functions.random_keys import Key
from nkern.infer.functions.registry import alternatives
from nkern.infer.ir.operators import Described
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP, B
from nkern.infer.layout.symbols import Symbol
from nkern.infer.overrides import Overriding

# Marks a parameter that takes what goes between an index's brackets.
Subscript = Annotated[object, "subscript"]

# An array that is given for an option, such as a shape, is read as a tuple if it is no larger than this.
_OPTION_SIZE = 64
_DEPTH = 32
_PLAIN = (type(None), bool, int, float, complex, str, Symbol, np.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class ArrayLiteral(Symbol):
    """An array that is part of a job. `data` is its little-endian bytes, in base 64."""

    shape: Shape
    dtype: DType
    data: str

    @classmethod
    def of(cls, x: object) -> "ArrayLiteral":
        """Return the literal of an array, nested lists of numbers, or a tensor that has values."""
        if isinstance(x, Described):
            # Every rank has the whole job, whichever ranks hold the tensor.
            x = cast(Any, x).to(Placement("cpu"), B).numpy()
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise ShapeError(f"this is not an array: {error}") from None
        if array.dtype.kind in "OSU" or hasattr(x, "mask"):
            fix = "Pass a tensor, an array or a number."
            raise DTypeError(f"a {type(x).__name__} is not an array of numbers.", fix)
        dtype = dtypes.as_dtype(array.dtype)
        return cls(array.shape, dtype, base64.b64encode(array.astype(dtype, copy=False).tobytes()).decode())

    def array(self) -> Array:
        """Return its elements, read-only."""
        return np.frombuffer(base64.b64decode(self.data), self.dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<{self.shape} {self.dtype} array>"


@dataclass(frozen=True, eq=False, repr=False)
class TensorAttribute(Symbol):
    """Stands for a tensor that was given in an attribute. Such tensors end an op's inputs, in the order of `index`."""

    index: int

    def __repr__(self) -> str:
        return f"<tensor {self.index}>"


@dataclass(frozen=True, eq=False, repr=False)
class SliceLiteral(Symbol):
    """A slice's start, stop and step, or with no `bounds`, an ellipsis."""

    bounds: tuple[object, ...]

    def __repr__(self) -> str:
        return ":".join("" if x is None else repr(x) for x in self.bounds) if self.bounds else "..."


@dataclass(frozen=True, eq=False)
class KeyLiteral(Symbol):
    """A random key, whose bits are a number or a tensor."""

    bits: object


def holds_tensors(x: object) -> bool:
    """Return whether `x` is a job's tensor, or a list or tuple that has one at any depth."""
    return isinstance(x, Overriding) or (isinstance(x, list | tuple) and any(map(holds_tensors, x)))


def frozen(x: Any, tensors: list[Overriding], depth: int = _DEPTH) -> object:
    """Return an option as a symbol can hold it. A job's tensors that are in it are appended to `tensors`."""
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, _PLAIN):
        return x
    if isinstance(x, Overriding):
        tensors.append(x)
        return TensorAttribute(len(tensors) - 1)
    if isinstance(x, list | tuple | range) and depth:
        return tuple(frozen(item, tensors, depth - 1) for item in x)
    if isinstance(x, slice):
        return SliceLiteral(tuple(frozen(bound, tensors) for bound in (x.start, x.stop, x.step)))
    if x is Ellipsis:
        return SliceLiteral(())
    if isinstance(x, Key):
        return KeyLiteral(frozen(x.bits, tensors))
    if isinstance(x, type):
        return dtypes.as_dtype(x)
    if hasattr(x, "__array__"):
        literal = ArrayLiteral.of(x)
        return frozen(literal.array().tolist(), tensors) if literal.array().size <= _OPTION_SIZE else literal
    raise ArgumentTypeError(f"{x!r:.60} cannot be an attribute.", "Use numbers, text, dtypes, arrays and tuples.")


def frozen_data(x: object, tensors: list[Overriding]) -> object:
    """Return `frozen` of an operand, for which arrays and lists of numbers are data."""
    if isinstance(x, (np.generic, *_PLAIN)) or holds_tensors(x) or _holds_symbols(x):
        return frozen(x, tensors)
    return ArrayLiteral.of(x)


def frozen_subscript(key: object, tensors: list[Overriding]) -> tuple[object, ...]:
    """Return `frozen` of an index, in which a list is an array."""

    def entry(x: object) -> object:
        if isinstance(x, list | tuple) and not x:
            return ArrayLiteral.of(np.zeros(0, np.int64))
        return frozen(x, tensors) if isinstance(x, slice | types.EllipsisType) else frozen_data(x, tensors)

    return tuple(map(entry, key if isinstance(key, tuple) else (key,)))


def _holds_symbols(x: object) -> bool:
    return isinstance(x, Symbol) or (isinstance(x, tuple) and any(map(_holds_symbols, x)))


def thawed(x: object, tensors: Sequence[object]) -> object:
    """Return what `frozen` was given, with `tensors` in place of the job's."""
    match x:
        case tuple():
            return tuple(thawed(item, tensors) for item in x)
        case ArrayLiteral():
            return x.array()
        case TensorAttribute():
            return tensors[x.index]
        case SliceLiteral():
            return slice(*(thawed(bound, tensors) for bound in x.bounds)) if x.bounds else ...
        case KeyLiteral():
            return Key(thawed(x.bits, tensors))
    return x


def tensor_count(x: object) -> int:
    """Return how many tensors a frozen attribute refers to: one more than the highest index in it."""
    match x:
        case tuple():
            return max(map(tensor_count, x), default=0)
        case TensorAttribute():
            return x.index + 1
        case SliceLiteral():
            return tensor_count(x.bounds)
        case KeyLiteral():
            return tensor_count(x.bits)
    return 0


def check(name: str, x: object, annotation: object) -> None:
    """Refuse a frozen attribute that its parameter's annotation rules out."""
    if _fits(x, annotation):
        return
    choices = [x for option in alternatives(annotation) if _is_choice(option) for x in typing.get_args(option)]
    if choices and isinstance(x, str):
        raise ArgumentError(f"{name} is {x!r:.60}.", f"Pass one of {', '.join(map(repr, choices))}.")
    raise ArgumentTypeError(f"{name} is {x!r:.60}.", f"It must be {_described(annotation)}.")


def _is_choice(annotation: object) -> bool:
    return typing.get_origin(annotation) is Literal


def _is_sequence(annotation: object) -> bool:
    return typing.get_origin(annotation) in (tuple, list, collections.abc.Sequence, collections.abc.Iterable)


# The classes that an annotation can name, what each accepts, and its description.
_CLASSES: dict[object, tuple[Callable[[object], bool], str]] = {
    type(None): (lambda x: x is None, "None"),
    bool: (lambda x: isinstance(x, bool), "a bool"),
    int: (lambda x: isinstance(x, int | TensorAttribute) and not isinstance(x, bool), "an integer"),
    float: (lambda x: isinstance(x, int | float | TensorAttribute), "a number"),
    complex: (lambda x: isinstance(x, int | float | complex | TensorAttribute), "a number"),
    str: (lambda x: isinstance(x, str), "text"),
    Key: (lambda x: isinstance(x, KeyLiteral), "a key, such as nk.random.key(seed)"),
    SBP: (lambda x: isinstance(x, SBP), "an SBP"),
}


def _fits(x: object, annotation: object) -> bool:
    """What is not understood of an annotation accepts anything, and is left to the function's own checks."""
    options = alternatives(annotation)
    if len(options) > 1:
        return any(_fits(x, option) for option in options)
    if _is_choice(annotation):
        return x in typing.get_args(annotation)
    if _is_sequence(annotation):
        if not isinstance(x, tuple):
            return isinstance(x, ArrayLiteral)
        kinds = [kind for kind in typing.get_args(annotation) if kind is not Ellipsis]
        if len(kinds) > 1:
            return len(x) == len(kinds) and all(map(_fits, x, kinds))
        return all(_fits(item, kind) for item in x for kind in kinds)
    return not isinstance(annotation, type) or annotation not in _CLASSES or _CLASSES[annotation][0](x)


def _described(annotation: object) -> str:
    def one(option: Any) -> str:
        if _is_choice(option):
            return " or ".join(map(repr, typing.get_args(option)))
        if _is_sequence(option):
            return f"a sequence, each of which is {_described(typing.get_args(option)[0])}"
        return _CLASSES[option][1]

    return ", or ".join(dict.fromkeys(map(one, alternatives(annotation))))
