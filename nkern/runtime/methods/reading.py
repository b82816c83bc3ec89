"""The methods that take values out of a tensor: as arrays, as Python's numbers, and as text."""

import math
import operator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nkern.arrays import foreign, loans, memory
from nkern.arrays.devices import CupyArray, DeviceArray, gpu, public
from nkern.arrays.foreign import DLPACK_GPU, DLPACK_HOST
from nkern.arrays.transfers import to_host
from nkern.comm.errors import Failure
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    Error,
    PlacementError,
    RangeError,
    ShapeError,
    TracingError,
    user_line,
)
from nkern.infer.functions import relayout
from nkern.infer.layout.sbp import B, sbp_text
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives import scalar_ops
from nkern.infer.tracebacks import trim
from nkern.runtime import callers, dispatch, faults, gather_warnings, tape, world
from nkern.runtime.methods import printing, writes
from nkern.runtime.namespace_methods import numpy_namespace
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active

if TYPE_CHECKING:
    from nkern.infer.layout.diagram import Layout

_CONVERSION_FIX = "Compute with the tensor itself, or gather it yourself with x.numpy()."
_AS_STRIDED = "numpy.lib._stride_tricks_impl.as_strided"


class _NotScalarError(ShapeError, TypeError):
    """NumPy raises a ValueError for `bool` of many elements, and a TypeError for `float`."""


class _ExportError(ArgumentError, BufferError):
    """DLPack asks for a BufferError."""


