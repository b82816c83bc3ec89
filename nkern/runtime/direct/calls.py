"""Makes the calls that have rules, and in-place updates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkern.backends.numpy.kernels import QUIET
from nkern.comm import timeline
from nkern.comm.timeline import timelines
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import user_line
from nkern.infer.functions import memory_order
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import SPLIT_FROM
from nkern.runtime import cores, tape, views
from nkern.runtime.direct import kernels, stamps, tensors
from nkern.runtime.direct.kernels import Kernels
from nkern.runtime.direct.rules import RULES, Rule
from nkern.runtime.direct.tensors import KINDS, NUMPYS, REORDERED, elements
from nkern.runtime.tensor_data import Tensor, View
from nkern.runtime.tracing import chain_of

# A call is planned from so many elements. If a slice or a mask gave an operand its shape, the next call may well have
# another, and so it takes many more to pay for a plan.
PLANNED_FROM, VARYING_PLANNED_FROM = 2**14, 2**22

NUMBERS = frozenset([bool, int, float, complex])
# What NumPy raises for a call that it refuses. nkern's own errors are among these too.
REFUSALS = (ArithmeticError, LookupError, TypeError, ValueError, MemoryError)

# BLAS shares out no call whose operands are all smaller than this.
_THREADED_FROM = 2**9
_KIND_ORDER = "buifc"
_copy_quiet = QUIET.copy


def rule_for(name: str, function: Any) -> Rule | None:
    """Return the rule of a call, if it has one."""
    rules = RULES.get(name)
    if rules is None:
        return None
    rule = rules.get(function)
    if rule is None and hasattr(function, "declaration") and function.declaration.body in rules:
        rule = rules[function] = rules[function.declaration.body]
    return rule


def plain(x: Any) -> Any:
    """Return an operand as NumPy is to have it, or None if it cannot."""
    if type(x) is Tensor:
        return elements(x)
    if type(x) in NUMBERS:
        return x
    return x if type(x) in NUMPYS and x.dtype in KINDS else None


def listed(items: Sequence[object], dtype: DType | None = None) -> Array | None:
    """Return a list of numbers and real scalars as an array, or None if it holds anything else or does not fit."""
    if has_gradient(*items):
        return None
    numbers = []
    for x in items:
        if type(x) is Tensor and x._is_scalar:
            # A scalar holds NumPy's scalar on one rank, and a 0-d array on another that has printed it.
            held = tensors.sound_elements(x)
            x = None if held is None else held[()]
        if not isinstance(x, int | float | np.integer | np.floating):
            return None
        numbers.append(x)
    try:
        array: Array = _copy_quiet().run(np.array, numbers, dtype)
    except REFUSALS:
        return None
    return array


def call(
    name: str, function: Callable[..., Any], operands: Sequence[Any], options: tuple[Any, ...], compiled: Kernels
) -> Tensor | None:
    """Return `function(*operands, *options)`."""
    rule = RULES[name].get(function) or rule_for(name, function)
    if rule is None:
        return None
    arrays = []
    kinds = largest = 0
    has_tensors = False
    shape_varies = None
    for x in operands:
        if type(x) is Tensor:
            array = elements(x)
            if array is None:
                return None
            has_tensors = True
            shape_varies = shape_varies or x._shape_varies
            kinds |= x._direct  # type: ignore[operator]
        elif type(x) in NUMBERS or x is None:
            arrays.append(x)
            continue
        elif type(x) in NUMPYS and x.dtype in KINDS:
            array = x
        else:
            return None
        arrays.append(array)
        if array.size > largest:
            largest = array.size
    # The others would take their layout from the scope.
    if not has_tensors and (entered.get() is not None or not tensors.is_on()):
        return None
    limit = VARYING_PLANNED_FROM if shape_varies else PLANNED_FROM
    if largest >= limit:
        return None
    start = timeline.now() if timelines else 0
    try:
        size = largest
        if rule.result_size is not None and largest ** len(arrays) >= kernels.WORTHWHILE_FROM:
            size = max(largest, rule.result_size(*arrays))
            may_be_split = tensors.has_peers and largest < SPLIT_FROM <= size
            if size >= limit or may_be_split:
                return None
        if size >= kernels.WORTHWHILE_FROM and not timelines and rule.is_exact(*arrays):
            data = compiled.evaluate(name, function, rule.form, arrays, options)
        elif rule.uses_blas:
            data = alike_on_all_ranks(largest, rule.form, *arrays, *options)
        else:
            data = _copy_quiet().run(rule.form, *arrays, *options)
    except (*REFUSALS, AttributeError):
        return None
    kind = KINDS.get(data.dtype) if type(data) in NUMPYS else None
    if kind is None:
        return None
    if not data.ndim:
        result = tensors.new(data[()] if type(data) is np.ndarray else data, kind, None)
        if hasattr(function, "gives_arrays"):
            views.as_array(result)
    elif kinds & REORDERED and data.ndim > 1:
        result = _in_numpys_order(name, operands, options, data)
        result._shape_varies = shape_varies
    else:
        result = tensors.new(data, kind, shape_varies)
    if tensors.has_peers:
        digest = stamps.digest(name)
        result._fingerprint = stamps.stamp(hash((digest, stamps.position(options))) if options else digest, operands)
    if start:
        note_call(name, start)
    return result


def alike_on_all_ranks(largest: int, function: Callable[..., Any], /, *arguments: object, **named: object) -> Any:
    """Return what a function that may use BLAS gives for arrays of up to so many elements.

    Its threads would change the last bits. Ranks need not have as many as each other, and their copies must not drift.
    """
    if not tensors.has_peers or largest < _THREADED_FROM:
        return _copy_quiet().run(function, *arguments, **named)
    with cores.one_blas_thread():
        return _copy_quiet().run(function, *arguments, **named)


def _in_numpys_order(name: str, operands: Sequence[Any], options: tuple[Any, ...], data: Array) -> Tensor:
    """Return a result with the order that NumPy would give it, where the operands' memory has another."""
    result = tensors.new(np.ascontiguousarray(data), KINDS[data.dtype], None)
    chains = [chain_of(x) for x in operands if type(x) in (Tensor, np.ndarray)]
    order = memory_order.of_result(name, chains, options, data.shape)
    if order:
        tensors.describe(result)
        views.attach(result, View(None, order))
    return result


def update(name: str, function: Callable[..., Any], x: Tensor, other: Any) -> bool:
    """Carry out an operator such as `x += other`, on a tensor that is no scalar. Return whether that was done."""
    # The plan for a view would be one for its position.
    may_be_planned = x._root is None and not x._shape_varies and not (type(other) is Tensor and other._shape_varies)
    if may_be_planned and x._base is x and x.size >= PLANNED_FROM:
        return False
    if name == "matmul" or (tape.sessions and has_gradient(x, other)):
        return False
    start = timeline.now() if timelines else 0
    target = tensors.writable_elements(x)
    if target is not None and type(other) in (list, tuple):
        other = listed(other)
    operand = None if target is None else plain(other)
    if operand is None:
        return False
    try:
        # A negative power of integers would raise with half of them written.
        if name != "pow" and (target.dtype.kind != "c" or name in ("add", "subtract")):
            _copy_quiet().run(getattr(np, name), target, operand, target)
        elif not _copy_quiet().run(_assign_result, RULES[name][function], target, operand):
            return False
    except REFUSALS:
        return False
    if tensors.has_peers:
        note_write(stamps.digest(name), x, (x, other))
    if start:
        note_call(name, start)
    return True


def _assign_result(rule: Rule, target: Any, operand: Any) -> bool:
    result = rule.form(target, operand)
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
