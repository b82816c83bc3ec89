"""Makes the calls that have rules, and in-place updates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.comm import timeline
from nkern.comm.timeline import timelines
from nkern.infer.dtypes import Array
from nkern.infer.errors import user_line
from nkern.infer.functions import memory_order
from nkern.infer.layout.scopes import entered
from nkern.runtime import tape, views
from nkern.runtime.direct import kernels, stamps, tensors
from nkern.runtime.direct.kernels import Kernels
from nkern.runtime.direct.rules import RULES, Rule
from nkern.runtime.direct.tensors import COMPLEX, KINDS, REAL, REORDERED, elements
from nkern.runtime.tensor_data import Tensor, View
from nkern.runtime.tracing import chain_of

# A call is planned from so many elements. If a slice or a mask gave an operand its shape, the next call may well have
# another, and so it takes many more to pay for a plan.
PLANNED_FROM, VARYING_PLANNED_FROM = 2**14, 2**22

NUMBERS = {bool: REAL, int: REAL, float: REAL, complex: COMPLEX}
# What NumPy raises for a call that it refuses. nkern's own errors are among these too.
REFUSALS = (ArithmeticError, LookupError, TypeError, ValueError, MemoryError)

_KIND_ORDER = "buifc"


def rule_for(name: str, function: object) -> Rule | None:
    """Return the rule of a call, if it has one."""
    rules = RULES.get(name)
    if rules is None:
        return None
    declaration = getattr(function, "declaration", None)
    return rules.get(function) or (declaration and rules.get(declaration.body))


def plain(x: object) -> Any:
    """Return an operand as NumPy is to have it, or None if it cannot."""
    if type(x) is Tensor:
        return elements(x)
    if type(x) in NUMBERS:
        return x
    is_numpys = type(x) is np.ndarray or isinstance(x, np.generic)
    return x if is_numpys and x.dtype in KINDS else None  # type: ignore[attr-defined]


def call(
    name: str, function: Callable[..., Any], operands: Sequence[Any], options: tuple[Any, ...], compiled: Kernels
) -> Tensor | None:
    """Return `function(*operands, *options)`."""
    rule = rule_for(name, function)
    if rule is None:
        return None
    arrays = []
    kinds = size = 0
    has_tensors = False
    shape_varies = None
    for x in operands:
        array = plain(x)
        if array is None and x is not None:
            return None
        arrays.append(array)
        if type(x) is Tensor:
            has_tensors = True
            shape_varies = shape_varies or x._shape_varies
            kinds |= x._direct  # type: ignore[operator]
        elif type(x) in NUMBERS or x is None:
            kinds |= NUMBERS.get(type(x), REAL)
            continue
        else:
            kinds |= KINDS[array.dtype]
        if array.size > size:
            size = array.size
    # The others would take their layout from the scope.
    if not has_tensors and (entered.get() is not None or not tensors.is_on()):
        return None
    limit = VARYING_PLANNED_FROM if shape_varies else PLANNED_FROM
    if size >= limit:
        return None
    start = timeline.now() if timelines else 0
    try:
        if rule.result_size is not None and size > 1:
            size = max(size, rule.result_size(*arrays))
            if size >= limit:
                return None
        if size >= kernels.WORTHWHILE_FROM and rule.is_exact and kinds == REAL and not timelines:
            data = compiled.evaluate(name, function, rule.form, arrays, options)
        else:
            data = QUIET.copy().run(rule.form, *arrays, *options)
    except (*REFUSALS, AttributeError):
        return None
    if not isinstance(data, np.ndarray | np.generic) or data.dtype not in KINDS:
        return None
    if kinds & REORDERED and data.ndim > 1:
        result = _in_numpys_order(name, operands, options, data)
        result._shape_varies = shape_varies
    elif data.ndim:
        result = tensors.new(data, KINDS[data.dtype], shape_varies)
    else:
        result = tensors.new(data[()], KINDS[data.dtype], None)
        if hasattr(function, "gives_arrays"):
            views.as_array(result)
    if tensors.has_peers:
        digest = stamps.digest(name)
        result._fingerprint = stamps.stamp(hash((digest, stamps.position(options))) if options else digest, operands)
    if start:
        note_call(name, start)
    return result


def _in_numpys_order(name: str, operands: Sequence[Any], options: tuple[Any, ...], data: Array) -> Tensor:
    """Return a result with the order that NumPy would give it, where the operands' memory has another."""
    result = tensors.new(np.ascontiguousarray(data), KINDS[data.dtype], None)
    chains = [chain_of(x) for x in operands if type(x) in (Tensor, np.ndarray)]
    order = memory_order.of_result(name, chains, options, data.shape)
    if order:
        tensors.describe(result)
        views.attach(result, View(None, order))
    return result


