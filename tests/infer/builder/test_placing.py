"""Where a job's ops run: the scope's placement, mirrored parts of any shape, and memory types."""

import copy
import math

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import B, S, infer

pytestmark = pytest.mark.usefixtures("no_jobs_left")

X, W = np.sin(np.arange(28.0)).reshape(7, 4), np.cos(np.arange(8.0)).reshape(4, 2)
GPUS = nk.Placement("cuda", range(2))


@pytest.mark.ranks
def test_a_scope_places_every_op():
    first, last = nk.Placement("cpu", [0]), nk.Placement("cpu", range(nk.world_size() // 2, nk.world_size()))
    job = infer.Job("stages")
    x = job.add_op("input", name="x", shape=X.shape, dtype=float, sbp=S(0)).output
    with nk.scope(first):
        w = job.add_op("variable", name="w", shape=W.shape, dtype=float, initial=W).output
        hidden = nk.tanh(x) @ w
    with nk.scope(last), nk.scope(prefix="last."):
        ops = [job.add_op("square", hidden), job.add_op("zeros_like", hidden), job.add_op("to", x, sbp=B)]
        loss = (ops[0].output + ops[1].output).sum()
        assert job.add_op("exp", x, placement=first).placement is first
    assert hidden.placement is first and {op.placement for op in ops} == {loss.placement} == {last}
    with nk.scope(prefix="anywhere."):
        assert (-loss).placement is last
    job.train(loss, nk.optim.SGD(0.5))
    with nk.scope(first):
        loaded = infer.Job.from_json(job.to_json(), "loaded")
    assert loaded.to_json().replace("loaded", "stages") == job.to_json()
    found = loaded.launch({"x": X}, [loss.name, "w.gradient/out"]).result()
    y = np.tanh(X) @ W
    assert_matches(found[loss.name].to(nk.Placement("cpu")), (y**2).sum())
    assert_matches(found["w.gradient/out"].to(nk.Placement("cpu")), 2 * np.tanh(X).T @ y)


def test_a_scope_moves_parts_to_as_many_ranks_and_never_a_marked_tensor():
    job, here, there = infer.Job("parts"), nk.Placement("cpu", [0, 1]), nk.Placement("cpu", [2, 3])
    own = job.add_op("input", shape=3, placement=here, mirrored=True).output
    marked = nk.disable_boxing(job.add_op("input", shape=3, placement=here).output)
    with nk.scope(there):
        assert [x.placement.ranks for x in nk.exp(own).parts] == [(2,), (3,)]
        assert nk.exp(marked).placement is here
    with nk.scope(nk.Placement("cpu", range(3))):
        assert nk.exp(own).placement is here
    with pytest.raises(nk.BoxingError):
        job.add_op("exp", marked, placement=there)


@pytest.mark.ranks
def test_a_mirrored_input_takes_any_shape_within_its_bound():
    size, seen = nk.world_size(), []
    job = infer.Job("ragged")
    x = job.add_op("input", name="x", shape=(7, 4), dtype=float, mirrored=True).output
    target = job.add_op("input", name="target", shape=(7, 2), dtype=float, mirrored=True).output
    w = job.add_op("variable", name="w", shape=W.shape, dtype=float, initial=W).output
    y = job.add_op("matmul", [x, job.add_op("to_mirrored", w)], name="y").output
    loss = job.add_op("mean", job.add_op("to_global", (y - target) ** 2, sbp=S(0)), name="loss")
    job.train(loss, nk.optim.SGD(0.5, 0.5))
    job.watch(y, lambda g: seen.append(g.shape), gradient=True)
    weights, velocity = W, 0
    for rows in ([7] * size, [(3 + 2 * rank) % 7 for rank in range(size)], [1, *[0] * (size - 1)], [7] * size):
        own, joined = X[: rows[nk.rank()]], np.concatenate([X[:count] for count in rows])
        found = job.launch({"x": own, "target": own[:, :2]}, [loss, y]).result()
        error = joined @ weights - joined[:, :2]
        assert_matches(found["loss/out"], (error**2).mean())
        assert_matches(found["y/out"], own @ weights)
        assert seen.pop() == (len(own), 2)
        velocity = velocity / 2 + 2 * joined.T @ error / error.size
        weights = weights - velocity / 2
    assert_matches(job.launch({"x": X[:2]}, y, train=False).result()["y/out"], X[:2] @ weights)
    assert job.variables()["train.step"] == 4 and y.shape == (7, 2)
    for too_large in (np.ones((8, 4)), np.ones(4)):
        with pytest.raises(nk.ShapeError, match="bound"):
            job.launch({"x": too_large, "target": X[:, :2]})
    # Every rank learns that the last one's parts do not fit each other.
    last_rows = 2 if nk.rank() == size - 1 else 3
    with pytest.raises(nk.ShapeError, match="broadcast"):
        job.launch({"x": X[:3], "target": X[:last_rows, :2]}).result()


@pytest.mark.ranks
def test_parts_that_are_never_joined_need_no_word_between_the_ranks(monkeypatch):
    with infer.Job("apart") as job:
        x = job.add_op("input", name="x", shape=(9, 9), dtype=float, mirrored=True).output
        job.add_op("mean", x[1:], name="y", axis=0)
    monkeypatch.delattr("nkern.comm.keyspace.KeySpace.call")
    own = X[: 2 + nk.rank(), : 1 + nk.rank() % 4]
    assert_matches(job.launch({"x": own}).result()["y/out"], own[1:].mean(0))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("source", ["input", "variable"])
def test_a_feed_that_one_rank_refuses_fails_that_launch_on_all(source):
    size = nk.world_size()
    with infer.Job("refused") as job:
        x = job.add_op(source, name="x", shape=(7, 4), dtype=float, mirrored=True)
        job.add_op("sum", job.add_op("to_global", x, sbp=S(0)), name="total")
    for step, bad in enumerate([np.ones((8, 4)), np.ones((7, 4), complex), "text"]):
        with pytest.raises(nk.Error, match=r"'x' was fed|not an array of numbers|dtype <U4"):
            job.launch({"x": bad if nk.rank() == size - 1 else X}).result(timeout=60)
        future = job.launch({"x": X + step})
        # The user's own collectives are apart from the launches'.
        assert nk.comm.world().all_reduce(np.ones(1)) == size
        assert_matches(future.result(timeout=60)["total/out"], size * (X + step).sum())


def test_no_op_is_given_a_bound_in_place_of_a_size():
    job = infer.Job("bounded")
    x = job.add_op("input", name="x", shape=(7, 4), dtype=float, mirrored=True).output
    joined = job.add_op("to_global", x, sbp=S(0)).output * 2
    for count in (len, np.size, list, lambda x: x.size, lambda x: x.nbytes):
        for tensor in (x, joined):
            with pytest.raises(nk.Error, match="count with ops"):
                count(tensor)
    assert joined.sum().size == 1
    stacked = nk.stack(nk.unstack(x))
    job.complete()
    assert x.size == 28
    with pytest.raises(nk.ShapeError, match="7 results, but would have 3"):
        job.launch({"x": X[:3]}, stacked).result()


TAKING_THE_ROWS = {
    "index": lambda x: x.sum() / x.shape[0],
    "negative index": lambda x: x.sum() / x.shape[-2],
    "slice": lambda x: x.sum() / math.prod(x.shape[:1]),
    "product": lambda x: x.sum() / math.prod(x.shape),
    "unpacked": lambda x: x.sum() / max(*x.shape),
    "NumPy's": lambda x: x.sum() / np.shape(x)[0],
    "array": lambda x: x.sum() + np.ones(x.shape).sum(),
    "creation": lambda x: x.sum() + nk.ones(x.shape).sum(),
    "attribute": lambda x: nk.broadcast_to(x.sum(), x.shape).sum(),
    "joined": lambda x: x.sum() / ((1,) + x.shape)[1] / (x.shape + (1,))[2],  # noqa: RUF005
    "repeated": lambda x: x.sum() / (x.shape * 2)[0],
    "copied": lambda x: x.sum() / copy.copy(x.shape)[0],
    "of an unused tensor": lambda x: x.sum() / x.T.shape[1],
}


@pytest.mark.ranks
@pytest.mark.parametrize("form", TAKING_THE_ROWS)
def test_a_feed_may_not_change_an_extent_that_was_taken_from_a_shape(form):
    f, size = TAKING_THE_ROWS[form], nk.world_size()
    job = infer.Job("counted")
    x = job.add_op("input", name="x", shape=(7, 4), dtype=float, mirrored=True)
    y = f(job.add_op("to_global", x, sbp=S(0)).output).name
    for each in (job, infer.Job.from_json(job.to_json(), "loaded")):
        with pytest.raises(nk.ShapeError, match=r"\.py:\d+ took the extent"):
            each.launch({"x": X[:3] if nk.rank() == size - 1 else X}, y).result(timeout=60)
        assert_matches(each.launch({"x": X}, y).result()[y], f(np.concatenate([X] * size)))


@pytest.mark.ranks
def test_only_the_extents_that_were_taken_are_fixed():
    with infer.Job("columns") as job:
        x = job.add_op("input", name="x", shape=(7, 4), dtype=float, mirrored=True).output
        assert x.shape == (7, 4) and str(x.shape) == "(7, 4)" and np.ndim(x) == 2
        assert job.to_json() and job.to_dot()
        _, y = nk.scan(lambda carry, row: (carry, row.sum() / row.shape[0] + x.spec.shape[0]), 0.0, x)
    assert x.shape[0] == 7
    own = X[: 1 + nk.rank()]
    assert_matches(job.launch({"x": own}, y).result()[y.name], own.mean(1) + 7)
    with pytest.raises(nk.ShapeError, match="It was 4, and this feed makes it 2"):
        job.launch({"x": own[:, :2]}, y).result()


def test_a_pin_must_name_a_tensor():
    job = infer.Job("pins")
    x = job.add_op("input", name="x", shape=4, placement=nk.Placement("cuda", [0]))
    for pins in ({"host_inputs": 1}, {"host_inputs": -1}, {"host_outputs": 1}):
        with pytest.raises(nk.ArgumentError, match="position"):
            job.add_op("subtract", [np.ones(4), x], **pins)
    assert list(job.ops) == ["x"]


def copies(job, fetch):
    return [step.kind for step in job.plan(fetch, rank=0, train=False).copies]


def test_some_inputs_and_outputs_may_be_pinned_to_the_host():
    job = infer.Job("pinned")
    with nk.scope(GPUS):
        x, y = (job.add_op("input", shape=(4, 4), sbp=S(0)).output for _ in range(2))
        kept = job.add_op("input", shape=(4, 4), sbp=S(0), host_outputs=[0]).output
        some = job.add_op("add", [x, kept], host_inputs=[1])
        staged = job.add_op("add", [x, y], host_inputs=[1])
        every = job.add_op("add", [kept, kept], host_inputs=[0, 1], host_outputs=[0])
        best = job.add_op("top_k", x, k=1, host_outputs=[1])
        joined = job.add_op("concat", job.add_op("make_list", [x, y]), host_inputs=[0])
    assert some.memory_types == staged.memory_types == (("device", "host"), ("device",))
    assert joined.memory_types.inputs == ("host", "device")
    assert [op.placement.device for op in (some, staged, every)] == ["cuda", "cuda", "cpu"]
    assert [(z.placement, z.memory_type) for z in best.outputs] == [(GPUS, "device"), (GPUS, "host")]
    assert [copies(job, op) for op in (some, staged, every)] == [["to_device"], ["to_host", "to_device"], []]


@nk.op("n, k -> n", whole="k", host="table")
def looked_up(x, table):
    return x * table[0]


def test_every_op_has_memory_types():
    def f(x, table):
        return nk.exp(looked_up(x, table) * np.ones(4)).to("cpu")

    specs = [infer.TensorSpec.create(4, "float32", GPUS)] * 2
    traced = nk.jit(f).job(*specs)
    assert traced.op("looked_up_0").memory_types == (("device", "host"), ("device",))
    assert traced.op("exp_0").memory_types == (("device",), ("device",))
    assert traced.op("multiply_0").memory_types == (("host", "device"), ("device",))
    assert traced.op("to_0").memory_types == (("device",), ("host",))
    with nk.scope(GPUS), infer.Job("built") as job:
        w = job.add_op("variable", shape=4, sbp=S(0)).output
        assert job.add_op(looked_up, [w, w]).memory_types == traced.op("looked_up_0").memory_types
        job.train(job.add_op("sum", w), nk.optim.AdamW())
    for op in (*traced.ops.values(), *job.ops.values()):
        names = [x for x in op.inputs if isinstance(x, str)]
        assert list(map(len, op.memory_types)) == [len(names), len(op.outputs)]


@pytest.mark.ranks
def test_a_mesh():
    size = nk.world_size()
    mesh = nk.Placement("cpu", np.arange(size).reshape(-1, 2 if size % 2 == 0 else 1))
    key = nk.random.key(0)
    with nk.scope(mesh), infer.Job("mesh") as job:
        own = job.add_op("input", name="own", shape=(7, 4), dtype=float, mirrored=True)
        initial = infer.complete_config("normal", key=key)
        w = job.add_op("variable", name="w", shape=(4, 3), dtype=float, sbp=(B, S(1)), initial=initial).output
        y = job.add_op("to_global", own, sbp=(S(0), S(0))).output @ w
    joined = np.concatenate([X[: 1 + rank] for rank in range(size)])
    found = job.launch({"own": X[: 1 + nk.rank()]}).result()[y.name]
    assert_matches(found, joined @ nk.random.normal(key, (4, 3), float).numpy())
