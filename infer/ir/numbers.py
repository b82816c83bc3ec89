"""Python numbers whose values arrive at run time.

Arithmetic on them is recorded on a tape and replayed by Python before each run. So it has Python's own meaning,
is the same on every rank, and can refuse a position before any memory is touched.

A loop's counter is such a number too. What is made of it, or is made in a region that may not run, is *local*: the
region that reads it works it out, each time that it runs.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nkern.infer.dtypes import Array, DType, as_dtype, scalar_array
from nkern.infer.errors import TracingError

_PLAIN = (bool, int, float, complex, np.bool_, np.number)
# What arithmetic raises on some values and not on others.
_BAD_VALUES = (ArithmeticError, IndexError, ValueError)

# A sum of multiples of run-time numbers, by their indices. The constant is under None.
_Terms = dict[int | None, int]


def is_wide(x: object) -> bool:
    """Return whether `x` is a Python integer beyond int64, or a run-time number that was one when it was traced."""
    number = x.example if isinstance(x, Number) else x
    return type(number) is int and not -(2**63) <= number < 2**63


def counted() -> NoReturn:
    """Stands on a tape for a loop's counter, which has a value only while its loop runs."""
    cause = "a loop's counter, or a number that is made of it, is used outside the loop."
    raise TracingError(cause, "Return it in the carry.")


def looked_up(table: Sequence[int | float], position: int) -> int | float:
    """Return a counter's item of a table. As an entry of a tape, a loop runs it natively."""
    return table[position]


class Failure(NamedTuple):
    """An error during tracing, and the numbers whose values decide whether the plain function would meet it."""

    error: Exception
    numbers: list["Number"]


