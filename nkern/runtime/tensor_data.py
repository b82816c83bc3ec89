"""What a tensor holds: a spec and this rank's shard, or under `jit` a value of the graph being traced.

Its methods make calls, and calls make tensors. So this module only states the methods' types, and `tensor` supplies
them. Outside the runtime, import `Tensor` from there.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from nkern.arrays import memory
from nkern.arrays.devices import HOST, AnyArray
from nkern.infer.dtypes import Array, DTypeLike
from nkern.infer.errors import ArgumentTypeError, SpentError, TracingError, user_line
from nkern.infer.functions import view_chains
from nkern.infer.ir.graph import Value
from nkern.infer.ir.operators import Operators
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.targets import Target
from nkern.infer.missing_names import PointsToFunctions
from nkern.runtime import interrupts
from nkern.runtime.namespace_methods import Methods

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

interrupts.repairs.append(memory.pool.reclaim)


@functools.lru_cache(maxsize=1024)
def key_with(key: Hashable, form: Hashable) -> Hashable:
    """Return the key of a tensor whose chain has a form. Native code tells keys by their addresses, so each is kept."""
    return (key, form) if form else key


class Tensor(Methods, Operators, PointsToFunctions):
    """An array whose elements lie across the ranks of a placement. Make one with `nk.asarray` or `nk.from_local`.

    Slices, transposes and reshapes are views where NumPy's are, and a 0-d result is a scalar where NumPy's is.
    Operators, in-place ones too, indexing and assignment are NumPy's, and NumPy's functions return tensors.

    >>> x = nk.arange(6, sbp=nk.S(0))
    >>> x[:2] = 9
    >>> (2 * x[x > 3] + 1).tolist()
    [19, 19, 9, 11]
    >>> type(np.sqrt(x)) is nk.Tensor
    True
    """

    __slots__ = (
        "__weakref__",
        "_direct",
        "_fingerprint",
        "_key",
        "_known_view",
        "_origin",
        "_path",
        "_path_digest",
        "_positions",
        "_provisional",
        "_reduced_copy",
        "_root",
        "_shape_varies",
        "_shard",
        "_spec",
        "_spent",
        "_value",
        "_views",
        "_was_viewed",
    )

    # This rank's elements, unless it holds none, or the tensor is traced, spent or out of date.
    _shard: AnyArray | None
    # All that a plan assumes of the tensor. None for one that no plan may take.
    _key: Hashable
    # A pending tensor's reduced copy, which saves reducing it again.
    _reduced_copy: "Tensor | None"
    # What it is in the graph, while it is traced.
    _value: Value | None
    # How it came to have no values, and where.
    _spent: str | None
    # How it was made, or the fault that it has in place of values.
    _fingerprint: Any
    # The call that made it, while an eager gradient is being taken: a `tape.Origin`, or None.
    _origin: Any
    # If it was split without being asked, the keys with which each place in the code has indexed it. It may be unset.
    _positions: dict[Hashable, set[Hashable]]
    # The spec in which it is a work array. It is left unset for any other tensor.
    _provisional: TensorSpec
    # Those of its own views that are up to date.
    _views: "list[weakref.ref[Tensor]] | None"
    # Whether a view of it has ever been made. It is left unset until one is.
    _was_viewed: bool
    # Its `spec` and its `_view`. A direct call leaves both None, until they are asked for.
    _spec: TensorSpec | None
    _known_view: View | None
    # Whether direct calls take it, as `direct.tensors` says, or None if that has yet to be found out.
    _direct: int | None
    # For a view that direct calls take: its base, and the keys and steps that lead from there.
    _root: "Tensor | None"
    _path: Any
    # The same path as a number for fingerprints. It is left unset where none are needed.
    _path_digest: int
    # Whether a slice's bounds or a mask gave it its shape, or gave it to what it was made from.
    _shape_varies: bool | None

    def __init__(self, *_: Any, **__: Any) -> None:
        raise ArgumentTypeError("a Tensor is not made directly.", "Use nk.asarray, nk.from_local or nk.zeros.")

    @classmethod
    def _holding(cls, spec: TensorSpec, shard: AnyArray | None, fingerprint: Any = 0) -> "Tensor":
        tensor = object.__new__(cls)
        tensor._known_view = tensor._views = tensor._root = tensor._path = tensor._shape_varies = None
        tensor._fingerprint = fingerprint
        tensor._hold(spec, shard)
        return tensor

    @classmethod
    def _new(cls, spec: TensorSpec, shard: AnyArray | None, fingerprint: Any) -> "Tensor":
        """`_holding` for data from outside, which is an array even if it is 0-d."""
        tensor = cls._holding(spec, shard, fingerprint)
        if not spec.shape:
            tensor._view = ARRAY_0D
        return tensor

    @classmethod
    def _holding_each(
        cls, specs: Sequence[TensorSpec], shards: Sequence[AnyArray | None], fingerprints: Sequence[object]
    ) -> list["Tensor"]:
        """`_holding` for shards that are all row-major, without a call for each."""
        tensors: list[Tensor] = []
        for at, spec in enumerate(specs):
            x = object.__new__(cls)
            x._spec = x._key = spec
            x._shard = shards[at]
            x._fingerprint = fingerprints[at]
            x._reduced_copy = x._value = x._spent = x._origin = x._known_view = x._views = None
            x._direct = x._root = x._path = x._shape_varies = None
            tensors.append(x)
        return tensors

    @classmethod
    def _tracing(cls, value: Value, view: View | None = None) -> "Tensor":
        x = object.__new__(cls)
        x._spec = value.spec
        x._value = value
        x._known_view = view
        x._fingerprint = x._direct = 0
        x._root = x._path = x._shape_varies = None
        x._key = x._shard = x._reduced_copy = x._spent = x._origin = x._views = None
        return x

    def _hold(self, spec: TensorSpec, shard: AnyArray | None, reduced: "Tensor | None" = None) -> None:
        """Set the contents."""
        key: Hashable = spec
        if reduced is not None or not (shard is None or shard.flags.c_contiguous):
            strides = None if shard is None else shard.strides
            key = (spec, strides, None if reduced is None else reduced._key)
        view = self._known_view if self._root is None else self._view
        if view is not None:
            key = key_with(key, view.chain.form)
        # Freeing anything may let another thread run, so the key and the shard that it describes change first.
        self._key = key
        self._shard, self._spec, self._reduced_copy = shard, spec, reduced
        self._value = self._spent = self._origin = self._direct = None

    @staticmethod
    def _spend(tensors: Iterable["Tensor"], how: str) -> None:
        reason = f"{how} at {user_line()}"
        tensors = list(tensors)
        interrupts.note_spent(tensors)
        for x in tensors:
            x._spec = x.spec
            x._spent = reason
            x._key = x._shard = x._reduced_copy = x._origin = x._direct = None

    @property
    def spec(self) -> TensorSpec:
        """Its shape, dtype and layout, as an `infer.TensorSpec`."""
        return self._spec or self._describe()

    @spec.setter
    def spec(self, spec: TensorSpec) -> None:
        self._spec = spec
        self._direct = self._direct if self._value is not None else None

    @property
    def _view(self) -> View | None:
        """What it is a view of."""
        view = self._known_view
        if view is None and (self._spec is None or self._root is not None):
            return self._find_view()
        return view

    @_view.setter
    def _view(self, view: View | None) -> None:
        self._spec = self.spec
        self._known_view = view
        self._direct = self._root = self._path = None

    @property
    def _base(self) -> "Tensor":
        """The tensor that holds its elements, which may be itself."""
        if self._root is not None:
            return self._root
        view = self._known_view
        return self if view is None or view.base is None else view.base

    @property
    def _chain(self) -> view_chains.Chain:
        return view_chains.whole(self.spec.shape) if self._view is None else self._view.chain

    @property
    def _indices(self) -> "tuple[Tensor, ...]":
        return () if self._known_view is None else self._known_view.indices

    def _overlaps(self, other: "Tensor") -> bool:
        """Return whether a write to one could change the other."""
        return self._base is other._base and self._chain.overlaps(other._chain)

    def _expire_views(self) -> None:
        """Put its views out of date, since it is about to change."""
        watched, self._views = self._views, None
        for each in watched or ():
            x = each()
            if x is not None:
                x._key = x._shard = x._reduced_copy = x._value = x._origin = None

    @property
    def _is_out_of_date(self) -> bool:
        return self._key is None and self._value is None and not self._spent

    def _bring_up_to_date(self) -> None:
        if self._is_out_of_date:
            self._refresh()

    @property
    def _is_scalar(self) -> bool:
        return self._known_view is None and self._root is None and not self.shape

    @property
    def _is_work_array(self) -> bool:
        return self._spec is not None and getattr(self, "_provisional", None) is self._spec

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

    def _usable_key(self) -> Hashable:
        self._check_usable()
        return self._key

    @property
    def _is_on_gpu(self) -> bool:
        return self.placement.device != HOST

    if TYPE_CHECKING:
        flat: Any

        @property
        def flags(self) -> Any: ...
        @property
        def strides(self) -> tuple[int, ...]: ...
        @property
        def real(self) -> "Tensor": ...
        @real.setter
        def real(self, value: Any) -> None: ...
        @property
        def imag(self) -> "Tensor": ...
        @imag.setter
        def imag(self, value: Any) -> None: ...
        def _refresh(self) -> None: ...
        def _describe(self) -> TensorSpec: ...
        def _find_view(self) -> View | None: ...
        def _write_to_base(self, value: "Tensor") -> None: ...
        def _check_constant(self, result: str = ...) -> None: ...
        def _check_sound(self) -> None: ...
        def _check_readable(self) -> None: ...
        def _known(self) -> Array | None: ...
        def _whole(self) -> Array: ...
        @property
        def layout(self) -> "Layout": ...
        def to(
            self,
            *targets: Target,
            placement: Placement | str | None = None,
            sbp: SBPLike | None = None,
            dtype: DTypeLike | None = None,
        ) -> "Tensor": ...
        def to_device(self, device: Placement, /, stream: None = None) -> "Tensor": ...
        def local(self) -> Array: ...
        def numpy(self) -> Array: ...
        def tolist(self) -> Any: ...
        def item(self, *position: Any) -> Any: ...
        def fill(self, value: Any) -> None: ...
        def sort(
            self, axis: int = -1, kind: str | None = None, *, stable: bool = True, descending: bool = False
        ) -> None: ...
        def copy(self, order: str = "C") -> "Tensor": ...
        def flatten(self, order: str = "C") -> "Tensor": ...
        def conj(self) -> "Tensor": ...
        def conjugate(self) -> "Tensor": ...
        def __copy__(self) -> "Tensor": ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Self]: ...
        def __contains__(self, value: Any) -> bool: ...
        def __bool__(self) -> bool: ...
        def __int__(self) -> int: ...
        def __index__(self) -> int: ...
        def __float__(self) -> float: ...
        def __complex__(self) -> complex: ...
        def __floor__(self) -> int: ...
        def __ceil__(self) -> int: ...
        def __round__(self, ndigits: int | None = None) -> Any: ...
        def __divmod__(self, other: Any) -> tuple[Self, Self]: ...
        def __rdivmod__(self, other: Any) -> tuple[Self, Self]: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array: ...
        def __dlpack__(
            self,
            /,
            *,
            stream: Any = None,
            max_version: tuple[int, int] | None = None,
            dl_device: tuple[int, int] | None = None,
            copy: bool | None = None,
        ) -> Any: ...
        def __dlpack_device__(self) -> tuple[int, int]: ...


def supply(methods: type[Tensor]) -> None:
    """Give `Tensor` the methods that a class defines. That is a subclass only so that mypy checks their types."""
    for name, method in vars(methods).items():
        if isinstance(method, FunctionType):
            method.__qualname__ = f"Tensor.{name}"
        if isinstance(method, FunctionType | property | staticmethod):
            setattr(Tensor, name, method)
