"""Primitives that hand shards to a routine of NumPy's or CuPy's, and those that treat each shard on its own.

What `CallEach` and `Each` give depends on the cuts. They are steps of composites, such as a scan, whose results do not.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nkern.infer.arguments import Shape, as_shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError, PlacementError
from nkern.infer.ir.factors import Factors, parse
from nkern.infer.ir.local import Call as LocalCall
from nkern.infer.ir.local import LocalGraph, Node, Site
from nkern.infer.ir.op import Factored, Form, Specs, Stated
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import refuse_transfer

Options = tuple[tuple[str, Any], ...]

# A configuration holds only names. A plan holds the routine itself, and so keeps it alive.
USERS_ROUTINES: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Call(Factored):
    """Runs a `routine` that is split as its `notation` says.

    Attributes:
        results: the shape and dtype of each.
        failure: what to report if LAPACK refuses the operands.
        updates: whether the result starts as a copy of the first operand.
        reduction, halos, hosted: what a user's op states: how pieces are combined, how far it reads along some
            factors, and which operands it reads on the host.
    """

    name = "call"
    arity = None
    output_attribute = "output"

    routine: str
    notation: str
    results: tuple[tuple[Shape, DType], ...]
    options: Options = ()
    failure: str = ""
    updates: bool = False
    reduction: str = "sum"
    halos: tuple[tuple[str, tuple[int, int]], ...] = ()
    hosted: tuple[int, ...] = ()

    @property
    def result_count(self) -> int:
        return len(self.results)

    @functools.cached_property
    def _spelled(self) -> OpConfig:
        return self.config()

    def __eq__(self, other: object) -> bool:
        # The configuration keeps apart the options that Python calls equal, such as 0, 0.0 and -0.0.
        return type(other) is Call and other._spelled is self._spelled

    def __hash__(self) -> int:
        return hash(self._spelled)

    def _factors(self, inputs: Specs, output: int) -> Factors:
        operands, results = self.notation.split("->")
        notation = f"{operands}->{results.split(',')[output]}"
        shape = as_shape(self.results[output][0])
        return parse(notation, [spec.shape for spec in inputs], shape, self.reduction)

    def form(self, inputs: Specs, output: int) -> Form:
        shape, dtype = self.results[output]
        return Form(shape, dtype, self._factors(inputs, output))

    def lower(self, site: Site) -> Node:
        """With halos, the routine runs on wider blocks, and the result is the part of its own that is this rank's."""
        graph, every = site.graph, [self._factors(site.input_specs, at) for at in range(len(self.results))]
        inputs, origins = self._blocks(site, every[0])
        pairs = zip(itertools.chain(*every[0].inputs), (n for x in inputs for n in x.shape), strict=True)
        extents = {axis.factor: extent for axis, extent in pairs if axis}
        results = [
            (
                tuple(
                    extents.get(axis.factor, n) if axis else n for axis, n in zip(factors.output, shape, strict=True)
                ),
                dtype,
            )
            for factors, (shape, dtype) in zip(every, self.results, strict=True)
        ]
        function = USERS_ROUTINES.get(self.routine)
        call = LocalCall(self.routine, self.options, tuple(origins), (), self.failure, self.updates, function)
        result = _called(call, site, results, inputs)
        halos = dict(self.halos)
        places = zip(every[site.output].output, site.shard.offsets, site.shard.shape, strict=True)
        starts = [
            min(halos[axis.factor][0], at) if axis and axis.factor in halos and n else 0 for axis, at, n in places
        ]
        return graph.cast(graph.window(result, starts, site.shard.shape), site.dtype)

    def _blocks(self, site: Site, factors: Factors) -> tuple[list[Node], list[Shape]]:
        """Return what the routine takes of each operand, and where that begins in the tensor."""
        from nkern.infer.passes.halos import widened, with_halo

        graph, halos, blocks, origins = site.graph, dict(self.halos), [], []
        for at, (x, spec, shard) in enumerate(zip(site.inputs, site.input_specs, site.input_shards, strict=True)):
            origin = list(shard.offsets)
            for index, axis in enumerate(factors.inputs[at]):
                if axis and (halo := halos.get(axis.factor)):
                    if (key := (x, spec, index, halo)) not in graph.shared:
                        graph.shared[key] = [with_halo(graph, x, spec, shard.rank, index, halo)]
                    (x,), start = graph.shared[key], origin[index]
                    origin[index] = widened(start, start + shard.shape[index], halo, spec.shape[index])[0]
            blocks.append(_on_host(graph, x) if at in self.hosted else x)
            origins.append(tuple(origin))
        return blocks, origins


