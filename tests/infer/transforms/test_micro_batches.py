"""`micro_batched`: its means and gradients beside NumPy's, the order of a pipeline, and its errors."""

import numpy as np
import pytest
from layouts import DEVICE, EAGER_TO_SPLIT, as_run, assert_matches, passes_of

import nkern as nk
from nkern import B, S
from nkern.infer import TensorSpec


def loss(ws, x, counted):
    """The first weight is used again at the end."""
    for w in ws:
        x = nk.tanh(x @ w)
    return nk.sum(nk.where(counted, nk.sum(x @ ws[0].T, axis=1), 0)) / nk.maximum(nk.sum(counted), 1)


def by_hand(ws, x, counted):
    xs = [x]
    for w in ws:
        xs.append(np.tanh(xs[-1] @ w))
    g = counted[:, None] / counted.sum() * np.ones(x.shape)
    value, tied, g, grads = np.sum(xs[-1] @ ws[0].T * g), g.T @ xs[-1], g @ ws[0], []
    for w, before, after in reversed(list(zip(ws, xs, xs[1:], strict=False))):
        grads.insert(0, before.T @ (g := g * (1 - after**2)))
        g = g @ w.T
    return value, [grads[0] + tied, *grads[1:]], g


@pytest.mark.ranks
@pytest.mark.parametrize("seed", range(6))
def test_any_stages_give_the_whole_batchs_gradient(seed):
    rng, size = np.random.default_rng([seed, nk.world_size()]), nk.world_size()
    rows, count = int(rng.integers(1, 10)), int(rng.integers(1, 5))
    ws, x, counted = list(rng.normal(size=(3, 4, 4))), rng.normal(size=(rows, 4)), rng.random(rows) < 0.5
    counted[0] = True

    def somewhere(array):
        """The placements overlap, nest and repeat."""
        ranks = rng.permutation(size)[: rng.integers(1, size + 1)]
        return nk.asarray(array, placement=nk.Placement("cpu", ranks), sbp=[B, S(0), S(-1)][rng.integers(3)])

    tensors = list(map(somewhere, ws)), somewhere(x), counted if seed % 2 else somewhere(counted)
    mean = nk.micro_batched(loss, count, weight=lambda ws, x, counted: nk.sum(counted))
    value, (grads, for_x) = nk.value_and_grad(mean, (0, 1))(*tensors)
    expected, everywhere = by_hand(ws, x, counted), nk.Placement("cpu")
    for found, wanted in zip([value, *grads, for_x], [expected[0], *expected[1], expected[2]], strict=True):
        assert_matches(found.to(everywhere, B), wanted)
    assert [g.spec for g in grads] == [w.spec for w in tensors[0]]


def test_rows_weigh_by_default_and_results_may_be_trees():
    def f(x, scale, table, *, y):
        return nk.mean(x * y) * scale, {"columns": nk.mean(x, axis=0) + nk.sum(table)}

    x, mean = np.arange(14.0).reshape(7, 2), nk.micro_batched(f, 3, batch=("x", "y"))
    value, aux = mean(x, 2.0, np.ones(5), y=nk.asarray(x))
    assert_matches(value, 2 * np.mean(x * x))
    assert_matches(aux["columns"], x.mean(0) + 5)
    # The outer gradient waits for every forward pass here.
    assert_matches(nk.jit(nk.grad(lambda x: mean(x, 1.0, x, y=x)[0] ** 2))(x), 4 * np.mean(x * x) * x / 14)


def test_keywords_may_come_in_any_order_and_weights_in_any_dtype():
    w, x = np.arange(4.0), np.arange(8.0).reshape(4, 2)
    for weight in (None, lambda w, x: np.int64(3), lambda w, x: nk.full((), 60000, nk.float16)):
        assert_matches(nk.micro_batched(lambda w, x: nk.sum(w) * nk.mean(x), 2, weight=weight)(x=x, w=w), 21.0)


