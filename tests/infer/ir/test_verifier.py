"""The verifier refuses each kind of broken graph."""

from dataclasses import replace

import pytest

import nkern as nk
from nkern.infer import OpSignature, TensorSpec
from nkern.infer.ir.graph import Graph, Region
from nkern.infer.ir.verifier import VerificationError, verify

LINE = nk.Placement("cpu", range(3))
ROWS = TensorSpec.create((7, 4), nk.float32, LINE, nk.S(0))


def summed():
    graph = Graph()
    x, y = graph.input(ROWS, None), graph.input(ROWS, None)
    return x, y, x + y


def with_signature(value, *specs):
    return value.rewired(value.inputs, OpSignature(specs[:-1], specs[-1]))


BROKEN = {
    "not defined before": lambda x, y, z: [x, z, y],
    "defined twice": lambda x, y, z: [x, y, x, z],
    "an output": lambda x, y, z: [x, y],
    "as its signature says": lambda x, y, z: [x, y, replace(z, spec=ROWS.moved(sbp=nk.B))],
    "shapes and dtypes": lambda x, y, z: [x, y, with_signature(z, *[replace(ROWS, dtype=nk.float64)] * 3)],
    "should give": lambda x, y, z: [x, y, with_signature(z, ROWS, ROWS, replace(ROWS, dtype=nk.float64))],
    "no rule": lambda x, y, z: [x, y, with_signature(z, ROWS, ROWS.moved(sbp=nk.S(1)), ROWS)],
    "cut differently": lambda x, y, z: [x, y, with_signature(z, ROWS, ROWS.cut_at([(0, 1, 2, 7), None]), ROWS)],
    "reads a value": lambda x, y, z: [x, y, replace(z, regions=(Region((x,), (z,), (z,)),))],
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_graph_is_refused(message):
    x, y, z = summed()
    verify([x, y, z], [z], "tracing")
    with pytest.raises(VerificationError, match=f"after a pass, .*{message}"):
        verify(BROKEN[message](x, y, z), [z], "a pass")
