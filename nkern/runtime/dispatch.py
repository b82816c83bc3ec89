"""The one way in for every public call. Under `jit` it adds to the graph; otherwise it runs a cached program."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nkern.arrays import foreign
from nkern.infer.arguments import MAX_AXES
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentTypeError, Error, TracingError
from nkern.infer.functions import shapes
from nkern.infer.functions.adopting import adopting
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.runtime import callers, interrupts, tape, work_arrays
from nkern.runtime.caching import ProgramCache, is_hot
from nkern.runtime.direct import calls as direct_calls
from nkern.runtime.direct import rules
from nkern.runtime.direct.kernels import Kernels
from nkern.runtime.direct.rules import RULES
from nkern.runtime.equality import exact_key
from nkern.runtime.keys import call_key
from nkern.runtime.listening import unreported
from nkern.runtime.native_hook import IN_PLACE, MISSED, HotCall
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import Trace, active, holds_tensors, plain_array

if TYPE_CHECKING:
    from nkern.runtime.running.program import Program

Function = Callable[..., Value]

# The kinds of call: one that gives a tensor, one that gives several, one that changes its first operand, and a kernel
# on plain arrays.
_ONE, _MANY, _UPDATE, _LOCAL = "one", "many", "update", "local"
# Operands of these types need no conversion.
_READY = frozenset([Tensor, float, int, bool, complex, type(None)])

eager_cache: ProgramCache["Program"] = ProgramCache(1024)
kernel_cache: ProgramCache["Program"] = ProgramCache(1024)


def call(name: str, function: Function, operands: Sequence[object], *static: object) -> Tensor:
    """Return `function(*operands, *static)`. Operands are tensors, arrays, numbers or None."""
    trace = active.get()
    if trace is not None:
        return unreported(_traced, trace, name, function, operands, static)[0]
    saved = None
    if tape.sessions:
        operands = list(map(_up_to_date, operands))
        saved = tape.save(operands)
    result = direct_calls.call(name, function, operands, static, compiled) if name in RULES else None
    if result is None:
        result = eager_cache.shortcut(function, operands, static, None)
    if result is MISSED and direct_calls.made_ready(operands):
        result = eager_cache.shortcut(function, operands, static, None)
    if result is MISSED:
        result = _run(name, function, operands, static, _ONE)[0]
    assert result is not None
    if saved:
        tape.record(result, name, function, saved, _frozen(static))
    return result


def call_many(name: str, function: Callable[..., Any], operands: Sequence[Any], *static: Any) -> tuple[Tensor, ...]:
    """Return `call` of a function that gives a tuple."""
    trace = active.get()
    if trace is not None:
        return unreported(_traced, trace, name, function, operands, static)
    if tape.sessions:
        operands = list(map(_up_to_date, operands))
    saved = tape.save(operands) if tape.sessions else None
    results = tuple(_run(name, function, operands, static, _MANY))
    if saved:
        for index, result in enumerate(results):
            tape.record(result, name, _picker(function, index), list(saved), _frozen(static))
    return results


def _traced(
    trace: Trace, name: str, function: Callable[..., Any], operands: Sequence[Any], static: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """Add a call to a trace. Any code of the user's that it runs, as `map_shards` does, is run again at each call."""
    operands = [x if type(x) is Tensor and x._value is not None else _up_to_date(x) for x in operands]
    for x in operands:
        # The one subclass is what a mask selects, which has no value of its own.
        if type(x) is not Tensor and isinstance(x, Tensor):
            return x._take_call(name, function, operands, _frozen(static))  # type: ignore[attr-defined, no-any-return]
    return trace.call_many(name, function, operands, _frozen(static) if static else ())


@functools.lru_cache(maxsize=1024)
def _picker(function: Callable[..., Any], index: int) -> Function:
    return functools.wraps(function)(lambda *arguments: function(*arguments)[index])


def update(name: str, function: Function, operands: Sequence[Any], *static: Any) -> None:
    """Make the first operand what `call` would return, in place if it can be. It must be no view."""
    direct_calls.made_ready(operands)
    if interrupts.uninterrupted(eager_cache.shortcut, function, operands, static, IN_PLACE) is not MISSED:
        return
    leader = work_arrays.leader(operands)
    _update(name, function if leader is None else adopting(function), operands, static)
    if leader is not None:
        work_arrays.note_adopted(operands[0], leader)


def _update(name: str, function: Function, operands: Sequence[Any], static: tuple[Any, ...]) -> None:
    trace = active.get()
    if trace is not None or tape.sessions:
        operands = list(map(_up_to_date, operands))
    if trace is None:
        saved = tape.save(operands) if tape.sessions else None
        # Planning, compiling or going native takes longer than an interrupt waits between the calls of one step.
        interrupts.uninterrupted(_run, name, function, operands, static, _UPDATE)
        if saved:
            tape.record(operands[0], name, function, saved, _frozen(static))
        return
    trace.assign(operands[0], trace.value(unreported(trace.call, name, function, operands, static)))


