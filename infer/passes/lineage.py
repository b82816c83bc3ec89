"""Says what each value of a job was made from, so that a run can give it a fingerprint.

A value's recipe depends only on the ops that lead to it. So what one rank alone adds to a job, such as logging, changes
no other value's fingerprint.
"""

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.ir.builtin import FromNumber, Input
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Op
from nkern.infer.ir.recipes import Recipe, Source, SourceKind, Subject
from nkern.infer.layout.placement import Placement
from nkern.infer.primitives.calls import Call
from nkern.infer.primitives.loops import Loop, Result
from nkern.infer.primitives.movement import Slice, Update

# A recipe that would have more sources than this becomes a source itself, which keeps a run's work linear.
MOST_SOURCES = 16


class Lineage:
    """The recipes of some values, which are in order, and all the `sources` that those read."""

    def __init__(self, values: Sequence[Value], rank: int) -> None:
        self.sources: list[Source] = []
        self._rank = rank
        self._recipes: dict[Value, Recipe] = {}
        self._numbers: dict[int, int] = {}
        self._received: dict[tuple[Value, Placement], int] = {}
        self._results: dict[Value, list[int]] = {}
        for value in values:
            self._recipes[value] = self._made(value)

    def recipe(self, value: Value) -> Recipe | None:
        """Return a value's recipe, if this rank holds it."""
        return self._recipes[value] if self._rank in value.placement else None

    def moved(self, x: Value, to: Placement) -> Subject:
        """Return the subject of the collectives that lay a value out anew."""
        return Subject(self.recipe(x), self._received.get((x, to)))

    def together(self, values: Sequence[Value]) -> Subject:
        """Return the subject of a collective that reduces several values."""
        return Subject(_joined(0, [self._recipes[x] for x in values]))

    def result_sources(self, loop: Value) -> list[int]:
        """Return the source of each result of a loop, which the loop itself fills in as it runs."""
        return self._results[loop]

    def _made(self, value: Value) -> Recipe:
        op = value.op
        if isinstance(op, Input):
            return Recipe(value.spec.id, (self._added(Source(SourceKind.INPUT, op.index)),))
        if isinstance(op, Loop):
            self._results[value] = [self._added(Source(SourceKind.RECEIVED)) for _ in op.results]
            return Recipe(0, ())
        if isinstance(op, Result):
            return Recipe(0, (self._results[value.inputs[0]][op.index],))
        operands = self._operands(value)
        if isinstance(op, Update) and value.inputs[1].size == value.size:
            # Nothing is left of what was there.
            del operands[0]
        operands += map(self._number, op.numbers)
        recipe = _joined(_digest(op, value.output), operands)
        if len(recipe.sources) <= MOST_SOURCES:
            return recipe
        return Recipe(0, (self._added(Source(SourceKind.DERIVED, recipe=recipe)),))

    def _operands(self, reader: Value) -> list[Recipe]:
        placement = reader.spec.placement
        found = []
        for at, x in enumerate(reader.inputs):
            if x.spec.placement is placement or all(rank in x.placement for rank in placement.ranks):
                found.append(self._recipes[x])
            else:
                found.append(self._sent(x, reader.signature.inputs[at].placement))
        return found

    def _number(self, index: int) -> Recipe:
        if index not in self._numbers:
            self._numbers[index] = self._added(Source(SourceKind.NUMBER, index))
        return Recipe(0, (self._numbers[index],))

    def _sent(self, x: Value, needed: Placement) -> Recipe:
        if (x, needed) not in self._received:
            self._received[x, needed] = self._added(Source(SourceKind.RECEIVED))
        return Recipe(x.spec.id, (self._received[x, needed],))

    def _added(self, source: Source) -> int:
        self.sources.append(source)
        return len(self.sources) - 1


def _joined(digest: int, operands: Sequence[Recipe]) -> Recipe:
    words = [digest]
    read: tuple[int, ...] = ()
    for operand in operands:
        words.append(operand.digest)
        read += operand.sources
    sources = tuple(dict.fromkeys(read))
    if len(sources) < len(read):
        # The digest has to say which of the operands' sources are the same.
        places = {source: at for at, source in enumerate(sources)}
        words += [places[source] for source in read]
    return Recipe(hash(tuple(words)), sources)


@functools.lru_cache(maxsize=4096)
def _digest(op: Op, output: int) -> int:
    """Leave out what counts this rank's own doings: the numbers of its tape, and of the ops that its user has made."""
    if isinstance(op, Slice | Update):
        # A loop has a new window at each call, and a symbol is slow to make.
        window = [(start, step, extent, at is None) for start, step, extent, at in op.window]
        text = f"{op.name} {window} {op.keeps_cuts}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1
    if isinstance(op, FromNumber):
        op = replace(op, number=0)
    elif isinstance(op, Call):
        op = replace(op, routine=re.sub(r" #\d+", "", op.routine))
    return op.config(output).id
