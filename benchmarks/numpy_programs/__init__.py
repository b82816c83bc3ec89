"""Programs written for plain NumPy, and the means to run each with only its import changed.

A program has two sets of sizes, `TINY` for tests and `FULL` for timing. Its `setup` takes the sizes and returns the
arguments of its `run`, which does the work. `run` may change its arguments, and can be called on them again and again.
"""

import functools
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

WHOLE_ARRAYS = [
    "diffusion_1d",
    "wave_2d",
    "heat_3d",
    "maxwell_2d",
    "cavity_flow",
    "gray_scott",
    "life",
    "lattice_boltzmann",
    "nbody",
    "plasma",
    "mandelbrot",
    "option_pricing",
    "ising",
    "vorticity",
    "schrodinger",
    "conjugate_gradients",
    "kmeans",
    "radial_profile",
]
LOOPS = [
    "adi",
    "triangular_solve",
    "cholesky",
    "lu",
    "gram_schmidt",
    "sparse_rows",
    "gauss_seidel",
    "alignment",
    "lorenz",
]
NAMES = WHOLE_ARRAYS + LOOPS
# Why jit refuses these.
UNTRACEABLE = {
    "kmeans": "it stops on a value",
    "sparse_rows": "its slices' lengths are values",
    "alignment": "it branches on its arguments' values",
}
TRACEABLE = [name for name in NAMES if name not in UNTRACEABLE]

IMPORT = "import numpy as np\n"


@functools.cache
def load(name: str, library: str) -> types.ModuleType:
    """Return a program whose `np` is the module called `library`."""
    path = Path(__file__).with_name(f"{name}.py")
    source = path.read_text("utf-8").replace(IMPORT, f"import {library} as np\n")
    program = types.ModuleType(name)
    program.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(program))
    return program


def prepared(name: str, mode: str, size: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return a program's `run` and its arguments. The mode is numpy, eager or jit, and the size is TINY or FULL."""
    program = load(name, "numpy" if mode == "numpy" else "nkern.numpy")
    arguments = program.setup(**getattr(program, size))
    if mode != "jit":
        return program.run, arguments
    import nkern as nk

    return nk.jit(program.run), arguments
