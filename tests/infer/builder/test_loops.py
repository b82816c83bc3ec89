"""Scans of a job's tensors, and stored jobs that have loops or micro-batches."""

import json

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import S, infer

pytestmark = pytest.mark.usefixtures("no_jobs_left")

XS, W = np.sin(np.arange(105.0)).reshape(5, 7, 3), np.cos(np.arange(9.0)).reshape(3, 3) / 2


def recurrent(xp, scan, w, xs, frozen=None):
    """A loss with a nested scan, a number as a carry, a tree, and a use of `w` through which no gradient passes."""

    def step(carry, x):
        h, _ = scan(lambda h, _: (xp.tanh(h @ w + x), None), carry["h"], None, 2)
        return {"h": h, "total": carry["total"] + xp.sum(h * frozen[0])}, xp.cumsum(h, 0)

    carry, ys = scan(step, {"h": np.zeros(xs.shape[1:]), "total": 0}, xs)
    return carry["total"] + xp.sum(ys * ys)


def plain_scan(f, carry, xs, length=None):
    ys = []
    for x in [None] * length if xs is None else xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, None if xs is None else np.stack(ys)


def plain_loss(w, xs=XS):
    return recurrent(np, plain_scan, w, xs, W)


def plain_gradient():
    steps = 1e-6 * np.eye(W.size).reshape(-1, *W.shape)
    return np.array([(plain_loss(W + step) - plain_loss(W - step)) / 2e-6 for step in steps]).reshape(W.shape)


def reloaded(job):
    copy = infer.Job.from_json(job.to_json(), "loaded")
    assert json.loads(copy.to_json())["ops"] == json.loads(job.to_json())["ops"]
    return copy


@pytest.mark.ranks
def test_a_job_trains_through_a_scan_and_does_after_loading():
    with infer.Job("recurrent") as job:
        xs = job.add_op("input", name="xs", shape=XS.shape, dtype=float, sbp=S(1)).output
        w = job.add_op("variable", name="w", shape=W.shape, dtype=float, initial=W).output
        loss = recurrent(nk, nk.scan, w, xs, nk.stop_gradient(w))
        job.train(loss, nk.optim.SGD(1.0))
    assert job.outputs == (loss.name,) and sum(op.type == "scan" for op in job.ops.values()) == 2
    for each in (job, reloaded(job)):
        assert_matches(each.launch({"xs": XS}).result()[loss.name], plain_loss(W))
        assert_matches(each.variables()["w"], W - plain_gradient(), 1e-6)


@pytest.mark.ranks
def test_each_rank_scans_as_many_rows_as_it_feeds():
    job = infer.Job("ragged")
    xs = job.add_op("input", name="xs", shape=(5, 3), dtype="float32", mirrored=True).output
    total, running = nk.scan(lambda total, x: (total + x.sum(), (total, 1)), 0, xs, reverse=True)
    own = XS[: 1 + nk.rank(), 0].astype("float32")
    found = job.launch({"xs": own}, [total, *running]).result()
    assert_matches(found[total.name], own.sum())
    assert_matches(found[running[0].name], own.sum(1)[::-1].cumsum()[::-1] - own.sum(1))
    assert_matches(found[running[1].name], np.ones(len(own), int))


def test_a_steps_tensors_stay_inside_and_a_failure_changes_nothing():
    job, seen = infer.Job("mistakes"), []
    xs = job.add_op("input", name="xs", shape=(5, 3)).output
    for f, message in [
        (lambda carry, x: (nk.concat([carry, x]), None), "comes back with shape"),
        (lambda carry, x: (carry.astype(int), None), "comes back as"),
        (lambda carry, x: carry, "not a pair"),
    ]:
        with pytest.raises(nk.Error, match=message):
            nk.scan(f, np.zeros(3, "float32"), xs)
        assert list(job.ops) == ["xs"]
    nk.scan(lambda carry, x: (seen.append(x * 2) or carry, None), xs[0], xs)
    with pytest.raises(nk.JobError, match="undone"):
        seen[0] + 1
    leaked = seen[-1] + 1
    with pytest.raises(nk.JobError, match="only inside a step") as caught:
        job.launch({"xs": np.ones((5, 3))}, leaked)
    assert caught.value.kind == "inside_loop" and job.outputs == ("scan_0/out",)


def traced_loops(xs):
    def loss(w, xs):
        def step(h, x):
            h, _ = nk.scan(lambda h, _: (nk.tanh(h @ w + x), None), h, None, 2)
            return h, nk.sum(h * h)

        return nk.sum(nk.scan(step, nk.zeros_like(xs[0]), xs)[1])

    return nk.jit(nk.value_and_grad(loss)), (nk.asarray(W), xs)


def traced_parts(xs):
    mean = nk.micro_batched(lambda w, x: nk.mean(nk.tanh(x @ w) ** 2), 3)
    return nk.jit(nk.value_and_grad(mean)), (nk.asarray(W), xs[0])


@pytest.mark.ranks
@pytest.mark.parametrize("make", [traced_loops, traced_parts])
def test_a_traced_job_is_stored_with_its_regions(make):
    function, arguments = make(nk.asarray(XS, sbp=S(1)))
    job = function.job(*arguments)
    feeds = dict(zip([op.name for op in job.ops.values() if op.type == "input"], arguments, strict=True))
    for found in (job.launch().result(), reloaded(job).launch(feeds).result()):
        for x, expected in zip(found.values(), function(*arguments), strict=True):
            assert_matches(x, expected.numpy())


def test_damaged_regions_are_refused(rng):
    function, arguments = traced_loops(nk.asarray(XS))
    text = function.job(*arguments).to_json()
    for _ in range(40):
        stored = json.loads(text)
        loops = [x for op in stored["ops"] for x in op["primitives"] if "regions" in x]
        loop = loops[rng.integers(len(loops))]
        part = loop["regions"][0][rng.choice([0, 2])]
        damage = rng.integers(4)
        if damage == 0:
            del loop["regions"]
        elif damage == 1:
            del part[rng.integers(len(part))]
        else:
            part[rng.integers(len(part))] = ["w", 99] if damage == 2 else None
        with pytest.raises(nk.FormatError):
            infer.Job.from_json(json.dumps(stored), "loaded")


@pytest.mark.ranks
def test_a_scan_runs_on_the_scopes_placement_whatever_the_layout_of_its_rows():
    job, later = infer.Job("placed"), nk.Placement("cpu", range(nk.world_size() // 2, nk.world_size()))
    xs = job.add_op("input", name="xs", shape=XS.shape, dtype=float, sbp=S(0)).output
    with nk.scope(later):
        total, running = nk.scan(lambda total, x: (total + x, total + x), xs[0], xs)
    found = job.launch({"xs": XS}, running.to(xs.placement)).result()
    assert total.placement is later
    assert_matches(*found.values(), XS[0] + XS.cumsum(0))
