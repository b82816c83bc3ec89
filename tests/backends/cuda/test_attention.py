"""The flash kernels against NumPy in float64, the plans around them, and the code that they compile to."""

import re

import numpy as np
import pytest

import nkern as nk
from nkern import B, S, infer
from nkern.backends.cuda import attention, commands, loader

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy")]
BF16, F16 = nk.bfloat16, nk.float16


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def expected(q, k, v, g, causal=False, mask=None, scale=None):
    """Return attention and the gradients of its product with g. What is NaN in k and v must be hidden."""
    q, k, v, g = (np.nan_to_num(x.astype(float)) for x in (q, k, v, g))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    group = q.shape[1] // k.shape[1]
    each_k, each_v = (np.repeat(x, group, 1) for x in (k, v))
    scores = q @ each_k.mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], k.shape[2] - q.shape[2], bool), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    result = weights @ each_v
    slopes = weights * (g @ each_v.mT - (g * result).sum(-1, keepdims=True)) * scale

    def shared(x):
        by_key_head = x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
        return by_key_head.sum(0, keepdims=True) if len(k) == 1 else by_key_head

    return result, slopes @ each_k, shared(slopes.mT @ q), shared(weights.mT @ g)


def operands(rng, dtype, batch, heads, groups, length, keys, width, value_width=None):
    value_width = value_width or width
    shapes = [(heads, length, width), (groups, keys, width), (groups, keys, value_width), (heads, length, value_width)]
    return [rng.normal(size=(batch, *shape)).astype(dtype) for shape in shapes]


def with_gradients(q, k, v, g, causal=False, mask=None, scale=None):
    def loss(q, k, v):
        result = nk.nn.attention(q, k, v, causal, mask, scale)
        return nk.sum(result * g), result

    (_, result), gradients = nk.value_and_grad(loss, (0, 1, 2), has_aux=True)(q, k, v)
    return result, *gradients


def on_gpu(*arrays):
    return [nk.asarray(x, placement="cuda") for x in arrays]


def assert_close(found, wanted, dtype):
    """The weights are rounded to the half type, so the error is a few of its steps at the largest element."""
    step = 2**-8 if dtype == BF16 else 2**-11
    for name, x, y in zip(("result", "for q", "for k", "for v"), found, wanted, strict=False):
        assert (x.shape, x.dtype) == (y.shape, dtype)
        tolerance = 4 * step * max(abs(y).max(), 0.1)
        np.testing.assert_allclose(x.to("cpu").numpy().astype(float), y, rtol=0, atol=tolerance, err_msg=name)


def check(arrays, **options):
    found = nk.jit(with_gradients)(*on_gpu(*arrays), **options)
    assert_close(found, expected(*arrays, **options), arrays[0].dtype)
    return found


def spec(*shape, dtype=BF16):
    return infer.TensorSpec.create(shape, dtype, nk.Placement("cuda", [0]))


def launches(plan, architecture, compiles=False):
    """Return the launches of a plan's attention. Unless it `compiles` them, it assumes that none spills."""
    target = loader.target(architecture)
    if not compiles:
        target = target._replace(spills=lambda code: False)
    steps = [step for step in plan.steps if step.kind.startswith("attention")]
    return [command for step in steps for command in commands.commands(step, target)]


@pytest.mark.parametrize(
    "dtype, width, value_width",
    [
        (BF16, 64, 64),
        (F16, 40, 21),
        long(F16, 32, 32),
        long(BF16, 96, 96),
        long(F16, 128, 128),
        long(BF16, 192, 128),
        long(BF16, 64, 256),
        long(F16, 256, 256),
        long(BF16, 3, 1),
    ],
)
def test_widths_and_uneven_lengths(dtype, width, value_width, rng):
    check(operands(rng, dtype, 1, 2, 2, 150, 203, width, value_width), causal=True)
    check(operands(rng, dtype, 2, 1, 1, 70, 65, width, value_width))


