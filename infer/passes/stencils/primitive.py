"""The op that stands for a blocked loop. Only planning adds it, so it has no gradient and is never stored."""

from dataclasses import dataclass

from nkern.infer.ir.local import LoweringContext, Node
from nkern.infer.ir.op import Specs, Stated
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.stencils.blocking import Blocking
from nkern.infer.passes.stencils.scheduling import Iterations, lower_stencil_loop


@dataclass(frozen=True)
class StencilLoop(Stated):
    """Its operands, which are laid out as `needs`, are its body's parameters. It gives each carry's last value."""

    name = "stencil_loop"
    arity = None
    is_heavy = True
    is_fusible = False
    is_stored = False

    blocking: Blocking
    iterations: Iterations
    needs: tuple[TensorSpec, ...]

    @property
    def result_count(self) -> int:
        return self.blocking.body.carries

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        return OpSignature(self.needs, self.needs[output])

    def work(self, signature: OpSignature) -> int:
        return signature.output.size * (self.iterations.count or self.blocking.depth)

    def lower(self, context: LoweringContext) -> Node:
        graph = context.graph
        if self not in graph.shared:
            rank = context.shard.rank
            results = lower_stencil_loop(graph, self.blocking, self.iterations, context.inputs, self.needs, rank)
            graph.shared[self] = results
        return graph.shared[self][context.output]

    def config(self, output: int = 0) -> OpConfig:
        """Return what its results' fingerprints are made from."""
        count, reverse = self.iterations.count, self.iterations.reverse
        return OpConfig.of(self.name, body=self.blocking.body.digest, count=count, reverse=reverse, output=output)
