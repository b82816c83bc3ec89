"""`scan`: a loop whose body is traced once."""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, UnsupportedError, located
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives.loops import Parameter
from nkern.infer.transforms.loops import Carry, add_scan, scanned
from nkern.runtime import tape
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.jit.retracing import RetraceWatch
from nkern.runtime.repeating import SCAN_FIX, RepeatCheck, RepeatError
from nkern.runtime.taped_traces import run_traced
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace
from nkern.runtime.trees import flatten

Step = Callable[[Any, Any], tuple[Any, Any]]

# How many times a body is traced in search of layouts that its carries keep. After that, each step boxes them back.
_TRACES = 3
_RETRACED = "is called outside jit, where it traces its function at each call. Put the call in a jit function."
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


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
    if not callable(f):
        raise ArgumentTypeError(f"{f!r:.60} is not a function.", "Pass f(carry, x), which returns (carry, y).")
    if length is not None:
        length = as_int(length, "length")

    if overrides.active and overrides.find((init, xs), {}):
        # Few programs build jobs, so the rest do not import the builder.
        from nkern.api.job_loops import JobScan

        carry_tree = flatten(init)[1]
        return JobScan(lambda *step: _returned(f(*step), carry_tree), init, xs).results(length, bool(reverse))

    if is_tracing():
        return _Scan(f, init, xs, length).results(bool(reverse))
    if tape.sessions:
        carry, ys = run_traced(lambda: _Scan(f, init, xs, length).results(bool(reverse)))
    else:
        # Keeping the plan of any other function would keep the tensors that it holds.
        is_global = isinstance(f, types.FunctionType) and f.__qualname__.isidentifier() and not f.__closure__
        carry, ys = (_kept if is_global else _jitted)(f, length, bool(reverse))(init, xs)
    return carry, ys


def _jitted(f: Step, length: int | None, reverse: bool) -> Jitted:
    def scan(init: Any, xs: Any) -> tuple[Any, Any]:
        return _Scan(f, init, xs, length).results(reverse)

    jitted = Jitted(scan)
    jitted._watch = RetraceWatch(f, _RETRACED)
    return jitted


_kept = functools.lru_cache(maxsize=64)(_jitted)


class _TracedStep(NamedTuple):
    """The carries that a step is given and that it returns, and the leaves and the tree of its `y`."""

    parameters: list[Value]
    following: list[Value]
    outputs: list[Value]
    output_tree: Any

    @property
    def values(self) -> list[Value]:
        return [*self.parameters, *self.following, *self.outputs]


class _Trial(NamedTuple):
    """The next carry as a plain loop's step gives it, and the values that the step is given and that it returns."""

    following: list[Any]
    parameters: list[Value]
    results: list[Value]

    @property
    def values(self) -> list[Value]:
        return [*self.parameters, *self.results]