@pytest.mark.parametrize("width", [64, long(128), long(256)])
def test_the_kernels_for_gpus_that_lack_wgmma(width, rng, monkeypatch):
    monkeypatch.setattr(attention, "WITH_WARPGROUPS", None)
    arrays = operands(rng, BF16, 1, 2, 1, 75, 203, width)
    compiled = nk.jit(lambda *arrays: with_gradients(*arrays, causal=True))
    assert_close(compiled(*on_gpu(*arrays)), expected(*arrays, causal=True), BF16)
    assert all("BY_WARPGROUPS = False" in x.code.text for x in launches(compiled.explain(*on_gpu(*arrays)), (9, 0)))


def test_queries_before_the_first_key_give_zeros(rng):
    result, for_q, _, _ = check(operands(rng, BF16, 1, 1, 1, 200, 40, 64), causal=True)
    assert not result.to("cpu").numpy()[:, :, :160].any()
    assert not for_q.to("cpu").numpy()[:, :, :160].any()


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_of_any_sign(scale, rng):
    check(operands(rng, BF16, 1, 1, 1, 70, 140, 64), causal=True, scale=scale)


def test_huge_scores_pick_one_value(rng):
    q, k, v, g = operands(rng, BF16, 1, 1, 1, 70, 70, 64)
    result, _, _, for_v = nk.jit(with_gradients)(*on_gpu(q, k, v, g), scale=1e12)
    wanted = expected(q, k, v, g, scale=1e12)
    assert_close([result, for_v], [wanted[0], wanted[3]], BF16)


@pytest.mark.long
def test_a_scale_on_the_gpu_has_a_gradient(rng):
    arrays = operands(rng, F16, 1, 2, 1, 20, 30, 32)
    loss = nk.grad(lambda q, k, v, g, scale: nk.sum(nk.nn.attention(q, k, v, scale=scale) * g), (0, 1, 2, 4))
    *gradients, for_scale = nk.jit(loss)(*on_gpu(*arrays, np.float32(0.25)))
    _, *wanted = expected(*arrays, scale=0.25)
    assert_close(gradients, wanted, F16)
    assert float(for_scale) == pytest.approx((wanted[0] * arrays[0]).sum() / 0.25, abs=0.1)


@pytest.mark.parametrize("kind, width", [("bool", 64), long("bool", 32), long("additive", 32), long("additive", 128)])
def test_masks_with_grouped_heads(kind, width, rng):
    """Every kind of tile is here: whole, partly hidden and skipped. Keys that no query sees hold NaN."""
    length, keys = 45, 200
    padding = np.arange(keys) < np.array([150, 70]).reshape(2, 1, 1, 1)
    holes = rng.random((1, 6, length, keys)) < 0.6
    holes[..., 20:30] = holes[:, :, 7] = False
    window = abs(np.arange(keys) - 4 * np.arange(length)[:, None]) < 70
    for causal, allowed in [(False, padding), (True, holes), (False, window)]:
        q, k, v, g = operands(rng, F16, 2, 6, 2, length, keys, width)
        is_hidden = ~np.broadcast_to(allowed, (2, 6, length, keys)).reshape(2, 2, -1, keys).any(2)
        k[is_hidden] = v[is_hidden] = np.nan
        bias = rng.normal(size=allowed.shape) * (allowed is not padding)
        mask = allowed if kind == "bool" else np.where(allowed, bias, -np.inf).astype(np.float32)
        check([q, k, v, g], causal=causal, mask=mask)


@pytest.mark.long
def test_masks_with_any_strides(rng):
    arrays = operands(rng, F16, 1, 2, 2, 20, 70, 32)
    check(arrays, mask=rng.random((20, 1)) < 0.5)
    check(arrays, mask=rng.normal(size=(2, 1, 1)).astype(np.float32))
    mask = rng.random((70, 20)) < 0.5
    found = nk.jit(lambda mask, *xs: with_gradients(*xs, mask=mask.T))(*on_gpu(mask, *arrays))
    assert_close(found, expected(*arrays, mask=mask.T), F16)


