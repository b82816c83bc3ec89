"""Runs a job as a `Program`, and keeps its variables from one launch to the next."""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.comm.keyspace import KeySpace
from nkern.comm.operations import AllGather
from nkern.infer.arguments import Shape
from nkern.infer.builder.job import Job, Wanted
from nkern.infer.builder.naming import Argument, NamedGraph, Variable
from nkern.infer.builder.ops import JobOp
from nkern.infer.builder.training import RATE, STEP
from nkern.infer.builder.values import JobValue
from nkern.infer.errors import Error, JobError, SpentError
from nkern.infer.functions.optimizers import as_step, check_rate
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.regions import live_values, numbers_read
from nkern.infer.layout.placement import Placement
from nkern.runtime import tape, views, world
from nkern.runtime.compiling import plain_planner
from nkern.runtime.draws import DrawnSource
from nkern.runtime.jobs import feeds
from nkern.runtime.running.bindings import Effects, Inputs, Source
from nkern.runtime.running.collectives import keyspace_of
from nkern.runtime.running.program import Program
from nkern.runtime.tensor import Tensor

Results = dict[str, Any]
# An argument has a tensor for each placement on which the graph reads it, as a mirrored one has for each part.
_Slot = tuple[str, Placement]
# For each mirrored input that is fed less than its bound, its name and each rank's shape.
_PartShapes = tuple[tuple[str, tuple[tuple[int, Shape], ...]], ...]

_PROGRAMS = 64


def _arguments_read(names: NamedGraph, outputs: Sequence[Value]) -> dict[Value, Argument]:
    """Return the inputs that some values depend on and that are arguments, having checked that they can run here."""
    graph = names.graph
    live = live_values(graph.values, outputs)
    for placement in {x.placement for x in live}:
        world.check_placement(placement)
    if not graph.tape.entries and any(map(numbers_read, live)):
        cause = "a stored job cannot run a slice that moves with a run-time number, or read a loop's counter."
        raise JobError(cause, kind="unsupported")
    sources = {x: graph.sources[x.input_index] for x in live if isinstance(x.op, Input)}
    return {x: names.arguments[source.position] for x, source in sources.items() if isinstance(source, Leaf)}


class _JobProgram:
    """The program of some of a job's values. Its leaves are the job's arguments, and then a tensor for each of `reads`.

    Attributes:
        reads: the inputs that are tensors, each with its argument.
        updated: those that it assigns into.
    """

    def __init__(self, names: NamedGraph, results: Sequence[Value], updates: Mapping[Value, Value]) -> None:
        graph, outputs = names.graph, [*results, *updates.values()]
        self.names = names
        self.argument_count = len(names.arguments)
        self.results = results
        self.updated = set(updates)
        self.reads = _arguments_read(names, outputs)
        positions = {x: self.argument_count + at for at, x in enumerate(self.reads)}
        sources: dict[int, tuple[Source, np.dtype[Any]]] = {}
        for x in graph.values:
            if isinstance(x.op, Input):
                source = Leaf(positions[x]) if x in positions else _constant(graph.sources[x.input_index])
                sources[x.input_index] = source, x.dtype
        listed = [sources.get(index, (None, np.dtype(bool))) for index in range(len(graph.sources))]
        inputs = Inputs(listed, graph.tape, fingerprints=names.fingerprints)
        effects = Effects([(positions[x], len(results) + at) for at, x in enumerate(updates)])
        plan = plain_planner()(graph, outputs, world.rank(), {}, effects.overwritable(inputs))
        self.program = Program(plan, inputs, effects)

    def run(
        self, arguments: Sequence[object], fed: dict[_Slot, Tensor], variables: Mapping[str, Variable]
    ) -> dict[Value, Tensor]:
        """Return the results, having updated the variables."""
        _initialise(variables[name] for name, _ in self.reads.values() if name in variables)
        tensors = []
        for x, (name, default) in self.reads.items():
            if name in variables:
                tensors.append(self._variable(x, name, variables[name]))
            elif not name:
                tensors.append(feeds.fitted(feeds.held(name, default, x.spec), x.spec))
            elif world.rank() in x.placement or not _is_mirrored(self.names, name):
                tensors.append(feeds.fitted(fed[name, x.placement], x.spec))
            else:
                tensors.append(Tensor._holding(x.spec, None))
        fed.clear()
        return dict(zip(self.results, self.program.run([*arguments, *tensors]), strict=True))

    def _variable(self, x: Value, name: str, variable: Variable) -> Tensor:
        """A job that updates a shared variable leaves it in its own layout. One that only reads it takes a copy."""
        mirrored_on = variable.initial.value.mirrored_on
        part = 0 if mirrored_on is None else mirrored_on.ranks.index(x.placement.ranks[0])
        parts = _current(name, variable)
        tensor = feeds.fitted(parts[part], x.spec)
        if x in self.updated:
            parts[part] = tensor
        return tensor


