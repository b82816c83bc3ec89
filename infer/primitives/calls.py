"""Primitives that hand shards to a routine of NumPy's or CuPy's, and those that treat each shard on its own.

- `call` runs a `routine` that is split as its `notation` says. It has several `results`, and gives one `output`.
  For a user's it may also have a `reduction`, `halos` for some factors, and `hosted` operands.
- `call_each` runs one on each shard as it lies, so its operands' layouts (`needs`) and its results' (`specs`) are
  stated. With `team`, the ranks along those mesh axes run it together.
- `each` does the like with an `action` that can fuse.

What the last two give depends on the cuts. They are steps of composites, such as a scan, whose results do not.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nkern.infer.arguments import Shape, as_shape
from nkern.infer.dtypes import DType
from nkern.infer.errors import ArgumentError, PlacementError
from nkern.infer.ir.factors import Factors, parse
from nkern.infer.ir.local import Call, LocalGraph, Node, Site
from nkern.infer.ir.op import Form, Op, Specs, register
from nkern.infer.ir.signature import OpConfig, OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import refuse_transfer

# A configuration holds only names. A plan holds the routine itself, and so keeps it alive.
USERS_ROUTINES: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


def _factors(config: OpConfig, inputs: Specs, output: int) -> Factors:
    operands, results = config["notation"].split("->")
    notation = f"{operands}->{results.split(',')[output]}"
    shape = as_shape(config["results"][output][0])
    return parse(notation, [spec.shape for spec in inputs], shape, config.get("reduction", "sum"))


def _form(config: OpConfig, inputs: Specs) -> Form:
    shape, dtype = config["results"][config["output"]]
    return Form(shape, dtype, _factors(config, inputs, config["output"]))


def _lower(config: OpConfig, site: Site) -> Node:
    """With halos, the routine runs on wider blocks, and the result is the part of its own that is this rank's."""
    graph, every = site.graph, [_factors(config, site.input_specs, at) for at in range(len(config["results"]))]
    inputs, origins = _blocks(config, site, every[0])
    pairs = zip(itertools.chain(*every[0].inputs), (n for x in inputs for n in x.shape), strict=True)
    extents = {axis.factor: extent for axis, extent in pairs if axis}
    results = [
        (
            tuple(extents.get(axis.factor, n) if axis else n for axis, n in zip(factors.output, shape, strict=True)),
            dtype,
        )
        for factors, (shape, dtype) in zip(every, config["results"], strict=True)
    ]
    result, halos = _called(config, site, results, (), inputs, origins), dict(config.get("halos", ()))
    places = zip(every[config["output"]].output, site.shard.offsets, site.shard.shape, strict=True)
    starts = [min(halos[axis.factor][0], at) if axis and axis.factor in halos and n else 0 for axis, at, n in places]
    return graph.cast(graph.window(result, starts, site.shard.shape), site.dtype)


def _blocks(config: OpConfig, site: Site, factors: Factors) -> tuple[list[Node], list[Shape]]:
    """Return what the routine takes of each operand, and where that begins in the tensor."""
    from nkern.infer.passes.halos import widened, with_halo

    graph, halos, blocks, origins = site.graph, dict(config.get("halos", ())), [], []
    for at, (x, spec, shard) in enumerate(zip(site.inputs, site.input_specs, site.input_shards, strict=True)):
        origin = list(shard.offsets)
        for index, axis in enumerate(factors.inputs[at]):
            if axis and (halo := halos.get(axis.factor)):
                if (key := (x, spec, index, halo)) not in graph.shared:
                    graph.shared[key] = [with_halo(graph, x, spec, shard.rank, index, halo)]
                (x,), start = graph.shared[key], origin[index]
                origin[index] = widened(start, start + shard.shape[index], halo, spec.shape[index])[0]
        blocks.append(_on_host(graph, x) if at in config.get("hosted", ()) else x)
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


def _called(
    config: OpConfig,
    site: Site,
    results: Sequence[tuple[Shape, DType]],
    ranks: Sequence[int],
    inputs: Sequence[Node],
    origins: Sequence[Shape],
) -> Node:
    """The values that are the outputs of one call share it."""
    graph, spec = site.graph, site.input_specs[0]
    call = Call(
        config["routine"],
        config.get("options", ()),
        tuple(origins),
        tuple(ranks),
        config.get("failure", ""),
        config.get("updates", False),
        USERS_ROUTINES.get(config["routine"]),
    )
    key = (call, repr(call.options), *results, *inputs)
    if key not in graph.shared:
        details = {
            "call": call,
            "results": results,
            "spec": spec,
            "common": all(x.is_broadcast for x in site.input_specs),
        }
        node = graph.add("team" if ranks else "call", inputs, (), site.dtype, **details)
        graph.shared[key] = [graph.add("result", [node], *result, index=at) for at, result in enumerate(results)]
    return graph.shared[key][int(config["output"])]


def _stated(config: OpConfig, upstream: Specs) -> OpSignature:
    needs: tuple[TensorSpec, ...] = config["needs"]
    if [(x.shape, x.dtype) for x in upstream] != [(x.shape, x.dtype) for x in needs]:
        raise PlacementError(f"{list(upstream)} cannot be boxed to {list(needs)}.", "Boxing changes only the layout.")
    if len({x.placement for x in (*upstream, *needs)}) > 1:
        raise PlacementError("the operands are on different placements.", "Move one with .to(placement=...).")
    for have, need in zip(upstream, needs, strict=True):
        if have.boxing_disabled:
            refuse_transfer(have, need)
    return OpSignature(needs, config["specs"][config["output"]])


def _lower_call_each(config: OpConfig, site: Site) -> Node:
    rank = site.shard.rank
    results = [(spec.shard(rank).shape, spec.dtype) for spec in config["specs"]]
    team = site.input_specs[0].placement._line(rank, config["team"]) if config["team"] else ()
    return _called(config, site, results, team, site.inputs, [shard.offsets for shard in site.input_shards])


def _lower_each(config: OpConfig, site: Site) -> Node:
    graph, action, shape, (x, *others) = site.graph, config["action"], site.shard.shape, site.inputs
    if action == "matmul" and x.shape[-1] >= (depth := others[0].shape[-2]) >= (x.size > 0):
        # The left operand has columns to spare where the right has fewer rows.
        x = graph.window(x, (0,) * len(shape), (*x.shape[:-1], depth))
        result = graph.add("matmul", [x, *others], (*x.shape[:-1], others[0].shape[-1]), site.dtype)
    elif action == "reverse":
        index = [(a, n - 1, -1) if a == config["axis"] else (a, 0, 1) for a, n in enumerate(x.shape)]
        result = graph.reindex(x, index, x.shape)
    elif action in ("first", "last"):
        starts = [n - m if action == "last" else 0 for n, m in zip(x.shape, shape, strict=True)]
        result = graph.window(x, starts, shape)
    elif action == "repeat":
        result = graph.broadcast(x, shape)
    else:
        result = graph.reduce(action, x, [config["axis"]], site.dtype)
    if result.shape != shape:
        raise ArgumentError(f"{action!r} of a shard of shape {x.shape} does not give one of shape {shape}.")
    return result


register(Op("call", _form, _lower, arity=None))
register(Op("call_each", None, _lower_call_each, arity=None, stated=_stated))
register(Op("each", None, _lower_each, arity=None, stated=_stated))