@pytest.mark.long
def test_a_mask_of_the_lowest_float_hides_nothing_if_it_fills_a_row(rng):
    mask = np.where(np.tri(20, 70, -3), 0, np.finfo(np.float32).min).astype(np.float32)
    check(operands(rng, F16, 1, 1, 1, 20, 70, 32), mask=mask)


@pytest.mark.long
def test_a_bias_whose_exponential_would_overflow(rng):
    check(operands(rng, F16, 1, 1, 1, 20, 70, 32), mask=200 + rng.normal(size=(20, 70)).astype(np.float32))


@pytest.mark.long
def test_keys_that_the_batch_shares(rng):
    q, k, v, g = operands(rng, BF16, 3, 2, 1, 9, 30, 32)
    check([q, k[:1], v[:1], g], causal=True)


@pytest.mark.parametrize("kind", ["bool", long("additive")])
def test_decoding_splits_the_keys_and_ignores_the_rest_of_the_cache(kind, rng):
    @nk.jit
    def step(q, k, v, position):
        visible = nk.arange(k.shape[2], placement="cuda") <= position
        return nk.nn.attention(q, k, v, mask=visible if kind == "bool" else nk.where(visible, 0.0, -np.inf))

    q, k, v, g = operands(rng, BF16, 1, 8, 2, 1, 1300, 64)
    for position in (1299, 300, 0, -1):
        k[:, :, position + 1 :] = v[:, :, position + 1 :] = np.nan
        wanted = expected(q, k, v, g, mask=np.arange(1300) <= position)
        assert_close([step(*on_gpu(q, k, v), position)], wanted, BF16)
    forward, combine = launches(step.explain(*on_gpu(q, k, v), 0), (9, 0))
    assert (forward.blocks, forward.code.threads, combine.code.name) == (2 * 6, 32, "attention_combine")