class Tape:
    """The arithmetic on a job's numbers. Item i of a replay is the value of the number with index i.

    Attributes:
        entries: for each number, a function and its operands, or None and its position among a call's arguments.
        open: whether its trace is still running.
        refused: the numbers whose values were last asked for, in vain.
        failure: the last error that only a number's being a run-time one, or its example, has caused.
        effects: the indices of the entries that draw from a generator or seed one, so that no two replays are alike.
        local: the indices of the numbers that regions work out for themselves.
        varying: those of them that are made of a counter.
        examples: each number's value in the call that was traced, or for a local one a value of its type.
        counters_taken: how many counters are in use. Setting it back makes a repeated trace get the same ones.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Callable[..., Any] | None, tuple[Any, ...]]] = []
        self.open = True
        self.refused: list[Number] = []
        self.failure: Failure | None = None
        self.effects: set[int] = set()
        self.local: set[int] = set()
        self.varying: set[int] = set()
        self.examples: list[Any] = []
        self.counters_taken = 0
        self._counters: list[Number] = []
        self._is_conditional = False
        self._known: dict[tuple[object, ...], Number] = {}
        # Turns a NumPy array that meets a number into the kind of tensor that the traced function handles.
        self.lift: Callable[[Array], object] | None = None

    def argument(self, position: int, example: object) -> "Number":
        """Return the number that is passed at `position` among a call's arguments."""
        return self._added(None, (position,), example)

    def _added(self, function: Callable[..., object] | None, operands: tuple[Any, ...], example: object) -> "Number":
        self.entries.append((function, operands))
        self.examples.append(example)
        return Number(self, len(self.entries) - 1, example)

    def counter(self) -> "Number":
        """Return the counter of a new loop."""
        if self.counters_taken == len(self._counters):
            counter = self._added(counted, (), 0)
            self.local.add(counter.index)
            self.varying.add(counter.index)
            self._counters.append(counter)
        self.counters_taken += 1
        return self._counters[self.counters_taken - 1]

    @contextlib.contextmanager
    def conditional(self) -> Iterator[None]:
        """Trace a region that may not run, so that its arithmetic must not fail a call in which it does not."""
        outer, self._is_conditional = self._is_conditional, True
        try:
            yield
        finally:
            self._is_conditional = outer

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        """Let a pass add arithmetic after the trace has ended."""
        was_open, self.open = self.open, True
        try:
            yield
        finally:
            self.open = was_open

    def apply(self, function: Callable[..., object], *operands: object) -> "Number":
        """Return the number that `function` makes of numbers and plain values."""
        if not self.open or any(isinstance(x, Number) and x.tape is not self for x in operands):
            raise TracingError("a traced number has leaked out of its jit call.", "Return it from the function.")
        key: tuple[object, ...]
        key = (function, *(x.index if isinstance(x, Number) else (type(x), repr(x)) for x in operands))
        if key in self._known:
            return self._known[key]
        read = [x.index for x in operands if isinstance(x, Number)]
        examples = [x.example if isinstance(x, Number) else x for x in operands]
        is_varying = not self.varying.isdisjoint(read)
        is_local = self._is_conditional or not self.local.isdisjoint(read)
        if is_local:
            # The same arithmetic outside the region is another entry, which does fail the call.
            key = (*key, "local")
            if key in self._known:
                return self._known[key]
        try:
            example = _local_example(function, examples) if is_local else function(*examples)
        except _BAD_VALUES as error:
            self.failure = Failure(error, [x for x in operands if isinstance(x, Number)])
            raise
        number = self._known[key] = self._added(function, operands, example)
        if is_local:
            self.local.add(number.index)
        if is_varying:
            self.varying.add(number.index)
        return number

    def effect(self, function: Callable[..., object], operands: tuple[object, ...], example: object) -> "Number":
        """Return the result of a function that has an effect. Only a replay calls it, and each entry is its own."""
        if not self.open or any(isinstance(x, Number) and x.tape is not self for x in operands):
            raise TracingError("a traced value has leaked out of its jit call.", "Make it outside the function.")
        self.effects.add(len(self.entries))
        return self._added(function, operands, example)

    def is_drawn(self, number: "Number") -> bool:
        """Return whether a number is computed from one of the `effects`."""
        waiting = [number.index] if self.effects else []
        seen = set(waiting)
        while waiting:
            index = waiting.pop()
            if index in self.effects:
                return True
            operands = {x.index for x in self.entries[index][1] if type(x) is Number}
            waiting += operands - seen
            seen |= operands
        return False

    def replay(self, arguments: Sequence[object]) -> list[Any]:
        """Return every number's value for one call. A local one that varies, or that fails, is None."""
        values: list[Any] = []
        for function, operands in self.entries:
            if function is None:
                values.append(arguments[operands[0]])
            elif self.local and len(values) in self.local:
                values.append(self._attempted(len(values), values))
            else:
                values.append(function(*[values[x.index] if type(x) is Number else x for x in operands]))
        return values

    def _attempted(self, index: int, values: Sequence[Any]) -> Any:
        if index in self.varying:
            return None
        try:
            return self._evaluated(index, values)
        except (*_BAD_VALUES, TypeError):
            return None

    def _evaluated(self, index: int, values: Sequence[Any]) -> Any:
        function, operands = self.entries[index]
        assert function is not None
        return function(*[values[x.index] if type(x) is Number else x for x in operands])

    def is_counter(self, index: int) -> bool:
        return self.entries[index][0] is counted

    def local_steps(self, wanted: Iterable[int]) -> list[int]:
        """Return, in order, the local numbers that lead to some numbers."""
        found: set[int] = set()
        waiting = list(wanted)
        while waiting:
            index = waiting.pop()
            if index in self.local and index not in found:
                found.add(index)
                waiting += [x.index for x in self.entries[index][1] if type(x) is Number]
        return sorted(found)

    def work_out(self, steps: Sequence[int], values: list[Any]) -> None:
        """Fill in the values of `local_steps`, given those of the counters."""
        for index in steps:
            if values[index] is None or (index in self.varying and not self.is_counter(index)):
                values[index] = self._evaluated(index, values)


def _local_example(function: Callable[..., object], examples: Sequence[Any]) -> object:
    """Return a number of the type that a function gives. It may fail on the examples, which its region never meets."""
    ones = [type(x)(1) if isinstance(x, _PLAIN) else x for x in examples]
    for operands in (examples, ones):
        with contextlib.suppress(*_BAD_VALUES), np.errstate(all="ignore"):
            return function(*operands)
    # Only a position fails on ones too.
    return 0


def _method(name: str, reflected: bool = False) -> Callable[["Number", object], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: "Number", other: object) -> Any:
        if isinstance(other, np.ndarray) and self.tape.lift is not None:
            other = self.tape.lift(other)
            return function(other, self) if reflected else function(self, other)
        if not isinstance(other, (Number, *_PLAIN)):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        result = self.tape.apply(function, a, b)
        result.terms = _combined(name, a, b) or result.terms
        return result

    return method


