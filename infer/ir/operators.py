"""The attributes, operators and methods that a graph's values and users' tensors share.

The operators and methods are composites, which are themselves written with them. So this module only states their
types, and `functions.methods` supplies them.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast

from nkern.infer.arguments import Axes, Shape
from nkern.infer.dtypes import DType, DTypeLike
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBP
from nkern.infer.layout.spec import TensorSpec

_Self = TypeVar("_Self")


class _Unary(Protocol):
    def __get__(self, instance: _Self, owner: object = None, /) -> Callable[[], _Self]: ...


class _Binary(Protocol):
    def __get__(self, instance: _Self, owner: object = None, /) -> Callable[[Any], _Self]: ...


class Described:
    """What a `spec` says of a tensor."""

    __slots__ = ()

    spec: TensorSpec

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements in the whole tensor."""
        return self.spec.size

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of the whole tensor's elements."""
        return self.size * self.dtype.itemsize

    @property
    def placement(self) -> Placement:
        """The devices and ranks that hold the tensor."""
        return self.spec.placement

    device = placement

    @property
    def sbp(self) -> tuple[SBP, ...]:
        """How the tensor is laid out along each mesh axis: split `S(axis)`, broadcast `B` or partial sum `P`.

        >>> x = nk.ones((6, 3), sbp=nk.S(0))
        >>> x.T.sbp, x.sum(axis=1).sbp, x.sum(axis=0).sbp
        ((S(1),), (S(0),), (P,))
        """
        return self.spec.sbp


class Operators(Described):
    """A subclass supplies `spec`, and `_call` to apply a function of values."""

    __slots__ = ()
    # Makes NumPy's operators defer to ours.
    __array_ufunc__ = None

    def _call(self, name: str, function: Callable[..., Any], operands: Sequence[Any], *static: Any) -> Any:
        raise NotImplementedError

    if TYPE_CHECKING:
        _binary = cast(_Binary, ...)
        __neg__ = __pos__ = __abs__ = __invert__ = cast(_Unary, ...)
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]

        @property
        def T(self) -> Self: ...
        @property
        def mT(self) -> Self: ...
        def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self: ...
        def reshape(self, *shape: Any) -> Self: ...
        def transpose(self, *axes: Any) -> Self: ...
        def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self: ...
        def mean(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self: ...
        def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self: ...
        def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self: ...
        def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Self: ...
        def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Self: ...
