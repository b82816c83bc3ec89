"""The verifier of one rank's graph refuses each kind of broken node."""

from dataclasses import replace

import pytest

import nkern as nk
from nkern.infer import TensorSpec, dtypes
from nkern.infer.ir import local_ops as ops
from nkern.infer.ir import verifier
from nkern.infer.ir.local import LocalGraph, Part
from nkern.infer.ir.local_verifier import verify_nodes
from nkern.infer.ir.recipes import Subject
from nkern.infer.ir.routes import PeerBlock, Route, RouteKind
from nkern.infer.ir.row_programs import SUM
from nkern.infer.ir.verifier import VerificationError
from nkern.infer.primitives import elementwise
from nkern.infer.primitives.scalar_ops import add, less

F32, F64 = dtypes.float32, dtypes.float64
SPEC = TensorSpec.create((6, 4), F32, nk.Placement("cpu", range(2)), nk.S(0))
ROUTE = Route(RouteKind.ALL_GATHER, (0, 1), SPEC, SPEC)


def started():
    graph = LocalGraph()
    graph.subject = Subject(None)
    return graph, graph.input(0, (3, 4), F32)


def exchange(graph, x, block):
    return graph.add(ops.Exchange(ROUTE, (block,), ()), [x], x.shape, F32)


def results(graph, x):
    return graph.add_several(ops.Routine(ops.RoutineCall("qr", (), ()), None), [x], [((3, 3), F32), ((3, 4), F32)])


def without_subject(graph, x):
    graph.subject = None
    return graph.add(ops.AllReduce(ROUTE, False), [x], x.shape, F32)


BROKEN = [
    ("not defined before", lambda g, x: g.cast(LocalGraph().input(1, (3, 4), F32), F64)),
    ("defined twice", lambda g, x: g.nodes.append(x)),
    ("an output is not defined", lambda g, x: replace(x)),
    ("wrong size", lambda g, x: g.nodes.append(replace(x, shape=(3, 5)))),
    ("has 1 operands", lambda g, x: g.map(add, [x], F32, x.shape)),
    ("different dtypes", lambda g, x: g.map(add, [x, g.cast(x, F64)], F32, x.shape)),
    (r"should give \(3, 4\) bool", lambda g, x: g.map(less, [x, x], F32, x.shape)),
    ("another shape", lambda g, x: g.add(ops.Map(add), [x, g.transpose(x, (1, 0))], x.shape, F32)),
    ("reads outside", lambda g, x: g.window(x, (1, 0), (3, 4))),
    ("reads outside", lambda g, x: g.reindex(x, [(0, 1, -1), (1, 0, 1)], (3, 4))),
    ("reads outside", lambda g, x: g.reindex(g.shift(x, ((0, 0),)), [(0, 0, -1), (1, 1, 1)], (3, 4))),
    ("number of elements", lambda g, x: g.reshape(x, (13,))),
    (r"should give \(3, 1\)", lambda g, x: g.add(ops.Reduce(SUM, (1,)), [x], (1, 4), F32)),
    ("cannot be multiplied", lambda g, x: g.matmul(x, x, F32)),
    ("cannot be multiplied", lambda g, x: g.attention([x, g.transpose(x, (1, 0)), x], F32, 3, False)),
    ("not int64", lambda g, x: g.gather(x, x, 0)),
    ("another shape", lambda g, x: g.scatter_add(g.iota(0, 1, (1, 2, 1)), g.reshape(x, (1, 3, 4)), 5)),
    ("stays on its device", lambda g, x: g.add(ops.DeviceCopy(), [x], x.shape, F32)),
    ("part outside", lambda g, x: g.assemble([Part.at(x), Part.at(x, (4, 0))], (6, 4), F32)),
    ("not covered", lambda g, x: g.piecewise([Part.at(x)], (6, 4), F32)),
    ("several results", lambda g, x: g.cast(results(g, x)[0].inputs[0], F64)),
    ("not that result", lambda g, x: g.nodes.append(replace(results(g, x)[0]))),
    ("not a member", lambda g, x: exchange(g, x, PeerBlock(2, (0, 0), (3, 4)))),
    ("block outside", lambda g, x: exchange(g, x, PeerBlock(1, (0, 1), (3, 4)))),
    ("does not cut", lambda g, x: g.add(ops.ReduceScatter(ROUTE, (0, 6, 11)), [x], (6,), F32)),
    ("no subject", without_subject),
]


@pytest.mark.parametrize(("message", "breaking"), BROKEN)
def test_a_broken_node_is_refused(message, breaking):
    graph, x = started()
    verify_nodes(graph.nodes, [x, None], "nothing")
    output = breaking(graph, x)
    with pytest.raises(VerificationError, match=f"after breaking, .*{message}"):
        verify_nodes(graph.nodes, [output], "breaking")


def test_a_primitive_that_lowers_wrongly_is_caught_only_in_the_tests(monkeypatch):
    def lower(op, context):
        return context.graph.map(op.function, context.inputs, F64, context.shard.shape)

    monkeypatch.setattr(elementwise.Map, "lower", lower)
    with pytest.raises(VerificationError, match=r"after lowering, Map\(function=exp\) of exp at test_local_verifier"):
        nk.jit(lambda x: nk.exp(x)).explain(SPEC)
    monkeypatch.setattr(verifier, "is_on", False)
    assert len(nk.jit(lambda x: nk.exp(x)).explain(SPEC).steps) == 1
