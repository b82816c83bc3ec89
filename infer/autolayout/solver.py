"""Solves a problem of layouts as an integer program.

Each family has a 0-1 variable for each of its choices. Each operand has one for each pair of the layout in which it is
made and that in which it is needed, and those add up to the two families' own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import numpy as np

from nkern.infer.autolayout.linear import Row, minimum
from nkern.infer.autolayout.problem import BoxingTerm, Item, Problem, Read, Solution, visit_for
from nkern.infer.autolayout.ways import Choice
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import layout_of

# Up to so many pairs of choices, without a budget and with one, all mesh axes are chosen together and exactly.
_EXACT = {False: 12_000, True: 1500}
# Beyond that one axis is chosen at a time, in so many sweeps at most, until none gains this share.
_SWEEPS = 3
_GAIN = 2e-3
# One axis alone may be unable to meet a budget, and would ruin the time by trying. So going over is first only
# penalised, by ever more: by so many times the whole time for twice the budget.
_PENALTIES = (0.03, 0.3, 3.0, 100.0)
# Times and bytes are scaled to about this, far above HiGHS's tolerances.
_SCALE = 1e6


def solve(problem: Problem, budget: float, start: Solution | None = None) -> Solution:
    """Return the quickest solution within so many bytes, or else the smallest. A search begins at `start`."""
    solution = start or problem.first()
    moments: set[int] = set()
    counts = [len(problem.options(family, choice, None)) for family, choice in enumerate(solution)]
    pairs = sum(counts[term.family] * counts[read.family] for term in problem.boxings for read in term.reads)
    if pairs <= _EXACT[budget < math.inf]:
        program = _Program(problem, solution, None)
        return program.solve(budget, math.inf, moments) or program.solve(0, _SCALE, moments) or solution
    mesh = max((family[0].value.placement.shape for family in problem.families), key=lambda x: (len(x), math.prod(x)))
    # The longest axis has the most to give.
    axes = sorted(range(len(mesh)), key=lambda m: -mesh[m])
    for penalty in _PENALTIES:
        solution = _descend(problem, solution, axes, budget, penalty, moments)
        if problem.memory(solution).max() <= budget:
            break
    return solution


def _descend(
    problem: Problem, solution: Solution, axes: Sequence[int], budget: float, penalty: float, moments: set[int]
) -> Solution:
    settled = 0
    for m in [*axes] * _SWEEPS:
        program = _Program(problem, solution, [m])
        found = program.solve(budget, penalty, moments) or solution
        old = program.objective(solution, budget, penalty)
        new = program.objective(found, budget, penalty)
        if new < old:
            solution = found
        settled = 1 if new < old * (1 - _GAIN) else settled + 1
        if settled == len(axes):
            break
    return solution


class _Program:
    def __init__(self, problem: Problem, near: Solution, axes: Collection[int] | None) -> None:
        self._problem = problem
        self._is_exact = axes is None
        self._seconds: list[float] = []
        self._rows: list[Row] = []
        self._bytes: dict[Item, dict[int, int]] = defaultdict(dict)
        self._choices = [
            {choice: self._variable() for choice in problem.options(family, now, axes)}
            for family, now in enumerate(near)
        ]
        self._integers = len(self._seconds)
        self._rows += [(dict.fromkeys(choices.values(), 1), 1, 1) for choices in self._choices]
        for op, count in problem.ops.items():
            for choice, variable in self._choices[op.family].items():
                self._seconds[variable] += count * problem.op_seconds(op, choice)
                self._bytes[op][variable] = op.ways.signature(choice).output.shard_bytes
        for boxing, count in problem.boxings.items():
            self._add_boxing(boxing, count)
        # What count as one unit of time and of memory.
        seconds = problem.seconds(near)
        self._time = (seconds if seconds < math.inf else sum(x for x in self._seconds if x < math.inf)) or 1
        self._size = max(float(problem.memory(near).max()), 1)

    def _variable(self) -> int:
        self._seconds.append(0)
        return len(self._seconds) - 1

    def _by_spec(self, family: int, spec_of: Callable[[Choice], TensorSpec]) -> dict[TensorSpec, list[int]]:
        found = defaultdict(list)
        for choice, variable in self._choices[family].items():
            found[spec_of(choice)].append(variable)
        return found

    def _pairs(self, term: BoxingTerm, read: Read) -> list[tuple[TensorSpec, TensorSpec, Sequence[int]]]:
        """Return each source and target that can occur, with the variables whose sum says that they do."""
        if read.family == term.family:
            return [(term.source(x), read.target(x), [variable]) for x, variable in self._choices[term.family].items()]
        sources = self._by_spec(term.family, term.source)
        targets = self._by_spec(read.family, read.target)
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
            seconds, nbytes = self._problem.boxing_price(source, targets[layout])
            variables, *others = readers.values()
            if others:
                variables = [self._variable()]
                self._rows += [({variables[0]: 1} | dict.fromkeys(x, -1), 0, math.inf) for x in readers.values()]
            for variable in variables:
                self._seconds[variable] += count * seconds
                self._bytes[term, visit][variable] = self._bytes[term, visit].get(variable, 0) + nbytes

    def objective(self, solution: Solution, budget: float, penalty: float) -> float:
        """Return what `solve` minimises."""
        over = max(float(self._problem.memory(solution).max()) - budget, 0)
        return self._problem.seconds(solution) / self._time + penalty * over / (budget or self._size)

    def solve(self, budget: float, penalty: float, moments: set[int]) -> Solution | None:
        """Only the moments at which some solution has held too much are constrained. They are added to `moments`."""
        while found := self._run(budget, penalty, sorted(moments)):
            memory = self._problem.memory(found)
            worst = int(memory.argmax())
            if worst in moments or memory[worst] <= budget:
                break
            moments.add(worst)
        return found

    def _memory_row(self, moment: int) -> dict[int, float]:
        row: dict[int, float] = defaultdict(float)
        for item, count in zip(self._problem.items, self._problem.held[moment].tolist(), strict=True):
            for variable, nbytes in self._bytes[item].items() if count else ():
                row[variable] += count * nbytes
        return row

    def _run(self, budget: float, penalty: float, moments: Iterable[int]) -> Solution | None:
        """The last variable is the memory beyond the budget."""
        seconds = np.array([*self._seconds, 0.0])
        over = len(self._seconds)
        unit = (budget if 0 < budget < math.inf else self._size) / _SCALE
        limits = [
            ({x: n / unit for x, n in self._memory_row(at).items()} | {over: -1}, -math.inf, budget / unit)
            for at in moments
        ]
        # Rounding hides the last bits, in which mathematical libraries differ.
        costs = (np.where(seconds < math.inf, seconds, 0) * _SCALE / self._time).round(4)
        upper = (seconds < math.inf).astype(float)
        upper[over] = 0
        if penalty < math.inf:
            costs[over] = penalty
            upper[over] = math.inf
        values = minimum(costs, upper, self._integers, [*self._rows, *limits], self._is_exact)
        if values is None:
            return None
        return tuple(max(choices, key=lambda choice: values[choices[choice]]) for choices in self._choices)
