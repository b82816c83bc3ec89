"""A traced function's plan, with the ways its arguments go in and its results come out."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import DeviceArray, is_cupy_array, public
from nkern.arrays.transfers import to_host
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, GatherWarning, user_line, warn
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Leaf, Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.cluster import Cluster
from nkern.infer.layout.drawing import bytes_text
from nkern.infer.layout.sbp import sbp_text
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.aliases import shareable_inputs
from nkern.infer.passes.gathers import Gather
from nkern.infer.passes.plan import Plan, make_plan
from nkern.infer.passes.schedule import Strides
from nkern.infer.passes.simplify import live_values
from nkern.runtime import interrupts, profiles, views, world
from nkern.runtime.executable import Executable
from nkern.runtime.fingerprints import ConstantReader, Reader, Recipes, reader_of
from nkern.runtime.ledger import Ledger
from nkern.runtime.results import Results, outputs_to_copy
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import ARRAYS, Trace

# Takes the graph, the outputs, the rank, the inputs' strides, and the indices of those that may be overwritten.
Planner = Callable[[Graph, Sequence[Value], int, Strides, Collection[int]], Plan]

_warned: set[tuple[str, str]] = set()


def plain_planner(fuse: str = "parallel", cluster: Cluster | None = None) -> Planner:
    """Return what plans a job in the layouts that it was traced with."""
    return functools.partial(make_plan, profile=cluster or profiles.device_profile(), fuse=fuse)


class Program:
    """Runs a trace on new arguments of the same signature.

    Attributes:
        plan: what this rank does.
        results: what the function returned.
        captured: the tensors that an eager call reads besides its operands, as a user's op may in its gradient.
        sources: where each input comes from, and its dtype.
        assigned: the position of each argument that it assigns into, and the output that is its new value.
        gives_outputs: whether the results are the plan's other outputs, in order.
        is_direct: whether that is all, and the inputs are just its arguments, as in most small calls.
        calls: how many times Python has run it.
        forms: as `Results` has them.
        copies: the outputs that are copied after the run, since something else can see their memory.
        recipes: how its fingerprints are made, unless this rank is alone.
        kinds: for each 0-d tensor of which it matters, by position, whether it is taken to be a scalar.
        owned: the positions of the tensors that it spends or assigns into.
    """

    def __init__(
        self,
        trace: Trace,
        count: int,
        results: Sequence[Any],
        donated: Sequence[int],
        planner: Planner,
        is_eager: bool = False,
        is_asked: bool = False,
        may_share: bool = False,
    ) -> None:
        """The first `count` of the trace's leaves are arguments, and `donated` lists those that are spent.

        If machine code `is_asked` for, it is compiled however small it is. Unless its results `may_share` the
        memory of its arguments, only those that are views do.
        """
        self.calls, self._is_asked = 0, is_asked
        graph, solo = trace.graph, trace.solo
        self.results = Results(trace, results, donated)
        outputs, self.results.outputs = self.results.outputs, []

        def output(value: Value) -> int:
            outputs.append(value)
            return len(outputs) - 1

        for at in trace.writes.first_write:
            trace.value(trace.stand_ins[at])
        now = [x._value if isinstance(x, Tensor) else None for x in trace.stand_ins]
        self.assigned = [
            (leaf, output(x)) for leaf, x in enumerate(now) if x is not None and x is not trace.initial[leaf]
        ]
        self._twins = [(leaf, output(x)) for leaf, x in _reduced_arguments(trace, now, outputs, donated)]
        self.captured: list[Tensor] = trace.leaves[count:]
        self._donated = [leaf for leaf in donated if isinstance(trace.leaves[leaf], Tensor | TensorSpec)]
        self.tape, self.is_solo, self._is_eager = graph.tape, solo, is_eager
        inputs = sorted((x for x in graph.values if isinstance(x.op, Input)), key=lambda x: x.input_index)
        self.sources = [(source, x.dtype) for source, x in zip(graph.sources, inputs, strict=True)]
        self._readers = [_reader(source, dtype, trace.leaves) for source, dtype in self.sources]
        self.owned = given = {*self._donated, *(leaf for leaf, _ in self.assigned)}
        leaves = {i: x.position for i, x in enumerate(graph.sources) if isinstance(x, Leaf)}
        hosts = {index for index, leaf in leaves.items() if isinstance(trace.leaves[leaf], ARRAYS)}
        self._owners = {
            i: leaf for i, leaf in leaves.items() if leaf in given and not graph.sources[i].twin and i not in hosts
        }
        self._arrays = [(index, leaves[index]) for index in hosts]
        self._arguments = {
            i: at for i, at in leaves.items() if at < count and i not in hosts and not graph.sources[i].twin
        }
        rank = 0 if solo else world.rank()
        self.plan = planner(graph, outputs, rank, trace.strides, self._owners)
        self._specs, self._strides = self.plan.output_specs, trace.strides
        # The index of each input that is a tensor's shard, and the tensor's position.
        self._tensors = [
            (i, at) for i, at in enumerate(self._readers) if type(at) is int and i in self.plan.input_specs
        ]
        self._checked_keys: list[Any] | None = None
        self._runs_python = any(step.call and step.call.function for step in self.plan.kernels)
        if solo:
            self.copies = [at for at, view in enumerate(self.plan.outputs) if _is_shared(view, self.plan.outputs[:at])]
        else:
            borrowing = self.results.borrowing() | {index for _, index in self._twins}
            # A scalar would otherwise keep the tensor that it was taken from alive, and from being changed in place.
            borrowing |= {at for at, spec in enumerate(self._specs) if may_share and spec.shape}
            self.copies = outputs_to_copy(self.plan.outputs, borrowing, hosts, self._owners)
        self.recipes = None if solo or world.world_size() == 1 else _recipes(self.plan, trace, hosts)
        self.forms = self.results.forms
        self.kinds = {at: x._is_scalar for at in trace.kinds if isinstance(x := trace.leaves[at], Tensor)}
        self._writes, self._overlaps = trace.writes, trace.writes.assumptions(trace.leaves)
        trace.writes.forget_values()
        self._has_effects = bool(self.copies or self._twins or self.assigned or self._donated)
        self._gives_wholes = all(view is None or view.is_whole for view in self.plan.outputs)
        self._exports = solo and "cuda" in self.plan.arenas
        self.gives_outputs = self.results.are_outputs and not self._twins
        is_plain = self.gives_outputs and not (self._has_effects or self._exports or self.tape.entries)
        self.is_direct = is_plain and [*leaves.values()] == [*range(count)] == [*range(len(inputs))]

    @functools.cached_property
    def executable(self) -> Executable:
        """The plan, bound to its targets."""
        if not self.is_solo:
            for placement in self.plan.placements:
                world.check_placement(placement)
        return Executable(self.plan, None, self._is_asked)

    @functools.cached_property
    def shareable(self) -> list[set[int]]:
        """For each output, the inputs whose very memory it could be given in place of its own."""
        dense = {index for index, kind in enumerate(self.plan.inputs) if kind}
        return [each & dense for each in shareable_inputs(self.plan.steps, self.plan.outputs)]

    def layouts(self) -> dict[int, TensorSpec]:
        """Return the layout in which it takes each tensor that it reads, by its position among the arguments."""
        return {self._arguments[i]: spec for i, spec in self.plan.input_specs.items() if i in self._arguments}

    def fits(self, leaves: Sequence[Any]) -> bool:
        """Return whether leaves with the right keys are also scalars, and overlap, as those that were traced."""
        if self.kinds and any(leaves[at]._is_scalar is not is_scalar for at, is_scalar in self.kinds.items()):
            return False
        return not self._writes.count or self._writes.assumptions(leaves) == self._overlaps

    def run(self, leaves: list[Any], out: list[Any] | None = None) -> list[Any]:
        """Return the results, having assigned into and spent the arguments that the function does."""
        executable = self.executable
        if self.is_solo and self.is_direct:
            return executable.run(leaves, (), [], out)
        if self.owned:
            return interrupts.uninterrupted(self._run, executable, leaves, out)
        return self._run(executable, leaves, out)

    def _run(self, executable: Executable, leaves: list[Any], out: list[Any] | None) -> list[Any]:
        if self.plan.gathers:
            _warn_of(self.plan.gathers, user_line() if self._is_eager else "")
        if self.captured:
            leaves = leaves + self.captured
            for x in self.captured:
                x._bring_up_to_date()
        numbers = self.tape.replay(leaves) if self.tape.entries else ()
        inputs = [leaves[at]._shard if type(at) is int else at(leaves, numbers) for at in self._readers]  # type: ignore[operator]
        if (keys := [leaves[at]._key for _, at in self._tensors]) != self._checked_keys:
            self._check_unchanged(leaves, inputs)
            self._checked_keys = keys
        if self.assigned:
            self._check_assignable(leaves)
            if self.is_solo and out is None:
                out = self._direct(leaves, [*[None] * self.assigned[0][1], *(leaves[x] for x, _ in self.assigned)])
        ledger = Ledger(self.recipes, leaves, numbers) if self.recipes else None
        for leaf in self.owned:
            if type(leaves[leaf]) is Tensor and leaves[leaf]._views:
                leaves[leaf]._expire_views()
        if executable.overwritten:
            executable.own(inputs)
        written: list[int] = []
        try:
            shards: list[Any] = executable.run(inputs, numbers, written, out, ledger)
        except BaseException:
            owners = [(leaves[self._owners[index]], inputs[index]) for index in written]
            Tensor._spend([x for x, shard in owners if shard is x._shard], "half overwritten by a call that failed")
            raise
        fingerprints = ledger.outputs() if ledger else ()
        if self._has_effects:
            self._apply_effects(leaves, shards, fingerprints or [0] * len(shards))
        if self._exports:
            shards = [x if any(x is y for y in out or ()) else public(x) for x in shards]
        elif not self.is_solo and self._gives_wholes:
            shards = Tensor._holding_each(self._specs, shards)
        elif not self.is_solo:
            shards = [*map(Tensor._holding, self._specs, shards)]
        for at, fingerprint in enumerate(fingerprints):
            shards[at]._fingerprint = fingerprint
        for at, view in self.forms.items():
            views.attach(shards[at], view)
        if self.gives_outputs:
            return shards[: self.results.count] if self.assigned else shards
        return self.results.gathered(leaves, shards, numbers)

    def _check_unchanged(self, leaves: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Refuse a tensor that is no longer as it was when this program was chosen, or kernels would read past it."""
        for index, at in self._tensors:
            leaves[at]._check_usable()
            shard, spec = inputs[index], self.plan.input_specs[index]
            if shard is None:
                fits = self.plan.rank not in spec.placement
            elif self.plan.inputs[index]:
                fits = shard.flags.c_contiguous and (shard.shape, shard.dtype) == self.plan.inputs[index]
            else:
                fits = shard.strides == self._strides.get(index, shard.strides)
            if not fits or leaves[at].spec is not spec:
                fix = "Guard the tensor with a lock, or give each thread a copy."
                raise ArgumentError("another thread changed a tensor's layout while this call was reading it.", fix)

    def _apply_effects(self, leaves: Sequence[Any], shards: list[Any], fingerprints: Sequence[Any]) -> None:
        for index in self.copies:
            shards[index] = memory.copy(shards[index])
        for leaf, index in self._twins:
            x, origin = leaves[leaf], leaves[leaf]._origin
            if x._key is not None and type(fingerprints[index]) is int:
                x._hold(x.spec, x._shard, Tensor._holding(self._specs[index], shards[index]))
                x._origin = origin
        for leaf, index in self.assigned:
            if isinstance(x := leaves[leaf], Tensor) and x._base is not x:
                views.assign(x, (), Tensor._holding(self._specs[index], shards[index], fingerprints[index]))
            elif isinstance(x, Tensor):
                x._hold(self._specs[index], shards[index])
                x._fingerprint = fingerprints[index]
            elif shards[index] is not None and shards[index] is not leaves[leaf]:
                leaves[leaf][...] = shards[index] if type(leaves[leaf]) is DeviceArray else _on_host(shards[index])
        if self._donated:
            Tensor._spend(map(leaves.__getitem__, self._donated), "donated to a jit call")

    def run_into(self, leaves: list[Any], out: Any) -> Any:
        """Run on plain arrays, and write the results to `out`, as if the operands had been copied first."""
        outs = self.check_outs(out if type(out) is tuple else (out,))
        direct = self._direct(leaves, [*outs, *[None] * len(self.assigned)])
        for target, result in zip(outs, self.run(leaves, direct), strict=True):
            if result is not target:
                target[...] = DeviceArray.of(result) if self._exports else result
        for x in out if type(out) is tuple else (out,):
            foreign.mark_written(x)
        return out

    def _direct(self, leaves: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
        """Return those of the arrays for the outputs that the kernels can write to, with None for the others."""
        # A call that fails must leave them as they were.
        if self.executable.can_fault or self._runs_python:
            return [None] * len(targets)
        found = list(targets)
        for at, target in enumerate(targets):
            if target is None or not target.flags.c_contiguous:
                found[at] = None
                continue
            for index, position in self._arrays:
                if _may_overlap(x := leaves[position], target) and not (
                    index in self.shareable[at] and _is_same(x, target)
                ):
                    found[at] = None
        return found

    def check_outs(self, given: Sequence[Any]) -> list[Any]:
        """Return our view of each array that is to hold a result, having refused any that cannot."""
        if len(given) != self.results.count or not self.results.are_outputs:
            fix = "Pass an array for a function that returns one, and a tuple for one that returns several."
            raise ArgumentError(f"out has {len(given)} array(s), which is not what the function returns.", fix)
        outs = list(map(_checked_out, given, self._specs))
        if outs[1:] and any(_may_overlap(a, b, np.shares_memory) for a, b in itertools.combinations(outs, 2)):
            raise _OutError("two arrays of out overlap.", "Pass one of its own for each result.")
        return outs

    def _check_assignable(self, leaves: Sequence[Any]) -> None:
        for leaf, _ in self.assigned:
            if not isinstance(array := leaves[leaf], ARRAYS):
                continue
            if not array.flags.writeable:
                raise ArgumentError(
                    "the function assigns into a read-only or byte-swapped array.", "Pass a copy of it."
                )
            if any(x is not array and _may_overlap(x, array, np.shares_memory) for x in leaves):
                raise ArgumentError("the function assigns into an array that overlaps another.", "Pass a copy of one.")


class _OutError(ArgumentError, TypeError):
    """NumPy raises a ValueError for an `out` of the wrong shape, and a TypeError for one of the wrong type."""


def _checked_out(out: Any, spec: TensorSpec) -> Any:
    if isinstance(out, np.ndarray):
        out = np.asarray(out)
    else:
        out = DeviceArray.of(out) if is_cupy_array(out := foreign.viewed(out)) else out
    library = "CuPy" if spec.placement.device == "cuda" else "NumPy"
    is_array = isinstance(out, DeviceArray if library == "CuPy" else np.ndarray)
    if not is_array or not out.flags.writeable:
        raise _OutError(f"out is {'read-only' if is_array else f'not a {library} array'}.", "Pass a writable array.")
    if out.shape != spec.shape or out.dtype != spec.dtype:
        raise _OutError(
            f"out is {out.shape} {out.dtype}, but the result is {spec.shape} {spec.dtype}.",
            "Pass an array of the result's shape and dtype.",
        )
    if (
        0 in out.strides
        and out.size
        and any(n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True))
    ):
        raise _OutError("out is a broadcast view, whose elements share memory.", "Pass an array of its own.")
    return out


