"""Cholesky's factor by rows, with a dot product for each element."""

import numpy as np

TINY = {"n": 7}
FULL = {"n": 100}


def setup(n):
    t = np.linspace(0, 10, n)
    covariance = np.exp(-np.abs(np.subtract.outer(t, t)))
    return (covariance + 0.1 * np.identity(n),)


def run(a):
    factor = np.zeros_like(a)
    for i in range(a.shape[0]):
        for j in range(i):
            factor[i, j] = (a[i, j] - np.dot(factor[i, :j], factor[j, :j])) / factor[j, j]
        factor[i, i] = np.sqrt(a[i, i] - np.dot(factor[i, :i], factor[i, :i]))
    return factor
