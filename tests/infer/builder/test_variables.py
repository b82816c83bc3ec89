"""Variables' initialisers, and their sharing among jobs."""

import functools
import threading

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import B, S, infer
from nkern.runtime.jobs import job_runs

pytestmark = pytest.mark.usefixtures("no_jobs_left")

KEY, SHAPE = nk.random.key(3), (7, 5)
X = np.sin(np.arange(35.0)).reshape(SHAPE)
INITIALISERS = {
    "number": (lambda job: 1.5, lambda normal: np.full(SHAPE, 1.5)),
    "array": (lambda job: X, lambda normal: X),
    "row": (lambda job: X[0].tolist(), lambda normal: X[[0] * 7]),
    "tensor": (lambda job: nk.asarray(X, sbp=S(1)), lambda normal: X),
    "config": (lambda job: infer.complete_config("normal", key=KEY), lambda normal: normal),
    "op": (lambda job: job.add_op("normal", key=KEY, shape=SHAPE, dtype=float).output / 4, lambda normal: normal / 4),
    "function": (lambda job: lambda shape: nk.random.normal(KEY, shape, float) / 4, lambda normal: normal / 4),
    "partial": (lambda job: functools.partial(nk.random.normal, KEY), lambda normal: normal),
    "NumPy's function": (lambda job: np.ones, lambda normal: np.ones(SHAPE)),
    "function of arrays": (lambda job: lambda shape: nk.asarray(X) * 2, lambda normal: X * 2),
}


@pytest.mark.ranks
@pytest.mark.parametrize("sbp", [B, S(0), S(1)])
@pytest.mark.parametrize("kind", INITIALISERS)
def test_an_initialiser_gives_the_same_values_on_any_layout_and_is_stored(kind, sbp):
    initialiser, expected = INITIALISERS[kind]
    job = infer.Job("first")
    w = job.add_op("variable", name="w", shape=SHAPE, dtype=float, sbp=sbp, initial=initialiser(job)).output
    job.train(nk.sum(w * w), nk.optim.SGD(0.25, 0.5))
    initial = expected(nk.random.normal(KEY, SHAPE, float).numpy())
    for each in (job, infer.Job.from_json(job.to_json(), "copy")):
        before = each.variables()["w"]
        assert_matches(each.launch().result()[each.outputs[0]], (initial**2).sum())
        assert before.sbp == (sbp,) and len(each.outputs) == 1
        assert_matches(before, initial)
        assert_matches(each.variables()["w"], initial / 2)


def test_a_random_initialiser_is_drawn_shard_by_shard_and_only_once():
    with nk.scope(nk.Placement("cpu", range(64))):
        job = infer.Job("large")
        w = job.add_op("variable", name="w", shape=(2**20, 2**10), sbp=S(0), initial=INITIALISERS["partial"][0](job))
        job.add_op("sum", w)
    assert job.plan("w.initial/out", rank=9).peak_memory < 2**32 / 16
    assert not any("w.initial" in step.ops for step in job.plan(rank=9).steps) and len(job.to_json()) < 10**5


@pytest.mark.ranks
def test_a_variable_may_start_as_a_copy_of_another():
    job = infer.Job("copies")
    w = job.add_op("variable", name="w", shape=SHAPE, dtype=float, sbp=S(0), initial=X).output
    job.add_op("variable", name="own", shape=SHAPE, dtype=float, mirrored=True, initial="w/out", trainable=False)
    job.train(nk.sum(w), nk.optim.SGD(1.0))
    job.launch().result()
    assert_matches(job.variables()["own"], X)
    assert_matches(job.variables()["w"], X - 1)


def test_a_bad_initialiser_changes_nothing():
    job = infer.Job("bad")
    x = job.add_op("input", name="x", shape=3).output
    for initial, message in [
        (x, "depends on the input 'x'"),
        (lambda shape: nk.zeros(4), "broadcast"),
        (lambda shape: "text", "must be a number"),
        (lambda: 0, "must take the variable's shape"),
        (np.ones(3) * 1j, "Cast it"),
        (infer.complete_config("exp"), "0 inputs"),
    ]:
        with pytest.raises(nk.Error, match=message):
            job.add_op("variable", name="w", shape=3, initial=initial)
        assert list(job.ops) == ["x"] and len(job._graph.values) == 1


