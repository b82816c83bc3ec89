"""Predicts the time of kernels and collectives from their bytes, their arithmetic, the launch and the cores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.dtypes import DType
from nkern.infer.ir.cost import REDUCTION_COSTS, product_seconds, routine_seconds, scores_seconds
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.ir.views import View
from nkern.infer.layout.cluster import Speeds
from nkern.infer.layout.profile import DeviceProfile
from nkern.infer.layout.sbp import REDUCTIONS
from nkern.infer.passes.steps import COPIES, Collective, Estimate, Kernel, Parallel, Step

# Below this many elements, or multiply-adds per lane, work is not worth handing to another thread.
LEAST_WORK = 2**14
# The blocks for each thread: enough to even out a slow one.
BLOCKS = 4

# In simple operations on one element. What is not listed takes one.
_WEIGHTS = {
    "load": 0.5,
    "store": 1,
    "product": 0.5,
    "counter": 2,
    "gather": 4,
    **REDUCTION_COSTS,
    # A load or store of elements that are not adjacent.
    "strided": 50,
}
# Keeping a column's running state in memory.
_COLUMN = 5


class Demand(NamedTuple):
    """What a kernel asks: the seconds of its arithmetic on one core, its bytes, and the most blocks it can make."""

    arithmetic: float
    nbytes: int
    blocks: int


def demand(kernel: Kernel, profile: DeviceProfile) -> Demand:
    """Return a kernel's demand."""
    views, result = kernel.views, kernel.views[-1]
    touched = {(view.buffer, view.offset): _footprint(view) for view in views}
    nbytes = sum(touched.values())
    seconds, work, most = _program(kernel, profile), result.size, result.size
    if kernel.kind == "matmul":
        depth = views[0].shape[-1]
        seconds += product_seconds(
            result.size * depth, views[1].size * (result.shape[-2] > 16), views[0].dtype, profile
        )
        work = most = max(result.size // 6, views[1].size // max(depth, 1)) * depth
    elif kernel.kind.startswith("attention"):
        (*lead, length, width), keys = views[0].shape, views[1].shape[-2]
        hidden = max(keys - kernel.reach, 0)
        scores = math.prod(lead) * (length * keys - hidden * min(hidden, length) // 2)
        products = 2 if kernel.kind == "attention" else 5
        seconds = products * scores_seconds(scores, width, views[1].size, views[0].dtype, profile)
        seconds += 2 * products * math.prod(lead) * length * profile.row
        work, most = scores * width // 3, math.prod(lead) * (length if products == 2 else 1)
    elif kernel.call:
        # A sort or a transform passes over its operand a logarithmic number of times, and LAPACK a linear one.
        size, width = views[bool(kernel.call.failure)].size, min(views[bool(kernel.call.failure)].shape[-2:], default=1)
        seconds = routine_seconds(size, profile)
        seconds = product_seconds(4 * size * width, 0, views[0].dtype, profile) if kernel.call.failure else seconds
        most = 1
    elif kernel.kind == "scatter_add":
        seconds, work = views[0].size * profile.row, result.size + views[1].size
    elif any(line.op in REDUCTIONS for line in kernel.program):
        most = max(math.prod(result.shape[:-1]), result.size // (8 * LEAST_WORK))
    return Demand(seconds, nbytes, max(min(work // LEAST_WORK, most), 1))


def weight(op: str, dtype: DType) -> float:
    """Return the simple float32 operations that a scalar op is worth."""
    additions = SCALAR_OPS[op].cost if op in SCALAR_OPS else _WEIGHTS.get(op, 1)
    return additions * max(dtype.itemsize / 4, 1)


def _footprint(view: View) -> int:
    if view.buffer.kind in ("counter", "constant"):
        return 0
    return math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride) * view.dtype.itemsize


def _program(kernel: Kernel, profile: DeviceProfile) -> float:
    """What varies along a row is paid for at each element, and the rest once for each row."""
    shape = kernel.views[-1].shape or (1,)
    reductions = sum(line.op in REDUCTIONS for line in kernel.program)
    operands = [kernel.views[line.operand] for line in kernel.program if line.operand is not None]
    # A reduction across rows runs along the axis that is contiguous, and finishes its results by the vector.
    by_columns = bool(reductions) and abs(max(operands, key=_footprint).strides[-1]) > 8
    varies: list[bool] = []
    total = 0.0
    for line in kernel.program:
        view = kernel.view_of(line)
        stride = view.strides[-1] if view and view.strides else 0
        is_paid = bool(stride) or line.op == "product" or any(varies[index] for index in line.arguments)
        varies.append(is_paid and line.op not in REDUCTIONS)
        is_strided = view is not None and line.op != "counter" and abs(stride) > view.dtype.itemsize and not by_columns
        if is_paid:
            total += weight("strided" if is_strided else line.op, line.dtype)
    rows = 0 if by_columns else math.prod(shape[:-1])
    # A row's tail goes at half speed, and each of its reductions waits for the one before.
    elements = math.prod(shape) + rows * (shape[-1] % 64)
    total += _COLUMN * reductions * by_columns
    return elements * total / profile.arithmetic + rows * (reductions**2 + 0.25) * profile.row


def _seconds(arithmetic: float, nbytes: int, threads: int, profile: DeviceProfile) -> float:
    """Arithmetic and memory overlap, but not wholly."""
    busy = math.hypot(arithmetic / threads, nbytes / profile.speed(nbytes, threads))
    return profile.launch + profile.sync * (threads > 1) + busy


def alone(asked: Demand, profile: DeviceProfile) -> float:
    """Return the time of a kernel in a launch of its own."""
    return _seconds(asked.arithmetic, asked.nbytes, min(asked.blocks, profile.cores), profile)


def estimate(demands: Sequence[Demand], profile: DeviceProfile) -> Estimate:
    """Say what independent kernels would gain by sharing a launch. Blocks go to each by its share of the time."""
    arithmetic, nbytes = sum(x.arithmetic for x in demands), sum(x.nbytes for x in demands)
    speed = profile.speed(nbytes, 1)
    times = [math.hypot(x.arithmetic, x.nbytes / speed) for x in demands]
    block = sum(times) / (BLOCKS * profile.cores) or math.inf
    blocks = tuple(max(min(round(time / block), x.blocks), 1) for time, x in zip(times, demands, strict=True))
    bottleneck = max(time / count for time, count in zip(times, blocks, strict=True))
    seconds, threads = min(
        (max(_seconds(arithmetic, nbytes, count, profile), profile.launch + bottleneck), count)
        for count in (1, min(profile.cores, sum(blocks)))
    )
    # Apart, the kernels would still pass through the same memory.
    shares = [min(x.blocks, profile.cores) for x in demands]
    apart = sum(
        profile.launch + profile.sync * (n > 1) + math.hypot(x.arithmetic / n, x.nbytes / profile.speed(nbytes, n))
        for x, n in zip(demands, shares, strict=True)
    )
    gain = max(apart - seconds, 0)
    return Estimate(blocks, gain, "block_fusion" if gain else "none", bottleneck, seconds, threads, tuple(times))


def step_seconds(step: Step, speeds: Speeds) -> float:
    """Return the time that a step is predicted to take."""
    if isinstance(step, Parallel):
        return step.estimate.seconds
    if isinstance(step, Collective):
        return speeds.sending(step.nbytes, step.route.ranks, step.device)
    profile = speeds.on("cuda" if step.kind in COPIES else step.device)
    if step.kind in COPIES:
        return profile.latency + step.views[0].buffer.nbytes / profile.link
    return alone(demand(step, profile), profile) if isinstance(step, Kernel) else 0
