"""Laplace's equation by over-relaxation, an element at a time."""

import numpy as np

TINY = {"n": 7, "sweeps": 2}
FULL = {"n": 50, "sweeps": 4}


def setup(n, sweeps):
    phi = np.ones((n, n + 1))
    phi[0, :] = 100
    return phi, 1.5, sweeps


def run(phi, omega, sweeps):
    rows, columns = phi.shape
    for _ in range(sweeps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                mean = (phi[i + 1, j] + phi[i - 1, j] + phi[i, j + 1] + phi[i, j - 1]) / 4
                phi[i, j] += omega * (mean - phi[i, j])
    return phi
