"""Runs launched jobs, in order, on one thread. Its name is the same on every rank, so its collectives meet."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import AnyArray, gpu
from nkern.arrays.transfers import copied
from nkern.comm.service import service
from nkern.infer import dtypes
from nkern.infer.builder.entries import JobOp, JobTensor
from nkern.infer.builder.job import Job, registry
from nkern.infer.builder.training import RATE, STEP
from nkern.infer.errors import (
    ArgumentTypeError,
    DTypeError,
    Error,
    JobError,
    ShapeError,
    SpentError,
    launched_at,
    user_line,
)
from nkern.infer.functions.optimizers import as_step, check_rate
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.simplify import live_values
from nkern.runtime import dispatch, tape, world
from nkern.runtime.caching import ProgramCache
from nkern.runtime.executable import Executable
from nkern.runtime.fingerprints import Reader, Recipes, reader_of
from nkern.runtime.intake import own_part
from nkern.runtime.ledger import Ledger
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array

_THREAD, _PROGRAMS = "nkern-jobs", 16

# A shard, and its tensor's fingerprint.
_Contents = tuple[AnyArray | None, Any]

_log = logging.getLogger("nkern")
_lock = threading.RLock()
_pool: ThreadPoolExecutor | None = None
_is_closed = False


class _Future(Future[Any]):
    """It cannot be cancelled, since the other ranks count on it. An error that nobody asks for is logged."""

    _is_seen = False

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            _refuse_waiting()
        error, self._is_seen = super().exception(timeout), True
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def __del__(self) -> None:
        if not self._is_seen and self.done() and (error := super().exception()):
            _log.warning("Nothing asked for the result of a launch that failed. %s", error)


@dataclass
class _State:
    """A job's variables, each a shard or the error that using it raises, their fingerprints, and the rest."""

    variables: dict[Value, Any] = field(default_factory=dict)
    fingerprints: dict[Value, Any] = field(default_factory=dict)
    steps: int = 0
    inputs: ProgramCache[Any] = field(default_factory=functools.partial(ProgramCache, _PROGRAMS))
    executables: ProgramCache[Any] = field(default_factory=functools.partial(ProgramCache, _PROGRAMS))


def _refuse_waiting() -> None:
    if threading.current_thread().name.startswith(_THREAD):
        raise JobError("a watcher or a callback cannot wait for a launch, which would wait for it.", kind="deadlock")


def _submit(name: str, task: Callable[[], Any]) -> Future[Any]:
    global _pool
    future, line = _Future(), user_line()
    # What was fed, and what will be fetched, belongs to the caller's stream.
    stream = gpu().own_stream()

    def run() -> None:
        launched_at.set(line)
        try:
            with gpu().current(stream):
                result = task()
        except BaseException as error:
            if isinstance(error, Error):
                error.locate(name)
            future.set_exception(error)
        else:
            future.set_result(result)

    with _lock:
        if _is_closed:
            raise JobError("the environment has been closed.", kind="closed")
        _pool = _pool or ThreadPoolExecutor(1, _THREAD)
        _pool.submit(run)
    return future


def stop() -> None:
    """Wait for every launch, and end the thread."""
    global _pool
    _refuse_waiting()
    while pool := _pool:
        pool.submit(int).result()
        with _lock:
            # A callback may have launched more.
            if _pool is pool and pool._work_queue.empty():
                _pool = None
        if _pool is not pool:
            pool.shutdown()


def close() -> None:
    """Stop for good."""
    global _is_closed
    stop()
    _is_closed = True
    registry.clear()
    service().leave()


