"""Escape times of the Mandelbrot set, updating only the points that are still inside."""

import numpy as np

TINY = {"width": 19, "height": 14, "iterations": 9}
FULL = {"width": 500, "height": 400, "iterations": 60}


def setup(width, height, iterations):
    x = np.linspace(-2.1, 0.7, width)
    y = np.linspace(-1.2, 1.2, height)
    return x + 1j * y[:, None], iterations


def run(c, iterations):
    z = np.zeros_like(c)
    count = np.zeros(c.shape, dtype=int)
    for n in range(iterations):
        inside = np.abs(z) < 2
        z[inside] = z[inside] ** 2 + c[inside]
        count[inside] = n
    return count
