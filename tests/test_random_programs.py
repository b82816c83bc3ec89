"""Seeded random programs, on random shapes, dtypes and layouts, against NumPy.

NKERN_TEST_SEEDS=first:last runs a longer or different range.
"""

import os

import numpy as np
import pytest
from layouts import assert_matches, every_sbp, placements, quarters, scattered

import nkern as nk

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 6, 8, 12, 37]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_key(rng, shape):
    key = []
    for n in shape[: rng.integers(len(shape) + 1)]:
        bounds = [pick(rng, [None, int(rng.integers(-n - 1, n + 2))]) for _ in "ab"]
        kinds = [slice(None), slice(*bounds), slice(*bounds, pick(rng, [-2, -1, 2, 3]))]
        key += [pick(rng, [*kinds, int(rng.integers(-n, n))] if n else kinds)] + [None] * (rng.random() < 0.1)
    return tuple(key)


def random_reshape(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(pick(rng, [n for n in range(1, 13) if size % n == 0]))
        size //= shape[-1]
    return (*shape, size)


def assigned(key):
    def step(xp, x, value):
        x = x.copy() if xp is np else +x
        x[key] = value
        return x

    return step


def random_step(rng, x, fresh):
    """Return a function of a namespace, `x` and further operands, and those operands. All of it is exact."""
    x = np.asarray(x)
    axis = int(rng.integers(x.ndim)) if x.ndim else None
    axes = pick(rng, [None, axis, tuple(a for a in range(x.ndim) if rng.random() < 0.5)])
    keep, number = bool(rng.integers(2)), pick(rng, [2, -1, 3, 0])
    like = tuple(pick(rng, [n, n, 1]) for n in x.shape[rng.integers(x.ndim + 1) :])
    key, shape, order = random_key(rng, x.shape), random_reshape(rng, x.size), tuple(rng.permutation(x.ndim).tolist())
    name = pick(rng, ["add", "subtract", "multiply", "maximum", "minimum"])
    dtype = pick(rng, [np.float32, np.float64, np.int64])
    steps = [
        (lambda xp, x, y: getattr(xp, name)(x, y), lambda: [fresh(like)]),
        (lambda xp, x, y: getattr(xp, name)(y, x), lambda: [fresh((2, *like) if len(like) == x.ndim < 4 else like)]),
        (lambda xp, x, y: xp.where(x > y, x, -y), lambda: [fresh(like)]),
        (lambda xp, x: x * number - x, list),
        (lambda xp, x: -x + 1, list),
        (lambda xp, x: xp.astype(xp.floor(x), dtype), list),
        (lambda xp, x: xp.sum(x, axis=axes, keepdims=keep), list),
        (lambda xp, x: x - xp.sum(x, axis=axes, keepdims=True), list),
        (lambda xp, x: x + xp.any(x > 1, axis=axes, keepdims=True), list),
        (lambda xp, x: x[key], list),
        (assigned(key), lambda: [fresh(x[key].shape[rng.integers(2) :], x.dtype)]),
        (lambda xp, x: assigned(key)(xp, x, x[key] * 2), list),
        (lambda xp, x: xp.reshape(x, shape), list),
        (lambda xp, x: xp.permute_dims(x, order), list),
        (lambda xp, x: xp.broadcast_to(x, (2, *x.shape))[..., None], list),
        (lambda xp, x: xp.reshape(xp.arange(x.size), x.shape) + x, list),
    ]
    if x.size:
        steps += [
            (lambda xp, x: xp.max(x, axis=axes, keepdims=keep), list),
            (lambda xp, x: (x - xp.min(x, axis=axes, keepdims=True)) * xp.max(x, axis=axis, keepdims=True), list),
            (lambda xp, x: xp.argmax(x, axis=axis, keepdims=keep), list),
        ]
    if x.ndim:
        other = tuple(pick(rng, EXTENTS) if a == axis else n for a, n in enumerate(x.shape))
        right = pick(rng, [(x.shape[-1],), (x.shape[-1], pick(rng, EXTENTS)), (*x.shape[:-2], x.shape[-1], 7)])
        steps += [
            (lambda xp, x, y: x @ y, lambda: [fresh(right)]),
            (lambda xp, x, y: xp.maximum(x @ y + 1, 0), lambda: [fresh(right)]),
            (lambda xp, x, y: xp.concat([x, y, x], axis=axis), lambda: [fresh(other)]),
        ]
    if x.size and x.ndim:
        n = x.shape[axis]
        steps += [
            (lambda xp, x, i: xp.take(x, i, axis=axis), lambda: [rng.integers(-n, n, pick(rng, [(), (3,), (2, 3)]))]),
            (lambda xp, x, i: xp.take_along_axis(x, i, axis=axis), lambda: [rng.integers(-n, n, other)]),
        ]
    step, operands = pick(rng, steps)
    return step, operands()


def check(seed):
    rng = np.random.default_rng(seed)
    placement, family = pick(rng, placements()), pick(rng, [np.float32, np.float32, np.float64, np.int32])

    def fresh(shape, dtype=None):
        return quarters(rng, shape, dtype or family)

    def tensor(array):
        return scattered(array, placement, pick(rng, every_sbp(placement, array.ndim)), rng)

    first = fresh(tuple(pick(rng, EXTENTS) for _ in range(rng.integers(4))))
    program, arrays, expected = [], [], [first]
    for _ in range(rng.integers(1, 7)):
        step, operands = random_step(rng, expected[-1], fresh)
        result = np.asarray(step(np, expected[-1], *operands))
        # Keep to what float32 holds exactly, so that no comparison can go the other way.
        if result.size < 20000 and result.ndim < 6 and np.all((np.abs(result) < 2000) & (result * 64 % 1 == 0)):
            program.append(step)
            arrays.append(operands)
            expected.append(result)
    middle = rng.integers(len(expected))

    def run(x, operands):
        values = [x]
        with nk.scope(placement):
            for step, others in zip(program, operands, strict=True):
                values.append(step(nk, values[-1], *others))
        return values[middle], values[-1]

    x, operands = tensor(first), [[tensor(np.asarray(array)) for array in others] for others in arrays]
    for mode, function in (("jit", nk.jit(run)), ("eager", run), ("donated", nk.jit(run, donate=0))):
        for result, wanted in zip(function(x, operands), (expected[middle], expected[-1]), strict=True):
            assert_matches(result, wanted, 0, f"seed {seed}, {mode}")


def test_random_programs(target):
    # Ranks take turns on the cores, so more of them run fewer programs, and each count runs its own.
    size = nk.world_size()
    count = 400 // size if target == "numpy" else 40 if size > 1 else 100
    default = f"{400 * (size - 1)}:{400 * (size - 1) + count}"
    for seed in range(*map(int, os.environ.get("NKERN_TEST_SEEDS", default).split(":"))):
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
