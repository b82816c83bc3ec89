"""Jobs that version 0.1.0 stored, which hold every op type and primitive that it had. See `record_jobs.py`."""

import gzip
import json

import numpy as np
import pytest
from launch import ROOT

import nkern as nk
from nkern import infer
from nkern.infer.primitives.configs import primitive
from nkern.infer.primitives.shards import CallEach

RECORD = json.loads(gzip.decompress((ROOT / "tests/data/jobs_format_1.json.gz").read_bytes()))
FEEDS = {name: np.array(x) for name, x in RECORD["feeds"].items()}
DESCRIPTION = ("name", "shape", "dtype", "split_axis", "batch_axis", "is_list", "is_mirrored")


def loaded(text):
    job = infer.Job.from_json(text, "stored")
    job.discard()
    return job


def described(text):
    """Return each op's outputs. How a backward pass is divided into ops is not part of the format."""
    ops = [op for op in json.loads(text)["ops"] if op["origin"] != "derived" or op["name"].startswith("weight.")]
    return {op["name"]: [op["type"], *([x[key] for key in DESCRIPTION] for x in op["outputs"])] for op in ops}


def assert_as_recorded(name, found, recorded):
    if isinstance(recorded, list):
        for item, recorded_item in zip(found, recorded, strict=True):
            assert_as_recorded(name, item, recorded_item)
        return
    expected = np.array(recorded["real"]) + 1j * np.array(recorded["imag"])
    assert (found.dtype.name, found.shape) == (recorded["dtype"], expected.shape), name
    # The signs of a factorisation's vectors depend on the number of ranks.
    shown = np.abs if name.startswith(("qr", "eigh")) else np.asarray
    np.testing.assert_allclose(shown(found.numpy()), shown(expected), rtol=1e-6, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("ranks", ["1", "3"])
@pytest.mark.parametrize("name", RECORD["jobs"])
def test_they_load_whole(name, ranks):
    text = RECORD["jobs"][name]["texts"][ranks]
    again = loaded(text).to_json()
    assert described(again) == described(text)
    assert loaded(again).to_json() == again


@pytest.mark.ranks
@pytest.mark.parametrize("name", RECORD["jobs"])
def test_they_compute_what_they_did(name):
    ranks = 3 if nk.world_size() >= 3 else 1
    job = loaded(RECORD["jobs"][name]["texts"][str(ranks)])
    job.launch(FEEDS).result()
    found, recorded = job.launch(FEEDS).result(), RECORD["jobs"][name]["second_results"]
    assert list(found) == list(recorded)
    if nk.rank() < ranks:
        for key, x in found.items():
            assert_as_recorded(key, x, recorded[key])


def test_their_op_types_keep_their_inputs_and_attributes():
    for name, old in RECORD["types"].items():
        kind = infer.op_types()[name]
        defaults = {key: repr(x) for key, x in kind.defaults.items()}
        assert list(kind.inputs) == old["inputs"], name
        assert set(kind.required) <= set(old["required"]) <= {*kind.required, *defaults}, name
        # With no `output`, an op now has all its results, of which the first is still "name/out".
        assert {key: x for key, x in old["defaults"].items() if key != "output"}.items() <= defaults.items(), name


def test_a_renamed_attribute_keeps_its_stored_name():
    config = CallEach((), (infer.TensorSpec.create((3,), nk.float32),), "merge", mesh_axes=(0,)).config()
    assert config["team"] == primitive(config)[0].mesh_axes == (0,)


def test_a_number_that_diff_prepends_keeps_the_stored_dtype():
    with infer.Job("diff") as job:
        job.add_op("diff", [job.add_op("input", name="x", shape=3), 0.5], name="y")
    job.discard()
    stored = json.loads(job.to_json())
    for dtype in ("float64", "float32"):
        stored["ops"][1]["outputs"][0]["dtype"] = dtype
        found = loaded(json.dumps(stored)).launch({"x": [1.0, 3.0, 6.0]}).result()["y/out"]
        assert (found.dtype, found.tolist()) == (dtype, [0.5, 2, 3])
