"""What is particular to calls on a job's tensors: users' ops, assignment, lists and parts."""

import gc

import numpy as np
import pytest
from launch import run
from layouts import assert_matches

import nkern as nk
from nkern import S, infer

X = np.sin(np.arange(28.0)).reshape(7, 4)


@pytest.fixture
def job(no_jobs_left):
    job = infer.Job("calls")
    job.add_op("input", name="x", shape=X.shape, dtype=float, sbp=S(0))
    return job


def scaling(factors):
    @nk.op("m n -> m n, m", whole="n", gradient=lambda g, x, by: (g[0] + g[1][:, None]) * by * factors)
    def scaled(x, by=1.0):
        return x * by * np.arange(4.0), (x * by * np.arange(4.0)).sum(1)

    return scaled


@pytest.mark.ranks
def test_a_users_op_is_an_op_type_with_a_gradient(job):
    scaled = scaling(nk.arange(4.0))
    w = job.add_op("variable", name="w", shape=X.shape, dtype=float, sbp=S(0), initial=X).output
    kind = infer.op_types()["scaled"]
    assert (kind.inputs, dict(kind.defaults)) == (("x",), {"by": 1.0}) and "scaled" in list(infer.op_types())
    assert infer.infer_op(infer.complete_config("scaled", by=2), [w.spec]).outputs[1].shape == (7,)
    first, _ = scaled(w, by=2.0)
    job.train(
        nk.sum(first) + nk.sum(job.add_op("scaled", w).outputs[1]) + job.add_op(scaled, w).output[0, 0],
        nk.optim.SGD(1.0),
    )
    loaded = infer.Job.from_json(job.to_json(), "loaded")
    del scaled, kind
    gc.collect()
    for each in (job, loaded):
        each.launch().result()
        assert_matches(each.variables()["w"], X - 3 * np.arange(4.0))


def test_a_users_op_is_stored_by_its_name(job):
    x = job.tensor("x/out")

    @nk.op("... -> ...")
    def relu(x):
        return x

    relu(x)
    assert (job.op("op.relu_0").type, job.add_op("relu", x).type) == ("op.relu", "relu")
    with pytest.raises(nk.FormatError, match=r"(?s)no op type 'expit'.*define it"):
        infer.Job.from_json(job.to_json().replace('"op.relu"', '"expit"'), "loaded")
    scaling(1)(x), scaling(2)(x)
    with pytest.raises(nk.JobError, match="both named 'scaled'"):
        job.to_json()


def test_a_call_is_one_op_with_the_functions_attributes(job):
    x = job.tensor("x/out")
    best = nk.top_k(nk.cumsum(job.op("x")), 2)
    assert [(op.type, op.inputs) for op in job.ops.values()][1:] == [
        ("cumsum", ("x/out",)),
        ("top_k", ("cumsum_0/out",)),
    ]
    assert (best.values.name, best.indices.name) == ("top_k_0/out", "top_k_0/out1")
    assert job.op("top_k_0").attributes == {"k": 2, "axis": -1, "mode": "largest"}
    assert job.op("top_k_0").line.startswith("test_calls.py:")
    with pytest.raises(nk.ShapeError, match=r"(?s)matmul_0: .*test_calls\.py"):
        x @ x
    with pytest.raises(nk.JobError, match="belongs to the job"):
        x + infer.Job("other").add_op("input", shape=4).output
    job.complete()
    assert job.outputs == ("top_k_0/out", "top_k_0/out1")
    infer.find_job("other").discard()
    for call in (nk.exp, abs):
        with pytest.raises(nk.JobError, match="is complete"):
            call(x)


@pytest.mark.ranks
def test_assignment_rebinds_the_object_and_leaves_the_name(job):
    x = job.tensor("x/out")
    before, expected = x * 1, X.copy()
    for y in (x, expected):
        y[1:3] += 1
        y[y > 0.5] = 0
        y[[0, 6], 0] = np.array([8, 9])
    for view in (x[0], x.T, x.flat, nk.split(x, [2])[0]):
        with pytest.raises(nk.UnsupportedError, match="no views"):
            view[1] = 5
    found = job.launch({"x": X}, [x * 1, before, "x/out", job.op("x")]).result()
    for result, wanted in zip(found.values(), (expected, X, X), strict=True):
        assert_matches(result, wanted)


@pytest.mark.ranks
def test_calls_apply_to_each_part_and_item(job):
    own = job.add_op("to_mirrored", "x/out").output
    halves = job.add_op("split", own, sizes=(2, 2), axis=1).output
    results = [nk.concat(nk.sort(halves)[:, ::-1], 1), nk.top_k(halves, 1).indices.items[1], nk.split(own, 2, 1)[1].T]
    found = job.launch({"x": X}, results).result()
    mine = np.array_split(X, nk.world_size())[nk.rank()]
    ordered = np.sort(mine.reshape(-1, 2, 2))[..., ::-1].reshape(-1, 4)
    for x, expected in zip(results, (ordered, mine[:, 2:].argmax(1)[:, None], mine[:, 2:].T), strict=True):
        assert_matches(found[x.name], expected)


