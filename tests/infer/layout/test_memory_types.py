"""Memory types, beside what TensorFlow gives."""

import json

import numpy as np
import pytest
from launch import ROOT

import nkern as nk
from nkern import infer

CASES = json.loads((ROOT / "tests/data/tensorflow_memory_types.json").read_text())


def arguments(listed):
    return [(x["name"], x["dtype"] if isinstance(x["dtype"], list) else [x["dtype"]] * x["count"]) for x in listed]


def inferred(case):
    op, attributes = case["op"] or infer.complete_config("Unregistered"), case["attrs"]
    pinned = {f"host_{side}s": attributes.get(f"_{side}_hostmem", ()) for side in ("input", "output")}
    sides = arguments(op["inputs"]), arguments(op["outputs"])
    return infer.infer_memory_types(*sides, case["host_memory_args"], is_call=case["is_function_call"], **pinned)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_recorded_cases(case):
    if "error" not in case["expect"]:
        assert inferred(case) == (tuple(case["expect"]["inputs"]), tuple(case["expect"]["outputs"]))
        return
    with pytest.raises(nk.ArgumentError) as caught:
        inferred(case)
    assert (
        caught.value.kind
        == {"InvalidArgument": "argument_not_found", "NotFound": "op_type_not_found"}[case["expect"]["error"]]
    )


def test_numpys_dtypes_serve():
    found = infer.infer_memory_types([("xs", [np.dtype("U3"), nk.int32]), ("y", np.float32)], [], None)
    assert found.inputs == ("host", "host", "device")