@pytest.mark.parametrize(
    "kind, length, keys, width, value_width",
    [("bool", 1, 1300, 64, 64), (None, 3, 70, 36, 132), long("additive", 4, 1100, 256, 4), long(None, 4, 2, 8, 8)],
)
def test_a_few_queries_in_float32(kind, length, keys, width, value_width, rng):
    q, k, v, g = operands(rng, np.float32, 2, 4, 2, length, keys, width, value_width)
    attend = nk.jit(lambda q, k, v, mask: nk.nn.attention(q, k, v, True, mask))
    for end in (keys, keys // 3, 0) if kind else [keys]:
        mask = allowed = (np.arange(keys) < end) & (rng.random((2, 1, 1, keys)) < 0.8) if kind else None
        if kind == "additive":
            mask = np.where(allowed, rng.normal(size=(length, keys)), -np.inf).astype(np.float32)
        is_hidden = ~np.broadcast_to(allowed[:, :, 0] if kind else True, k.shape[:3])[..., None]
        tensors = on_gpu(q, *(np.where(is_hidden, np.nan, x) for x in (k, v)))
        wanted, *_ = expected(q, k, v, g, True, mask)
        np.testing.assert_allclose(attend(*tensors, mask).to("cpu").numpy(), wanted, rtol=0, atol=3e-6)
    names = [launch.code.name for launch in launches(attend.explain(*tensors, mask), (9, 0))]
    assert names == ["attention_few_queries", *["attention_combine"] * (keys > 1024)]


@pytest.mark.long
def test_gradients_of_split_keys(rng):
    check(operands(rng, F16, 1, 2, 1, 11, 400, 32), causal=True)
    check(operands(rng, BF16, 1, 1, 1, 70, 700, 64), causal=True)


def test_operands_are_read_in_place_or_else_packed(rng):
    qkv = rng.normal(size=(1, 70, 2, 3, 65)).astype(BF16)
    for columns, memory, copies in [(np.s_[:], qkv[..., :64].copy(), 0), (np.s_[1:], qkv, 3)]:

        def split(qkv, columns=columns):
            return qkv[..., columns].transpose(3, 0, 2, 1, 4)

        attend = nk.jit(lambda qkv, split=split: nk.nn.attention(*split(qkv), causal=True))
        q, k, v = split(memory)
        assert_close([attend(*on_gpu(memory))], expected(q, k, v, q, causal=True), BF16)
        assert len(launches(attend.explain(*on_gpu(memory)), (9, 0))) == 1 + copies


def by_heads(qkv):
    return qkv.reshape(*qkv.shape[:2], 2, 3, 64).transpose(3, 0, 2, 1, 4)


def by_thirds(qkv):
    return [qkv[..., at : at + 128].reshape(*qkv.shape[:2], 2, 64).transpose(0, 2, 1, 3) for at in (0, 128, 256)]


def merged(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


@pytest.mark.parametrize("split", [by_heads, by_thirds])
def test_a_transformer_copies_nothing_around_attention(split, rng):
    def loss(qkv, g):
        result = merged(nk.nn.attention(*split(qkv), causal=True))
        return nk.sum(result * g), result

    @nk.jit
    def step(qkv, g):
        (_, result), for_qkv = nk.value_and_grad(loss, has_aux=True)(qkv, g)
        return result, for_qkv

    qkv, g = (rng.normal(size=(2, 70, columns)).astype(BF16) for columns in (384, 128))
    assert [each.kind for each in step.explain(*on_gpu(qkv, g)).steps] == ["attention", "attention_gradient"]
    result, *gradients = expected(*split(qkv), g.reshape(2, 70, 2, 64).transpose(0, 2, 1, 3), causal=True)
    for_qkv = np.zeros(qkv.shape)
    for place, gradient in zip(split(for_qkv), gradients, strict=True):
        place[...] = gradient
    assert_close(step(*on_gpu(qkv, g)), [merged(result), for_qkv], BF16)


@pytest.mark.parametrize("starts", [(0, 64, 64), (0, 32, 96), (0, 64, 192)])
def test_gradients_of_slices_that_overlap_or_leave_gaps(starts, rng):
    def slices(x):
        return [x[..., at : at + 64] for at in starts]

    x, g = (rng.normal(size=(1, 1, 70, columns)).astype(BF16) for columns in (max(192, starts[2] + 64), 64))
    gradient = nk.grad(lambda x, g: nk.sum(nk.nn.attention(*slices(x)) * g))
    wanted = np.zeros(x.shape)
    for place, part in zip(slices(wanted), expected(*slices(x), g)[1:], strict=True):
        place += part
    assert_close([nk.jit(gradient)(*on_gpu(x, g))], [wanted], BF16)


def test_an_array_at_an_odd_address(cupy, rng):
    memory = rng.normal(size=1 + 70 * 40).astype(F16)
    q, there = (x[1:].reshape(1, 1, 70, 40) for x in (memory, cupy.asarray(memory)))
    found = nk.kernels.attention(there, there, there[..., :21])
    assert_close([nk.asarray(found)], expected(q, q, q[..., :21], q[..., :21]), F16)


def test_a_rerun_and_an_eager_gradient_give_the_same_bits(rng):
    tensors = on_gpu(*operands(rng, BF16, 1, 1, 1, 130, 130, 64))
    compiled = nk.jit(with_gradients)
    first, *others = (f(*tensors, causal=True) for f in (compiled, compiled, with_gradients))
    for other in others:
        assert [x.to("cpu").numpy().tobytes() for x in other] == [x.to("cpu").numpy().tobytes() for x in first]


@pytest.mark.long
def test_a_second_derivative(rng):
    def penalty(q, k, v, g):
        for_q = nk.grad(lambda q: nk.sum(nk.nn.attention(q, k, v, True) * g))(q)
        return nk.sum(for_q * q)

    arrays = operands(rng, F16, 1, 1, 1, 6, 6, 32)
    wanted = nk.grad(penalty, 1)(*(nk.asarray(x.astype(float), placement="cpu") for x in arrays))
    assert_close([nk.jit(nk.grad(penalty, 1))(*on_gpu(*arrays))], [wanted.numpy()], F16)


@pytest.mark.gpu_ranks
@pytest.mark.long
def test_split_queries_and_heads(rng):
    arrays = operands(rng, F16, 1, 4, 2, 21, 21, 32)
    for for_queries, for_keys in [(S(2), B), (S(1), S(1))]:
        layouts = (for_queries, for_keys, for_keys, for_queries)
        tensors = [nk.asarray(x, placement="cuda", sbp=sbp) for x, sbp in zip(arrays, layouts, strict=True)]
        assert_close(nk.jit(with_gradients)(*tensors, causal=True), expected(*arrays, causal=True), F16)


def test_no_scores_reach_memory():
    q = spec(1, 32, 16384, 128)
    plan = nk.jit(with_gradients).explain(q, q, q, q, causal=True)
    found = launches(plan, (9, 0))
    names = ["attention_forward", "attention_backward_queries", "attention_backward_keys"]
    assert [launch.code.name for launch in found] == names
    q_bytes = 32 * 16384 * 128 * 2
    assert max(view.buffer.nbytes for launch in found for view in launch.arguments) == q_bytes
    assert plan.arena < 1.1 * q_bytes


def test_layers_share_the_summaries_of_their_mask():
    def layers(count, x, mask):
        for _ in range(count):
            x = nk.nn.attention(x, x, x, mask=mask)
        return x

    specs = spec(2, 4, 256, 64), spec(256, 256, dtype=bool)
    one, three = (nk.jit(lambda *xs, count=count: layers(count, *xs)).explain(*specs) for count in (1, 3))
    assert len(three.steps) == len(one.steps) + 2


@pytest.mark.parametrize("dtype, width", [(nk.float32, 64), (BF16, 264)])
def test_other_types_and_wider_heads_hold_the_scores_of_one_tile(dtype, width):
    q = spec(1, 32, 16384, width, dtype=dtype)
    for f in (lambda q: nk.nn.attention(q, q, q, True), nk.grad(lambda q: nk.nn.attention(q, q, q, True).sum())):
        plan = nk.jit(f).explain(q)
        assert not launches(plan, (9, 0))
        assert plan.arena < 32 * 16384**2 * 4 / 8


@pytest.mark.parametrize("architecture, most", [((8, 0), 163), ((8, 6), 99), ((9, 0), 227), ((12, 0), 99)])
def test_shared_memory_fits(architecture, most):
    for width in range(32, 257, 32):
        for length in (1, 64, 1024):
            q, k = spec(8, 8, length, width), spec(8, 8, 1024, width)
            for launch in launches(nk.jit(with_gradients).explain(q, k, k, q), architecture):
                assert launch.shared_bytes <= most * 1024


@pytest.mark.parametrize("architecture", [(9, 0), long((8, 0))])
@pytest.mark.parametrize(
    "width, group, mask",
    [
        (64, 1, None),
        *(long(width, 1, None) for width in (32, 96, 128, 160, 192, 256)),
        *(long(width, 4, mask) for width in (64, 128, 256) for mask in (None, "bool", "float32")),
    ],
)
def test_the_tiles_stay_in_registers(architecture, width, group, mask):
    q, k = spec(8, 8 * group, 1024, width), spec(8, 8, 1024, width)
    plan = nk.jit(with_gradients).explain(q, k, k, q, True, mask and spec(1024, 1024, dtype=mask))
    found = launches(plan, architecture, compiles=True)
    if architecture == (9, 0) and group == 1:
        # No tile had to be halved.
        assert [launch.code for launch in found] == [launch.code for launch in launches(plan, architecture)]
    for launch in found:
        compiled = loader.compiled(launch.code, architecture)
        assert compiled.local_bytes == 0, launch.code.name
        assert compiled.registers * launch.code.threads <= 2**16
        products = ["wgmma.mma_async"] if architecture == (9, 0) and width % 64 == 0 else ["mma.sync", "ldmatrix"]
        assert all(name in compiled.ptx for name in (*products, "cp.async", "st.global.v4"))
        assert not re.search(r"\.f64|\batom\.|\bred\.", compiled.ptx)
