"""The tensor that users hold: a spec and this rank's shard, or under `jit` a value of the job being traced."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

from nkern.arrays import memory
from nkern.arrays.devices import AnyArray, gpu, public
from nkern.arrays.transfers import to_host
from nkern.comm.errors import Failure
from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.dtypes import Array
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    PlacementError,
    RangeError,
    ShapeError,
    SpentError,
    TracingError,
    user_line,
)
from nkern.infer.functions import arithmetic, reductions, shapes, view_chains
from nkern.infer.ir.graph import Value
from nkern.infer.ir.operators import Operators
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B, SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import elementwise, scalar_ops
from nkern.runtime import faults, interrupts, tape, world
from nkern.runtime.methods import Methods

if TYPE_CHECKING:
    import weakref

    from nkern.infer.layout.diagram import Layout


class View(NamedTuple):
    """What a tensor is a view of. With no `base` it is a 0-d array, or only has a view's strides.

    Attributes:
        indices: the scalars that say where the `Pick` steps of its chain are.
    """

    base: "Tensor | None"
    chain: view_chains.Chain
    indices: "tuple[Tensor, ...]" = ()


ARRAY_0D = View(None, view_chains.whole(()))


@functools.lru_cache(maxsize=1024)
def key_with(key: Hashable, form: Hashable) -> Hashable:
    """Return the key of a tensor whose chain has a form. Native code tells keys by their addresses, so each is kept."""
    return (key, form) if form else key


def _in_place(name: str, function: Callable[..., Value] | None = None) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        binary = function or getattr(scalar_ops, name)
        if not self.spec.shape and views.is_rebound(self):
            return self**other if name == "pow" else dispatch.call(name, binary, (self, other))
        views.update(name, arithmetic.in_place, self, (other,), binary)
        return self

    return method


def _operator(name: str, method: Any, is_reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    """Return an operator that tries the native call first. Going through `dispatch.call` would add a third."""
    function = reductions.matmul if name == "matmul" else getattr(scalar_ops, name)

    def operator(self: "Tensor", other: Any) -> "Tensor":
        result = dispatch.eager_cache.shortcut(function, (other, self) if is_reflected else (self, other), (), None)
        if result is not NotImplemented:
            return result  # type: ignore[no-any-return]
        # A list times an integer scalar is that list repeated.
        if name == "multiply" and type(other) in (list, tuple) and self._is_scalar and self.dtype in dtypes.INTEGERS:
            return NotImplemented  # type: ignore[no-any-return]
        return method(self, other)  # type: ignore[no-any-return]

    return operator


class Tensor(Methods, Operators):  # type: ignore[misc]
    """An array whose elements lie across the ranks of a placement. Make one with `nk.asarray` or `nk.from_local`.

    Slices, transposes and reshapes are views where NumPy's are, and a 0-d result is a scalar where NumPy's is.
    """

    __slots__ = (
        "__weakref__",
        "_fingerprint",
        "_key",
        "_origin",
        "_shard",
        "_spent",
        "_twin",
        "_value",
        "_view",
        "_views",
        "spec",
    )

    # How it was made, or the fault that it has in place of values.
    _fingerprint: Any
    # What it is a view of, and those of its own views that are up to date.
    _view: View | None
    _views: "list[weakref.ref[Tensor]] | None"

    def __init__(self, *_: Any, **__: Any) -> None:
        raise ArgumentTypeError("a Tensor is not made directly.", "Use nk.asarray, nk.from_local or nk.zeros.")

    @classmethod
    def _holding(cls, spec: TensorSpec, shard: AnyArray | None, fingerprint: Any = 0) -> "Tensor":
        tensor = object.__new__(cls)
        tensor._view = tensor._views = None
        tensor._fingerprint = fingerprint
        tensor._hold(spec, shard)
        return tensor

    @classmethod
    def _new(cls, spec: TensorSpec, shard: AnyArray | None, fingerprint: Any) -> "Tensor":
        """`_holding` for data from outside, which is an array even if it is 0-d."""
        return views.as_array(cls._holding(spec, shard, fingerprint))

    @classmethod
    def _holding_each(
        cls, specs: Sequence[TensorSpec], shards: Sequence[AnyArray | None], fingerprints: Sequence[object]
    ) -> list["Tensor"]:
        """`_holding` for shards that are all row-major, without a call for each."""
        tensors: list[Tensor] = []
        for at, spec in enumerate(specs):
            x = object.__new__(cls)
            x.spec = x._key = spec
            x._shard = shards[at]
            x._fingerprint = fingerprints[at]
            x._twin = x._value = x._spent = x._origin = x._view = x._views = None
            tensors.append(x)
        return tensors

    @classmethod
    def _tracing(cls, value: Value) -> "Tensor":
        tensor = cls._holding(value.spec, None)
        tensor._value, tensor._key = value, None
        return tensor

    def _hold(self, spec: TensorSpec, shard: AnyArray | None, twin: "Tensor | None" = None) -> None:
        """Set the contents. A pending tensor's `twin` is itself once reduced, which is then not done again."""
        # All that a plan assumes of the tensor. None for one that no plan may take.
        key: Any = spec
        if twin is not None or not (shard is None or shard.flags.c_contiguous):
            key = (spec, None if shard is None else shard.strides, twin._key if twin is not None else None)
        if self._view is not None:
            key = key_with(key, self._view.chain.form)
        # Freeing anything may let another thread run, so the key and the shard that it describes change first.
        self._key: Any = key
        self._shard, self.spec, self._twin = shard, spec, twin
        self._value: Value | None = None
        self._spent: str | None = None
        # The call that made it, while an eager gradient is being taken.
        self._origin: Any = None

    @staticmethod
    def _spend(tensors: Iterable["Tensor"], how: str) -> None:
        reason, tensors = f"{how} at {user_line()}", list(tensors)
        interrupts.note_spent(tensors)
        for x in tensors:
            x._spent = reason
            x._key = x._shard = x._twin = x._origin = None

    @property
    def _base(self) -> "Tensor":
        """The tensor that holds its elements, which may be itself."""
        view = self._view
        return self if view is None or view.base is None else view.base

    @property
    def _chain(self) -> view_chains.Chain:
        return view_chains.whole(self.spec.shape) if self._view is None else self._view.chain

    @property
    def _indices(self) -> "tuple[Tensor, ...]":
        return () if self._view is None else self._view.indices

    def _overlaps(self, other: "Tensor") -> bool:
        """Return whether a write to one could change the other."""
        return self._base is other._base and self._chain.overlaps(other._chain)

    def _expire_views(self) -> None:
        """Put its views out of date, since it is about to change."""
        watched, self._views = self._views, None
        for each in watched or ():
            if (x := each()) is not None:
                x._key = x._shard = x._twin = x._value = x._origin = None

    @property
    def _is_out_of_date(self) -> bool:
        return self._key is None and self._value is None and not self._spent

    def _bring_up_to_date(self) -> None:
        if self._is_out_of_date:
            views.refresh(self)

    @property
    def _is_scalar(self) -> bool:
        return self._view is None and not self.spec.shape

    def _check_usable(self) -> None:
        """Raise unless it can be an operand. A view is brought up to date, which may be a collective."""
        if self._key is not None:
            return
        self._bring_up_to_date()
        if self._spent:
            raise SpentError(f"this tensor was {self._spent}.", "Use the call's result in its place.")
        if self._value is not None:
            raise TracingError(
                "a traced tensor has leaked out of its jit call.", "Return it from the function instead."
            )

    def to(self, placement: Placement | str | None = None, sbp: SBPLike | None = None) -> "Tensor":
        """Return the same values on another placement or SBP. The ranks of both placements must all call it.

        "cpu" or "cuda" stands for the tensor's own ranks on that device.
        """
        placement = self.placement.on(placement) if isinstance(placement, str) else placement
        if not self.spec.shape and sbp is not None and self.spec.moved(placement, sbp).pending:
            return dispatch.call("to", arithmetic.left_pending, (self,), placement, sbp)
        return views.of_kind(dispatch.call("to", arithmetic.moved_by_user, (self,), placement, sbp), self)

    def to_device(self, device: Placement, /, stream: None = None) -> "Tensor":
        """The array API standard's name for `to(placement=device)`."""
        if stream is not None:
            raise ArgumentError("it takes no stream.", "Make CuPy's stream current instead.")
        return self if device is self.placement else self.to(device)

    def tolist(self) -> Any:
        """Return `numpy()` as nested lists."""
        return self.numpy().tolist()

    def local(self) -> Array:
        """Return this rank's shard, or for a pending tensor its addend, read-only and not copied.

        On "cuda" it is a CuPy array. CuPy has no read-only ones, so take care not to write to it.
        """
        if self._is_out_of_date and not dispatch.is_tracing():
            views.refresh_alone(self)
        self._check_readable()
        self._check_constant()
        self._check_sound()
        assert self._shard is not None
        return cast(Array, public(memory.read_only(self._shard)))

    def numpy(self) -> Array:
        """Return the whole array as a new NumPy array. Unless the tensor is broadcast, all its ranks must call it."""
        self._check_constant()
        return self._whole()

    @property
    def _is_on_gpu(self) -> bool:
        return self.placement.device == "cuda"

    def _whole(self) -> Array:
        self._check_readable()
        whole = (
            self
            if all(entry is B for entry in self.sbp)
            else dispatch.call("numpy", arithmetic.moved, (self,), None, B)
        )
        whole._check_sound()
        holder: list[Any] = [whole._shard]
        del whole
        return to_host(holder[0]) if self._is_on_gpu or memory.seen_elsewhere(holder, [0], 1) else holder.pop()

    def item(self) -> Any:
        """Return the one element as a Python number, the same on every rank of the placement.

        It is a constant to any gradient that is being taken.
        """
        if self.size != 1:
            raise _NotScalarError(f"a tensor of shape {self.shape} is not one number.", "Reduce it, or index it.")
        return self._whole().item()

    def _check_constant(self, result: str = "an array") -> None:
        self._bring_up_to_date()
        origin = self._origin
        if origin is not None and origin.is_live and origin.number < tape.customised_from.get():
            raise TracingError(
                f"this tensor's gradient is being taken, and {result} would not carry it.",
                "Compute with the tensor, as by nk.sqrt(x). For a constant, use x.item() or nk.stop_gradient(x).",
            )

    def _check_sound(self) -> None:
        if type(self._fingerprint) is Failure:
            raise faults.raised(self._fingerprint)

    def _check_readable(self) -> None:
        if dispatch.is_tracing():
            raise TracingError(
                "a tensor has no values while a jit function is being traced.",
                "Compute with the tensor itself, as by nk.where, or read it outside.",
            )
        self._check_usable()
        if self._shard is None:
            raise PlacementError(
                f"rank {world.rank()} holds no part of this tensor, which is on {self.placement}.",
                "Bring it to this rank with .to(placement=...), called on the ranks of both placements.",
            )

    def __setitem__(self, key: Any, value: Any) -> None:
        subscripts.assign(self, key, value)

    def fill(self, value: Any) -> None:
        """Set every element to one value. As in NumPy, a scalar stays as it is."""
        if self.ndim or not views.is_rebound(self):
            self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool = True) -> None:
        """Make this tensor what `nk.sort` returns."""
        self[...] = self.__array_namespace__().sort(self, as_int(axis, "an axis"), kind)

    def copy(self) -> "Tensor":
        """Return a new tensor with the same values and layout, which is row-major."""
        return views.of_kind(dispatch.call("Tensor.copy", arithmetic.positive, (self,)), self)

    def flatten(self) -> "Tensor":
        """Return a copy of the elements along one axis."""
        return view_functions.flattened(self)

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """See `nk.astype`."""
        result = super().astype(dtype, copy=copy)
        return self if result is self else views.of_kind(result, self)  # type: ignore[return-value]

    def conj(self) -> "Tensor":
        """Return the complex conjugate. As in NumPy, a real tensor gives itself."""
        return dispatch.call("conj", elementwise.conj, (self,)) if dtypes.is_complex(self.dtype) else self

    conjugate = conj

    def reshape(self, *shape: Any) -> Self:
        """Return the same elements in another shape, given as one tuple or as its extents. One may be -1."""
        return view_functions.reshaped("reshape", shapes.reshape, self, shape[0] if len(shape) == 1 else shape)  # type: ignore[return-value]

    def transpose(self, *axes: Any) -> Self:
        """Return a view with its axes permuted, or reversed if none are given."""
        order = axes[0] if len(axes) == 1 else axes or None
        return view_functions.permuted("transpose", self, shapes.permuted_order, order)  # type: ignore[return-value]

    @property
    def T(self) -> Self:
        """The view with its axes reversed."""
        return view_functions.permuted("T", self, shapes.permuted_order, None)  # type: ignore[return-value]

    @property
    def mT(self) -> Self:
        """The view with its last two axes swapped."""
        return view_functions.permuted("mT", self, shapes.swapped_order, -1, -2)  # type: ignore[return-value]

    @property
    def real(self) -> "Tensor":
        """The view of the real parts."""
        return view_functions.part("real", self)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> "Tensor":
        """The view of the imaginary parts. Those of a real tensor are new zeros."""
        return view_functions.part("imag", self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if not dtypes.is_complex(self.dtype):
            raise DTypeError(f"a {self.dtype} tensor has no imaginary part to set.")
        self.imag[...] = value

    @property
    def flat(self) -> "subscripts.Flat":
        """The elements in row-major order, to index, assign and iterate over."""
        return subscripts.Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    def __getitem__(self, key: Any) -> Self:
        return subscripts.get(self, key)  # type: ignore[return-value]

    __add__, __radd__ = _operator("add", Operators.__add__), _operator("add", Operators.__radd__, True)
    __sub__, __rsub__ = _operator("subtract", Operators.__sub__), _operator("subtract", Operators.__rsub__, True)
    __mul__, __rmul__ = _operator("multiply", Operators.__mul__), _operator("multiply", Operators.__rmul__, True)
    __truediv__ = _operator("divide", Operators.__truediv__)
    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ifloordiv__, __imod__ = _in_place("divide"), _in_place("floor_divide"), _in_place("remainder")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift"), _in_place("bitwise_right_shift")
    __ipow__, __imatmul__ = _in_place("pow"), _in_place("matmul", reductions.matmul)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        if not math.isfinite(number := self._real("int")):
            raise (ArgumentError if math.isnan(number) else RangeError)(f"{number} cannot be made an integer.")
        return int(number)

    def __float__(self) -> float:
        self._check_constant("a Python float")
        return float(self._real("float"))

    def __floor__(self) -> int:
        return int(self._call("floor", scalar_ops.floor, (self,)))

    def __ceil__(self) -> int:
        return int(self._call("ceil", scalar_ops.ceil, (self,)))

    def _real(self, name: str) -> Any:
        if dtypes.is_complex(self.dtype):
            raise DTypeError(f"{name}() of a complex number would lose the imaginary part.", "Take nk.real first.")
        return self.item()

    def __complex__(self) -> complex:
        self._check_constant("a Python complex")
        return complex(self.item())

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: int | None = None) -> Any:
        return int(self.round()) if ndigits is None else self.round(ndigits)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.ndim:
            raise DTypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer.")
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("a 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return exports.as_array(self, dtype, copy)

    def __dlpack__(self, **options: Any) -> Any:
        return exports.as_capsule(self, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (2, gpu().activate()) if self._is_on_gpu else (1, 0)

    def __copy__(self) -> "Tensor":
        return views.of_kind(dispatch.call("copy", arithmetic.positive, (self,)), self)

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a tensor cannot be pickled: a rank holds only part of it.", "Pickle x.numpy().")

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __str__(self) -> str:
        shown = None if self.spec.shape else showing.values_at_hand(self)
        return repr(self) if shown is None else str(shown[()])

    @property
    def layout(self) -> "Layout":
        """What prints as a drawing of which ranks hold which block. It never communicates."""
        # A traced tensor may be one of `kernels`, which starts no MPI.
        return replace(self.spec.layout, world_size=None if self._value is not None else world.world_size())

    def _repr_html_(self) -> str:
        return self.layout._html_below(repr(self))

    def __repr__(self) -> str:
        return showing.described(self)


class _NotScalarError(ShapeError, TypeError):
    """NumPy raises a ValueError for `bool` of many elements, and a TypeError for `float`."""


# Dispatch makes tensors, and tensors' methods dispatch.
from nkern.runtime import dispatch, exports, showing, subscripts, view_functions, views  # noqa: E402