def _own_shape(op: JobOp, fed: Mapping[_Slot, Tensor]) -> Shape:
    """Return the shape that this rank feeds a mirrored input, or the bound if it feeds none."""
    for x in op.output._value.values:
        if world.rank() in x.placement and (op.name, x.placement) in fed:
            return fed[op.name, x.placement].shape
    return op.output.shape


def _joins_parts(op: JobOp) -> bool:
    """Return whether an op makes a global tensor of a mirrored one, or of one of its parts."""
    inputs = [name for name in op.inputs if isinstance(name, str)]
    return op.type == "to_global" or any("@" in name.partition("/")[2] for name in inputs)


def _all_ranks() -> KeySpace:
    return keyspace_of(tuple(range(world.world_size())))


def _is_mirrored(names: NamedGraph, name: str) -> bool:
    return name in names.ops and names.ops[name].output.is_mirrored


def _constant(source: Source) -> Source:
    """Return a source that is no tensor as a program reads it. A tensor that comes here is not read."""
    if source is None or isinstance(source, Leaf | Number | DrawnSource):
        return source if isinstance(source, Number) else None
    return source if source.flags.c_contiguous else memory.copy(source)


def _current(name: str, variable: Variable) -> list[Tensor]:
    """Return a variable's tensors, which it has once it has been initialised or fed."""
    assert variable.tensors is not None
    if any(x._spent for x in variable.tensors):
        raise SpentError(f"{name}/out was half overwritten by a launch that failed.", "Feed it again.")
    return variable.tensors


def _use(variable: Variable, user: NamedGraph, is_fed: bool = False) -> None:
    """Settle what a variable starts as. If that is in a job that is still open, plan it here, on the caller's thread.

    The caller may be adding to that job's graph by the time that the jobs' thread would plan it.
    """
    variable.is_fed |= is_fed
    if variable.is_used:
        return
    names, value, _ = initial = variable.initial
    if names is not user and not variable.is_fed:
        if not names.job.is_complete:
            variable.start = _JobProgram(names, value.values, {})
        for name, _ in _arguments_read(names, value.values).values():
            if name in names.variables:
                _use(names.variables[name], user)
    variable.initials = [initial]
    variable.is_used = True


def _initialise(variables: Iterable[Variable]) -> None:
    """Give their initial values to the variables that have none yet, with one program for those of each job."""
    missing = [x for x in dict.fromkeys(variables) if x.tensors is None]
    unplanned = [x for x in missing if x.start is None]
    for x in missing:
        if x.start is not None:
            _start(x.start, [x])
    for names in dict.fromkeys(x.initial.graph for x in unplanned):
        own = [x for x in unplanned if x.initial.graph is names]
        _start(_JobProgram(names, [value for x in own for value in x.initial.value.values], {}), own)


def _start(program: _JobProgram, variables: Sequence[Variable]) -> None:
    """Run the program of some variables' initial values."""
    # The step and the learning rate are any that the job's tape can take.
    found = program.run([1, 1.0, *[None] * (program.argument_count - 2)], {}, program.names.variables)
    for x in variables:
        x.tensors = x.tensors or [feeds.fitted(found[value], value.spec) for value in x.initial.value.values]
        x.start = None