@pytest.mark.ranks
def test_jobs_share_a_variable_by_name():
    def job_with(name, op_name="w", **attributes):
        job = infer.Job(name)
        w = job.add_op("variable", name=op_name, shape=SHAPE, dtype=float, **attributes).output
        return job, job.add_op("sum", w * w, name="loss")

    reader, _ = job_with("reader", "theirs", shared="w", sbp=S(1))
    trainer, loss = job_with("trainer", shared=True, sbp=S(0), initial=X)
    apart, _ = job_with("apart", initial=1.0)
    trainer.train(loss, nk.optim.SGD(0.25))
    futures = [job.launch() for job in (reader, trainer, reader, apart)]
    for future, expected in zip(futures, (X, X, X / 2, np.ones(SHAPE)), strict=True):
        assert_matches(future.result()["loss/out"], (expected**2).sum())
    assert reader.variables()["theirs"].sbp == (S(1),)
    reader.launch({"theirs": X * 8})
    loaded = infer.Job.from_json(trainer.to_json(), "loaded")
    loaded.launch()
    assert_matches(trainer.variables()["w"], X * 4)
    for job in (reader, trainer, loaded):
        job.discard()
    assert_matches(job_with("later", shared=True)[0].variables()["w"], X * 0)


def test_a_shared_variable_must_agree():
    infer.Job("first").add_op("variable", name="w", shape=3, shared=True)
    job = infer.Job("second")
    for attributes in ({"shape": 4}, {"shape": 3, "dtype": float}, {"shape": 3, "mirrored": True}):
        with pytest.raises(nk.JobError, match="in the job 'first'") as caught:
            job.add_op("variable", name="w", shared=True, **attributes)
        assert caught.value.kind == "variable_mismatch"
    job.add_op("variable", name="w", shape=3, shared=True)
    with pytest.raises(nk.JobError, match="already has"):
        job.add_op("variable", shape=3, shared="w")


def test_a_job_that_failed_does_not_decide_a_shared_variables_start():
    with infer.Job("reader") as reader:
        reader.add_op("variable", name="w", shape=2, shared=True)
    with pytest.raises(KeyError), infer.Job("writer") as failed:
        failed.add_op("variable", name="w", shape=2, shared=True, initial=9.0)
        raise KeyError
    with infer.Job("writer") as writer:
        writer.add_op("variable", name="w", shape=2, shared=True, initial=2.0)
    writer.discard()
    assert reader.variables()["w"].tolist() == [2, 2]


@pytest.mark.ranks
@pytest.mark.parametrize("use", [infer.Job.launch, infer.Job.variables])
def test_an_initial_value_that_comes_after_a_shared_variable_has_started_is_refused(use):
    with infer.Job("reader") as reader:
        reader.add_op("sum", reader.add_op("variable", name="w", shape=2, shared=True))
    use(reader)
    late = infer.Job("late")
    with pytest.raises(nk.JobError, match="already started as zeros, in the job 'reader'"):
        late.add_op("variable", name="w", shape=2, shared=True, initial=2.0)
    reader.launch({"w": np.float32([3, 4])})
    late.add_op("variable", name="w", shape=2, shared=True, initial=2.0)
    assert late.variables()["w"].tolist() == [3, 4]


@pytest.mark.ranks
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_job_may_grow_while_a_launch_starts_the_variable_that_it_shares(is_computed, monkeypatch):
    reader, writer = infer.Job("reader"), infer.Job("writer")
    total = reader.add_op("sum", reader.add_op("variable", name="w", shape=SHAPE, dtype=float, shared=True))
    initial = (
        writer.add_op("variable", name="u", shape=SHAPE, dtype=float, initial=X / 2).output * 2 if is_computed else X
    )
    writer.add_op("variable", name="w", shape=SHAPE, dtype=float, shared=True, sbp=S(0), initial=initial)

    def growing(function):
        def call(*arguments):
            # The main thread could add this op at any moment of the jobs' thread's work.
            if threading.current_thread() is not threading.main_thread():
                writer.add_op("input", shape=3)
            return function(*arguments)

        return call

    for name in ("plain_planner", "_initialise"):
        monkeypatch.setattr(job_runs, name, growing(getattr(job_runs, name)))
    assert_matches(reader.launch(fetch=total).result()[total.output.name], X.sum())