def _on_host(graph: LocalGraph, x: Node) -> Node:
    if x.device == "cpu":
        return x
    if x.op in ("copy", "map") and [(y.device, y.shape, y.dtype) for y in x.inputs] == [("cpu", x.shape, x.dtype)]:
        return x.inputs[0]
    if (x, "cpu") not in graph.shared:
        graph.shared[x, "cpu"] = [graph.add("copy", [x], x.shape, x.dtype)]
        graph.nodes[-1].device = "cpu"
    return graph.shared[x, "cpu"][0]


def _called(call: LocalCall, site: Site, results: Sequence[tuple[Shape, DType]], inputs: Sequence[Node]) -> Node:
    """The values that are the outputs of one call share it."""
    graph, spec = site.graph, site.input_specs[0]
    key = (call, repr(call.options), *results, *inputs)
    if key not in graph.shared:
        details = {
            "call": call,
            "results": results,
            "spec": spec,
            "common": all(x.is_broadcast for x in site.input_specs),
        }
        node = graph.add("team" if call.team else "call", inputs, (), site.dtype, **details)
        graph.shared[key] = [graph.add("result", [node], *result, index=at) for at, result in enumerate(results)]
    return graph.shared[key][site.output]


@dataclass(frozen=True)
class OnEachShard(Stated):
    """An op that takes each shard as it lies, so it states its operands' layouts (`needs`) and its results'."""

    arity = None
    output_attribute = "output"

    needs: tuple[TensorSpec, ...]
    specs: tuple[TensorSpec, ...]

    @property
    def result_count(self) -> int:
        return len(self.specs)

    def signature(self, upstream: Specs, output: int) -> OpSignature:
        needs = self.needs
        if [(x.shape, x.dtype) for x in upstream] != [(x.shape, x.dtype) for x in needs]:
            raise PlacementError(
                f"{list(upstream)} cannot be boxed to {list(needs)}.", "Boxing changes only the layout."
            )
        if len({x.placement for x in (*upstream, *needs)}) > 1:
            raise PlacementError("the operands are on different placements.", "Move one with .to(placement=...).")
        for have, need in zip(upstream, needs, strict=True):
            if have.boxing_disabled:
                refuse_transfer(have, need)
        return OpSignature(needs, self.specs[output])


@dataclass(frozen=True)
class CallEach(OnEachShard):
    """Runs a `routine` on each shard. With `team`, the ranks along those mesh axes run it together."""

    name = "call_each"

    routine: str
    options: Options = ()
    team: tuple[int, ...] = ()

    @functools.cached_property
    def _spelled(self) -> OpConfig:
        return self.config()

    def __eq__(self, other: object) -> bool:
        return type(other) is CallEach and other._spelled is self._spelled

    def __hash__(self) -> int:
        return hash(self._spelled)

    def lower(self, site: Site) -> Node:
        rank = site.shard.rank
        results = [(shard.shape, spec.dtype) for spec in self.specs if (shard := spec.shard(rank))]
        team = site.input_specs[0].placement._line(rank, self.team) if self.team else ()
        origins = tuple(shard.offsets for shard in site.input_shards)
        return _called(LocalCall(self.routine, self.options, origins, tuple(team)), site, results, site.inputs)


@dataclass(frozen=True)
class Each(OnEachShard):
    """Applies to each shard an `action` that can fuse."""

    name = "each"

    action: str
    axis: int = 0

    def lower(self, site: Site) -> Node:
        graph, action, shape, (x, *others) = site.graph, self.action, site.shard.shape, site.inputs
        if action == "matmul" and x.shape[-1] >= (depth := others[0].shape[-2]) >= (x.size > 0):
            # The left operand has columns to spare where the right has fewer rows.
            x = graph.window(x, (0,) * len(shape), (*x.shape[:-1], depth))
            result = graph.add("matmul", [x, *others], (*x.shape[:-1], others[0].shape[-1]), site.dtype)
        elif action == "reverse":
            index = [(a, n - 1, -1) if a == self.axis else (a, 0, 1) for a, n in enumerate(x.shape)]
            result = graph.reindex(x, index, x.shape)
        elif action in ("first", "last"):
            starts = [n - m if action == "last" else 0 for n, m in zip(x.shape, shape, strict=True)]
            result = graph.window(x, starts, shape)
        elif action == "repeat":
            result = graph.broadcast(x, shape)
        else:
            result = graph.reduce(action, x, [self.axis], site.dtype)
        if result.shape != shape:
            raise ArgumentError(f"{action!r} of a shard of shape {x.shape} does not give one of shape {shape}.")
        return result
