"""`scan`: a loop whose body is traced once."""

from collections.abc import Callable, Sequence
from typing import Any

from nkern.infer import dtypes, overrides
from nkern.infer.arguments import as_int
from nkern.infer.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, UnsupportedError, located
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives.elementwise import astype
from nkern.infer.primitives.loops import Parameter
from nkern.infer.transforms.loops import Carry, add_scan, scanned
from nkern.runtime import tape
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.jit.jitted import Jitted
from nkern.runtime.signatures import flattener
from nkern.runtime.taped_traces import run_traced
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace

Step = Callable[[Any, Any], tuple[Any, Any]]

# How many times a body is traced in search of layouts that its carries keep. After that, each step boxes them back.
_TRACES = 3


@located
def scan(f: Step, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """Return `(carry, ys)` after `carry, y = f(carry, x)` for each row `x` of `xs`, where `ys` stacks each `y`.

    `f` is traced, not called for each row, so the plan does not grow with the length. `init`, `xs` and `y` may be trees
    or None. The carry must keep its tree, shapes and dtypes. A Python number in `init` takes its dtype from `f`.

    >>> total, running = nk.scan(lambda total, x: (total + x, total + x), 0, nk.arange(4))
    >>> int(total), running.numpy().tolist()
    (6, [0, 1, 3, 6])

    Args:
        length: the number of steps, which is needed only if there is no `xs`.
        reverse: go from the last row to the first. `ys` is still in the order of `xs`.
    """
    if not callable(f):
        raise ArgumentTypeError(f"{f!r:.60} is not a function.", "Pass f(carry, x), which returns (carry, y).")
    if length is not None:
        length = as_int(length, "length")

    if overrides.active and overrides.find((init, xs), {}):
        # Few programs build jobs, so the rest do not import the builder.
        from nkern.api.job_loops import JobScan

        carry_tree = flattener()(init)[1]
        return JobScan(lambda *step: _returned(f(*step), carry_tree), init, xs).results(length, bool(reverse))

    def scan(init: Any, xs: Any) -> tuple[Any, Any]:
        return _Scan(f, init, xs, length).results(bool(reverse))

    if is_tracing():
        return scan(init, xs)
    result: tuple[Any, Any] = run_traced(lambda: scan(init, xs)) if tape.sessions else Jitted(scan)(init, xs)
    return result


class _Scan:
    """Traces one call of `scan`."""

    def __init__(self, f: Step, init: Any, xs: Any, length: int | None) -> None:
        self._f = f
        self._trace = current_trace()
        self._given, self._carry_tree = flattener()(init)
        rows, self._row_tree = flattener()(xs)
        values = self._values([*self._given, *rows])
        self._initial = values[: len(self._given)]
        self._length = scan_length(values[len(self._given) :], length)
        self._sequences = [scanned(x) for x in values[len(self._given) :]]

    def results(self, reverse: bool) -> tuple[Any, Any]:
        """Add the loop, and return the last carry and the stacked outputs."""
        graph = self._trace.graph
        initial = self._typed(self._initial)
        specs = [x.resolved or x.spec for x in initial]
        for _ in range(_TRACES):
            parameters, following, outputs, output_tree = self._traced(specs)
            pairs = list(zip(parameters, following, strict=True))
            if all(same_layout(x.spec, new.spec) for x, new in pairs):
                break
            specs = [new.spec for _, new in pairs]
        graph.begin("scan")
        carries = [Carry(_moved(first, x.spec), x, new) for first, (x, new) in zip(initial, pairs, strict=True)]
        last, stacked = add_scan(graph, self._length, reverse, carries, self._sequences, outputs)
        carry = self._carry_tree.unflatten(map(Tensor._tracing, last))
        return carry, output_tree.unflatten(map(Tensor._tracing, stacked))

    def _typed(self, initial: Sequence[Value]) -> Sequence[Value]:
        """Give each Python number the dtype that it would have after one step of a plain loop."""
        is_weak = [_is_weak(x) for x in self._given]
        if not any(is_weak):
            return initial
        given = zip(self._given, initial, is_weak, strict=True)
        try:
            with self._trace.repeating(_no_writes()):
                carry = [x if weak else self._parameter(value.spec) for x, value, weak in given]
                following, _ = self._step(carry)
        except (AttributeError, TypeError):
            # The function treats the number as a tensor, and so gets one of the default dtype.
            return initial
        self._trace.graph.begin("scan")
        return [
            astype(x, new.dtype) if weak and _can_hold(new.dtype, x.dtype) else x
            for x, new, weak in zip(initial, following, is_weak, strict=True)
        ]

    def _traced(self, specs: Sequence[TensorSpec]) -> tuple[list[Value], list[Value], list[Value], Any]:
        """Trace one step on carries of these specs. Return those, the next ones, the outputs and their tree."""
        with self._trace.repeating(_no_writes()):
            carry = [self._parameter(spec) for spec in specs]
            parameters = [self._trace.value(x) for x in carry]
            following, y = self._step(carry)
            outputs, output_tree = flattener()(y)
            outputs = self._values(outputs, following)
        check_carries(parameters, following)
        return parameters, following, outputs, output_tree

    def _step(self, carry: Sequence[Any]) -> tuple[list[Value], Any]:
        rows = [Tensor._tracing(x.parameter) for x in self._sequences]
        returned = self._f(self._carry_tree.unflatten(carry), self._row_tree.unflatten(rows))
        following, y = _returned(returned, self._carry_tree)
        return self._values(following, self._initial), y

    def _parameter(self, spec: TensorSpec) -> Tensor:
        self._trace.graph.begin("scan")
        return Tensor._tracing(self._trace.graph.add(Parameter(spec)))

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
    if any(x is None or flattener()(x)[1].num_nodes > 1 for x in following):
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


def _is_weak(x: object) -> bool:
    return type(x.example if isinstance(x, Number) else x) in (bool, int, float, complex)


def _can_hold(dtype: dtypes.DType, number: dtypes.DType) -> bool:
    """Return whether a dtype is of a number's kind or a wider one, so that a float is not cut to an integer."""
    order = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
    return order[dtypes.kind(dtype)] >= order[dtypes.kind(number)]


def _no_writes() -> UnsupportedError:
    cause = "the function of a scan assigns into a row of xs, or into a tensor from outside it."
    return UnsupportedError(cause, "Put that tensor in the carry, or return the new rows as y.")


def _moved(x: Value, spec: TensorSpec) -> Value:
    return x if x.placement is spec.placement else x.graph.box(x, spec.resolved())


def scan_length(sequences: Sequence[Value], length: int | None) -> int:
    """Return the number of steps, on which the sequences and any `length` must agree."""
    if any(not x.ndim for x in sequences):
        raise ShapeError("xs has a 0-d tensor or a number, which has no rows.", "Capture it in the function instead.")
    lengths = {x.shape[0] for x in sequences} | ({length} if length is not None else set())
    if not lengths:
        raise ArgumentError("there is neither xs nor a length.", "Pass the rows to scan, or length=.")
    if len(lengths) > 1:
        raise ShapeError(f"xs and length give the lengths {sorted(lengths)}.", "Give every tensor one first extent.")
    (length,) = lengths
    if length < 0:
        raise ArgumentError(f"length is {length}.", "Pass a number of steps that is not negative.")
    return length
