"""Plans a job with the layouts that the solver chooses, and holds the plan itself to the limit on memory."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from nkern.infer.autolayout.nodes import Nodes
from nkern.infer.autolayout.problem import Problem, Solution
from nkern.infer.autolayout.solver import solve
from nkern.infer.errors import OutOfMemoryError
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.drawing import bytes_text
from nkern.infer.passes.plan import Plan
from nkern.infer.passes.planner import make_plan
from nkern.infer.passes.schedule import Strides

# The solver's idea of memory comes before fusion, and is rough. So its budget is corrected by the plans that it leads
# to, so many times at most, until one fits and either takes most of the limit or is nearly the quickest.
_ROUNDS = 5
_MOST = 0.85
_NEARLY = 1.02
# A plan of so many ops takes too long to make for a solution that is this far over the limit.
_LONG = 10_000
_HOPELESS = 1.3


@dataclass(frozen=True)
class AutomaticPlanner:
    """Called as `make_plan` is. Nothing that it decides depends on the rank."""

    speeds: Speeds
    fuse: str
    memory_limit: int | None
    # The indices of the inputs that may be laid out anew, and of those that may if a result takes their place.
    free: Collection[int]
    free_if_carried: Collection[int]

    def __call__(
        self, graph: Graph, outputs: Sequence[Value], rank: int, strides: Strides, donated: Collection[int]
    ) -> Plan:
        if not outputs:
            return make_plan(graph, outputs, rank, strides, donated, self.speeds, self.fuse)
        nodes = Nodes(graph, outputs, self.free, self.free_if_carried)
        problem = Problem(nodes.all, nodes.results, donated, self.speeds)

        @functools.lru_cache(maxsize=2)
        def laid_out(solution: Solution) -> tuple[Graph, list[Value]]:
            return nodes.laid_out({node: solution[family] for node, family in problem.family_of.items()})

        @functools.lru_cache(maxsize=2)
        def plan_for(solution: Solution, rank: int) -> Plan:
            return make_plan(*laid_out(solution), rank, None, donated, self.speeds, self.fuse)

        peak = functools.cache(lambda solution: max(plan_for(solution, rank).peak_memory for rank in problem.ranks))
        limit = self.memory_limit
        solution = _within(problem, limit, peak) if limit else solve(problem, math.inf)
        # An input that is laid out anew is copied, and is then row-major.
        before = {x.input_index: x.spec for x in graph.values if isinstance(x.op, Input)}
        after = {x.input_index: x.spec for x in laid_out(solution)[0].values if isinstance(x.op, Input)}
        strides = {at: x for at, x in strides.items() if after.get(at) is before[at]}
        if strides:
            plan = make_plan(*laid_out(solution), rank, strides, donated, self.speeds, self.fuse)
        else:
            plan = plan_for(solution, rank)
        return replace(plan, gathers=(), choice=hash(tuple(x.signature.id for x in laid_out(solution)[0].values)))


def _within(problem: Problem, limit: int, peak: Callable[[Solution], int]) -> Solution:
    def predicted(solution: Solution) -> float:
        return float(problem.memory(solution).max())

    def is_final(solution: Solution) -> bool:
        if peak(solution) > limit:
            return predicted(solution) > budget
        return peak(solution) >= _MOST * limit or problem.seconds(solution) <= _NEARLY * problem.seconds(quickest)

    quickest = solve(problem, math.inf)
    tried: list[Solution] = []
    budget = float(limit)
    if len(problem.family_of) < _LONG or predicted(quickest) < _HOPELESS * limit:
        if peak(quickest) <= limit:
            return quickest
        tried.append(quickest)
        budget = predicted(quickest) * limit / peak(quickest)
    for attempt in range(_ROUNDS):
        solution = solve(problem, budget, quickest)
        if solution in tried:
            break
        tried.append(solution)
        if is_final(solution):
            break
        corrected = predicted(solution) * limit / max(peak(solution), 1)
        budget = max(corrected, budget / _MOST) if peak(solution) < limit else corrected * (0.995 - 0.02 * attempt)
    if fitting := [solution for solution in tried if peak(solution) <= limit]:
        return min(fitting, key=problem.seconds)
    smallest = min(quickest, solve(problem, 0, quickest), key=peak)
    needed = peak(smallest)
    if needed > limit:
        raise OutOfMemoryError(
            f"no layout fits memory_limit, which is {bytes_text(limit)}. The smallest that was found needs "
            f"{bytes_text(needed)} ({needed} bytes) on a rank.",
            "Raise the limit, add ranks, pass the state as donated tensors, or use nk.micro_batched or nk.recompute.",
            "memory_limit",
        )
    return smallest
