"""The fingerprints of the values in a loop's bodies, and of its results.

After one iteration for each carry, every operand has reached every slot that it ever will. So from then on a segment
keeps its ledger, and an iteration computes no new fingerprints. If no value moves to other ranks, those ledgers are
found before the loop starts, which is what lets it run with no Python.
"""

import functools
from collections.abc import Sequence

from nkern.backends.buffer_map import Numbers
from nkern.comm.errors import Failure
from nkern.comm.matching.keys import digest
from nkern.infer.ir.numbers import Number, Tape
from nkern.infer.passes.loops import PlannedLoop, PlannedSegment
from nkern.infer.passes.plan import Plan
from nkern.infer.primitives.loops import Cond, While
from nkern.runtime.fingerprints import NumberReader, Reader, Recipes, number_word
from nkern.runtime.running.ledger import Ledger


class SegmentRecipes:
    """How the fingerprints of a segment's values are made, and those of the loops in it."""

    def __init__(self, planned: PlannedSegment, plan: Plan, tape: Tape, loops: Sequence["LoopRecipes"]) -> None:
        self.writes = planned.writes
        self.loops = loops
        self._planned = planned
        self._tape = tape
        self._recipes = Recipes(plan, self._reader)

    def _reader(self, index: int) -> Reader:
        reads = self._planned.reads
        if index >= len(reads):
            return NumberReader(self._planned.numbers[index - len(reads)].number)
        slot = reads[index]
        return lambda words, numbers: words[0][slot]

    @functools.cached_property
    def _formulas(self) -> list[tuple[int, int, list[int]]]:
        """Each local number, a digest of its arithmetic, and the numbers that this reads."""
        formulas = []
        for index in self._planned.local_steps:
            function, operands = self._tape.entries[index]
            plain = [None if type(x) is Number else x for x in operands]
            read = [x.index for x in operands if type(x) is Number]
            formulas.append((index, digest(f"{getattr(function, '__name__', '')} {plain}"), read))
        return formulas

    def ledger(self, words: dict[int, int | Failure], numbers: Numbers) -> Ledger:
        """Return a ledger for these words in the slots. A local number is known by its formula, not by its value."""
        if self._formulas:
            numbers = list(numbers)
            for index, formula, read in self._formulas:
                numbers[index] = hash((formula, *(number_word(numbers[at]) for at in read)))
        return Ledger(self._recipes, [words], numbers)


class LoopRecipes:
    """How a loop's fingerprints are made.

    Attributes:
        is_foreseen: whether they are found before it runs. It depends on whole tensors, so the ranks agree.
        course: a digest of its iterations: their number, their order, and any extents that vary.
    """

    def __init__(self, loop: PlannedLoop, segments: Sequence[SegmentRecipes]) -> None:
        self.loop = loop
        self.segments = segments
        op = loop.op
        ranks = {frozenset(placement.ranks) for plan, _ in loop.plans for placement in plan.placements}
        has_one_body = len(segments) == 1 or isinstance(op, Cond)
        are_inner_foreseen = all(inner.is_foreseen for segment in segments for inner in segment.loops)
        self.is_foreseen: bool = has_one_body and len(ranks) <= 1 and not op.stages and are_inner_foreseen
        self.course = hash((op.count, op.reverse, op.extents))
        self.rounds = op.carries + 1
        if isinstance(op, Cond):
            self.rounds = 1
        elif op.is_counted:
            self.rounds = min(self.rounds, max(op.count, 1))


class Fingerprints:
    """The fingerprint in each slot, during one run of a loop.

    Attributes:
        inner: if they are foreseen, those of the loops in its bodies.
    """

    def __init__(self, recipes: LoopRecipes, outer: Ledger, numbers: Numbers) -> None:
        self.inner: dict[LoopRecipes, Fingerprints] = {}
        self._recipes = recipes
        self._outer = outer
        self._runs: dict[SegmentRecipes, int] = {}
        self._kept: dict[SegmentRecipes, Ledger] = {}
        op = recipes.loop.op
        given = [outer.fingerprint(recipe) if recipe else None for recipe in recipes.loop.recipes]
        # What steers the loop is part of every word, so that ranks which part ways are found out at once.
        controls = given[:1] if isinstance(op, While) else given[len(given) - op.controls :]
        self._words: dict[int, int | Failure] = {
            slot: 0 if word is None else hash((word, recipes.course, *filter(None, controls)))
            for slot, word in enumerate(given)
        }
        self._steering = tuple(filter(None, controls))
        self._ends = [self._foreseen(x, numbers) for x in recipes.segments] if recipes.is_foreseen else [self._words]

    def _foreseen(self, segment: SegmentRecipes, numbers: Numbers) -> dict[int, int | Failure]:
        """Find the ledger that a body keeps, and return the words that it leaves."""
        words = dict(self._words)
        for _ in range(self._recipes.rounds):
            ledger = self._kept[segment] = segment.ledger(words, numbers)
            for recipes in segment.loops:
                self.inner[recipes] = Fingerprints(recipes, ledger, numbers)
                self.inner[recipes].finish()
            words.update(zip(segment.writes, ledger.outputs(), strict=True))
        return words

    def ledger(self, segment: SegmentRecipes, numbers: Numbers) -> Ledger:
        """Return the ledger for a run of a segment."""
        ledger = self._kept.get(segment) or segment.ledger(self._words, numbers)
        ledger.fault = self._outer.fault
        return ledger

    def note(self, segment: SegmentRecipes, ledger: Ledger) -> None:
        """Take the fingerprints of a segment's results, or its fault."""
        self._outer.fault = ledger.fault
        if segment in self._kept:
            return
        self._words.update(zip(segment.writes, ledger.outputs(), strict=True))
        self._runs[segment] = self._runs.get(segment, 0) + 1
        if self._runs[segment] > self._recipes.loop.op.carries:
            self._kept[segment] = ledger

    def finish(self) -> None:
        """Give the outer run the fingerprints of the loop's results."""
        loop = self._recipes.loop
        steering = (self._ends[0][0],) if isinstance(loop.op, While) else self._steering
        for source, slot in zip(loop.sources, loop.result_slots, strict=True):
            words = [end.get(slot, 0) for end in self._ends]
            self._outer.receive(source, 0 if self._outer.fault else hash((*words, *steering)))
