"""The job: named ops, inferred as they are added, that can be checked, planned, stored and launched."""

import copy
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from types import MappingProxyType
from typing import Any, NamedTuple, Self, cast

import numpy as np

from nkern.infer import dtypes, overrides
from nkern.infer.arguments import Shape, as_int
from nkern.infer.builder import adding, memory, structure, training
from nkern.infer.builder.naming import Argument, NamedGraph, registry
from nkern.infer.builder.op_types import SOURCES, WATCHERS, Function, find_type
from nkern.infer.builder.ops import JobOp, Reference
from nkern.infer.builder.tensors import JobTensor
from nkern.infer.builder.training import TrainConfig, Training
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import (
    ArgumentError,
    ArgumentTypeError,
    Error,
    JobError,
    OutOfMemoryError,
    located,
    trimmed,
    user_line,
)
from nkern.infer.functions.optimizers import Optimizer, check_rate
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.regions import dependents
from nkern.infer.ir.signature import OpConfig
from nkern.infer.layout import environment
from nkern.infer.layout.cluster import Cluster
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.scopes import entered
from nkern.infer.passes import check_fusion
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.planner import make_plan
from nkern.infer.primitives.loops import Parameter
from nkern.infer.stored import read_json


class Wanted(NamedTuple):
    """What a launch gives, what its watchers get, and the new values of the variables that it updates."""

    fetched: list[JobTensor]
    watched: list[tuple[JobOp, JobValue]]
    updates: Mapping[Value, Value]

    @property
    def results(self) -> list[Value]:
        """The values of the first two."""
        tensors = [*(x._value for x in self.fetched), *(x for _, x in self.watched)]
        return [x for tensor in tensors for x in tensor.values]


