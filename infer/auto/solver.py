"""Solves a problem of layouts as an integer program, with HiGHS.

Each family has a 0-1 variable for each of its choices. Each operand has one for each pair of the layout in which it is
made and that in which it is needed, and those add up to the two families' own. Nothing here looks at a clock, so every
rank finds the same solution.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import highspy
import numpy as np

from nkern.infer.auto.nodes import Choice
from nkern.infer.auto.problem import BoxingTerm, Item, OpTerm, Problem, Read, Solution, layout_of, visit_for
from nkern.infer.spec import TensorSpec

# Up to this many pairs of choices, all mesh axes are chosen together and exactly. Beyond, one axis is chosen at a time,
# in so many sweeps at most, each to within a share of its optimum or for so many nodes of HiGHS's search.
EXACT, _SWEEPS, _GAP, _NODES = 20_000, 3, 2e-3, 50
# Times and bytes are scaled to about this, far above HiGHS's tolerances.
_SCALE = 1e6


def solve(problem: Problem, budget: float) -> Solution:
    """Return the quickest solution within so many bytes, or else the smallest."""
    solution, moments = problem.first(), set[int]()
    counts = [len(problem.options(family, choice, None)) for family, choice in enumerate(solution)]
    if sum(counts[term.family] * counts[read.family] for term in problem.boxings for read in term.reads) <= EXACT:
        return _Program(problem, solution, None).solve(budget, moments, 0)
    meshes = sorted({family[0].value.placement.shape for family in problem.families}, key=math.prod)
    # The longest axis has the most to give.
    axes = sorted(range(max(map(len, meshes))), key=lambda m: -meshes[-1][m] if m < len(meshes[-1]) else 0)

    def rank(solution: Solution) -> tuple[float, float]:
        return max(problem.memory(solution).max(), budget), problem.seconds(solution)

    settled = 0
    for m in axes * _SWEEPS:
        found = _Program(problem, solution, [m]).solve(budget, moments, _GAP)
        (new_size, new_time), (size, time) = rank(found), rank(solution)
        settled = 1 if new_size < size or (new_size == size and new_time < time * (1 - _GAP)) else settled + 1
        solution = found if (new_size, new_time) < (size, time) else solution
        if settled == len(axes):
            break
    return solution


class _Program:
    def __init__(self, problem: Problem, near: Solution, axes: Collection[int] | None) -> None:
        self._problem, self._near = problem, near
        self._seconds: list[float] = []
        self._rows: list[tuple[Mapping[int, float], float, float]] = []
        self._bytes: dict[Item, dict[int, int]] = defaultdict(dict)
        self._choices = [
            {choice: self._variable() for choice in problem.options(family, now, axes)}
            for family, now in enumerate(near)
        ]
        self._integers = len(self._seconds)
        self._rows += [(dict.fromkeys(choices.values(), 1), 1, 1) for choices in self._choices]
        for op, count in problem.ops.items():
            self._add_op(op, count)
        for boxing, count in problem.boxings.items():
            self._add_boxing(boxing, count)

    def _variable(self) -> int:
        self._seconds.append(0)
        return len(self._seconds) - 1

    def _add_op(self, term: OpTerm, count: int) -> None:
        for choice, variable in self._choices[term.family].items():
            self._seconds[variable] += count * self._problem.op_seconds(term, choice)
            self._bytes[term][variable] = term.ways[choice].output.shard_bytes

    def _by_spec(self, family: int, spec_of: Callable[[Choice], TensorSpec]) -> dict[TensorSpec, list[int]]:
        found = defaultdict(list)
        for choice, variable in self._choices[family].items():
            found[spec_of(choice)].append(variable)
        return found

    def _pairs(self, term: BoxingTerm, read: Read) -> list[tuple[TensorSpec, TensorSpec, Sequence[int]]]:
        """Return each source and target that can occur, with the variables whose sum says that they do."""
        if read.family == term.family:
            choices = self._choices[term.family].items()
            return [(term.ways[x].output, read.ways[x].inputs[read.position], [variable]) for x, variable in choices]
        sources = self._by_spec(term.family, lambda x: term.ways[x].output)
        targets = self._by_spec(read.family, lambda x: read.ways[x].inputs[read.position])
        if 1 in (len(sources), len(targets)):
            return [(a, b, y if len(sources) == 1 else x) for a, x in sources.items() for b, y in targets.items()]
        if not any(self._problem.boxing_price(a, b)[0] for a in sources for b in targets):
            return []
        pairs = {(a, b): self._variable() for a in sources for b in targets}
        for side, specs in enumerate((sources, targets)):
            for spec, variables in specs.items():
                parts = {variable: 1 for pair, variable in pairs.items() if pair[side] is spec}
                self._rows.append((parts | dict.fromkeys(variables, -1), 0, 0))
        return [(a, b, [variable]) for (a, b), variable in pairs.items()]

    def _add_boxing(self, term: BoxingTerm, count: int) -> None:
        # For each boxing, the variables by which each reader calls for it.
        wanted: dict[tuple[int, TensorSpec, Hashable], dict[Read, list[int]]] = defaultdict(lambda: defaultdict(list))
        targets: dict[Hashable, TensorSpec] = {}
        for read in term.reads:
            for a, b, variables in self._pairs(term, read):
                if self._problem.boxing_price(a, b)[0]:
                    wanted[visit_for(read, a, b), a, layout_of(b)][read] += variables
                    targets[layout_of(b)] = b if b.boxing_disabled else targets.get(layout_of(b), b)
        for (visit, source, layout), readers in wanted.items():
            (seconds, nbytes), (variables, *others) = (
                self._problem.boxing_price(source, targets[layout]),
                readers.values(),
            )
            if others:
                variables = [self._variable()]
                self._rows += [({variables[0]: 1} | dict.fromkeys(x, -1), 0, math.inf) for x in readers.values()]
            for variable in variables:
                self._seconds[variable] += count * seconds
                self._bytes[term, visit][variable] = self._bytes[term, visit].get(variable, 0) + nbytes

    def solve(self, budget: float, moments: set[int], gap: float) -> Solution:
        """Only the moments at which some solution has held too much are constrained. They are added to `moments`."""
        is_too_small = False
        while True:
            found = self._run(None if is_too_small else budget, sorted(moments), gap)
            if found is None and not is_too_small:
                is_too_small = True
                continue
            memory = self._problem.memory(found := found or self._near)
            if (worst := int(memory.argmax())) in moments or (memory[worst] <= budget and not is_too_small):
                return found
            moments.add(worst)

    def _memory_row(self, moment: int) -> dict[int, float]:
        row: dict[int, float] = defaultdict(float)
        for item, count in zip(self._problem.items, self._problem.held[moment].tolist(), strict=True):
            for variable, nbytes in self._bytes[item].items() if count else ():
                row[variable] += count * nbytes
        return row

    def _run(self, budget: float | None, moments: Iterable[int], gap: float) -> Solution | None:
        """The last variable is the peak. With no `budget` that is what is least, and time only settles ties."""
        seconds, peak = np.array([*self._seconds, 0.0]), len(self._seconds)
        unit = max(budget if budget and budget < math.inf else self._problem.memory(self._near).max(), 1) / _SCALE
        rows = [
            *self._rows,
            *(({x: n / unit for x, n in self._memory_row(at).items()} | {peak: -1}, -math.inf, 0) for at in moments),
        ]
        costs = np.where(seconds < math.inf, seconds, 0) * _SCALE / (self._least_seconds() or 1)
        # Rounding hides the last bits, in which mathematical libraries differ.
        costs, upper = costs.round(4), (seconds < math.inf).astype(float)
        costs[peak], upper[peak] = (100, math.inf) if budget is None else (0, budget / unit)
        values = _minimum(costs, upper, self._integers, rows, gap)
        if values is None:
            return None
        return tuple(max(choices, key=lambda x, c=choices: values[c[x]]) for choices in self._choices)  # type: ignore[misc]

    def _least_seconds(self) -> float:
        seconds = self._problem.seconds(self._near)
        return seconds if seconds < math.inf else sum(x for x in self._seconds if x < math.inf)


def _minimum(
    costs: Any, upper: Any, integers: int, rows: Sequence[tuple[Mapping[int, float], float, float]], gap: float
) -> list[float] | None:
    """Return the variables, of which the first are integers, or None if the rows cannot be met."""
    highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    options = {"output_flag": False, "mip_rel_gap": gap, "mip_max_nodes": _NODES if gap else 100 * _NODES}
    for name, value in options.items():
        highs.setOptionValue(name, value)
    count, none = len(costs), np.zeros(0, np.int32)
    highs.addCols(count, costs, np.zeros(count), upper, 0, none, none, np.zeros(0))
    highs.changeColsIntegrality(integers, np.arange(integers, dtype=np.int32), np.ones(integers, np.uint8))
    starts = np.cumsum([0, *(len(row) for row, _, _ in rows)], dtype=np.int32)
    indices = np.array([variable for row, _, _ in rows for variable in row], np.int32)
    entries = np.array([entry for row, _, _ in rows for entry in row.values()], float)
    lows, highest = (np.array([row[side] for row in rows], float) for side in (1, 2))
    highs.addRows(len(rows), lows, highest, len(indices), starts[:-1], indices, entries)
    highs.run()
    is_found = highs.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    return list(highs.getSolution().col_value) if is_found else None
