"""Launching built jobs on real ranks."""

import threading

import numpy as np
import pytest
from launch import script
from layouts import assert_matches

import nkern as nk
from nkern import B, P, S, infer

X, W = np.sin(np.arange(28.0)).reshape(7, 4), np.cos(np.arange(20.0)).reshape(4, 5)
LABELS = np.arange(7) % 5


@pytest.fixture
def job():
    job = infer.Job("test")
    job.add_op("input", name="x", shape=X.shape, dtype=float, sbp=S(0))
    yield job
    job.discard()


@pytest.mark.ranks
@pytest.mark.parametrize("mirrors", [False, True])
def test_training_watchers_and_variables(mirrors, job, target):
    x, w = job.tensor("x/out"), job.add_op("variable", name="w", shape=W.shape, dtype=float, sbp=B if mirrors else S(1))
    if mirrors:
        parts = job.add_op("matmul", [job.add_op("to_mirrored", each) for each in (x, w)])
        logits = job.add_op("to_global", parts, sbp=S(0))
    else:
        logits = x @ w.output
    labels, seen = job.add_op("input", name="labels", shape=7, dtype=int, sbp=S(0)), []
    job.train(job.add_op("cross_entropy", [logits, labels], name="loss"), nk.optim.SGD(9.0, 0.5), 0.25, loss_scale=64)
    job.watch(logits, lambda y: seen.append(y.numpy()))
    job.watch(logits, lambda g: seen.append(g.numpy()), gradient=True)
    feeds = {"x": X, "labels": nk.asarray(LABELS)}
    futures = [job.launch({**feeds, "w": W}), job.launch(feeds, ["loss/out", "w.gradient/out"], learning_rate=0.5)]
    variables, weights, velocity = job.variables(), W, 0
    for step, (future, rate) in enumerate(zip(futures, (0.25, 0.5), strict=True)):
        chances = np.exp(X @ weights) / np.exp(X @ weights).sum(1, keepdims=True)
        assert_matches(future.result()["loss/out"], -np.log(chances[range(7), LABELS]).mean())
        assert_matches(seen[2 * step], X @ weights)
        assert_matches(seen[2 * step + 1], g := (chances - np.eye(5)[LABELS]) / 7)
        velocity = 0.5 * velocity + X.T @ g
        weights = weights - rate * velocity
    assert_matches(futures[1].result()["w.gradient/out"], X.T @ g)
    with pytest.raises(IndexError, match=r"(?s)out of range.*test_launching"):
        job.launch({**feeds, "labels": LABELS + 9}).result()
    job.launch(feeds, []).result()
    assert_matches(variables["w"], weights)
    assert_matches(variables["w.velocity"], velocity)


@pytest.mark.ranks
def test_mirrored_tensors_hold_each_rank_its_own(job):
    own = job.add_op("input", name="own", shape=2, dtype=int, mirrored=True)
    rows = job.add_op("sum", job.add_op("to_mirrored", "x/out"), axis=0, name="rows")
    joined = [job.add_op("to_global", own, sbp=sbp).output.name for sbp in (S(0), P, P("max"), B)]
    halves = job.add_op("split", rows, sizes=(1, 3), name="halves")
    found, size = job.launch({"x": X, "own": [nk.rank(), 1]}, [*joined, halves]).result(), nk.world_size()
    expected = [[n for rank in range(size) for n in (rank, 1)], [sum(range(size)), size], [size - 1, 1], [0, 1]]
    assert [found[name].numpy().tolist() for name in joined] == expected
    assert_matches(found["halves/out"][1], np.array_split(X, size)[nk.rank()].sum(0)[1:])