class _Scan:
    """Traces one call of `scan`."""

    def __init__(self, f: Step, init: Any, xs: Any, length: int | None) -> None:
        self._f = f
        self._trace = trace = current_trace()
        given, self._carry_tree = flatten(init)
        rows, self._row_tree = flatten(xs)
        values = self._values([*given, *rows])
        self._length = scan_length(values[len(given) :], length)
        is_placed = any(map(trace.is_placed, values))
        carry = given
        if not is_placed or any(map(_is_weak, given)):
            carry, placed = self._first_steps(given, values[len(given) :])
            if not is_placed:
                values = self._values([*given, *rows], placed)
        self._initial = list(map(self._typed, given, values, self._values(carry)))
        self._sequences = [scanned(x) for x in values[len(given) :]]
        for x in self._sequences:
            self._vary_as(x.parameter, x.whole)

    def results(self, reverse: bool) -> tuple[Any, Any]:
        """Add the loop, and return the last carry and the stacked outputs."""
        graph = self._trace.graph
        specs = [x.resolved or x.spec for x in self._initial]
        check = RepeatCheck(graph, SCAN_FIX, self._trace.fingerprints)
        step = self._traced(specs)
        check.compare(step.values, lambda: self._traced(specs).values)
        for _ in range(_TRACES - 1):
            if all(same_layout(x.spec, new.spec) for x, new in zip(step.parameters, step.following, strict=True)):
                break
            step = self._traced([new.spec for new in step.following])
        graph.begin("scan")
        initial = [_moved(x, parameter.spec) for x, parameter in zip(self._initial, step.parameters, strict=True)]
        carries = list(map(Carry, initial, step.parameters, step.following))
        last, stacked = add_scan(graph, self._length, reverse, carries, self._sequences, step.outputs)
        carry = self._carry_tree.unflatten(map(Tensor._tracing, last))
        return carry, step.output_tree.unflatten(map(Tensor._tracing, stacked))

    def _first_steps(self, carry: list[Any], sequences: Sequence[Value]) -> tuple[list[Any], list[Value]]:
        """Start a plain loop, to learn the dtypes that it gives numbers, and the placement that it gives arrays.

        Return the carry once its types have settled, and the results that have a placement.
        """
        trace = self._trace
        rows = [trace.value(trace.call("scan", _row_of, [Tensor._tracing(x)], ())) for x in sequences]
        results: list[Value] = []
        initial = carry
        check = RepeatCheck(trace.graph, SCAN_FIX, trace.fingerprints)
        while True:
            try:
                trial = self._trial(carry, rows)
            except RepeatError:
                raise
            except (ArithmeticError, AttributeError, TypeError):
                # A function that treats a number as a tensor gets one of the default dtype.
                break
            if carry is initial:
                check.compare(trial.values, lambda: self._trial(initial, rows).values)
            results = trial.results
            before, carry = carry, list(map(_promoted, carry, trial.following))
            if all(map(operator.is_, before, carry)) or not any(map(_is_weak, carry)):
                break
        return carry, list(filter(trace.is_placed, results))

    def _trial(self, carry: Sequence[Any], rows: Sequence[Value]) -> _Trial:
        """Trace one step on a carry whose Python numbers stay numbers."""
        trace = self._trace
        with trace.repeating(_no_writes()):
            given = [x if _is_weak(x) else trace.call("scan", _parameter_like, [x], ()) for x in carry]
            parameters = [trace.value(x) for x in given if isinstance(x, Tensor)]
            following, y = self._step(given, rows)
        leaves = flatten((following, y))[0]
        return _Trial(following, parameters, [self._values([x])[0] for x in leaves])

    def _traced(self, specs: Sequence[TensorSpec]) -> _TracedStep:
        """Trace one step on carries of these specs."""
        trace = self._trace
        with trace.repeating(_no_writes()):
            trace.graph.begin("scan")
            parameters = [trace.graph.add(Parameter(spec)) for spec in specs]
            for x, first in zip(parameters, self._initial, strict=True):
                self._vary_as(x, first)
            carry, y = self._step(map(Tensor._tracing, parameters), [x.parameter for x in self._sequences])
            following = list(map(self._typed, carry, self._values(carry, self._initial), parameters))
            outputs, output_tree = flatten(y)
            outputs = self._values(outputs, following or [x.whole for x in self._sequences])
        check_carries(parameters, following)
        return _TracedStep(parameters, following, outputs, output_tree)

    def _step(self, carry: Iterable[Any], rows: Sequence[Value]) -> tuple[list[Any], Any]:
        returned = self._f(self._carry_tree.unflatten(carry), self._row_tree.unflatten(map(Tensor._tracing, rows)))
        return _returned(returned, self._carry_tree)

    def _typed(self, leaf: Any, value: Value, other: Value) -> Value:
        """Return a leaf's value, in the dtype of another if the leaf is a Python number of no wider a kind."""
        if not _is_weak(leaf) or _KINDS[dtypes.kind(other.dtype)] < _KINDS[dtypes.kind(value.dtype)]:
            return value
        return self._trace.graph.scalar(leaf, other.dtype, value.placement)

    def _vary_as(self, parameter: Value, operand: Value) -> None:
        """A pipeline finds its stages by following the batch, which it has to do through the body too."""
        run = self._trace.graph.phase.run
        if run and operand in run.varying:
            run.varying.add(parameter)

    def _values(self, leaves: Sequence[Any], beside: Sequence[Value] = ()) -> list[Value]:
        """Return tensors, arrays and numbers as values. Those that have no placement take that of the others."""
        if not leaves:
            return []
        operands = [*leaves, *map(Tensor._tracing, beside[:1])]
        tensors = self._trace.call_many("scan", _same, operands, ())
        return [self._trace.value(x) for x in tensors[: len(leaves)]]


