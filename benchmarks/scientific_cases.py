"""A step of each scientific example, in the form of `cases` and in float64. Ours is the example's own function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Call, example, jax

FEATURES, CLUSTERS = 16, 16
RATE = 0.2
CHECKED_STEPS = 3


def least_bytes(name: str, size: int) -> int:
    """The traffic to and from memory that a step cannot avoid.

    K-means reads the points, and heat reads one grid and writes another. Two sums cut conjugate gradients into three
    passes: one reads p, one reads p and updates r, and one reads r and updates x and p.
    """
    return 8 * {"kmeans": size * FEATURES, "heat": 2 * size**2, "conjugate_gradients": 9 * size**2}[name]


def _stepping(step: Callable[..., Any], state: Any, read: Callable[[Any], Any] = np.array) -> Call:
    """Each call advances the state. Its first array is compared after a few steps."""

    def call() -> None:
        nonlocal state
        state = step(*state)

    for _ in range(CHECKED_STEPS):
        call()
    call.result = read(state[0])  # type: ignore[attr-defined]
    return call


def _gathered(x: Any) -> Any:
    return x.numpy().copy()


def _jax_stepping(step: Callable[..., Any], state: Any, donate: tuple[int, ...]) -> Call:
    compiled, wait = jax(wide=True).jit(step, donate_argnums=donate), jax().block_until_ready
    return _stepping(lambda *state: wait(compiled(*state)), list(map(jax().numpy.array, state)))


def _grid(size: int) -> Any:
    """Random values inside a border of zeros."""
    return np.pad(np.random.default_rng(0).random((size - 2, size - 2)), 1)


def _neighbours(u: Any) -> Any:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def kmeans(contender: str, size: int) -> Call:
    """The contender "JAX product" sums the clusters by a product, and "JAX" by a scatter."""
    points = np.random.default_rng(0).standard_normal((size, FEATURES))
    centres = points[:CLUSTERS].copy()
    if contender.startswith("nkern"):
        import nkern as nk

        ours, state = example("kmeans").step, (nk.asarray(centres), nk.asarray(points, sbp=nk.S(0)))
        return _stepping(lambda centres, points: (ours(points, centres), points), state, _gathered)
    if contender.startswith("Numba"):
        import handwritten

        return _stepping(handwritten.kmeans(FEATURES, CLUSTERS), (centres, handwritten.rows(points, 0)))
    xp = np if contender == "NumPy" else jax().numpy

    def step(centres: Any, points: Any) -> Any:
        labels = xp.argmin(xp.sum(centres * centres, axis=1) - points @ (2 * centres.T), axis=1)
        counts = (np.bincount(labels, None, CLUSTERS) if xp is np else xp.bincount(labels, length=CLUSTERS))[:, None]
        if contender == "JAX":
            sums = jax().ops.segment_sum(points, labels, CLUSTERS)
        else:
            sums = (labels == xp.arange(CLUSTERS)[:, None]).astype(points.dtype) @ points
        return xp.where(counts > 0, sums / counts, centres), points

    return _stepping(step, (centres, points)) if xp is np else _jax_stepping(step, (centres, points), (1,))


def conjugate_gradients(contender: str, size: int) -> Call:
    """The contender "JAX pad" keeps no border, and pads the direction in each step."""
    p = _grid(size)
    if contender.startswith("nkern"):
        import nkern as nk

        ours = example("conjugate_gradients")
        return _stepping(ours.step, ours.start(nk.asarray(p, sbp=nk.S(0))), _gathered)
    r = p[1:-1, 1:-1].copy()
    x, squared = np.zeros_like(r), np.vdot(r, r)
    if contender.startswith("Numba"):
        import handwritten

        state = handwritten.rows(x, 0), handwritten.rows(r, 0), handwritten.rows(p, 1), squared
        return _stepping(handwritten.conjugate_gradients, state, handwritten.joined)

    def in_numpy(x: Any, r: Any, p: Any, squared: Any) -> Any:
        inner = p[1:-1, 1:-1]
        product = 4 * inner - _neighbours(p)
        alpha = squared / np.einsum("ij,ij", inner, product)
        x += alpha * inner
        r -= alpha * product
        new_squared = np.vdot(r, r)
        inner *= new_squared / squared
        inner += r
        return x, r, p, new_squared

    if contender == "NumPy":
        return _stepping(in_numpy, (x, r, p, squared))
    jnp, pads = jax().numpy, contender == "JAX pad"

    def in_jax(x: Any, r: Any, p: Any, squared: Any) -> Any:
        inner = p if pads else p[1:-1, 1:-1]
        product = 4 * inner - _neighbours(jnp.pad(p, 1) if pads else p)
        alpha = squared / jnp.vdot(inner, product)
        x, r = x + alpha * inner, r - alpha * product
        new_squared = jnp.vdot(r, r)
        inner = r + new_squared / squared * inner
        return x, r, inner if pads else p.at[1:-1, 1:-1].set(inner), new_squared

    return _jax_stepping(in_jax, (x, r, r if pads else p, squared), (0, 1, 2))


def heat(contender: str, size: int) -> Call:
    """Each contender alternates between two grids. "JAX pad" pads the new inside, and "JAX" assigns it."""
    u = _grid(size)
    if contender.startswith("nkern"):
        import nkern as nk

        ours = example("heat")
        grid = nk.asarray(u, placement=ours.mesh(), sbp=(nk.S(0), nk.S(1)))
        return _stepping(lambda u, new: ours.step(u, new) or (new, u), (grid, nk.zeros_like(grid)), _gathered)
    if contender.startswith("Numba"):
        import handwritten

        state = handwritten.rows(u, 1), handwritten.rows(u, 1)
        return _stepping(handwritten.heat(RATE), state, lambda u: np.pad(handwritten.joined(u[1:-1]), [(1, 1), (0, 0)]))

    def inside(u: Any) -> Any:
        return (1 - 4 * RATE) * u[1:-1, 1:-1] + RATE * _neighbours(u)

    def in_numpy(u: Any, new: Any) -> Any:
        new[1:-1, 1:-1] = inside(u)
        return new, u

    if contender == "NumPy":
        return _stepping(in_numpy, (u, np.zeros_like(u)))
    jnp = jax(wide=True).numpy

    def in_jax(u: Any, new: Any) -> Any:
        return jnp.pad(inside(u), 1) if contender == "JAX pad" else new.at[1:-1, 1:-1].set(inside(u))

    # The grids are swapped outside, where that copies nothing.
    theirs = jax().jit(in_jax, donate_argnums=1, keep_unused=True)
    return _stepping(lambda u, new: (theirs(u, new).block_until_ready(), u), (jnp.array(u), jnp.array(u)))


def heat_steps(contender: str, size: int, steps: int) -> Call:
    """The contender "nkern step by step" calls the example's step for each, and the other runs them as one loop."""
    import nkern as nk

    ours = example("heat")
    grid = nk.asarray(_grid(size), placement=ours.mesh(), sbp=(nk.S(0), nk.S(1)))
    grids = grid, nk.zeros_like(grid)

    def step(_: Any, grids: Any) -> Any:
        u, new = grids
        ours.step(u, new)
        return new, u

    loop = nk.jit(lambda grids: nk.fori_loop(0, steps, step, grids), donate=0)

    def call() -> None:
        nonlocal grids
        if "step by step" in contender:
            for at in range(steps):
                grids = step(at, grids)
        else:
            grids = loop(grids)

    call()
    call.result = _gathered(grids[0])  # type: ignore[attr-defined]
    return call
