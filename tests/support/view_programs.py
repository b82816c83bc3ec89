"""Random programs that take views and write through them, written so that NumPy and nkern can both run them.

A program works on a list of arrays. Each step is a function of a namespace and that list, and may add to it.
"""

import numpy as np
from layouts import quarters
from programs import beside, number, pick, random_axes, random_key, random_reshape


def _views(rng, x):
    key, shape, order = random_key(rng, x.shape), random_reshape(rng, x.size or 1), rng.permutation(x.ndim).tolist()
    (axis, axes), k = random_axes(rng, x), number(rng, -1, 2)
    steps = [
        *[lambda xp, x: x[key]] * 4,
        lambda xp, x: x[(*key, ...)],
        *[lambda xp, x: x.reshape(shape)] * 2,
        lambda xp, x: x.reshape(-1),
        lambda xp, x: xp.ravel(x),
        lambda xp, x: x.T,
        lambda xp, x: xp.permute_dims(x, order),
        lambda xp, x: xp.flip(x, axes),
        lambda xp, x: xp.squeeze(xp.expand_dims(x, 0)),
        lambda xp, x: xp.atleast_2d(x),
        lambda xp, x: xp.asarray(x),
        lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
        lambda xp, x: x.real,
        lambda xp, x: x.imag if np.iscomplexobj(x) else x.conj(),
    ]
    steps += [
        lambda xp, x: xp.array_split(x, 3, axis)[k],
        lambda xp, x: xp.split(x, [k, -1], axis)[1],
        lambda xp, x: xp.unstack(x, axis=axis)[k],
        lambda xp, x: xp.moveaxis(x, axis, -1),
        lambda xp, x: [*x][-1],
        lambda xp, x: x[xp.argmax(x.real) % len(x)],
    ] * (x.ndim > 0)
    return steps + [
        lambda xp, x: xp.diagonal(x, k, *order[:2]),
        lambda xp, x: xp.einsum("ii...->...i", x[: min(x.shape[:2]), : min(x.shape[:2])]),
        lambda xp, x: np.rot90(x, k),
    ] * (x.ndim > 1)


def _new(rng, x):
    axis = random_axes(rng, x)[1]
    return [
        lambda xp, x: x.copy(),
        lambda xp, x: xp.copy(x) if x.ndim else x,
        lambda xp, x: x.flatten(),
        lambda xp, x: x * 1,
        lambda xp, x: x - xp.flip(x),
        lambda xp, x: x + x.T,
        lambda xp, x: xp.where(x.real > 99, 0, x),
        lambda xp, x: xp.ones_like(x),
        lambda xp, x: x.astype(x.dtype),
        lambda xp, x: x.sum(axis).copy(),
        lambda xp, x: x.sum(),
        lambda xp, x: x.flat[::2],
        lambda xp, x: x[..., [0, -1]] if x.ndim else x,
        lambda xp, x: x[:, np.arange(x.shape[1]) != 1] if x.ndim > 1 else x,
        lambda xp, x: x[[0, -1]] if x.ndim else x,
        lambda xp, x: xp.concatenate([x, x], -1) if x.ndim else x,
        lambda xp, x: xp.stack([x, x], -1),
        lambda xp, x: xp.roll(x, 1, 0) if x.ndim else x,
        lambda xp, x: xp.cumsum(x, 0) if x.ndim else x,
        lambda xp, x: xp.asarray(np.arange(12.0).reshape(2, 3, 2).transpose(1, 2, 0)),
    ]


def _writes(rng, x, others):
    key, value = random_key(rng, x.shape), float(number(rng, -3, 3))
    array, mask = quarters(rng, beside(rng, x.shape), float), rng.random(x.shape) < 0.5
    other = pick(rng, [at for at, y in others if y.shape == x.shape and y.dtype == x.dtype])

    def assign(xp, pool, at):
        pool[at][key] = value

    def add_to_part(xp, pool, at):
        pool[at][key] += value

    def add(xp, pool, at):
        pool[at] += array

    def subtract_other(xp, pool, at):
        pool[at] -= pool[other]

    def assign_other(xp, pool, at):
        pool[at][key] = xp.flip(pool[other])[key]

    def assign_masked(xp, pool, at):
        pool[at][mask] = value

    def assign_listed(xp, pool, at):
        pool[at][[-1, 0]] = pool[at][[0, -1]]

    def assign_flat(xp, pool, at):
        pool[at].flat[1::3] = value

    def double_rows(xp, pool, at):
        for row in pool[at]:
            row *= 2

    def fill(xp, pool, at):
        pool[at].fill(value)

    def negate(xp, pool, at):
        np.negative(pool[other], out=pool[at])

    def copy_to(xp, pool, at):
        np.copyto(pool[at], array, where=mask)

    if isinstance(x, np.generic):
        return [add, subtract_other]
    steps = [assign, add_to_part, add, subtract_other, assign_other, assign_masked, assign_flat, fill, negate, copy_to]
    return steps + [assign_listed, double_rows] * (x.ndim > 0 and 0 < len(x) < 6)


def random_program(rng, length):
    """Return the first arrays, and steps that NumPy has taken on copies of them."""
    shape = tuple(pick(rng, [1, 2, 3, 4, 4, 5, 6, 7]) for _ in range(pick(rng, [1, 2, 2, 2, 3])))
    first = [quarters(rng, shape, pick(rng, [float, float, float, complex])), quarters(rng, shape[1:], float)]
    pool, steps = [x.copy() for x in first], []
    while len(steps) < length:
        at = pick(rng, [number(rng, 0, len(pool) - 1), len(pool) - 1, 0])
        kind = pick(rng, [_views, _views, _views, _new, _writes, _writes, _writes])
        if kind is _writes and (isinstance(pool[at], np.generic) or pool[at].flags.writeable):
            step = _writing(pick(rng, _writes(rng, pool[at], list(enumerate(pool)))), at)
        else:
            step = _adding(pick(rng, (_views if kind is _writes else kind)(rng, pool[at])), at)
        try:
            step(np, pool)
        except (ValueError, IndexError, ZeroDivisionError):
            continue
        steps.append(step)
    return first, steps


def _writing(write, at):
    return lambda xp, pool: write(xp, pool, at)


def _adding(make, at):
    return lambda xp, pool: pool.append(make(xp, pool[at]))


def run(xp, steps, *pool):
    """Take some steps, and return the list."""
    pool = list(pool)
    for step in steps:
        step(xp, pool)
    return pool
