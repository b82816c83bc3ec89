"""Recognises an SBP, a placement or a dtype that was passed in the place of something else."""

import numpy as np


def keyword_for(value: object) -> str | None:
    """Return "sbp", "placement" or "dtype", if `value` is what that parameter takes."""
    if isinstance(value, tuple | list):
        return "sbp" if value and all(getattr(type(x), "_keyword", None) == "sbp" for x in value) else None
    if isinstance(value, str):
        return "placement" if value in ("cpu", "cuda") else None
    is_scalar_type = isinstance(value, type) and issubclass(value, np.generic | int | float | complex)
    return "dtype" if is_scalar_type or isinstance(value, np.dtype) else getattr(type(value), "_keyword", None)


def fix_for(value: object, otherwise: str = "") -> str:
    """Return the advice for a value that a parameter cannot take."""
    keyword = keyword_for(value)
    return otherwise if keyword is None else f"Pass it as {keyword}={_written(value)}."


def _written(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_written, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, np.dtype | type):
        return f"nk.{np.dtype(value).name}"
    return f'"{value}"' if isinstance(value, str) else f"nk.{value!r}"