class Job:
    """A named graph of ops. Building and planning one needs no MPI and no compiler.

    As a context manager it is completed at the end of the block, or discarded if that raises.

    Attributes:
        train_config: what `train` was given, or None.
        is_complete: whether it can no longer change.

    >>> with nk.infer.Job("row sums") as job:
    ...     x = job.add_op("input", name="x", shape=(4, 2), sbp=nk.S(0))
    ...     sums = job.add_op("sum", [x], name="sums", axis=1)
    >>> job.launch({"x": np.ones((4, 2))}).result()["sums/out"].tolist()
    [2.0, 2.0, 2.0, 2.0]
    >>> job.discard()
    """

    @located
    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise JobError(f"{name!r} cannot name a job.", "Pass some text.", "job_name_empty")
        if name in registry:
            raise JobError(f"a job named {name!r} exists.", "Choose another name, or discard() it.", "job_name_exists")
        self._start(name, Graph())
        registry[name] = self._names
        overrides.active.add(self)

    def _start(self, name: str, graph: Graph) -> None:
        self.name = name
        self.is_complete = False
        self.train_config: TrainConfig | None = None
        self._graph = graph
        self._names = NamedGraph(self, graph)
        self._outputs: tuple[str, ...] = ()
        self._callbacks: dict[str, Callable[[Any], object]] = {}
        self._watched: list[tuple[JobOp, JobValue]] = []
        self._training = Training()
        # The values that differ from one step of a scan to the next.
        self._in_loops: set[Value] = set()
        # What the runtime keeps from one launch to the next.
        self._state: Any = None

    @classmethod
    def _unlisted(cls, name: str, graph: Graph) -> Self:
        """Return a job that is not one of `jobs()`."""
        job = object.__new__(cls)
        job._start(name, graph)
        return job

    @classmethod
    def _traced(
        cls, name: str, graph: Graph, arguments: Sequence[Argument], outputs: Sequence[tuple[str, Value]]
    ) -> Self:
        """Return the complete job of a graph that `jit` has filled."""
        job = cls._unlisted(name, graph)
        job._names.arguments = list(arguments)
        job._names.adopt("traced", [value for _, value in outputs])
        for label, value in outputs:
            graph.begin("output", value.line)
            job._outputs += (job._names.derive(label, JobValue.of(graph.alias(value)), origin="traced").name,)
        job._in_loops = _in_loops(graph)
        job.is_complete = True
        return job

    def _resized(self, shapes: Mapping[str, Mapping[int, Shape]], fetch: Sequence[str], train: bool) -> "Job":
        """Return the job whose mirrored inputs have parts of these shapes, by rank.

        It has only the ops that a launch needs, since the others may read inputs that were not fed.
        """
        roots = [*fetch, *self._names.variables, *(op.name for op, _ in self._watched if train)]
        roots += [name for name, _ in self._names.fixed_extents]
        config = self.train_config
        if config and (train or any(self.ops[x].origin == "derived" for x in self._names.ancestors(fetch))):
            roots += [config.loss, *(op.name for op, _ in self._watched if op.type == "watch_gradient")]
        else:
            config = None
        job = self._unlisted(self.name, Graph())
        job._names.part_shapes = shapes
        structure.copy_ops(self._names, job._names, self._names.ancestors(roots))
        structure.check_extents(self._names, job._names)
        job.train_config = config
        job.complete([])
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
        """Take it out of `jobs()`, which frees its name. Later jobs no longer share its variables."""
        overrides.active.discard(self)
        if registry.get(self.name) is self._names:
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
        return self._names.find(name)

    @trimmed
    def add_op(
        self, op: str | OpConfig | Function, inputs: object = (), /, name: str | None = None, **attributes: Any
    ) -> JobOp:
        """Add an op of one of `op_types()`, and infer it. If that raises, the job is as it was.

        Args:
            op: its type's name, its configuration, or the public function or `nk.op` that it applies.
            inputs: tensors or their names, arrays, numbers, or None for one that is left out.
            name: by default, its type and a number. The scope's prefix goes before it.
            attributes: as `complete_config` takes them. A tensor may be given wherever the function takes one.

        >>> job = nk.infer.Job("shapes")
        >>> x = job.add_op("input", name="x", shape=(8, 4), sbp=nk.S(0))
        >>> y = job.add_op("transpose", ["x/out"], name="y").output
        >>> y.name, y.shape, y.split_axis
        ('y/out', (4, 8), 1)
        >>> job.discard()
        """
        scope = entered.get()
        if scope and name and isinstance(name, str):
            name = scope.prefix + name
        try:
            self._check_open()
            kind = find_type(op)
        except Error as error:
            error.locate(str(name or "add_op")[:80])
            raise
        if isinstance(op, OpConfig):
            attributes = {**dict(op.attributes), **attributes}
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if kind.inputs == ("*",) and len(listed) == 1 and isinstance(listed[0], list | tuple):
            listed = listed[0]
        plain = [x.item() if isinstance(x, np.generic) else x for x in listed]
        return adding.add(self._names, kind, plain, attributes, name, is_checked=True, is_scoped=True)[0]

    @trimmed
    def _call(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        try:
            self._check_open()
            kind = find_type(function)
            inputs, attributes = kind._separated(args, kwargs)
        except Error as error:
            error.locate(str(getattr(function, "__name__", function)))
            raise
        op, called = adding.add(self._names, kind, inputs, attributes, is_scoped=True)
        assert called is not None
        return called.pack(op.output.items if kind.name == "split" else op.outputs)

    def _release(self, tensor: JobTensor) -> None:
        outputs = self.ops[tensor.name.partition("/")[0]]._outputs
        outputs[:] = [copy.copy(x) if x is tensor else x for x in outputs]

    def _fix_extent(self, name: str, axis: int) -> None:
        if not self.is_complete:
            self._names.fixed_extents.setdefault((self.tensor(name).name, axis), user_line())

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
            fix = "Pass nk.optim.SGD() or AdamW()."
            raise JobError(f"{optimizer!r:.60} is not an optimizer.", fix, "bad_optimizer")
        if callable(optimizer.lr):
            fix = "Give the optimizer a number, and pass each launch its learning_rate."
            raise JobError("a job cannot store a schedule.", fix, "bad_optimizer")
        rate = optimizer.lr if learning_rate is None else learning_rate
        check_rate("learning_rate", rate)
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
        kind = "watch_gradient" if gradient else "watch"
        name = self.tensor(tensor).name
        found = [op for op, _ in self._watched if (op.type, op.inputs) == (kind, (name,))]
        op = found[0] if found else self.add_op(kind, [name])
        self._callbacks[op.name] = callback
        return op

    @located
    def check(self) -> None:
        """Raise if it could not be completed: if it is empty, or if a gradient that it needs does not exist."""
        if not self._names.ops:
            raise JobError(f"the job {self.name!r} has no ops.", kind="job_empty")
        training.targets(self._names, self.train_config)

    @located
    def complete(self, outputs: Sequence[Reference] | None = None) -> None:
        """Check it, add what training needs, and freeze it. The outputs default to the loss and what nothing reads."""
        if self.is_complete and outputs is None:
            return
        self._check_open()
        self.check()
        self._in_loops = _in_loops(self._graph)
        names = tuple(x.name for x in self._fetched(self._unread() if outputs is None else outputs))
        watchers = [op for op in self.ops.values() if op._type and op.type in WATCHERS]
        self._fetched([op.inputs[0] for op in watchers])
        self._fetched([self.train_config.loss] if self.train_config else [])
        with self._names.transaction():
            added = Training() if self.train_config is None else training.add_training(self._names, self.train_config)
            self._watched = [(op, self._seen_by(op, added)) for op in watchers]
        self._training = added
        self._outputs = names
        self.is_complete = True
        overrides.active.discard(self)

    def _unread(self) -> list[JobTensor]:
        """Return the loss, and the outputs of the ops that nothing but a watcher reads, other than sources."""
        ops = [op for op in self.ops.values() if op.outputs]
        read = {x.partition("/")[0] for op in ops for x in op.inputs if isinstance(x, str)}
        loss = self.train_config and self.train_config.loss
        results = [(op, x) for op in ops if op.type not in SOURCES for x in op.outputs]
        results = [(op, x) for op, x in results if x._value.first not in self._in_loops]
        return [x for op, x in results if op.name not in read or x.name == loss]

    def _seen_by(self, watcher: JobOp, added: Training) -> JobValue:
        """Return what a watcher's callback gets, which is on the host."""
        self._graph.begin(watcher.name, watcher.line)
        tensor = self._names.find(watcher.inputs[0])
        return memory.on_host((tensor if watcher.type == "watch" else added.gradients[tensor.name])._value)

    def _fetched(self, tensors: object) -> list[JobTensor]:
        """Return the tensors that a launch is to compute, given one or several."""
        found = [self._names.find(x) for x in (tensors if isinstance(tensors, list | tuple) else [tensors])]
        for x in found:
            if x._value.first in self._in_loops:
                fix = "Return it from the scan's function, as part of y."
                raise JobError(f"{x.name} has a value only inside a step of a scan.", fix, "inside_loop")
        return found

    @located
    def gradient(self, tensor: Reference) -> JobTensor:
        """Return the gradient of a complete job's variable or watched tensor. It is float32 for a half type."""
        name = self.tensor(tensor).name
        if name not in self._training.gradients:
            fix = "Watch its gradient, and complete the job."
            raise JobError(f"the job has no gradient for {name}.", fix, "gradient_not_found")
        return self._training.gradients[name]

    def _wanted(self, fetch: object, train: bool) -> Wanted:
        self.complete()
        fetched = self._fetched(self._outputs if fetch is None else fetch)
        return Wanted(fetched, self._watched, self._training.updates) if train else Wanted(fetched, [], {})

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
    ) -> Plan:
        """Complete it, and return any rank's plan, by default this one's. See `jit` and `launch` for the rest.

        Args:
            memory_limit: the bytes beyond which the plan's peak raises `OutOfMemoryError`.
        """
        wanted = self._wanted(fetch, train)
        rank = environment.current_environment().rank if rank is None else as_int(rank, "rank")
        profile = environment.providers["profiles"]().device_profile() if profile is None else profile
        if rank < 0:
            raise ArgumentError(f"rank {rank} is negative.")
        if not isinstance(profile, DeviceProfile | Cluster):
            raise ArgumentError(f"{profile!r:.60} is not a DeviceProfile or a Cluster.")
        values = [*wanted.results, *wanted.updates.values()]
        donated = [x.input_index for x in wanted.updates]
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
        launching = environment.providers["launching"]()
        return cast(Future[dict[str, Any]], launching.launch(self, feeds, fetch, learning_rate, train))

    @located
    def variables(self) -> dict[str, Any]:
        """Wait for the launches so far, and return each variable's tensor by op name, and "train.step" if it trains."""
        return cast(dict[str, Any], environment.providers["launching"]().variables(self))

    def to_json(self) -> str:
        """Return its structure as versioned JSON. That holds no values of variables, and no callbacks."""
        return structure.to_json(self)

    @classmethod
    @located
    def from_json(cls, text: str | bytes, name: str | None = None) -> "Job":
        """Open the job that `to_json` described, under its own name or another."""
        stored = read_json(text, structure.FORMAT)
        job = cls(stored.get("name", "") if name is None else name)
        try:
            structure.load(job, stored)
        except BaseException:
            job.discard()
            raise
        if job.is_complete:
            overrides.active.discard(job)
        return job

    def to_dot(self) -> str:
        """Return its structure as Graphviz source."""
        return structure.to_dot(self._names)

    def __repr__(self) -> str:
        return f"Job({self.name!r}: {len(self._names.ops)} ops, {'complete' if self.is_complete else 'open'})"


def _in_loops(graph: Graph) -> set[Value]:
    return dependents(graph.values, [x for x in graph.values if isinstance(x.op, Parameter)])


def jobs() -> dict[str, Job]:
    """Return every job that has been opened and not discarded, by name."""
    return {name: cast(Job, names.job) for name, names in registry.items()}


@located
def find_job(name: str) -> Job:
    """Return the job with this name."""
    if not isinstance(name, str) or name not in registry:
        raise JobError(f"there is no job {name!r:.80}.", "infer.jobs() lists them.", "job_not_found")
    return jobs()[name]
