"""Traces the functions of loops and branches, and adds the primitives that run them."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, TracingError, UnsupportedError
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number, constant_difference
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.loops import Parameter
from nkern.infer.transforms.loops import Carry, add_cond, add_range, add_scan, add_while, scanned
from nkern.runtime.guards.inputs import watching_stores
from nkern.runtime.repeating import SCAN_FIX, RepeatCheck, RepeatError
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import Trace, current_trace
from nkern.runtime.trees import flatten
from nkern.runtime.work_arrays import is_work_array, marked_if

Step = Callable[[Any, Any], tuple[Any, Any]]

# How many times a body is traced in search of layouts that its carries keep. After that, each step boxes them back.
_TRACES = 3
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def traced_scan(f: Step, init: Any, xs: Any, length: int | None, reverse: bool) -> tuple[Any, Any]:
    """Add a scan, and return its last carry and its stacked outputs."""
    body = _Body("scan", f, init, xs, length)
    carries, step = body.settled()
    last, stacked = add_scan(body.graph, body.length, reverse, carries, body.sequences, step.outputs)
    return body.carry_of(last), step.output_tree.unflatten(map(Tensor._tracing, stacked))


def traced_fori_loop(lower: Any, upper: Any, f: Callable[[Any, Any], Any], init: Any) -> Any:
    """Add a counted loop, and return its last carry. Each bound is an integer, a run-time one or a 0-d tensor."""
    trace = current_trace()
    tape = trace.graph.tape
    counter = tape.counter()
    count = constant_difference(upper, lower)
    if count is None:
        i = counter
    else:
        # The counter is a Python integer, as that of `range` is, whatever the bounds' types.
        start = tape.apply(operator.index, lower) if isinstance(lower, Number) and lower.type is not int else lower
        i = counter if type(start) is int and not start else counter + start
    may_skip = count is None or count <= 0
    with _may_not_run(trace) if may_skip else contextlib.nullcontext():
        body = _Body("fori_loop", lambda carry, _: (f(i, carry), None), init, None, max(count or 0, 0))
        carries, _ = body.settled()
    if not carries:
        return body.carry_of([])
    if count is not None:
        return body.carry_of(add_scan(trace.graph, body.length, False, carries, [], [], counter.index)[0])
    first, last = (_control("fori_loop", x, dtypes.int64, carries[0].initial) for x in (lower, upper))
    return body.carry_of(add_range(trace.graph, first, last, carries, counter.index))


def traced_while_loop(condition: Callable[[Any], Any], f: Callable[[Any], Any], init: Any) -> Any:
    """Add a loop that tests a condition before each iteration, and return its last carry."""
    trace = current_trace()
    graph = trace.graph
    with _may_not_run(trace):
        body = _Body("while_loop", lambda carry, _: (f(carry), None), init, None, 0)
        carries, _ = body.settled()
    if not carries:
        raise ArgumentError("init is empty, so the condition could never change.", "Put what it tests in the carry.")

    def tested(values: Sequence[Value]) -> Value:
        with trace.repeating(_no_writes("while_loop")):
            given = trace.call_many("while_loop", _same, list(map(Tensor._tracing, values)), ())
            predicate = condition(body.carry_tree.unflatten(given))
            if not isinstance(predicate, Tensor | Number) and truth_of(predicate):
                cause = "the condition is true whatever the carry is, so the loop would never end."
                raise TracingError(cause, "Compute the condition from the carry.")
            return _control("while_loop", predicate, dtypes.bool_, values[0])

    goes_first = tested([x.initial for x in carries])
    # The next iteration gets the carries in their own layouts, which the condition may as well read.
    carries = [x._replace(next=graph.box(x.next, x.parameter.spec)) for x in carries]
    following = [x.next for x in carries]
    check = RepeatCheck(graph, SCAN_FIX, trace.fingerprints)
    goes_on = tested(following)
    check.compare([goes_on], lambda: [tested(following)])
    graph.begin("while_loop")
    flag = Carry(goes_first, graph.add(Parameter(goes_on.spec.resolved())), goes_on)
    return body.carry_of(add_while(graph, [flag, *carries])[1:])


def traced_cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Add a choice between two functions, and return the results of the one that runs."""
    trace = current_trace()
    graph = trace.graph
    leaves, operand_tree = flatten(tuple(operands))
    # A view that is out of date is read again once, and not in each branch.
    tensors = [trace.value(x) for x in (predicate, *leaves) if isinstance(x, Tensor)]
    first = len(graph.values)

    def branch(function: Callable[..., Any]) -> tuple[list[Any], Any]:
        with trace.repeating(_no_writes("cond")):
            given = [_operand(trace, x) for x in leaves]
            with _may_not_run(trace):
                results, tree = flatten(function(*operand_tree.unflatten(given)))
            results = [_result(trace, x) for x in results]
            # One that was used outside would be computed whichever branch is taken.
            trace.spend_made("made in a branch of cond, and not returned from it,")
        return results, tree

    true_leaves, tree = branch(if_true)
    false_leaves, false_tree = branch(if_false)
    if tree != false_tree:
        cause = f"the branches return different trees: {tree} and {false_tree}."
        raise ArgumentError(cause, "Return the same structure from both.")
    if not true_leaves:
        return tree.unflatten([])
    beside = [x for x in tensors if trace.is_placed(x)]
    pairs = [_joined(trace, a, b, beside) for a, b in zip(true_leaves, false_leaves, strict=True)]
    true_values, false_values = zip(*pairs, strict=True)
    control = _control("cond", predicate, dtypes.bool_, true_values[0])
    graph.begin("cond")
    results = add_cond(graph, control, first, false_values, true_values)
    are_work_arrays = [_is_work_array(a) and _is_work_array(b) for a, b in zip(true_leaves, false_leaves, strict=True)]
    return tree.unflatten(map(marked_if, map(Tensor._tracing, results), are_work_arrays))


