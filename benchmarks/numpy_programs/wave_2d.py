"""A drum's membrane, by leapfrog steps that rotate three buffers."""

import numpy as np

TINY = {"nx": 17, "ny": 13, "steps": 8}
FULL = {"nx": 600, "ny": 500, "steps": 100}


def setup(nx, ny, steps):
    x, y = np.mgrid[0 : 1 : nx * 1j, 0 : 1 : ny * 1j]
    shape = np.exp(-60 * ((x - 0.3) ** 2 + (y - 0.5) ** 2))
    shape[0, :] = shape[-1, :] = shape[:, 0] = shape[:, -1] = 0
    return shape, 0.5, steps


def run(shape, courant, steps):
    old = shape.copy()
    u = shape.copy()
    new = np.zeros(shape.shape)
    for _ in range(steps):
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + courant**2 * laplacian
        old, u, new = u, new, old
    return u