def _warn_of(gathers: Sequence[Gather], line: str) -> None:
    """Warn once for each op and line. An eager call's program serves every line that makes it."""
    for op, traced_at, operand, nbytes in gathers:
        if (op, line or traced_at) not in _warned:
            _warned.add((op, line or traced_at))
            warn(
                f"{op} at {line or traced_at} has to gather a {operand.shape} {operand.dtype} tensor that is "
                f"{sbp_text(operand.sbp)}, so each rank holds {bytes_text(nbytes)} ({nbytes} bytes) of it. "
                "Split it along an axis that the op can keep, or gather it yourself with .to(sbp=nk.B).",
                GatherWarning,
            )


def _reader(source: Any, dtype: dtypes.DType, examples: Sequence[Any]) -> Callable[[Any, Any], Any] | int:
    """Return what finds an input's array among a call's leaves and numbers, or the position of its tensor."""
    if isinstance(source, Number):
        return source.reader(dtype)
    if not isinstance(source, Leaf):
        return lambda leaves, numbers: source
    position = source.position
    if not isinstance(examples[position], Tensor):
        return lambda leaves, numbers: leaves[position]
    if source.twin:
        return lambda leaves, numbers: leaves[position]._twin._shard
    return position


def _on_host(array: Any) -> Any:
    return to_host(array) if type(array) is DeviceArray else array


