"""Idioms of scientific programs that must fuse, and still give NumPy's values."""

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
import nkern.numpy as knp
from nkern.backends.cpu.kernel_batch import prepare
from nkern.backends.cpu.target import host_target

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


def launches_of(jitted, *arrays):
    kernels = jitted.explain(*map(nk.asarray, arrays)).kernels
    return [launch for step in kernels for kernel in step.members for launch in prepare(kernel, host_target(), 1)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("coordinates", [2, 3, 4])
def test_distances_of_pairs_need_no_reduction_and_no_gather(rng, dtype, coordinates):
    def distances(xp, p, q):
        return xp.sqrt(xp.sum((p[:, None] - q) ** 2, axis=-1))

    p, q = (rng.normal(size=(count, coordinates)).astype(dtype) for count in (41, 67))
    jitted = nk.jit(lambda p, q: distances(nk, p, q))
    assert_matches(jitted(nk.asarray(p), nk.asarray(q)), distances(np, p, q))
    (kernel,) = jitted.explain(nk.asarray(p), nk.asarray(q)).kernels
    assert not kernel.reduces
    assert "strided" not in launches_of(jitted, p, q)[-1].description.operands.access


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_a_power_of_two_becomes_a_product(dtype):
    info = np.finfo(dtype)
    x = np.array([0, -0.0, 0.1, 7, info.max, 3 * info.smallest_subnormal, info.tiny, np.inf, np.nan], dtype)
    for divisor, divides in [(4, False), (-0.125, False), (3, True), (0, True), (2.0**-140, True)]:
        jitted = nk.jit(lambda x, divisor: x / divisor, static="divisor")
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(jitted(nk.asarray(x), divisor).numpy(), x / divisor)
        (kernel,) = jitted.explain(nk.asarray(x), divisor).kernels
        assert any(line.op.name == "divide" for line in kernel.program) == divides


def test_coordinates_of_a_grid_are_not_stored(rng):
    def moment(xp, image):
        y, x = xp.indices(image.shape)
        return (x + 2 * y)[1:, ::-2] * image[1:, ::-2] + y[1:, ::-2]

    image = rng.normal(size=(20, 31))
    jitted = nk.jit(lambda image: moment(knp, image))
    assert_matches(jitted(nk.asarray(image)), moment(np, image))
    assert jitted.explain(nk.asarray(image)).arena < image.nbytes / 4


def test_a_returned_coordinate_can_be_written():
    y = nk.jit(lambda: knp.indices((3, 4))[0])()
    y[1, 2] = 9
    assert y.tolist() == [[0, 0, 0, 0], [1, 1, 9, 1], [2, 2, 2, 2]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(("bins", "ends"), [(1, (0, 1)), (7, (-0.3, 0.9)), (100, (1000, 1001)), (49, (-49, 98))])
def test_even_bins_need_no_search_and_keep_their_edges(rng, dtype, bins, ends):
    edges = np.histogram_bin_edges(np.zeros(0, dtype), bins, ends)
    x = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), [-1e9, 1e9]]).astype(dtype)
    if dtype != np.int64:
        x = np.append(x, np.array([np.nan, np.inf, -np.inf], dtype))
    for xp in (nk, knp):
        jitted = nk.jit(lambda x, xp=xp: xp.histogram(x, bins, ends))
        counts, found = jitted(nk.asarray(x))
        assert_matches(counts, np.histogram(x, found.numpy())[0])
        assert all(step.kind != "call" for step in jitted.explain(nk.asarray(x)).kernels)


def test_a_boundary_column_is_set_one_element_at_a_time(rng):
    def reflect(u):
        u[:, 0] = 2 * u[:, 1] - u[:, 2]

    u = rng.normal(size=(37, 11))
    ours, jitted = nk.asarray(u.copy()), nk.jit(reflect)
    jitted(ours)
    reflect(u)
    np.testing.assert_array_equal(ours.numpy(), u)
    assert [launch.description.is_scalar() for launch in launches_of(jitted, u)] == [True]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float64])
