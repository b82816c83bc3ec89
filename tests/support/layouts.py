"""Puts arrays on awkward layouts, and compares tensors with arrays."""

import contextlib
import itertools
import os

import numpy as np
import pytest

import nkern as nk
from nkern.backends.routines import ordering
from nkern.infer.functions import indexing
from nkern.infer.passes import patches
from nkern.runtime import dispatch
from nkern.runtime.direct import tensors as direct_tensors

# With "cuda", the tests' tensors and kernels are on a GPU.
DEVICE = os.environ.get("NKERN_TEST_DEVICE", "cpu")
# `make test-long` sets this, for the tests that are marked `long` and for whole sweeps.
LONG = bool(os.environ.get("NKERN_TEST_LONG"))
WIDTHS = ["avx2"] if DEVICE == "cuda" else ["avx512", "avx2", "portable"]
# Its cores are so slow, and its links so quick, that an automatic plan splits even tiny tensors.
EAGER_TO_SPLIT = nk.infer.Cluster(64, latency=1e-9, cpu=nk.infer.DeviceProfile(arithmetic=1e6, product=1e6))
# For a test with the `target` fixture whose operands are whole on every rank.
also_direct = pytest.mark.parametrize(
    "target", ["compiled"] if DEVICE == "cuda" else ["numpy", "compiled", "direct"], indirect=True
)


def long(*values):
    """Return values of a parameter that only the long run takes."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def at_each_width(dtypes):
    """Parametrize a test by `width` and `dtype`. The quick run gives each width one dtype."""
    cases = []
    for (row, width), (column, dtype) in itertools.product(enumerate(WIDTHS), enumerate(dtypes)):
        marks = [] if row % len(dtypes) == column else [pytest.mark.long]
        cases.append(pytest.param(width, dtype, marks=marks, id=f"{width}-{getattr(dtype, 'name', dtype)}"))
    return pytest.mark.parametrize("width, dtype", cases, indirect=["width"])


def placements():
    """The line of all ranks, and the meshes that they can form."""
    size = nk.world_size()
    meshes = [np.arange(size), np.arange(size)[::-1].reshape(1, size)]
    meshes += [np.arange(size).reshape(2, -1)] if size % 2 == 0 else []
    return [nk.Placement(DEVICE, mesh) for mesh in meshes]


def every_sbp(placement, ndim, pending=True):
    """`pending` is whether to include pending sums, or another pending entry to include in their place."""
    extra = [pending] if isinstance(pending, nk.SBP) else [nk.P] * pending
    return list(itertools.product([nk.B, *map(nk.S, range(ndim)), *extra], repeat=placement.ndim))


def forget_programs():
    dispatch.eager_cache.clear()
    dispatch.kernel_cache.clear()
    direct_tensors.settings.cache_clear()


@contextlib.contextmanager
def limits(are_small):
    """If they `are_small`, small tensors take the ways that are meant for large ones."""
    lowered = [(indexing, "ROUTED", 1), (patches, "LEAST", 2), (ordering, "_PACKED_FROM", 2)]
    with pytest.MonkeyPatch.context() as patch:
        for change in lowered * are_small:
            patch.setattr(*change)
        forget_programs()
        try:
            yield
        finally:
            forget_programs()


def pieces(array, placement, sbp, rng, cuts=None):
    """Return each rank's piece: cut at random places, or where `cuts` says, and with addends of mixed sign."""
    found = {(): array}
    splitters = [[m for m, entry in enumerate(sbp) if entry.axis == axis] for axis in range(array.ndim)]
    if cuts is None:
        counts = [int(np.prod([placement.shape[m] for m in axes])) for axes in splitters]
        cuts = [[0, *sorted(rng.integers(0, n + 1, k - 1)), n] for n, k in zip(array.shape, counts, strict=True)]
    for entry, count in zip(sbp, placement.shape, strict=True):
        found = {
            (*position, at): part
            for position, whole in found.items()
            for at, part in enumerate(_addends(whole, entry.pending, count, rng))
        }
    result = {}
    for rank, (position, whole) in zip(placement.ranks, found.items(), strict=True):
        index = []
        for axes, bounds in zip(splitters, cuts, strict=True):
            piece = np.ravel_multi_index([position[m] for m in axes], [placement.shape[m] for m in axes]) if axes else 0
            index.append(slice(bounds[piece], bounds[piece + 1]))
        result[rank] = np.asarray(whole)[(*index, ...)]
    return result


def _addends(whole, pending, count, rng):
    """The values are multiples of a quarter in the tests that use this, so that the addends sum exactly."""
    if pending is None:
        return [whole] * count
    if pending != "sum" or whole.dtype == nk.bool:
        owner = rng.integers(0, count, whole.shape)
        other = {"sum": False, "prod": 1, "max": np.min(whole, initial=0), "min": np.max(whole, initial=0)}[pending]
        return [np.where(owner == at, whole, other).astype(whole.dtype) for at in range(count)]
    noise = [rng.integers(-4, 5, whole.shape).astype(whole.dtype) for _ in range(count - 1)]
    with np.errstate(over="ignore"):
        return [*noise, np.asarray(whole - sum(noise, np.zeros_like(whole)))]


def scattered(array, placement, sbp, rng):
    return nk.from_local(pieces(array, placement, sbp, rng).get(nk.rank()), placement=placement, sbp=sbp)


def quarters(rng, shape, dtype):
    """Small values that every dtype holds exactly."""
    dtype = np.dtype(dtype)
    whole = rng.integers(0 if dtype.kind in "ub" else -12, 2 if dtype == nk.bool else 13, shape)
    whole = whole + 1j * rng.integers(-12, 13, shape) if dtype.kind == "c" else whole
    return np.asarray(whole if dtype.kind in "biu" else whole / 4).astype(dtype)


def assert_matches(result, expected, tolerance=None, note=""):
    """Shapes and dtypes must be equal, and values too but for rounding in floats."""
    found, expected = result.numpy() if isinstance(result, nk.Tensor) else result, np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, note)
        return
    tolerance = {2: 2e-2, 4: 2e-5, 8: 1e-12}[found.real.dtype.itemsize] if tolerance is None else tolerance
    wide = complex if found.dtype.kind == "c" else float
    np.testing.assert_allclose(found.astype(wide), expected.astype(wide), tolerance, tolerance, err_msg=note)


def address(x):
    """Where this rank's shard is."""
    return x.local().data.ptr if x.placement.device == "cuda" else x.local().ctypes.data


def each_seed(count):
    """Yield seeded generators. Ranks take turns on the cores, so more of them get fewer, and each count its own."""
    size = nk.world_size()
    first, count = 1000 * size, max((4 if LONG else 1) * count // size, 4)
    for seed in range(*map(int, os.environ.get("NKERN_TEST_SEEDS", f"{first}:{first + count}").split(":"))):
        # pytest shows this if the test fails.
        print("seed", seed)
        yield np.random.default_rng(seed)


def as_run(plan):
    """Give a plan's steps in the order in which they run, with each loop's again for every iteration."""
    for step in plan.steps:
        if step.kind == "loop":
            for _, body, segment in step.loop.order():
                yield from as_run(step.loop.bodies[body][segment].plan)
        else:
            yield step


def passes_of(plan):
    """Return "F" for each matrix multiplication of a forward pass, and "B" for each of a backward one."""
    kernels = [x for step in as_run(plan) for x in getattr(step, "members", ()) if x.kind == "matmul"]
    return "".join("B" if "grad of matmul" in x.ops else "F" for x in kernels)
