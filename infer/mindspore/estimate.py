"""MindSpore 2.0's rules for what independent kernels gain from sharing one launch."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.errors import located
from nkern.infer.mindspore.errors import MissingEntryError, NoBlocksError, NoEstimateError, describe
from nkern.infer.mindspore.graphs import Graph, read_graph, read_set
from nkern.infer.mindspore.json_fields import parse

_log = logging.getLogger("nkern")

_POINTWISE = frozenset(
    name
    for family in (
        "Add Sub Mul Div RealDiv FloorDiv Mod FloorMod Pow Maximum Minimum CSRMul CSRDiv",
        "Neg Abs Sign Floor Reciprocal Sqrt Rsqrt Exp Expm1 Log Erf Erfc",
        "Sin Cos Tanh Asin ACos Atan Atan2 Asinh Acosh",
        "Equal NotEqual Less LessEqual Greater GreaterEqual IsFinite IsInf IsNan",
        "LogicalAnd LogicalOr LogicalNot Select",
        "Assign Cast Complex CReal CImag BroadcastTo Tile",
    )
    for name in family.split()
)
_REDUCING = frozenset({"ReduceSum", "ReduceMax", "ReduceMin", "Argmax", "Argmin"})
# These cost what an unknown name costs. They are listed so that they draw no warning.
_MOVING = frozenset({"Reshape", "Transpose", "TransData", "StridedSlice", "Gather", "GatherNd", "PadAkg", "UnPadAkg"})
_SUMMING = frozenset({"MatMul", "BatchMatMul", "Conv2D", "CumSum", "TensorScatterAdd", "UnsortedSegmentSum"})
_KNOWN = _POINTWISE | _REDUCING | _MOVING | _SUMMING | {"StandardNormal"}
_NAMES_LOGGED = 5

_POINTWISE_THREADS = 1024
_OTHER_THREADS = 128
_KERNEL_BLOCKS = 256
_LAUNCH_BLOCKS = 2560
_AICORE_COST = 1000


class OpsEstimate(NamedTuple):
    """What `estimate_ops` returns."""

    blocks: list[int]
    gain: int
    fusion_type: str
    type_info: None = None


class Estimate(NamedTuple):
    """All that the model says about a set of graphs."""

    blocks: list[int]
    gain: int
    fusion_type: str
    bottleneck: int


@located
def estimate_ops(json_text: str | bytes) -> OpsEstimate | None:
    """Return the blocks of each graph in ``{"graph_desc": [...]}``, and the gain from launching them together.

    Malformed JSON and mixed targets log their cause and return None.

    Raises:
        GraphError: a field is missing or wrong, or the text exceeds a limit.
    """
    try:
        result = estimate(read_set(parse(json_text)))
    except NoEstimateError as error:
        _log.error("estimate_ops: %s", error.cause)
        return None
    return OpsEstimate(result.blocks, result.gain, result.fusion_type)


@located
def estimate_calculation_amount(json_text: str | bytes) -> int | None:
    """Return the bottleneck of one composite graph: roughly, the bytes that each of its blocks writes.

    Malformed JSON logs its cause and returns None.

    Raises:
        GraphError: a field is missing or wrong, or the text exceeds a limit.
    """
    try:
        return estimate([read_graph(parse(json_text))]).bottleneck
    except NoEstimateError as error:
        _log.error("estimate_calculation_amount: %s", error.cause)
        return None


def estimate(graphs: Sequence[Graph]) -> Estimate:
    """Apply the rules to graphs of one target."""
    if graphs and graphs[0].target == "aicore":
        return Estimate([1] * len(graphs), _AICORE_COST, "block_fusion", _AICORE_COST)
    costs = [_cost(graph) for graph in graphs]
    _warn_of_unknown_names(graphs)
    blocks = [count for count, _ in costs]
    weights = [weight for _, weight in costs]
    if sum(blocks) > _LAUNCH_BLOCKS:
        return Estimate([0] * len(graphs), 0, "none", sum(weights))
    # Dynamic extents can make every weight negative.
    heaviest = max([0, *weights])
    return Estimate(blocks, sum(weights) - heaviest, "block_fusion", heaviest)


def _cost(graph: Graph) -> tuple[int, int]:
    """Return a graph's number of blocks, and the weight of each."""
    sinks = graph.sinks()
    if not graph.operations:
        raise MissingEntryError(f"{graph.path} has no operation to estimate.", "InplaceAssign does not count as one.")
    if not sinks:
        raise MissingEntryError(
            f"{graph.path} has no last operation: every result is read, and none is an output.",
            "Name a result in the graph's output_desc.",
        )
    pointwise = sinks[0].name in _POINTWISE and all(operation.name not in _REDUCING for operation in graph.operations)
    tensors = [sink.result for sink in sinks]
    if not pointwise:
        tensors += [tensor for sink in sinks for tensor in sink.inputs]
    largest = max(tensors, key=lambda tensor: tensor.size)
    wanted = _ceil_div(largest.size, _POINTWISE_THREADS if pointwise else _OTHER_THREADS)
    if wanted == 0:
        raise NoBlocksError(
            f"{largest.path} multiplies to {largest.size}, which leaves the graph with no blocks.",
            "Replace empty and dynamic (-1) extents with real ones.",
        )
    written = sum(operation.result.nbytes for operation in graph.operations)
    blocks = min(wanted, _KERNEL_BLOCKS)
    if pointwise and wanted > blocks:
        return blocks, written // wanted * _ceil_div(wanted, blocks)
    return blocks, written // blocks


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _warn_of_unknown_names(graphs: Sequence[Graph]) -> None:
    names = sorted({operation.name for graph in graphs for operation in graph.operations} - _KNOWN)
    if names:
        rest = f" and {len(names) - _NAMES_LOGGED} more" if len(names) > _NAMES_LOGGED else ""
        listed = ", ".join(map(describe, names[:_NAMES_LOGGED]))
        _log.warning("Unknown operations count as neither pointwise nor reducing: %s%s.", listed, rest)
