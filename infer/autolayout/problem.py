"""The choice of layouts as an optimisation: what each family's choice costs, and the memory that it holds, and when.

A term is a family's op or the boxings of a family's value, with the number of times that the job has it. Readers that
need a value in one layout share its boxing, as they do in a plan.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nkern.infer.autolayout import prices
from nkern.infer.autolayout.families import families
from nkern.infer.autolayout.nodes import Node
from nkern.infer.autolayout.ways import Choice, Ways
from nkern.infer.dtypes import Array
from nkern.infer.ir.builtin import Box, Constant, Input
from nkern.infer.ir.op import Op
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import SMALL, is_gather, layout_of, traffic
from nkern.infer.passes.gathers import Visits

Solution = tuple[Choice, ...]


class OpTerm(NamedTuple):
    """An op of a family. Inputs and boxings, which take no time of their own, have None."""

    family: int
    ways: Ways
    op: Op | None


class Read(NamedTuple):
    """An operand of an op of a family. A value that was gathered for one `visit` is gathered again for another."""

    family: int
    ways: Ways
    position: int
    visit: int

    def target(self, choice: Choice) -> TensorSpec:
        return self.ways.signature(choice).inputs[self.position]


class BoxingTerm(NamedTuple):
    """A value of a family, and its readers."""

    family: int
    ways: Ways
    reads: tuple[Read, ...]

    def source(self, choice: Choice) -> TensorSpec:
        return self.ways.signature(choice).output


# Something that takes memory: an op's result, or what a value is boxed to for one visit.
Item = OpTerm | tuple[BoxingTerm, int]


class Problem:
    """A job's terms, which give the time and the memory of any solution: a choice for each family.

    Attributes:
        ops, boxings: the terms, and how many of each there are.
        ranks: the first of each placement. Their shards are the largest, so theirs is the memory that counts.
        held: for each of some moments on each of those ranks, how many of each item there are.
    """

    def __init__(
        self, nodes: Sequence[Node], results: Collection[Node], donated: Collection[int], speeds: Speeds
    ) -> None:
        self.families = families(nodes)
        self._speeds = speeds
        self.family_of = {node: at for at, family in enumerate(self.families) for node in family}
        self._ways = [list(dict.fromkeys(node.ways for node in family)) for family in self.families]
        self.ranks = sorted({node.value.placement.ranks[0] for node in nodes})
        self.boxing_price = functools.cache(self._boxing_price)
        self.op_seconds = functools.cache(self._op_seconds)
        self.ops = collections.Counter[OpTerm]()
        self.boxings = collections.Counter[BoxingTerm]()
        spans = list(self._terms(nodes, set(results), donated))
        self.items = {item: at for at, item in enumerate(dict.fromkeys(item for item, *_ in spans))}
        self.held = self._held(nodes, spans)

    def _terms(
        self, nodes: Sequence[Node], results: Collection[Node], donated: Collection[int]
    ) -> Iterator[tuple[Item, Node, int, int]]:
        """Count the terms. Give each item, the node whose ranks hold it, and the first and last op that it lives at."""
        visit_of = _visits(nodes)
        position = {node: at for at, node in enumerate(nodes)}
        ends: dict[Node, int] = {}

        def last_use(readers: Iterable[Node], default: int) -> int:
            return max((ends[x] if x.is_view else position[x] for x in readers), default=default)

        for node in reversed(nodes):
            if node not in results:
                ends[node] = last_use((x for x, _ in node.readers), position[node])
            elif node.follows and node.follows.value.input_index in donated:
                # An update of a donated input is made in place, so it takes no memory of its own.
                ends[node] = -1
            else:
                ends[node] = len(nodes)
        for node in nodes:
            value = node.value
            if isinstance(value.op, Constant):
                continue
            timed = value.op if node.inputs and not isinstance(value.op, Box) else None
            op = OpTerm(self.family_of[node], node.ways, timed)
            self.ops[op] += node.repeats
            if isinstance(value.op, Input):
                yield op, node, 0, len(nodes)
            elif node.inputs and not node.is_view:
                yield op, node, position[node], ends[node]
            reads = {(x, at): Read(self.family_of[x], x.ways, at, visit_of[x, at]) for x, at in node.readers}
            boxing = BoxingTerm(op.family, node.ways, tuple(dict.fromkeys(reads.values())))
            self.boxings[boxing] += _times_boxed(node)
            for visit, group in itertools.groupby(reads, visit_of.__getitem__):
                visitors = [x for x, _ in group]
                yield (boxing, visit), visitors[0], position[visitors[0]], last_use(visitors, 0)

    def _held(self, nodes: Sequence[Node], spans: Sequence[tuple[Item, Node, int, int]]) -> Array:
        """What lives only between two matrix multiplications is mostly fused away, so the moments are at those."""
        unfused = [at for at, node in enumerate(nodes) if not node.value.op.is_fusible]
        moments = np.array([*unfused, len(nodes)])
        tables = []
        for rank in self.ranks:
            own = [(self.items[item], first, last) for item, node, first, last in spans if rank in node.value.placement]
            items, firsts, lasts = np.array([span for span in own if span[1] <= span[2]], int).reshape(-1, 3).T
            changes = np.zeros((len(moments) + 1, len(self.items)), np.float32)
            np.add.at(changes, (np.searchsorted(moments, firsts), items), 1)
            np.add.at(changes, (np.searchsorted(moments, lasts, "right"), items), -1)
            tables.append(changes.cumsum(0)[:-1])
        return np.concatenate(tables)

    def first(self) -> Solution:
        """Return the solution that splits nothing it need not."""
        return tuple((None,) * len(ways[0].axes) for ways in self._ways)

    def options(self, family: int, near: Choice, axes: Collection[int] | None) -> list[Choice]:
        """Return a family's choices, of which those on mesh axes other than `axes` are as in `near`."""
        ways = self._ways[family]
        keys: list[Sequence[Hashable]] = [
            [key for key in ways[0].axes[m] if all(key in x.axes[m] for x in ways)]
            if axes is None or m in axes
            else [now]
            for m, now in enumerate(near)
        ]
        return [choice for choice in itertools.product(*keys) if all(x.allows(choice) for x in ways)]

    def _op_seconds(self, term: OpTerm, choice: Choice) -> float:
        return prices.op_seconds(term.op, term.ways.signature(choice), self._speeds) if term.op else 0

    def _boxing_price(self, source: TensorSpec, target: TensorSpec) -> tuple[float, int]:
        if (target.boxing_disabled and not source.boxing_disabled) or source is target:
            return (math.inf if traffic(source, target) else 0), 0
        return prices.boxing_price(source, target, self._speeds)

    def _made(self, term: BoxingTerm, solution: Solution) -> dict[Hashable, tuple[int, float, int]]:
        """Return each boxing's visit, seconds and bytes."""
        source = term.source(solution[term.family])
        made: dict[Hashable, tuple[int, float, int]] = {}
        for read in term.reads:
            target = read.target(solution[read.family])
            visit = visit_for(read, source, target)
            made[visit, layout_of(target)] = (visit, *self.boxing_price(source, target))
        return made

    def seconds(self, solution: Solution) -> float:
        """Return the time that a solution is predicted to take."""
        computing = sum(count * self.op_seconds(term, solution[term.family]) for term, count in self.ops.items())
        made = [(count, self._made(term, solution).values()) for term, count in self.boxings.items()]
        return computing + sum(count * seconds for count, boxings in made for _, seconds, _ in boxings)

    def memory(self, solution: Solution) -> Array:
        """Return the bytes that a solution is predicted to hold at each moment."""
        sizes = [
            item.ways.signature(solution[item.family]).output.shard_bytes
            if isinstance(item, OpTerm)
            else sum(nbytes for visit, _, nbytes in self._made(item[0], solution).values() if visit == item[1])
            for item in self.items
        ]
        return np.einsum("ij,j", self.held, np.array(sizes, float))  # type: ignore[no-any-return]


def visit_for(read: Read, source: TensorSpec, target: TensorSpec) -> int:
    """Return the visit to which a boxing is charged. Any but a gathering is kept from the first."""
    return read.visit if read.visit and is_gather(source, target) else 0


def _times_boxed(node: Node) -> int:
    """A large value that micro-batches read is gathered for each of them, and a small one only once."""
    if node.value.nbytes <= SMALL:
        return node.repeats
    return max(x.repeats for x in (node, *(reader for reader, _ in node.readers)))


def _visits(nodes: Sequence[Node]) -> dict[tuple[Node, int], int]:
    visits = Visits([node.value for node in nodes])
    counts = collections.Counter[Node]()
    found = {}
    for position, node in enumerate(nodes):
        for at, x in enumerate(node.inputs):
            counts[x] += visits.is_new(x.value, position)
            found[node, at] = counts[x]
    return found