def call_on_arrays(name: str, function: Function, operands: Sequence[object], out: object, *static: object) -> Array:
    """Return `call` of plain arrays as a plain array. Inside a traced function it is `call` itself."""
    result: Array = kernel_cache.shortcut(function, operands, static, out)
    if result is not MISSED:
        return result
    if active.get() is None:
        return _run(name, function, operands, static, _LOCAL, out)[0]  # type: ignore[no-any-return]
    if out is not None:
        raise TracingError(f"{name} cannot take out= inside a traced function.", "Use the result that it returns.")
    return cast(Array, call(name, function, operands, *static))


compiled = Kernels(kernel_cache, call_on_arrays)


def program_of(name: str, function: Function, operands: Sequence[object], *static: object) -> "Program":
    """Return the program that an eager `call` would run."""
    try:
        return _program(name, function, list(map(_as_leaf, operands)), static, _ONE)
    except Error as error:
        error.locate(name)
        raise


def _up_to_date(x: object) -> Any:
    if type(x) is Tensor:
        x._bring_up_to_date()
    return stacked(x)


def stacked(x: Any) -> Any:
    """Return nested lists that hold tensors as one tensor, and anything else as it is."""
    return call("stack", _stack, list(map(stacked, x)), 0) if holds_tensors(x) else x


def _stack(*arguments: Any) -> Value:
    *items, axis = arguments
    return shapes.stack(items, axis)


rules.add("stack", _stack, rules.Rule(rules.stacked, rules.joined_size))


def as_operand(x: object) -> Any:
    """Return array-like data as a tensor if it holds any, and otherwise as a plain array."""
    x = stacked(x)
    return x if isinstance(x, Tensor) else plain_array(x)


def is_tracing() -> bool:
    """Return whether this thread's calls go to a graph, rather than run."""
    return active.get() is not None


def _run(
    name: str, function: Function, operands: Sequence[object], static: tuple[object, ...], kind: str, out: object = None
) -> list[Any]:
    cache = kernel_cache if kind is _LOCAL else eager_cache
    try:
        leaves = operands
        callee = (function, name, kind)
        options = _options_key(static) if static else ()
        program = cache.programs.get(call_key(callee, options, leaves))
        if program is None:
            leaves = list(map(_as_leaf, operands))
            program = cache.programs.get(call_key(callee, options, leaves))
            program = program or _program(name, function, leaves, static, kind)
        results = program.run(leaves, out)
        if program.owned and kind is _LOCAL:
            for at in program.owned:
                foreign.mark_written(operands[at])
        program.calls += 1
        if program.calls >= program.next_review and is_hot(program) and kind is not _MANY:
            out = IN_PLACE if kind is _UPDATE else out
            cache.add_shortcut(HotCall(function, operands, static, out, program, leaves))
        return results
    except Error as error:
        error.locate(name)
        raise


def _as_leaf(x: object) -> object:
    if type(x) in _READY:
        return x
    if type(x) is Number:
        raise TracingError("a traced number has leaked out of its jit call.", "Return it from the function.")
    return stacked(x) if holds_tensors(x) else plain_array(x)


def _program(
    name: str, function: Function, leaves: Sequence[object], static: tuple[object, ...], kind: str
) -> "Program":
    """Return the program for some leaves, having traced and kept it if it is new."""
    cache = kernel_cache if kind is _LOCAL else eager_cache
    key = call_key((function, name, kind), _options_key(static), leaves)
    program = cache.programs.get(key)
    if program is not None:
        return program
    # A program whose layouts depend on its caller is kept under this key alone.
    callers_key = (key, callers.leaves_layouts_open(leaves))
    program = cache.programs.get(callers_key)
    if program is not None:
        return program
    # The planner is imported on first use, so that making a tensor does not wait for it.
    from nkern.runtime.compiling import eager_program

    # A tensor that is given as an option has to be read before tracing begins.
    options = _frozen(static)
    trace = Trace(leaves, is_local=kind is _LOCAL)
    with trace.running():
        results: Sequence[Tensor] = ()
        if kind is _UPDATE:
            _update(name, function, trace.stand_ins, options)
        elif kind is _MANY:
            results = call_many(name, function, trace.stand_ins, *options)
        else:
            results = [call(name, function, trace.stand_ins, *options)]
    program = eager_program(name, trace, len(leaves), results, hasattr(function, "may_share"))
    if trace.depends_on_caller:
        # A shortcut would serve every caller.
        program.next_review = sys.maxsize
    cache.add(callers_key if trace.depends_on_caller else key, program)
    return program


def _options_key(static: tuple[object, ...]) -> Hashable:
    try:
        return exact_key(static)
    except TypeError:
        return exact_key(_frozen(static))


def _frozen(value: object) -> Any:
    """Return an option in a form that can be a key."""
    if isinstance(value, list | tuple):
        return tuple([x if x is None or type(x) is int else _frozen(x) for x in value])
    if isinstance(value, np.ndarray | Tensor) and value.size <= MAX_AXES:
        return _frozen(np.asarray(value).tolist())
    if isinstance(value, Tensor) or not isinstance(value, Hashable):
        raise ArgumentTypeError(
            f"a {type(value).__name__} cannot be used as an option here.", "Pass numbers, or tuples of them."
        )
    return value
