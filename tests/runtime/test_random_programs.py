"""Seeded random programs and their gradients, on random shapes, dtypes and layouts, against NumPy.

NKERN_TEST_SEEDS=first:last runs a longer or different range.
"""

import functools
import os
from typing import Any, NamedTuple

import numpy as np
import pytest
from layouts import (
    DEVICE,
    EAGER_TO_SPLIT,
    LONG,
    also_direct,
    assert_matches,
    every_sbp,
    limits,
    placements,
    quarters,
    scattered,
)
from programs import EXTENTS, FAMILIES, endings, masks, pick, selections

import nkern as nk

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DTYPES = [*[np.float64] * 5, *[np.float32] * 3, np.complex64, np.complex128, np.float16, np.int32, np.uint8, np.bool_]
# By the bytes of a real number: the size, and the steps to 1, within which sums are exact in any order.
EXACT = {1: (2000, 1), 2: (16, 16), 4: (2000, 64), 8: (2000, 2**36)}


class Step(NamedTuple):
    function: Any
    operands: list
    result: np.ndarray
    family: Any


def is_exact(x):
    size, steps = EXACT[x.real.dtype.itemsize]
    parts = np.stack([x.real, x.imag]).astype(float)
    return np.all((np.abs(parts) < size) & (parts * steps % 1 == 0))


def random_program(rng, families):
    """Return an array and some steps. All but an ending are exact, so that no comparison can go the other way."""
    usual = pick(rng, DTYPES)
    # Finer values seldom tie, so that the program has a derivative. Coarser ones try how ties are broken.
    is_fine = usual is np.float64 and rng.random() < 0.7

    def fresh(shape, dtype=None):
        array = quarters(rng, shape, dtype or usual)
        return np.asarray(array + rng.integers(0, 1024, shape) / 4096) if is_fine and array.dtype == float else array

    first = x = fresh(tuple(pick(rng, EXTENTS) for _ in range(pick(rng, [0, 1, 1, 2, 2, 2, 2, 3, 3]))))
    steps = []
    for family in [*(pick(rng, families) for _ in range(rng.integers(1, 7))), *[endings] * (rng.random() < 0.3)]:
        if not (options := family(rng, x, fresh)):
            continue
        function, operands = pick(rng, options)
        try:
            operands = list(map(np.asarray, operands()))
            result = np.asarray(function(np, x, *operands))
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError):
            continue
        is_sound = np.isfinite(result).all() if family is endings else is_exact(result)
        # Most steps empty an empty array again, so only some programs go on with one.
        if is_sound and result.size < 20000 and result.ndim < 6 and (result.size or not x.size or rng.random() < 0.3):
            steps.append(Step(function, operands, x := result, family))
    return first, steps


def random_placement(rng):
    size = nk.world_size()
    if rng.random() < 0.8:
        return pick(rng, [*placements(), *placements()[::2]])
    rare = [range(size - 1, -1, -1), range(size > 1, size), np.arange(size).reshape(2 - size % 2, 1, -1)[:, :, ::-1]]
    return nk.Placement(DEVICE, pick(rng, rare))


def widened(x):
    x = np.asarray(x)
    return x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x


def slope(loss, arrays, rng):
    """Return a direction for each array and NumPy's derivative along them, or None if a tie leaves it without one."""

    def along(directions):
        ends = [[np.asarray(x + side * d) for x, d in zip(arrays, directions, strict=True)] for side in (1e-7, -1e-7)]
        after, before = map(loss, ends)
        return (after - middle) / 1e-7, (middle - before) / 1e-7

    arrays = list(map(widened, arrays))
    middle = loss(arrays)
    first, second = (
        [rng.normal(size=x.shape) + (1j * rng.normal(size=x.shape) if np.iscomplexobj(x) else 0) for x in arrays]
        for _ in "ab"
    )
    try:
        (a, b), (c, d), (e, f) = map(along, (first, second, list(map(np.add, first, second))))
    except (ValueError, IndexError):
        return None
    is_linear = max(abs(a - b), abs(c - d), abs(a + b + c + d - e - f)) < 1e-4 * min(1 + abs(a), 1e4)
    return (first, (a + b) / 2) if is_linear and abs(middle) < 1e5 else None


