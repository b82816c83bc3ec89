"""A job's tensors. Whatever is done with one adds an op."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from nkern.infer.arguments import Shape
from nkern.infer.builder.extents import BoundedShape
from nkern.infer.builder.values import JobValue
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentTypeError, Error, JobError, TracingError, UnsupportedError, trimmed
from nkern.infer.ir.operators import Described
from nkern.infer.layout import environment
from nkern.infer.layout.memory_types import DEVICE, HOST
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.targets import Target, sorted_targets
from nkern.infer.missing_names import PointsToFunctions
from nkern.infer.overrides import Overriding

if TYPE_CHECKING:
    from nkern.infer.layout.diagram import Layout

_COUNT_WITH_OPS = "Use mean, or count with ops, as in nk.ones_like(x).sum(0). x.shape is only the bound."


class Owner(Protocol):
    """What a tensor asks of its job."""

    name: str
    is_complete: bool

    def _call(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Add the op of a call of a public function, or of the op type with a name, and return its results."""

    def _release(self, tensor: "JobTensor") -> None:
        """Keep the tensor's name for what it is now, since this object is about to stand for another."""

    def _fix_extent(self, name: str, axis: int) -> None:
        """Refuse the launches that would change an extent of the tensor with this name."""


def _operator(name: str, is_reflected: bool = False) -> Callable[["JobTensor", object], "JobTensor"]:
    def operator(self: "JobTensor", other: object) -> Any:
        operands = (other, self) if is_reflected else (self, other)
        return NotImplemented if other is None else self._job._call(name, operands, {})

    return operator


def _pair(name: str) -> tuple[Callable[["JobTensor", object], "JobTensor"], ...]:
    return _operator(name), _operator(name, is_reflected=True)


def _no_out(name: str) -> ArgumentTypeError:
    """Return the error for a method's `out`, which is there because NumPy's functions pass None for it."""
    error = ArgumentTypeError("it cannot take out=.", "Assign its result, as in out[...] = result.")
    error.locate(name)
    return error


def _method(name: str, own_name: str = "") -> Callable[..., "JobTensor"]:
    def method(self: "JobTensor", *args: object, out: None = None, **kwargs: object) -> Any:
        if out is not None:
            raise _no_out(name)
        return self._job._call(name, (self, *args), kwargs)

    method.__name__ = own_name or name
    method.__doc__ = f"As `Tensor.{method.__name__}`."
    return method


def _blank(spec: TensorSpec) -> object:
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


