"""Drops a `where` whose result counts only where its condition holds.

A masked update hides what the mask leaves out of each operand, and then selects by the same mask again. Between the
two, arithmetic that cannot fail may as well run on those elements.
"""

from collections.abc import Hashable, Sequence

from nkern.infer.ir.local import Node
from nkern.infer.ir.local_ops import Map, Reindex
from nkern.infer.ir.views import identity_map
from nkern.infer.primitives.elementwise import imag, joined, real, where


def drop_covered_selections(nodes: Sequence[Node], outputs: Sequence[Node | None]) -> None:
    """Rewrite such nodes in place, as views of their operands."""
    # For each node that is read, the condition under which alone it counts, or None if it always does.
    conditions: dict[Node, Hashable] = dict.fromkeys(filter(None, outputs))
    for node in reversed(nodes):
        if node not in conditions and not node.op.is_required and type(node.op) in (Map, Reindex):
            continue
        own = conditions.get(node) if _is_harmless(node) else None
        passed = [own] * len(node.inputs)
        if isinstance(node.op, Map) and node.op.function is where and node.device == "cpu":
            passed[1] = _condition(node.inputs[0])
            if passed[1] == own:
                node.op = Reindex(identity_map(node.shape))
                node.inputs = node.inputs[1:2]
                passed = [own]
        for x, condition in zip(node.inputs, passed, strict=True):
            conditions[x] = condition if conditions.get(x, condition) == condition else None


def _is_harmless(node: Node) -> bool:
    """Return whether a node is elementwise, and has one short way to go for any operand."""
    op = node.op
    return type(op) is Map and (op.function.is_exact or op.function in (real, imag, joined))


def _condition(mask: Node) -> Hashable:
    """Each use of a mask that is broadcast has a node of its own."""
    return (mask.inputs[0], mask.op.index, mask.shape) if isinstance(mask.op, Reindex) else mask
