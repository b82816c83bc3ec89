"""The one way in for every public call. Under `jit` it adds to the job; otherwise it is a cached job of its own."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nkern.arrays import foreign
from nkern.infer import dtypes
from nkern.infer.arguments import MAX_AXES
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentTypeError, Error, TracingError
from nkern.infer.functions import shapes
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number, is_wide
from nkern.infer.layout.scopes import entered
from nkern.runtime import interrupts, tape
from nkern.runtime.equality import exact_key
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, active, holds_tensors, plain_array

if TYPE_CHECKING:
    from nkern.runtime.program import Program

Function = Callable[..., Value]


# A program gets an entry at this many calls, or at a later power of two. One that is not compiled yet waits longer.
_HOT, _HOT_IN_NUMPY = 32, 256
# With more work than this, Python's part of a call no longer shows.
_SMALL = 2**23


# What a shortcut returns for a call that Python has to make.
MISSED = NotImplemented
# In place of `out`, this asks for a call's program.
_UNRUN = object()
# In place of `out`, this tells a shortcut to change the first operand.
IN_PLACE = object()


def _no_shortcut(function: Any, operands: Any, static: Any, out: Any) -> Any:
    return MISSED


class ProgramCache:
    """Programs by signature. When it is full, the oldest goes.

    Attributes:
        views: what `repeated_views` has noted.
        shortcut: makes a call natively and returns its result, if it has an entry in `table`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.programs: dict[Hashable, Any] = {}
        self.clear()

    def clear(self) -> None:
        """Forget every program."""
        self.programs.clear()
        self.views: dict[Hashable, Any] = {}
        self.table: Any = None
        self.shortcut: Callable[[Any, Any, Any, Any], Any] = _no_shortcut

    def add(self, key: Hashable, program: Any) -> None:
        """Keep a program."""
        self.programs[key] = program
        if len(self.programs) > self.capacity:
            for old in list(self.programs)[: -self.capacity]:
                self.programs.pop(old, None)

    def is_due(self, program: "Program") -> bool:
        """Count a call that has been made, and return whether to give it a shortcut."""
        program.calls = calls = program.calls + 1
        if calls & calls - 1 or calls < _HOT or program.plan.work > _SMALL:
            return False
        return program.executable.is_compiled or (calls >= _HOT_IN_NUMPY and not os.environ.get("NKERN_TARGET"))


eager_cache, kernel_cache = ProgramCache(1024), ProgramCache(1024)


def call(name: str, function: Function, operands: Sequence[Any], *static: Any) -> Tensor:
    """Return `function(*operands, *static)`. Operands are tensors, arrays, numbers or None."""
    result: Tensor = eager_cache.shortcut(function, operands, static, None)
    if result is not MISSED:
        return result
    trace = active.get()
    if trace is not None or tape.sessions:
        operands = list(map(_up_to_date, operands))
    if trace is not None:
        return trace.call(name, function, operands, _frozen(static))
    saved = tape.save(operands) if tape.sessions else None
    result = _run(name, function, operands, static, "call")
    if saved:
        tape.record(result, name, function, saved, _frozen(static))
    return result  # type: ignore[no-any-return]


# A method that only passed its arguments on would add a sixth to the time of a small `x + y`.
Tensor._call = staticmethod(call)  # type: ignore[assignment]


def call_many(name: str, function: Callable[..., Any], operands: Sequence[Any], *static: Any) -> tuple[Tensor, ...]:
    """Return `call` of a function that gives a tuple."""
    trace = active.get()
    if trace is not None or tape.sessions:
        operands = list(map(_up_to_date, operands))
    if trace is not None:
        return trace.call_many(name, function, operands, _frozen(static))
    saved = tape.save(operands) if tape.sessions else None
    results = tuple(_run(name, function, operands, static, "many"))
    for index, result in enumerate(results if saved else ()):
        tape.record(result, name, _picker(function, index), list(saved or ()), _frozen(static))
    return results


@functools.lru_cache(maxsize=1024)
def _picker(function: Callable[..., Any], index: int) -> Function:
    return functools.wraps(function)(lambda *arguments: function(*arguments)[index])


def update(name: str, function: Function, operands: Sequence[Any], *static: Any) -> None:
    """Make the first operand what `call` would return, in place if it can be. It must be no view."""
    if interrupts.uninterrupted(eager_cache.shortcut, function, operands, static, IN_PLACE) is not MISSED:
        return
    trace = active.get()
    if trace is not None or tape.sessions:
        operands = list(map(_up_to_date, operands))
    if trace is None:
        saved = tape.save(operands) if tape.sessions else None
        _run(name, function, operands, static, "update")
        if saved:
            tape.record(operands[0], name, function, saved, _frozen(static))
        return
    trace.assign(operands[0], trace.value(trace.call(name, function, operands, static)))


