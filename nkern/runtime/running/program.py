"""The one way to run a plan. Eager calls, `jit`, kernels and launched jobs all end in `Program.run`."""

import functools
from collections.abc import Sequence
from typing import Any

from nkern.arrays import foreign, loans, memory
from nkern.arrays.devices import AnyArray, DeviceArray, gpu, public
from nkern.arrays.picking import picker
from nkern.infer.dtypes import DType, uint8
from nkern.infer.errors import ArgumentError, user_line
from nkern.infer.ir.graph import Leaf
from nkern.infer.ir.numbers import Tape
from nkern.infer.ir.steps import RoutineStep
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.buffers import shareable_inputs
from nkern.infer.passes.plan import Plan
from nkern.runtime import gather_warnings, interrupts, views, world
from nkern.runtime.collector import collector_paused
from nkern.runtime.running import destinations
from nkern.runtime.running.bindings import NO_EFFECTS, Effects, Inputs, Leaves, Source
from nkern.runtime.running.executable import Caller, Executable
from nkern.runtime.running.ledger import Ledger
from nkern.runtime.running.results import Place, Results, arrays_to_copy, shards_to_copy
from nkern.runtime.tensor_data import Tensor

# For each output, the caller's array that the kernels write it to, or None.
_Targets = list[AnyArray | None]

_JOB = Caller()


