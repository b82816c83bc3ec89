"""Writes the row programs that reduce rows or columns."""

import contextlib
from collections.abc import Iterator, Sequence

from nkern.backends.cuda.code import WARP
from nkern.backends.cuda.generator import expressions
from nkern.backends.cuda.generator.bodies import THREADS, Body, Schedule
from nkern.backends.cuda.generator.expressions import Expression, call, literal
from nkern.backends.cuda.generator.formulas import Known, Position
from nkern.backends.cuda.generator.writer import Writer
from nkern.backends.passes import inputs, needs, pass_needs, passes, steady, varying
from nkern.infer import dtypes
from nkern.infer.ir.row_programs import GATHER, LOAD, STORE, SUM, Reduction, reductions_in


class _Reducer(Writer):
    """Makes a pass over the reduced axis for each level of reductions, and one for the stores.

    Attributes:
        moving: the lines that vary along that axis.
        held: the values, for a lane or for all, that last from pass to pass.
        kept: the local arrays that hold a thread's whole part of a row, by line.
    """

    def __init__(self, body: Body, reduced: int) -> None:
        super().__init__(body)
        self.reduced = reduced
        self.moving = varying(self.program, body.along(reduced))
        self.held: Known = {}
        self.kept: dict[int, str] = {}
        self._to_keep = self._worth_keeping() if body.is_resident else set()

    def _worth_keeping(self) -> set[int]:
        """Return the loads and the expensive values that one pass gets and a later one needs."""
        fixed = steady(self.program, self.moving)
        found: set[int] = set()
        wanted: set[int] = set()
        for lines in passes(self.program):
            needed = set(pass_needs(self.program, lines, fixed | found)) - fixed
            wanted |= needed & found
            found |= {at for at in needed if self.program[at].op.is_expensive or self.program[at].op in (LOAD, GATHER)}
        return wanted

    def locate(self) -> None:
        """Write the index, along the reduced axis, of the thread's vector number `i`."""
        raise NotImplementedError

    def guard(self) -> str | None:
        """Return the condition that some of that vector is inside, unless that is sure."""
        raise NotImplementedError

    def span(self) -> int:
        """Return the positions along the reduced axis that the group takes at a time."""
        raise NotImplementedError

    def vectors(self) -> contextlib.AbstractContextManager[None]:
        return self.text.block(f"for i in unrolled({self.body.depth})")

    def spans(self) -> contextlib.AbstractContextManager[None]:
        """Loop along the reduced axis, unless the registers hold all of it."""
        stop = self.extents[self.reduced] + (f" + {self.body.lanes - 1}" if self.body.is_ragged else "")
        return self.text.block(None if self.body.is_resident else f"for first in steps(0, {stop}, {self.span()})")

    @contextlib.contextmanager
    def vectors_of(self, lines: Sequence[int], is_guarded: bool = True) -> Iterator[Known]:
        """Loop over the thread's vectors, or those that are inside, and give the values that are known at a lane."""
        body, text = self.body, self.text
        known = self.scalars | self.held
        needed = [index for index in needs(self.program, lines, {*known, *self.kept}) if index not in known]
        # All of the row's own vectors are loaded first, so that the loads are in flight together.
        early = [index for index in needed if index not in self.kept and self._is_loaded_early(index)]
        arrays = self.kept if body.is_resident else {}
        for index in early:
            stem = self.formulas.operand_of(index)[0]
            arrays[index] = self.declare(f"{stem}_part", (body.depth, body.lanes), index)
        if early:
            with self.vectors():
                self.locate()
                for index in early:
                    self.move(index, f"{arrays[index]}[i]", self.guard())
        known |= {index: self.element(index, f"{name}[i, {self.lane}]") for index, name in arrays.items()}
        with self.vectors():
            self.locate()
            with text.block(f"if {self.guard()}" if is_guarded and self.guard() else None):
                yield known

    def _is_loaded_early(self, index: int) -> bool:
        if self.program[index].op is STORE or not self.is_vector(index):
            return False
        # What every row shares is in the cache, and would only take registers.
        is_shared = self.formulas.operand_of(index)[1].axes == (self.last,) and self.body.axes > 1
        return not is_shared or index in self._to_keep

    def write_level(self, reductions: Sequence[int], totals: Sequence[str], lost: Sequence[str | None]) -> None:
        """Write the pass that adds to some reductions' totals. A long sum also has what its additions lost."""
        body, text, formulas = self.body, self.text, self.formulas
        arguments = inputs(self.program, reductions)
        position = self.position()
        # A row's float sum adds up each vector first, which makes its chain of roundings shorter.
        by_vector = body.schedule is Schedule.ROWS and body.lanes > 1
        parts = {at: f"{formulas.name(at)}_part" for at in reductions if by_vector and self.is_float_sum(at)}
        earlier = {*self.scalars, *self.kept}
        wanted = [at for at in needs(self.program, arguments, earlier) if at in self._to_keep and at not in earlier]
        fresh = [index for index in wanted if not self.is_vector(index)]
        if fresh:
            # Under a condition, a value that is kept could not take the register of the one that it replaces.
            position = position._replace(inside=position.inside or self.guard())
        with self.spans(), self.vectors_of(arguments, is_guarded=not fresh) as known:
            self.load_vectors(arguments, known, self.guard() if fresh else None)
            for index, part in parts.items():
                text.add(f"{part} = {self.identity(index)}")
            with self.lanes():
                formulas.evaluate([*arguments, *fresh], known, position)
                for index in fresh:
                    self.kept[index] = self.declare(f"{formulas.name(index)}_part", (body.depth, body.lanes), index)
                    text.add(f"{self.kept[index]}[i, {self.lane}] = {known[index]}")
                with text.block(position.inside and f"if {position.inside}"):
                    for index, argument, total, low in zip(reductions, arguments, totals, lost, strict=True):
                        if index in parts:
                            self._accumulate(index, parts[index], None, known[argument])
                        else:
                            self._accumulate(index, total, low, known[argument])
            for index, total, low in zip(reductions, totals, lost, strict=True):
                if index in parts:
                    self._accumulate(index, total, low, Expression(parts[index]))

    def _accumulate(self, index: int, total: str, lost: str | None, value: Expression) -> None:
        if lost:
            self.text.add(f"{total}, {lost} = {call('add_exactly', total, lost, value)}")
        elif self.is_float_sum(index):
            self.text.add(f"{total} += {value}")
        else:
            self.text.add(f"{total} = {call(self.combination(index), total, value)}")

    def is_float_sum(self, index: int) -> bool:
        return self.program[index].op is SUM and dtypes.is_float(self.program[index].dtype)

    def is_compensated(self, index: int) -> bool:
        return self.is_float_sum(index) and not self.body.is_resident

    def identity(self, index: int) -> Expression:
        line = self.program[index]
        assert isinstance(line.op, Reduction)
        return literal(0 if line.op is SUM else dtypes.identity(line.op.name, line.dtype), line.dtype)

    def combination(self, index: int) -> str:
        return expressions.combination(self.program[index].op.name, self.program[index].dtype)

    def write_moving_stores(self) -> None:
        stores = [index for index in self.stores if index in self.moving]
        if stores:
            with self.spans(), self.vectors_of(stores) as known:
                self.write_stores(stores, known)