def test_long_rows_are_stored_whole_at_any_alignment(rng, dtype):
    def smooth(u, v):
        v[1:, 3:-1] = u[:-1, 2:-2] + u[1:, 4:] * 3

    u, v = rng.integers(0, 99, (2, 70, 1101)).astype(dtype)
    ours, jitted = nk.asarray(v.copy()), nk.jit(smooth)
    jitted(nk.asarray(u), ours)
    smooth(u, v)
    np.testing.assert_array_equal(ours.numpy(), v)
    (launch,) = launches_of(jitted, u, v)
    if host_target().masks_bytes:
        assert launch.description.lanes(host_target()) * u.itemsize == 64


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float32, np.float64])
def test_remainders_by_the_short_ways_are_numpys(dtype):
    wrap = nk.jit(nk.remainder)
    if np.dtype(dtype).kind == "f":
        periods = [8, 0.3, -8, 0, np.inf, np.nan]
        numbers = [0, -0.0, -1e-30, 0.3, -0.3, 0.6, 7.5, 8, -8, -8.5, 15.5, 16, np.inf, -np.inf, np.nan]
    else:
        periods = np.array([8, 1, -1, -8, 0, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63)]).astype(dtype)
        numbers = np.array(
            [0, 1, -1, 7, 8, -8, -9, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, -(2**63)]
        ).astype(dtype)
    for period in np.array(periods, dtype):
        for number in np.array(numbers, dtype):
            # Every lane is alike, since one that is far sends them all the long way.
            x = np.full(64, number)
            found = wrap(nk.asarray(x), nk.asarray(period)).numpy()
            with np.errstate(all="ignore"):
                expected = x % period
            np.testing.assert_array_equal(found, expected)
            assert np.isnan(expected[0]) or np.signbit(found[0]) == np.signbit(expected[0])


def traced(function, *arrays):
    """Return the kernels of a function of a namespace, having compared its results with NumPy's."""
    jitted = nk.jit(lambda *tensors: function(knp, *tensors))
    found = jitted(*(nk.asarray(x.copy()) for x in arrays))
    for ours, theirs in zip(found, function(np, *(x.copy() for x in arrays)), strict=True):
        assert_matches(ours, theirs)
    return [kernel for step in jitted.explain(*map(nk.asarray, arrays)).kernels for kernel in step.members]


def count_of(name, kernels):
    return sum(line.op.name == name for kernel in kernels for line in kernel.program)


def test_a_masked_update_selects_once(rng):
    def update(xp, z, c):
        inside = abs(z) < 1
        z[inside] = z[inside] * z[inside] + c[inside]
        return [z]

    z, c = rng.normal(size=(2, 50))
    c[abs(z) >= 1] = np.nan
    assert count_of("where", traced(update, z, c)) == 1


def test_a_selection_stays_if_it_counts_elsewhere_or_guards_an_op(rng):
    def select(xp, x, n):
        shared = xp.where(x > 0, x, 5)
        under_another = xp.where(x < 1, xp.where(x > 0, x, 7) * 2, 0)
        otherwise = xp.where(x > 0, 3, xp.where(x > 0, x, 9) + 1)
        power = xp.where(n > 0, 2 ** xp.where(n > 0, n, 0), 0)
        return xp.where(x > 0, shared * 2, 0) + shared, under_another, otherwise, power

    assert count_of("where", traced(select, rng.normal(size=50), rng.integers(-3, 4, 50))) == 8


@pytest.mark.parametrize(("rows", "fills"), [([2, 0, 1], 0), ([0, 2], 1), ([0, 2, 2], 1)])
def test_an_array_is_filled_only_if_some_row_is_not_assigned(rng, rows, fills):
    def by_rows(xp, x):
        result = xp.full((3, *x.shape), 7.0)
        for count, row in enumerate(rows):
            result[row] = x + count
        return [result]

    assert len(traced(by_rows, rng.normal(size=(5, 6)))) == len(rows) + fills


def test_a_term_that_two_stencils_share_is_not_stored(rng):
    def react(xp, u, v):
        reaction = u * v * v
        return [(x[2:] + x[:-2]) / 3 + sign * reaction[1:-1] for x, sign in [(u, -1), (v, 1)]]

    assert len(traced(react, *rng.normal(size=(2, 40, 9)))) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dot_product_shares_its_readers_kernel(rng, dtype):
    def residual(xp, a, x):
        return [(x[0] - a[:, 3] @ x) / a[0, 0]]

    a = rng.normal(size=(70, 5)).astype(dtype)
    assert [kernel.kind for kernel in traced(residual, a, a[:, 1].copy())] == ["rows"]


def test_a_large_stencil_prefetches_each_row_once():
    u = np.zeros((600, 600))
    (launch,) = launches_of(nk.jit(lambda u: u[1:-1, 2:] + u[1:-1, :-2] + u[2:, 1:-1] - u[1:-1, 1:-1]), u)
    assert len(launch.description.operands.unfetched) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hypot_does_not_depend_on_the_other_lanes(rng, dtype):
    top = np.finfo(dtype).maxexp
    x, y = np.ldexp(rng.normal(size=(2, 4096)), np.linspace(-top, top - 4, 4096).astype(int)).astype(dtype)
    order, hypot = rng.permutation(4096), nk.jit(nk.hypot)
    found = hypot(nk.asarray(x), nk.asarray(y)).numpy()
    np.testing.assert_array_max_ulp(found, np.hypot(x, y), 2)
    np.testing.assert_array_equal(hypot(nk.asarray(x[order]), nk.asarray(y[order])).numpy(), found[order])
