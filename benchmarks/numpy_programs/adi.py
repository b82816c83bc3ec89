"""Heat on a plate by alternating directions: the Thomas algorithm sweeps rows, and then columns."""

import numpy as np

TINY = {"n": 10, "steps": 2}
FULL = {"n": 200, "steps": 10}


def setup(n, steps):
    x = np.linspace(0, np.pi, n)
    return np.outer(np.sin(x), np.sin(2 * x)) + x, 0.8, steps


def run(u, r, steps):
    n = u.shape[0]
    v = u.copy()
    c = np.zeros(n)
    d = np.zeros((n, n))
    for i in range(1, n - 1):
        c[i] = r / (1 + 2 * r - r * c[i - 1])
    for _ in range(steps):
        d[0, 1:-1] = u[0, 1:-1]
        for i in range(1, n - 1):
            explicit = r * u[i, :-2] + (1 - 2 * r) * u[i, 1:-1] + r * u[i, 2:]
            d[i, 1:-1] = (explicit + r * d[i - 1, 1:-1]) * c[i] / r
        for i in range(n - 2, 0, -1):
            v[i, 1:-1] = d[i, 1:-1] + c[i] * v[i + 1, 1:-1]
        d[1:-1, 0] = v[1:-1, 0]
        for j in range(1, n - 1):
            explicit = r * v[:-2, j] + (1 - 2 * r) * v[1:-1, j] + r * v[2:, j]
            d[1:-1, j] = (explicit + r * d[1:-1, j - 1]) * c[j] / r
        for j in range(n - 2, 0, -1):
            u[1:-1, j] = d[1:-1, j] + c[j] * u[1:-1, j + 1]
    return u
