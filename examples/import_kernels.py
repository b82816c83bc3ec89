"""Research code that borrows nkern's kernels: a Gaussian mixture fitted by EM, on NumPy arrays, with no MPI.

python examples/import_kernels.py

It uses a ready-made kernel with `out=`, a kernel of its own from `kernels.fuse`, and both inside `@njit` code. Each
result is checked against plain NumPy.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

import nkern as nk
from nkern import kernels

Array = NDArray[np.float64]


@kernels.fuse
def log_density(points: Any, centres: Any, variance: float) -> Any:
    """Return each point's log density under each centre, up to a constant, as one fused kernel."""
    return nk.sum((points[..., None, :] - centres) ** 2, axis=-1) / (-2 * variance)


def fit(points: Array, centres: Array, variance: float, steps: int) -> Array:
    """Return the centres after some steps of EM. Every step reuses one buffer for the responsibilities."""
    weights = np.empty((len(points), len(centres)))
    for _ in range(steps):
        log_density(points, centres, variance, out=weights)
        kernels.softmax(weights, out=weights)
        centres = kernels.matmul(weights.T, points) / weights.sum(axis=0)[:, None]
    return centres


@numba.njit  # type: ignore[untyped-decorator]
def fit_online(points: Array, centres: Array, variance: float) -> Array:
    """Return the centres after one pass that updates them point by point: a loop that NumPy cannot vectorise."""
    centres = centres.copy()
    counts = np.ones(len(centres))
    weights = np.empty(len(centres))
    for point in points:
        log_density(point, centres, variance, out=weights)
        kernels.softmax(weights, out=weights)
        for k in range(len(centres)):
            counts[k] += weights[k]
            for j in range(len(point)):
                centres[k, j] += weights[k] / counts[k] * (point[j] - centres[k, j])
    return centres


def numpy_weights(points: Array, centres: Array, variance: float) -> Array:
    scores = np.sum((points[..., None, :] - centres) ** 2, axis=-1) / (-2 * variance)
    weights: Array = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def numpy_fit(points: Array, centres: Array, variance: float, steps: int) -> Array:
    for _ in range(steps):
        weights = numpy_weights(points, centres, variance)
        centres = weights.T @ points / weights.sum(axis=0)[:, None]
    return centres


def numpy_fit_online(points: Array, centres: Array, variance: float) -> Array:
    counts = np.ones(len(centres))
    for point in points:
        weights = numpy_weights(point, centres, variance)
        counts += weights
        centres = centres + (weights / counts)[:, None] * (point - centres)
    return centres


def main() -> None:
    rng = np.random.default_rng(0)
    truth = 2 * rng.normal(size=(5, 8))
    points = truth[rng.integers(len(truth), size=5000)] + rng.normal(size=(5000, 8))
    start = truth + rng.normal(scale=0.5, size=truth.shape)
    print(f"The centres start {np.abs(start - truth).max():.2f} from the truth")

    runs = {
        "Batch EM, from Python": (fit(points, start, 1.0, 10), numpy_fit(points, start, 1.0, 10)),
        "Online EM, inside @njit": (fit_online(points, start, 1.0), numpy_fit_online(points, start, 1.0)),
    }
    for name, (found, expected) in runs.items():
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)
        print(f"{name}: {np.abs(found - truth).max():.2f} from the truth, and the same as NumPy")


if __name__ == "__main__":
    main()
