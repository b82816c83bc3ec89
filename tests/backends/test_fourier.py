"""Compiled Fourier transforms, against NumPy's in long doubles."""

import numpy as np
import pytest

import nkern as nk
from nkern.backends.cpu.backend import CpuBackend
from nkern.backends.cpu.kernel_batch import prepare
from nkern.backends.cpu.target import host_target

pytestmark = pytest.mark.cpu
NAMES = ["fft", "ifft", "rfft", "irfft"]


def signal(rng, name, shape, dtype=np.float64):
    x = rng.normal(size=shape).astype(dtype)
    return x if name == "rfft" else x + 1j * rng.normal(size=shape).astype(dtype)


def check(name, x, view=lambda x: x, **options):
    """Return the plan's transform, having compared its result with NumPy's."""
    jitted = nk.jit(lambda x: getattr(nk.fft, name)(view(x), **options))
    found = jitted(nk.asarray(x)).numpy()
    expected = getattr(np.fft, name)(view(x.astype(np.promote_types(x.dtype, np.longdouble))), **options)
    assert found.shape == expected.shape and found.real.dtype == x.real.dtype
    assert np.linalg.norm(found - expected) <= 4 * np.finfo(x.dtype).eps * np.linalg.norm(expected)
    (step,) = [step for step in jitted.explain(nk.asarray(x)).kernels if step.kind == "call"]
    return step


@pytest.mark.parametrize("name", NAMES)
def test_lengths_with_small_factors_are_compiled(name, rng):
    for n in (2, 4, 6, 8, 10, 18, 50, 60, 64, 360, 1000):
        for lines in (1, 11):
            x = signal(rng, name, (lines, n // 2 + 1 if name == "irfft" else n))
            assert CpuBackend.takes(check(name, x, norm=rng.choice(["backward", "forward", "ortho"]).item()))


@pytest.mark.parametrize("name", NAMES)
def test_any_length_axis_and_strides_give_numpys_values(name, rng):
    views = [lambda x: x, lambda x: x.T, lambda x: x[::-1, 1:, ::2], lambda x: x[:, 2:3]]
    for view in views:
        for axis in range(3):
            for n in (None, 15, 14, 24, 1)[axis:]:
                x = signal(rng, name, (12, 7, 20))
                if n or view(x).shape[axis] > 1:
                    check(name, x, view, axis=axis, n=n)


@pytest.mark.parametrize("name", NAMES)
def test_each_vector_width_takes_single_precision(name, rng, width):
    assert CpuBackend.takes(check(name, signal(rng, name, (9, 16 if name == "irfft" else 30), np.float32)))


@pytest.mark.parametrize("name", ["fft", "ifft"])
@pytest.mark.parametrize(("shape", "axis"), [((135,), 0), ((2, 4096), 1), ((250, 3), 0), ((5, 2**14 * 3), 1)])
def test_long_and_lone_lines_are_folded(name, shape, axis, rng):
    step = check(name, signal(rng, name, shape), axis=axis)
    assert len(prepare(step, host_target(), 1)) == 2


@pytest.mark.parametrize("name", NAMES)
def test_lines_do_not_affect_each_other(name, rng):
    x = signal(rng, name, (13, 9 if name == "irfft" else 16))
    transform = nk.jit(getattr(nk.fft, name))
    clean = transform(nk.asarray(x)).numpy()
    x[[3, 12], 1] = np.nan, np.inf
    spoiled = transform(nk.asarray(x)).numpy()
    assert not np.isfinite(spoiled[[3, 12]]).any()
    np.testing.assert_array_equal(np.delete(spoiled, [3, 12], 0), np.delete(clean, [3, 12], 0))


def test_a_constant_has_only_one_frequency():
    spectrum = nk.jit(nk.fft.fft)(nk.ones(256, "complex128")).numpy()
    assert spectrum[0] == 256 and not spectrum[1:].any()


@pytest.mark.ranks
def test_split_transforms_run_in_a_loop(rng):
    def smoothed(xp, u):
        return xp.fft.irfft2(xp.fft.rfft2(u * u) * 0.5)

    u = rng.uniform(size=(50, 36))
    found = nk.jit(lambda u: nk.fori_loop(0, 3, lambda _, u: smoothed(nk, u), u))(nk.asarray(u, sbp=nk.S(0)))
    np.testing.assert_allclose(found.numpy(), smoothed(np, smoothed(np, smoothed(np, u))), atol=1e-14)