def call_on_arrays(name: str, function: Function, operands: Sequence[Any], out: Any, *static: Any) -> Array:
    """Return `call` of plain arrays as a plain array. Inside a traced function it is `call` itself."""
    result: Array = kernel_cache.shortcut(function, operands, static, out)
    if result is not MISSED:
        return result
    if active.get() is None:
        return cast(Array, _run(name, function, operands, static, "solo", out))
    if out is not None:
        raise TracingError(f"{name} cannot take out= inside a traced function.", "Use the result that it returns.")
    return cast(Array, call(name, function, operands, *static))


def program_of(name: str, function: Function, operands: Sequence[Any], *static: Any) -> "Program":
    """Return the program that an eager `call` would run."""
    return _run(name, function, operands, static, "call", _UNRUN)  # type: ignore[no-any-return]


def _up_to_date(x: Any) -> Any:
    if type(x) is Tensor:
        x._bring_up_to_date()
    return stacked(x)


def stacked(x: Any) -> Any:
    """Return nested lists that hold tensors as one tensor, and anything else as it is."""
    return call("stack", _stack, list(map(stacked, x))) if holds_tensors(x) else x


def _stack(*items: Value) -> Value:
    return shapes.stack(items, 0)


def as_operand(x: Any) -> Any:
    """Return array-like data as a tensor if it holds any, and otherwise as a plain array."""
    return x if isinstance(x := stacked(x), Tensor) else plain_array(x)


def is_tracing() -> bool:
    """Return whether this thread's calls go to a job, rather than run."""
    return active.get() is not None


def _run(name: str, function: Function, operands: Sequence[Any], static: Any, mode: str, out: Any = None) -> Any:
    try:
        leaves = []
        keys: list[Any] = [name, function, _options_key(static) if static else (), mode, entered.get()]
        for x in operands:
            kind = type(x)
            if kind is Tensor:
                if x._key is None:
                    x._check_usable()
                keys.append(x._key)
            elif kind is np.ndarray and x.dtype in dtypes.SUPPORTED:
                keys += x.shape, x.strides, x.dtype
            elif x is None:
                keys.append(False)
            elif kind is float or kind is int or kind is bool or kind is complex:
                keys.append("wide" if kind is int and is_wide(x) else kind)
            elif kind is Number:
                raise TracingError("a traced number has leaked out of its jit call.", "Return it from the function.")
            elif holds_tensors(x):
                x = stacked(x)
                keys.append(x._key)
            else:
                x = plain_array(x)
                keys += x.shape, x.strides, x.dtype, type(x)
            leaves.append(x)
        cache = kernel_cache if mode == "solo" else eager_cache
        program = cache.programs.get(key := tuple(keys))
        if program is None:
            program = _program(name, function, leaves, _frozen(static), mode)
            cache.add(key, program)
        if out is _UNRUN:
            return program
        if mode == "many":
            return program.run(leaves)
        result = program.run(leaves)[0] if out is None else program.run(leaves, out)[0]
        for at, _ in program.effects.assigned if mode == "solo" else ():
            foreign.mark_written(operands[at])
        if cache.is_due(program):
            from nkern.native import shortcuts

            shortcuts.add(
                cache, program, function, operands, static, IN_PLACE if mode == "update" else out, leaves, False
            )
        return result
    except Error as error:
        error.locate(name)
        raise


def _program(name: str, function: Function, leaves: Sequence[Any], static: Sequence[Any], mode: str) -> "Program":
    # The planner is imported on first use, to keep `import nkern` quick.
    from nkern.runtime.compiling import eager_program

    trace = Trace(leaves, solo=mode == "solo")
    with trace.running():
        entry: Callable[..., Any] = {"update": update, "many": call_many}.get(mode, call)
        result = entry(name, function, trace.stand_ins, *static)
    results = result if mode == "many" else [result]
    return eager_program(trace, len(leaves), results, hasattr(function, "may_share"))


def _options_key(static: Any) -> Hashable:
    try:
        return exact_key(static)
    except TypeError:
        return exact_key(_frozen(static))


def _frozen(value: Any) -> Any:
    """Return an option in a form that can be a key."""
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, np.ndarray | Tensor) and value.size <= MAX_AXES:
        return _frozen(np.asarray(value).tolist())
    if not isinstance(value, Hashable):
        raise ArgumentTypeError(
            f"a {type(value).__name__} cannot be used as an option here.", "Pass numbers, or tuples of them."
        )
    return value
