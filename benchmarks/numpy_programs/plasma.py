"""Two beams of electrons in one dimension: particles in cells, with `np.bincount` and index arrays."""

import numpy as np

TINY = {"particles": 203, "cells": 11, "steps": 4}
FULL = {"particles": 200_000, "cells": 256, "steps": 20}


def setup(particles, cells, steps):
    rng = np.random.default_rng(5)
    x = rng.uniform(0, cells, particles)
    v = rng.normal(1, 0.2, particles)
    v[::2] *= -1
    return x, v, 0.1, cells, steps


def run(x, v, dt, cells, steps):
    for _ in range(steps):
        left = np.floor(x).astype(int)
        share = x - left
        left %= cells
        right = (left + 1) % cells
        density = np.bincount(left, weights=1 - share, minlength=cells)
        density += np.bincount(right, weights=share, minlength=cells)
        field = np.cumsum(1 - density * cells / x.size)
        field -= field.mean()
        v = v - dt * ((1 - share) * field[left] + share * field[right])
        x = np.mod(x + dt * v, cells)
    return x, v
