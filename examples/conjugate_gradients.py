"""Poisson's equation on the unit square, by conjugate gradients with no matrix, and the rows split over the ranks.

mpiexec -n 2 python examples/conjugate_gradients.py
"""

import argparse
import io
import sys
from contextlib import redirect_stderr, redirect_stdout

import nkern as nk

State = tuple[nk.Tensor, nk.Tensor, nk.Tensor, nk.Tensor]


def charges(size: int) -> nk.Tensor:
    """Return a positive and a negative charge on a grid, times the area of a cell. Each rank makes only its rows."""
    y, x = nk.linspace(0, 1, size, sbp=nk.S(0))[:, None], nk.linspace(0, 1, size)
    positive = nk.exp(-100 * (y - 0.3) ** 2) * nk.exp(-100 * (x - 0.4) ** 2)
    negative = nk.exp(-200 * (y - 0.7) ** 2) * nk.exp(-200 * (x - 0.6) ** 2)
    return (positive - negative) / (size - 1) ** 2


def start(b: nk.Tensor) -> State:
    """Return the solution, residual, direction and squared residual. Only the direction has a border, of zeros."""
    r, p = b[1:-1, 1:-1], nk.zeros_like(b)
    p[1:-1, 1:-1] = r
    return nk.zeros_like(r), r, p, nk.sum(r * r)


@nk.jit(donate=(0, 1, 2))
def step(x: nk.Tensor, r: nk.Tensor, p: nk.Tensor, squared: nk.Tensor) -> State:
    inner = p[1:-1, 1:-1]
    product = 4 * inner - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]
    alpha = squared / nk.sum(inner * product)
    x = x + alpha * inner
    r = r - alpha * product
    new_squared = nk.sum(r * r)
    p[1:-1, 1:-1] = r + new_squared / squared * inner
    return x, r, p, new_squared


def solve(size: int, steps: int, tolerance: float) -> tuple[nk.Tensor, int, float]:
    """Return the potential inside the border, the steps taken, and the residual as a share of the first."""
    x, r, p, squared = start(charges(size))
    first, taken, residual = float(squared), 0, 1.0
    while taken < steps and residual > tolerance:
        x, r, p, squared = step(x, r, p, squared)
        taken, residual = taken + 1, (float(squared) / first) ** 0.5
    return x, taken, residual


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Solve Poisson's equation by conjugate gradients.")
    parser.add_argument("--size", type=int, default=512, help="the grid's points along a side (%(default)s)")
    parser.add_argument("--steps", type=int, default=5000, help="the most iterations (%(default)s)")
    parser.add_argument("--tolerance", type=float, default=1e-8, help="the relative residual to reach (%(default)s)")
    options = parser.parse_args()
    if options.size < 3:
        parser.error("--size must be at least 3, to leave a point inside the border")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not 0 < options.tolerance < 1:
        parser.error("--tolerance must be between 0 and 1")
    return options


def main() -> None:
    out, err = (sys.stdout, sys.stderr) if nk.rank() == 0 else (io.StringIO(), io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        options = read_options()
    x, taken, residual = solve(options.size, options.steps, options.tolerance)
    verdict = "Converged" if residual <= options.tolerance else "Not converged"
    print(f"A grid of {options.size} x {options.size}, on {nk.world_size()} rank(s)", file=out)
    print(f"{verdict} after {taken} steps, with a relative residual of {residual:.1e}", file=out)
    print(f"The potential is from {float(nk.min(x)):.6e} to {float(nk.max(x)):.6e}", file=out)


if __name__ == "__main__":
    main()
