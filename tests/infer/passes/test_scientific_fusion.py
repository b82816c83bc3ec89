"""Idioms of scientific programs that must fuse, and still give NumPy's values."""

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
import nkern.numpy as knp

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_exp_is_one_kernel_with_numpys_special_values(dtype, target):
    info = np.finfo(dtype)
    edge = np.log(info.max)
    sizes = [0, info.tiny, 1e-8, 0.5, np.pi / 2, 2, 30, edge - 0.5, edge + 0.1, edge + 10, 1e20, info.max, np.inf]
    parts = np.array([*sizes, *np.negative(sizes), np.nan], info.dtype)
    z = np.empty((parts.size, parts.size), dtype)
    z.real, z.imag = parts[:, None], parts
    exp = nk.jit(nk.exp)
    with np.errstate(all="ignore"):
        expected, found = np.exp(z), exp(nk.asarray(z)).numpy()
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(found), part(expected), 8 * info.eps, info.tiny)
    assert len(exp.explain(nk.asarray(z)).kernels) == 1


def test_complex_exp_has_its_gradient_on_the_real_axis():
    gradient = nk.grad(lambda y: nk.sum(nk.imag(nk.exp(0.5 + 1j * y))))
    y = np.array([0.0, 1.0])
    assert_matches(nk.jit(gradient)(nk.asarray(y)), np.exp(0.5) * np.cos(y))


def test_pairs_differences_are_not_stored(rng):
    def forces(xp, p):
        d = p[None] - p[:, None]
        return xp.sum(d / (xp.sum(d * d, axis=-1) + 1)[..., None], axis=1)

    p, jitted = rng.normal(size=(90, 3)), nk.jit(lambda p: forces(nk, p))
    assert_matches(jitted(nk.asarray(p)), forces(np, p))
    assert jitted.explain(nk.asarray(p)).arena < 90 * p.nbytes


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64])
def test_small_integers_compare_exactly_with_any_constant(dtype):
    x = np.array([0, 3, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    for number in (3, -1, 127, 128, 255, 259, -129):
        found = nk.jit(lambda x, number=number: nk.stack([x == number, x < number]))(nk.asarray(x))
        assert_matches(found, np.stack([x == number, x < number]))


def test_vdot_of_grids_fuses_with_what_makes_them(rng):
    a, b = rng.normal(size=(2, 9, 7))
    jitted = nk.jit(lambda a, b: knp.vdot(a + 1, b))
    assert_matches(jitted(nk.asarray(a), nk.asarray(b)), np.vdot(a + 1, b))
    assert len(jitted.explain(nk.asarray(a), nk.asarray(b)).kernels) == 1
