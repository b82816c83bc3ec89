"""Predicts the time of a launch from its kernels' arithmetic and bytes, and from the cores that they can use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nkern.infer.ir.row_programs import COUNTER, MATMUL, Program, reductions_in
from nkern.infer.ir.views import BufferKind, View
from nkern.infer.layout.profile import DeviceProfile

# Below this many elements, or multiply-adds per lane, work is not worth handing to another thread.
LEAST_WORK = 2**14
# The blocks for each thread: enough to even out a slow one.
BLOCKS = 4

# In additions: a load or store of elements that are not adjacent, and keeping a column's running state in memory.
_STRIDED = 50
_COLUMN = 5


class Demand(NamedTuple):
    """What a kernel asks: the seconds of its arithmetic on one core, its bytes, and the most blocks it can make."""

    arithmetic: float
    nbytes: int
    blocks: int

    @classmethod
    def of(cls, arithmetic: float, views: Sequence[View], work: int, pieces: int) -> "Demand":
        """Return that of a kernel on some views, whose `work` can be cut into at most so many `pieces`."""
        touched = {(view.buffer, view.offset): _footprint(view) for view in views}
        return cls(arithmetic, sum(touched.values()), max(min(work // LEAST_WORK, pieces), 1))


class Estimate(NamedTuple):
    """What the cost model says of independent kernels. Times are in seconds.

    Attributes:
        blocks: how many of a shared launch's blocks each would own, in order.
        gain: the time that sharing a launch saves.
        fusion_type: "block_fusion", or "none" if it saves nothing.
        bottleneck: the time of the longest block.
        seconds: the time of the shared launch.
        threads: the threads that it is worth.
        times: each kernel's time on one core.
    """

    blocks: tuple[int, ...]
    gain: float
    fusion_type: str
    bottleneck: float
    seconds: float
    threads: int
    times: tuple[float, ...]


def program_seconds(program: Program, views: Sequence[View], profile: DeviceProfile) -> float:
    """Return one core's time. What varies along a row is paid for at each element, and the rest once for each row."""
    reductions = reductions_in(program)
    by_columns = False
    if reductions:
        # A reduction across rows runs along the axis that is contiguous, and finishes its results by the vector.
        largest = max([views[line.operand] for line in program if line.operand is not None], key=_footprint)
        by_columns = abs(largest.strides[-1]) > 8
    varying: set[int] = set()
    additions = 0.0
    for index, (op, dtype, arguments, operand) in enumerate(program):
        stride = 0
        is_strided = False
        if operand is not None and views[operand].strides:
            stride = views[operand].strides[-1]
            is_strided = op is not COUNTER and not by_columns and abs(stride) > views[operand].dtype.itemsize
        if stride or op is MATMUL or not varying.isdisjoint(arguments):
            words = 1 if dtype.itemsize <= 4 else dtype.itemsize / 4
            additions += (_STRIDED if is_strided else op.cost) * words
            if index not in reductions:
                varying.add(index)
    shape = views[-1].shape or (1,)
    if by_columns:
        return math.prod(shape) * (additions + _COLUMN * len(reductions)) / profile.arithmetic
    # A row's tail goes at half speed, and each of its reductions waits for the one before.
    rows = math.prod(shape[:-1])
    elements = rows * (shape[-1] + shape[-1] % 64)
    return elements * additions / profile.arithmetic + rows * (len(reductions) ** 2 + 0.25) * profile.row


def alone(demand: Demand, profile: DeviceProfile) -> float:
    """Return the time of a kernel in a launch of its own."""
    threads = min(demand.blocks, profile.cores)
    return _launch_seconds(demand, threads, profile.speed(demand.nbytes, threads), profile)


def estimate(demands: Sequence[Demand], profile: DeviceProfile) -> Estimate:
    """Say what independent kernels would gain by sharing a launch. Blocks go to each by its share of the time."""
    total = Demand(sum(x.arithmetic for x in demands), sum(x.nbytes for x in demands), 0)
    one_speed = profile.speed(total.nbytes, 1)
    times = [math.hypot(x.arithmetic, x.nbytes / one_speed) for x in demands]
    block = sum(times) / (BLOCKS * profile.cores) or math.inf
    blocks = tuple(max(min(round(time / block), x.blocks), 1) for time, x in zip(times, demands, strict=True))
    bottleneck = max(time / count for time, count in zip(times, blocks, strict=True))

    def launch_seconds(demand: Demand, threads: int) -> float:
        # Together or apart, the kernels pass through the same memory.
        return _launch_seconds(demand, threads, profile.speed(total.nbytes, threads), profile)

    counts = (1, min(profile.cores, sum(blocks)))
    seconds, threads = min((max(launch_seconds(total, count), profile.launch + bottleneck), count) for count in counts)
    apart = sum(launch_seconds(x, min(x.blocks, profile.cores)) for x in demands)
    gain = max(apart - seconds, 0)
    return Estimate(blocks, gain, "block_fusion" if gain else "none", bottleneck, seconds, threads, tuple(times))


def _launch_seconds(demand: Demand, threads: int, speed: float, profile: DeviceProfile) -> float:
    # Arithmetic and memory overlap, but not wholly.
    busy = math.hypot(demand.arithmetic / threads, demand.nbytes / speed)
    return profile.launch + (profile.sync if threads > 1 else 0) + busy


def _footprint(view: View) -> int:
    if view.buffer.kind in (BufferKind.COUNTER, BufferKind.CONSTANT):
        return 0
    nbytes = view.dtype.itemsize
    for extent, stride in zip(view.shape, view.strides, strict=True):
        if stride:
            nbytes *= extent
    return nbytes