def test_a_part_that_has_no_tokens_adds_nothing():
    logits, targets = np.random.default_rng(0).normal(size=(4, 5)), np.array([1, -100, 3, -100])
    mean = nk.micro_batched(nk.nn.cross_entropy, 2, batch=(0, 1), weight=lambda _, y: nk.sum(y >= 0))
    pairs = zip(
        nk.value_and_grad(mean)(logits, targets), nk.value_and_grad(nk.nn.cross_entropy)(logits, targets), strict=True
    )
    for found, expected in pairs:
        assert_matches(found, expected.numpy())


@pytest.mark.parametrize("shape", [(7, 3, 5), (21, 5), (7, 2000, 3)])
def test_draws_are_those_of_the_whole_batch(shape):
    def f(key, x):
        flat = x.reshape(-1, *shape[1:])
        return nk.sum(nk.nn.dropout(flat, 0.5, key) * nk.random.normal(key, flat.shape, nk.float64)) / x.shape[0]

    x, key = np.ones(shape).reshape(7, -1), nk.random.key(1)
    assert_matches(nk.grad(nk.micro_batched(f, 3), 1)(key, x), nk.grad(f, 1)(key, x).numpy())


def test_draws_differ_between_parts_when_the_batch_is_not_their_first_axis():
    mean = nk.micro_batched(lambda key, x: nk.sum(nk.nn.dropout(x.T, 0.5, key)), 2)
    kept = nk.grad(mean, 1)(nk.random.key(0), np.ones((4, 101))).numpy()
    assert len({row.tobytes() for row in kept}) == 4


def pipeline(stages, count, rank):
    ws = [TensorSpec.create((256, 256), nk.float32, nk.Placement("cpu", [stage])) for stage in range(stages)]
    x = TensorSpec.create((count * 1024, 256), nk.float32, nk.Placement("cpu", range(stages)))
    counted = TensorSpec.create(count * 1024, nk.bool, x.placement)
    mean = nk.micro_batched(loss, count, weight=lambda ws, x, counted: nk.sum(counted))
    return nk.grad(mean).job(ws, x, counted).plan(rank=rank)


@pytest.mark.parametrize("rank", range(4))
def test_each_stage_alternates_forward_and_backward(rank):
    plan = pipeline(4, 6, rank)
    forward, backward, warm = "F", "B" * [1, 2, 2, 4][rank], 4 - rank
    assert passes_of(plan) == forward * warm + (backward + forward) * (6 - warm) + backward * warm
    # The tied weight and its gradient travel once, and the batch, which every rank has, not at all.
    shapes = [step.route.source.shape for step in as_run(plan) if step in plan.collectives]
    assert shapes.count((256, 256)) == 2 * (rank in (0, 3))
    assert shapes.count((1024, 256)) == 12 * (1 + (rank in (1, 2))) and len(shapes) <= 24


@pytest.mark.parametrize("stages", [1, 3])
def test_memory_does_not_grow_with_the_count(stages):
    few, many = (pipeline(stages, count, 0).memory["temporaries"] for count in (4, 16))
    assert many < 1.3 * few


def data_parallel(rows, count):
    line = nk.Placement("cpu", range(3))
    ws = [TensorSpec.create((512, 512), nk.float32, line)] * 2
    x, counted = TensorSpec.create((rows, 512), nk.float32, line, S(0)), TensorSpec.create(rows, nk.bool, line, S(0))
    return nk.value_and_grad(nk.micro_batched(loss, count)).explain(ws, x, counted)


@pytest.mark.parametrize("spare", [0, 5])
def test_the_plan_does_not_grow_with_the_count(spare):
    few, many = (data_parallel(count * 192 + spare, count) for count in (8, 4096))
    assert len(many.listed) < 1.1 * len(few.listed) and many.traffic < 1.02 * few.traffic
    assert passes_of(few) == "FFFBBBBB" * 8


@pytest.mark.ranks(3, 2)
@pytest.mark.parametrize("rows, count", [(2, 2), (12, 2), (13, 4), (7, 7), (23, 5)])
def test_large_gradients_are_reduced_after_the_last_part(rows, count, rng):
    ws, x, counted = list(rng.normal(size=(2, 200, 200)) / 14), rng.normal(size=(rows, 200)), rng.random(rows) < 0.7
    counted[0] = True
    tensors = list(map(nk.asarray, ws)), nk.asarray(x, sbp=S(0)), nk.asarray(counted, sbp=S(0))
    value, grads = nk.value_and_grad(nk.micro_batched(loss, count))(*tensors)
    expected, for_ws, _ = by_hand(ws, x, counted)
    for found, wanted in zip([value, *grads], [expected, *for_ws], strict=True):
        assert_matches(found, wanted)


