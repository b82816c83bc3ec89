"""A job with the layouts that its tracing chose taken out."""

import collections
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from nkern.infer.autolayout.ways import Choice, Ways, any_layout, any_rule, one_way
from nkern.infer.ir.builtin import Box, Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.op import Factored, Op
from nkern.infer.ir.regions import live_values
from nkern.infer.ir.scalar import cast
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import SMALL, same_layout
from nkern.infer.passes.pipelining import interleave
from nkern.infer.passes.spacing import Spacing
from nkern.infer.primitives.batches import TakePart, parts_left
from nkern.infer.primitives.elementwise import Map, scalar_op
from nkern.infer.primitives.movement import Reshape


@dataclass(eq=False)
class Node:
    """An op that is to be laid out, or the boxing that ends in one of the job's results.

    Attributes:
        repeats: how many micro-batches it stands for.
        follows: for a result, the input that it takes the place of, and whose layout it must have.
        is_rest: whether it only holds a value, such as a gradient, that might be reduce-scattered long before its use.
    """

    value: Value
    inputs: tuple["Node", ...]
    ways: Ways
    repeats: int = 1
    follows: "Node | None" = None
    is_rest: bool = False
    readers: list[tuple["Node", int]] = field(default_factory=list)

    @property
    def is_view(self) -> bool:
        """Whether it needs no memory of its own. A widening cast is made again by each kernel that reads it."""
        value = self.value
        is_wider = scalar_op(value.op) is cast and value.dtype.itemsize > value.inputs[0].dtype.itemsize
        return (is_wider or value.op.is_view) and not self.is_rest


class Nodes:
    """`all` the nodes of a job, in the order in which they will run. The `results` give the outputs."""

    def __init__(
        self, graph: Graph, outputs: Sequence[Value], free: Collection[int], free_if_carried: Collection[int]
    ) -> None:
        """The inputs with the `free` indices may be laid out anew, and the others if a result takes their place."""
        self._graph = graph
        # Nodes that are alike share their `Ways`, by which families and terms know them.
        self._one_way = functools.cache(one_way)
        self._any_layout = functools.cache(any_layout)
        self._ways: dict[Hashable, Ways] = {}
        self._nodes: dict[Value, Node] = {}
        self.all: list[Node] = []
        values = interleave(live_values(graph.values, outputs))
        carried = _carried(outputs, {*free, *free_if_carried})
        free = {*free, *(x.input_index for x in carried.values())}
        waiting = _waiting(values)
        for value in values:
            if isinstance(value.op, Box) and not _is_binding(value):
                node = self._nodes[value.inputs[0]]
            else:
                is_free = isinstance(value.op, Input) and value.input_index in free
                node = self._add(value, self._ways_of(value, is_free))
            self._nodes[value] = node
            if value in waiting and node.ways.may_be_pending:
                self._nodes[value] = self._rest(value)
        self.results = [self._result(x, carried.get(x)) for x in outputs]

    def _add(self, value: Value, ways: Ways) -> Node:
        node = Node(value, tuple(self._nodes[x] for x in value.inputs), ways)
        if isinstance(value.op, TakePart):
            node.repeats = value.op.parts.stop - value.op.parts.start
        elif not parts_left(value):
            node.repeats = max((x.repeats for x in node.inputs), default=1)
        for position, x in enumerate(node.inputs):
            x.readers.append((node, position))
        self.all.append(node)
        return node

    def _rest(self, value: Value) -> Node:
        rest = replace(value, op=Reshape(value.shape), output=0, inputs=(value,), reduced=None, softmax_of=None)
        node = self._add(rest, self._ways_of(rest, False))
        node.is_rest = True
        return node

    def _ways_of(self, value: Value, is_free: bool) -> Ways:
        op = value.op
        is_pinned = _is_stated(op) or value.spec.mirrored or value.spec.boxing_disabled
        if is_pinned or not (is_free or isinstance(op, Factored | Box)):
            return self._one_way(value.signature)
        if not isinstance(op, Factored):
            return self._any_layout(value.spec.resolved(), len(value.inputs))
        types = tuple((x.shape, x.dtype) for x in value.inputs)
        pending = tuple(self._nodes[x].ways.may_be_pending for x in value.inputs)
        key = (op, value.output, value.placement, types, pending)
        if key not in self._ways:
            upstream = [TensorSpec.create(shape, dtype, value.placement, B) for shape, dtype in types]
            form = op.form(upstream, value.output)
            self._ways[key] = any_rule(form, upstream, any(pending[at] for at in form.linear))
        return self._ways[key]

    def _result(self, x: Value, replaced: Value | None) -> Node:
        """A result that carries no argument on is laid out as it would be by any `jit`."""
        signature = OpSignature((x.spec,), x.spec)
        box = Value(x.graph, Box(x.spec), (x,), signature, x.spec, x.label, x.line, phase=x.phase._replace(run=None))
        if replaced is None:
            return self._add(box, self._one_way(signature))
        node = self._add(box, self._any_layout(replaced.spec, 1))
        node.follows = self._nodes[replaced]
        return node

    def laid_out(self, choices: dict[Node, Choice]) -> tuple[Graph, list[Value]]:
        """Return the graph in which each op runs as chosen, and its outputs."""
        made: dict[Node, Value] = {}

        def copy_of(old: Value | None) -> Value | None:
            return made.get(self._nodes[old]) if old in self._nodes and old is not None else None

        for node in self.all:
            old = node.value
            new = old.rewired(tuple(made[x] for x in node.inputs), node.ways.signature(choices[node]))
            if node.is_rest and new.spec.shard_bytes >= new.inputs[0].spec.shard_bytes:
                # An all-reduce is better left to be bucketed and overlapped.
                made[node] = new.inputs[0]
                continue
            if isinstance(old.op, Input | Box) and new.spec is not old.spec:
                new.op = replace(old.op, spec=new.spec)
            new.resolved = None
            new.reduced = copy_of(old.reduced)
            new.softmax_of = copy_of(old.softmax_of)
            made[node] = new
        graph = Graph(self._graph.tape)
        graph.sources = self._graph.sources
        graph.values = list(dict.fromkeys(made.values()))
        return graph, [made[node] for node in self.results]


