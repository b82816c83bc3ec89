"""What `x[mask]` gives under `jit`, where the number of selected elements is not known.

It keeps all the elements beside the mask. So it can be computed on, reduced, and assigned through the same mask.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_axes
from nkern.infer.dtypes import DType
from nkern.infer.errors import TracingError, user_line
from nkern.infer.functions import arithmetic, masking, reductions, shapes, subscripts
from nkern.infer.functions.registry import Composite
from nkern.infer.primitives.elementwise import ScalarFunction
from nkern.runtime import dispatch
from nkern.runtime.methods import writes
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import current_trace

_ELEMENTWISE = {*arithmetic.ELEMENTWISE, "where", "isclose", "nan_to_num", "astype", "copy", "Tensor.copy"}
_ELEMENTWISE |= {"zeros_like", "ones_like", "empty_like", "full_like", "sinc", "i0"}
_WHOLE = slice(None)
_FIX = (
    "Under jit it can be computed on element by element, reduced, and assigned through the same mask. "
    "Count with mask.sum(), keep the shape with nk.where(mask, x, other), or select outside jit."
)


def select(x: Tensor, mask: Tensor, template: subscripts.Template) -> "Masked":
    """Return `x[key]`, from the key's template and its one mask."""
    # A later write to the mask must not change what has been selected.
    mask = Tensor._tracing(current_trace().value(mask))
    whole = dispatch.call("select", masking.opened, (x, mask), template)
    return Masked._of(whole, mask, len(subscripts.select(x.shape, template).around[1]), user_line())


def nonzero(x: Tensor) -> tuple["Masked", ...]:
    """Return the positions of the true elements, along each axis."""
    mask = x.astype(dtypes.bool_)
    found = []
    for axis, whole in enumerate(dispatch.call_many("nonzero", masking.positions, (mask,))):
        found.append(Masked._of(whole, mask, 0, user_line()))
        found[-1]._as_found = (axis, id(current_trace().value(whole)))
    return tuple(found)


def is_in(key: object) -> bool:
    """Return whether a key has a selection."""
    return Masked in map(type, key) if type(key) is tuple else type(key) is Masked


def with_mask(x: Tensor, key: object) -> object:
    """Return a key with a mask in place of the positions that `nonzero` gave for it."""
    items = key if type(key) is tuple else (key,)
    at = list(map(type, items)).index(Masked)
    if any(item is None or item is Ellipsis for item in items[:at]):
        return key
    mask = items[at]._mask
    run = items[at : at + mask.ndim]
    are_positions = [type(item) is Masked and item._is_position(mask, axis) for axis, item in enumerate(run)]
    if sum(are_positions) < mask.ndim or x.shape[at : at + mask.ndim] != mask.shape:
        return key
    return (*items[:at], mask, *items[at + mask.ndim :])


def at_positions(x: Tensor, key: object) -> "Masked | None":
    """Return `x[key]`, if the key is made of selections."""
    items = key if type(key) is tuple else (key,)
    if set(map(type, items)) != {Masked}:
        return None
    first = items[0]
    if any(item.dtype not in dtypes.INTEGERS for item in items):
        first._refuse("using it as a mask")
    wholes = [first._aligned(item, "indexing") for item in items]
    positions = [dispatch.call("select", masking.hidden, (each, first._mask), first._after, False) for each in wholes]
    after = first._after + x.ndim - len(items)
    chosen = dispatch.call("select", masking.hidden, (x[tuple(positions)], first._mask), after)
    return Masked._of(chosen, first._mask, after, first._line)


def assign(x: Tensor, mask: object, template: subscripts.Template, value: "Masked") -> None:
    """Carry out `x[key] = value`, from the key's template and its mask, if it has just one."""
    if not isinstance(mask, Tensor) or not value._has_mask(mask):
        value._refuse("assigning it through another key")
    writes.update("assign", masking.assigned, x, (value._whole_of, mask), template, value._after)


def _in_place(name: str) -> Callable[["Masked", object], "Masked"]:
    apply = getattr(operator, name)

    def method(self: "Masked", other: object) -> "Masked":
        apply(self._whole_of, self._aligned(other, name))
        return self

    return method


