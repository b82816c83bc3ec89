"""Works out how each value of one micro-batch depends on its rows, to find where a sum over them is divided by another.

A mean of such quotients is not the whole batch's quotient. `batch_means` mends those that are found here.
"""

import enum
import itertools
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from nkern.infer.arguments import Shape
from nkern.infer.ir.builtin import Box, Broadcast
from nkern.infer.ir.graph import Region, Value
from nkern.infer.ir.scalar import cast
from nkern.infer.primitives.elementwise import Map, scalar_op, where
from nkern.infer.primitives.indexed import ScatterAdd
from nkern.infer.primitives.loops import Cond, Loop, Result, While
from nkern.infer.primitives.movement import Concat, Reshape, Slice, Transpose, Update
from nkern.infer.primitives.reduction import Matmul, Reduce
from nkern.infer.primitives.scalar_ops import add, divide, multiply, negative, subtract, threefry

# These are linear in all their operands, as are `add` and `subtract`.
_MOVES = (Box, Reshape, Transpose, Broadcast, Slice, Concat, Update, cast)


class Kind(enum.Enum):
    """What a value is to the micro-batch."""

    FIXED = "does not depend on the batch"
    ROWS = "has a slice for each row"
    SUM = "is a sum over the rows"
    SCALED = "is such a sum times a fixed factor, as a mean is"
    COUNT = "is a function of sums, such as `maximum(sum(mask), 1)`"
    UNSURE = "is a function of sums that may also hold the micro-batch's own size, such as `mask.size - sum(~mask)`"
    OTHER = "is any other statistic of the rows"
    SHARE = "has been divided by a count, and is still to be summed over the rows"
    MEAN = "is a sum over the rows divided by a count, perhaps scaled and added to other terms"
    LOST = "has no whole batch's value that is a mean of the micro-batches'"


# The whole batch's value of these follows from its sums alone.
DIVISORS = (Kind.SUM, Kind.SCALED, Kind.COUNT)
_DIVIDED = (Kind.SHARE, Kind.MEAN, Kind.LOST)


class RowAxis(NamedTuple):
    """An axis along which the rows lie, perhaps merged with others.

    Attributes:
        outer: the product of the extents that were merged in ahead of the rows.
    """

    axis: int
    outer: int = 1


class Dependence(NamedTuple):
    """How one value depends on the rows.

    Attributes:
        axes: those along which the rows lie.
        is_mixed: whether a row's slice depends on other rows, as after a normalisation over the batch.
    """

    kind: Kind
    axes: frozenset[RowAxis] = frozenset()
    is_mixed: bool = False


_FIXED = Dependence(Kind.FIXED)


