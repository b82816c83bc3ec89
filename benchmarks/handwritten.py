"""The scientific examples' steps as one would write them by hand, with mpi4py and Numba, on a thread for each rank.

The rows are split. A grid that a stencil reads has a ghost row at each end, and each pass over memory does all the
work that it can.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
ABOVE = WORLD.rank - 1 if WORLD.rank else MPI.PROC_NULL
BELOW = WORLD.rank + 1 if WORLD.rank + 1 < WORLD.size else MPI.PROC_NULL
# The points that k-means takes at a time, which stay in the first cache.
BLOCK = 64


def kernel(function: Callable[..., Any]) -> Any:
    return numba.njit(function, fastmath=True, error_model="numpy")


def rows(whole: Any, ghosts: int) -> Any:
    """Return a copy of this rank's rows, with `ghosts` more at each end."""
    first, last = ((len(whole) - 2 * ghosts) * rank // WORLD.size for rank in (WORLD.rank, WORLD.rank + 1))
    return whole[first : last + 2 * ghosts].copy()


def joined(part: Any) -> Any:
    return np.concatenate(WORLD.allgather(part))


def _exchange(u: Any) -> None:
    receives = [WORLD.Irecv(u[0], ABOVE), WORLD.Irecv(u[-1], BELOW)]
    MPI.Request.Waitall([*receives, WORLD.Isend(u[1], ABOVE), WORLD.Isend(u[-2], BELOW)])


def _total(part: Any) -> Any:
    total = np.asarray(part)
    WORLD.Allreduce(MPI.IN_PLACE, total)
    return total[()]


def kmeans(features: int, clusters: int) -> Callable[..., Any]:
    """Return a step that is compiled for these sizes. A block of points is transposed, so that each has a lane."""

    @kernel
    def accumulate(points: Any, centres: Any) -> Any:
        totals, lengths, weights = np.zeros((clusters, features + 1)), (centres * centres).sum(1), -2 * centres
        block, best, labels = np.zeros((features, BLOCK)), np.empty(BLOCK), np.zeros(BLOCK, np.uint64)
        for first in range(0, len(points), BLOCK):
            some = points[first : first + BLOCK]
            for i in range(len(some)):
                for f in range(features):
                    block[f, i] = some[i, f]
            best[:] = 1e300
            for c in range(clusters):
                for i in range(BLOCK):
                    distance = lengths[c]
                    for f in range(features):
                        distance += weights[c, f] * block[f, i]
                    labels[i] = np.uint64(c) if distance < best[i] else labels[i]
                    best[i] = min(distance, best[i])
            for i in range(len(some)):
                total = totals[labels[i]]
                for f in range(features):
                    total[f] += some[i, f]
                total[features] += 1
        return totals

    def step(centres: Any, points: Any) -> Any:
        totals = _total(accumulate(points, centres))
        sums, counts = totals[:, :-1], totals[:, -1:]
        return np.where(counts > 0, sums / counts, centres), points

    return step


@kernel
def _curvature(p: Any) -> float:
    total = 0.0
    for i in range(len(p) - 2):
        above, row, below = p[i], p[i + 1], p[i + 2]
        for j in range(len(row) - 2):
            total += row[j + 1] * (4 * row[j + 1] - above[j + 1] - below[j + 1] - row[j] - row[j + 2])
    return total


@kernel
def _update_residual(r: Any, p: Any, alpha: float) -> float:
    total = 0.0
    for i in range(len(r)):
        above, row, below, residual = p[i], p[i + 1], p[i + 2], r[i]
        for j in range(len(residual)):
            value = residual[j] - alpha * (4 * row[j + 1] - above[j + 1] - below[j + 1] - row[j] - row[j + 2])
            residual[j] = value
            total += value * value
    return total


@kernel
def _advance(x: Any, r: Any, p: Any, alpha: float, beta: float) -> None:
    for i in range(len(r)):
        solution, residual, direction = x[i], r[i], p[i + 1]
        for j in range(len(residual)):
            old = direction[j + 1]
            solution[j] += alpha * old
            direction[j + 1] = residual[j] + beta * old


def conjugate_gradients(x: Any, r: Any, p: Any, squared: float) -> Any:
    """The stencil is applied twice, which costs less than storing its result."""
    _exchange(p)
    alpha = squared / _total(_curvature(p))
    new_squared = _total(_update_residual(r, p, alpha))
    _advance(x, r, p, alpha, new_squared / squared)
    return x, r, p, new_squared


def heat(rate: float) -> Callable[..., Any]:
    @kernel
    def diffuse(u: Any, new: Any) -> None:
        for i in range(len(u) - 2):
            above, row, below, result = u[i], u[i + 1], u[i + 2], new[i + 1]
            for j in range(len(row) - 2):
                result[j + 1] = (1 - 4 * rate) * row[j + 1] + rate * (above[j + 1] + below[j + 1] + row[j] + row[j + 2])

    def step(u: Any, new: Any) -> Any:
        _exchange(u)
        diffuse(u, new)
        return new, u

    return step