def _is_work_array(x: object) -> bool:
    """Asking makes the plan depend on the answer, which on one rank makes no difference."""
    return isinstance(x, Tensor) and x.placement.size > 1 and is_work_array(x)


def _operand(trace: Trace, x: Any) -> Any:
    """Return what a branch is given for a leaf. It may assign into that."""
    return marked_if(trace.call("cond", _same, [x], ()), _is_work_array(x)) if is_array(x) else x


def _result(trace: Trace, x: Any) -> Any:
    """Return a leaf that a branch has given, as a tensor that outlasts the branch's own."""
    return marked_if(Tensor._tracing(trace.value(x)), _is_work_array(x)) if isinstance(x, Tensor) else x


@contextlib.contextmanager
def _may_not_run(trace: Trace) -> Iterator[None]:
    """Trace a function that a call may skip. Its arithmetic must not fail that call, nor its stores be made in it."""
    with trace.graph.tape.conditional(), watching_stores():
        yield


def _joined(trace: Trace, if_true: Any, if_false: Any, beside: Sequence[Value]) -> tuple[Value, Value]:
    """Return what the two branches give for one result, as values of one shape and dtype."""
    a, b = _values(trace, "cond", [if_true, if_false], beside)
    a = _typed(if_true, a, b)
    b = _typed(if_false, b, a)
    if a.shape != b.shape:
        raise ShapeError(f"the branches return the shapes {a.shape} and {b.shape}.", "Give both the same shape.")
    if a.dtype != b.dtype:
        raise DTypeError(f"the branches return {a.dtype} and {b.dtype}.", "Cast one of them with astype.")
    return a, b


def is_array(x: object) -> bool:
    """Return whether a leaf is a tensor or an array, into which a function could assign."""
    return hasattr(x, "shape") and hasattr(x, "__setitem__")


