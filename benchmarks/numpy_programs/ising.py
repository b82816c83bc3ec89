"""Spins on a lattice by Metropolis sweeps of a checkerboard, which draw from a generator."""

import numpy as np

TINY = {"n": 10, "sweeps": 4}
FULL = {"n": 256, "sweeps": 30}


def setup(n, sweeps):
    return np.random.default_rng(7).choice([-1, 1], size=(n, n)), 0.44, sweeps


def run(spins, beta, sweeps):
    rng = np.random.default_rng(8)
    colour = np.indices(spins.shape).sum(axis=0) % 2
    magnetisation = []
    for _ in range(sweeps):
        for side in (0, 1):
            field = np.roll(spins, 1, 0) + np.roll(spins, -1, 0) + np.roll(spins, 1, 1) + np.roll(spins, -1, 1)
            accepted = rng.random(spins.shape) < np.exp(-2 * beta * spins * field)
            spins[accepted & (colour == side)] *= -1
        magnetisation.append(spins.mean())
    return spins, np.array(magnetisation)