class Number:
    """Stands for a Python number while a function is traced.

    Attributes:
        example: its value in the call that is being traced. Only its type, and `is_wide`, may shape the job.
        terms: itself as a sum of multiples of other numbers. It shows that a slice such as `i:i + 4` has the same
            length in every call.
    """

    __array_ufunc__ = None

    def __init__(self, tape: Tape, index: int, example: Any) -> None:
        self.tape = tape
        self.index = index
        self.example = example
        self.terms: _Terms = {index: 1}

    @property
    def type(self) -> DType | type:
        """Its part in promotion: a Python type, which is weak, or a NumPy scalar's dtype."""
        return as_dtype(self.example.dtype) if isinstance(self.example, np.generic) else type(self.example)

    def reader(self, dtype: DType) -> Callable[[object, Sequence[object]], Array]:
        """Return a function that picks its value from a replay's, as the 0-d array that a kernel reads."""
        # The latest value and its array are one tuple, so that no thread sees one without the other.
        latest: tuple[object, Array] | None = None

        def read(_: object, values: Sequence[object]) -> Array:
            nonlocal latest
            known = latest
            value = values[self.index]
            if known is None or value is not known[0]:
                latest = known = (value, self._as_array(value, dtype))
            return known[1]

        return read

    def _as_array(self, value: object, dtype: DType) -> Array:
        if type(value) is not type(self.example):
            raise TracingError(
                f"a number that was {self.example!r} when it was traced is now {value!r}, of another type.",
                "Make its type the same in every call, as by writing 2.0 ** n for 2 ** n.",
            )
        array = scalar_array(value, dtype)
        array.flags.writeable = False
        return array

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", True)
    __mod__, __rmod__ = _method("mod"), _method("mod", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __and__, __rand__ = _method("and"), _method("and", True)
    __or__, __ror__ = _method("or"), _method("or", True)
    __xor__, __rxor__ = _method("xor"), _method("xor", True)
    __lshift__, __rlshift__ = _method("lshift"), _method("lshift", True)
    __rshift__, __rrshift__ = _method("rshift"), _method("rshift", True)
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")

    def __neg__(self) -> Any:
        return 0 - self if isinstance(self.example, int | np.integer) else self.tape.apply(operator.neg, self)

    def __invert__(self) -> "Number":
        return self.tape.apply(operator.invert, self)

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __pos__(self) -> "Number":
        return self

    def __abs__(self) -> "Number":
        return self.tape.apply(abs, self)

    def _refuse(self, *_: object) -> NoReturn:
        error = self._refusal()
        if self.tape.open:
            self.tape.failure = Failure(error, [self])
        raise error

    def _refusal(self) -> TracingError:
        if self.tape.is_drawn(self):
            error = TracingError(
                "this needs the value of a random number, which is drawn anew at each call of the jit function.",
                "Compute with operators and array functions, such as np.where or nk.cond for a branch.",
            )
            error.locate("jit")
            return error
        if self.index in self.tape.varying:
            return TracingError(
                "this needs the value of a loop's counter, but the loop's body is traced once for all its values.",
                "Branch with nk.cond, loop with nk.fori_loop, and compute with operators and nk functions. To index a "
                "list or a NumPy array, make it a tensor with nk.asarray.",
            )
        note_refused(self)
        return TracingError(
            "this needs the value of a number that is passed to a jit function, and so is not known until run time.",
            "List that argument in jit(..., static=...), or compute with operators and nk functions such as nk.where.",
        )

    __bool__ = __hash__ = __index__ = __int__ = __float__ = __round__ = __array__ = _refuse

    def __repr__(self) -> str:
        return f"<run-time {type(self.example).__name__}>"


def note_refused(*values: object) -> None:
    """Note that a call needs the values of any run-time numbers among these, so that `jit` can trace with those."""
    numbers = [x for x in values if isinstance(x, Number)]
    for number in numbers:
        number.tape.refused = numbers


def _terms(x: object) -> _Terms | None:
    if isinstance(x, Number):
        return x.terms if isinstance(x.example, int | np.integer) else None
    return {None: int(x)} if isinstance(x, int | np.integer) else None


def _combined(name: str, a: object, b: object) -> _Terms | None:
    """Return the terms of an operator's result, if it is a sum of multiples of integers."""
    left, right = _terms(a), _terms(b)
    if left is None or right is None:
        return None
    if name in ("add", "sub"):
        sign = 1 if name == "add" else -1
        return {key: left.get(key, 0) + sign * right.get(key, 0) for key in left.keys() | right.keys()}
    if name == "mul":
        for factor, terms in ((left, right), (right, left)):
            if factor.keys() == {None}:
                return {key: factor[None] * weight for key, weight in terms.items()}
    return None


def constant_difference(a: object, b: object) -> int | None:
    """Return `a - b` if it is the same in every call."""
    terms = _combined("sub", a, b)
    if terms is None or any(weight for key, weight in terms.items() if key is not None):
        return None
    return terms.get(None, 0)