@dataclass
class Launch:
    """A launch that has been checked.

    Attributes:
        arguments: by position, of which the run reads the numbers.
        fed: the tensors that were fed, or that stand for an argument's default.
    """

    fetch: tuple[str, ...]
    train: bool
    arguments: list[Any]
    fed: dict[_Slot, Tensor]


class Runner:
    """What the runtime keeps for a complete job. `prepare` runs on the caller's thread, and the rest on the jobs'."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._names = job._names
        self._steps = 0
        self._mirrored_inputs = [op for op in job.ops.values() if op.type == "input" and op.output.is_mirrored]
        self._computed_variables = [x for name, x in self._names.variables.items() if job.ops[name].inputs]
        is_fed_parts = any(op.type in ("input", "variable") and op.output.is_mirrored for op in job.ops.values())
        # Whether each launch starts with the ranks telling each other what they were fed.
        self.shares_feeds = is_fed_parts and any(map(_joins_parts, job.ops.values())) and world.world_size() > 1
        self._reads = functools.lru_cache(_PROGRAMS)(self._find_reads)
        self._program = functools.lru_cache(_PROGRAMS)(self._make_program)

    def _find_reads(self, fetch: tuple[str, ...], train: bool) -> dict[Value, Argument]:
        wanted = self._job._wanted(fetch, train)
        return _arguments_read(self._names, [*wanted.results, *wanted.updates.values()])

    def _make_program(self, fetch: tuple[str, ...], train: bool, shapes: _PartShapes) -> tuple[Wanted, _JobProgram]:
        by_name = {name: dict(parts) for name, parts in shapes}
        job = self._job._resized(by_name, fetch, train) if shapes else self._job
        wanted = job._wanted(fetch, train)
        return wanted, _JobProgram(job._names, wanted.results, wanted.updates)

    def prepare(self, given: object, fetch: object, rate: float | None, train: bool) -> Launch:
        """Check and copy what is fed."""
        names = self._names
        fetched = tuple(x.name for x in self._job._wanted(fetch, train).fetched)
        reads = dict(self._reads(fetched, train))
        given = feeds.checked_feeds(names, given)
        # A variable is set, and a mirrored input's shape counts, even if the run does not read it.
        for name in [*names.variables, *(op.name for op in self._mirrored_inputs)]:
            if name in given:
                reads.update(dict.fromkeys(names.ops[name].output._value.values, Argument(name)))
        fed = {}
        for x, (name, default) in sorted(reads.items(), key=lambda pair: pair[0].number):
            is_variable = name in names.variables
            if not name or (is_variable and name not in given):
                continue
            feed = given.get(name, default)
            if name not in given and default is None:
                raise JobError(f"the input {name!r} was not fed.", f"Pass feeds={{{name!r}: array}}.", "input_not_fed")
            if _is_mirrored(names, name):
                fed[name, x.placement] = feeds.held_part(name, feed, x.spec, may_be_smaller=not is_variable)
            else:
                fed[name, x.placement] = feeds.held(name, feed, x.spec)
        arguments = [feeds.as_traced(given.get(name, default), default) for name, default in names.arguments]
        arguments = self._with_numbers(arguments, rate)
        self.use_variables(given)
        return Launch(fetched, train, arguments, fed)

    def use_variables(self, fed: Collection[str] = ()) -> None:
        """Settle what the variables start as. It is done on the caller's thread, so that every rank agrees."""
        for name, variable in self._names.variables.items():
            _use(variable, self._names, name in fed)

    def _with_numbers(self, arguments: list[Any], rate: float | None) -> list[Any]:
        config = self._job.train_config
        if config is not None:
            rate = config.learning_rate if rate is None else rate
            check_rate("learning_rate", rate)
            arguments[RATE] = float(rate)
            arguments[STEP] = None if arguments[STEP] is None else as_step(arguments[STEP])
        elif rate is not None:
            raise JobError("the job does not train, so it has no learning rate.", kind="loss_not_set")
        return arguments

    def run(self, launch: Launch) -> Results:
        """Run the job once, call its watchers, and return what is fetched."""
        wanted, program = self._program(launch.fetch, launch.train, self._part_shapes(launch.fed))
        self._set_variables(launch.fed)
        # A copy of a job for other shapes has only some of its arguments, but the step and the rate come first in both.
        arguments = launch.arguments[: program.argument_count]
        if self._job.train_config:
            self._steps = self._steps if arguments[STEP] is None else arguments[STEP]
            arguments[STEP] = self._steps + 1
        found = program.run(arguments, launch.fed, self._names.variables)
        if launch.train:
            self._steps += 1
        for op, value in wanted.watched:
            self._job._callbacks.get(op.name, functools.partial(_show, op))(_result(value, found))
        return {x.name: _result(x._value, found) for x in wanted.fetched}

    def _set_variables(self, fed: dict[_Slot, Tensor]) -> None:
        variables = self._names.variables
        for name in dict.fromkeys(name for name, _ in fed if name in variables):
            values = self._names.ops[name].output._value.values
            variables[name].tensors = [feeds.fitted(fed.pop((name, x.placement)), x.spec) for x in values]
        # One that starts as a function of others must see them before they are first updated.
        _initialise(self._computed_variables)

    def _part_shapes(self, fed: Mapping[_Slot, Tensor]) -> _PartShapes:
        """Return the shapes of the parts that are fed. The ranks tell each other theirs only if parts are joined."""
        own = [_own_shape(op, fed) for op in self._mirrored_inputs]
        extents = [extent for shape in own for extent in shape]
        # Where no op joins the parts, those of the other ranks may as well be like this rank's.
        rows = [extents] * world.world_size()
        if self.shares_feeds:
            rows = _all_ranks().call(AllGather, np.array([extents], np.int64), (), {}).tolist()
        found = []
        bounds = itertools.pairwise(itertools.accumulate(map(len, own), initial=0))
        for op, (start, stop) in zip(self._mirrored_inputs, bounds, strict=True):
            shapes = {rank: tuple(row[start:stop]) for rank, row in enumerate(rows) if rank in op.output.placement}
            if set(shapes.values()) != {op.output.shape}:
                found.append((op.name, tuple(shapes.items())))
        return tuple(found)

    def refuse(self, error: Exception) -> None:
        """Fail the other ranks' launch, which would otherwise meet this rank's next one."""
        _all_ranks().refuse("launch", Error(error.cause) if isinstance(error, Error) else error)

    def variables(self) -> Results:
        """Return each variable's tensor, and the count of steps if the job trains."""
        _initialise(self._names.variables.values())
        found: Results = {}
        for name, variable in self._names.variables.items():
            value = self._names.ops[name].output._value
            pairs = zip(value.values, _current(name, variable), strict=True)
            found[name] = _result(value, {x: feeds.fitted(tensor, x.spec) for x, tensor in pairs})
        if self._job.train_config:
            found[self._names.arguments[STEP].name] = self._steps
        return found


def runner_of(job: Job) -> Runner:
    """Complete a job, and return its runner."""
    job.complete()
    if job._state is None:
        job._state = Runner(job)
    runner: Runner = job._state
    return runner


def _result(value: JobValue, tensors: Mapping[Value, Tensor]) -> Tensor | list[Tensor] | None:
    """A mirrored tensor is this rank's part, or None outside its placement."""
    row = value.rows[0]
    if value.mirrored_on is not None:
        if world.rank() not in value.mirrored_on:
            return None
        row = value.rows[value.mirrored_on.ranks.index(world.rank())]
    items = [views.as_array(tape.snapshot(tensors[x])) for x in row]
    return items if value.is_list else items[0]


def _show(op: JobOp, result: Tensor | list[Tensor] | None) -> None:
    """A watcher with no callback prints, on the first rank that holds the value."""
    for x in result if isinstance(result, list) else [result]:
        if x is not None and world.rank() in x.placement:
            whole = x.numpy()
            if world.rank() == x.placement.ranks[0]:
                print(f"{op.type} {op.inputs[0]}: {whole}", flush=True)