def _returned(returned: object, carry_tree: Any) -> tuple[list[Any], Any]:
    """Return the leaves of the carry that a scan's function returned, and its `y`."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        fix = "Return (carry, y), or (carry, None) if there is nothing to stack."
        raise ArgumentTypeError(f"the function returned {returned!r:.60}, which is not a pair.", fix)
    try:
        following = carry_tree.flatten_up_to(returned[0])
    except ValueError as error:
        raise ArgumentError(f"the carry does not come back with the tree of init: {error}") from None
    if any(x is None or flatten(x)[1].num_nodes > 1 for x in following):
        raise ArgumentError("the carry does not come back with the tree of init: a tensor has become a tree.")
    return following, returned[1]


def check_carries(parameters: Sequence[Value], following: Sequence[Value]) -> None:
    """Refuse a step that changes the shape or the dtype of a carry."""
    for x, new in zip(parameters, following, strict=True):
        if new.shape != x.shape:
            cause = f"a carry of shape {x.shape} comes back with shape {new.shape}."
            raise ShapeError(cause, "Give init the shape that every step keeps.")
        if new.dtype != x.dtype:
            cause = f"a carry of {x.dtype} comes back as {new.dtype}."
            raise DTypeError(cause, "Cast init, or what the function returns, with astype.")


def _same(*values: Value) -> tuple[Value, ...]:
    return values


def _parameter_like(x: Value) -> Value:
    """A trial step is given parameters too, so that what leaks out of it is refused."""
    return x.graph.add(Parameter(x.spec))


def _row_of(x: Value) -> Value:
    return scanned(x).parameter


def _number_type(x: object) -> type:
    return type(x.example if isinstance(x, Number) else x)


def _is_weak(x: object) -> bool:
    """A bool is not, since Python's `~` would make an integer of it."""
    return _number_type(x) in (int, float, complex)


def _promoted(x: Any, following: Any) -> Any:
    """Return what stands for a carry in the next trial step: itself, unless it is a number whose type has changed."""
    if not _is_weak(x):
        return x
    if not _is_weak(following):
        return following
    promoted = x + _number_type(following)()
    return x if _number_type(promoted) is _number_type(x) else promoted


def _no_writes() -> UnsupportedError:
    cause = "the function of a scan assigns into a row of xs, or into a tensor from outside it."
    return UnsupportedError(cause, "Put that tensor in the carry, or return the new rows as y.")


def _moved(x: Value, spec: TensorSpec) -> Value:
    return x if x.placement is spec.placement else x.graph.box(x, spec.resolved())


def scan_length(sequences: Sequence[Value], length: int | None) -> int:
    """Return the number of steps, on which the sequences and any `length` must agree."""
    if any(not x.ndim for x in sequences):
        fix = "Capture it in the function. Make rows of a list with nk.asarray, and put a key in the carry."
        raise ShapeError("xs has a 0-d tensor or a number, which has no rows.", fix)
    lengths = {x.shape[0] for x in sequences} | ({length} if length is not None else set())
    if not lengths:
        raise ArgumentError("there is neither xs nor a length.", "Pass the rows to scan, or length=.")
    if len(lengths) > 1:
        raise ShapeError(f"xs and length give the lengths {sorted(lengths)}.", "Give every tensor one first extent.")
    (length,) = lengths
    if length < 0:
        raise ArgumentError(f"length is {length}.", "Pass a number of steps that is not negative.")
    return length