@pytest.mark.ranks
def test_a_launch_does_not_block_and_copies_its_feeds(job):
    go, x = threading.Event(), X.copy()
    job.watch(job.add_op("sum", "x/out", name="total"), lambda _: go.wait(60))
    futures = [job.launch({"x": x}) for _ in range(2)]
    x[...] = 0
    assert float(nk.sum(nk.ones(9, sbp=S(0)))) == 9
    assert not futures[0].done() and not futures[1].cancel()
    go.set()
    infer.current_environment().stop()
    assert futures[1].done() and not any(t.name.startswith("nkern-jobs") for t in threading.enumerate())
    assert_matches(futures[1].result()["total/out"], X.sum())


@pytest.mark.ranks
def test_a_traced_job_runs_as_its_function_does():
    offset = nk.asarray(W[0], sbp=P)
    offset + 1

    @nk.jit
    def f(x, w, rate, at):
        x[at] = 0
        return nk.tanh(x @ w) * rate + offset

    job = f.job(nk.asarray(X, sbp=S(1)), np.asfortranarray(W), 2.0, 0)
    found, x = job.launch({"rate": 3.0, "at": 2}).result(), X * (np.arange(7) != 2)[:, None]
    assert_matches(found["result/out"], np.tanh(x @ W) * 3 + W[0])
    assert_matches(found["x.assigned/out"], x)


@pytest.mark.ranks
def test_a_stored_job_resumes_and_can_be_evaluated(job):
    w = job.add_op("variable", name="w", shape=4, dtype=float, initial=1, mirrored=True).output
    y = job.add_op("to_global", job.add_op("to_mirrored", "x/out").output * w, sbp=S(0), name="y").output
    job.train(job.add_op("sum", (y > 0) * y * y + (y == 0), name="w.mean"), nk.optim.AdamW(0.1))
    for _ in range(3):
        job.launch({"x": X})
    before, copy = job.variables(), infer.Job.from_json(job.to_json(), "copy")
    copy.discard()
    job.launch({"x": X}, y, train=False).result()
    assert before["train.step"] == job.variables()["train.step"] == 3
    copy.launch({"x": X, **before}), job.launch({"x": X})
    assert_matches(copy.variables()["w"], job.variables()["w"].numpy(), 0)
    assert not np.allclose(before["w"].numpy(), copy.variables()["w"].numpy())


def test_bad_feeds_raise_at_once_and_failures_reach_the_future(job):
    job.add_op("input", name="small", shape=(), dtype=nk.int8)
    job.watch("x/out", lambda _: job.launch({"x": X}).result())
    for feeds, message in [
        ({}, "not fed"),
        ({"x": X, "y": X}, "not an input"),
        ({"x": X.T}, "shape"),
        ({"x": X, "small": 1.5}, "fed float64"),
        ({"x": X, "small": 300}, "does not fit"),
        ([X], "dict"),
    ]:
        with pytest.raises(nk.Error, match=message):
            job.launch(feeds, ["small/out"] if "small" in str(feeds) else [])
    job.watch("x/out", lambda _: infer.current_environment().stop())
    assert job.launch({"x": X}).exception().kind == "deadlock"


@pytest.mark.parametrize("ranks", [None, 3])
def test_closing(ranks):
    source = """
        with nk.infer.Job("job") as job:
            job.add_op("watch", job.add_op("sum", job.add_op("constant", shape=7, value=2, sbp=nk.S(0))))
        future = job.launch()
        nk.infer.current_environment().close()
        assert future.done() and not future.exception() and not nk.infer.jobs()
        for call in (job.launch, nk.comm.world):
            try:
                call()
            except nk.Error as error:
                assert "closed" in str(error)
            else:
                raise SystemExit(1)
        nk.infer.current_environment().close()
    """
    assert script(source, ranks, timeout=60).stdout == "watch sum_0/out: 14.0\n"


@pytest.mark.ranks
def test_a_traced_job_may_hold_a_split_constant():
    job = nk.jit(lambda x: nk.sum(x * nk.asarray(X, sbp=S(0)), axis=0).to(sbp=B)).job(nk.asarray(X, sbp=S(0)))
    assert_matches(job.launch().result()["result/out"], (X * X).sum(0))