def check_predicate(predicate: Any) -> None:
    """Refuse a condition that is not one number."""
    if not hasattr(predicate, "shape") and not isinstance(predicate, bool | int | float | Number):
        fix = "Give a bool or a 0-d tensor."
        raise ArgumentTypeError(f"the condition is {predicate!r:.60}, which is not a number.", fix)
    if getattr(predicate, "shape", ()):
        fix = "Reduce it with nk.any or nk.all. To choose element by element, use nk.where."
        raise ShapeError(f"the condition has the shape {predicate.shape}, and is not one number.", fix)


def truth_of(predicate: Any) -> bool:
    """Return a condition whose value is known."""
    check_predicate(predicate)
    return bool(predicate)


def _control(name: str, x: Any, dtype: dtypes.DType, beside: Value) -> Value:
    """Return a condition or a bound as a 0-d value. A number never leaves the host."""
    check_predicate(x)
    trace = current_trace()
    if isinstance(x, bool | int | float | Number):
        trace.graph.begin(name)
        return trace.graph.scalar(x, dtype, beside.placement.on("cpu"))
    (value,) = _values(trace, name, [x], [beside])
    return astype(value, dtype)


class _TracedStep(NamedTuple):
    """The carries that a step is given and that it returns, and the leaves and the tree of its `y`.

    Attributes:
        are_work_arrays: whether each carry that it returns would still take the layout of what is assigned to it.
    """

    parameters: list[Value]
    following: list[Value]
    outputs: list[Value]
    output_tree: Any
    are_work_arrays: list[bool]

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