def _may_overlap(x: Any, array: Any, test: Callable[[Any, Any], Any] = np.may_share_memory) -> bool:
    return array.overlaps(x) if type(array) is DeviceArray else isinstance(x, np.ndarray) and test(x, array)


def _is_same(x: Any, array: Any) -> bool:
    """Return whether two row-major arrays cover the same memory."""
    starts = (each.address if type(each) is DeviceArray else memory.address(each) for each in (x, array))
    return x is array or (x.nbytes == array.nbytes and len(set(starts)) == 1)


def _is_shared(view: Any, earlier: Sequence[Any]) -> bool:
    """A plain array that is a result must share no memory, even among its own elements."""
    if view.buffer.kind in ("constant", "input"):
        return True
    broadcast = any(extent > 1 and not stride for extent, stride in zip(view.shape, view.strides, strict=True))
    return broadcast or any(other.buffer is view.buffer for other in earlier)


def _recipes(plan: Plan, trace: Trace, hosts: Collection[int]) -> Recipes:
    def reader(index: int) -> Reader:
        if index in trace.fingerprints:
            return ConstantReader(trace.fingerprints[index])
        return reader_of(trace.graph.sources[index], plan.input_specs[index], index in hosts)

    return Recipes(plan, reader)


def _reduced_arguments(
    trace: Trace, now: Sequence[Value | None], outputs: Sequence[Value], donated: Sequence[int]
) -> list[tuple[int, Value]]:
    """Return each pending argument that the job reduces anyway, and its reduced form, to be kept for next time."""
    pending = {
        x: leaf
        for leaf, x in enumerate(trace.initial)
        if x is not None
        and isinstance(x.op, Input)
        and x.resolved
        and x.twin is None
        and x is now[leaf]
        and leaf not in donated
    }
    live = live_values(trace.graph.values, outputs) if pending else []
    needed = {(x, spec) for value in live for x, spec in zip(value.inputs, value.signature.inputs, strict=True)}
    return [
        (leaf, x.graph.box(x, x.resolved)) for x, leaf in pending.items() if x.resolved and (x, x.resolved) in needed
    ]
