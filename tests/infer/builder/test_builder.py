"""Building, querying and storing jobs, for ranks that are not there."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from launch import ROOT, script

import nkern as nk
from nkern import B, P, S, infer

LINE = nk.Placement("cpu", range(3))


@pytest.fixture
def job(no_jobs_left):
    """An open job with a split batch and a broadcast weight."""
    with nk.scope(LINE):
        job = infer.Job("test")
        job.add_op("input", name="x", shape=(7, 4), sbp=S(0))
        job.add_op("variable", name="w", shape=(4, 5), initial=0.5)
        job.add_op("matmul", ["x/out", "w/out"], name="y")
        yield job


def test_an_op_is_completed_and_inferred_at_once(job):
    assert dict(infer.complete_config("sum", axis=[0]).attributes) == {"axis": (0,), "dtype": None, "keepdims": False}
    with nk.scope(prefix="a."), nk.scope(prefix="b."):
        op = job.add_op(infer.complete_config("sum", axis=0), "y/out")
    assert (op.name, op.type, op.attributes["keepdims"], op.inputs) == ("a.b.sum_0", "sum", False, ("y/out",))
    assert infer.Symbol.from_id(op.placement.id) is LINE and op.line.startswith("test_builder.py:")
    y, total = job.tensor("y/out"), job.tensor("a.b.sum_0/out")
    assert (y.shape, y.dtype, y.batch_axis, y.split_axis, y.placement) == ((7, 5), nk.float32, 0, 0, LINE)
    assert (y.is_list, y.is_mirrored, y.boxing_disabled) == (False, False, False)
    # A reader's boxing does not change what was produced.
    assert (2 * total + 1).sbp == (B,) and (total.sbp, total.split_axis, total.batch_axis) == ((P,), None, None)
    assert job.add_op("input", shape=(2, 9), batch_axis=1).output.batch_axis == 1
    assert infer.jobs() == {"test": job} and infer.find_job("test") is job


def test_the_registry_scopes_and_environment(job):
    assert {name for name, kind in infer.op_types().items() if kind.cpu_only} == {"watch", "watch_gradient"}
    on_gpu = job.add_op("input", shape=3, placement=nk.Placement("cuda", [1, 2]))
    assert job.watch(on_gpu, print).placement is nk.Placement("cpu", [1, 2])
    with nk.scope(**dict(zip(infer.scope_options(), (LINE, S(0), "p"), strict=True))):
        assert job.add_op("constant", shape=4, value=1).output.name == "pconstant_0/out"
    here = infer.current_environment()
    assert (here.machines, here.machine, here.devices["cpu"]) == (((0,),), 0, {0: [0]})


def test_mirrored_tensors_have_parts_and_a_static_shape(job):
    m = job.add_op("exp", job.add_op("to_mirrored", "y/out"), name="m").output
    assert (m.is_mirrored, m.shape, m.spec.mirrored, m.placement) == (True, (3, 5), True, LINE)
    assert [(x.name, x.shape, x.placement.ranks) for x in m.parts][1:] == [
        ("m/out@1", (2, 5), (1,)),
        ("m/out@2", (2, 5), (2,)),
    ]
    assert job.tensor("m/out@2").shape == (2, 5)
    assert job.add_op("to_global", m, sbp=S(0)).output.spec is job.tensor("y/out").spec
    assert not job.plan(rank=1).collectives


def test_a_job_is_planned_for_a_cluster(job):
    whole = job.add_op("to", "y/out", sbp=B)
    near, far = (job.plan(whole, rank=1, profile=infer.Cluster(width)) for width in (3, 1))
    assert near.traffic == far.traffic > 0 and near.seconds < far.seconds


def test_lists(job):
    pieces = job.add_op("split", "y/out", sizes=[1, 4], axis=1, name="pieces").output * 2
    assert (pieces.is_list, pieces.shape, [x.shape for x in pieces.items]) == (True, (7, 4), [(7, 1), (7, 4)])
    assert job.add_op("concat", [pieces, "x/out"], axis=1).output.shape == (7, 9)
    assert job.add_op("list_item", pieces, index=-2).output.shape == job.tensor("pieces/out#0").shape == (7, 1)


def test_disabled_boxing_is_inherited_and_names_the_line(job):
    total = job.add_op("sum", job.add_op("disable_boxing", "y/out").output * 2, axis=0).output
    assert total.boxing_disabled
    with pytest.raises(nk.BoxingError, match=r"(?s)late: .* from P to B.*test_builder.py:") as caught:
        job.add_op("exp", total, name="late")
    assert caught.value.kind == "boxing_disabled"
    assert job.add_op("exp", job.add_op("to", total, sbp=B)).output.boxing_disabled
    x = infer.TensorSpec.create((6, 6), nk.float32, LINE, S(1))
    with pytest.raises(nk.BoxingError, match="softmax"):
        nk.jit(lambda x: nk.nn.softmax(nk.disable_boxing(x) + 1)).explain(x)
    assert nk.jit(lambda x: nk.nn.softmax(nk.disable_boxing(nk.disable_boxing(x), False))).explain(x).collectives


def trained(job):
    job.train(job.add_op("mean", "y/out", name="loss"), nk.optim.AdamW(), 0.5, 8)
    return job


MISTAKES = {
    "job_name_empty": lambda job: infer.Job(""),
    "job_name_exists": lambda job: infer.Job("test"),
    "job_not_found": lambda job: infer.find_job("other"),
    "job_empty": lambda job: infer.Job("other").check(),
    "job_complete": lambda job: (job.complete(), job.add_op("exp", "y/out")),
    "train_config_exists": lambda job: trained(job).train("loss/out", nk.optim.SGD()),
    "bad_loss": lambda job: job.train("y/out", nk.optim.SGD()),
    "bad_optimizer": lambda job: job.train(job.add_op("sum", "y/out"), "sgd"),
    "loss_not_set": lambda job: (job.watch("y/out", print, gradient=True), job.check()),
    "gradient_not_found": lambda job: (
        job.watch(job.tensor("x/out") * 2, print, gradient=True),
        trained(job).complete(),
    ),
    "watcher_exists": lambda job: [job.watch("y/out", print) for _ in range(2)],
    "bad_name": lambda job: job.tensor("y"),
    "tensor_not_found": lambda job: job.add_op("exp", "z/out"),
    "op_not_found": lambda job: job.op("z"),
    "op_name_exists": lambda job: job.add_op("exp", "y/out", name="x"),
    "op_type_not_found": lambda job: job.add_op("matmull", ["x/out"]),
    "attribute_not_found": lambda job: job.add_op("sum", "y/out", axes=0),
    "attribute_missing": lambda job: job.add_op("reshape", "y/out"),
    "input_count": lambda job: job.add_op("matmul", "y/out"),
    "mirrored_and_global": lambda job: job.add_op("add", ["y/out", job.add_op("to_mirrored", "y/out")]),
    "not_mirrored": lambda job: job.add_op("to_global", "y/out", sbp=B),
    "not_a_list": lambda job: job.tensor("y/out#0"),
    "device_not_found": lambda job: job.add_op("input", shape=3, placement="gpu"),
    "bad_placement": lambda job: job.launch({"x": np.ones((7, 4))}),
    "bad_axis": lambda job: job.add_op("input", shape=3, sbp=S(1)),
    "bad_dtype": lambda job: job.add_op("embedding", ["x/out", "w/out"]),
    "shape_mismatch": lambda job: job.add_op("matmul", ["y/out", "w/out"]),
    "out_of_memory": lambda job: job.plan(memory_limit=100),
    "bad_format": lambda job: infer.Job.from_json("{}"),
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_each_mistake_has_a_kind_an_op_and_a_line(kind, job):
    with pytest.raises(nk.Error) as caught:
        MISTAKES[kind](job)
    assert (caught.value.kind, bool(caught.value.op), caught.value.line.partition(":")[0]) == (
        kind,
        True,
        "test_builder.py",
    )
    assert f"`{kind}`" in (ROOT / "docs/jobs.md").read_text()


def test_any_attribute_gives_an_op_or_one_of_our_errors_and_a_failure_changes_nothing(job):
    junk = [None, -9, 0, 1.5, True, "x", (), (0, 0), [[1]], {}, object(), np.zeros(2), S(0), 2**70, float("nan")]
    for kind in infer.op_types().values():
        usual = {**dict.fromkeys(kind.required, 1), **kind.defaults}
        for attributes in [usual, *({**usual, name: x} for name in usual for x in junk)]:
            before = list(job.ops), len(job._graph.values)
            try:
                job.add_op(kind.name, ["y/out" for slot in kind.inputs if "?" not in slot], **attributes)
            except nk.Error:
                assert before == (list(job.ops), len(job._graph.values))


def test_a_completion_that_fails_changes_nothing(job):
    marked = job.add_op("disable_boxing", "w/out").output
    job.train(job.add_op("sum", job.tensor("x/out") @ (marked * marked)), nk.optim.AdamW())
    before = job.to_json()
    with pytest.raises(nk.BoxingError):
        job.complete()
    assert job.to_json() == before and job.add_op("exp", "y/out").output.shape == (7, 5)


def build_everything(job):
    with nk.scope(prefix='"<b>\\N&amp;\n'):
        m = job.add_op("to_mirrored", job.add_op("split", "y/out", sizes=(2, 3), axis=1))
        m = job.add_op("clip", [job.add_op("concat", m, axis=1), -np.inf, 3.0])
    job.watch("y/out", print, gradient=True)
    loss = job.add_op("mean", job.add_op("astype", job.add_op("to_global", m, sbp=S(0)), dtype="float16"))
    job.train(loss, nk.optim.SGD(0.1, 0.9), loss_scale=4)
    return job


@pytest.mark.parametrize("is_complete", [False, True])
def test_the_structure_loads_again(is_complete, job):
    build_everything(job)
    if is_complete:
        job.complete()
    text = job.to_json()
    job.discard()
    loaded = infer.Job.from_json(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert loaded.to_json() == text
    assert str(loaded.plan(rank=2)) == str(job.plan(rank=2))
    json.loads(text, parse_constant=pytest.fail)


def test_format_1_still_opens(job):
    loaded = infer.Job.from_json((ROOT / "tests/data/job_format_1.json").read_bytes(), "stored")
    build_everything(job).complete()
    assert [(op.name, op.config) for op in loaded.ops.values()] == [(op.name, op.config) for op in job.ops.values()]


def test_damaged_structure_is_refused_and_leaves_no_job(job, rng):
    traced = nk.jit(lambda x: nk.nn.softmax(x)[1:]).job(job.tensor("x/out").spec)
    for text in (build_everything(job).to_json(), traced.to_json()):
        for _ in range(300):
            holder = stored = json.loads(text)
            while True:
                key = list(holder)[rng.integers(len(holder))] if isinstance(holder, dict) else rng.integers(len(holder))
                if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
                    break
                holder = holder[key]
            holder[key] = [None, "", -1, 1e9, [], {}, "x/out", True][rng.integers(8)]
            try:
                loaded = infer.Job.from_json(json.dumps(stored), "loaded")
                loaded.discard()
                loaded.plan()
            except nk.Error:
                assert "loaded" not in infer.jobs()
    for text, message in [("[" * 10**6, "not JSON"), ('{"format": "nkern-job/2"}', "later nkern")]:
        with pytest.raises(nk.FormatError, match=message):
            infer.Job.from_json(text)


def test_graphviz_keeps_names_as_text(job):
    build_everything(job).complete()
    source = job.to_dot()
    assert source.count(" -> ") == sum(isinstance(x, str) for op in job.ops.values() for x in op.inputs)
    assert r'label="\"<b>\\N&amp;amp;\\nsplit_0\nsplit"' in source
    if shutil.which("dot"):
        drawn = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, text=True, check=True).stdout
        assert r"&quot;&lt;b&gt;\N&amp;amp;\nsplit_0" in drawn


def test_jit_fills_a_job():
    @nk.jit
    def f(weights, x):
        with nk.scope(prefix="layer."):
            return {"y": nk.nn.softmax(x @ weights["up"])}

    specs = (
        {"up": infer.TensorSpec.create((4, 9), nk.float32, LINE, S(1))},
        infer.TensorSpec.create((2, 4), nk.float32, LINE),
    )
    job = f.job(*specs)
    assert list(job.ops) == ["weights.up", "x", "layer.matmul_0", "layer.softmax_0", "result.y"]
    assert job.op("layer.softmax_0").attributes == {"axis": -1}
    assert (job.tensor("layer.matmul_0/out").split_axis, job.outputs) == (1, ("result.y/out",))
    assert str(job.plan()) == str(f.explain(*specs))
    loaded = infer.Job.from_json(job.to_json())
    loaded.discard()
    assert loaded.to_json() == job.to_json() and len(loaded.plan(rank=2).collectives) == 2


def test_the_builder_starts_neither_mpi_nor_a_compiler():
    source = """
        import sys
        with nk.scope(nk.Placement("cpu", range(512))), nk.infer.Job("big") as job:
            x, w = job.add_op("input", shape=(1024, 8), sbp=nk.S(0)), job.add_op("variable", shape=(8, 8))
            job.train(job.add_op("sum", x.output @ w.output), nk.optim.AdamW())
        print(len(job.plan(rank=511).collectives), {"mpi4py", "numba", "llvmlite"} & sys.modules.keys())
    """
    assert script(source).stdout == "1 set()\n"


def test_a_stored_mean_that_scaled_its_pieces_now_reduces_them_first(job):
    text = (ROOT / "tests/data/job_format_1_scaled.json").read_text()
    assert '"scaled": 0' in text
    assert [step.kind for step in infer.Job.from_json(text).plan(rank=0).collectives] == ["all_reduce"]