def launch(job: Job, feeds: Any, fetch: Any, rate: Any, train: bool) -> Future[Any]:
    """Check and copy what is fed, here, so that a mistake raises at once. Then queue the run."""
    if dispatch.is_tracing():
        raise JobError("a job cannot be launched while a function is traced.", kind="tracing")
    given, watchers, wanted = job._wanted(fetch, train)
    state = job._state = job._state or _State()
    key = (bool(train), *(x.name for x in given))
    if (inputs := state.inputs.programs.get(key)) is None:
        state.inputs.add(key, inputs := _inputs(job, wanted))
    arguments = _arguments(job, feeds, rate)
    kept = {x for op in _variable_ops(job) for x in op.output._values}
    fed: dict[Value, Tensor] = {}
    for x in [*inputs, *(kept - set(inputs))]:
        if isinstance(source := job._graph.sources[x.input_index], Leaf):
            name, default = job._names.arguments[source.position]
            if name in (feeds or ()) or (x not in kept and default is not None):
                is_mirrored = name in job.ops and job.ops[name].output.is_mirrored
                fed[x] = (_own_part if is_mirrored else _held)(name, arguments[source.position], x.spec)
            elif x not in kept:
                raise JobError(f"the input {name!r} was not fed.", f"Pass feeds={{{name!r}: array}}.", "input_not_fed")
    fed = dict(sorted(fed.items(), key=lambda pair: pair[0].number))

    def run() -> dict[str, Any]:
        if (ready := state.executables.programs.get(key)) is None:
            plan = job.plan(given, train=train)
            state.executables.add(key, ready := (Executable(plan), _recipes(job, plan)))
        executable, recipes = ready
        shards = dict(zip(wanted, _run(job, executable, recipes, inputs, kept, fed, arguments), strict=True))
        if train:
            for old, new in job._updates.items():
                state.variables[old], state.fingerprints[old] = shards[new]
            state.steps += 1
        for op, tensor in watchers:
            job._callbacks.get(op.name, functools.partial(_show, op))(_result(tensor, shards))
        return {x.name: _result(x, shards) for x in given}

    return _submit(job.name, run)


def variables(job: Job) -> dict[str, Any]:
    """Return the variables as they are after the launches so far."""
    job.complete()
    job._state = job._state or _State()

    def read() -> dict[str, Any]:
        tensors = {op.name: op.output for op in _variable_ops(job)}
        found = {name: _result(y, {x: _variable(job, x) for x in y._values}) for name, y in tensors.items()}
        return found | ({job._names.arguments[STEP].name: job._state.steps} if job.train_config else {})

    is_inside = threading.current_thread().name.startswith(_THREAD)
    return read() if is_inside or _is_closed else _submit(job.name, read).result()


def _variable_ops(job: Job) -> list[JobOp]:
    return [op for op in job.ops.values() if op.type == "variable"]


def _inputs(job: Job, wanted: Sequence[Value]) -> list[Value]:
    """Return the inputs that a run reads, having checked that it can run here."""
    live = live_values(job._graph.values, wanted)
    for placement in {x.placement for x in live}:
        world.check_placement(placement)
    if not job._graph.tape.entries and any(entry[3] is not None for x in live for entry in getattr(x.op, "window", ())):
        raise JobError("a stored job cannot run a slice that moves with a run-time number.", kind="unsupported")
    return [x for x in live if isinstance(x.op, Input)]


def _arguments(job: Job, feeds: Any, rate: Any) -> list[Any]:
    feeds, names = {} if feeds is None else feeds, {name for name, _ in job._names.arguments if name}
    if not isinstance(feeds, Mapping):
        raise ArgumentTypeError(f"feeds is a {type(feeds).__name__}.", "Pass a dict, whose keys are ops' names.")
    for name in feeds.keys() - names:
        raise JobError(
            f"{name!r:.80} is not an input or a variable.", f"They are {sorted(names)[:20]}.", "op_not_found"
        )
    arguments = [feeds.get(name, default) for name, default in job._names.arguments]
    if job.train_config:
        check_rate("learning_rate", rate := job.train_config.learning_rate if rate is None else rate)
        arguments[RATE] = float(rate)
        arguments[STEP] = None if arguments[STEP] is None else as_step(arguments[STEP])
    elif rate is not None:
        raise JobError("the job does not train, so it has no learning rate.", kind="loss_not_set")
    return arguments


def _held(name: str, feed: Any, spec: TensorSpec) -> Tensor:
    """Return a feed as a tensor that nothing else can change."""
    x = feed if isinstance(feed, Tensor) else plain_array(feed)
    if x.shape != spec.shape:
        raise ShapeError(f"{name!r} was fed shape {x.shape}, but has shape {spec.shape}.")
    if x.dtype != spec.dtype and "biufc".index(dtypes.kind(x.dtype).replace("u", "i")) > "biufc".index(
        dtypes.kind(spec.dtype)
    ):
        raise DTypeError(f"{name!r} was fed {x.dtype}, but holds {spec.dtype}.", "Cast it with astype.")
    if isinstance(x, Tensor):
        return tape.snapshot(x)
    if spec.dtype in dtypes.INTEGERS and x.size and not np.can_cast(x.dtype, spec.dtype):
        values = x if isinstance(x, np.ndarray) else copied(x, "cpu")
        for end in (values.min(), values.max()):
            dtypes.scalar_array(int(end), spec.dtype)
    return Tensor._holding(spec.resolved(), *own_part(x, spec.resolved(), world.rank()))