class RowSums:
    """The dependences of one micro-batch's values.

    Attributes:
        sums: the values in which the rows are summed away.
        uses: each op that needs the whole batch's value of an operand, and that operand's position.
    """

    def __init__(self, values: Sequence[Value], cuts: Set[Value], rows: int) -> None:
        self.sums: set[Value] = set()
        self.uses: list[tuple[Value, int]] = []
        self._rows = rows
        self._cuts = cuts
        self._known: dict[Value, Dependence] = {}
        self._loops: dict[Value, list[Dependence]] = {}
        self._analyse(values)

    def _analyse(self, values: Sequence[Value]) -> None:
        for value in values:
            if value in self._cuts or self._is_drawn_for_rows(value):
                self._known[value] = Dependence(Kind.ROWS, frozenset([RowAxis(0)]))
            elif isinstance(value.op, Loop):
                self._loops[value] = self._loop_results(value, value.op)
            elif isinstance(value.op, Result):
                results = self._loops.get(value.inputs[0])
                self._known[value] = results[value.op.index] if results else _FIXED
                if self.kind(value) in DIVISORS:
                    self.sums.add(value)
            else:
                self._known[value] = self._dependence(value)

    def _loop_results(self, loop: Value, op: Loop) -> list[Dependence]:
        """Follow the rows through a scan's body, until what is known of its carries settles."""
        given = [self._known.get(x, _FIXED) for x in loop.inputs]
        if isinstance(op, Cond):
            pairs = zip(*(self._through(body, given) for body in loop.regions), strict=True)
            return _steered([_of_either_branch(*pair) for pair in pairs], given[-1:])
        (body,) = loop.regions
        for at in range(op.carries, op.carries + op.sequences):
            given[at] = _along(given[at], -1)
        while True:
            results = self._through(body, given)
            carries = [_either(given[at], results[at], loop.inputs[at]) for at in range(op.carries)]
            if carries == given[: op.carries]:
                break
            given[: op.carries] = carries
        stacks = [_along(x, 1) for x in results[op.carries :]]
        controls = carries[:1] if isinstance(op, While) else given[len(given) - op.controls :]
        return _steered([*carries, *stacks], controls)

    def _through(self, body: Region, given: Sequence[Dependence]) -> list[Dependence]:
        inner = RowSums((), set(), self._rows)
        inner._known.update(zip(body.parameters, given, strict=True))
        inner._analyse(body.values)
        return [inner._known.get(x, _FIXED) for x in body.results]

    def kind(self, value: Value) -> Kind:
        """Return the kind of any value. Those that are older than the micro-batch are fixed."""
        return self._known.get(value, _FIXED).kind

    def _is_drawn_for_rows(self, value: Value) -> bool:
        return scalar_op(value.op) is threefry and value.ndim > 0 and value.shape[0] % self._rows == 0

    def _dependence(self, value: Value) -> Dependence:
        operands = [self._known.get(x, _FIXED) for x in value.inputs]
        kinds = [x.kind for x in operands]
        if set(kinds) <= {Kind.FIXED}:
            return _FIXED
        axes = frozenset(
            new
            for index, x in enumerate(operands)
            for old in x.axes
            for new in _followed(value, index, old, self._rows)
        )
        has_statistic = any(x.kind is not Kind.FIXED and not x.axes for x in operands)
        has_rows = any(x.axes for x in operands)
        is_mixed = any(x.is_mixed for x in operands) or (has_rows and has_statistic)
        if not set(kinds).isdisjoint(_DIVIDED):
            kind = self._after_division(value, kinds, bool(axes), has_rows)
        elif _operation(value) is divide and kinds[1] is not Kind.FIXED and not operands[1].axes:
            kind = self._division(value, *operands)
        elif axes:
            kind = Kind.ROWS
        elif has_rows:
            kind = Kind.SUM if _operation(value) in (Reduce, Matmul, ScatterAdd, Reshape) else Kind.OTHER
            self.sums.add(value)
        else:
            kind = self._of_statistics(value, kinds)
        return Dependence(self._with_own_gradient(value, kind), axes, is_mixed)

    def _of_statistics(self, value: Value, kinds: Sequence[Kind]) -> Kind:
        op = _operation(value)
        varying = [kind for kind in kinds if kind is not Kind.FIXED]
        if Kind.OTHER in kinds:
            return Kind.OTHER
        if Kind.UNSURE in kinds or (op in (add, subtract) and any(map(self._may_count_rows, value.inputs))):
            return Kind.UNSURE
        if Kind.COUNT not in kinds:
            has_plain_factor = op is multiply and any(map(self._is_plain_factor, value.inputs))
            if has_plain_factor or (op in (*_MOVES, add, subtract, Reduce) and Kind.FIXED not in kinds):
                return Kind.SCALED if Kind.SCALED in kinds else Kind.SUM
            if op in (multiply, divide, negative) and len(varying) == 1:
                return Kind.SCALED
        # A factor may be this micro-batch's own number of rows, which cancels only in a linear function.
        return Kind.UNSURE if Kind.SCALED in kinds else Kind.COUNT

    def _may_count_rows(self, term: Value) -> bool:
        """In `mask.size - sum(~mask)` the constant grows with the batch, and in `sum(mask) + 1e-6` it does not."""
        number = term.constant or 0
        return not isinstance(number, complex) and number != 0 and number % self._rows == 0

    def _is_plain_factor(self, factor: Value) -> bool:
        """Return whether a factor is a whole number that is not the rows' doing, such as a count of channels."""
        number = 0.5 if factor.constant is None else factor.constant
        is_whole = not isinstance(number, complex) and number % 1 == 0
        return number == 1 or (is_whole and not self._may_count_rows(factor))

    def _division(self, value: Value, dividend: Dependence, divisor: Dependence) -> Kind:
        is_count = divisor.kind in DIVISORS and not divisor.is_mixed
        if divisor.kind is Kind.UNSURE and not divisor.is_mixed:
            return Kind.LOST
        if dividend.kind in (Kind.FIXED, Kind.ROWS) and not is_count:
            # This is a normalisation within the micro-batch, like batch norm.
            return Kind.ROWS if dividend.axes else Kind.OTHER
        if not is_count or dividend.kind in (Kind.COUNT, Kind.UNSURE, Kind.OTHER):
            return Kind.LOST
        self.uses.append((value, 1))
        return Kind.MEAN if dividend.kind in (Kind.SUM, Kind.SCALED) else Kind.SHARE

    def _after_division(self, value: Value, kinds: list[Kind], keeps_rows: bool, has_rows: bool) -> Kind:
        """Only what is linear in the quotient keeps its mean over the micro-batches right."""
        op = _operation(value)
        operands = value.inputs
        if op is where:
            if kinds[0] in DIVISORS and not self._known[operands[0]].is_mixed:
                self.uses.append((value, 0))
            elif kinds[0] not in (Kind.FIXED, Kind.ROWS):
                return Kind.LOST
            # Its two branches then count as terms.
            op = add
            kinds, operands = kinds[1:], operands[1:]
        divided = [kind for kind in kinds if kind in _DIVIDED]
        others = {kind for kind, x in zip(kinds, operands, strict=True) if kind not in _DIVIDED and x.constant != 0}
        if len(set(divided)) != 1 or divided[0] is Kind.LOST:
            return Kind.LOST
        is_term = op in (*_MOVES, add, subtract, negative, Reduce)
        is_factor = len(divided) == 1 and (op in (multiply, Matmul) or (op is divide and kinds[0] in divided))
        if divided[0] is Kind.MEAN:
            return Kind.MEAN if not has_rows and (is_term or (is_factor and others <= {Kind.FIXED})) else Kind.LOST
        if (is_term and not others) or (is_factor and others <= {Kind.FIXED, Kind.ROWS}):
            return Kind.MEAN if has_rows and not keeps_rows else Kind.SHARE
        is_summed = is_factor and op is not divide and not has_rows and others <= {Kind.SUM, Kind.SCALED}
        return Kind.MEAN if is_summed else Kind.LOST

    def _with_own_gradient(self, value: Value, kind: Kind) -> Kind:
        """A gradient that skips the steps inside its function would not see a change to them."""
        if value.derivative is None or not value.derivative.inputs:
            return kind
        read = set(map(self.kind, (*value.derivative.inputs, *value.derivative.saved)))
        if kind in _DIVIDED and read.isdisjoint(_DIVIDED):
            return Kind.LOST
        if kind in DIVISORS and value not in self.sums and not read <= {Kind.FIXED, *DIVISORS}:
            return Kind.OTHER
        return kind


