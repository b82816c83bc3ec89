"""Gaussian elimination with no pivoting, which updates a shrinking block."""

import numpy as np

TINY = {"n": 10}
FULL = {"n": 400}


def setup(n):
    np.random.seed(13)
    a = np.random.rand(n, n)
    a[np.diag_indices(n)] += n
    return (a,)


def run(a):
    a = a.copy()
    n = len(a)
    for k in range(n - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.tril(a, -1) + np.eye(n), np.triu(a)
