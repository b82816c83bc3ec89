"""Heat in a block, with a seven-point stencil that updates in place."""

import numpy as np

TINY = {"n": 8, "steps": 6}
FULL = {"n": 80, "steps": 40}


def setup(n, steps):
    u = np.fromfunction(lambda i, j, k: 1 + np.sin(i * j / n) * np.cos(k), (n, n + 3, n - 1))
    u[0] = 5.0
    return u, steps


def run(u, steps):
    for _ in range(steps):
        centre = u[1:-1, 1:-1, 1:-1]
        uxx = u[2:, 1:-1, 1:-1] - 2 * centre + u[:-2, 1:-1, 1:-1]
        uyy = u[1:-1, 2:, 1:-1] - 2 * centre + u[1:-1, :-2, 1:-1]
        uzz = u[1:-1, 1:-1, 2:] - 2 * centre + u[1:-1, 1:-1, :-2]
        u[1:-1, 1:-1, 1:-1] += 0.1 * (uxx + uyy + uzz)
    return u