class Program:
    """A plan, tied to the arguments and results of the calls that have one key.

    Attributes:
        results: what is made of the outputs. By default, each that has no effect is returned as it is.
        is_local: whether it takes and gives plain arrays, and knows nothing of other ranks.
        calls, next_review: how often its cache has seen Python run it, and when it next asks if that is often enough.
        owned: the positions of the leaves that it spends or assigns into.
        result_specs: the spec of each result, if they are just the outputs.
        copies: the outputs that are copied after the run, since something else can see their memory.
        recipes: how its fingerprints are made, unless this rank is alone.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: Inputs,
        effects: Effects = NO_EFFECTS,
        results: Results | None = None,
        caller: Caller = _JOB,
        is_local: bool = False,
    ) -> None:
        self.plan = plan
        self.inputs = inputs
        self.effects = effects
        count = len(plan.outputs) - len(effects.assigned) - len(effects.reduced)
        self.results = results or Results([Place(False, at) for at in range(count)], count, are_outputs=True)
        self.is_local = is_local
        self._caller = caller
        self.calls = 0
        self.next_review = 1

        self.owned = effects.owned
        self.result_specs = plan.output_specs[: self.results.count] if self.results.are_outputs else None
        self._overwritable = effects.overwritable(inputs)
        self._arrays = inputs.array_positions()
        self._shards = inputs.shard_positions()
        self._tensors_of = picker(list(self._shards.values()))
        self._other_readers = inputs.other_readers()
        self._checked_keys: list[object] | None = None
        self.recipes = None if is_local or world.world_size() == 1 else inputs.recipes(plan)
        if is_local:
            self.copies = arrays_to_copy(plan.outputs)
        else:
            borrowing = {*self.results.borrowing, *(output for _, output in effects.reduced)}
            self.copies = shards_to_copy(plan.outputs, borrowing, self._arrays, self._overwritable)

        # What a run would otherwise work out each time.
        self._no_fingerprints = (0,) * len(plan.outputs)
        self._has_effects = bool(self.copies or self.owned or effects.reduced)
        self._gives_wholes = all(view is None or view.is_whole for view in plan.outputs)
        self._gives_cupy = is_local and gpu().name in plan.arenas
        # The outputs that only have effects need no tensors.
        self._wrapped_specs = self.result_specs if self.result_specs is not None else plan.output_specs
        self._runs_python = any(isinstance(step, RoutineStep) and step.call.function for step in plan.kernels)
        self._needs_only_kernels = is_local and self.is_plain and not self._gives_cupy

    @classmethod
    def on_arrays(cls, plan: Plan, threads: int | None = None, tape: Tape | None = None) -> "Program":
        """Return the program that takes a row-major array for each input of a plan, and gives its outputs.

        A plan that may have loops needs its graph's `tape`, which has their counters.
        """
        sources: list[tuple[Source, DType]] = [(None, uint8)] * len(plan.inputs)
        for index, spec in plan.input_specs.items():
            sources[index] = (Leaf(index), spec.dtype)
        inputs = Inputs(sources, tape or Tape(), count=len(sources), arrays=range(len(sources)))
        return cls(plan, inputs, caller=Caller(threads=threads), is_local=True)

    @property
    def is_plain(self) -> bool:
        """Whether its inputs are just its leaves and its results just its outputs, as in most small calls."""
        return self.inputs.are_leaves() and self.results.are_outputs and not self._has_effects

    @functools.cached_property
    def executable(self) -> Executable:
        """The plan, bound to its targets."""
        if not self.is_local:
            for placement in self.plan.placements:
                world.check_placement(placement)
        with collector_paused():
            return Executable(self.plan, self._caller)

    @functools.cached_property
    def shareable(self) -> list[set[int]]:
        """For each output, the inputs whose very memory it could be given in place of its own."""
        dense = {index for index, kind in enumerate(self.plan.inputs) if kind}
        return [each & dense for each in shareable_inputs(self.plan.steps, self.plan.outputs)]

    def layouts(self) -> dict[int, TensorSpec]:
        """Return the layout in which it takes each tensor that it reads, by its position among the leaves."""
        specs = self.plan.input_specs
        return {at: specs[index] for index, at in self._shards.items() if index in specs}

    def run(self, leaves: Leaves, out: object = None) -> list[Any]:
        """Return the results, having assigned into and spent the arguments that the function does.

        A local program writes its results to `out`, an array or a tuple of them, as if it had copied its operands.
        """
        executable = self.executable
        targets = None
        if out is not None:
            given = out if type(out) is tuple else (out,)
            outs = destinations.checked_outs(given, self.result_specs)
            targets = self._writable_targets(leaves, [*outs, *[None] * len(self.effects.assigned)])
        if self._needs_only_kernels:
            results = executable.run(leaves, (), [], targets)
        elif self.owned:
            results = interrupts.uninterrupted(self._run_steps, executable, leaves, targets)
        else:
            results = self._run_steps(executable, leaves, targets)
        if out is None:
            return results
        for target, result, array in zip(outs, results, given, strict=True):
            if result is not target:
                target[...] = DeviceArray.of(result) if self._gives_cupy else result
            foreign.mark_written(array)
        return list(given)

    def _run_steps(self, executable: Executable, leaves: Leaves, targets: _Targets | None) -> list[Any]:
        inputs, results = self.inputs, self.results
        if self.plan.gathers:
            gather_warnings.warn_of_plan(self.plan.gathers, user_line() if self._caller.is_eager else "")
        if inputs.captured:
            leaves = [*leaves, *inputs.captured]
            for x in inputs.captured:
                x._bring_up_to_date()
        numbers = inputs.tape.replay(leaves) if inputs.tape.entries else ()
        tensors = self._tensors_of(leaves)
        arrays = [x._shard for x in tensors]
        for index, read in self._other_readers:
            arrays.insert(index, read(leaves, numbers))
        # The keys are read after the shards, so that a change between the two is noticed.
        keys = [x._key for x in tensors]
        if keys != self._checked_keys:
            self._check_unchanged(leaves, arrays)
            self._checked_keys = keys
        if self.owned:
            targets = self._prepare_writes(leaves, targets)
        if executable.overwritten:
            executable.own(arrays)
        ledger = Ledger(self.recipes, leaves, numbers) if self.recipes else None
        written: list[int] = []
        lent = loans.begin([*arrays, *(targets or ())]) if loans.living or loans.returned else None
        try:
            outputs: list[Any] = executable.run(arrays, numbers, written, targets, ledger)
        except BaseException:
            self._spend_half_written(leaves, arrays, written)
            raise
        finally:
            if lent:
                loans.end(lent)
        fingerprints = ledger.outputs() if ledger else self._no_fingerprints
        if self._has_effects:
            self._apply_effects(leaves, outputs, fingerprints)
        if self.is_local:
            if self._gives_cupy:
                outputs = _as_cupy(outputs, targets or ())
        elif self._gives_wholes:
            outputs = Tensor._holding_each(self._wrapped_specs, outputs, fingerprints)
        else:
            outputs = list(map(Tensor._holding, self._wrapped_specs, outputs, fingerprints))
        for at in results.forms:
            views.attach(outputs[at], results.forms[at])
        if results.are_outputs:
            return outputs[: results.count] if self._has_effects else outputs
        return results.gathered(leaves, outputs, numbers)

    def _check_unchanged(self, leaves: Leaves, arrays: Sequence[AnyArray | None]) -> None:
        """Refuse a tensor that is no longer as it was when this program was chosen, or kernels would read past it."""
        for index, at in self._shards.items():
            if index not in self.plan.input_specs:
                continue
            leaves[at]._check_usable()
            shard, spec = arrays[index], self.plan.input_specs[index]
            if shard is None:
                fits = self.plan.rank not in spec.placement
            elif self.plan.inputs[index]:
                fits = shard.flags.c_contiguous and (shard.shape, shard.dtype) == self.plan.inputs[index]
            else:
                fits = shard.strides == self.inputs.strides.get(index, shard.strides)
            if not fits or leaves[at].spec is not spec:
                fix = "Guard the tensor with a lock, or give each thread a copy."
                raise ArgumentError("another thread changed a tensor's layout while this call was reading it.", fix)

    def _prepare_writes(self, leaves: Leaves, targets: _Targets | None) -> _Targets | None:
        """Make the leaves ready to be changed, and return where the kernels write their outputs."""
        for at in self.owned:
            x = leaves[at]
            if type(x) is not Tensor:
                destinations.check_assignable(x, leaves)
            elif x._views:
                x._expire_views()
        if not self.is_local or targets is not None:
            return targets
        targets = [None] * len(self.plan.outputs)
        for at, output in self.effects.assigned:
            targets[output] = leaves[at]
        return self._writable_targets(leaves, targets)

    def _writable_targets(self, leaves: Leaves, targets: _Targets) -> _Targets:
        """Return those of the arrays for the outputs that the kernels can write to, with None for the others."""
        writable: _Targets = [None] * len(targets)
        # A call that fails must leave them as they were.
        if self.executable.can_fault or self._runs_python:
            return writable
        for output, target in enumerate(targets):
            if target is None or not target.flags.c_contiguous:
                continue
            for index, at in self._arrays.items():
                if not destinations.overlaps(leaves[at], target):
                    continue
                if index not in self.shareable[output] or not destinations.is_same_memory(leaves[at], target):
                    break
            else:
                writable[output] = target
        return writable

    def _spend_half_written(self, leaves: Leaves, arrays: Sequence[object], written: Sequence[int]) -> None:
        tensors = {index: leaves[self._overwritable[index]] for index in written}
        damaged = [x for index, x in tensors.items() if x._shard is arrays[index]]
        Tensor._spend(damaged, "half overwritten by a call that failed")

    def _apply_effects(self, leaves: Leaves, outputs: list[Any], fingerprints: Sequence[object]) -> None:
        specs, effects = self.plan.output_specs, self.effects
        for output in self.copies:
            outputs[output] = memory.copy(outputs[output])
        for at, output in effects.reduced:
            x = leaves[at]
            if x._key is not None and type(fingerprints[output]) is int:
                origin = x._origin
                x._hold(x.spec, x._shard, Tensor._holding(specs[output], outputs[output]))
                x._origin = origin
        for at, output in effects.assigned:
            x, shard = leaves[at], outputs[output]
            if type(x) is not Tensor:
                if shard is not None and shard is not x:
                    destinations.write(x, shard)
            elif shard is x._shard and x._key is specs[output] and x._view is None:
                # It was updated in place, so all else that it holds is still true.
                x._origin = None
                x._fingerprint = fingerprints[output]
            elif x._base is x:
                x._hold(specs[output], shard)
                x._fingerprint = fingerprints[output]
            else:
                x._write_to_base(Tensor._holding(specs[output], shard, fingerprints[output]))
        if effects.donated:
            Tensor._spend(map(leaves.__getitem__, effects.donated), "donated to a jit call")


def _as_cupy(outputs: Sequence[AnyArray], targets: Sequence[object]) -> list[object]:
    """Return the outputs as the caller is to have them. Those that were written to its own arrays stay as they are."""
    return [x if any(x is target for target in targets) else public(x) for x in outputs]
