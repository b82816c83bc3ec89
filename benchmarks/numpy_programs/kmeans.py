"""Lloyd's clustering, which picks each cluster's points with a mask and stops when no centre moves."""

import numpy as np

TINY = {"n": 61, "k": 3, "most": 5}
FULL = {"n": 30_000, "k": 8, "most": 10}


def setup(n, k, most):
    rng = np.random.default_rng(10)
    sources = rng.uniform(-2, 2, (k, 4))
    points = sources[rng.integers(k, size=n)] + rng.standard_normal((n, 4))
    return points, points[rng.choice(n, k, replace=False)], most


def run(points, centres, most):
    for _ in range(most):
        distances = np.linalg.norm(points[:, None] - centres, axis=2)
        labels = distances.argmin(axis=1)
        moved = np.array([points[labels == j].mean(axis=0) for j in range(len(centres))])
        if np.allclose(moved, centres):
            break
        centres = moved
    return centres, labels
