"""Poisson's equation by a fixed number of conjugate gradient steps, with no matrix."""

import numpy as np

TINY = {"n": 13, "iterations": 6}
FULL = {"n": 400, "iterations": 60}


def setup(n, iterations):
    charge = np.zeros((n, n + 2))
    charge[1:-1, 1:-1] = np.random.RandomState(9).normal(size=(n - 2, n))
    return charge, iterations


def apply(p):
    result = np.zeros_like(p)
    result[1:-1, 1:-1] = 4 * p[1:-1, 1:-1] - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]
    return result


def run(b, iterations):
    x = np.zeros_like(b)
    r = b.copy()
    p = r.copy()
    rr = np.vdot(r, r)
    for _ in range(iterations):
        ap = apply(p)
        alpha = rr / np.vdot(p, ap)
        x += alpha * p
        r -= alpha * ap
        previous, rr = rr, np.vdot(r, r)
        p = r + rr / previous * p
    return x