def _along(dependence: Dependence, shift: int) -> Dependence:
    """Return a dependence once a first axis has been added, or taken away. A scan along the rows mixes them."""
    axes = frozenset(x._replace(axis=x.axis + shift) for x in dependence.axes)
    if any(x.axis < 0 for x in axes):
        return Dependence(Kind.OTHER)
    return dependence._replace(axes=axes)


def _either(old: Dependence, new: Dependence, first: Value) -> Dependence:
    """Return what holds of a carry at every step. It only ever gets vaguer, so it settles."""
    if new in (old, _FIXED):
        return old
    if old == _FIXED and new.kind not in DIVISORS:
        return new
    if old == _FIXED and first.constant == 0:
        # Zero is a sum over no rows, so that sums which are added to it are one.
        return new._replace(kind=Kind.SUM)
    kinds = {old.kind, new.kind}
    if not kinds.isdisjoint(_DIVIDED):
        return Dependence(Kind.LOST)
    is_mixed = old.is_mixed or new.is_mixed
    if Kind.ROWS in kinds:
        return Dependence(Kind.ROWS, old.axes | new.axes, is_mixed or len(kinds) > 1)
    if kinds <= {Kind.SUM, Kind.SCALED}:
        return Dependence(Kind.SCALED if Kind.SCALED in kinds else Kind.SUM, is_mixed=is_mixed)
    return Dependence(Kind.OTHER if Kind.OTHER in kinds else Kind.UNSURE, is_mixed=is_mixed)


