"""The QR factors by modified Gram-Schmidt, a pair of columns at a time."""

import numpy as np

TINY = {"rows": 13, "columns": 5}
FULL = {"rows": 300, "columns": 80}


def setup(rows, columns):
    return (np.random.default_rng(14).standard_normal((rows, columns)),)


def run(a):
    q = np.array(a)
    n = q.shape[1]
    r = np.zeros((n, n))
    for k in range(n):
        r[k, k] = np.linalg.norm(q[:, k])
        q[:, k] /= r[k, k]
        for j in range(k + 1, n):
            r[k, j] = q[:, k].dot(q[:, j])
            q[:, j] -= r[k, j] * q[:, k]
    return q, r
