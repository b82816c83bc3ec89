"""One record per primitive: its shape rule, its layout rules and its local form."""

from nkern.infer.ir.op import OPS, Op, find_op
from nkern.infer.primitives import attention, calls, elementwise, indexed, movement, parts, reduction, sources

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
