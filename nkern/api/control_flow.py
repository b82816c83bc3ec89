"""Loops and branches whose functions are traced once: `scan`, `fori_loop`, `while_loop` and `cond`."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nkern.api import bodies
from nkern.api.bodies import Step
from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentTypeError, DTypeError, ShapeError, UnsupportedError, located
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.runtime import dispatch, tape, world
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.jit.retracing import RetraceWatch
from nkern.runtime.taped_traces import run_traced
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import flatten
from nkern.runtime.work_arrays import is_work_array, marked_if

Function = Callable[..., Any]

_RETRACED = "is called outside jit, where it traces its function at each call. Put the call in a jit function."


@located
def scan(f: Step, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """Return `(carry, ys)` after `carry, y = f(carry, x)` for each row `x` of `xs`, where `ys` stacks each `y`.

    `f` is traced, not called for each row, so the plan does not grow with the length. `init`, `xs` and `y` may be trees
    or None. The carry must keep its tree, shapes and dtypes. A Python number in `init` takes its dtype from `f`.

    Args:
        length: the number of steps, which is needed only if there is no `xs`.
        reverse: go from the last row to the first. `ys` is still in the order of `xs`.

    >>> total, running = nk.scan(lambda total, x: (total + x, total + x), 0, nk.arange(4))
    >>> int(total), running.tolist()
    (6, [0, 1, 3, 6])
    """
    _check_callable(f, "Pass f(carry, x), which returns (carry, y).")
    if length is not None:
        length = as_int(length, "length")

    if overrides.active and overrides.find((init, xs), {}):
        # Few programs build jobs, so the rest do not import the builder.
        from nkern.api.job_loops import JobScan

        carry_tree = flatten(init)[1]
        job_scan = JobScan(lambda *step: bodies.step_results(f(*step), carry_tree), init, xs)
        return job_scan.results(length, bool(reverse))

    carry, ys = _run(_scan_of, (f,), (length, bool(reverse)), init, xs)
    return carry, ys


def _scan_of(f: Step, length: int | None, reverse: bool) -> Function:
    def scan(init: Any, xs: Any) -> tuple[Any, Any]:
        return bodies.traced_scan(f, init, xs, length, reverse)

    return scan


@located
def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], init: Any) -> Any:
    """Return the carry after `carry = body(i, carry)` for each `i` in `range(lower, upper)`, starting from `init`.

    `body` is traced, not called for each `i`. It may use `i` as a number, and as a position in `a[i]` or `a[i:i + 3]`.
    The carry may be a tree, and must keep its shapes and dtypes. `body` may assign into it, which leaves `init` as it
    was. The bounds are integers, which may be arguments of a `jit` function, or 0-d integer tensors.

    >>> def add_previous(i, a):
    ...     a[i] += a[i - 1]
    ...     return a
    >>> nk.fori_loop(1, 4, add_previous, nk.arange(4)).tolist()
    [0, 1, 3, 6]
    """
    _check_callable(body, "Pass body(i, carry), which returns the next carry.")
    _refuse_jobs(lower, upper, init)
    lower, upper = _bound(lower, "lower"), _bound(upper, "upper")
    if type(lower) is int and type(upper) is int:
        return _run(_fori_loop_of, (body,), (lower, upper), init)
    return _run(_fori_loop_of, (body,), (), init, lower, upper)


def _fori_loop_of(body: Function, *known_bounds: int) -> Function:
    def fori_loop(init: Any, *given_bounds: Any) -> Any:
        lower, upper = known_bounds or given_bounds
        return bodies.traced_fori_loop(lower, upper, body, init)

    return fori_loop


def _bound(x: Any, name: str) -> int | Number | Tensor:
    if isinstance(x, Number):
        as_int(x.example, name)
        return x
    if not isinstance(x, Tensor):
        return as_int(x, name)
    if x.shape:
        raise ShapeError(f"{name} has the shape {x.shape}, and is not one number.", "Pass an integer or a 0-d tensor.")
    if x.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{name} is {x.dtype}, and not an integer.", "Cast it with astype.")
    # A gradient needs the number of iterations, which outside a trace can simply be read.
    return int(x) if tape.sessions and _can_read(x) else x


@located
def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Return the carry after `while condition(carry): carry = body(carry)`, starting from `init`.

    Both functions are traced, not called at each iteration. `condition` gives a 0-d tensor, on which all ranks agree.
    The carry may be a tree, and must keep its shapes and dtypes. `body` may assign into it, which leaves `init` as it
    was.

    >>> float(nk.while_loop(lambda x: x < 100, lambda x: 2 * x, 3.0))
    192.0
    """
    _check_callable(condition, "Pass condition(carry), which returns a 0-d tensor.")
    _check_callable(body, "Pass body(carry), which returns the next carry.")
    _refuse_jobs(init)
    if tape.sessions and _can_read(*flatten(init)[0]):
        return _taped_while_loop(condition, body, init)
    return _run(_while_loop_of, (condition, body), (), init)


