"""Faults that users of similar libraries reported, each with the numbers of its report.

Those of other kinds are in the tests of their own parts:

- a broadcast of over 2 GiB: comm/test_long_runs.py
- disagreement on shapes or keys: comm/matching/test_failures.py
- lost ranks: comm/test_launch.py
- a checkpoint between numbers of ranks: io/test_checkpoints.py
- eight ranks that fill one cache: backends/test_cache.py
- special values: backends/test_scalar_ops.py, backends/test_kernels.py and comm/test_collectives.py
- a thread for each rank: runtime/test_threads.py
"""

import numpy as np
import pytest
from layouts import assert_matches, every_sbp, placements

import nkern as nk
from nkern import B, P, S, comm, kernels

pytestmark = [pytest.mark.ranks(4, 2), pytest.mark.cpu]


@pytest.fixture(autouse=True)
def as_reported():
    if nk.world_size() not in (1, 2, 4):
        pytest.skip("the reports are of one, two and four ranks")


@pytest.fixture(params=[lambda f: f, nk.jit], ids=["eager", "jit"])
def wrap(request):
    return request.param


@pytest.fixture
def stages():
    """Two placements, which are disjoint unless there is only one rank."""
    size = nk.world_size()
    return nk.Placement("cpu", range(max(size // 2, 1))), nk.Placement("cpu", range(size // 2, size))


def split(values, dtype=float, axis=0):
    return nk.asarray(values, dtype, sbp=S(axis))


def everywhere(x):
    return x.to(nk.Placement("cpu"), B).numpy().tolist()


def joined(pieces, sbp):
    """Return the tensor of which the first ranks hold these pieces, or None if there are too few ranks."""
    if len(pieces) > nk.world_size():
        return None
    return nk.from_local(pieces[nk.rank() % len(pieces)], nk.Placement("cpu", range(len(pieces))), sbp)


def test_uneven_and_empty_shards(wrap):
    assert [float(wrap(nk.mean)(split(values))) for values in ([1, 2, 3, 4, 10], [7])] == [4, 7]
    for rows in ([2, 2, 1], [0, 5, 1]):
        whole = np.arange(2.0 * sum(rows)).reshape(-1, 2)
        if (x := joined(np.split(whole, np.cumsum(rows)[:-1]), S(0))) is not None:
            assert len(x) == sum(rows) and everywhere(x) == whole.tolist()
    whole = np.arange(15.0).reshape(5, 3)
    assert wrap(lambda x: x.to(sbp=B))(split(whole)).local().tolist() == whole.tolist()
    assert list(map(everywhere, wrap(lambda x: (nk.exp(x), nk.max(nk.exp(x))))(split([0, 0])))) == [[1, 1], 1]


def test_pending_sums(wrap):
    assert float(wrap(lambda x: nk.sum(x) + 5)(split([1, 2, 3, 4]))) == 15
    assert float(wrap(lambda x: nk.clip(nk.sum(x), max=4))(split(np.ones(6)))) == 4
    for pieces, norm in [([[3.0, 0], [0, 4]], 5), ([[3.0, 0], [-3, 0]], 0)]:
        if (x := joined(np.array(pieces), P)) is not None:
            assert everywhere(wrap(nk.linalg.norm)(x)) == norm


def test_positions_on_a_split_axis(wrap):
    assert everywhere(wrap(lambda x: nk.argmax(x, 1))(split([[0, 1, 2, 9, 3, 4]], axis=1))) == [3]
    top = wrap(lambda x: nk.top_k(x, 2))(split([[1, 5, 2, 9], [8, 3, 7, 4]], axis=1))
    assert list(map(everywhere, top)) == [[[9, 5], [8, 7]], [[3, 1], [0, 2]]]
    assert everywhere(wrap(lambda x: nk.cumsum(x, 1))(split(np.ones((2, 6)), axis=1))) == [[1, 2, 3, 4, 5, 6]] * 2


@pytest.mark.long
def test_wide_indices_on_a_split_axis():
    assert int(nk.jit(lambda: nk.max(nk.arange(2**31 + 4, sbp=S(0))))()) == 2**31 + 3


def test_denominators_are_not_local(wrap):
    losses = np.array([1.0, 2, 3, 10])
    logits = split(np.stack([-losses, np.log1p(-np.exp(-losses))], 1))
    for targets, mean in [([0, 0, 0, -100], 2), ([0, 0, -100, -100], 1.5)]:
        loss, gradient = wrap(nk.value_and_grad(nk.nn.cross_entropy))(logits, split(targets, int))
        assert float(loss) == pytest.approx(mean) and np.isfinite(gradient.numpy()).all()


def test_a_gradient_is_clipped_across_placements(wrap, stages):
    def clipped(*parts):
        squares = [nk.sum(g * g) for g in parts]
        return [g / nk.maximum(nk.sqrt(sum(x.to(g.placement, B) for x in squares)), 1) for g in parts]

    results = wrap(clipped)(
        *(nk.asarray([g], placement=at, sbp=S(0)) for g, at in zip((3.0, 4.0), stages, strict=True))
    )
    assert [x.placement for x in results] == list(stages) and list(map(everywhere, results)) == [[0.6], [0.8]]


def test_disjoint_placements_do_not_wait_for_each_other(several, stages):
    """The second stage starts only once the first has finished, and then the other way round."""
    for first in stages:
        if nk.rank() not in first:
            several.barrier()
        with nk.scope(stages[nk.rank() in stages[1]]):
            extent = 3 + 2 * (nk.rank() in stages[1])
            product = nk.ones((2, extent), sbp=S(1)) @ nk.ones((extent, 2), sbp=S(0))
            assert product.numpy().tolist() == [[extent] * 2] * 2
        if nk.rank() in first:
            several.barrier()


def test_a_weight_is_tied_across_two_stages(wrap, stages, rng):
    weight, x = rng.normal(size=(5, 3)), rng.normal(size=(4, 5))

    def loss(first, second):
        return nk.sum(((x @ first).to(stages[1], S(0)) @ second.T) ** 2) / 2

    def step(first, second):
        a, b = nk.grad(loss, (0, 1))(first, second)
        return first - 0.01 * (a + b.to(first.placement, first.sbp)), second - 0.01 * (a.to(second.placement, B) + b)

    copies = nk.asarray(weight, placement=stages[0], sbp=S(0)), nk.asarray(weight, placement=stages[1])
    y = x @ weight @ weight.T
    gradient = x.T @ y @ weight + y.T @ x @ weight
    first, second = map(everywhere, wrap(step)(*copies))
    assert first == second
    np.testing.assert_allclose(first, weight - 0.01 * gradient)
    # With one copy, the gradient comes back along the move.
    np.testing.assert_allclose(everywhere(wrap(nk.grad(lambda w: loss(w, w.to(stages[1]))))(copies[0])), gradient)


def test_one_key_gives_the_same_bits():
    def draws(placement, sbp):
        dropped = nk.nn.dropout(nk.ones((5, 6), placement=placement, sbp=sbp), 0.5, key)
        return [x.numpy().tobytes() for x in (nk.random.normal(key, (5, 6), placement=placement, sbp=sbp), dropped)]

    key, mesh = nk.random.key(7), placements()[-1]
    alone = draws(nk.Placement("cpu", [nk.rank()]), B)
    assert all(draws(mesh, sbp) == alone for sbp in every_sbp(mesh, 2)[nk.world_size() % 3 :: 3])


def test_strides(wrap, group):
    whole = np.arange(15.0).reshape(5, 3)
    column = group.broadcast_recv(5, float) if group.rank else group.broadcast_send(whole[:, 1])
    assert column.tolist() == whole[:, 1].tolist()
    assert group.all_gather(whole.T).tolist() == whole.T.tolist() * group.size
    assert_matches(wrap(lambda x: nk.broadcast_to(x[:, 1:2], (5, 4)))(split(whole)), np.tile(whole[:, 1:2], 4), 0)
    assert wrap(lambda x: x.to(sbp=B))(split(whole).T).local().tolist() == whole.T.tolist()


def test_half_types(wrap, group):
    for value in (30000, 2**-24):
        assert float(wrap(nk.mean)(split([value] * 4, nk.float16))) == value
        assert group.all_reduce(np.float16(value), final="div") == value


def test_async_calls_in_either_order(group):
    handles = {key: group.all_reduce_async(ord(key), instance=key) for key in ("ab", "ba")[group.rank % 2]}
    assert comm.world().size * ord("a") == handles["a"].wait() == handles["b"].wait() - group.size


def test_closures_from_one_factory_and_aliasing(target):
    def fused(function):
        return kernels.fuse(lambda x: function(x))

    assert [fused(f)(np.array([2])).tolist() for f in (lambda x: x + 1, lambda x: x * 3)] == [[3], [6]]
    a, line = np.array([1, 2]), np.arange(100)
    assert fused(lambda x: x + 6)(a, out=a).tolist() == a.tolist() == [7, 8]
    fused(lambda x: x + 6)(line[:-1], out=line[1:])
    assert line.tolist() == [0, *range(6, 105)]


@pytest.mark.ranks(2)
def test_float32_accumulates():
    if nk.world_size() > 2:
        pytest.skip("two ranks are enough")
    ones = nk.ones((), nk.float32)
    for shape, axis in [((2**25, 2), 0), ((2, 2**25), 1)]:
        assert (
            everywhere(nk.jit(lambda x, s=shape, a=axis: nk.broadcast_to(x, s).to(sbp=S(a)).sum(a))(ones))
            == [2**25] * 2
        )


def test_cancellation(wrap):
    x = split([9999, 10001, 9999, 10001], nk.float32)
    assert_matches(wrap(nk.nn.layer_norm)(x), np.float32([-1, 1, -1, 1]))
    assert float(wrap(nk.var)(x)) == 1


def test_masks(wrap, rng):
    assert everywhere(wrap(nk.nn.softmax)(split([-np.inf, -np.inf, 0, 0]))) == [0, 0, 0.5, 0.5]
    mask = np.array([[True, False, True], [False] * 3, [True] * 3])

    def attend(*qkv):
        return nk.nn.attention(*qkv, mask=mask)

    qkv = [split(rng.normal(size=(1, 2, 3, 4)), axis=1) for _ in "qkv"]
    assert not wrap(attend)(*qkv).numpy()[:, :, 1].any()
    assert all(np.isfinite(g.numpy()).all() for g in wrap(nk.grad(lambda *xs: attend(*xs).sum(), (0, 1, 2)))(*qkv))