class Reading(Tensor):
    """Part of `Tensor`."""

    __slots__ = ()

    def tolist(self) -> Any:
        """Return `numpy()` as nested lists."""
        return self.numpy().tolist()

    def local(self) -> Array:
        """Return this rank's shard, or its term of a partial sum, read-only and not copied.

        On "cuda" it is a CuPy array. CuPy has no read-only ones, so take care not to write to it.

        >>> x = nk.arange(6, sbp=nk.S(0))
        >>> np.array_equal(x.local(), np.array_split(np.arange(6), nk.world_size())[nk.rank()])
        True
        """
        try:
            if self._is_out_of_date and not dispatch.is_tracing():
                # This rank may be making the call alone.
                if writes.refresh_sends(self):
                    raise PlacementError(
                        "this view's base has changed, and other ranks hold its new values.",
                        "Take the view again, or call x.copy(), on every rank first.",
                    )
                writes.refresh(self)
            self._check_readable()
            self._check_constant()
            self._check_sound()
            assert self._shard is not None
            if loans.living:
                loans.begin([self._shard])
            return cast(Array, public(memory.read_only(self._shard)))
        except Error as error:
            trim(error)
            raise

    def numpy(self) -> Array:
        """Return the whole array as a new NumPy array. Unless the tensor is broadcast, all its ranks must call it.

        >>> nk.arange(4, sbp=nk.S(0)).numpy()
        array([0, 1, 2, 3])
        """
        try:
            self._check_constant()
            return self._whole()
        except Error as error:
            trim(error)
            raise

    def _known(self) -> Array | None:
        """Return the values of a tensor that is being traced, if they depend on no argument."""
        trace = active.get()
        return None if trace is None else trace.known_value(self)

    def _whole(self) -> Array:
        known = self._known()
        if known is not None:
            return known
        self._check_readable()
        whole: Tensor = self
        if any(sbp is not B for sbp in self.sbp):
            whole = dispatch.call("numpy", relayout.moved, (self,), None, B)
        whole._check_sound()
        holder: list[Any] = [whole._shard]
        del whole
        if self._is_on_gpu or memory.seen_elsewhere(holder, [0], 1):
            return to_host(holder[0])
        return cast(Array, holder.pop())

    def item(self, *position: Any) -> Any:
        """Return the one element, or that at a position, as a Python number, the same on every rank of the placement.

        It is a constant to any gradient that is being taken.

        >>> nk.arange(5, sbp=nk.S(0)).sum().item()
        10
        """
        if isinstance(self._shard, np.generic) and not position and not dispatch.is_tracing():
            self._check_sound()
            return self._shard.item()
        if position:
            key = position[0] if len(position) == 1 else position
            return (self if isinstance(key, tuple) else self.flat)[key].item()
        if self.size != 1:
            raise _NotScalarError(f"a tensor of shape {self.shape} is not one number.", "Reduce it, or index it.")
        try:
            return self._whole().item()
        except Error as error:
            trim(error)
            raise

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
            refusal = TracingError(
                "a tensor has no values while a jit function is being traced.",
                "Compute with the tensor itself, as by nk.where, nk.cond or nk.fori_loop, or read it outside. "
                "Leave out float() and item(), and write nk.sqrt for math.sqrt.",
            )
            refusal.line = user_line()
            raise refusal
        self._check_usable()
        if self._shard is None:
            raise PlacementError(
                f"rank {world.rank()} holds no part of this tensor, which is on {self.placement}.",
                "Bring it to this rank with .to(placement=...), called on the ranks of both placements.",
            )

    def __bool__(self) -> bool:
        try:
            if dispatch.is_tracing() and self._known() is None:
                refusal = TracingError(
                    "a tensor has no values while a jit function is being traced, so Python cannot branch on it.",
                    "Write an if as nk.cond or nk.where, a while as nk.while_loop, and join conditions with & and |.",
                )
                refusal.locate("bool")
                raise refusal
            return bool(self.item())
        except Error as error:
            trim(error)
            raise

    def __int__(self) -> int:
        try:
            number = self._real("int")
            if not math.isfinite(number):
                error = ArgumentError if math.isnan(number) else RangeError
                raise error(f"{number} cannot be made an integer.")
            return int(number)
        except Error as error:
            trim(error)
            raise

    def __float__(self) -> float:
        try:
            self._check_constant("a Python float")
            return float(self._real("float"))
        except Error as error:
            trim(error)
            raise

    def __floor__(self) -> int:
        return int(self._call("floor", scalar_ops.floor, (self,)))

    def __ceil__(self) -> int:
        return int(self._call("ceil", scalar_ops.ceil, (self,)))

    def _real(self, name: str) -> Any:
        if dtypes.is_complex(self.dtype):
            raise DTypeError(f"{name}() of a complex number would lose the imaginary part.", "Take nk.real first.")
        return self.item()

    def __complex__(self) -> complex:
        try:
            self._check_constant("a Python complex")
            return complex(self.item())
        except Error as error:
            trim(error)
            raise

    def __round__(self, ndigits: int | None = None) -> Any:
        return int(self.round()) if ndigits is None else self.round(ndigits)

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __index__(self) -> int:
        try:
            if self.dtype not in dtypes.INTEGERS or self.ndim:
                raise DTypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer.")
            return operator.index(self.item())
        except Error as error:
            trim(error)
            raise

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        try:
            if callers.calling_function() == _AS_STRIDED and self._view is not None:
                raise ArgumentError(
                    "NumPy's own as_strided would get a copy of this view, and read beyond it.",
                    "Import it from nkern.numpy.lib.stride_tricks.",
                )
            if copy is not False:
                if self._known() is None:
                    self._check_readable()
                gather_warnings.warn_of_whole("the conversion to a NumPy array", self.spec, _CONVERSION_FIX)
                array = np.asarray(self.numpy(), dtype)
                # NumPy's would be the tensor itself, so a write to it must not be lost.
                is_new = bool(copy) or array.dtype != self.spec.dtype or self._is_scalar
                array.flags.writeable = is_new or callers.is_linear_operator()
                return array
            if not _is_whole(self.spec) or self._is_on_gpu:
                raise ArgumentError(
                    "only a broadcast tensor on the CPU can be viewed without a copy.", "Use x.numpy() or x.local()."
                )
            return np.asarray(self.local(), dtype, copy=False)
        except Error as error:
            trim(error)
            raise

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        given = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if not _is_whole(self.spec):
            raise _ExportError(
                f"a tensor that is {sbp_text(self.sbp)} cannot be exported, since its shard would pass for the whole.",
                "Export x.local() for the shard, or x.to(sbp=nk.B) for the whole.",
            )
        must_share = options.get("copy") is False
        shard = self.local()
        # PyTorch aborts the process on a negative stride.
        runs_forwards = min(shard.strides, default=0) >= 0
        if must_share and not runs_forwards:
            raise _ExportError("this tensor runs backwards through its memory, so exporting it needs a copy.")

        if isinstance(self._shard, DeviceArray):
            # CuPy cannot say that memory is read-only.
            exported: CupyArray = shard if must_share else memory.copy(self._shard).exported()
            # It makes a copy of its own only for the host, and refuses to be asked for any other.
            wanted = options.get("dl_device")
            if options.get("copy") and not (wanted and wanted[0] == DLPACK_HOST):
                options["copy"] = None
            capsule = exported.__dlpack__(**options)
            loans.lend(exported, options.get("stream"))
            return capsule

        # Nor can a consumer of the old protocol be told so, and it gets a copy too.
        is_versioned = (options.get("max_version") or (0, 0)) >= (1, 0)
        shares = runs_forwards and (is_versioned or must_share)
        return foreign.exported(shard if shares else self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_GPU, gpu().activate()) if self._is_on_gpu else (DLPACK_HOST, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.spec.is_automatic:
            gather_warnings.warn_of_whole("pickling", self.spec, "Use np.save, or pickle x.numpy().")
        elif not self.spec.is_broadcast:
            raise ArgumentTypeError("a tensor cannot be pickled if a rank holds only part of it.", "Pickle x.numpy().")
        if self._is_scalar:
            return operator.getitem, (self.numpy(), ())
        return numpy_namespace().array, (self.numpy(),)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __str__(self) -> str:
        shown = _values_at_hand(self)
        if shown is not None:
            return str(shown[()])
        return printing.summary(self) or repr(self)

    @property
    def layout(self) -> "Layout":
        """A drawing of which ranks hold which block. Print it, on any rank: it never communicates.

        >>> print(nk.ones((4, 6), sbp=nk.S(1)).layout)
        (4, 6) float64 S(1) on Placement("cpu", ...
        """
        # A traced tensor may be one of `kernels`, which starts no MPI.
        return replace(self.spec.layout, world_size=None if self._value is not None else world.world_size())

    def _repr_html_(self) -> str:
        return self.layout._html_below(repr(self))

    def __repr__(self) -> str:
        about = f"shape={self.shape}, dtype={self.dtype}, sbp={sbp_text(self.sbp)}, placement={self.placement}"
        shown = _values_at_hand(self)
        if shown is None:
            return f"Tensor(<{_state(self)}>, {about})"
        return f"Tensor({np.array2string(shown, separator=', ', prefix='Tensor(')}, {about})"


def _is_whole(spec: TensorSpec) -> bool:
    return spec.is_broadcast and spec.storage_dtype == spec.dtype


def _values_at_hand(x: Tensor) -> Array | None:
    """Return the whole, if this rank has it without communicating. One rank may print a tensor alone."""
    has_values = x._view is not None and x._base._key is not None
    if x._is_out_of_date and has_values and not writes.refresh_sends(x):
        writes.refresh(x)
    if x._shard is None or not x.spec.is_broadcast or type(x._fingerprint) is Failure:
        return None
    shown = x._shard if isinstance(x._shard, np.ndarray) else to_host(x._shard)
    return shown.astype(np.float32) if dtypes.is_bfloat16(x.dtype) else shown


def _state(x: Tensor) -> str:
    if x._spent or (x._is_out_of_date and x._base._spent):
        return "spent"
    if x._base._value is not None:
        return "traced"
    if x._is_out_of_date:
        return "out of date"
    if type(x._fingerprint) is Failure:
        return x._fingerprint.kind
    return "elsewhere" if x._shard is None else f"shard {x._shard.shape}"
