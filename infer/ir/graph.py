"""The job graph and its values. Adding an op infers it at once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar
from nkern.infer.errors import TracingError, user_line
from nkern.infer.ir.builtin import Box, Broadcast, Constant, FromNumber, Input, Iota
from nkern.infer.ir.inference import infer
from nkern.infer.ir.numbers import Number, Tape
from nkern.infer.ir.op import Op
from nkern.infer.ir.operators import Operators
from nkern.infer.ir.phases import MicroBatches, Phase
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import B
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import TensorSpec

_WHOLE = Phase()


@dataclass(frozen=True, eq=False)
class Call:
    """A public call, which may add several values. With no `line`, each value has its caller's."""

    label: str = ""
    line: str = ""
    prefix: str = ""
    # Its function, and then each argument that is not a tensor.
    applied: tuple[Any, ...] = ()


class Derivative(NamedTuple):
    """A gradient that a composite or a user gives in place of the primitives'.

    `pull(g, result, *inputs, *saved)` returns a gradient or None for each input.
    """

    pull: Callable[..., Sequence["Value | None"]]
    inputs: tuple["Value", ...]
    saved: tuple["Value", ...] = ()


class Region(NamedTuple):
    """A part of a graph that is treated as a whole: a loop's body, or what a gradient computes again.

    Its `values` are in order, and its `parameters` are all that those read from outside.
    """

    parameters: tuple["Value", ...]
    values: tuple["Value", ...]
    results: tuple["Value", ...]


@dataclass(eq=False, repr=False)
class Value(Operators):
    """The result of one op in a job. It is immutable, and has NumPy's operators.

    Attributes:
        output: which of the op's results it is.
        regions: the op's sub-graphs, if it has any.
        label: the public call that added the op.
        resolved: for a pending value, a layout to which some op has already had it reduced.
        reduced: for a pending input, another input that holds it already reduced.
        number: its position in the job.
        recomputed: the region that a backward pass computes again, rather than keep this value.
        generation: which such second computation it belongs to, so that it is not taken for the first.
        softmax_of: the value of which it is the softmax along the last axis, if it is one.
        phase: the pass and the micro-batch that it belongs to.
        is_assigned: whether it is what an assignment made of a tensor.
    """

    graph: "Graph"
    op: Op
    inputs: tuple["Value", ...]
    signature: OpSignature
    spec: TensorSpec
    label: str
    line: str
    resolved: TensorSpec | None = None
    reduced: "Value | None" = None
    number: int = 0
    derivative: Derivative | None = None
    recomputed: Region | None = None
    call: Call | None = None
    generation: int = 0
    softmax_of: "Value | None" = None
    phase: Phase = _WHOLE
    output: int = 0
    regions: tuple[Region, ...] = ()
    is_assigned: bool = False

    __hash__ = object.__hash__

    def rewired(self, inputs: tuple["Value", ...], signature: OpSignature) -> "Value":
        """Return the same op on other operands. It is several times quicker than `dataclasses.replace`."""
        value = object.__new__(Value)
        value.__dict__ = self.__dict__.copy()
        value.inputs = inputs
        value.signature = signature
        value.spec = signature.output
        return value

    @property
    def config(self) -> OpConfig:
        """The public and stored form of its op."""
        return self.op.config(self.output)

    @property
    def constant(self) -> Scalar | None:
        """The number that it holds everywhere, if its op is a constant."""
        return self.op.value if isinstance(self.op, Constant) else None

    @property
    def input_index(self) -> int:
        assert isinstance(self.op, Input)
        return self.op.index

    def _call(self, name: str, function: Callable[..., Any], operands: Sequence[Any], *static: Any) -> Any:
        return function(*operands, *static)

    def __repr__(self) -> str:
        return f"Value({self.op.name}: {self.spec})"


@dataclass(frozen=True)
class Leaf:
    """The source of an input: a position among a call's arguments, followed by the tensors that it captured."""

    position: int
    reduced: bool = False