@pytest.mark.ranks(3)
def test_a_batch_whose_boxing_is_disabled_stays_where_it_is(rng):
    w, x = rng.normal(size=4), rng.normal(size=(11, 4))
    mean = nk.micro_batched(lambda w, x: nk.sum(nk.disable_boxing(nk.sin(x * w), False)) / x.shape[0], 3)
    gradient, batch = nk.grad(mean, (0, 1)), nk.disable_boxing(nk.asarray(x, sbp=S(0)))
    for found, wanted in zip(gradient(w, batch), [np.mean(np.cos(x * w) * x, 0), np.cos(x * w) * w / 11], strict=True):
        assert_matches(nk.disable_boxing(found, False), wanted)
    assert {step.kind for step in nk.grad(mean).explain(w, batch).collectives} <= {"all_reduce"}


@pytest.mark.ranks(3, 2, 4)
@pytest.mark.parametrize("rows, count", [(12, 2), (13, 4), (7, 7)])
@pytest.mark.parametrize("sbp", [B, S(0), S(1), nk.P, "auto"])
def test_every_layout_of_the_batch_gives_every_gradient(sbp, rows, count, rng, setting):
    setting("NKERN_TARGET", "numpy")
    ws, x, counted = list(rng.normal(size=(2, 5, 5))), rng.normal(size=(rows, 5)), np.arange(rows) % 3 != 1
    options = {"auto": True, "cluster": EAGER_TO_SPLIT} if sbp == "auto" else {}
    batch = x if options else nk.asarray(x).to(sbp=sbp)
    value, (grads, for_x) = nk.jit(nk.value_and_grad(nk.micro_batched(loss, count), (0, 1)), **options)(
        ws, batch, counted
    )
    expected = by_hand(ws, x, counted)
    for found, wanted in zip([value, *grads, for_x], [expected[0], *expected[1], expected[2]], strict=True):
        assert_matches(found, wanted)


def layered(ws, x, counted):
    """Its scans go over stacked weights, and over none."""
    h = x
    for w in ws[:2]:
        h = nk.scan(lambda h, w: (nk.tanh(h @ w), None), h, w)[0] + x
    h = nk.scan(lambda h, _: (nk.sin(h @ ws[2][0]), None), h, length=2)[0]
    return nk.sum(nk.sum(h * h, axis=1) * counted) / nk.maximum(nk.sum(counted), 1)


def descent(mean, ws, x, counted):
    def step(ws, _):
        value, grads = nk.value_and_grad(mean)(ws, x, counted)
        return [w - g / 100 for w, g in zip(ws, grads, strict=True)], value

    ws, values = nk.scan(step, ws, length=2)
    return [*ws, values]


def over_batches(mean, ws, x, counted):
    return nk.grad(lambda ws: nk.sum(nk.scan(lambda _, x: (None, mean(ws, x, counted)), None, nk.stack([x, -x]))[1]))(
        ws
    )


@pytest.mark.ranks(3, 1)
@pytest.mark.parametrize("step", [lambda mean, *arguments: nk.grad(mean)(*arguments), descent, over_batches])
def test_scans_may_be_inside_a_pipeline_and_around_it(step, rng, setting):
    setting("NKERN_TARGET", "numpy")
    ws, x, counted = list(rng.normal(size=(3, 2, 4, 4)) / 2), rng.normal(size=(7, 4)), (rng.random(7) < 0.7) * 1.0
    stages = [nk.Placement(DEVICE, [at % nk.world_size()]) for at in range(3)]
    staged = [nk.asarray(w, placement=stage) for w, stage in zip(ws, stages, strict=True)]
    batch = nk.asarray(x, sbp=S(0)), nk.asarray(counted)
    found = nk.jit(lambda *arguments: step(nk.micro_batched(layered, 3), *arguments))(staged, *batch)
    expected = nk.jit(lambda *arguments: step(layered, *arguments))(list(map(nk.asarray, ws)), *batch)
    for a, b in zip(found, expected, strict=True):
        assert_matches(a.to(nk.Placement(DEVICE), B), b.numpy(), 1e-10)


