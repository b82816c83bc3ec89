"""The mean brightness of an image in rings about its centre of mass, from two histograms."""

import numpy as np

TINY = {"n": 23, "rings": 5}
FULL = {"n": 1000, "rings": 200}


def setup(n, rings):
    y, x = np.ogrid[:n, :n]
    glow = 50 * np.exp(-np.hypot(x - 0.45 * n, y - 0.52 * n) / (0.3 * n))
    return np.random.default_rng(11).poisson(glow).astype(float), rings


def run(image, rings):
    y, x = np.indices(image.shape)
    total = image.sum()
    radius = np.sqrt((x - (x * image).sum() / total) ** 2 + (y - (y * image).sum() / total) ** 2)
    extent = (0, len(image) / 2)
    light, _ = np.histogram(radius, bins=rings, range=extent, weights=image)
    pixels, _ = np.histogram(radius, bins=rings, range=extent)
    return light / pixels
