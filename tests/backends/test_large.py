"""The ways that only large arrays take: cut reductions, merged passes, patches, scans and complex pairs."""

import numpy as np
import pytest
import reference
from layouts import assert_matches, at_each_width, quarters

import nkern as nk
from nkern import kernels
from nkern.backends.cpu import kernel_batch, row_fitting
from nkern.backends.cpu.target import host_target
from nkern.backends.routines import ordering

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("compiled")]


def kernels_of(function, *operands):
    return [x for step in function.explain(*operands).kernels for x in step.members]


@pytest.mark.parametrize("shape, axis", [((300_001,), 0), ((3, 140_001), 1), ((70_001, 5), 0), ((2, 9_001, 20), 1)])
def test_long_reductions_give_the_same_bits_on_any_threads(shape, axis, setting, rng):
    x = rng.normal(size=shape).astype(np.float32)
    found = []
    for threads in (1, 3):
        setting("NKERN_NUM_THREADS", threads)
        found.append([y.numpy() for y in (nk.var(x, axis), nk.nn.softmax(x, axis), nk.argmin(x, axis), nk.argmax(-x))])
    weights = np.exp(x.astype(float))
    expected = [x.var(axis, float).astype(x.dtype), (weights / weights.sum(axis, keepdims=True)).astype(x.dtype)]
    for result, again, wanted in zip(*found, [*expected, x.argmin(axis), x.argmin()], strict=True):
        np.testing.assert_allclose(result, wanted, 1e-5)
        assert result.tobytes() == again.tobytes()