def _own_part(name: str, feed: Any, spec: TensorSpec) -> Tensor:
    """Each rank feeds only its own part of a mirrored tensor, so nothing may move."""
    if world.rank() not in spec.placement:
        return Tensor._holding(spec, None)
    if isinstance(feed, Tensor) and not feed.spec.is_broadcast:
        raise ShapeError(f"{name!r} is mirrored, but was fed a tensor that is {feed.sbp}.", "Feed x.local().")
    return _held(name, feed.local() if isinstance(feed, Tensor) else feed, spec)


def _fitted(x: Value, spec: TensorSpec) -> Value:
    return x.graph.box(x.astype(spec.dtype), spec)


def _variable(job: Job, x: Value) -> _Contents:
    variables, shard = job._state.variables, x.spec.shard(world.rank())
    if x not in variables:
        initial = dtypes.scalar_array(job._names.arguments[job._graph.sources[x.input_index].position].default, x.dtype)
        variables[x] = shard and copied(np.broadcast_to(initial, shard.shape), x.placement.device)
    if isinstance(variables[x], str):
        raise SpentError(variables[x], "Feed it again.")
    return variables[x], job._state.fingerprints.get(x, x.spec.id)


def _recipes(job: Job, plan: Plan) -> Recipes | None:
    """A run's leaves are its tensors, by the index of their inputs."""

    def reader(index: int) -> Reader:
        source = job._graph.sources[index]
        return index if isinstance(source, Leaf) else reader_of(source, plan.input_specs[index], True)

    return Recipes(plan, reader) if world.world_size() > 1 else None


def _run(
    job: Job,
    executable: Executable,
    recipes: Recipes | None,
    live: list[Value],
    kept: set[Value],
    fed: dict[Value, Tensor],
    arguments: list[Any],
) -> list[_Contents]:
    graph, state = job._graph, job._state
    if job.train_config:
        state.steps = state.steps if arguments[STEP] is None else arguments[STEP]
        arguments[STEP] = state.steps + 1
    numbers, inputs = graph.tape.replay(arguments), list[Any]([None] * len(graph.sources))
    leaves: dict[int, Any] = {}
    for x in list(fed):
        tensor = fed.pop(x)
        if tensor.dtype != x.dtype or not same_layout(tensor.spec, x.spec):
            tensor = dispatch.call("feed", _fitted, (tensor,), x.spec)
        if x in kept:
            state.variables[x], state.fingerprints[x] = tensor._shard, tensor._fingerprint
        else:
            inputs[x.input_index] = tensor._shard
            leaves[x.input_index] = Tensor._holding(x.spec, None, tensor._fingerprint)
        del tensor
    for x in live:
        index, source = x.input_index, graph.sources[x.input_index]
        if isinstance(source, Number):
            inputs[index] = source.reader(x.dtype)((), numbers)
        elif x in kept:
            inputs[index], fingerprint = _variable(job, x)
            leaves[index] = Tensor._holding(x.spec, None, fingerprint)
        elif not isinstance(source, Leaf):
            inputs[index] = source
        if inputs[index] is not None and not inputs[index].flags.c_contiguous:
            inputs[index] = memory.copy(inputs[index])
    executable.own(inputs)
    written: list[int] = []
    ledger = Ledger(recipes, leaves, numbers) if recipes else None  # type: ignore[arg-type]
    try:
        shards = executable.run(inputs, numbers, written, None, ledger)
    except BaseException:
        for x in live:
            if x.input_index in written and inputs[x.input_index] is state.variables[x]:
                state.variables[x] = f"{job._names.of_values[x]} was half overwritten by a launch that failed."
        raise
    return list(zip(shards, ledger.outputs() if ledger else [0] * len(shards), strict=True))


def _result(tensor: JobTensor, shards: Mapping[Value, _Contents]) -> Any:
    """A mirrored tensor is this rank's part, or None outside its placement."""
    if tensor.is_mirrored and world.rank() not in tensor.placement:
        return None
    content = tensor._contents[tensor.placement.ranks.index(world.rank()) if tensor.is_mirrored else 0]
    if isinstance(content, list):
        return [Tensor._new(x.spec, *shards[x]) for x in content]
    return Tensor._new(content.spec, *shards[content])


def _show(op: JobOp, result: Any) -> None:
    """A watcher with no callback prints, on the first rank that holds the value."""
    for x in result if isinstance(result, list) else [result]:
        if x is not None and world.rank() in x.placement:
            whole = x.numpy()
            if world.rank() == x.placement.ranks[0]:
                print(f"{op.type} {op.inputs[0]}: {whole}", flush=True)
