"""Heat spreading through a plate with cold edges, which is split both ways over a mesh of ranks.

mpiexec -n 4 python examples/heat.py
"""

import argparse
import io
import math
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import extras
import numpy as np
import paths

import nkern as nk

# The diffusivity times the time step, over the area of a cell. Above 0.25 the scheme is unstable.
RATE = 0.2
PIXELS = 512
# The centre, radius and temperature of each disc. Later ones cover earlier ones.
DISCS = [(-0.2, 0.2, 0.6, 1), (-0.2, 0.2, 0.42, 0), (-0.2, 0.2, 0.15, 1), (0.6, -0.3, 0.2, 1)]


def mesh_shape(ranks: int) -> tuple[int, int]:
    """Return the rows and columns of the squarest mesh."""
    columns = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    return ranks // columns, columns


def mesh() -> nk.Placement:
    return nk.Placement("cpu", np.arange(nk.world_size()).reshape(mesh_shape(nk.world_size())))


def plate(size: int) -> nk.Tensor:
    """Return a hot ring, bar and discs on a cold plate. Each rank makes only its own block."""
    y = nk.linspace(-1, 1, size, placement=mesh(), sbp=(nk.S(0), nk.B))[:, None]
    x = nk.linspace(-1, 1, size, placement=mesh(), sbp=(nk.B, nk.S(0)))[None, :]
    u = nk.zeros((size, size), placement=mesh(), sbp=(nk.S(0), nk.S(1)))
    for across, up, radius, heat in DISCS:
        u[(x - across) ** 2 < radius**2 - (y - up) ** 2] = heat
    u[(abs(x + 0.1) < 0.7) & (abs(y + 0.7) < 0.06)] = 1
    return u


@nk.jit
def step(u: nk.Tensor, new: nk.Tensor) -> None:
    """Write the next temperatures into `new`, whose edges stay cold."""
    neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    new[1:-1, 1:-1] = (1 - 4 * RATE) * u[1:-1, 1:-1] + RATE * neighbours


def simulate(u: nk.Tensor, steps: int) -> tuple[nk.Tensor, dict[int, Any]]:
    """Return the last temperatures, and small pictures of some on the way. `u` is overwritten."""
    new, stride = nk.zeros_like(u), math.ceil(len(u) / PIXELS)
    frames = {0: u[::stride, ::stride].numpy().copy()}
    for done in range(1, steps + 1):
        step(u, new)
        u, new = new, u
        if done in (steps // 16, steps // 4, steps):
            frames[done] = u[::stride, ::stride].numpy().copy()
    return u, frames


def draw(frames: dict[int, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((2.2 * len(frames) + 0.8, 2.5), layout="constrained")
    panels = figure.subplots(1, len(frames))
    rows, columns = mesh_shape(nk.world_size())
    for panel, (done, frame) in zip(panels, frames.items(), strict=True):
        image = panel.imshow(frame, "inferno", vmin=0, vmax=1, origin="lower", extent=(0, columns, 0, rows))
        panel.hlines(range(1, rows), 0, columns, "white", "dotted", linewidth=0.7)
        panel.vlines(range(1, columns), 0, rows, "white", "dotted", linewidth=0.7)
        panel.set(title=f"Step {done:,}", xticks=[], yticks=[], aspect=columns / rows)
    figure.colorbar(image, panels[-1].inset_axes((1.05, 0, 0.06, 1)), label="Temperature", ticks=[0, 0.5, 1])
    figure.savefig(paths.unlinked(path), format="png")


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Solve the heat equation, and draw it. Dotted lines part the ranks.")
    parser.add_argument("--size", type=int, default=512, help="the grid's points along a side (%(default)s)")
    parser.add_argument("--steps", type=int, default=4000, help="the number of time steps (%(default)s)")
    parser.add_argument("--output", type=paths.argument, default="heat.png", help="the PNG file to write (%(default)s)")
    options = parser.parse_args()
    if options.size < 3:
        parser.error("--size must be at least 3, to leave a point inside the edges")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.output.suffix.lower() != ".png":
        parser.error("--output must end in .png")
    extras.require("matplotlib")
    return options


def main() -> None:
    out, err = (sys.stdout, sys.stderr) if nk.rank() == 0 else (io.StringIO(), io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        options = read_options()
    u, frames = simulate(plate(options.size), options.steps)
    rows, columns = mesh_shape(nk.world_size())
    print(f"A grid of {options.size} x {options.size}, on a mesh of {rows} x {columns} rank(s)", file=out)
    print(f"After {options.steps} steps the mean is {float(nk.mean(u)):.6f}, the peak {float(nk.max(u)):.6f}", file=out)
    if nk.rank() == 0:
        try:
            draw(frames, options.output)
        except OSError as error:
            sys.exit(f"Could not write {options.output}: {error.strerror}")
        print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
