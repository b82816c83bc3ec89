"""A sparse matrix times a vector, whose rows are slices with bounds from an array."""

import numpy as np

TINY = {"n": 14, "most": 4}
FULL = {"n": 4000, "most": 60}


def setup(n, most):
    rng = np.random.default_rng(15)
    starts = np.r_[0, np.cumsum(rng.integers(0, most, n))]
    entries = int(starts[-1])
    return starts, rng.integers(0, n, entries), rng.random(entries), rng.random(n)


def run(starts, columns, values, x):
    y = np.empty(starts.size - 1)
    for i in range(y.size):
        row = slice(starts[i], starts[i + 1])
        y[i] = values[row] @ x[columns[row]]
    return y