def test_a_weight_that_only_a_scan_reads_is_a_stage():
    ws = [TensorSpec.create((2, 4, 4), nk.float32, nk.Placement("cpu", [stage])) for stage in range(3)]
    x, counted = (TensorSpec.create(shape, nk.float32, nk.Placement("cpu", range(3))) for shape in [(8, 4), 8])
    plan = nk.grad(nk.micro_batched(layered, 4)).job(ws, x, counted).plan(rank=2)
    assert [step.loop.op.stages for step in plan.steps if step.kind == "loop"][-1] == tuple(w.placement for w in ws)


@pytest.mark.ranks(3)
def test_parts_of_two_sizes_in_one_pipeline_raise_no_false_alarm(several, rng, setting):
    setting("NKERN_TARGET", "numpy")

    def f(ws, x, counted):
        h = nk.tanh(x @ ws[2][0])
        h = h * nk.sum(ws[0] * ws[0]) + x
        h = h * nk.sum(ws[0] * ws[0]) + x
        return nk.sum(nk.sum((h @ ws[1][1].T) ** 2, axis=1) * counted) / nk.maximum(nk.sum(counted), 1)

    ws, x = list(rng.normal(size=(3, 2, 3, 3)) / 4), rng.normal(size=(7, 3))
    layouts = [([1, 2], S(2)), ([0, 2], S(0)), ([0, 1], B)]
    staged = [
        nk.asarray(w, placement=nk.Placement(DEVICE, sorted({rank % nk.world_size() for rank in ranks})), sbp=sbp)
        for w, (ranks, sbp) in zip(ws, layouts, strict=True)
    ]
    batch = nk.asarray(x, sbp=S(1)), nk.ones(7, sbp=S(0))
    found = nk.grad(nk.micro_batched(f, 4), 1)(staged, *batch)
    assert_matches(found, nk.jit(nk.grad(f, 1))(list(map(nk.asarray, ws)), *batch).numpy(), 1e-10)


def leaking(x):
    kept = []
    nk.micro_batched(lambda x: kept.append(nk.sum(x)) or kept[-1], 2, batch=0)(x)
    return kept[0]


X = np.ones((4, 2))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nk.micro_batched(loss, 0), "count is 0"),
        (lambda: nk.micro_batched(loss, 2, weight=3), "must be functions"),
        (lambda: nk.micro_batched(loss, 2, batch="y"), "no parameter 'y'"),
        (lambda: nk.micro_batched(loss, 2)([X], X, X[:3]), r"have \[3, 4\] rows"),
        (lambda: nk.micro_batched(nk.sum, 2)(X), "no argument holds a batch"),
        (lambda: nk.micro_batched(lambda w, x: x, 3)(X, X), "depends on the micro-batch"),
        (lambda: nk.micro_batched(lambda w, x: nk.sum(x > 0), 2)(X, X), "Return float tensors"),
        (lambda: nk.micro_batched(lambda w, x: nk.sum(x), 2, weight=lambda w, x: x)(X, X), "Return one number"),
        (lambda: nk.micro_batched(nk.micro_batched(lambda w, x: nk.sum(x), 2), 2)(X, X), "cannot be nested"),
        (lambda: nk.micro_batched(lambda w, x: nk.sum(x.__imul__(2)), 2)(X, X), "cannot assign"),
        (lambda: nk.micro_batched(lambda _, x, c=nk.ones(()): c.__iadd__(nk.sum(x)), 2)(X, X), "cannot assign"),  # noqa: B008
        (lambda: nk.jit(leaking)(X), "used outside it"),
        (lambda: nk.grad(lambda x: nk.micro_batched(lambda w, x: nk.sum(x), 2)(x, x))(X), "under nk.jit"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(nk.Error, match=message):
        call()
