"""A job's ops."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nkern.infer.builder.attributes import ArrayLiteral
from nkern.infer.builder.op_types import OpType
from nkern.infer.builder.tensors import JobTensor
from nkern.infer.errors import JobError
from nkern.infer.ir.graph import Value
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.memory_types import MemoryTypes
from nkern.infer.layout.placement import Placement
from nkern.infer.overrides import Overriding

Input = str | bool | int | float | complex | ArrayLiteral | None


@dataclass(frozen=True, eq=False, repr=False)
class JobOp(Overriding):
    """An op in a job. Where a tensor is expected, it stands for its first output.

    Attributes:
        config: its type and its completed attributes, as a symbol.
        inputs: the name of each tensor that it reads, a number, an array, or None for one that is left out.
        placement: where it runs, as a symbol.
        origin: "added" by `add_op` or a call, "traced" by `jit`, or "derived" by completing the job.
        memory_types: where each tensor that it reads and gives is. On "cpu", the device's memory is the host's.
    """

    name: str
    config: OpConfig
    inputs: tuple[Input, ...]
    placement: Placement
    line: str
    origin: str
    memory_types: MemoryTypes
    _outputs: list[JobTensor]
    _values: Sequence[Value]
    # That of an added op. It keeps a user's op alive, and tells it from a later one of the same name.
    _type: OpType | None = None

    @property
    def type(self) -> str:
        """The name of its type. That of a traced op is the public call's."""
        return self.config.op

    @property
    def attributes(self) -> dict[str, Any]:
        """Its attributes, by name."""
        return dict(self.config.attributes)

    @property
    def outputs(self) -> tuple[JobTensor, ...]:
        """Its results: "name/out", "name/out1" and so on."""
        return tuple(self._outputs)

    @property
    def output(self) -> JobTensor:
        """Its first output, "name/out"."""
        if not self._outputs:
            raise JobError(f"{self.name} has no output.", kind="tensor_not_found")
        return self._outputs[0]

    @property
    def primitives(self) -> list[tuple[OpConfig, OpSignature]]:
        """The primitives that it is made of, each with the layouts in which it runs."""
        return [(x.config, x.signature) for x in self._values]

    def _override(self, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        return self.output._override(function, args, kwargs)

    def __repr__(self) -> str:
        arguments = itertools.chain(map(repr, self.inputs), (f"{key}={x!r}" for key, x in self.config.attributes))
        return f"JobOp({self.name!r} = {self.type}({', '.join(arguments)}))"


Reference = str | JobTensor | JobOp
