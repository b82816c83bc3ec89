"""Turns a job into one rank's graph: shard shapes, global offsets, and boxing where layouts differ."""

from collections.abc import Mapping, Sequence

from nkern.infer.ir.builtin import Box, Constant, Iota
from nkern.infer.ir.graph import Value
from nkern.infer.ir.local import LocalGraph, LoweringContext, Node
from nkern.infer.ir.recipes import Subject
from nkern.infer.ir.verifier import verify
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import is_gather, same_layout, stages, traffic
from nkern.infer.passes.boxing import all_reduce, box_stage
from nkern.infer.passes.buckets import Bucket, arrange
from nkern.infer.passes.gathers import Visits
from nkern.infer.passes.lineage import Lineage
from nkern.infer.passes.loops import PlannedLoop, lower_loop
from nkern.infer.passes.patches import LEAST
from nkern.infer.passes.pipelining import interleave
from nkern.infer.primitives.calls import Call
from nkern.infer.primitives.loops import Result
from nkern.infer.primitives.movement import Concat, Transpose, Update
from nkern.infer.primitives.reduction import Reduce


def lower(
    values: Sequence[Value], outputs: Sequence[Value], rank: int, lineage: Lineage, loops: Mapping[Value, PlannedLoop]
) -> tuple[list[Node], list[Node | None]]:
    """Return the rank's nodes, and the node of each output, or None where the rank holds none of it."""
    graph = LocalGraph()
    values, buckets = arrange(interleave(values))
    verify(values, outputs, "ordering")
    layouts = _Layouts(graph, values, rank)
    versions = layouts.versions
    loop_results: dict[Value, list[Node | None]] = {}

    def start(bucket: Bucket) -> None:
        # One that came with its reduced copy is already reduced.
        members = [(x, target) for x, target in bucket.members if len(versions[x]) == 1]
        parts = [(own, x.spec, target) for x, target in members if (own := versions[x][x.spec])]
        reader = values[bucket.deadline]
        graph.label, graph.line = reader.label, reader.line
        graph.subject = lineage.together([x for x, _ in members])
        for (x, target), reduced in zip(members, all_reduce(graph, parts, rank, bucket.overlaps), strict=True):
            versions[x][target] = reduced

    def computed(value: Value, operands: Sequence[Node | None]) -> Node | None:
        shard = value.spec.shard(rank)
        if shard is None:
            return None
        if value in loops:
            loop_results[value] = lower_loop(graph, loops[value], operands)
            return None
        if isinstance(value.op, Result):
            return loop_results[value.inputs[0]][value.op.index]
        needs = value.signature.inputs
        inputs = list(filter(None, operands))
        shards = list(filter(None, [spec.shard(rank) for spec in needs]))
        dtype = value.spec.storage_dtype
        return value.op.lower(LoweringContext(graph, inputs, needs, shards, shard, dtype, value.output))

    for position, value in enumerate(values):
        graph.label, graph.line = value.label, value.line
        graph.passes += _is_own_pass(value)
        operands = []
        for x, spec in zip(value.inputs, value.signature.inputs, strict=True):
            graph.subject = None if spec is x.spec else lineage.moved(x, spec.placement)
            operands.append(layouts.fetch(x, spec, position))
        graph.subject = Subject(lineage.recipe(value))
        graph.device = value.placement.device
        node = computed(value, operands)
        versions[value] = {value.spec: node}
        if value.reduced:
            versions[value] |= versions[value.reduced]
        if node and value in buckets:
            for bucket in buckets[value]:
                start(bucket)
    return graph.nodes, [_output(graph, value, versions[value][value.spec]) for value in outputs]


class _Layouts:
    """Boxes values. `versions` has each layout in which a value has been made, so that no boxing is done twice."""

    def __init__(self, graph: LocalGraph, values: Sequence[Value], rank: int) -> None:
        self.versions: dict[Value, dict[TensorSpec, Node | None]] = {}
        self._graph = graph
        self._rank = rank
        self._visits = Visits(values)

    def fetch(self, value: Value, needed: TensorSpec, position: int) -> Node | None:
        """Return a value as the op at a position needs it, or None if the rank holds none of that."""
        graph, versions = self._graph, self.versions
        if self._visits.is_new(value, position):
            versions[value] = {spec: x for spec, x in versions[value].items() if not is_gather(value.spec, spec)}
        known = versions[value]
        if needed is value.spec:
            return known[needed]
        # Ranks outside a placement cannot know of a reduced copy, so a transfer must start from the value as produced.
        source = value.spec
        if needed.placement is source.placement:
            nearby = [spec for spec in known if spec.placement is source.placement]
            source = min(nearby, key=lambda spec: (not same_layout(spec, needed), traffic(spec, needed)))
        if isinstance(value.op, Transpose) and source is value.spec and traffic(source, needed):
            # The rows travel as they lie in memory.
            axes = value.op.axes
            node = self.fetch(
                value.inputs[0], needed.transposed([axes.index(axis) for axis in range(len(axes))]), position
            )
            graph.device = needed.placement.device
            return node and graph.transpose(node, axes)
        for stage in stages(source, needed):
            if stage not in known:
                known[stage] = box_stage(graph, known[source], source, stage, self._rank)
            source = stage
        return known[source]


def _is_own_pass(value: Value) -> bool:
    """Return whether an op is most likely a kernel over a large tensor, whatever else is fused.

    It is told from whole tensors, so that replicas fuse alike.
    """
    ends_kernel = isinstance(value.op, Reduce | Update | Concat | Call)
    return ends_kernel and value.op.work(value.signature) >= LEAST


def _output(graph: LocalGraph, value: Value, node: Node | None) -> Node | None:
    """A new tensor gets memory of its own, and a shard does not keep the whole that it was cut from alive."""
    if node is None or not isinstance(value.op, Box | Constant | Iota):
        return node
    base = node
    while base.op.is_view:
        base = base.inputs[0]
    graph.label, graph.line = value.label, value.line
    graph.device = node.device
    return node if base.size == node.size else graph.copy(node)
