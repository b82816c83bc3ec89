"""Shards and signatures beside those recorded from OneFlow."""

import json

import numpy as np
import pytest
from launch import ROOT

import nkern as nk
from nkern.infer import TensorSpec
from nkern.runtime import listening

RECORDS = json.loads((ROOT / "tests/data/oneflow_sbp.json").read_text())
FUNCTIONS = {
    "matmul": nk.matmul,
    "add": nk.add,
    "sub": nk.subtract,
    "mul": nk.multiply,
    "div": nk.divide,
    "maximum": nk.maximum,
    "scalar_add": lambda x, scalar: x + scalar,
    "scalar_mul": lambda x, scalar: x * scalar,
    "neg": nk.negative,
    "exp": nk.exp,
    "relu": nk.nn.relu,
    "sum": nk.sum,
    "mean": nk.mean,
    "max": nk.max,
    "softmax": nk.nn.softmax,
    "layer_norm": lambda *xs, normalized_shape: nk.nn.layer_norm(*xs),
    "transpose": lambda x, perm: x.transpose(perm),
    "reshape": nk.reshape,
    "concat": lambda *xs, axis: nk.concat(xs, axis),
    "gather": nk.take,
    "embedding": lambda table, ids: nk.nn.embedding(ids, table),
    "dim_gather": nk.take_along_axis,
}


def sbp(names):
    return tuple({"B": nk.B, "P": nk.P}.get(name) or nk.S(int(name[1:])) for name in names)


def test_shards_are_equal():
    for case in RECORDS["shards"]:
        spec = TensorSpec.create(case["shape"], float, nk.Placement("cpu", case["ranks"]), sbp(case["sbp"]))
        for rank, shape in enumerate(case["local"]):
            # OneFlow refuses to split an axis that is shorter than the mesh.
            if rank in spec.placement and isinstance(shape, list):
                assert list(spec.shard(rank).shape) == shape, case


def is_boxed(result):
    values = result._value.graph.values
    return any([x.spec for x in value.inputs] != list(value.signature.inputs) for value in values)


def result_if_nothing_is_boxed(case, specs):
    found = []

    def noted(*operands):
        result = FUNCTIONS[case["op"]](*operands, **case["attrs"])
        found.append(None if listening.unreported(is_boxed, result) else result.spec)

    nk.jit(noted).explain(*specs)
    return found[0]


def test_layouts_are_equal_where_the_inputs_already_fit():
    compared = 0
    for case in RECORDS["ops"]:
        placement = nk.Placement("cpu", np.arange(np.prod(case["mesh"])).reshape(case["mesh"]))
        dtypes = [nk.float32, nk.int64 if case["op"] in ("gather", "embedding", "dim_gather") else nk.float32]
        for given, expected in case["table"].items():
            layouts = [sbp(names.split(",")) for names in given.split()]
            specs = map(TensorSpec.create, case["shapes"], [*dtypes, nk.float32], [placement] * 3, layouts)
            result = result_if_nothing_is_boxed(case, specs)
            # In OneFlow negation and gathers take no pending sum, and max and take_along_axis give none.
            linear_here_only = "P" in given and case["op"] in ("neg", "gather", "embedding")
            if result is None or linear_here_only or (result.pending and case["op"] in ("max", "dim_gather")):
                continue
            # Nor can it keep uneven cuts through a reshape.
            if case["op"] == "reshape" and any(case["shapes"][0][0] % extent for extent in case["mesh"]):
                continue
            compared += 1
            assert result.sbp == sbp(expected.split(",")), (case["op"], case["shapes"], case["attrs"], given)
    assert compared > 500


@pytest.mark.ranks(4)
def test_boxed_shards_are_equal():
    if nk.world_size() < 4:
        pytest.skip("the records are of 4 ranks")
    for case in RECORDS["boxing"]:
        whole = np.arange(1.0, np.prod(case["shape"]) + 1).reshape(case["shape"])
        (source, before), (target, after) = ((nk.Placement("cpu", r), sbp(s)) for r, s in (case["src"], case["dst"]))
        x = nk.asarray(whole, placement=source, sbp=before).to(target, after)
        if nk.rank() in target:
            # How a pending sum is divided is no contract.
            assert nk.P in after or x.local().tolist() == case["local"][nk.rank()], case
            np.testing.assert_array_equal(x.numpy(), whole)