class RowsWriter(_Reducer):
    def __init__(self, body: Body) -> None:
        super().__init__(body, body.axes - 1)
        self._lead = ""

    def write(self) -> str:
        body, text = self.body, self.text
        if body.cluster > 1:
            text.add(f"member = block % {body.cluster} * {body.threads} + cuda.threadIdx.x")
        elif body.group > 1:
            text.add(f"member = cuda.threadIdx.x{f' % {body.group}' if body.group < body.threads else ''}")
        with self.items(body.group, self.outer_axes(1)):
            self._lead = self.write_lead()
            # Every thread reads the row's scalars before a reduction lets one of them overwrite any.
            loads = [at for at, line in enumerate(self.program) if line.op is LOAD and body.operands[line.operand or 0]]
            self.evaluate_scalars([index for index in loads if index not in self.moving], self.moving)
            levels = passes(self.program)[:-1]
            if body.has_running_maximum:
                self._reduce_softmax_sum(*levels.pop(0), *levels.pop(0))
                text.add("")
            for reductions in levels:
                self._reduce(reductions)
                text.add("")
            self.evaluate_scalars(self.stores, {*self.moving, *self.stores})
            self.write_moving_stores()
            once = [index for index in self.stores if index not in self.moving]
            with text.block("if member == 0" if once and body.group > 1 else None):
                self.formulas.evaluate(once, self.scalars, Position(self.indices))
        who = {1: "thread", WARP: "warp", body.threads: "block"}.get(body.group, f"group of {body.group} threads")
        if body.cluster > 1:
            who = f"cluster of {body.cluster} blocks"
        how = "keeps it in registers, so that it is read once" if body.is_resident else "reads it once for each pass"
        return f"Each {who} takes a row, and {how}."

    def requirements(self) -> Iterator[tuple[str, str]]:
        yield from super().requirements()
        if self.body.is_full:
            yield f"columns == {self.span()}", f"it takes rows of {self.span()}"
        elif self.body.is_resident:
            most = self.span() - (self.body.lanes - 1 if self.body.is_ragged else 0)
            yield f"columns <= {most}", f"the registers hold rows of up to {most}"

    def _reduce(self, reductions: Sequence[int]) -> None:
        self.evaluate_scalars(inputs(self.program, reductions), self.moving)
        totals = [self.formulas.name(index) for index in reductions]
        lost = [f"{self.formulas.name(index)}_lost" if self.is_compensated(index) else None for index in reductions]
        for index, total, low in zip(reductions, totals, lost, strict=True):
            self.text.add(f"{total}{f' = {low}' if low else ''} = {self.identity(index)}")
        self.write_level(reductions, totals, lost)
        for index, total, low in zip(reductions, totals, lost, strict=True):
            pooled = self._pooled(call("corrected", total, low).text if low else total, self.combination(index))
            if pooled != total:
                self.text.add(f"{total} = {pooled}")
            self.scalars[index] = Expression(total)

    def _reduce_softmax_sum(self, maximum: int, total: int) -> None:
        """Write one pass for `max(x)` and `sum(exp(x - max(x)))`. A thread scales its sum down as its maximum rises."""
        body, text, formulas = self.body, self.text, self.formulas
        (x,) = self.program[maximum].arguments
        self.evaluate_scalars([x], self.moving)
        largest, summed, lowest = formulas.name(maximum), formulas.name(total), self.identity(maximum)
        values = self.declare(formulas.fresh("values"), (body.depth, body.lanes), maximum)
        state = f"{largest}, {summed}, {summed}_lost"
        text.add(f"{state} = {lowest}, {self.identity(total)}, {self.identity(total)}")
        with self.spans():
            with self.vectors_of([x], is_guarded=False) as known:
                self.load_vectors([x], known, self.guard())
                with self.lanes():
                    position = self.position()
                    formulas.evaluate([x], known, position._replace(inside=position.inside or self.guard()))
                    text.add(f"{values}[i, {self.lane}] = {known[x]}")
            with text.block(f"if {'first == 0 or ' * body.is_ragged}first + {self.span()} > columns"), self.vectors():
                self.locate()
                with self.lanes(), text.block(f"if not is_within(column + {self.lane}, columns)"):
                    text.add(f"{values}[i, {self.lane}] = {lowest}")
            text.add(f"{state} = add_exponentials({state}, {values})")
        text.add(f"own_largest, {largest} = {largest}, {self._pooled(largest, self.combination(maximum))}")
        own = f"corrected({summed}, {summed}_lost) * math.exp(own_largest - {largest})"
        text.add(f"{summed} = {self._pooled(own, self.combination(total))}")
        self.scalars |= {maximum: Expression(largest), total: Expression(summed)}

    def _pooled(self, own: str, combination: str) -> str:
        body = self.body
        if body.cluster > 1:
            return call("reduce_cluster", own, combination, body.threads // WARP, body.cluster).text
        if body.group > WARP:
            return call("reduce_block", own, combination, body.threads // WARP).text
        return call("reduce_lanes", own, combination, body.group).text if body.group > 1 else own

    def locate(self) -> None:
        body = self.body
        vector = "i" if body.group == 1 else f"i * {body.group} + member"
        if body.lanes > 1:
            vector = f"{vector if body.group == 1 else f'({vector})'} * {body.lanes}"
        first = "" if body.is_resident else "first + "
        self.text.add(f"column = {self.index(first + vector + self._lead)}")

    def guard(self) -> str | None:
        return None if self.body.is_full else "column < columns"

    def span(self) -> int:
        return self.body.depth * self.body.group * self.body.lanes


class ColumnsWriter(_Reducer):
    """What varies only from column to column is written within the passes, and the compiler moves it out of them."""

    def __init__(self, body: Body) -> None:
        super().__init__(body, body.axes - 2)
        reductions = reductions_in(self.program)
        self._by_position = self.moving | self.by_lane
        for index, line in enumerate(self.program):
            if index in reductions or not self._by_position.isdisjoint(line.arguments):
                self._by_position.add(index)

    def write(self) -> str:
        body, text = self.body, self.text
        width = WARP * body.lanes
        text.add(f"warp, lane = unravel(uint32(cuda.threadIdx.x), {WARP})")
        text.add(f"strips = (columns + {width - 1}) // {width}")
        with self.items(THREADS, [*self.outer_axes(2), ("strip", "strips")]):
            text.add(f"column = {self.index(f'strip * {width} + lane * {body.lanes}')}")
            everything = needs(self.program, self.stores)
            by_position = self._by_position | set(self.stores)
            self.evaluate_scalars([index for index in everything if index in by_position], by_position)
            # Every thread reads the columns' own operands before a reduction lets one of them overwrite any.
            own = [index for index in everything if self.program[index].op is LOAD and index not in self.moving]
            self.load_vectors(own, self.held, "column < columns")
            for reductions in passes(self.program)[:-1]:
                self._reduce(reductions)
                text.add("")
            self.write_moving_stores()
            once = [index for index in self.stores if index not in self.moving]
            if once:
                with text.block("if warp == 0 and column < columns"):
                    self.write_stores(once, self.scalars | self.held)
        return f"Each block takes {width} columns, and its {body.group} warps take turns at the rows."

    def _reduce(self, reductions: Sequence[int]) -> None:
        totals, lost = [], []
        for index in reductions:
            name = self.formulas.name(index)
            totals.append(self._own(name, index))
            lost.append(self._own(f"{name}_lost", index) if self.is_compensated(index) else None)
        with self.lanes():
            for index, total, low in zip(reductions, totals, lost, strict=True):
                self.text.add(f"{total}{f' = {low}' if low else ''} = {self.identity(index)}")
        self.write_level(reductions, totals, lost)
        with self.lanes():
            for index, total, low in zip(reductions, totals, lost, strict=True):
                own = call("corrected", total, low) if low else total
                self.text.add(f"{total} = {call('reduce_warps', own, self.combination(index))}")
                self.held[index] = Expression(total)

    def _own(self, name: str, index: int) -> str:
        """Return the element of a new local array that belongs to a lane."""
        return f"{self.declare(name, self.body.lanes, index)}[{self.lane}]"

    def locate(self) -> None:
        self.text.add(f"row = {self.index(f'first + i * {self.body.group} + warp')}")

    def guard(self) -> str:
        return "row < rows and column < columns"

    def indices_inside(self) -> Sequence[str]:
        return [*self.indices[:-2], "min(row, rows - 1)", "column"]

    def span(self) -> int:
        return self.body.depth * self.body.group