def check(seed, repeats):
    rng = np.random.default_rng(seed)
    placement = random_placement(rng)
    # Ranks outside a placement cannot know a shape that depends on its data.
    counted = [masks, selections][: 1 + (seed % 3 == 0)] if placement.size == nk.world_size() else []
    first, steps = random_program(rng, FAMILIES + counted)
    arrays = [first, *(x for step in steps for x in step.operands)]
    shown = (int(rng.integers(max(len(steps), 1))), len(steps))
    expected = [[first, *(step.result for step in steps)][at] for at in shown]
    rounding = {4: 2e-4, 8: 1e-10}[expected[1].real.itemsize] if steps and steps[-1].family is endings else 0
    rounding = 2e-4 if rounding and ([first, *(step.result for step in steps)][-2]).real.itemsize == 4 else rounding

    def tensor(array):
        pending = pick(rng, [nk.P, nk.P, *[nk.P("max"), nk.P("min")] * np.isrealobj(array)])
        options = every_sbp(placement, array.ndim, pending)
        return scattered(array, placement, pick(rng, options), rng)

    def run(xp, x, *operands):
        values, operands = [x], iter(operands)
        with nk.scope(x.placement if xp is nk else placement):
            for step in steps:
                result = step.function(xp, values[-1], *(next(operands) for _ in step.operands))
                values.append(result if xp is nk else widened(result))
        return [values[at] for at in shown]

    tensors, is_free = list(map(tensor, arrays)), any(step.family is selections for step in steps)
    note = f"seed {seed}: {[x.spec for x in tensors]}"
    modes = {"eager": lambda f, **_: f} if is_free else {"jit": nk.jit, "eager": lambda f, **_: f}
    if not is_free and seed % 3 == 1:
        modes["jit"] = functools.partial(nk.jit, auto=True, cluster=EAGER_TO_SPLIT)
    if varied := tuple(at for at, x in enumerate(arrays) if x.dtype.kind in "fc"):
        check_gradients(rng, run, arrays, tensors, varied, expected, pick(rng, list(modes.values())), note)
    modes |= {} if is_free or seed % 4 > 1 else {"donated": lambda f: nk.jit(f, donate=1)}
    for mode, wrap in modes.items():
        wrapped = wrap(lambda _, *xs: run(nk, *xs))
        # What can be native is so the third time.
        for _ in range(2 if repeats and mode != "donated" else 0):
            wrapped(None, *tensors)
        results = wrapped(None, *tensors)
        for result, wanted, tolerance in zip(results, expected, (0, rounding), strict=True):
            assert (result.shape, result.dtype, result.placement) == (wanted.shape, wanted.dtype, placement), note
            if nk.rank() in placement:
                scale = 1 + np.abs(wanted).max(initial=0) if tolerance else 0
                assert_matches(result, wanted, tolerance * scale, f"{mode}, {note}")


def check_gradients(rng, run, arrays, tensors, varied, expected, wrap, note):
    """They must match NumPy's differences. At a tie, where those say nothing, they must match one rank's."""
    weights = [quarters(rng, x.shape, complex if np.iscomplexobj(x) else float) for x in expected]

    def loss(xp, *xs):
        return sum(xp.sum(xp.real(y * w)) for y, w in zip(run(xp, *xs), weights, strict=True))

    def numpy_loss(changed):
        return loss(np, *({**dict(enumerate(arrays)), **dict(zip(varied, changed, strict=True))}).values())

    gradient, reference = (
        nk.grad(lambda *xs: loss(nk, *xs), varied),
        slope(numpy_loss, [arrays[at] for at in varied], rng),
    )
    found = wrap(gradient)(*tensors)
    for at, g in zip(varied, found, strict=True):
        assert (g.shape, g.dtype, g.sbp) == (arrays[at].shape, arrays[at].dtype, tensors[at].spec.resolved().sbp), note
    if nk.rank() not in tensors[0].placement:
        return
    found = [widened(g.numpy()) for g in found]
    narrowest = min(x.real.itemsize for x in (*arrays, *expected) if x.dtype.kind in "fc")
    tolerance = {2: 1e-2, 4: 1e-4, 8: 1e-5}[narrowest]
    if reference:
        scale = 1 + abs(reference[1]) + sum(map(np.linalg.norm, found))
        error = sum(np.vdot(g, d).real for g, d in zip(found, reference[0], strict=True)) - reference[1]
        assert abs(error) < 5 * tolerance * scale, f"the gradient is off by {error}, {note}"
        return
    alone = gradient(*(nk.asarray(x, placement=nk.Placement(DEVICE, [nk.rank()])) for x in arrays))
    for g, wanted in zip(found, (widened(g.numpy()) for g in alone), strict=True):
        assert_matches(g, wanted, tolerance * (1 + np.abs(wanted).max(initial=0)), f"gradient, {note}")


def check_each(count, first, repeats):
    """Ranks take turns on the cores, so more of them run fewer programs. Each count runs its own."""
    size = nk.world_size()
    first, count = first + 400 * (size - 1), max((3 if LONG else 1) * count // size, 4)
    for seed in range(*map(int, os.environ.get("NKERN_TEST_SEEDS", f"{first}:{first + count}").split(":"))):
        try:
            with limits(seed % 2):
                check(seed, repeats)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@also_direct
def test_random_programs(target, soon_native):
    check_each(8 if target == "compiled" else 100, 0, repeats=target == "compiled" and DEVICE == "cpu")


@pytest.mark.cpu
@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("share", range(3))
def test_random_programs_as_users_run_them(share, soon_native):
    """Small eager calls are NumPy's, `jit` compiles, and repeated calls go native."""
    check_each(16, 10000 + 100 * share, repeats=True)
