"""Heat in a rod, by explicit steps between two buffers."""

import numpy as np

TINY = {"n": 37, "steps": 7}
FULL = {"n": 4000, "steps": 1500}


def setup(n, steps):
    x = np.linspace(0, 1, n)
    u = 1 + np.exp(-50 * (x - 0.4) ** 2)
    return u, u.copy(), 0.4, steps


def run(u, v, r, steps):
    for _ in range(steps):
        v[1:-1] = u[1:-1] + r * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[1:-1] = v[1:-1] + r * (v[2:] - 2 * v[1:-1] + v[:-2])
    return u
