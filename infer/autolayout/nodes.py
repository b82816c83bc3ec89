"""A job with the layouts that its tracing chose taken out, and the ways in which each of its ops could run."""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

from nkern.infer.ir.builtin import Box, Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.inference import has_one_reduction, signature_under
from nkern.infer.ir.op import Factored, Form, Op, Rule, rules
from nkern.infer.ir.regions import live_values
from nkern.infer.ir.scalar import cast
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.sbp import SBP, B, S
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import SMALL, same_layout
from nkern.infer.passes.pipelining import interleave
from nkern.infer.passes.spacing import Spacing
from nkern.infer.primitives.elementwise import Map, scalar_op
from nkern.infer.primitives.movement import Reshape

# For each mesh axis, what is split or pending along it. None is neither.
Choice = tuple[Hashable, ...]


class Ways:
    """The signatures that an op can have. This base has only the one that it is given.

    Attributes:
        axes: for each mesh axis, what a choice can be there.
    """

    def __init__(self, only: OpSignature) -> None:
        self.axes: list[list[Hashable]] = [[None]] * only.output.placement.ndim
        self._only, self._known = only, dict[Choice, OpSignature]()

    def __getitem__(self, choice: Choice) -> OpSignature:
        if choice not in self._known:
            self._known[choice] = self._signature(choice)
        return self._known[choice]

    def allows(self, choice: Choice) -> bool:
        """Return whether the mesh axes' choices go together."""
        return True

    def _signature(self, choice: Choice) -> OpSignature:
        return self._only


class _Layouts(Ways):
    """Any layout that is not pending, for an input or for a boxing, which needs its operand so."""

    def __init__(self, spec: TensorSpec, operands: int) -> None:
        super().__init__(OpSignature((spec,) * operands, spec))
        splits = [S(axis) for axis, extent in enumerate(spec.shape) if extent > 1]
        self.axes = [[None, *splits * (ranks > 1)] for ranks in spec.placement.shape]

    def _signature(self, choice: Choice) -> OpSignature:
        spec = self._only.output.moved(sbp=[entry if isinstance(entry, SBP) else B for entry in choice])
        return OpSignature((spec,) * len(self._only.inputs), spec)


class _Rules(Ways):
    """The product of an op's rules, with even cuts."""

    def __init__(self, form: Form, upstream: Sequence[TensorSpec], may_be_pending: bool) -> None:
        self._form, self._upstream, self._known = form, upstream, {}
        self._rules: dict[Hashable, Rule] = {
            rule.factor or (rule.output.pending and rule.output): rule
            for rule in rules(form)
            if (form.factors.extents[rule.factor] > 1 if rule.factor else may_be_pending or rule.output is B)
            if rule.factor or rule.output.pending in (None, "sum")
        }
        self.axes = [list(self._rules) if ranks > 1 else [None] for ranks in upstream[0].placement.shape]
        self.sums = any(rule.output.pending == "sum" for rule in self._rules.values())

    def allows(self, choice: Choice) -> bool:
        return has_one_reduction([self._rules[key] for key in choice])

    def _signature(self, choice: Choice) -> OpSignature:
        return signature_under(self._form, self._upstream, [self._rules[key] for key in choice])


