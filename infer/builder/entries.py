"""A job's named ops and tensors."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from nkern.infer.errors import JobError, TracingError
from nkern.infer.ir.graph import Value
from nkern.infer.ir.operators import Described
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.memory_types import DEVICE, HOST, MemoryTypes
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec

if TYPE_CHECKING:
    from nkern.infer.builder.job import Job

# What one rank has of a mirrored tensor, or all ranks of a global one.
Content = Value | list[Value]


def _operator(name: str, reflected: bool = False) -> Callable[["JobTensor", Any], "JobTensor"]:
    return lambda self, other: self._job.add_op(name, [other, self] if reflected else [self, other]).output


class JobTensor(Described):
    """A tensor in a job, as its op produced it. Arithmetic, comparisons and `@` add ops.

    Attributes:
        name: "op/output".
    """

    __array_ufunc__ = None

    def __init__(
        self, job: "Job", name: str, contents: Sequence[Content], mirrored_on: Placement | None = None
    ) -> None:
        self.name, self._job, self._contents, self._mirrored_on = name, job, list(contents), mirrored_on
        self._is_pinned = False

    @property
    def is_mirrored(self) -> bool:
        """Whether each rank holds a value of its own."""
        return self._mirrored_on is not None

    @property
    def is_list(self) -> bool:
        """Whether it is a list of tensors."""
        return isinstance(self._contents[0], list)

    @property
    def _values(self) -> list[Value]:
        return [x for content in self._contents for x in (content if isinstance(content, list) else [content])]

    @property
    def spec(self) -> TensorSpec:  # type: ignore[override]
        """Its description. The static shape of a list or a mirrored tensor is the bound of its items or parts."""
        values = self._values
        if not self.is_list and not self.is_mirrored:
            return replace(values[0].spec, placement=self.placement) if self._is_pinned else values[0].spec
        first, shape = values[0].spec, tuple(map(max, zip(*(x.shape for x in values), strict=True)))
        sbp = first.sbp if not self.is_mirrored and all(x.sbp == first.sbp for x in values) else B
        bound = TensorSpec.create(shape, first.dtype, self.placement, sbp, self.is_mirrored)
        return replace(bound, batch_axis=first.batch_axis, boxing_disabled=any(x.spec.boxing_disabled for x in values))

    @property
    def placement(self) -> Placement:
        """The ranks that hold it."""
        home = self._mirrored_on or self._values[0].placement
        return home.on("cuda") if self._is_pinned else home

    @property
    def memory_type(self) -> str:
        """ "device", or "host" if it is on "cpu" or its op keeps it on the host."""
        return DEVICE if self._values[0].placement.device == "cuda" else HOST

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
        if self._mirrored_on is None:
            raise JobError(f"{self.name} is global, so it has no parts.", "Add a to_mirrored op.", "not_mirrored")
        pairs = zip(self._mirrored_on.ranks, self._contents, strict=True)
        return tuple(self._like(f"{self.name}@{rank}", [content], None) for rank, content in pairs)

    @property
    def items(self) -> tuple["JobTensor", ...]:
        """A list's tensors: "op/output#index"."""
        if not self.is_list:
            raise JobError(f"{self.name} is not a list.", "Add a make_list or split op.", "not_a_list")
        columns = zip(*(content for content in self._contents if isinstance(content, list)), strict=True)
        return tuple(self._like(f"{self.name}#{at}", x, self._mirrored_on) for at, x in enumerate(columns))

    def _mapped(self, name: str, function: Callable[[Value], Value]) -> "JobTensor":
        contents = [list(map(function, x)) if isinstance(x, list) else function(x) for x in self._contents]
        return self._like(name, contents, self._mirrored_on)

    def _like(self, name: str, contents: Sequence[Content], mirrored_on: Placement | None) -> "JobTensor":
        tensor = JobTensor(self._job, name, contents, mirrored_on)
        tensor._is_pinned = self._is_pinned
        return tensor

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__, __matmul__ = _operator("pow"), _operator("pow", True), _operator("matmul")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "JobTensor":
        return self._job.add_op("negative", [self]).output

    def __bool__(self) -> bool:
        raise TracingError(f"{self.name} has no value until its job is launched.", "Choose with a where op.")

    def __repr__(self) -> str:
        return f"JobTensor({self.name!r}: {'list within ' * self.is_list}{self.spec})"


@dataclass(frozen=True, eq=False, repr=False)
class JobOp:
    """An op in a job.

    Attributes:
        config: its type and its completed attributes, as a symbol.
        inputs: the name of each tensor that it reads, a number, or None for one that is left out.
        placement: where it runs, as a symbol.
        origin: "added" by `add_op`, "traced" by `jit`, or "derived" by completing the job.
        memory_types: those of an added op. On "cpu", the device's memory is the host's.
    """

    name: str
    config: OpConfig
    inputs: tuple[str | bool | int | float | None, ...]
    outputs: tuple[JobTensor, ...]
    placement: Placement
    line: str
    origin: str
    _values: Sequence[Value] = ()
    memory_types: MemoryTypes | None = None

    @property
    def type(self) -> str:
        """The name of its type. That of a traced op is the public call's."""
        return self.config.op

    @property
    def attributes(self) -> dict[str, Any]:
        """Its attributes, by name."""
        return dict(self.config.attributes)

    @property
    def output(self) -> JobTensor:
        """Its first output, "name/out"."""
        if not self.outputs:
            raise JobError(f"{self.name} has no output.", kind="tensor_not_found")
        return self.outputs[0]

    @property
    def primitives(self) -> list[tuple[OpConfig, OpSignature]]:
        """The primitives that it is made of, each with the layouts in which it runs."""
        return [(x.config, x.signature) for x in self._values]

    def __repr__(self) -> str:
        arguments = itertools.chain(map(repr, self.inputs), (f"{key}={x!r}" for key, x in self.config.attributes))
        return f"JobOp({self.name!r} = {self.type}({', '.join(arguments)}))"


Reference = str | JobTensor | JobOp
