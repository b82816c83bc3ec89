"""Checks that a graph is well formed. The tests turn this on, and it then runs after each pass."""

from collections.abc import Sequence

from nkern.infer.ir.factors import Axis
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Factored, Form, Stated, rules
from nkern.infer.layout.spec import Cuts, TensorSpec

is_on = False


class VerificationError(AssertionError):
    """A pass has left something that breaks the rules of its IR. This is a fault of nkern's, never of its user's."""


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise VerificationError(fault)


def verify(values: Sequence[Value], outputs: Sequence[Value], after: str, given: Sequence[Value] = ()) -> None:
    """Raise unless each op reads only earlier values, in layouts that its rules allow. `given` are already defined."""
    if not is_on:
        return
    defined = set(given)
    for value in values:
        try:
            require(value not in defined, "is defined twice")
            require(defined.issuperset(value.inputs), "reads a value that is not defined before it")
            _check(value)
        except VerificationError as error:
            raise VerificationError(f"after {after}, {value!r} of {value.label} at {value.line} {error}") from None
        for region in value.regions:
            verify(region.values, region.results, after, region.parameters)
        defined.add(value)
    require(defined.issuperset(outputs), f"after {after}, an output is not defined")


def _check(value: Value) -> None:
    op, needs = value.op, value.signature.inputs
    require(value.spec is value.signature.output, "is not laid out as its signature says")
    if list(map(_type, needs)) != [_type(x.spec) for x in value.inputs]:
        raise VerificationError(f"needs {list(needs)}, which are not its operands' shapes and dtypes")
    if isinstance(op, Factored):
        _check_form(op.form(needs, value.output), needs, value.spec)
        return
    assert isinstance(op, Stated)
    stated = op.signature(needs, value.output).output
    if _type(stated) != _type(value.spec) or stated.sbp != value.sbp:
        raise VerificationError(f"should give {stated}")


def _check_form(form: Form, needs: Sequence[TensorSpec], result: TensorSpec) -> None:
    if (form.shape, form.dtype) != _type(result):
        raise VerificationError(f"should give {form.shape} {form.dtype}")
    require(all(spec.placement is result.placement for spec in needs), "has operands on another placement")
    allowed = {(rule.inputs, rule.output) for rule in rules(form)}
    for m, entry in enumerate(result.sbp):
        require((tuple(spec.sbp[m] for spec in needs), entry) in allowed, f"follows no rule on mesh axis {m}")
    cuts: dict[tuple[Axis, int], Cuts] = {}
    for spec, axes in zip([*needs, result], [*form.factors.inputs, form.factors.output], strict=True):
        for axis, bounds in zip(axes, spec.cuts, strict=True):
            if axis is not None and cuts.setdefault((axis, bounds[-1]), bounds) != bounds:
                raise VerificationError(f"has operands that are cut differently along the factor {axis.factor!r}")


def _type(spec: TensorSpec) -> tuple[object, object]:
    return spec.shape, spec.dtype