def _while_loop_of(condition: Function, body: Function) -> Function:
    def while_loop(init: Any) -> Any:
        return bodies.traced_while_loop(condition, body, init)

    return while_loop


def _taped_while_loop(condition: Function, body: Function, init: Any) -> Any:
    """An eager gradient records each iteration's calls, and so needs no bound on their number."""
    carry = _copied(init)
    while bodies.truth_of(condition(_copied(carry))):
        carry = _copied(body(carry))
    return _as_tensors(carry)


@located
def cond(predicate: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """Return `if_true(*operands)` if `predicate` holds, and else `if_false(*operands)`. Only that branch runs.

    `predicate` is a bool, a number or a 0-d tensor, on which all ranks agree. Under `jit` both functions are traced,
    and must return the same tree, shapes and dtypes. They may assign into their operands, which leaves the caller's
    as they were.

    >>> halve_if_large = nk.jit(lambda x: nk.cond(x.sum() > 10, lambda x: x / 2, lambda x: x, x))
    >>> halve_if_large(nk.asarray([8.0, 4.0])).tolist()
    [4.0, 2.0]
    """
    _check_callable(if_true, "Pass a function of the operands for each branch.")
    _check_callable(if_false, "Pass a function of the operands for each branch.")
    _refuse_jobs(predicate, operands)
    bodies.check_predicate(predicate)
    if not _can_read(predicate):
        return _run(_cond_of, (if_true, if_false), (), predicate, operands)
    branch = if_true if predicate else if_false
    return _as_tensors(branch(*_copied(operands)))


def _cond_of(if_true: Function, if_false: Function) -> Function:
    def cond(predicate: Any, operands: Sequence[Any]) -> Any:
        return bodies.traced_cond(predicate, if_true, if_false, operands)

    return cond


def _can_read(*leaves: object) -> bool:
    """Return whether Python can read the values of tensors that are made from these, on every rank."""
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    return not is_tracing() and all(x.placement.size == world.world_size() for x in tensors)


def _copied(tree: Any) -> Any:
    """Return a tree whose tensors and arrays can be assigned into with no effect on this one's."""
    leaves, structure = flatten(tree)
    return structure.unflatten(_new_tensor(x) if bodies.is_array(x) else x for x in leaves)


def _as_tensors(tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(_new_tensor, leaves))


def _new_tensor(x: object) -> Tensor:
    return marked_if(dispatch.call("copy", _itself, (x,)), is_work_array(x))


def _itself(x: Value) -> Value:
    return x


def _check_callable(f: object, fix: str) -> None:
    if not callable(f):
        raise ArgumentTypeError(f"{f!r:.60} is not a function.", fix)


def _refuse_jobs(*arguments: object) -> None:
    if overrides.active and overrides.find(arguments, {}):
        raise UnsupportedError("it does not take the tensors of an infer.Job.", "Use nk.scan, or nk.where.")


def _run(make: Callable[..., Function], functions: Sequence[Function], options: Sequence[Hashable], *given: Any) -> Any:
    """Return `make(*functions, *options)(*given)`, in the trace that is running or else in one of its own."""
    if is_tracing():
        return make(*functions, *options)(*given)
    if tape.sessions:
        return run_traced(lambda: make(*functions, *options)(*given))
    # Keeping the plan of any other function would keep the tensors that it holds.
    jitted = _kept if all(map(_is_global, functions)) else _jitted
    return jitted(make, *functions, *options)(*given)


def _is_global(f: Function) -> bool:
    return isinstance(f, types.FunctionType) and f.__qualname__.isidentifier() and not f.__closure__


def _jitted(make: Callable[..., Function], f: Function, *others: Hashable) -> Jitted:
    jitted = Jitted(make(f, *others))
    jitted._watch = RetraceWatch(f, _RETRACED)
    return jitted


_kept = functools.lru_cache(maxsize=64)(_jitted)
