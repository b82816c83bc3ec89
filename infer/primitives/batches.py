"""The primitives by which values enter and leave micro-batches.

What lies between them is traced once for all the `Parts` that are alike, and is differentiated and laid out like the
rest of the graph. Only then does `passes.outlining` make it the body of a loop, so none of these is ever lowered.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nkern.infer.errors import ShapeError
from nkern.infer.ir.factors import Axes, Axis, Factors, parse
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Backward, Factored, Form, Specs
from nkern.infer.ir.phases import Parts
from nkern.infer.ir.regions import dependents
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.movement import Slice, Window


@dataclass(frozen=True)
class TakePart(Factored):
    """The rows of one micro-batch.

    A split batch is cut at multiples of the count, so that every part has the same cuts. One whose boxing is disabled
    keeps its own, and `alike_parts` tells its parts apart instead.
    """

    name = "take_part"

    parts: Parts

    def window(self, whole: TensorSpec, part: int) -> Window:
        """Return where one of the parts lies."""
        rows = (part, self.parts.count, self.parts.rows(whole.shape[0]), None)
        return (rows, *((0, 1, extent, None) for extent in whole.shape[1:]))

    def form(self, inputs: Specs, output: int) -> Form:
        (x,) = inputs
        form = Slice(self.window(x, self.parts.start)).form(inputs, 0)
        if x.boxing_disabled:
            return form
        whole, part, extents = _row_factors(x.shape, self.parts.count)
        return Form(form.shape, x.dtype, Factors((whole,), part, extents), linear=(0,), moves=True)

    def gradient(self, back: Backward[Value], index: int) -> Value:
        return back.g.graph.add(JoinParts(self.parts, back.operands[0].shape[0]), [back.g])


@dataclass(frozen=True)
class JoinParts(Factored):
    """The batch of so many `rows` that has each part's operand in that part's place, and zeros in the others'."""

    name = "join_parts"

    parts: Parts
    rows: int

    def form(self, inputs: Specs, output: int) -> Form:
        (x,) = inputs
        if x.shape[:1] != (self.parts.rows(self.rows),):
            raise ShapeError(f"a tensor of shape {x.shape} is not part of a batch of {self.rows} rows.")
        shape = (self.rows, *x.shape[1:])
        whole, part, extents = _row_factors(shape, self.parts.count)
        return Form(shape, x.dtype, Factors((part,), whole, extents), linear=(0,))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        return back.g.graph.add(TakePart(self.parts), [back.g])


@dataclass(frozen=True)
class SumParts(Factored):
    """The sum over micro-batches. Operand i stands for each of `parts[i]`."""

    name = "sum_parts"
    arity = None

    parts: tuple[Parts, ...]

    def form(self, inputs: Specs, output: int) -> Form:
        first = inputs[0]
        if len(inputs) != len(self.parts) or any((x.shape, x.dtype) != (first.shape, first.dtype) for x in inputs):
            raise ShapeError("a sum over micro-batches needs one operand for each kind of part, and all alike.")
        factors = parse(f"{','.join(['...'] * len(inputs))} -> ...", [x.shape for x in inputs], first.shape)
        return Form(first.shape, first.dtype, factors, linear=tuple(range(len(inputs))))

    def gradient(self, back: Backward[Value], index: int) -> Value:
        return back.g


def parts_left(value: Value) -> Sequence[Parts]:
    """Return the micro-batches that each operand belongs to, if a value is one by which they are left."""
    if isinstance(value.op, SumParts):
        return value.op.parts
    return [value.op.parts] if isinstance(value.op, JoinParts) else ()


def summed(terms: Mapping[Parts, Value]) -> Value:
    """Return the sum over micro-batches of a term for each kind of part."""
    values = list(terms.values())
    return values[0].graph.add(SumParts(tuple(terms)), values)


def varying(values: Sequence[Value], parts: Parts | None = None) -> set[Value]:
    """Return the values that differ from one micro-batch to the next, of these `parts` or of any."""
    taken = [x for x in values if isinstance(x.op, TakePart) and parts in (None, x.op.parts)]
    return dependents(values, taken, lambda x: () if parts_left(x) else x.inputs)


def alike_parts(loop: int, count: int, batch: Sequence[TensorSpec]) -> list[Parts]:
    """Return the runs of micro-batches that have the same shapes and cuts."""
    bounds = {spec.shape[0] for spec in batch}
    for spec in batch:
        if spec.boxing_disabled:
            bounds.update(spec.cuts[0])
    starts = sorted({0, *(bound % count for bound in bounds)})
    return [Parts(loop, count, start, stop) for start, stop in zip(starts, [*starts[1:], count], strict=True)]


def in_whole_batch(positions: Value) -> Value:
    """Return where positions along a micro-batch's first axis would be in the whole batch's tensor.

    An axis that is no multiple of the rows is not the batch's, and then each micro-batch simply gets its own positions.
    """
    graph = positions.graph
    run, parts, _ = graph.phase
    if run is None or parts is None or run.count == 1 or not positions.size:
        return positions
    part = graph.add(TakePart(parts), [graph.iota((run.count,), 0, positions.placement)])
    run.counters.add(part)
    per_row, left = divmod(positions.shape[0], parts.rows(run.rows))
    if left:
        return positions + part * positions.shape[0]
    row_starts = positions if per_row == 1 else positions // per_row * per_row
    return positions + row_starts * (run.count - 1) + part * per_row


def _row_factors(shape: Sequence[int], count: int) -> tuple[Axes, Axes, dict[str, int]]:
    """Return the axes of a batch and of a part of it, and the factors' extents. The first factor is `count` rows."""
    extents = {str(axis): extent for axis, extent in enumerate(shape)}
    extents["0"] = -(-shape[0] // count)
    part = tuple(map(Axis, extents))
    return (Axis("0", count), *part[1:]), part, extents