def _is_stated(op: Op) -> bool:
    return isinstance(op, Box) and op.is_stated


def _is_binding(box: Value) -> bool:
    """Any other boxing only followed from the layouts that the trace happened to have."""
    spec, before = box.spec, box.inputs[0].spec
    is_elsewhere = spec.placement is not before.placement
    return is_elsewhere or _is_stated(box.op) or spec.boxing_disabled or before.boxing_disabled


def _waiting(values: Sequence[Value]) -> set[Value]:
    """Return the large values that nothing reads until several matrix multiplications later."""
    spacing = Spacing(value.op.is_heavy for value in values)
    firsts = {x: at for at, value in reversed(list(enumerate(values))) for x in value.inputs}
    far = [x for at, x in enumerate(values) if spacing.is_far(at, firsts.get(x, at))]
    return {x for x in far if x.nbytes > SMALL and not x.spec.boxing_disabled}


def _carried(outputs: Sequence[Value], indices: Collection[int]) -> dict[Value, Value]:
    """Pair results with the inputs that they update: the nearest that they derive from element by element."""
    candidates = []
    for order, output in enumerate(outputs):
        # A gradient is laid out as the argument that was passed.
        if output.label.startswith("grad"):
            continue
        for depth, x in _elementwise_inputs(output):
            if x.input_index in indices and x.dtype == output.dtype and same_layout(x.spec, output.spec):
                candidates.append(((depth, order, x.number), output, x))
    pairs: dict[Value, Value] = {}
    taken: set[Value] = set()
    for _, output, x in sorted(candidates, key=lambda candidate: candidate[0]):
        if output not in pairs and x not in taken:
            pairs[output] = x
            taken.add(x)
    return pairs


def _elementwise_inputs(output: Value) -> Iterator[tuple[int, Value]]:
    """Give the inputs from which a value is computed element by element, each with the number of ops between."""
    waiting = collections.deque([(0, output)])
    seen = {output}
    while waiting:
        depth, value = waiting.popleft()
        if isinstance(value.op, Input):
            yield depth, value
        elif isinstance(value.op, Map) or (isinstance(value.op, Box) and not _is_binding(value)):
            for x in value.inputs:
                if x not in seen and x.shape == output.shape:
                    seen.add(x)
                    waiting.append((depth + 1, x))
