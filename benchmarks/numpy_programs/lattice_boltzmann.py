"""Flow past a cylinder on a D2Q9 lattice, with bounce-back through a mask."""

import numpy as np

TINY = {"nx": 17, "ny": 10, "steps": 4}
FULL = {"nx": 300, "ny": 100, "steps": 30}

CX = [0, 1, 0, -1, 0, 1, -1, -1, 1]
CY = [0, 0, 1, 0, -1, 1, 1, -1, -1]
OPPOSITE = [0, 3, 4, 1, 2, 7, 8, 5, 6]
WEIGHTS = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4


def equilibrium(rho, ux, uy):
    feq = np.empty((9, *rho.shape))
    speed = ux**2 + uy**2
    for i in range(9):
        cu = CX[i] * ux + CY[i] * uy
        feq[i] = WEIGHTS[i] * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * speed)
    return feq


def setup(nx, ny, steps):
    x, y = np.meshgrid(np.arange(nx), np.arange(ny), indexing="ij")
    solid = (x - nx / 4) ** 2 + (y - ny / 2) ** 2 < (ny / 5) ** 2
    f = equilibrium(np.ones((nx, ny)), np.full((nx, ny), 0.08), 0.01 * np.sin(2 * np.pi * x / nx))
    return f, solid, 1.2, steps


def run(f, solid, omega, steps):
    for _ in range(steps):
        rho = f.sum(axis=0)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
        out = f - omega * (f - equilibrium(rho, ux, uy))
        for i in range(9):
            out[i, solid] = f[OPPOSITE[i], solid]
        for i in range(9):
            f[i] = np.roll(out[i], (CX[i], CY[i]), axis=(0, 1))
    return f
