"""Turns the join of a list that a loop has filled into one update in each iteration, so that the loop can be rolled."""

from collections import defaultdict
from collections.abc import Sequence

from nkern.infer.ir.builtin import Constant
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Op
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.movement import Concat, Update

_FEWEST_PARTS = 16


def joins_as_updates(values: Sequence[Value], outputs: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
    """Return the values and the outputs, with each part of a long join written as soon as it has been made."""
    joins = [x for x in values if len(x.inputs) >= _FEWEST_PARTS and _can_be_updates(x)]
    if not joins:
        return values, outputs
    # For each value, the joins that it is a part of, and where.
    places: dict[Value, list[tuple[Value, int, int]]] = defaultdict(list)
    for join in joins:
        assert isinstance(join.op, Concat)
        start = 0
        for index, part in enumerate(join.inputs):
            places[_viewed(part)].append((join, index, start))
            start += part.shape[join.op.axis]

    copies: dict[Value, Value] = {}
    found: list[Value] = []

    def copy(value: Value) -> Value:
        """A part's views are brought forward to it."""
        if value not in copies:
            inputs = tuple(map(copy, value.inputs))
            is_same = all(new is old for new, old in zip(inputs, value.inputs, strict=True))
            copies[value] = value if is_same else value.rewired(inputs, value.signature)
            found.append(copies[value])
        return copies[value]

    for value in values:
        copy(value)
        for join, index, start in places.get(value, ()):
            if join not in copies:
                copies[join] = _with_op(join, Constant(join.spec, join.dtype.type(0).item()), (), ())
                found.append(copies[join])
            copies[join] = _written(join, copies[join], copy(join.inputs[index]), index, start)
            found.append(copies[join])
    return found, [copies[x] for x in outputs]


def _viewed(x: Value) -> Value:
    while x.op.is_view:
        (x,) = x.inputs
    return x


def _can_be_updates(join: Value) -> bool:
    if not isinstance(join.op, Concat) or join.spec.pending or join.spec.splitters(join.op.axis % join.ndim):
        return False
    computed = {_viewed(x) for x in join.inputs if _viewed(x).inputs}
    return len(computed) >= _FEWEST_PARTS


def _written(join: Value, whole: Value, part: Value, index: int, start: int) -> Value:
    assert isinstance(join.op, Concat)
    axis = join.op.axis % join.ndim
    window = tuple((start if at == axis else 0, 1, extent, None) for at, extent in enumerate(part.shape))
    return _with_op(join, Update(window), (whole, part), (join.spec, join.signature.inputs[index]))


def _with_op(join: Value, op: Op, inputs: tuple[Value, ...], needs: tuple[TensorSpec, ...]) -> Value:
    value = join.rewired(inputs, OpSignature(needs, join.spec))
    value.op = op
    return value
