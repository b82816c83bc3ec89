"""Applies SciPy's compiled functions to each rank's shard."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nkern.api.public import public
from nkern.arrays import memory
from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, DTypeError, TracingError
from nkern.infer.functions import marks, relayout, tiling
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import elementwise
from nkern.runtime import fingerprints
from nkern.runtime.dispatch import call_many, is_tracing
from nkern.runtime.tensor import Tensor

# SciPy writes these with the namespace's own functions, which can be traced.
_COMPOSITES = ("rel_entr", "xlog1py", "xlogy")


@functools.cache
def special_function(name: str) -> Callable[..., Tensor]:
    """Return one of the elementwise functions of `scipy.special` as a function of tensors."""
    try:
        ufunc = inspect.unwrap(getattr(importlib.import_module("scipy.special"), name))
    except (ImportError, AttributeError):
        ufunc = None
    if not isinstance(ufunc, np.ufunc) or ufunc.nout != 1 or ufunc.signature or name in _COMPOSITES:
        raise AttributeError(f"{name!r} is not one of the elementwise functions that nkern takes from SciPy")

    def function(*operands: object, **options: object) -> Tensor:
        return _applied(ufunc, operands, options)

    function.__name__ = function.__qualname__ = name
    function.__module__ = "nkern.special"
    function.__doc__ = f"Return `scipy.special.{name}`, for each element."
    return public(function)


def _applied(ufunc: np.ufunc, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    if is_tracing():
        raise TracingError("SciPy's compiled functions cannot be traced.", "Call it outside jit.")
    if len(operands) != ufunc.nin or options.keys() - {"dtype"}:
        raise ArgumentError(f"it takes {ufunc.nin} operands, and no option but dtype=.")
    varied = [at for at, x in enumerate(operands) if not elementwise.is_scalar(x)] or [0]
    first, *hosted = call_many(ufunc.__name__, _on_host, [operands[at] for at in varied])
    shards = list(operands)
    for at, x in zip(varied, hosted, strict=True):
        x._check_constant()
        shards[at] = np.empty(0, x.dtype) if x._shard is None else memory.read_only(x._shard)
    try:
        result = np.asarray(ufunc(*shards, **options), order="C")
    except TypeError as error:
        raise DTypeError(str(error)) from None
    spec = replace(hosted[0].spec, dtype=dtypes.as_dtype(result.dtype))
    scalars = [x for x in operands if elementwise.is_scalar(x)]
    fingerprint = fingerprints.of_call(f"{ufunc.__name__} {options}", [x._fingerprint for x in hosted], scalars)
    return Tensor._holding(spec, None if hosted[0]._shard is None else result, fingerprint).to(first.placement.device)


@marks.may_share
def _on_host(*operands: Value) -> tuple[Value, ...]:
    """Return a number on the operands' placement, then the operands in one layout on the host."""
    aligned = tiling.aligned(*operands)
    marker = aligned[0].graph.scalar(0, dtypes.bool_, aligned[0].placement)
    return marker, *(relayout.moved(x, x.placement.on("cpu"), None) for x in aligned)