@pytest.mark.ranks
def test_a_key_that_a_step_is_folded_into_changes_with_each_launch(job):
    key, step = nk.random.key(0), job.add_op("input", name="step", shape=(), dtype=int).output
    y = nk.nn.dropout(job.tensor("x/out"), 0.5, nk.random.fold_in(key, step))
    for count in range(2):
        expected = nk.nn.dropout(nk.asarray(X), 0.5, nk.random.fold_in(key, count)).numpy()
        assert_matches(job.launch({"x": X, "step": count}).result()[y.name], expected)


@pytest.mark.ranks
def test_a_tensor_that_only_some_ranks_hold_becomes_a_constant(job):
    with nk.scope(nk.Placement("cpu", [nk.world_size() - 1])):
        w = job.add_op("variable", shape=4, dtype=float, initial=lambda _: nk.asarray(X[0]) * 2).output
        y = job.tensor("x/out") * w + nk.arange(4.0)
    found = infer.Job.from_json(job.to_json(), "loaded").launch({"x": X}).result()[y.name]
    assert_matches(found.to(nk.Placement("cpu")), X * X[0] * 2 + np.arange(4))


def test_a_mirrored_tensor_has_no_length(job):
    own = job.add_op("to_mirrored", "x/out").output
    for call in (len, list):
        with pytest.raises(TypeError, match="lengths may differ"):
            call(own)


@pytest.mark.ranks
def test_mixed_precision_adds_casts(job):
    w = job.add_op("variable", name="w", shape=X.shape, sbp=S(0), initial=X)
    squared = nk.mixed_precision(nk.square, nk.float16)(w)
    assert (job.op("square_0").output.dtype, squared.dtype) == (nk.float16, nk.float32)
    job.train(squared.sum(), nk.optim.SGD(0.25))
    job.launch().result()
    np.testing.assert_allclose(job.variables()["w"].numpy(), X - X.astype("float16") / 2, rtol=1e-6)


def test_a_fresh_process_imports_scipy_only_for_a_job_that_needs_it(job):
    special = pytest.importorskip("scipy.special")
    total = nk.special.gammaln(abs(job.tensor("x/out"))).sum()
    script = f"""
import sys, numpy, nkern as nk
nk.nn.relu(nk.infer.Job("first").add_op("input", shape=3).output + 1)
assert not {{"scipy", "ml_dtypes"}} & sys.modules.keys()
loaded = nk.infer.Job.from_json({job.to_json()!r})
print(float(loaded.launch({{"x": numpy.full((7, 4), 5.0)}}).result()[{total.name!r}]))
"""
    assert float(run(["-c", script]).stdout) == pytest.approx(28 * special.gammaln(5))


def accumulated(x, table):
    total = table[:1] * 1
    total += x[:1]
    return total


NUMPY_CALLS = [
    lambda x, _: np.add.reduce(x),
    lambda x, _: np.add.accumulate(x, axis=1),
    lambda x, _: np.multiply.outer(x[0], x[1]),
    lambda x, _: np.fabs(x) + np.rint(x),
    lambda x, _: np.sum(a=x, axis=0, out=None),
    lambda x, _: np.clip(x, a_min=0, a_max=1),
    lambda x, _: np.flipud(x) + np.fliplr(x),
    lambda x, _: np.rot90(x),
    lambda x, _: np.rollaxis(x, 1),
    lambda x, _: np.atleast_3d(x),
    lambda x, _: np.hsplit(x, 2)[1],
    lambda x, table: table[x.argmax(0)],
    accumulated,
]


@pytest.mark.ranks(3)
def test_numpy_and_ordinary_tensors_take_a_jobs_tensors(job):
    x = job.add_op("input", name="given", shape=X.shape, dtype=float, sbp=nk.S(0)).output
    results = [call(x, nk.asarray(2 * X)) for call in NUMPY_CALLS]
    for refused in (
        np.modf,
        np.packbits,
        lambda x: np.add(x, x, dtype="float32"),
        lambda x: np.add(X, x, out=X.copy()),
    ):
        with pytest.raises(nk.Error, match=r"cannot be traced|no op type"):
            refused(x)
    found = job.launch({"given": X}, results).result()
    for call, result in zip(NUMPY_CALLS, results, strict=True):
        assert_matches(found[result.name], call(X, 2 * X))


def test_a_traced_job_is_fed_a_key_and_an_integer_for_a_float():
    draw = nk.jit(lambda key, scale: scale * nk.random.normal(key, (3,)))
    found = draw.job(nk.random.key(0), 2.0).launch({"key.0": nk.random.key(9), "scale": 5}).result()
    assert_matches(found["result/out"], draw(nk.random.key(9), 5.0).numpy())
