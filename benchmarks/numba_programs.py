"""The whole-array programs as a user of Numba writes them: explicit loops, fused by hand, with no temporaries.

Each takes the arguments of the `run` in `numpy_programs` that has its name. Numba has no FFT, so the spectral programs
have no form here.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import prange
from numpy_programs import lattice_boltzmann as lattice

CX, CY, OPPOSITE, WEIGHTS = map(tuple, (lattice.CX, lattice.CY, lattice.OPPOSITE, lattice.WEIGHTS))
# A scatter has a private array for each of so many shares of its input, so that threads do not collide.
SHARES = numba.get_num_threads()

inlined = numba.njit(inline="always", fastmath=True, error_model="numpy")


def forms(name: str) -> list[Callable[..., Any]]:
    """Return a program compiled for one thread, and for all."""
    function = globals()[name]
    return [numba.njit(function, parallel=parallel, fastmath=True, error_model="numpy") for parallel in (False, True)]


@inlined
def _neighbours(f, i, j):
    return f[i, j + 1] + f[i, j - 1] + f[i + 1, j] + f[i - 1, j]


def diffusion_1d(u, v, r, steps):
    for _ in range(steps):
        for i in prange(len(u) - 2):
            v[i + 1] = u[i + 1] + r * (u[i + 2] - 2 * u[i + 1] + u[i])
        for i in prange(len(u) - 2):
            u[i + 1] = v[i + 1] + r * (v[i + 2] - 2 * v[i + 1] + v[i])
    return u


def wave_2d(shape, courant, steps):
    nx, ny = shape.shape
    old = shape.copy()
    u = shape.copy()
    for _ in range(steps):
        for i in prange(1, nx - 1):
            for j in range(1, ny - 1):
                old[i, j] = 2 * u[i, j] - old[i, j] + courant**2 * (_neighbours(u, i, j) - 4 * u[i, j])
        old, u = u, old
    return u


def heat_3d(u, steps):
    nx, ny, nz = u.shape
    new = u.copy()
    for _ in range(steps):
        for i in prange(1, nx - 1):
            for j in range(1, ny - 1):
                for k in range(1, nz - 1):
                    across = u[i + 1, j, k] + u[i - 1, j, k] + u[i, j + 1, k] + u[i, j - 1, k]
                    new[i, j, k] = u[i, j, k] + 0.1 * (across + u[i, j, k + 1] + u[i, j, k - 1] - 6 * u[i, j, k])
        u, new = new, u
    return u


def maxwell_2d(ez, hx, hy, signal):
    nx, ny = ez.shape
    for t in range(len(signal)):
        for i in prange(nx):
            for j in range(ny - 1):
                hx[i, j] -= 0.5 * (ez[i, j + 1] - ez[i, j])
            if i < nx - 1:
                for j in range(ny):
                    hy[i, j] += 0.5 * (ez[i + 1, j] - ez[i, j])
        for i in prange(1, nx - 1):
            for j in range(1, ny - 1):
                ez[i, j] += 0.5 * (hy[i, j] - hy[i - 1, j] - hx[i, j] + hx[i, j - 1])
        ez[nx // 2, ny // 3] = signal[t]
    return ez, hx, hy


@inlined
def _rate(f, u, v, i, j, h, viscosity):
    advection = u[i, j] * (f[i, j + 1] - f[i, j - 1]) + v[i, j] * (f[i + 1, j] - f[i - 1, j])
    return viscosity * (_neighbours(f, i, j) - 4 * f[i, j]) / h**2 - advection / (2 * h)


def cavity_flow(u, v, p, h, dt, viscosity, steps, sweeps):
    n = len(u)
    moved_u, moved_v, relaxed, source = u.copy(), v.copy(), p.copy(), np.empty_like(p)
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                moved_u[i, j] = u[i, j] + dt * _rate(u, u, v, i, j, h, viscosity)
                moved_v[i, j] = v[i, j] + dt * _rate(v, u, v, i, j, h, viscosity)
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                divergence = moved_u[i, j + 1] - moved_u[i, j - 1] + moved_v[i + 1, j] - moved_v[i - 1, j]
                source[i, j] = divergence * h / (2 * dt)
        for _ in range(sweeps):
            for i in prange(1, n - 1):
                for j in range(1, n - 1):
                    relaxed[i, j] = (_neighbours(p, i, j) - source[i, j]) / 4
                relaxed[i, 0] = relaxed[i, 1]
                relaxed[i, n - 1] = relaxed[i, n - 2]
            for j in range(n):
                relaxed[0, j] = relaxed[1, j]
            p, relaxed = relaxed, p
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                u[i, j] = moved_u[i, j] - dt * (p[i, j + 1] - p[i, j - 1]) / (2 * h)
                v[i, j] = moved_v[i, j] - dt * (p[i + 1, j] - p[i - 1, j]) / (2 * h)
    return u, v, p


@inlined
def _wrap(f):
    """Fill the ghost cells of a periodic grid."""
    rows, columns = f.shape
    for i in range(rows):
        f[i, 0] = f[i, columns - 2]
        f[i, columns - 1] = f[i, 1]
    for j in range(columns):
        f[0, j] = f[rows - 2, j]
        f[rows - 1, j] = f[1, j]


@numba.njit
def _with_ghosts(f):
    padded = np.zeros((f.shape[0] + 2, f.shape[1] + 2), f.dtype)
    for i in range(f.shape[0]):
        for j in range(f.shape[1]):
            padded[i + 1, j + 1] = f[i, j]
    return padded


def gray_scott(u0, v0, feed, kill, steps):
    n = len(u0)
    u, v = _with_ghosts(u0), _with_ghosts(v0)
    new_u, new_v = np.empty_like(u), np.empty_like(v)
    for _ in range(steps):
        _wrap(u)
        _wrap(v)
        for i in prange(1, n + 1):
            for j in range(1, n + 1):
                a, b = u[i, j], v[i, j]
                reaction = a * b * b
                new_u[i, j] = a + 0.16 * (_neighbours(u, i, j) - 4 * a) - reaction + feed * (1 - a)
                new_v[i, j] = b + 0.08 * (_neighbours(v, i, j) - 4 * b) + reaction - (feed + kill) * b
        u, new_u = new_u, u
        v, new_v = new_v, v
    return u[1:-1, 1:-1], v[1:-1, 1:-1]


def life(board, steps):
    rows, columns = board.shape
    old = _with_ghosts(board)
    new = old.copy()
    for _ in range(steps):
        for i in prange(1, rows + 1):
            for j in range(1, columns + 1):
                corners = old[i - 1, j - 1] + old[i - 1, j + 1] + old[i + 1, j - 1] + old[i + 1, j + 1]
                count = np.uint8(corners + _neighbours(old, i, j))
                new[i, j] = (count == 3) | ((old[i, j] == 1) & (count == 2))
        old, new = new, old
    return old[1:-1, 1:-1]


def lattice_boltzmann(f, solid, omega, steps):
    _, nx, ny = f.shape
    new = np.empty_like(f)
    for _ in range(steps):
        for x in prange(nx):
            # A line at a time, so that the inner loops are contiguous and vectorise.
            rho, ux, uy, out = np.empty(ny), np.empty(ny), np.empty(ny), np.empty(ny)
            for y in range(ny):
                east, west = f[1, x, y] + f[5, x, y] + f[8, x, y], f[3, x, y] + f[6, x, y] + f[7, x, y]
                north, south = f[2, x, y] + f[5, x, y] + f[6, x, y], f[4, x, y] + f[7, x, y] + f[8, x, y]
                rho[y] = east + west + f[0, x, y] + f[2, x, y] + f[4, x, y]
                ux[y] = (east - west) / rho[y]
                uy[y] = (north - south) / rho[y]
            for i in range(9):
                cx, cy, weight, opposite = CX[i], CY[i], WEIGHTS[i], OPPOSITE[i]
                for y in range(ny):
                    cu = cx * ux[y] + cy * uy[y]
                    settled = weight * rho[y] * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (ux[y] ** 2 + uy[y] ** 2))
                    collided, bounced = f[i, x, y] - omega * (f[i, x, y] - settled), f[opposite, x, y]
                    out[y] = bounced if solid[x, y] else collided
                line = new[i, (x + cx + nx) % nx]
                shifted = line[1 + cy :]
                for y in range(ny - 2):
                    shifted[y] = out[y + 1]
                line[cy] = out[0]
                line[(ny - 1 + cy) % ny] = out[ny - 1]
        f, new = new, f
    return f


def nbody(position, velocity, mass, dt, steps):
    n = len(mass)
    energy, a = np.empty(steps), np.empty((n, 3))
    # Separate coordinates let the inner loop vectorise.
    x, y, z = np.empty(n), np.empty(n), np.empty(n)
    for t in range(-1, steps):
        for i in range(n):
            if t >= 0:
                for k in range(3):
                    velocity[i, k] += a[i, k] * dt / 2
                    position[i, k] += velocity[i, k] * dt
            x[i], y[i], z[i] = position[i, 0], position[i, 1], position[i, 2]
        for i in prange(n):
            ax = ay = az = 0.0
            for j in range(n):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                r2 = dx * dx + dy * dy + dz * dz + 0.01
                pull = mass[j] / (r2 * np.sqrt(r2))
                ax += pull * dx
                ay += pull * dy
                az += pull * dz
            a[i, 0], a[i, 1], a[i, 2] = ax, ay, az
        if t >= 0:
            total = 0.0
            for i in range(n):
                for k in range(3):
                    velocity[i, k] += a[i, k] * dt / 2
                    total += mass[i] * velocity[i, k] ** 2
            energy[t] = total / 2
    return position, velocity, energy


def plasma(x, v, dt, cells, steps):
    x, v, n = x.copy(), v.copy(), len(x)
    # One more cell at the end stands for the first.
    density, field = np.empty((SHARES, cells + 16)), np.empty(cells + 1)
    for _ in range(steps):
        for part in prange(SHARES):
            own = density[part]
            for cell in range(cells + 1):
                own[cell] = 0
            for i in range(part * n // SHARES, (part + 1) * n // SHARES):
                left = int(x[i])
                own[left] += 1 - (x[i] - left)
                own[left + 1] += x[i] - left
            own[0] += own[cells]
        running = total = 0.0
        for cell in range(cells):
            running += 1
            for part in range(SHARES):
                running -= density[part, cell] * cells / n
            field[cell] = running
            total += running
        field[cells] = field[0]
        mean = total / cells
        for i in prange(n):
            left = int(x[i])
            share = x[i] - left
            v[i] -= dt * ((1 - share) * field[left] + share * field[left + 1] - mean)
            moved = x[i] + dt * v[i]
            x[i] = moved - cells * np.floor(moved / cells)
    return x, v


def mandelbrot(c, iterations):
    count = np.empty(c.shape, np.int64)
    for i in prange(c.shape[0]):
        for j in range(c.shape[1]):
            z, n = 0j, 0
            while n < iterations and z.real**2 + z.imag**2 < 4:
                z = z * z + c[i, j]
                n += 1
            count[i, j] = n - 1
    return count


def conjugate_gradients(b, iterations):
    rows, columns = b.shape
    x, ap, r, p = np.zeros_like(b), np.empty_like(b), b.copy(), b.copy()
    rr = np.sum(b * b)
    for _ in range(iterations):
        curvature = 0.0
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                ap[i, j] = 4 * p[i, j] - _neighbours(p, i, j)
                curvature += p[i, j] * ap[i, j]
        alpha, residual = rr / curvature, 0.0
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                r[i, j] -= alpha * ap[i, j]
                residual += r[i, j] ** 2
        beta, rr = residual / rr, residual
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                x[i, j] += alpha * p[i, j]
                p[i, j] = r[i, j] + beta * p[i, j]
    return x


def radial_profile(image, rings):
    rows, columns = image.shape
    total = x_moment = y_moment = 0.0
    for y in prange(rows):
        for x in range(columns):
            total += image[y, x]
            x_moment += x * image[y, x]
            y_moment += y * image[y, x]
    x_centre, y_centre, scale = x_moment / total, y_moment / total, 2 * rings / rows
    light, pixels = np.zeros((SHARES, rings)), np.zeros((SHARES, rings))
    for part in prange(SHARES):
        for y in range(part * rows // SHARES, (part + 1) * rows // SHARES):
            for x in range(columns):
                ring = int(np.sqrt((x - x_centre) ** 2 + (y - y_centre) ** 2) * scale)
                if ring < rings:
                    light[part, ring] += image[y, x]
                    pixels[part, ring] += 1
    for part in range(1, SHARES):
        for ring in range(rings):
            light[0, ring] += light[part, ring]
            pixels[0, ring] += pixels[part, ring]
    return light[0] / pixels[0]
