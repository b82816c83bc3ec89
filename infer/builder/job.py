"""The job: named ops, inferred as they are added, that can be checked, planned, stored and launched."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from nkern.infer import dtypes
from nkern.infer.arguments import as_int
from nkern.infer.builder import applying, homes, structure, training
from nkern.infer.builder.catalogue import OpType, complete_config, find_type
from nkern.infer.builder.entries import JobOp, JobTensor, Reference
from nkern.infer.builder.naming import Argument, Names
from nkern.infer.builder.training import TrainConfig
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, JobError, OutOfMemoryError, located, user_line
from nkern.infer.functions.optimizers import Optimizer, check_rate
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout import environment
from nkern.infer.layout.cluster import Cluster
from nkern.infer.layout.memory_types import MemoryTypes
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.scopes import entered
from nkern.infer.passes import check_fusion

if TYPE_CHECKING:
    from nkern.infer.passes.plan import Plan


registry: dict[str, "Job"] = {}


class Job:
    """A named graph of ops. Building and planning one needs no MPI and no compiler.

    As a context manager it is completed at the end of the block, or discarded if that raises.

    Attributes:
        train_config: what `train` was given, or None.
        is_complete: whether it can no longer change.
    """

    @located
    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise JobError(f"{name!r} cannot name a job.", "Pass some text.", "job_name_empty")
        if name in registry:
            raise JobError(f"a job named {name!r} exists.", "Choose another name, or discard() it.", "job_name_exists")
        self._start(name, Graph())
        registry[name] = self

    def _start(self, name: str, graph: Graph) -> None:
        self.name, self._graph, self.is_complete = name, graph, False
        self.train_config: TrainConfig | None = None
        self._names = Names(self, graph)
        self._outputs: tuple[str, ...] = ()
        self._callbacks: dict[str, Callable[[Any], object]] = {}
        self._watched: list[tuple[JobOp, JobTensor]] = []
        self._gradients: dict[str, JobTensor] = {}
        self._updates: dict[Value, Value] = {}
        # What the runtime keeps from one launch to the next.
        self._state: Any = None

    @classmethod
    def _traced(
        cls, name: str, graph: Graph, arguments: Sequence[Argument], outputs: Sequence[tuple[str, Value]]
    ) -> Self:
        """Return the complete job of a graph that `jit` has filled. It is not one of `jobs()`."""
        job = object.__new__(cls)
        job._start(name, graph)
        job._names.arguments = list(arguments)
        job._names.adopt("traced", [value for _, value in outputs])
        for label, value in outputs:
            graph.begin("output", value.line)
            job._outputs += (job._names.derive(label, JobTensor(job, "", [graph.alias(value)]), origin="traced").name,)
        job.is_complete = True
        return job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.complete()
        finally:
            if not self.is_complete:
                self.discard()

    def discard(self) -> None:
        """Take it out of `jobs()`, which frees its name."""
        if registry.get(self.name) is self:
            del registry[self.name]

    @property
    def ops(self) -> Mapping[str, JobOp]:
        """Its ops by name, in order."""
        return MappingProxyType(self._names.ops)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the tensors that a launch gives, once it is complete."""
        return self._outputs

    @located
    def op(self, name: str) -> JobOp:
        """Return the op with this name."""
        if not isinstance(name, str) or name not in self._names.ops:
            raise JobError(f"the job {self.name!r} has no op {name!r:.80}.", kind="op_not_found")
        return self._names.ops[name]

    @located
    def tensor(self, name: Reference) -> JobTensor:
        """Return the tensor "op/output". "op/output@2" is rank 2's part, and "op/output#0" a list's first item."""
        if isinstance(name, JobTensor | JobOp):
            tensor = name.output if isinstance(name, JobOp) else name
            if tensor._job is not self:
                raise JobError(f"{tensor.name} belongs to the job {tensor._job.name!r}.", kind="tensor_not_found")
            return tensor
        return self._names.find(name)

    def add_op(self, op: str | OpConfig, inputs: Any = (), /, name: str | None = None, **attributes: Any) -> JobOp:
        """Add an op of one of `op_types()`, and infer it. If that raises, the job is as it was.

        Args:
            inputs: tensors or their names, and where the op takes them, numbers or None.
            name: by default, its type and a number. The scope's prefix goes before it.
        """
        kind, scope = op.op if isinstance(op, OpConfig) else op, entered.get()
        prefix, inputs = scope.prefix if scope else "", inputs if isinstance(inputs, list | tuple) else [inputs]
        if name is None or isinstance(name, str):
            name = self._names.free_name(f"{prefix}{kind}") if name is None else name and prefix + name
        return self._add(op, inputs, name, attributes, "added")

    def _add(
        self, op: Any, inputs: Sequence[Any], name: str, attributes: dict[str, Any], origin: str, line: str = ""
    ) -> JobOp:
        graph, operands = self._graph, list[Any]()
        before = len(graph.values), len(graph.sources)
        resolved: dict[Value, Any] = {}
        try:
            self._check_open()
            self._names.check_name(name)
            config = complete_config.__wrapped__(op, **attributes)  # type: ignore[attr-defined]
            operands += applying.operands(kind := find_type(config.op), inputs, self.tensor)
            resolved = {x: x.resolved for y in operands if isinstance(y, JobTensor) for x in y._values}
            graph.begin(name, line or user_line())
            outputs, placement, types = self._made(kind, config, operands)
        except BaseException as error:
            del graph.values[before[0] :], graph.sources[before[1] :]
            for x, spec in resolved.items():
                x.resolved = spec
            if isinstance(error, Error):
                error.op = None
                error.locate(str(name)[:80], [repr(x) for x in operands if x is not None])
            raise
        if kind.name in ("input", "variable"):
            self._names.add_argument(name, config.get("initial"))
        names = tuple(x.name if isinstance(x, JobTensor) else x for x in operands)
        place = (placement, graph.call.line, origin, graph.values[before[0] :])
        return self._names.enter(JobOp(name, config, names, tuple(outputs), *place, types))

    def _made(
        self, kind: OpType, config: OpConfig, operands: Sequence[Any]
    ) -> tuple[list[JobTensor], Placement, MemoryTypes]:
        """Add an op's primitives, and return its outputs, where it runs, and its memory types."""
        types = homes.memory_types(kind, config, operands, [])
        if kind.cpu_only:
            self._names.check_unwatched(kind.name, operands[0].name)
            return [], operands[0].placement.on("cpu"), types
        if operands:
            output = JobTensor(self, "", *applying.apply(kind, config, homes.brought(operands, types.inputs)))
        else:
            output = JobTensor(self, "", *applying.source(self._graph, config, len(self._names.arguments)))
        placement, types = output.placement, homes.memory_types(kind, config, operands, [output])
        home = config.get("placement") or next(x for x in operands if isinstance(x, JobTensor)).placement
        return [homes.settled(output, types.outputs, home.device == "cuda")], placement, types

    def _check_open(self) -> None:
        if self.is_complete:
            raise JobError(f"the job {self.name!r} is complete, and cannot change.", "Build another.", "job_complete")

    @located
    def train(
        self, loss: Reference, optimizer: Optimizer, learning_rate: float | None = None, loss_scale: float = 1.0
    ) -> None:
        """Have completing the job add the gradients of `loss`, and an update of every trainable variable.

        Args:
            optimizer: one of `nk.optim`'s.
            learning_rate: by default, the optimizer's.
            loss_scale: gradients are this many times larger during the backward pass, so that float16 keeps small ones.
        """
        self._check_open()
        if self.train_config is not None:
            raise JobError(f"the job {self.name!r} already has a train configuration.", kind="train_config_exists")
        tensor = self.tensor(loss)
        if tensor.is_list or tensor.is_mirrored or tensor.shape or not dtypes.is_float(tensor.dtype):
            raise JobError(f"the loss is {tensor}.", "It must be one global float, such as a mean.", "bad_loss")
        if not isinstance(optimizer, Optimizer):
            raise JobError(
                f"{optimizer!r:.60} is not an optimizer.", "Pass nk.optim.SGD() or AdamW().", "bad_optimizer"
            )
        if callable(optimizer.lr):
            fix = "Give the optimizer a number, and pass each launch its learning_rate."
            raise JobError("a job cannot store a schedule.", fix, "bad_optimizer")
        check_rate("learning_rate", rate := optimizer.lr if learning_rate is None else learning_rate)
        if not (isinstance(loss_scale, numbers.Real) and 0 < dtypes.scalar_array(loss_scale, tensor.dtype) < math.inf):
            raise ArgumentError(f"loss_scale is {loss_scale!r}.", f"Pass a positive number that {tensor.dtype} holds.")
        self.train_config = TrainConfig(tensor.name, optimizer, float(rate), float(loss_scale))

    @located
    def watch(self, tensor: Reference, callback: Callable[[Any], object], *, gradient: bool = False) -> JobOp:
        """Have each launch pass a tensor's value, or the loss's gradient for it, to `callback` on every rank.

        On a complete job, this sets the callback of a watcher that it already has.
        """
        if not callable(callback):
            raise ArgumentTypeError(f"{callback!r:.60} is not a function.")
        kind, name = "watch_gradient" if gradient else "watch", self.tensor(tensor).name
        found = (
            [op for op in self._names.ops.values() if (op.type, op.inputs) == (kind, (name,))]
            if self.is_complete
            else []
        )
        op = found[0] if found else self.add_op(kind, [name])
        self._callbacks[op.name] = callback
        return op

    @located
    def check(self) -> None:
        """Raise if it could not be completed: if it is empty, or if a gradient that it needs does not exist."""
        if not self._names.ops:
            raise JobError(f"the job {self.name!r} has no ops.", kind="job_empty")
        training.targets(self)

    @located
    def complete(self, outputs: Sequence[Reference] | None = None) -> None:
        """Check it, add what training needs, and freeze it. The outputs default to the loss and what nothing reads."""
        if self.is_complete and outputs is None:
            return
        self._check_open()
        self.check()
        if outputs is None:
            ops = [op for op in self._names.ops.values() if op.inputs and op.outputs]
            read = {x.partition("/")[0] for op in ops for x in op.inputs if isinstance(x, str)}
            loss = self.train_config and self.train_config.loss
            outputs = [op.output for op in ops if op.name not in read or op.output.name == loss]
        names = tuple(x.name for x in self._listed(outputs))
        if self.train_config is not None:
            self._add_training(self.train_config)
        for op in [op for op in self._names.ops.values() if op.memory_types and not op.outputs]:
            self._graph.begin(op.name, op.line)
            seen = (self.tensor if op.type == "watch" else self.gradient)(str(op.inputs[0]))
            self._watched.append((op, homes.brought([seen], op.memory_types.inputs)[0]))  # type: ignore[union-attr]
        self._outputs, self.is_complete = names, True

    def _add_training(self, config: TrainConfig) -> None:
        before, names = (len(self._graph.values), len(self._graph.sources)), self._names.copy()
        try:
            training.add_training(self, config)
        except BaseException:
            del self._graph.values[before[0] :], self._graph.sources[before[1] :]
            self._names, self._gradients, self._updates = names, {}, {}
            raise

    def _listed(self, tensors: Any) -> list[JobTensor]:
        return [self.tensor(x) for x in (tensors if isinstance(tensors, list | tuple) else [tensors])]

    @located
    def gradient(self, tensor: Reference) -> JobTensor:
        """Return the gradient of a complete job's variable or watched tensor. It is float32 for a half type."""
        if (name := self.tensor(tensor).name) not in self._gradients:
            fix = "Watch its gradient, and complete the job."
            raise JobError(f"the job has no gradient for {name}.", fix, "gradient_not_found")
        return self._gradients[name]

    def _wanted(self, fetch: Any, train: bool) -> tuple[list[JobTensor], list[tuple[JobOp, JobTensor]], list[Value]]:
        """Return what a launch gives, what its watchers get, and every value that it must compute."""
        self.complete()
        given = self._listed(self._outputs if fetch is None else fetch)
        watchers = self._watched if train else []
        values = [x for tensor in (*given, *(tensor for _, tensor in watchers)) for x in tensor._values]
        return given, watchers, [*values, *(self._updates.values() if train else ())]

    @located
    def plan(
        self,
        fetch: Sequence[Reference] | None = None,
        *,
        rank: int | None = None,
        profile: DeviceProfile | Cluster | None = None,
        memory_limit: int | None = None,
        fuse: str = "parallel",
        train: bool = True,
    ) -> "Plan":
        """Complete it, and return any rank's plan, by default this one's. See `jit` and `launch` for the rest.

        Args:
            memory_limit: the bytes beyond which the plan's peak raises `OutOfMemoryError`.
        """
        from nkern.infer.passes.plan import make_plan

        *_, values = self._wanted(fetch, train)
        rank = environment.current_environment().rank if rank is None else as_int(rank, "rank")
        profile = environment.providers["profiles"]().device_profile() if profile is None else profile
        if rank < 0:
            raise ArgumentError(f"rank {rank} is negative.")
        if not isinstance(profile, DeviceProfile | Cluster):
            raise ArgumentError(f"{profile!r:.60} is not a DeviceProfile or a Cluster.")
        donated = [x.input_index for x in self._updates if train]
        plan = make_plan(self._graph, values, rank, None, donated, profile, check_fusion(fuse))
        if memory_limit is not None and plan.peak_memory > as_int(memory_limit, "memory_limit"):
            cause = f"rank {rank} needs {plan.peak_memory} bytes for {self.name!r}, and the limit is {memory_limit}."
            raise OutOfMemoryError(cause, "Split the largest tensors over more ranks.")
        return plan

    @located
    def launch(
        self,
        feeds: Mapping[str, Any] | None = None,
        fetch: Sequence[Reference] | None = None,
        *,
        learning_rate: float | None = None,
        train: bool = True,
    ) -> Future[dict[str, Any]]:
        """Complete it, start a run, and return at once. Every rank must launch the same jobs in the same order.

        Args:
            feeds: by op name, an array or a tensor for each input, and for any variable that is to be set.
            fetch: the tensors that the future's dict holds, by name. They default to the outputs.
            learning_rate: overrides the train configuration's for this run.
            train: if False, compute only what is fetched, and neither update the variables nor call the watchers.
        """
        future: Future[dict[str, Any]] = environment.providers["launching"]().launch(
            self, feeds, fetch, learning_rate, train
        )
        return future

    @located
    def variables(self) -> dict[str, Any]:
        """Wait for the launches so far, and return each variable's tensor by op name, and "train.step" if it trains."""
        found: dict[str, Any] = environment.providers["launching"]().variables(self)
        return found

    def to_json(self) -> str:
        """Return its structure as versioned JSON. That holds no values of variables, and no callbacks."""
        return structure.to_json(self)

    @classmethod
    @located
    def from_json(cls, text: str | bytes, name: str | None = None) -> "Job":
        """Open the job that `to_json` described, under its own name or another."""
        return structure.from_json(cls, text, name)

    def to_dot(self) -> str:
        """Return its structure as Graphviz source."""
        return structure.to_dot(self)

    def __repr__(self) -> str:
        return f"Job({self.name!r}: {len(self._names.ops)} ops, {'complete' if self.is_complete else 'open'})"


def jobs() -> dict[str, Job]:
    """Return every job that has been opened and not discarded, by name."""
    return dict(registry)


@located
def find_job(name: str) -> Job:
    """Return the job with this name."""
    if not isinstance(name, str) or name not in registry:
        raise JobError(f"there is no job {name!r:.80}.", "infer.jobs() lists them.", "job_not_found")
    return registry[name]
