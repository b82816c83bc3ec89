"""Checks that a graph is well formed. The tests turn this on, and it then runs after each pass."""

from collections.abc import Sequence

from nkern.infer.ir.factors import Axes, Axis
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Factored, Form, Stated, rules
from nkern.infer.layout.spec import Cuts, TensorSpec

is_on = False


class VerificationError(AssertionError):
    """A pass has left something that breaks the rules of its IR. This is a fault of nkern's, never of its user's."""


def verify(values: Sequence[Value], outputs: Sequence[Value], after: str, given: Sequence[Value] = ()) -> None:
    """Raise unless each op reads only earlier values, in layouts that its rules allow. `given` are already defined."""
    if not is_on:
        return
    defined = set(given)
    for value in values:
        if value in defined:
            fault = "is defined twice"
        elif not defined.issuperset(value.inputs):
            fault = "reads a value that is not defined before it"
        else:
            fault = _fault_of(value)
        if fault:
            raise VerificationError(f"after {after}, {value!r} of {value.label} at {value.line} {fault}")
        for region in value.regions:
            verify(region.values, region.results, after, region.parameters)
        defined.add(value)
    if not defined.issuperset(outputs):
        raise VerificationError(f"after {after}, an output is not defined")


def _fault_of(value: Value) -> str:
    op, needs = value.op, value.signature.inputs
    if value.spec is not value.signature.output:
        return "is not laid out as its signature says"
    if list(map(_type, needs)) != [_type(x.spec) for x in value.inputs]:
        return f"needs {list(needs)}, which are not its operands' shapes and dtypes"
    if isinstance(op, Stated):
        stated = op.signature(needs, value.output).output
        return "" if _type(stated) == _type(value.spec) and stated.sbp == value.sbp else f"should give {stated}"
    assert isinstance(op, Factored)
    form = op.form(needs, value.output)
    if (form.shape, form.dtype) != _type(value.spec):
        return f"should give {form.shape} {form.dtype}"
    return _layout_fault(form, needs, value.spec)


def _layout_fault(form: Form, needs: Sequence[TensorSpec], result: TensorSpec) -> str:
    if any(spec.placement is not result.placement for spec in needs):
        return "has operands on another placement"
    allowed = {(rule.inputs, rule.output) for rule in rules(form)}
    for mesh_axis, entry in enumerate(result.sbp):
        if (tuple(spec.sbp[mesh_axis] for spec in needs), entry) not in allowed:
            return f"follows no rule on mesh axis {mesh_axis}"
    tensors: list[tuple[TensorSpec, Axes]] = [*zip(needs, form.factors.inputs, strict=True)]
    tensors.append((result, form.factors.output))
    cuts: dict[tuple[Axis, int], Cuts] = {}
    for spec, axes in tensors:
        for axis, bounds in zip(axes, spec.cuts, strict=True):
            if axis is not None and cuts.setdefault((axis, bounds[-1]), bounds) != bounds:
                return f"has operands that are cut differently along the factor {axis.factor!r}"
    return ""


def _type(spec: TensorSpec) -> tuple[object, object]:
    return spec.shape, spec.dtype
