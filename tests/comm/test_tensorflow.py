"""Recorded runs of TensorFlow's collective ops: the portable ones are matched, and its defects are not."""

import itertools
import json
import time

import numpy as np
import pytest
from launch import ROOT

import nkern as nk
from nkern import comm

pytestmark = pytest.mark.comm

CASES = json.loads((ROOT / "tests/data/tensorflow_collectives.json").read_text())

# What nkern does where TensorFlow crashes, hangs or gives a wrong number: an error, or each member's result.
BETTER = {
    **dict.fromkeys(["reduce_empty", "reduce_empty_0x3", "reduce_empty_auto_subdiv", "gather_empty"], ([], [])),
    **dict.fromkeys(["gather_empty_2x0", "bcast_empty"], ([], [])),
    **dict.fromkeys(["bcast_declared_shape_wrong", "bcast_declared_shape_same_count", "mismatch_merge_op"]),
    **dict.fromkeys(["mismatch_final_op_rank0_div", "mismatch_final_op_rank1_div"]),
    "gather_declared_shape_wrong": ([1, 2, 10, 20], [1, 2, 10, 20]),
    "reduce_scatter": ([11, 22], [33, 44]),
    "reuse_key_other_root": ([7, 8], [7, 8]),
}


def own_entry(record, field, group_rank, default=None):
    """Return one member's entry of a list that a record may lack."""
    return record[field][group_rank] if field in record else default


def start(case, step, group_rank):
    """Start one member's part of a step."""
    member = own_entry(step, "members", group_rank, {})
    attrs = {**step, **step["attrs"], **member}
    time.sleep(member.get("delay", 0) / 4)
    group = comm.Group(f"{case['name']} {attrs['group_key']}", attrs["group_size"])
    dtype, given = nk.bfloat16 if attrs["dtype"] == "bfloat16" else attrs["dtype"], step["inputs"][group_rank]
    options = {"instance": attrs["instance_key"], "timeout": attrs.get("timeout_seconds", 0) or 60}
    options["hint"] = attrs.get("communication_hint", "auto")
    if given is None:
        return group.broadcast_recv_async(attrs.get("declared_shape", attrs["shape"]), dtype, **options)
    x = np.array(given, float if "float" in attrs["dtype"] else dtype).astype(dtype).reshape(attrs["shape"])
    if "Reduce" in attrs["op"]:
        options.update(merge=attrs["merge_op"].lower(), final=attrs["final_op"].lower())
    if attrs.get("subdiv_offsets", [0]) != [0]:
        options.update(subdiv_offsets=attrs["subdiv_offsets"])
    names = {"Scatter": "reduce_scatter", "Reduce": "all_reduce", "Gather": "all_gather", "AllToAll": "all_to_all"}
    name = next((name for word, name in names.items() if word in attrs["op"]), "broadcast_send")
    return getattr(group, f"{name}_async")(x, **options)


def run(case, steps, group_rank):
    """Return the outcome of each of some steps that run side by side."""
    pending = []
    for step in sorted(steps, key=lambda step: own_entry(step, "members", group_rank, {}).get("delay", 0)):
        try:
            handle = start(case, step, group_rank)
            if case.get("blocking") and not pending:
                handle.wait()
            pending.append((step, handle))
        except comm.CollectiveError as error:
            return [(step, error)]
    outcomes = []
    for step, handle in pending:
        try:
            outcomes.append((step, handle.wait()))
        except comm.CollectiveError as error:
            outcomes.append((step, error))
    return outcomes


def check(step, group_rank, outcome):
    expect = step["expect"]
    own = own_entry(expect, "per_rank", group_rank)
    if step.get("name") in BETTER:
        wanted = BETTER[step["name"]] and BETTER[step["name"]][group_rank]
    else:
        wanted = own["output"] if isinstance(own, dict) else own_entry(expect, "outputs", group_rank)
    if wanted is None:
        assert isinstance(outcome, comm.CollectiveError)
        assert isinstance(outcome, TimeoutError) == (expect.get("error") == "DeadlineExceeded"), outcome
    else:
        assert isinstance(outcome, np.ndarray), outcome
        assert step.get("name") in BETTER or list(outcome.shape) == expect.get("shape", step["shape"])
        exact = float if "float" in step["dtype"] else outcome.dtype
        np.testing.assert_array_equal(outcome.astype(exact).ravel(), np.array(wanted, exact).ravel())


@pytest.mark.parametrize("case", [x for x in CASES if x["kind"] != "tf_specific"], ids=lambda case: case["name"])
def test_recorded_case(group, case):
    stages = [[step] for step in case.get("before", ())] + [[case, *case.get("alongside", ())]]
    members = [step.get("members", [{}] * len(step["inputs"])) for step in itertools.chain(*stages)]
    needed = max(member.get("device", group_rank) + 1 for step in members for group_rank, member in enumerate(step))
    needed = max(needed, np.max(case["group_size"]), *(member.get("group_size", 0) for member in members[-1]))
    if needed > group.size:
        pytest.skip(f"it takes {needed} ranks")
    for steps in stages:
        group.barrier()
        for group_rank, member in enumerate(steps[0].get("members", [{}] * len(steps[0]["inputs"]))):
            if member.get("device", group_rank) == group.rank and not member.get("absent"):
                for step, outcome in run(case, steps, group_rank):
                    check(step, group_rank, outcome)
    group.barrier()