@pytest.mark.parametrize("length, dtype", [(3, "float32"), (23, "float32"), (32, "float32"), (9, "float64")])
def test_many_short_rows(length, dtype, rng):
    x, w = rng.normal(size=(2, 2**17 // length + 5, length + 1)).astype(dtype)[..., 1:], rng.normal(size=length)
    x[0, 7, 1], x[1, -1, -1], w = np.nan, np.nan, w.astype(dtype)
    assert "ShortRows" in repr(kernel_batch.prepare(*kernels.layer_norm.explain(x, w).kernels, host_target(), 1))
    assert_matches(kernels.layer_norm(x, w), reference.layer_norm(x.astype(float), w, 0).astype(dtype))
    assert_matches(kernels.softmax(x), reference.softmax(x.astype(float)).astype(dtype))

    def summaries(x):
        return x.min(-1), x.argmax(-1), (x > 2).any(-1), (x > 0).sum(-1)

    for found, wanted in zip(kernels.fuse(summaries)(x), summaries(x), strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert not np.signbit(kernels.fuse(lambda x: x.sum(-1))(np.full_like(x, -0.0))).any()
    expected, targets = np.log(reference.softmax(x.astype(float))).astype(dtype), rng.integers(0, length, x.shape[:2])
    losses = kernels.cross_entropy(x, targets, reduction="none")
    np.testing.assert_allclose(losses, -np.take_along_axis(expected, targets[..., None], 2)[..., 0], 1e-5, 1e-6)
    targets[1, -2] = length
    with pytest.raises(IndexError, match=str(length)):
        kernels.cross_entropy(x, targets)
    assert_matches(kernels.log_softmax(x := x.copy(), out=x), expected)


@pytest.mark.parametrize("columns, dtype, step", [(3, "float32", 1), (100, "float32", 1), (7, "float64", -1)])
def test_a_narrow_matrix_is_taken_as_a_wide_one(columns, dtype, step, rng):
    x = quarters(rng, (2**18 // columns + 37, columns), dtype)[::step, ::step]
    w, labels = x[5].copy(), rng.integers(0, columns, len(x))

    def f(x, w, labels):
        centred = x - x.max(0)
        return x * w + 1, centred, (centred * w).sum(0), (x > w).sum(0), x.argmin(0), x * (w[labels] > 0)[:, None]

    for result, expected in zip(kernels.fuse(f)(x, w, labels), f(x, w, labels), strict=True):
        assert_matches(result, expected)
    assert_matches(kernels.softmax(x, 0), reference.softmax(x.T.astype(float)).T.astype(dtype))
    (kernel,) = kernels.fuse(lambda x, w: x + w).explain(x, w).kernels
    assert max(each.block[1] for each in kernel_batch.prepare(kernel, host_target(), 1)) >= 1024


@pytest.mark.parametrize("shape", [(67, 1001), (5, 3), (8200, 32)])
def test_results_that_are_stored_past_the_caches(shape, monkeypatch, rng):
    monkeypatch.setattr(row_fitting, "_STREAMED_FROM", 1)
    monkeypatch.setattr(row_fitting, "_FETCHED_FROM", 1)
    x = rng.normal(size=shape).astype(np.float32)
    assert_matches(kernels.rms_norm(x), x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6))
    assert_matches(kernels.softmax(x, 0), reference.softmax(x.T.astype(float)).T.astype(x.dtype))
    for start in (0, 1, 15):
        padded = np.zeros(x.size + 32, x.dtype)
        kernels.relu(x, out=padded[start : start + x.size].reshape(shape))
        assert_matches(padded, np.pad(np.maximum(x, 0).ravel(), (start, 32 - start)))
    assert_matches(np.maximum(x, 0), kernels.relu(x, out=x))


@pytest.mark.skipif(not host_target().triple.startswith("x86_64"), reason="it names an instruction")
def test_the_compiler_keeps_stores_past_the_caches():
    assert "movnt" in kernels.relu.source(np.empty(2**23, np.float32), form="assembly")


@pytest.mark.ranks
def test_the_first_extreme_of_a_long_input_wins():
    x = np.zeros((3, 2**17))
    x[1:, 5::7] = 1
    assert (int(nk.argmax(nk.asarray(x, sbp=nk.S(0)))), int(nk.argmin(nk.asarray(x.ravel(), sbp=nk.S(0))))) == (
        2**17 + 5,
        0,
    )
    x[2, 9:] = np.nan
    assert nk.argmin(nk.asarray(x, sbp=nk.S(0)), keepdims=True).tolist() == [[2**18 + 9]]


def test_an_update_and_its_sum_are_one_pass(rng):
    def step(x, r, p, alpha):
        product = 4 * p[1:-1, 1:-1] - p[:-2, 1:-1] - p[2:, 1:-1]
        curvature = (p[1:-1, 1:-1] * product).sum()
        x, r = x + alpha * p[1:-1, 1:-1], r - (curvature > 0) * product
        squared = (r * r).sum()
        p[1:-1, 1:-1] = r + (squared > 0) * p[1:-1, 1:-1]
        return x, r, p, squared

    arrays = [quarters(rng, (600 + 2 * (at == 2), 501 + 2 * (at == 2)), float) for at in range(3)]
    compiled, tensors = nk.jit(step, donate=(0, 1, 2)), [*map(nk.asarray, arrays), 0.5]
    assert sum(kernel.views[-1].size > 10**5 for kernel in kernels_of(compiled, *tensors)) == 3
    assert compiled.explain(*tensors).peak_memory < 4.1 * arrays[0].nbytes
    for result, expected in zip(compiled(*tensors), step(*arrays, 0.5), strict=True):
        assert_matches(result, expected, 0)


@pytest.mark.parametrize("columns, dtype", [(5, np.float32), (64, np.float64)])
def test_a_narrow_product_reduces_its_rows_at_once(columns, dtype, width, rng):
    x, w = quarters(rng, (2**18 // columns + 7, 9), dtype), quarters(rng, (9, columns), dtype)
    nearest = nk.jit(lambda x, w: nk.argmin(w[0] - x @ w, 1))
    assert [kernel.kind for kernel in kernels_of(nearest, x, w)] == ["matmul"]
    assert nearest.explain(x, w).arena == 0
    assert_matches(nearest(x, w), np.argmin(w[0] - x @ w, 1))
    kept, total = nk.jit(lambda x, w: (y := x @ w, y.sum(1)))(x, w)
    assert_matches(kept, x @ w, 0)
    assert_matches(total, (x @ w).sum(1), 0)


@at_each_width([np.float32, np.int8])
def test_scans(dtype, width, rng):
    x = quarters(rng, (3, 37, 1100), dtype)
    for y, axis in [(x, 0), (x, 1), (x, 2), (x.T[::-2], 1), (x[:, :1, :3], 0), (x[0, 0], 0)]:
        assert_matches(nk.cumsum(nk.asarray(y, copy=False), axis, dtype), np.cumsum(y, axis, dtype), 0)
    assert_matches(nk.cumprod(x[:, :4], 1), np.cumprod(x[:, :4], 1), 0)


def test_float32_sums_by_position_do_not_stall():
    ones = nk.ones(2**25, nk.float32)
    assert float(nk.cumsum(ones)[-1]) == float(nk.segment_sum(ones, nk.zeros(2**25, nk.int8), 2)[0]) == 2**25


@at_each_width([np.complex64, np.complex128])
def test_complex_pairs_and_every_other_element(dtype, width, rng):
    z = (quarters(rng, (5, 77), float) + 1j * quarters(rng, (5, 77), float)).astype(dtype)

    def f(z):
        y = z.real * 1
        y[:, 1::2] = z.imag[:, :-1:2] + z.real[:, 2::2]
        return z * z[::-1] - 2j, y, z.sum(0), z.T * 2, y[:, ::2] + 1, y[:, ::-1] * 2

    for result, expected in zip(nk.jit(f)(nk.asarray(z)), f(z), strict=True):
        assert_matches(result, expected, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint64])
def test_packed_keys_sort_stably(dtype, rng):
    limits = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    special = [0, 1, limits.min, limits.max] + [-0.0, np.nan, -np.nan, np.inf, 1 + 2e-16, -1] * isinstance(
        limits, np.finfo
    )
    x = np.where(
        rng.random((3, 700)) < 0.5,
        rng.choice(np.array(special, dtype), (3, 700)),
        rng.integers(0, 99, (3, 700), np.uint8),
    )
    np.testing.assert_array_equal(ordering.order(np, x, 1), np.argsort(x, 1, stable=True))
    for descending in (False, True):
        np.testing.assert_array_equal(
            ordering.first(np, x.T, 9, 0, descending), ordering.order(np, x.T, 0, descending)[:9]
        )


def test_more_than_any_memory_is_refused():
    with pytest.raises(nk.OutOfMemoryError):
        nk.zeros(2**59, nk.complex128)
