"""The whole-array programs as a user of JAX writes them: pure steps in a `fori_loop`, under one `jit`.

Each takes a `Style`, and then the arguments of the `run` in `numpy_programs` that has its name.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpy_programs import cavity_flow as cavity
from numpy_programs import lattice_boltzmann as lattice
from numpy_programs import load

# These programs write the inside of a grid, which can be spelled in two ways.
WITH_BORDERS = {"diffusion_1d", "wave_2d", "heat_3d", "maxwell_2d", "cavity_flow"}


@dataclass(frozen=True)
class Style:
    """The choices that change XLA's speed. Two steps in a loop's body spare it a copy of the carry."""

    pads: bool
    unroll: int

    def loop(self, steps: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
        return jax.lax.fori_loop(0, steps, body, state, unroll=self.unroll)

    def set_inside(self, grid: Any, values: Any) -> Any:
        if self.pads:
            return jnp.where(jnp.pad(jnp.ones(values.shape, bool), 1), jnp.pad(values, 1), grid)
        return grid.at[(slice(1, -1),) * grid.ndim].set(values)

    def add_inside(self, grid: Any, change: Any) -> Any:
        if self.pads:
            return grid + jnp.pad(change, 1)
        return self.set_inside(grid, grid[(slice(1, -1),) * grid.ndim] + change)


def forms(name: str, arguments: Sequence[Any]) -> list[Callable[..., Any]]:
    """Return a program in each style. Its Python numbers are constants, which XLA may fold."""
    static = [at for at, argument in enumerate(arguments) if isinstance(argument, int | float)]
    spellings = [False, True] if name in WITH_BORDERS else [False]
    styles = [Style(pads, unroll) for pads in spellings for unroll in (1, 2)]
    return [jax.jit(functools.partial(globals()[name], style), static_argnums=static) for style in styles]


def diffusion_1d(style, u, v, r, steps):
    def step(_, u):
        return style.add_inside(u, r * (u[2:] - 2 * u[1:-1] + u[:-2]))

    return style.loop(2 * steps, step, u)


def wave_2d(style, shape, courant, steps):
    def step(_, state):
        old, u = state
        laplacian = cavity.neighbours(u) - 4 * u[1:-1, 1:-1]
        return u, style.set_inside(old, 2 * u[1:-1, 1:-1] - old[1:-1, 1:-1] + courant**2 * laplacian)

    return style.loop(steps, step, (shape, shape))[1]


def heat_3d(style, u, steps):
    def step(_, u):
        across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        return style.add_inside(u, 0.1 * (across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * u[1:-1, 1:-1, 1:-1]))

    return style.loop(steps, step, u)


def maxwell_2d(style, ez, hx, hy, signal):
    nx, ny = ez.shape

    def step(t, state):
        ez, hx, hy = state
        hx -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez = style.add_inside(ez, 0.5 * (hy[1:, 1:-1] - hy[:-1, 1:-1] - hx[1:-1, 1:] + hx[1:-1, :-1]))
        return ez.at[nx // 2, ny // 3].set(signal[t]), hx, hy

    return style.loop(len(signal), step, (ez, hx, hy))


def cavity_flow(style, u, v, p, h, dt, viscosity, steps, sweeps):
    def step(_, state):
        u, v, p = state
        du, dv = cavity.rate(u, u, v, h, viscosity), cavity.rate(v, u, v, h, viscosity)
        u, v = style.add_inside(u, dt * du), style.add_inside(v, dt * dv)
        source = (cavity.ddx(u, h) + cavity.ddy(v, h)) / dt

        def sweep(_, p):
            inside = (cavity.neighbours(p) - h**2 * source) / 4
            if style.pads:
                return jnp.pad(inside, 1, mode="edge").at[-1].set(0)
            p = p.at[1:-1, 1:-1].set(inside)
            p = p.at[:, 0].set(p[:, 1])
            p = p.at[:, -1].set(p[:, -2])
            return p.at[0].set(p[1])

        p = style.loop(sweeps, sweep, p)
        return style.add_inside(u, -dt * cavity.ddx(p, h)), style.add_inside(v, -dt * cavity.ddy(p, h)), p

    return jax.lax.fori_loop(0, steps, step, (u, v, p))


def gray_scott(style, u, v, feed, kill, steps):
    laplacian = load("gray_scott", "jax.numpy").laplacian

    def step(_, state):
        u, v = state
        reaction = u * v * v
        new_u = u + 0.16 * laplacian(u) - reaction + feed * (1 - u)
        return new_u, v + 0.08 * laplacian(v) + reaction - (feed + kill) * v

    return style.loop(steps, step, (u, v))


def life(style, board, steps):
    generations = load("life", "jax.numpy").run
    return style.loop(steps, lambda _, board: generations(board, 1), board)


def lattice_boltzmann(style, f, solid, omega, steps):
    def step(_, f):
        rho = sum(f)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / rho
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / rho
        streamed = []
        for i, (cx, cy) in enumerate(zip(lattice.CX, lattice.CY, strict=True)):
            cu = cx * ux + cy * uy
            settled = lattice.WEIGHTS[i] * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (ux**2 + uy**2))
            out = jnp.where(solid, f[lattice.OPPOSITE[i]], f[i] - omega * (f[i] - settled))
            streamed.append(jnp.roll(out, (cx, cy), axis=(0, 1)))
        return streamed

    return jnp.stack(style.loop(steps, step, list(f)))


def nbody(style, position, velocity, mass, dt, steps):
    def acceleration(position):
        # With the coordinates apart, the long axis is the contiguous one.
        differences = [x[None, :] - x[:, None] for x in position.T]
        r2 = sum(d * d for d in differences) + 0.01
        pull = mass / (r2 * jnp.sqrt(r2))
        return jnp.stack([jnp.sum(pull * d, axis=1) for d in differences], axis=1)

    def step(t, state):
        position, velocity, energy, a = state
        velocity += a * dt / 2
        position += velocity * dt
        a = acceleration(position)
        velocity += a * dt / 2
        return position, velocity, energy.at[t].set(0.5 * jnp.sum(mass[:, None] * velocity**2)), a

    return style.loop(steps, step, (position, velocity, jnp.zeros(steps), acceleration(position)))[:3]


def plasma(style, x, v, dt, cells, steps):
    def step(_, state):
        x, v = state
        left = jnp.floor(x).astype(jnp.int32)
        share = x - left
        left %= cells
        right = (left + 1) % cells
        density = jnp.zeros(cells).at[left].add(1 - share).at[right].add(share)
        field = jnp.cumsum(1 - density * cells / x.size)
        field -= field.mean()
        v -= dt * ((1 - share) * field[left] + share * field[right])
        moved = x + dt * v
        return moved - cells * jnp.floor(moved / cells), v

    return style.loop(steps, step, (x, v))


def mandelbrot(style, c, iterations):
    def step(n, state):
        z, count = state
        inside = z.real**2 + z.imag**2 < 4
        return jnp.where(inside, z * z + c, z), jnp.where(inside, n, count)

    return style.loop(iterations, step, (jnp.zeros_like(c), jnp.zeros(c.shape, int)))[1]


def vorticity(style, w, viscosity, dt, steps):
    n = len(w)
    kx = jnp.fft.fftfreq(n, 1 / n)[:, None]
    ky = jnp.fft.rfftfreq(n, 1 / n)[None, :]
    k2 = kx**2 + ky**2
    inverse = 1 / jnp.where(k2 == 0, 1, k2)
    kept = (jnp.abs(kx) < n / 3) & (ky < n / 3)

    def step(_, w_hat):
        psi_hat = w_hat * inverse
        u, v = jnp.fft.irfft2(1j * ky * psi_hat), jnp.fft.irfft2(-1j * kx * psi_hat)
        wx, wy = jnp.fft.irfft2(1j * kx * w_hat), jnp.fft.irfft2(1j * ky * w_hat)
        advection = jnp.fft.rfft2(u * wx + v * wy) * kept
        return (w_hat - dt * advection) * (1 / (1 + dt * viscosity * k2))

    return jnp.fft.irfft2(style.loop(steps, step, jnp.fft.rfft2(w)))


def schrodinger(style, psi, potential, k, dt, steps):
    drift = jnp.exp(-0.5j * dt * k**2)

    def step(_, psi):
        density = psi.real**2 + psi.imag**2
        psi *= jnp.exp(-1j * dt * (potential + density))
        return jnp.fft.ifft(drift * jnp.fft.fft(psi))

    return jnp.abs(style.loop(steps, step, psi)) ** 2


def conjugate_gradients(style, b, iterations):
    def step(_, state):
        x, r, p, rr = state
        ap = jnp.pad(4 * p[1:-1, 1:-1] - cavity.neighbours(p), 1)
        alpha = rr / jnp.vdot(p, ap)
        r -= alpha * ap
        residual = jnp.vdot(r, r)
        return x + alpha * p, r, r + residual / rr * p, residual

    return style.loop(iterations, step, (jnp.zeros_like(b), b, b, jnp.vdot(b, b)))[0]


def radial_profile(style, image, rings):
    y, x = jnp.indices(image.shape, sparse=True)
    total = image.sum()
    radius = jnp.sqrt((x - (x * image).sum() / total) ** 2 + (y - (y * image).sum() / total) ** 2)
    # jnp.histogram would search for each value's bin, though the bins are equal.
    ring = (radius * (2 * rings / len(image))).astype(jnp.int32).ravel()
    return jnp.bincount(ring, image.ravel(), length=rings) / jnp.bincount(ring, length=rings)
