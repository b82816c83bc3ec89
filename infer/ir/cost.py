"""The parts of the cost model that a primitive's price and a kernel's share."""

from typing import NamedTuple

from nkern.infer import dtypes
from nkern.infer.dtypes import DType
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.profile import DeviceProfile

# What a reduction takes for one float32 element, in additions.
REDUCTION_COSTS = {"sum": 1.5, "prod": 1, "max": 3, "min": 3}
# Most elementwise ops and reductions are fused, so on average they move only this share of one tensor's bytes.
UNFUSED_SHARE = 0.5
# Packing an element of a matmul's right operand, in the matmul's own operations.
_PACKING = 30


class Cost(NamedTuple):
    """What an op asks of its busiest rank: one core's seconds of arithmetic, bytes, and work to share among threads."""

    seconds: float
    nbytes: int
    work: int

    @classmethod
    def of_memory(cls, signature: OpSignature) -> "Cost":
        """Return the cost of reading the operands and writing the result."""
        specs = (*signature.inputs, signature.output)
        return cls(0, sum(spec.shard_bytes for spec in specs), max(spec.shard_size for spec in specs))


def elementwise_seconds(count: int, additions: float, dtype: DType, profile: DeviceProfile) -> float:
    """Return one core's time for `count` elements, each of which would take so many additions in float32."""
    return count * (additions * max(dtype.itemsize / 4, 1)) / profile.arithmetic


def routine_seconds(size: int, profile: DeviceProfile) -> float:
    """Return one core's time for a sort or a transform, which passes over its operand a logarithmic number of times."""
    return 8 * size * size.bit_length() / profile.arithmetic


def matmul_seconds(multiplications: int, packed: int, dtype: DType, profile: DeviceProfile) -> float:
    """Return one core's time for a matmul that first packs so many elements."""
    gain = profile.half_gain if dtypes.is_half(dtype) else 4 / dtypes.widened(dtype).itemsize
    return (2 * multiplications + _PACKING * packed) / (profile.product * gain)


def scores_seconds(scores: int, width: int, packed: int, dtype: DType, profile: DeviceProfile) -> float:
    """Return one core's time for one of attention's matmuls, with its share of the softmax."""
    return matmul_seconds(scores * width, packed, dtype, profile) + scores * 15 / profile.arithmetic
