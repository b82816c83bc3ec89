"""Primitives that sum over a factor: `reduce` and `matmul`."""

from dataclasses import dataclass

from nkern.infer import dtypes
from nkern.infer.arguments import as_axes, broadcast_shapes
from nkern.infer.errors import ArgumentError, DTypeError, ShapeError
from nkern.infer.ir.factors import numbered, parse
from nkern.infer.ir.local import Node, Site
from nkern.infer.ir.op import Factored, Form, Specs
from nkern.infer.layout.sbp import REDUCTIONS


@dataclass(frozen=True)
class Reduce(Factored):
    """The "sum", "prod", "max" or "min" over `axes`."""

    name = "reduce"

    kind: str
    axes: tuple[int, ...]

    def form(self, inputs: Specs, output: int) -> Form:
        """The reduced axes stay, with extent 1."""
        (x,), kind = inputs, self.kind
        axes = as_axes(self.axes, x.ndim)
        if kind not in REDUCTIONS:
            raise ArgumentError(f"there is no reduction {kind!r}.", f"The reductions are {', '.join(REDUCTIONS)}.")
        if kind != "sum":
            dtypes.check_ordered(x.dtype)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        factors = parse(f"{numbered(x.ndim)} -> {numbered(x.ndim, _=axes)}", [x.shape], shape, kind)
        return Form(shape, x.dtype, factors, linear=(0,) if kind == "sum" else ())

    def lower(self, site: Site) -> Node:
        return site.graph.reduce(self.kind, site.inputs[0], as_axes(self.axes, len(site.shard.shape)), site.dtype)


@dataclass(frozen=True)
class Matmul(Factored):
    """The matrix multiplication of two stacks of matrices."""

    name = "matmul"
    arity = 2
    is_heavy = True

    def form(self, inputs: Specs, output: int) -> Form:
        a, b = inputs
        if a.dtype != b.dtype or dtypes.is_complex(a.dtype):
            raise DTypeError("the operands must share one real dtype.", "Cast them with astype.")
        if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
            raise ShapeError(
                f"shapes {a.shape} and {b.shape} cannot be multiplied.",
                "The first operand's columns must be as many as the second's rows: transpose or reshape one.",
            )
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return Form(shape, a.dtype, parse("... m k, ... k n -> ... m n", [a.shape, b.shape], shape))

    def lower(self, site: Site) -> Node:
        graph, shape = site.graph, site.shard.shape
        if site.inputs[0].shape[-1] == 0:
            return graph.constant(0, site.dtype, shape)
        a, b = (graph.broadcast(x, shape[:-2] + x.shape[-2:]) for x in site.inputs)
        if graph.device == "cuda" and not dtypes.is_float(a.dtype):
            # cuBLAS has no such product, so it is a sum over one more axis.
            *lead, m, n, k = ((axis, 0, 1) for axis in range(len(shape) + 1))
            spread = (*shape, a.shape[-1])
            factors = [graph.reindex(a, [*lead, m, k], spread), graph.reindex(b, [*lead, k, n], spread)]
            return graph.reshape(
                graph.reduce("sum", graph.map("multiply", factors, a.dtype, spread), k[:1], a.dtype), shape
            )
        return graph.cast(graph.add("matmul", [a, b], shape, dtypes.widened(a.dtype)), site.dtype)
