"""Finds the loops that step large arrays by stencils, and puts a `StencilLoop` in place of each.

What a step computes without those arrays, such as the time or a source's strength, stays in an ordinary loop. That runs
first, and stacks the values that the stencils read.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.ir import regions
from nkern.infer.ir.builtin import Box, Broadcast, Constant, Iota
from nkern.infer.ir.graph import Region, Value
from nkern.infer.ir.op import Stated
from nkern.infer.ir.scalar import check
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import LARGE
from nkern.infer.passes.simplify import simplify
from nkern.infer.passes.stencils.blocking import choose_blocking
from nkern.infer.passes.stencils.body import UnsuitableError, plan_body
from nkern.infer.passes.stencils.candidates import is_candidate
from nkern.infer.passes.stencils.primitive import StencilLoop
from nkern.infer.passes.stencils.scheduling import Iterations
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.loops import Loop, Result, stack_spec
from nkern.infer.primitives.movement import Concat, Reshape, Slice, Transpose, Update

# A tensor of up to this share of the grid's elements is not on the grid: it is a number, a boundary or a profile.
_SMALL_SHARE = 1 / 8


def block_stencil_loops(values: Sequence[Value], outputs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Return the values and the outputs, with the loops blocked that gain by it."""
    kept: list[Value] = []
    stand_ins: dict[Value, Value] = {}
    results: dict[Value, list[Value]] = {}
    for old in values:
        if isinstance(old.op, Result) and old.inputs[0] in results:
            stand_ins[old] = results[old.inputs[0]][old.op.index]
            continue
        value = old
        if not stand_ins.keys().isdisjoint(old.inputs):
            value = stand_ins[old] = old.rewired(tuple(stand_ins.get(x, x) for x in old.inputs), old.signature)
        added = [value]
        if is_candidate(value):
            with contextlib.suppress(UnsuitableError):
                added, results[old] = _Splitter(value).values()
        kept += added
    if not results:
        return list(values), list(outputs)
    # This takes the grid out of the ordinary loops, and drops those that are left with nothing to do.
    return simplify(kept, [stand_ins.get(x, x) for x in outputs], False)


def _is_local(value: Value) -> bool:
    """Return whether each element of a value comes from elements at known places."""
    op = value.op
    if isinstance(op, Map):
        return op.function is not check
    if isinstance(op, Slice | Update):
        return not op.numbers
    return isinstance(op, Box | Broadcast | Concat | Constant | Iota | Reshape | Transpose)


