"""Electromagnetic waves on a staggered grid, driven by an antenna whose signal changes at each step."""

import numpy as np

TINY = {"nx": 14, "ny": 19, "steps": 9}
FULL = {"nx": 400, "ny": 500, "steps": 100}


def setup(nx, ny, steps):
    rng = np.random.default_rng(1)
    ez = rng.normal(0, 0.01, (nx, ny))
    hx = np.zeros((nx, ny - 1))
    hy = np.zeros((nx - 1, ny))
    signal = np.sin(0.3 * np.arange(steps))
    return ez, hx, hy, signal


def run(ez, hx, hy, signal):
    nx, ny = ez.shape
    for t in range(len(signal)):
        hx -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:-1, 1:-1] += 0.5 * (hy[1:, 1:-1] - hy[:-1, 1:-1] - hx[1:-1, 1:] + hx[1:-1, :-1])
        ez[nx // 2, ny // 3] = signal[t]
    return ez, hx, hy