class _Body:
    """Traces the function of a loop, which takes a carry and a row and gives both, as a scan's does."""

    def __init__(self, name: str, f: Step, init: Any, xs: Any, length: int | None) -> None:
        self._name = name
        self._f = f
        self._trace = trace = current_trace()
        self.graph = trace.graph
        given, self.carry_tree = flatten(init)
        self._are_work_arrays = list(map(_is_work_array, given))
        rows, self._row_tree = flatten(xs)
        values = self._values([*given, *rows])
        self.length = scan_length(values[len(given) :], length)
        is_placed = any(map(trace.is_placed, values))
        carry = given
        if not is_placed or any(map(_is_weak, given)):
            carry, placed = self._first_steps(given, values[len(given) :])
            if not is_placed:
                values = self._values([*given, *rows], placed)
        self._initial = list(map(_typed, given, values, self._values(carry)))
        self.sequences = [scanned(x) for x in values[len(given) :]]
        for x in self.sequences:
            self._vary_as(x.parameter, x.whole)

    def carry_of(self, values: Sequence[Value]) -> Any:
        """Return the tree of the carry, with a tensor for each of some values."""
        return self.carry_tree.unflatten(self._tensors(values))

    def _tensors(self, carry: Sequence[Value]) -> list[Tensor]:
        return list(map(marked_if, map(Tensor._tracing, carry), self._are_work_arrays))

    def settled(self) -> tuple[list[Carry], _TracedStep]:
        """Trace the function until its carries keep their layouts. Return those, and the last trace."""
        graph = self.graph
        specs = [x.resolved or x.spec for x in self._initial]
        check = RepeatCheck(graph, SCAN_FIX, self._trace.fingerprints)
        step = self._traced(specs)
        check.compare(step.values, lambda: self._traced(specs).values)
        for _ in range(_TRACES - 1):
            if all(same_layout(x.spec, new.spec) for x, new in zip(step.parameters, step.following, strict=True)):
                break
            self._are_work_arrays = step.are_work_arrays
            step = self._traced([new.spec for new in step.following])
        self._are_work_arrays = step.are_work_arrays
        graph.begin(self._name)
        initial = [_moved(x, parameter.spec) for x, parameter in zip(self._initial, step.parameters, strict=True)]
        return list(map(Carry, initial, step.parameters, step.following)), step

    def _first_steps(self, carry: list[Any], sequences: Sequence[Value]) -> tuple[list[Any], list[Value]]:
        """Start a plain loop, to learn the dtypes that it gives numbers, and the placement that it gives arrays.

        Return the carry once its types have settled, and the results that have a placement.
        """
        trace = self._trace
        rows = [trace.value(trace.call(self._name, _row_of, [Tensor._tracing(x)], ())) for x in sequences]
        results: list[Value] = []
        initial = carry
        check = RepeatCheck(trace.graph, SCAN_FIX, trace.fingerprints)
        while True:
            try:
                trial = self._trial(carry, rows)
            except RepeatError:
                raise
            except (ArithmeticError, AttributeError, IndexError, TypeError):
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
        with trace.repeating(_no_writes(self._name)):
            given = [x if _is_weak(x) else trace.call(self._name, _parameter_like, [x], ()) for x in carry]
            parameters = [trace.value(x) for x in given if isinstance(x, Tensor)]
            following, y = self._step(given, rows)
        leaves = flatten((following, y))[0]
        return _Trial(following, parameters, [self._values([x])[0] for x in leaves])

    def _traced(self, specs: Sequence[TensorSpec]) -> _TracedStep:
        """Trace one step on carries of these specs."""
        trace = self._trace
        with trace.repeating(_no_writes(self._name)):
            trace.graph.begin(self._name)
            parameters = [trace.graph.add(Parameter(spec)) for spec in specs]
            for x, first in zip(parameters, self._initial, strict=True):
                self._vary_as(x, first)
            carry, y = self._step(self._tensors(parameters), [x.parameter for x in self.sequences])
            following = list(map(_typed, carry, self._values(carry, self._initial), parameters))
            outputs, output_tree = flatten(y)
            outputs = self._values(outputs, following or [x.whole for x in self.sequences])
        check_carries(parameters, following)
        return _TracedStep(parameters, following, outputs, output_tree, list(map(_is_work_array, carry)))

    def _step(self, carry: Iterable[Any], rows: Sequence[Value]) -> tuple[list[Any], Any]:
        returned = self._f(self.carry_tree.unflatten(carry), self._row_tree.unflatten(map(Tensor._tracing, rows)))
        return step_results(returned, self.carry_tree)

    def _vary_as(self, parameter: Value, operand: Value) -> None:
        """A pipeline finds its stages by following the batch, which it has to do through the body too."""
        run = self._trace.graph.phase.run
        if run and operand in run.varying:
            run.varying.add(parameter)

    def _values(self, leaves: Sequence[Any], beside: Sequence[Value] = ()) -> list[Value]:
        return _values(self._trace, self._name, leaves, beside)


def _values(trace: Trace, name: str, leaves: Sequence[Any], beside: Sequence[Value]) -> list[Value]:
    """Return tensors, arrays and numbers as values. Those that have no placement take that of the others."""
    if not leaves:
        return []
    operands = [*leaves, *map(Tensor._tracing, beside[:1])]
    tensors = trace.call_many(name, _same, operands, ())
    return [trace.value(x) for x in tensors[: len(leaves)]]


def _typed(leaf: Any, value: Value, other: Value) -> Value:
    """Return a leaf's value, in the dtype of another if the leaf is a Python number of no wider a kind."""
    if not _is_weak(leaf) or _KINDS[dtypes.kind(other.dtype)] < _KINDS[dtypes.kind(value.dtype)]:
        return value
    return value.graph.scalar(leaf, other.dtype, value.placement)


def step_results(returned: object, carry_tree: Any) -> tuple[list[Any], Any]:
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


def _no_writes(name: str) -> UnsupportedError:
    if name == "scan":
        cause = "the function of a scan assigns into a row of xs, or into a tensor from outside it."
        return UnsupportedError(cause, "Put that tensor in the carry, or return the new rows as y.")
    fix = "Pass that tensor as an operand, and return it." if name == "cond" else "Put that tensor in the carry."
    return UnsupportedError(f"a function of {name} assigns into a tensor from outside it.", fix)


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