def _of_either_branch(a: Dependence, b: Dependence) -> Dependence:
    """Return what holds of a result whichever of two branches gives it."""
    if a == b:
        return a
    kinds = {a.kind, b.kind}
    if not kinds.isdisjoint(_DIVIDED):
        return Dependence(Kind.LOST)
    is_mixed = a.is_mixed or b.is_mixed
    if Kind.ROWS in kinds:
        return Dependence(Kind.ROWS, a.axes | b.axes, is_mixed or not kinds <= {Kind.ROWS, Kind.FIXED})
    return Dependence(Kind.OTHER if Kind.OTHER in kinds else Kind.UNSURE, is_mixed=is_mixed)


def _steered(results: Sequence[Dependence], controls: Sequence[Dependence]) -> list[Dependence]:
    """Return what holds of a loop's results. If the rows steer it, each result depends on them all."""
    results = [_after_loop(x) for x in results]
    if all(x == _FIXED for x in controls):
        return results
    kept = (Kind.ROWS, Kind.LOST)
    return [Dependence(x.kind if x.kind in kept else Kind.OTHER, x.axes, is_mixed=True) for x in results]


def _after_loop(dependence: Dependence) -> Dependence:
    """The whole batch's counts cannot be put into a body, nor be made again from a body's sums."""
    if dependence.kind in _DIVIDED:
        return Dependence(Kind.LOST)
    return dependence._replace(kind=Kind.UNSURE) if dependence.kind is Kind.COUNT else dependence


def _operation(value: Value) -> object:
    """Return a value's scalar op, or else its primitive's class. `Reduce` stands only for a sum."""
    op = value.op
    if isinstance(op, Reduce) and op.kind != "sum":
        return None
    return scalar_op(op) or type(op)


def _followed(value: Value, index: int, old: RowAxis, rows: int) -> list[RowAxis]:
    """Return where the rows lie in a result, given where they lie in one of its operands."""
    op, x, axis = value.op, value.inputs[index], old.axis
    if isinstance(op, Transpose):
        return [old._replace(axis=op.axes.index(axis))]
    if isinstance(op, Reshape):
        return _reshaped(old, rows, x.shape, value.shape)
    if axis in _summed_axes(value, index):
        return []
    if isinstance(op, Map | Broadcast | Matmul) or x.ndim == value.ndim:
        return [old._replace(axis=axis + value.ndim - x.ndim)]
    # A routine's axes are told by their extents.
    alike = [old._replace(axis=at) for at, extent in enumerate(value.shape) if extent == x.shape[axis]]
    return alike or [RowAxis(at) for at in range(value.ndim)]


def _summed_axes(value: Value, index: int) -> Sequence[int]:
    """Return the axes of an operand that an op reduces."""
    op, ndim = value.op, value.inputs[index].ndim
    if isinstance(op, Reduce):
        return list(op.axes)
    if isinstance(op, ScatterAdd):
        return [op.axis % ndim]
    return [ndim - 1 - index] if isinstance(op, Matmul) else []


def _reshaped(old: RowAxis, rows: int, before: Shape, after: Shape) -> list[RowAxis]:
    """In row-major order each axis spans a range of the products of leading extents, and so do the rows."""
    start, extent = math.prod(before[: old.axis]), before[old.axis]
    if not after or 0 in after:
        return []
    if extent % (old.outer * rows):
        stop = start * extent
    else:
        start, stop = start * old.outer, start * old.outer * rows
    spans = list(itertools.pairwise(math.prod(after[:count]) for count in range(len(after) + 1)))
    if start < stop:
        found = [at for at, (low, high) in enumerate(spans) if low < high and low < stop and start < high]
    elif units := [at for at, span in enumerate(spans) if span == (start, start)]:
        # One row keeps its place among the axes of extent 1.
        place = sum(math.prod(before[:at]) == start for at in range(old.axis))
        found = [units[min(place, len(units) - 1)]]
    else:
        found = [max(at for at, (low, _) in enumerate(spans) if low <= start)]
    return [RowAxis(at, max(start // spans[at][0], 1)) for at in found]
