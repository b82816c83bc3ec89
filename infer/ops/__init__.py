"""One record per primitive: its shape rule, its layout rules and its local form."""

from nkern.infer.ops import attention, calls, elementwise, indexed, movement, parts, reduction, sources
from nkern.infer.ops.record import OPS, Op, find_op

__all__ = [
    "OPS",
    "Op",
    "attention",
    "calls",
    "elementwise",
    "find_op",
    "indexed",
    "movement",
    "parts",
    "reduction",
    "sources",
]
