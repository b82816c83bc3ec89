"""A wave packet that meets a barrier, by split steps between space and its Fourier transform."""

import numpy as np

TINY = {"n": 50, "steps": 6}
FULL = {"n": 4096, "steps": 300}


def setup(n, steps):
    x, dx = np.linspace(-20, 20, n, endpoint=False, retstep=True)
    psi = np.exp(-((x + 5) ** 2) / 4 + 2j * x)
    psi /= np.sqrt(np.trapezoid(np.abs(psi) ** 2, x))
    potential = np.zeros(n)
    potential[np.abs(x) < 1] = 2.0
    return psi, potential, 2 * np.pi * np.fft.fftfreq(n, dx), 0.005, steps


def run(psi, potential, k, dt, steps):
    drift = np.exp(-0.5j * dt * k**2)
    for _ in range(steps):
        density = psi.real**2 + psi.imag**2
        psi = psi * np.exp(-1j * dt * (potential + density))
        psi = np.fft.ifft(drift * np.fft.fft(psi))
    return (psi * psi.conj()).real