class JobTensor(Described, Overriding, PointsToFunctions):
    """A tensor in a job, as its op produced it. Public functions, and a `Tensor`'s operators and methods, add ops.

    Attributes:
        name: "op/output".
    """

    def __init__(self, job: Owner, name: str, value: JobValue) -> None:
        self.name = name
        self._job = job
        self._value = value

    @property
    def is_mirrored(self) -> bool:
        """Whether each rank holds a value of its own."""
        return self._value.mirrored_on is not None

    @property
    def is_list(self) -> bool:
        """Whether it is a list of tensors."""
        return self._value.is_list

    @property
    def spec(self) -> TensorSpec:  # type: ignore[override]
        """Its description. The static shape of a list or a mirrored tensor is the bound of its items or parts."""
        return self._value.spec

    @property
    def shape(self) -> Shape:
        """Its static shape. A launch may not change an extent that was taken from it while ops could be added."""
        if self._value.is_bounded and not self._job.is_complete:
            return BoundedShape.of(self.spec.shape, functools.partial(self._job._fix_extent, self.name))
        return self.spec.shape

    @property
    def size(self) -> int:
        """The number of elements in the whole tensor. It raises while ops can be added, if that depends on a feed."""
        self._check_fixed("size")
        return self.spec.size

    def _check_fixed(self, what: str) -> None:
        """An op that was given the bound in place of a size would be wrong for a smaller feed."""
        if self._value.is_bounded and not self._job.is_complete:
            cause = f"{self.name} comes from a mirrored input, so its {what} may differ from one launch to the next."
            self._raise(ArgumentTypeError(cause, _COUNT_WITH_OPS))

    @property
    def layout(self) -> "Layout":
        """A drawing of which ranks hold which block. Print it."""
        return self.spec.layout

    @property
    def memory_type(self) -> str:
        """ "device", or "host" if it is on "cpu" or its op keeps it on the host."""
        return DEVICE if self._value.first.placement.device == "cuda" else HOST

    @property
    def split_axis(self) -> int | None:
        """The axis along which the outermost split cuts it, or None."""
        return next((entry.axis for entry in self.sbp if entry.axis is not None), None)

    @property
    def batch_axis(self) -> int | None:
        """The axis that counts samples, or None."""
        return self.spec.batch_axis

    @property
    def boxing_disabled(self) -> bool:
        """Whether an op that reads it raises rather than move data."""
        return self.spec.boxing_disabled

    @property
    def parts(self) -> tuple["JobTensor", ...]:
        """A mirrored tensor's value on each rank of its placement, in order: "op/output@rank"."""
        if not self.is_mirrored:
            raise JobError(f"{self.name} is global, so it has no parts.", "Add a to_mirrored op.", "not_mirrored")
        ranks = enumerate(self.placement.ranks)
        return tuple(JobTensor(self._job, self._part_name(rank), self._value.part(at)) for at, rank in ranks)

    def _part_name(self, rank: int) -> str:
        whole, mark, item = self.name.rpartition("#")
        return f"{whole}@{rank}#{item}" if mark and "/" in whole else f"{self.name}@{rank}"

    @property
    def items(self) -> tuple["JobTensor", ...]:
        """A list's tensors: "op/output#index"."""
        if not self.is_list:
            raise JobError(f"{self.name} is not a list.", "Add a make_list or split op.", "not_a_list")
        indices = range(len(self._value.rows[0]))
        return tuple(JobTensor(self._job, f"{self.name}#{at}", self._value.item(at)) for at in indices)

    def _override(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        return self._job._call(function, args, kwargs)

    def _apply(self, name: str, *args: object) -> "JobTensor":
        result: JobTensor = self._job._call(name, (self, *args), {})
        return result

    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("subtract")
    __mul__, __rmul__ = _pair("multiply")
    __truediv__, __rtruediv__ = _pair("divide")
    __floordiv__, __rfloordiv__ = _pair("floor_divide")
    __mod__, __rmod__ = _pair("remainder")
    __pow__, __rpow__ = _pair("pow")
    __matmul__, __rmatmul__ = _pair("matmul")
    __and__, __rand__ = _pair("bitwise_and")
    __or__, __ror__ = _pair("bitwise_or")
    __xor__, __rxor__ = _pair("bitwise_xor")
    __lshift__, __rlshift__ = _pair("bitwise_left_shift")
    __rshift__, __rrshift__ = _pair("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(_operator, ("equal", "not_equal"))  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "bitwise_invert"))
    __hash__ = object.__hash__

    sum, prod, mean, std, var = map(_method, ("sum", "prod", "mean", "std", "var"))
    max, min, argmax, argmin, all, any = map(_method, ("max", "min", "argmax", "argmin", "all", "any"))
    cumsum, cumprod, argsort, searchsorted = map(_method, ("cumsum", "cumprod", "argsort", "searchsorted"))
    astype, clip, round, conj, conjugate, copy = map(_method, ("astype", "clip", "round", "conj", "conj", "copy"))
    ravel, flatten, squeeze, swapaxes = map(_method, ("ravel", "flatten", "squeeze", "swapaxes"))
    take, repeat, dot, trace, diagonal, nonzero = map(
        _method, ("take", "repeat", "dot", "trace", "diagonal", "nonzero")
    )
    T = property(_method("transpose", "T"))
    mT = property(_method("matrix_transpose", "mT"))
    real = property(_method("real"))
    imag = property(_method("imag"))
    __getitem__ = _method("index")
    __round__ = round

    @property
    def flat(self) -> "JobTensor":
        """The elements in row-major order, to index and iterate over."""
        flat = self._apply("ravel")
        flat._value = replace(flat._value, is_view=True)
        return flat

    def reshape(self, *shape: object) -> "JobTensor":
        """Return the same elements in another shape, given as one tuple or as its extents. One may be -1."""
        return self._apply("reshape", shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: object) -> "JobTensor":
        """Return the tensor with its axes permuted, or reversed if none are given."""
        return self._apply("transpose", axes[0] if len(axes) == 1 else axes or None)

    @trimmed
    def to(
        self,
        *targets: Target,
        placement: Placement | str | None = None,
        sbp: SBPLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> "JobTensor":
        """Return it on another placement, SBP or dtype, as `Tensor.to` does."""
        placement, sbp, dtype = sorted_targets(targets, placement, sbp, dtype)
        if dtype is not None:
            converted = self._apply("astype", dtype)
            return converted if placement is None and sbp is None else converted.to(placement=placement, sbp=sbp)
        return self._apply("to", self.placement.on(placement) if isinstance(placement, str) else placement, sbp)

    def to_device(self, device: Placement, /) -> "JobTensor":
        """The array API standard's name for `to(placement=device)`."""
        return self.to(placement=device)

    def __setitem__(self, key: object, value: object) -> None:
        if self._value.is_view:
            fix = "Assign with one index, as in x[i, j] = value, or assign to a copy()."
            raise UnsupportedError(f"a job has no views, so a write to {self.name} would not reach its base.", fix)
        assigned = self._apply("assign", value, key)
        self._job._release(self)
        self.name, self._value = assigned.name, assigned._value

    def fill(self, value: object) -> None:
        """Assign one value to every element."""
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool = True) -> None:
        """Assign what `nk.sort` returns."""
        self[...] = self._apply("sort", axis, kind)

    def __divmod__(self, other: object) -> tuple["JobTensor", "JobTensor"]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple["JobTensor", "JobTensor"]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __len__(self) -> int:
        if self.is_list or not self.ndim:
            fix = "Use its items." if self.is_list else ""
            raise ArgumentTypeError(f"{self.name} is {'a list' if self.is_list else '0-d'}, and has no length.", fix)
        if self.is_mirrored:
            raise ArgumentTypeError(f"{self.name} is mirrored, so its parts' lengths may differ.", _COUNT_WITH_OPS)
        self._check_fixed("length")
        return self.shape[0]

    def __iter__(self) -> Iterator["JobTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return sys.modules["nkern"]

    def __array_ufunc__(self, ufunc: Any, method: str, /, *operands: object, **options: object) -> Any:
        is_scipys = getattr(np, ufunc.__name__, None) is not ufunc
        if is_scipys and method == "__call__" and not options:
            return self._job._call(ufunc.__name__, operands, {})
        return environment.providers["numpy"]().ufunc(ufunc, method, operands, options)

    def __array_function__(self, function: Any, _: object, args: Sequence[object], kwargs: dict[str, object], /) -> Any:
        if function is np.size:
            self._check_fixed("size")
        if function is np.shape:
            return self.shape
        if function in (np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
            blanks = [_blank(x.spec) if isinstance(x, JobTensor) else x for x in args]
            return function._implementation(*blanks, **kwargs)
        return environment.providers["numpy"]().function(function, args, kwargs)

    def numpy(self, *_: object, **__: object) -> NoReturn:
        """Raise, as whatever else needs its values does. Fetch it from a launch."""
        fix = "Compute with nk's functions of tensors, such as nk.where, and fetch it from a launch."
        self._raise(TracingError(f"{self.name} has no value until its job is launched.", fix))

    item = tolist = local = __bool__ = __int__ = __float__ = __complex__ = __index__ = __contains__ = numpy

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # While no job is open, public functions do not look for a job's tensors, and take this one for an array.
        if self._job.is_complete:
            cause = f"the job {self._job.name!r} is complete, so no op can be added, and {self.name} is not an array."
            self._raise(JobError(cause, "Fetch it from a launch.", "job_complete"))
        self.numpy()

    def _raise(self, error: Error) -> NoReturn:
        error.locate(self.name.partition("/")[0])
        raise error

    def __repr__(self) -> str:
        return f"JobTensor({self.name!r}: {'list within ' if self.is_list else ''}{self.spec})"