def update(name: str, function: Callable[..., Any], x: Tensor, other: object) -> bool:
    """Carry out an operator such as `x += other`, on a tensor that is no scalar. Return whether that was done."""
    rule = rule_for(name, function)
    target = elements(x)
    if rule is None or target is None or plain(other) is None or has_gradient(x, other):
        return False
    # The plan for a view would be one for its position.
    is_large = x._root is None and target.size >= PLANNED_FROM
    if is_large and not (x._shape_varies or (type(other) is Tensor and other._shape_varies)):
        return False
    del target
    start = timeline.now() if timelines else 0
    target = tensors.writable_elements(x)
    try:
        is_done = QUIET.copy().run(_updated, name, rule, target, plain(other))
    except REFUSALS:
        return False
    if is_done:
        note_write(stamps.digest(name), x, (x, other))
    if is_done and start:
        note_call(name, start)
    return is_done


def _updated(name: str, rule: Rule, target: Any, other: Any) -> bool:
    is_real = target.dtype.kind != "c"
    # A negative power of integers would raise with half of them written.
    if name not in ("pow", "matmul") and (is_real or name in ("add", "subtract")):
        getattr(np, name)(target, other, out=target)
        return True
    result = rule.form(target, other)
    if result.shape != target.shape or _KIND_ORDER.index(result.dtype.kind) > _KIND_ORDER.index(target.dtype.kind):
        return False
    target[...] = result
    return True


def bring_up_to_date(x: Tensor) -> bool:
    """Make a tensor that direct calls take ready for a plan too. Return whether that was done."""
    array = elements(x)
    if array is None or (x._root is not None and has_gradient(x)):
        return False
    if x._root is None:
        tensors.describe(x)
        return True
    tensors.hold_view(x, array)
    x._fingerprint = stamps.of_view(x) if tensors.has_peers else 0
    return True


def made_ready(operands: Sequence[object]) -> bool:
    """Give keys to what direct calls have made, so that a native call can find them. Return whether any lacked one."""
    is_any = False
    for x in operands:
        if type(x) is Tensor and x._key is None and x._direct:
            is_any |= bring_up_to_date(x)
    return is_any


def has_gradient(*operands: object) -> bool:
    """Return whether the tape has to see a write to, or a view of, any of these."""
    return bool(tape.sessions) and any(
        tape.origin_of(x) or tape.origin_of(x._base) for x in operands if type(x) is Tensor
    )


def note_write(digest: int, x: Tensor, operands: Sequence[object]) -> None:
    """Give the base of a tensor that has been written to its new fingerprint."""
    if tensors.has_peers:
        base = x if x._root is None else x._root
        base._fingerprint = stamps.stamp(digest, operands)


def note_call(name: str, start: int) -> None:
    """Add a call that has just ended to the profiles, as one that ran one kernel."""
    line = user_line()
    kernel = timeline.label("kernel", name, ops=name, line="", target="numpy")
    for events in timelines:
        events.add(kernel, start)
        events.add(timeline.label("call", name), start, line)
