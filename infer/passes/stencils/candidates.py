"""Which loops are large and long enough to be worth blocking. Only a plan that has one imports the other modules."""

from collections.abc import Iterable

from nkern.infer.ir.graph import Value
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.loops import Loop, Range

# Carries whose shards take less than this stay in the caches anyway.
LEAST_BYTES = 2**22
# A shorter loop would not repay copying its arrays in and out.
LEAST_ITERATIONS = 4


def exceeds_caches(carries: Iterable[TensorSpec]) -> bool:
    return sum(spec.shard_bytes for spec in carries) >= LEAST_BYTES


def is_candidate(value: Value) -> bool:
    op = value.op
    if not isinstance(op, Loop) or op.stages or op.extents or op.placement.device != "cpu":
        return False
    is_long = op.is_counted and op.ranges == ((0, op.count),) and op.count >= LEAST_ITERATIONS
    return (is_long or isinstance(op, Range)) and exceeds_caches(op.needs[: op.carries])
