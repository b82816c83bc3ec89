"""Makes one rank's plan of a graph, by running the passes in order."""

from collections.abc import Collection, Sequence

from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir import local_ops
from nkern.infer.ir.builtin import Input
from nkern.infer.ir.graph import Graph, Value
from nkern.infer.ir.local_verifier import verify_nodes
from nkern.infer.ir.step_verifier import verify_arenas, verify_steps
from nkern.infer.ir.steps import Step
from nkern.infer.ir.verifier import verify
from nkern.infer.ir.views import View
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.passes.buffers import allocate, work_in_place
from nkern.infer.passes.complexes import in_parts
from nkern.infer.passes.destinations import join_gradients
from nkern.infer.passes.epilogues import with_epilogues
from nkern.infer.passes.gathers import large_gathers
from nkern.infer.passes.lineage import Lineage
from nkern.infer.passes.loops import plan_loop
from nkern.infer.passes.lower import lower
from nkern.infer.passes.merging import merge_passes
from nkern.infer.passes.outlining import outline
from nkern.infer.passes.parallel import share_launches
from nkern.infer.passes.patches import by_patches
from nkern.infer.passes.peephole import cheapened
from nkern.infer.passes.plan import Plan, Resized
from nkern.infer.passes.resizing import resize
from nkern.infer.passes.schedule import Strides, schedule
from nkern.infer.passes.selections import drop_covered_selections
from nkern.infer.passes.simplify import simplify
from nkern.infer.passes.stencils.candidates import is_candidate
from nkern.infer.primitives.loops import Loop

# A graph with fewer values has no loop that is worth rolling.
_ROLLED_FROM = 48


def make_plan(
    graph: Graph,
    outputs: Sequence[Value],
    rank: int,
    strides: Strides | None = None,
    donated: Collection[int] = (),
    profile: Speeds | None = None,
    fuse: str = "parallel",
    loop: Loop | None = None,
) -> Plan:
    """Plan `outputs` for `rank`. `strides` lists the inputs that are not row-major; `donated` may be overwritten.

    The ranks' profiles may differ, so no choice that another rank can see depends on it. If the graph is the body
    of a `loop` whose extents vary, the passes that cut arrays or weigh their sizes are left out.
    """
    strides = strides or {}
    speeds = profile or DeviceProfile()
    fuses = fuse != "none"
    is_body = loop is not None
    extents = loop.extents if loop else ()
    rewrites = fuses and not extents
    specs = tuple(x.spec for x in outputs)

    values, outputs = simplify(graph.values, outputs, rewrites)
    verify(values, outputs, "simplifying")
    values, outputs = outline(values, outputs)
    verify(values, outputs, "outlining")
    if rewrites and len(values) >= _ROLLED_FROM:
        # An eager call does not wait for this import.
        from nkern.infer.passes.rerolling.rolling import reroll

        values, outputs = reroll(values, outputs, graph.tape, strides, is_body)
        verify(values, outputs, "rolling loops")
    has_loops = any(value.regions for value in values)
    if fuses and any(map(is_candidate, values)):
        # A program with no large loop does not wait for this import.
        from nkern.infer.passes.stencils.recognition import block_stencil_loops

        values, outputs = block_stencil_loops(values, outputs)
        verify(values, outputs, "blocking stencils")

    def plan_body(body: Graph, results: Sequence[Value], carries: Collection[int], op: Loop) -> Plan:
        return make_plan(body, results, rank, None, carries, speeds, fuse, op)

    lineage = Lineage(values, rank)
    loops = {x: plan_loop(x, graph.tape, rank, lineage, plan_body) for x in values if isinstance(x.op, Loop)}
    bodies = [pair for loop in loops.values() for pair in loop.plans]
    nodes, results = lower(values, outputs, rank, lineage, loops)
    verify_nodes(nodes, results, "lowering")
    if fuses:
        drop_covered_selections(nodes, results)
        verify_nodes(nodes, results, "dropping selections")
    if rewrites:
        nodes = cheapened(nodes, results)
        verify_nodes(nodes, results, "cheapening ops")
        nodes = by_patches(nodes, results, set(donated) - set(strides))
        verify_nodes(nodes, results, "cutting into patches")
        nodes = with_epilogues(nodes, results)
        verify_nodes(nodes, results, "finding epilogues")
        join_gradients(nodes)
        verify_nodes(nodes, results, "joining gradients")

    steps, views = schedule(nodes, results, strides, rank, fuses)
    resized = None
    if loop and extents:
        steps, views, resized = _resized(steps, views, donated, loop)
    else:
        verify_steps(steps, views, "scheduling", strides)
        steps, views = work_in_place(steps, views, set(donated) - set(strides), is_body or has_loops)
        verify_steps(steps, views, "sharing buffers", strides, donated)
        steps = list(map(in_parts, merge_passes(steps) if fuses else steps))
        if fuse == "parallel":
            steps = share_launches(steps, speeds)
        verify_steps(steps, views, "merging kernels", strides, donated)

    placements = frozenset(x.placement for x in values).union(*(body.placements for body, _ in bodies))
    arenas = {device: allocate(steps, device) for device in sorted({"cpu", *(x.device for x in placements)})}
    verify_arenas(steps, arenas)
    inputs: list[tuple[Shape, DType] | None] = [None] * len(graph.sources)
    for node in nodes:
        if isinstance(node.op, local_ops.Input) and node.op.index not in strides:
            inputs[node.op.index] = (node.shape, node.dtype)
    return Plan(
        rank,
        tuple(steps),
        tuple(inputs),
        tuple(views),
        arenas,
        sum(value.op.work(value.signature) for value in values) + sum(body.work * times for body, times in bodies),
        placements,
        speeds,
        {value.input_index: value.spec for value in values if isinstance(value.op, Input)},
        specs,
        tuple(lineage.sources),
        tuple(map(lineage.recipe, outputs)),
        large_gathers(values) + tuple(gather for body, _ in bodies for gather in body.gathers),
        resized=resized,
    )


def _resized(
    steps: list[Step], outputs: list[View | None], donated: Collection[int], loop: Loop
) -> tuple[list[Step], list[View | None], Resized]:
    """Finish the steps of a body whose extents vary. Only at their real extents need they lie inside their buffers."""
    assert loop.counter is not None
    steps, outputs = work_in_place(steps, outputs, donated, True)
    steps, resized = resize(list(map(in_parts, steps)), loop.extents, loop.counter)
    for form in zip(*resized.forms.values(), strict=True):
        verify_steps(form, outputs, "resizing", (), donated)
    return steps, outputs, resized
