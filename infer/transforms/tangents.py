"""Forward-mode differentiation: adds the tangent of each value, in the order of the program.

No op has a rule for it. A linear op is applied to the tangents. Any other's gradient rule is linear in the gradient
that it is given, and the gradient of that rule is the tangent.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError
from nkern.infer.ir import regions
from nkern.infer.ir.builtin import Box
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.op import Backward, Factored
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.batches import JoinParts, SumParts, TakePart
from nkern.infer.primitives.elementwise import Map, astype, real
from nkern.infer.primitives.loops import Loop, Result
from nkern.infer.primitives.movement import zeros
from nkern.infer.primitives.reduction import Matmul
from nkern.infer.transforms.backward import Parents, ancestry, forward
from nkern.infer.transforms.gradients import by_node, differentiated, joint_gradients, parents, split_as
from nkern.infer.transforms.tangent_loops import loop_tangents

# A loop's tangent is that of each of its results.
_Tangent = Value | list[Value | None]


def tangents(
    seeds: Mapping[Value, Value], results: Sequence[Value], parents: Parents[Value] = parents
) -> list[Value | None]:
    """Return each result's tangent, given those of some values, or None where it depends on none of those."""
    if not results:
        return []
    graph = results[0].graph
    call = graph.call
    try:
        inexact = [x if dtypes.is_inexact(x.dtype) else None for x in results]
        found = forward(dict[Value, _Tangent](seeds), inexact, parents, _push)
    finally:
        graph.call = call
    return [x if isinstance(x, Value) else None for x in found]


def may_be_nonlinear(pull: Callable[..., object], name: str) -> None:
    """Mark the gradient that a user gave the function of some name."""
    pull.__dict__["custom_name"] = name


def transposed(
    graph: Graph,
    pull: Callable[[Value], Sequence[Value | None]],
    spec: TensorSpec,
    given: Sequence[Value | None],
    custom_name: str | None = None,
) -> Value | None:
    """Return the tangent of a result of some spec, from its operands' and the function that gives their gradients."""
    g = graph.alias(graph.full(spec.resolved(), 1))
    parts: list[Value] = []
    seeds: list[Value] = []
    for part, tangent in zip(pull(g), given, strict=True):
        if part is not None and tangent is not None:
            parts.append(split_as(part, tangent))
            seeds.append(_cast(tangent, part.dtype))
    (found,) = joint_gradients(graph, by_node(parts, seeds), [g])
    if custom_name and found is not None and g in set(ancestry([found], g.number, regions.operands)[0]):
        cause = f"the custom gradient of {custom_name} is not linear in the gradient that it is given."
        raise UnsupportedError(cause, "It has no forward-mode derivative, so use nk.grad or nk.vjp.")
    return found


def _push(value: Value, given: Sequence[_Tangent | None]) -> _Tangent | None:
    op = value.op
    if isinstance(op, Result) and isinstance(given[0], list):
        return given[0][op.index]
    if isinstance(op, TakePart | JoinParts | SumParts):
        cause = "forward mode cannot pass through micro-batches."
        raise UnsupportedError(cause, "Use nk.grad, or call nk.jvp inside the function of a micro-batch.")
    value.graph.begin(f"jvp of {value.label}", value.line)
    operands = [x if isinstance(x, Value) else None for x in given]
    if isinstance(op, Loop):
        return loop_tangents(value, operands, tangents)
    found = _tangent(value, operands)
    return None if found is None else split_as(_cast(found, value.dtype), value)


def _tangent(value: Value, given: Sequence[Value | None]) -> Value | None:
    graph, op = value.graph, value.op
    if value.derivative:
        pull, inputs, saved = value.derivative
        name = getattr(pull, "custom_name", None)
        return transposed(graph, lambda g: pull(g, value, *inputs, *saved), value.spec, given, name)
    if isinstance(op, Box):
        return given[0]
    if isinstance(op, Matmul):
        a, b = value.inputs
        terms = [graph.add(op, [x, y]) for x, y in ((given[0], b), (a, given[1])) if x is not None and y is not None]
        return terms[0] + terms[1] if terms[1:] else terms[0]
    linear = op.form(value.signature.inputs, value.output).linear if isinstance(op, Factored) else ()
    varied = {at for at, tangent in enumerate(given) if tangent is not None}
    # Adding zeros to a tangent would be wasted work.
    if varied == set(linear) or (varied < set(linear) and not isinstance(op, Map)):
        operands = list(value.inputs)
        for at in linear:
            tangent = given[at]
            operands[at] = zeros(value.signature.inputs[at], value) if tangent is None else tangent
        return graph.add(op, operands, value.output)
    return transposed(graph, functools.partial(_rule, value, [x is not None for x in given]), value.spec, given)


def _rule(value: Value, wanted: Sequence[bool], g: Value) -> Sequence[Value | None]:
    differentiate = functools.partial(differentiated, g, value.inputs)
    return value.op.gradients(Backward(g, value, value.inputs, wanted, value.output, value.signature, differentiate))


def _cast(x: Value, dtype: dtypes.DType) -> Value:
    return astype(x if dtypes.is_complex(dtype) else real(x), dtype)
