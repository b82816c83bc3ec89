"""A whole call of each of `numpy_programs`, in the form of `cases`."""

import functools
from typing import Any

import numpy as np
import numpy_programs
from cases import Call, jax


def _fresh_arguments(name: str, size: str) -> tuple[Any, ...]:
    return numpy_programs.prepared(name, "numpy", size)[1]


def _awaited(function: Any, *arguments: Any) -> Any:
    return jax().block_until_ready(function(*arguments))


def program(contender: str, name: str, size: str) -> Call | list[Call]:
    if contender == "Numba":
        import numba_programs

        return [functools.partial(form, *_fresh_arguments(name, size)) for form in numba_programs.forms(name)]
    if contender == "JAX":
        put = jax(wide=True).device_put
        import jax_programs

        arguments = [put(x) if isinstance(x, np.ndarray) else x for x in _fresh_arguments(name, size)]
        return [functools.partial(_awaited, form, *arguments) for form in jax_programs.forms(name, arguments)]
    mode = {"NumPy": "numpy", "nkern jit": "jit"}.get(contender, "eager")
    run, arguments = numpy_programs.prepared(name, mode, size)
    return functools.partial(run, *arguments)
