"""The tensor that users hold. This supplies the class in `tensor_data` with its methods."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.exceptions import ComplexWarning

from nkern.infer import dtypes, overrides
from nkern.infer.arguments import Shape, ShapeLike, as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, Error, trimmed, warn
from nkern.infer.functions import arithmetic, relayout, shapes
from nkern.infer.functions.methods import operator_function
from nkern.infer.functions.subscripts import plain_template
from nkern.infer.ir.operators import Operators
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.targets import Target, sorted_targets
from nkern.infer.primitives import elementwise
from nkern.infer.tracebacks import trim
from nkern.runtime import dispatch, views
from nkern.runtime.direct import calls as direct_calls
from nkern.runtime.direct import indexing, operators, tensors, writing
from nkern.runtime.direct.tensors import REFUSED
from nkern.runtime.listening import unreported
from nkern.runtime.methods import resizing, subscripts, view_functions, writes
from nkern.runtime.methods.attributes import Attributes
from nkern.runtime.methods.reading import Reading
from nkern.runtime.namespace_methods import numpy_namespace
from nkern.runtime.native_hook import MISSED
from nkern.runtime.tensor_data import Tensor, View, supply
from nkern.runtime.tracing import active

__all__ = ["Tensor"]


# An operator never leaves one of these to that operand's own method.
_PLAIN = (Tensor, float, int, complex)
_power = vars(Operators)["__pow__"]


def _in_place(symbol: str, name: str) -> Callable[[Tensor, Any], Tensor]:
    binary = operator_function(name)
    rebound: Callable[[Tensor, Any], Tensor] = getattr(operator, f"__{symbol}__")

    def method(self: Tensor, other: Any) -> Tensor:
        if overrides.active and isinstance(other, overrides.Overriding):
            return NotImplemented  # type: ignore[no-any-return]
        if isinstance(self._shard, np.generic) and type(other) in _PLAIN and active.get() is None:
            return rebound(self, other)
        if self._root is None and not self.shape and views.is_rebound(self):
            return self**other if name == "pow" else dispatch.call(name, binary, (self, other))
        may_be_direct = self._direct != REFUSED and active.get() is None
        if may_be_direct and writing.write(direct_calls.update, name, binary, self, other):
            return self
        try:
            writes.update(name, arithmetic.in_place, self, (other,), binary)
        except Error as error:
            trim(error)
            raise
        return self

    return method


def _operator(symbol: str, name: str, is_reflected: bool = False) -> Any:
    """Return an operator that tries a direct call, and then a native one. `dispatch.call` would add a third."""
    function = operator_function(name)
    method = getattr(Operators, f"__r{symbol}__" if is_reflected else f"__{symbol}__")

    def planned(self: Tensor, other: object) -> object:
        result = dispatch.eager_cache.shortcut(function, (other, self) if is_reflected else (self, other), (), None)
        return general(self, other) if result is MISSED else result

    def general(self: Tensor, other: object) -> object:
        if type(other) in _PLAIN:
            return dispatch.call(name, function, (other, self) if is_reflected else (self, other))
        # A list times an integer scalar is that list repeated.
        if name == "multiply" and type(other) in (list, tuple) and self._is_scalar and self.dtype in dtypes.INTEGERS:
            return NotImplemented
        if type(other).__module__.startswith("scipy.sparse."):
            # It would take a tensor neither for a number nor for an array.
            array = np.asarray(self)[()]
            return getattr(operator, f"__{symbol}__")(*((other, array) if is_reflected else (array, other)))
        return method(self, other)

    return operators.binary(symbol, function, general, planned, dispatch.compiled, is_reflected)


class _Computing(Tensor):
    """The methods that make or change tensors."""

    __slots__ = ()

    # A method that only passed its arguments on would add a sixth to the time of a small call.
    _call = staticmethod(dispatch.call)

    def _describe(self) -> TensorSpec:
        return tensors.describe(self)

    def _find_view(self) -> View | None:
        return tensors.find_view(self)

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor. As in NumPy, it can be set."""
        spec = self._spec
        return tensors.outline(self).shape if spec is None else spec.shape

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        resizing.set_shape(self, shape)

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        spec = self._spec
        return tensors.outline(self).dtype if spec is None else spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements in the whole tensor."""
        spec = self._spec
        return tensors.outline(self).size if spec is None else spec.size

    def _refresh(self) -> None:
        writes.refresh(self)

    def _write_to_base(self, value: Tensor) -> None:
        writes.assign(self, (), value)

    def to(
        self,
        *targets: Target,
        placement: Placement | str | None = None,
        sbp: SBPLike | None = None,
        dtype: dtypes.DTypeLike | None = None,
    ) -> Tensor:
        """Return a new tensor on another placement, SBP or dtype. The ranks of both placements must all call it.

        Pass any of the three, by keyword or in any order.
        "cpu" or "cuda" stands for the tensor's own ranks on that device.

        >>> x = nk.arange(4, sbp=nk.S(0))
        >>> x.to(nk.B).local()  # an all-gather, after which every rank holds it all
        array([0, 1, 2, 3])
        >>> x.to(nk.float32).dtype
        dtype('float32')
        """
        try:
            if targets:
                placement, sbp, dtype = sorted_targets(targets, placement, sbp, dtype)
            if dtype is not None:
                converted = views.of_kind(dispatch.call("to", relayout.cast, (self,), dtype), self)
                return converted if placement is None and sbp is None else converted.to(placement=placement, sbp=sbp)
            placement = self.placement.on(placement) if isinstance(placement, str) else placement
            if not self.spec.shape and sbp is not None and self.spec.moved(placement, sbp).pending:
                return dispatch.call("to", relayout.left_pending, (self,), placement, sbp)
            return views.of_kind(dispatch.call("to", relayout.moved_by_user, (self,), placement, sbp), self)
        except Error as error:
            trim(error)
            raise

    def to_device(self, device: Placement, /, stream: None = None) -> Tensor:
        """The array API standard's name for `to(placement=device)`."""
        if stream is not None:
            raise ArgumentError("it takes no stream.", "Make CuPy's stream current instead.")
        return self if device is self.placement else self.to(placement=device)

    def __setitem__(self, key: Any, value: Any) -> None:
        try:
            if type(key) is int and type(value) is Tensor and (value._root is not None or value._known_view):
                subscripts.refuse_shuffling(self, key, value, sys._getframe(1))
            may_be_direct = self._direct != REFUSED and active.get() is None
            if may_be_direct and writing.write(indexing.assign, self, key, value):
                return
            if isinstance(value, Tensor) and value.dtype.kind == "c" and self.dtype.kind not in "bc":
                warn("assigning complex numbers to real ones drops the imaginary parts.", ComplexWarning)
                value = value.real
            if self._shard is None and type(value) in (Tensor, int, float) and plain_template(key) is not None:
                unreported(subscripts.assign, self, key, value)
            else:
                subscripts.assign(self, key, value)
        except Error as error:
            trim(error)
            raise

    def fill(self, value: Any) -> None:
        """Set every element to one value. As in NumPy, a scalar stays as it is."""
        if self.ndim or not views.is_rebound(self):
            self[...] = value

    @trimmed
    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool = True, descending: bool = False) -> None:
        """Make this tensor what `np.sort` returns."""
        self[...] = numpy_namespace().sort(self, as_int(axis, "an axis"), kind, descending=descending)

    def copy(self, order: str = "C") -> Tensor:
        """Return a new tensor with the same values and layout, which by default is row-major."""
        if order != "C":
            return numpy_namespace().copy(self, order)  # type: ignore[no-any-return]
        return views.of_kind(dispatch.call("Tensor.copy", arithmetic.positive, (self,)), self)

    def flatten(self, order: str = "C") -> Tensor:
        """Return a copy of the elements along one axis."""
        return view_functions.flattened(self if order == "C" else self.ravel(order))

    def astype(self, dtype: Any, *, copy: bool = True, **options: Any) -> Self:
        """See `nk.astype`. It also takes NumPy's `order` and `casting`. For `str` or `object` it gives an array."""
        if options:
            return self._converted(dtype, copy, **options)  # type: ignore[no-any-return, attr-defined]
        try:
            result = Operators.astype(self, dtype, copy=copy)
        except Error as error:
            if dtype in (str, object) and active.get() is None:
                return numpy_namespace().astype(self, dtype)  # type: ignore[no-any-return]
            trim(error)
            raise
        return self if result is self else views.of_kind(result, self)  # type: ignore[return-value]

    def conj(self) -> Tensor:
        """Return the complex conjugate. As in NumPy, a real tensor gives itself."""
        return dispatch.call("conj", elementwise.conj, (self,)) if dtypes.is_complex(self.dtype) else self

    conjugate = conj

    def reshape(self, *shape: Any, **options: Any) -> Self:
        """Return the same elements in another shape, given as one tuple or as its extents. One may be -1.

        It also takes NumPy's `order` and `copy`.
        """
        if options:
            return numpy_namespace().reshape(self, shape[0] if len(shape) == 1 else shape, **options)  # type: ignore[no-any-return]
        try:
            return view_functions.reshaped("reshape", shapes.reshape, self, shape[0] if len(shape) == 1 else shape)  # type: ignore[return-value]
        except Error as error:
            trim(error)
            raise

    def transpose(self, *axes: Any) -> Self:
        """Return a view with its axes permuted, or reversed if none are given."""
        order = axes[0] if len(axes) == 1 else axes or None
        try:
            return view_functions.permuted("transpose", shapes.permuted_order, self, order)  # type: ignore[return-value]
        except Error as error:
            trim(error)
            raise

    @property
    def T(self) -> Self:
        """The view with its axes reversed."""
        return view_functions.permuted("T", shapes.permuted_order, self, None)  # type: ignore[return-value]

    @property
    def mT(self) -> Self:
        """The view with its last two axes swapped."""
        try:
            return view_functions.permuted("mT", shapes.swapped_order, self, -1, -2)  # type: ignore[return-value]
        except Error as error:
            trim(error)
            raise

    @property
    def real(self) -> Tensor:
        """The view of the real parts."""
        return view_functions.part("real", self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        """The view of the imaginary parts. Those of a real tensor are new zeros."""
        return view_functions.part("imag", self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if not dtypes.is_complex(self.dtype):
            raise DTypeError(f"a {self.dtype} tensor has no imaginary part to set.")
        self.imag[...] = value

    @property
    def flat(self) -> subscripts.Flat:
        """The elements in row-major order, to index, assign and iterate over."""
        return subscripts.Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    def __getitem__(self, key: Any) -> Self:
        result = None if self._direct == REFUSED else indexing.get(self, key)
        if result is not None:
            return result  # type: ignore[return-value]
        if overrides.active and (override := overrides.find((key,), {})):
            return override("index", (self, key), {})  # type: ignore[no-any-return]
        try:
            if self._shard is None and plain_template(key) is not None:
                return unreported(subscripts.get, self, key)  # type: ignore[return-value]
            return subscripts.get(self, key)  # type: ignore[return-value]
        except Error as error:
            trim(error)
            raise

    __iadd__ = _in_place("add", "add")
    __isub__ = _in_place("sub", "subtract")
    __imul__ = _in_place("mul", "multiply")
    __itruediv__ = _in_place("truediv", "divide")
    __ifloordiv__ = _in_place("floordiv", "floor_divide")
    __imod__ = _in_place("mod", "remainder")
    __ipow__ = _in_place("pow", "pow")
    __imatmul__ = _in_place("matmul", "matmul")
    __iand__ = _in_place("and", "bitwise_and")
    __ior__ = _in_place("or", "bitwise_or")
    __ixor__ = _in_place("xor", "bitwise_xor")
    __ilshift__ = _in_place("lshift", "bitwise_left_shift")
    __irshift__ = _in_place("rshift", "bitwise_right_shift")

    def __pow__(self, exponent: Any) -> Any:
        array = tensors.elements(self) if self._direct != REFUSED and type(exponent) is int and exponent == 2 else None
        if array is not None and array.dtype.kind in "fc":
            return self * self
        try:
            return _power(self, exponent)
        except Error as error:
            trim(error)
            raise

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("a 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __copy__(self) -> Tensor:
        return views.of_kind(dispatch.call("copy", arithmetic.positive, (self,)), self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()


supply(_Computing)
supply(Reading)
supply(Attributes)

for _symbol, _name in (operators.BINARY | operators.COMPARISONS).items():
    setattr(Tensor, f"__{_symbol}__", _operator(_symbol, _name))
for _symbol, _name in operators.BINARY.items():
    setattr(Tensor, f"__r{_symbol}__", _operator(_symbol, _name, is_reflected=True))
for _symbol in operators.UNARY:
    setattr(Tensor, f"__{_symbol}__", operators.unary(_symbol, getattr(Operators, f"__{_symbol}__")))
for _name, (_convert, _kinds) in operators.CONVERSIONS.items():
    setattr(Tensor, _name, operators.conversion(_convert, _kinds, getattr(Tensor, _name)))