class Graph:
    """A graph under construction.

    Attributes:
        values: every op's result, in the order of the program.
        sources: for each input, what its maker needs to find the data at run time.
        settled: the pending values whose `resolved` has been set, in that order.
        tape: the arithmetic on run-time numbers. Ops know those by their indices, so a copy of a graph has to share it.
        call, phase: those that the next values belong to.
    """

    def __init__(self, tape: Tape | None = None) -> None:
        self.values: list[Value] = []
        self.sources: list[Any] = []
        self.settled: list[Value] = []
        self.tape = Tape() if tape is None else tape
        self.call = Call()
        self.phase = _WHOLE
        self._numbers: dict[tuple[int, TensorSpec], Value] = {}

    def begin(self, label: str, line: str = "", applied: tuple[Any, ...] = ()) -> None:
        scope = entered.get()
        self.call = Call(label, line, scope.prefix if scope else "", applied)

    def add(self, op: Op, inputs: Sequence[Value] = (), output: int = 0) -> Value:
        """Add a primitive, and return its result. Of several, only the one at position `output` is added."""
        run: MicroBatches[Value] | None = self.phase.run
        if run is None or type(op) is Input:
            return self._added(op, inputs, output, _WHOLE if run else self.phase)
        if not self.phase.is_backward and run.can_share(op, inputs):
            if (op, inputs[0]) not in run.shared:
                run.shared[op, inputs[0]] = self._added(op, inputs, output, _WHOLE)
            return run.shared[op, inputs[0]]
        value = self._added(op, inputs, output, self.phase)
        if not run.varying.isdisjoint(inputs):
            run.varying.add(value)
        return value

    def add_all(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        return [self.add(op, inputs, output) for output in range(op.result_count)]

    def _added(self, op: Op, inputs: Sequence[Value], output: int, phase: Phase) -> Value:
        # A pending value is reduced once: later ops are offered what the first one asked for.
        signature = infer(op, tuple([x.resolved or x.spec for x in inputs]), output)
        for x, needed in zip(inputs, signature.inputs, strict=True):
            if x.spec.pending and not x.resolved and not needed.pending and needed.placement is x.spec.placement:
                x.resolved = needed
                self.settled.append(x)
        label = self.call.label or op.name
        value = Value(self, op, tuple(inputs), signature, signature.output, label, self.call.line or user_line())
        value.output = output
        value.number = len(self.values)
        value.call = self.call
        value.phase = phase
        self.values.append(value)
        return value

    def release(self) -> None:
        """Break the cycles of a graph that has been planned, so that the collector need not walk all its values."""
        for value in self.values:
            value.inputs = ()
            value.derivative = value.recomputed = value.softmax_of = None
        self.values = []

    def unsettle(self, count: int) -> None:
        """Forget how pending values were reduced, but for the first `count` that were."""
        while len(self.settled) > count:
            self.settled.pop().resolved = None

    def input(self, spec: TensorSpec, source: Any) -> Value:
        self.sources.append(source)
        return self.add(Input(spec, len(self.sources) - 1))

    def full(self, spec: TensorSpec, value: "Scalar | Number") -> Value:
        """Add a tensor that has one value everywhere."""
        if not isinstance(value, Number):
            plain = dtypes.scalar_array(value, spec.dtype).item()
            return self.box(self.add(Constant(spec.resolved() if spec.pending else spec, plain)), spec)
        self.check_number(value)
        scalar_spec = _scalar_spec(spec.dtype, spec.placement)
        # A number stays on the host, and a GPU's kernel gets it by value.
        host_spec = replace(scalar_spec, placement=spec.placement.on("cpu"))
        if value.index in self.tape.local:
            scalar = self.box(self.add(FromNumber(host_spec, value.index)), scalar_spec)
        else:
            if (value.index, scalar_spec) not in self._numbers:
                self._numbers[value.index, scalar_spec] = self.box(self.input(host_spec, value), scalar_spec)
            scalar = self._numbers[value.index, scalar_spec]
        if not spec.shape:
            return self.box(scalar, spec)
        return self.add(Box(spec), [self.add(Broadcast(spec.shape), [scalar])])

    def scalar(self, value: "Scalar | Number", dtype: DType, placement: Placement) -> Value:
        """Add a 0-d tensor that every rank of `placement` holds."""
        return self.full(_scalar_spec(dtype, placement), value)

    def iota(self, shape: Sequence[int], axis: int, placement: Placement) -> Value:
        """Add the int64 tensor whose every element is its own position along `axis`."""
        spec = replace(TensorSpec.create(shape, dtypes.int64, placement, B), batch_axis=None)
        return self.add(Iota(spec, axis))

    def box(self, x: Value, spec: TensorSpec) -> Value:
        """Return `x` laid out as `spec`."""
        return x if x.spec is spec else self.add(Box(spec), [x])

    def alias(self, x: Value) -> Value:
        """Return another value that is `x` at no cost, and that a backward pass can tell from it."""
        return self.add(Box(x.spec), [x])

    def derive(
        self, result: Value, pull: Callable[..., Sequence[Value | None]], inputs: Sequence[Value], *saved: Value
    ) -> Value:
        """Give a value that has just been added a `Derivative`, and return it."""
        result.derivative = Derivative(pull, tuple(inputs), saved)
        return result

    def again(self, old: Value, copies: dict[Value, Value]) -> Value:
        """Add the op of `old`, with its gradient, on the `copies` of those operands that have one. It joins them."""

        def copied(values: Sequence[Value]) -> list[Value]:
            return [copies.get(x, x) for x in values]

        new = copies[old] = self.add(old.op, copied(old.inputs), old.output)
        new.regions = old.regions
        if old.derivative:
            pull, inputs, saved = old.derivative
            self.derive(new, pull, copied(inputs), *copied(saved))
        return new

    def stopped(self, x: Value) -> Value:
        """Return `x`, as a constant to any backward pass."""
        return self.derive(self.alias(x), lambda *_: (), ())

    def check_number(self, number: Number) -> None:
        if number.tape is not self.tape:
            raise TracingError("a traced number has leaked out of its jit call.", "Return it from the function.")


@functools.lru_cache(maxsize=256)
def _scalar_spec(dtype: DType, placement: Placement) -> TensorSpec:
    return TensorSpec.create((), dtype, placement, B)
