"""Flow in a box with a moving lid, by projection: move the fluid, relax the pressure, and subtract its gradient."""

import numpy as np

TINY = {"n": 11, "steps": 4, "sweeps": 5}
FULL = {"n": 101, "steps": 40, "sweeps": 30}


def setup(n, steps, sweeps):
    u = np.zeros((n, n))
    v = np.zeros((n, n))
    p = np.zeros((n, n))
    u[-1, :] = 1
    h = 1 / (n - 1)
    viscosity = 0.05
    dt = 0.1 * h**2 / viscosity
    return u, v, p, h, dt, viscosity, steps, sweeps


def ddx(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def ddy(f, h):
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def neighbours(f):
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


def rate(f, u, v, h, viscosity):
    diffusion = viscosity * (neighbours(f) - 4 * f[1:-1, 1:-1]) / h**2
    return diffusion - u[1:-1, 1:-1] * ddx(f, h) - v[1:-1, 1:-1] * ddy(f, h)


def run(u, v, p, h, dt, viscosity, steps, sweeps):
    for _ in range(steps):
        du = rate(u, u, v, h, viscosity)
        dv = rate(v, u, v, h, viscosity)
        u[1:-1, 1:-1] += dt * du
        v[1:-1, 1:-1] += dt * dv
        source = (ddx(u, h) + ddy(v, h)) / dt
        for _ in range(sweeps):
            p[1:-1, 1:-1] = (neighbours(p) - h**2 * source) / 4
            p[:, 0] = p[:, 1]
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[-1, :] = 0
        u[1:-1, 1:-1] -= dt * ddx(p, h)
        v[1:-1, 1:-1] -= dt * ddy(p, h)
    return u, v, p
