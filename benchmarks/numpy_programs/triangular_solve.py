"""Forward and back substitution, a row at a time."""

import numpy as np

TINY = {"n": 11}
FULL = {"n": 1500}


def setup(n):
    rng = np.random.default_rng(12)
    lower = np.tril(rng.random((n, n))) / n + np.eye(n)
    return lower, lower.T.copy(), rng.random(n)


def run(lower, upper, b):
    n = len(b)
    y = np.zeros(n)
    for i in range(n):
        y[i] = (b[i] - lower[i, :i] @ y[:i]) / lower[i, i]
    x = np.zeros(n)
    for i in reversed(range(n)):
        x[i] = (y[i] - np.dot(upper[i, i + 1 :], x[i + 1 :])) / upper[i, i]
    return x
