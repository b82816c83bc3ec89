"""Lloyd's k-means, with the points split over the ranks.

mpiexec -n 2 python examples/kmeans.py
"""

import argparse
import io
import sys
from contextlib import redirect_stderr, redirect_stdout

import nkern as nk


def blobs(count: int, features: int, clusters: int) -> nk.Tensor:
    """Return points scattered around random centres. Each rank draws only its own rows."""
    centres = 3 * nk.random.normal(nk.random.key(0), (clusters, features), dtype=nk.float64)
    choices = nk.random.uniform(nk.random.key(1), (count,), dtype=nk.float64, sbp=nk.S(0))
    points = nk.random.normal(nk.random.key(2), (count, features), dtype=nk.float64, sbp=nk.S(0))
    points += centres[(choices * clusters).astype(nk.int64)]
    return points


@nk.jit
def step(points: nk.Tensor, centres: nk.Tensor) -> nk.Tensor:
    """Move each centre to the mean of the points nearest to it. A centre that has none stays where it is."""
    # A point's own length adds the same to all its squared distances, so it is left out.
    labels = nk.argmin(nk.sum(centres * centres, axis=1) - points @ (2 * centres.T), axis=1)
    sums = nk.segment_sum(points, labels, len(centres))
    counts = nk.segment_sum(nk.ones_like(labels), labels, len(centres))[:, None]
    return nk.where(counts > 0, sums / counts, centres)


def cluster(points: nk.Tensor, clusters: int, steps: int) -> nk.Tensor:
    """Return the centres, starting from the first points."""
    centres = nk.asarray(points[:clusters], sbp=nk.B)
    for _ in range(steps):
        centres = step(points, centres)
    return centres


@nk.jit
def spread(points: nk.Tensor, centres: nk.Tensor) -> nk.Tensor:
    """Return the mean squared distance from a point to its nearest centre."""
    nearest = nk.min(nk.sum(centres * centres, axis=1) - points @ (2 * centres.T), axis=1)
    return nk.mean(nearest + nk.sum(points * points, axis=1))


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Cluster random points with k-means.")
    parser.add_argument("--size", type=int, default=1_000_000, help="the number of points (%(default)s)")
    parser.add_argument("--features", type=int, default=16, help="the coordinates of a point (%(default)s)")
    parser.add_argument("--clusters", type=int, default=16, help="the number of centres (%(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="the number of iterations (%(default)s)")
    options = parser.parse_args()
    if min(options.features, options.clusters, options.steps) < 1:
        parser.error("--features, --clusters and --steps must each be at least 1")
    if options.size < options.clusters:
        parser.error(f"--size must be at least {options.clusters}, the number of clusters")
    return options


def main() -> None:
    out, err = (sys.stdout, sys.stderr) if nk.rank() == 0 else (io.StringIO(), io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        options = read_options()
    points = blobs(options.size, options.features, options.clusters)
    centres = cluster(points, options.clusters, options.steps)
    print(f"{options.size:,} points in {options.clusters} clusters, on {nk.world_size()} rank(s)", file=out)
    print(f"Mean squared distance after {options.steps} steps: {float(spread(points, centres)):.6f}", file=out)


if __name__ == "__main__":
    main()
