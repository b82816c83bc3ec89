"""Reads an op's configuration, which is how users and stored jobs name a primitive."""

import dataclasses

from nkern.infer.errors import ArgumentError
from nkern.infer.ir.op import OPS, Op, stored_name
from nkern.infer.ir.scalar import find_scalar_op
from nkern.infer.ir.signature import OpConfig

# Importing a primitive adds it to `OPS`.
from nkern.infer.primitives import (  # noqa: F401
    attention,
    batches,
    calls,
    elementwise,
    indexed,
    loops,
    movement,
    parts,
    reduction,
    scalar_ops,
    shards,
)


def primitive(config: OpConfig) -> tuple[Op, int]:
    """Return the op that a configuration describes, and which of its results."""
    kind = OPS.get(config.op)
    if kind is None:
        fix = f"The ops are {', '.join(sorted(OPS))}."
        raise ArgumentError(f"there is no op {config.op!r}.", fix, "op_type_not_found")
    attributes = {}
    for field in dataclasses.fields(kind):
        name = stored_name(field)
        is_required = field.default is dataclasses.MISSING
        attributes[field.name] = config[name] if is_required else config.get(name, field.default)
    if kind is elementwise.Map:
        attributes["function"] = find_scalar_op(attributes["function"])
    op = kind(**attributes)
    output = 0 if kind.output_attribute is None else config[kind.output_attribute]
    if output not in range(op.result_count):
        raise ArgumentError(f"the op {config.op!r} has no result {output!r}.")
    return op, output
