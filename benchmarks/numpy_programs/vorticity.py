"""Turbulence in two dimensions by a pseudo-spectral method, dealiased with the two-thirds rule."""

import numpy as np

TINY = {"n": 14, "steps": 3}
FULL = {"n": 256, "steps": 20}


def setup(n, steps):
    x, y = np.meshgrid(*[np.linspace(0, 2 * np.pi, n, endpoint=False)] * 2, indexing="ij")
    return np.sin(x) * np.cos(2 * y) + 0.5 * np.cos(3 * x + y), 1e-3, 0.005, steps


def run(w, viscosity, dt, steps):
    n = len(w)
    kx = np.fft.fftfreq(n, 1 / n)[:, None]
    ky = np.fft.rfftfreq(n, 1 / n)[None, :]
    k2 = kx**2 + ky**2
    inverse = 1 / np.where(k2 == 0, 1, k2)
    kept = (np.abs(kx) < n / 3) & (ky < n / 3)
    w_hat = np.fft.rfft2(w)
    for _ in range(steps):
        psi_hat = w_hat * inverse
        u = np.fft.irfft2(1j * ky * psi_hat)
        v = np.fft.irfft2(-1j * kx * psi_hat)
        wx = np.fft.irfft2(1j * kx * w_hat)
        wy = np.fft.irfft2(1j * ky * w_hat)
        advection = np.fft.rfft2(u * wx + v * wy) * kept
        w_hat = (w_hat - dt * advection) / (1 + dt * viscosity * k2)
    return np.fft.irfft2(w_hat)