class Masked(Tensor):
    """A selection that is being traced. It has no spec, so whatever needs its shape raises."""

    __slots__ = ("_after", "_as_found", "_line", "_mask", "_whole_of")

    # All the elements, with the mask's axes in place of the selection's one, and how many axes follow those.
    _whole_of: Tensor
    _after: int
    _mask: Tensor
    _line: str
    # If `nonzero` gave it: for which axis, and the id of its value then.
    _as_found: tuple[int, int] | None

    @classmethod
    def _of(cls, whole: Tensor, mask: Tensor, after: int, line: str) -> "Masked":
        x = object.__new__(cls)
        x._whole_of, x._mask, x._after, x._line = whole, mask, after, line
        x._fingerprint = x._direct = 0
        x._spec = x._key = x._shard = x._known_view = x._views = x._root = x._path = x._shape_varies = None
        x._as_found = x._reduced_copy = x._value = x._spent = x._origin = None
        return x

    def _like(self, whole: Tensor, after: int | None = None) -> "Masked":
        return self._of(whole, self._mask, self._after if after is None else after, self._line)

    def _refuse(self, use: str = "this") -> NoReturn:
        cause = f"the mask at {self._line} gives a shape that depends on the data, and {use} needs that shape."
        error = TracingError(cause, _FIX)
        error.locate("index")
        raise error

    def _describe(self) -> NoReturn:
        self._refuse()

    _find_view = _refresh = _describe

    @property
    def shape(self) -> Shape:
        self._refuse()

    @property
    def size(self) -> int:
        self._refuse()

    @property
    def ndim(self) -> int:
        return self._whole_of.ndim - self._mask.ndim + 1

    @property
    def dtype(self) -> DType:
        return self._whole_of.dtype

    @property
    def _is_scalar(self) -> bool:
        return False

    @property
    def _axis(self) -> int:
        """The axis whose length is not known."""
        return self.ndim - self._after - 1

    def __repr__(self) -> str:
        return f"Tensor(<traced, selected by the mask at {self._line}>, dtype={self.dtype})"

    def __str__(self) -> str:
        return repr(self)

    def copy(self, order: str = "C") -> Tensor:
        return self._like(self._whole_of.copy())

    __copy__ = copy

    def astype(self, dtype: Any, *, copy: bool = True, **options: Any) -> "Masked":
        return self._like(self._whole_of.astype(dtype, copy=copy, **options))

    @property
    def real(self) -> Tensor:
        return self._like(self._whole_of.real)

    @real.setter
    def real(self, value: Any) -> None:
        self._whole_of.real = self._aligned(value, "assigning")

    @property
    def imag(self) -> Tensor:
        return self._like(self._whole_of.imag)

    @imag.setter
    def imag(self, value: Any) -> None:
        self._whole_of.imag = self._aligned(value, "assigning")

    def _has_mask(self, mask: Tensor) -> bool:
        trace = current_trace()
        return masking.are_equal(trace.value(self._mask), trace.value(mask))

    def _aligned(self, x: Any, name: str) -> Any:
        """Return another operand of an elementwise call as one that can meet all the elements."""
        if isinstance(x, Masked):
            if x._after != self._after or not (x._mask is self._mask or self._has_mask(x._mask)):
                self._refuse(f"{name} with another selection")
            # What is left out could be a negative exponent of integers.
            return self._hidden(x._whole_of) if "pow" in name else x._whole_of
        if not isinstance(x, Tensor | np.ndarray | list | tuple):
            return x
        x = dispatch.as_operand(x)
        at = x.ndim - self._after - 1
        if at >= 0 and x.shape[at] != 1:
            self._refuse(f"{name} with shape {x.shape}")
        if at >= 0:
            x = x.reshape(x.shape[:at] + (1,) * self._mask.ndim + x.shape[at + 1 :])
        return self._hidden(x) if isinstance(x, Tensor) and dtypes.is_inexact(x.dtype) else x

    def _hidden(self, x: Tensor) -> Tensor:
        return dispatch.call("select", masking.hidden, (x, self._mask), self._after)

    def _take_call(
        self, name: str, function: Composite, operands: Sequence[Any], options: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        """Trace a call of which it is an operand."""
        module = str(getattr(function, "__module__", ""))
        is_ours = isinstance(function, ScalarFunction) or hasattr(function, "declaration")
        if not (is_ours or module.startswith(("nkern.infer.", "nkern.numpy"))):
            self._refuse(name)
        ufunc = getattr(np, name, None)
        if name in _ELEMENTWISE or (isinstance(ufunc, np.ufunc) and ufunc.signature is None):
            wholes = [self._aligned(x, name) for x in operands]
            return tuple(map(self._like, dispatch.call_many(name, function, wholes, *options)))
        if name in masking.REDUCTIONS and len(operands) == 1:
            return (self._reduced(name, function, options),)
        if name in ("matmul", "dot") and len(operands) == 2:
            return (self._product(name, *operands),)
        self._refuse(name)

    def _reduced(self, name: str, function: Composite, options: tuple[Any, ...]) -> Tensor:
        names = [x.name for x in function.declaration.options]  # type: ignore[attr-defined]
        given = dict(zip(names, options, strict=True))
        axes = as_axes(given["axis"], self.ndim)
        count = self._mask.ndim
        others = [axis if axis < self._axis else axis + count - 1 for axis in axes if axis != self._axis]
        if self._axis not in axes:
            whole = dispatch.call(name, function, (self._whole_of,), *(given | {"axis": tuple(others)}).values())
            lost = 0 if given["keepdims"] else sum(axis > self._axis for axis in axes)
            return self._like(whole, self._after - lost)
        if given.get("ord") is not None:
            self._refuse("a norm of another order")
        correction = reductions.correction_or_ddof(given.get("correction", 0), given.get("ddof", 0))
        every = (*others, *range(self._axis, self._axis + count))
        operands = (self._whole_of, self._mask)
        kept = dispatch.call(name, masking.reduced, operands, name, self._after, every, given.get("dtype"), correction)
        shape = kept.shape[: self._axis] + kept.shape[self._axis + count - 1 :]
        if not given["keepdims"]:
            shape = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
        return dispatch.call("reshape", shapes.reshape, (kept,), shape)

    def _product(self, name: str, a: Any, b: Any) -> Tensor:
        """Return the dot product of two selections, or a selection of rows times a matrix."""
        if isinstance(a, Masked) and isinstance(b, Masked) and a.ndim == b.ndim == 1:
            terms: Tensor = a * b
            return terms.sum(dtype=terms.dtype)
        b = None if isinstance(b, Masked) else dispatch.as_operand(b)
        if b is None or not self._after or b.ndim not in (1, 2):
            self._refuse(name)
        return self._like(self._hidden(self._whole_of) @ b, self._after + b.ndim - 2)

    def _widened(self, key: Any) -> tuple[tuple[Any, ...], int]:
        """Return a key that takes the unknown axis whole as one for all the elements, and the axes after the mask's."""
        items = list(key) if isinstance(key, tuple) else [key]
        if any(isinstance(item, Masked) for item in items):
            self._refuse("indexing it by a selection")
        _, arrays = subscripts.separate(tuple(items), dispatch.as_operand)
        if any(x.dtype == dtypes.bool_ for x in arrays):
            self._refuse("indexing it by a mask")
        used = sum(item is not None and item is not Ellipsis for item in items)
        gap = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
        items[gap : gap + 1] = [_WHOLE] * (self.ndim - used)
        at = [at for at, item in enumerate(items) if item is not None][self._axis]
        if subscripts.plain_template(items[at]) != ((None, None, None),):
            self._refuse("indexing along the mask's axis")
        wide = (*items[:at], *[_WHOLE] * self._mask.ndim, *items[at + 1 :])
        selection = subscripts.select(self._whole_of.shape, subscripts.separate(wide, dispatch.as_operand)[0])
        later = sum(item is None or isinstance(item, slice) for item in items[at + 1 :])
        # The axes of any index arrays go either before the mask's or after them.
        are_later = selection.place > len(selection.shape) - len(selection.axes) - later - self._mask.ndim
        return wide, later + (max(x.ndim for x in arrays) if arrays and are_later else 0)

    def __getitem__(self, key: Any) -> "Masked":
        wide, after = self._widened(key)
        return self._like(self._whole_of[wide], after)

    def __setitem__(self, key: Any, value: Any) -> None:
        wide, after = self._widened(key)
        self._whole_of[wide] = self._like(self._whole_of, after)._aligned(value, "assigning")

    def _is_position(self, mask: Tensor, axis: int) -> bool:
        """Return whether it is still what `nonzero` of a mask gave for an axis."""
        return self._mask is mask and self._as_found == (axis, id(current_trace().value(self._whole_of)))

    __iadd__ = _in_place("iadd")
    __isub__ = _in_place("isub")
    __imul__ = _in_place("imul")
    __itruediv__ = _in_place("itruediv")
    __ifloordiv__ = _in_place("ifloordiv")
    __imod__ = _in_place("imod")
    __iand__ = _in_place("iand")
    __ior__ = _in_place("ior")
    __ixor__ = _in_place("ixor")
    __ilshift__ = _in_place("ilshift")
    __irshift__ = _in_place("irshift")
    __ipow__ = _in_place("ipow")
