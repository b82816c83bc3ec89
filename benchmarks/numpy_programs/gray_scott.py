"""Two chemicals that react and diffuse on a torus, with `np.roll`."""

import numpy as np

TINY = {"n": 14, "steps": 6}
FULL = {"n": 256, "steps": 100}


def setup(n, steps):
    np.random.seed(2)
    u = np.ones((n, n)) - 0.02 * np.random.rand(n, n)
    v = 0.02 * np.random.rand(n, n)
    middle = slice(n // 3, n // 2)
    u[middle, middle] = 0.5
    v[middle, middle] = 0.25
    return u, v, 0.035, 0.06, steps


def laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


def run(u, v, feed, kill, steps):
    for _ in range(steps):
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + feed * (1 - u)
        v = v + 0.08 * laplacian(v) + reaction - (feed + kill) * v
    return u, v
