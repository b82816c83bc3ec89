"""Lorenz's attractor by Runge-Kutta steps on a vector of three numbers."""

import numpy as np

TINY = {"steps": 6}
FULL = {"steps": 500}


def setup(steps):
    return np.array([1.0, 1.0, 20.0]), 0.005, steps


def slope(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def run(start, dt, steps):
    path = np.empty((steps + 1, 3))
    path[0] = start
    for t in range(steps):
        k1 = slope(path[t])
        k2 = slope(path[t] + dt / 2 * k1)
        k3 = slope(path[t] + dt / 2 * k2)
        k4 = slope(path[t] + dt * k3)
        path[t + 1] = path[t] + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path