class _Splitter:
    """Parts a loop into its stencils and the rest."""

    def __init__(self, loop: Value) -> None:
        assert isinstance(loop.op, Loop)
        self._loop = loop
        self._op = op = loop.op
        (body,) = loop.regions
        self._body = body
        self._grid = max(op.needs[: op.carries], key=lambda spec: spec.size)
        large = [at for at in range(op.carries) if self._is_large(body.parameters[at])]
        # The carries on the grid that the body changes, and those that it passes on as they are.
        self._fields = [at for at in large if body.results[at] is not body.parameters[at]]
        self._unchanged = [at for at in large if at not in self._fields]
        self._added: list[Value] = []

    def values(self) -> tuple[list[Value], list[Value]]:
        """Return the values that do the loop's work, and which of them stands for each of its results."""
        loop, op, body = self._loop, self._op, self._body
        inside, read = self._stencils()
        positions = {x: at for at, x in enumerate(body.parameters)}
        lasting = {*self._unchanged, *range(op.carries + op.sequences, len(op.needs))}
        captured = [x for x in read if positions.get(x) in lasting]
        bounds = body.parameters[len(op.needs) - op.controls :]
        rows = [x for x in read if positions.get(x) not in lasting]
        # All but the rows of sequences have to be worked out first, and stacked.
        stacked = [x for x in rows if positions.get(x, 0) < op.carries]
        if any(map(self._is_large, rows)) or op.count * sum(x.size for x in stacked) > self._grid.size:
            raise UnsuitableError
        if stacked and not op.is_counted:
            # A stack needs a length.
            raise UnsuitableError

        others = self._ordinary_loop(stacked)
        sources = dict(zip(body.parameters, loop.inputs, strict=True))
        sources |= zip(stacked, others[len(op.results) :], strict=True)
        parameters = [*(body.parameters[at] for at in self._fields), *rows, *captured, *bounds]
        needs = [op.needs[at] for at in self._fields]
        needs += [_whole(sources[x].spec) for x in rows]
        needs += [op.needs[positions[x]] if self._is_large(x) else _whole(sources[x].spec) for x in captured]
        needs += [op.needs[positions[x]] for x in bounds]
        if any(spec.pending or spec.placement is not op.placement for spec in needs):
            raise UnsuitableError

        following = tuple(body.results[at] for at in self._fields)
        region = Region(tuple(parameters), tuple(x for x in body.values if x in inside), following)
        split = [at for at in range(len(self._fields), len(needs)) if not needs[at].is_broadcast]
        count = op.count if op.is_counted else None
        blocking = choose_blocking(plan_body(region, split), needs, count)
        iterations = Iterations(count, range(len(self._fields), len(self._fields) + len(rows)), op.reverse)
        stencils = StencilLoop(blocking, iterations, tuple(needs))
        operands = [sources[x] for x in parameters]
        results = others[: len(op.results)]
        for output, at in enumerate(self._fields):
            results[at] = self._add(stencils, operands, output)
        for at in self._unchanged:
            results[at] = self._add(Box(op.needs[at]), [loop.inputs[at]])
        return self._added, results

    def _is_large(self, x: Value) -> bool:
        return x.size > _SMALL_SHARE * self._grid.size

    def _stencils(self) -> tuple[set[Value], list[Value]]:
        """Return the values that make the fields' next values, and what else those read."""
        op, body = self._op, self._body
        fields = [body.parameters[at] for at in self._fields]
        on_grid = regions.dependents(body.values, fields)
        if not fields or any(x in on_grid for at, x in enumerate(body.results) if at not in self._fields):
            raise UnsuitableError
        changing = [x for at, x in enumerate(body.parameters[: op.carries + op.sequences]) if at not in self._unchanged]
        varying = regions.dependents(body.values, [*changing, *(x for x in body.values if not _is_local(x))])
        computed = set(body.values)

        def is_inside(x: Value) -> bool:
            return x in computed and (x in on_grid or self._is_large(x) or x not in varying)

        inside, read = regions.enclosed(set(fields), [body.results[at] for at in self._fields], is_inside)
        for x in inside:
            if not _is_local(x) or x.spec.pending or x.placement is not op.placement:
                raise UnsuitableError
        return inside, read

    def _ordinary_loop(self, stacked: Sequence[Value]) -> list[Value]:
        """Add the loop as it was, but that it also stacks some values. Return its results."""
        op, body = self._op, self._body
        specs = (*op.results, *(stack_spec(x.spec, op.count) for x in stacked))
        loop = self._add(replace(op, results=specs), self._loop.inputs)
        loop.regions = (body._replace(results=(*body.results, *stacked)),)
        return [self._add(Result(index, spec), [loop]) for index, spec in enumerate(specs)]

    def _add(self, op: Stated, inputs: Sequence[Value], output: int = 0) -> Value:
        loop = self._loop
        signature = op.signature([x.spec for x in inputs], output)
        value = Value(loop.graph, op, tuple(inputs), signature, signature.output, loop.label, loop.line)
        value.output = output
        value.phase = loop.phase
        self._added.append(value)
        return value


def _whole(spec: TensorSpec) -> TensorSpec:
    """Return the layout in which every rank has all of a small tensor."""
    if spec.is_broadcast and not spec.pending:
        return spec
    if spec.boxing_disabled or spec.size * spec.dtype.itemsize >= LARGE:
        raise UnsuitableError
    return spec.moved(sbp=[B] * spec.placement.ndim)