@dataclass(eq=False)
class Node:
    """An op that is to be laid out, or the boxing that ends in one of the job's results.

    Attributes:
        follows: for a result, the input that it takes the place of, and whose layout it must have.
        is_rest: whether it only holds a value, such as a gradient, that might be reduce-scattered long before its use.
    """

    value: Value
    inputs: tuple["Node", ...]
    ways: Ways
    may_be_pending: bool = False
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
    """The nodes of a job, in the order in which they will run.

    Attributes:
        results: those that give the outputs.
    """

    def __init__(
        self, graph: Graph, outputs: Sequence[Value], free: Collection[int], free_if_carried: Collection[int]
    ) -> None:
        """The inputs with the `free` indices may be laid out anew, and the others if a result takes their place."""
        self._graph, self._ways, self._nodes = graph, dict[Hashable, Ways](), dict[Value, Node]()
        values = interleave(live_values(graph.values, outputs))
        carried = _carried(outputs, {*free, *free_if_carried})
        free = {*free, *(x.input_index for x in carried.values())}
        self.all: list[Node] = []
        waiting = _waiting(values)
        for value in values:
            if isinstance(value.op, Box) and not _is_binding(value):
                self._nodes[value] = self._nodes[value.inputs[0]]
            else:
                is_free = isinstance(value.op, Input) and value.input_index in free
                self._nodes[value] = self._add(value, value.inputs, *self._ways_of(value, is_free))
            if value in waiting and self._nodes[value].may_be_pending:
                rest = replace(value, op=Reshape(value.shape), output=0, inputs=(value,), reduced=None, softmax_of=None)
                self._nodes[value] = self._add(rest, [value], *self._ways_of(rest, False))
                self._nodes[value].is_rest = True
        self.results = [self._result(x, carried.get(x)) for x in outputs]

    def _add(self, value: Value, inputs: Sequence[Value], ways: Ways, may_be_pending: bool = False) -> Node:
        node = Node(value, tuple(self._nodes[x] for x in inputs), ways, may_be_pending)
        for position, x in enumerate(node.inputs):
            x.readers.append((node, position))
        self.all.append(node)
        return node

    def _ways_of(self, value: Value, is_free: bool) -> tuple[Ways, bool]:
        op = value.op
        is_pinned = _is_stated(op) or value.spec.mirrored or value.spec.boxing_disabled
        if is_pinned or not (is_free or isinstance(op, Factored | Box)):
            return self._only(value.signature), bool(value.spec.pending)
        if not isinstance(op, Factored):
            return self._layouts(value.spec.resolved(), len(value.inputs)), False
        shapes = tuple((x.shape, x.dtype) for x in value.inputs)
        pending = tuple(self._nodes[x].may_be_pending for x in value.inputs)
        if (key := (op, value.output, value.placement, shapes, pending)) not in self._ways:
            upstream = [TensorSpec.create(*each, value.placement, B) for each in shapes]
            found = op.form(upstream, value.output)
            self._ways[key] = _Rules(found, upstream, any(pending[at] for at in found.linear))
        ways = self._ways[key]
        return ways, isinstance(ways, _Rules) and ways.sums

    def _only(self, signature: OpSignature) -> Ways:
        return self._ways.get(signature) or self._ways.setdefault(signature, Ways(signature))

    def _layouts(self, spec: TensorSpec, operands: int) -> Ways:
        return self._ways.get(key := (spec, operands)) or self._ways.setdefault(key, _Layouts(spec, operands))

    def _result(self, x: Value, replaced: Value | None) -> Node:
        """A result that carries no argument on is laid out as it would be by any `jit`."""
        signature = OpSignature((x.spec,), x.spec)
        box = Value(x.graph, Box(x.spec), (x,), signature, x.spec, x.label, x.line, phase=x.phase._replace(run=None))
        node = self._add(box, [x], self._layouts(replaced.spec, 1) if replaced else self._only(signature))
        node.follows = self._nodes[replaced] if replaced else None
        return node

    def laid_out(self, choices: dict[Node, Choice]) -> tuple[Graph, list[Value]]:
        """Return the graph in which each op runs as chosen, and its outputs."""
        graph, made = Graph(), dict[Node, Value]()
        graph.sources = self._graph.sources
        for node in self.all:
            old, signature = node.value, node.ways[choices[node]]
            op, spec = old.op, signature.output
            if isinstance(op, Input | Box) and spec is not old.spec:
                op = replace(op, spec=spec)
            inputs = tuple(made[x] for x in node.inputs)
            if node.is_rest and spec.shard_bytes >= inputs[0].spec.shard_bytes:
                # An all-reduce is better left to be bucketed and overlapped.
                made[node] = inputs[0]
                continue
            reduced, softmax_of = (made.get(self._nodes.get(x or old, node)) for x in (old.reduced, old.softmax_of))
            changes = {"op": op, "inputs": inputs, "signature": signature, "spec": spec, "resolved": None}
            made[node] = replace(old, **changes, reduced=reduced, softmax_of=softmax_of)  # type: ignore[arg-type]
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
    """Return the large values that nothing reads until several products later."""
    spacing = Spacing(value.op.is_heavy for value in values)
    firsts = {x: at for at, value in reversed(list(enumerate(values))) for x in value.inputs}
    far = [x for at, x in enumerate(values) if spacing.is_far(at, firsts.get(x, at))]
    return {x for x in far if x.nbytes > SMALL and not x.spec.boxing_disabled}


def _carried(outputs: Sequence[Value], indices: Collection[int]) -> dict[Value, Value]:
    """Pair results with the inputs that they update: the nearest that they derive from element by element."""
    found = []
    for order, output in enumerate(outputs):
        # A gradient is laid out as the argument that was passed.
        level, seen = [output] * (not output.label.startswith("grad")), {output}
        for depth in itertools.count():
            inputs = [x for x in level if isinstance(x.op, Input) and x.input_index in indices]
            alike = [x for x in inputs if x.dtype == output.dtype and same_layout(x.spec, output.spec)]
            found += [((depth, order, x.number), output, x) for x in alike]
            through = [x for x in level if isinstance(x.op, Map) or (isinstance(x.op, Box) and not _is_binding(x))]
            level = [x for x in dict.fromkeys(x for y in through for x in y.inputs) if x not in seen]
            level = [x for x in level if x.shape == output.shape]
            seen.update(level)
            if not level:
                break
    pairs: dict[Value, Value] = {}
    taken: set[Value] = set()
    for _, output, x in sorted(found, key=lambda entry: entry[0]):
        if output not in pairs and x not in taken:
            pairs[output] = x
            taken.add(x)
    return pairs
