"""Puts built-ins in place of the methods of `Tensor` that loops over elements and rows call most."""

import ctypes
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu.objects import as_built_in
from nkern.backends.numpy.kernels import QUIET
from nkern.comm.timeline import timelines
from nkern.infer.functions.methods import operator_function
from nkern.native import shortcuts
from nkern.native.code import direct, direct_objects
from nkern.runtime import dispatch, interrupts, tape
from nkern.runtime.direct import calls, indexing, kernels, operators, stamps, tensors, writing
from nkern.runtime.native_hook import MISSED
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import active

# NumPy's operator is nkern's if so many of its operands are complex. A real factor scales each part instead.
_LEAST_COMPLEX = {"add": 1, "subtract": 1, "multiply": 2, "divide": 2}

# The Python methods that have been replaced, by name.
_replaced: dict[str, Callable[..., Any]] = {}


def install() -> None:
    """Replace the methods, unless that has been done."""
    if _replaced or not shortcuts.READS_TENSORS:
        return
    # This finds out whether there are other ranks.
    tensors.settings()
    _replace("__getitem__", direct.GET, digest=indexing.INDEX)
    _replace("__setitem__", direct.SET, np.ndarray.__setitem__, indexing.ASSIGN)
    for symbol, name in operators.UNARY.items():
        _replace(f"__{symbol}__", direct.UNARY, getattr(operator, symbol), stamps.digest(name))
    for symbol, name in (operators.BINARY | operators.COMPARISONS).items():
        function = operator_function(name)
        own = (getattr(operator, f"__{symbol}__"), stamps.digest(name), function)
        _replace(f"__{symbol}__", direct.BINARY, *own)
        if symbol in operators.BINARY:
            _replace(f"__r{symbol}__", direct.REFLECTED, *own)
            _replace(f"__i{symbol}__", direct.IN_PLACE, getattr(operator, f"__i{symbol}__"), *own[1:])
    for name, (convert, kinds) in operators.CONVERSIONS.items():
        _replace(name, direct.CONVERT, convert, scalars=operators.scalar_types(kinds))


def uninstall() -> None:
    """Put the Python methods back."""
    while _replaced:
        setattr(Tensor, *_replaced.popitem())


def _replace(
    name: str,
    action: int,
    evaluate: object = None,
    digest: int = 0,
    function: object = None,
    scalars: frozenset[type] = frozenset(),
) -> None:
    python = _replaced.setdefault(name, getattr(Tensor, name))
    objects: dict[str, Any] = _shared() | {"python": python, "evaluate": evaluate, "digest": digest}
    objects |= {"function": function, "scalars": scalars, "array_digest": indexing.digest_of(digest, [()])}
    words = {key: id(x) for key, x in objects.items()}
    words |= {
        "offsets": memory.address(objects["offsets"]),
        "action": action,
        "is_exact": getattr(function, "is_exact", False),
        "least_complex": _LEAST_COMPLEX.get(getattr(function, "name", ""), 3),
        "sampled": kernels.SAMPLED,
        "sampled_below": kernels.SAMPLED_BELOW,
        "has_peers": tensors.has_peers,
        "compiled_from": kernels.WORTHWHILE_FROM,
        "planned_from": calls.PLANNED_FROM,
        "varying_planned_from": calls.VARYING_PLANNED_FROM,
        "longest_path": tensors.LONGEST_PATH,
        "caller": 0,
        "draw": 0,
        "admitted_at": 0,
    }
    bound = np.array([words[key] for key in direct_objects.BOUND], np.int64)
    # As with the built-in's code, a thread may be using them at any time.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
    signature = f"{name}({', '.join(inspect.signature(python).parameters)})\n--\n\n{python.__doc__ or ''}"
    built_in = as_built_in(name, direct.DirectMethod(memory.DATA_OFFSET, shortcuts.tensor_offsets()), bound, signature)
    as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))
    setattr(Tensor, name, as_method(built_in))


def _shared() -> dict[str, Any]:
    return {
        "none": None,
        "true": True,
        "zero": 0,
        "minus_one": -1,
        "ellipsis": ...,
        "missed": MISSED,
        "no_options": (),
        "exception": Exception,
        "real": tensors.REAL,
        "complex": tensors.COMPLEX,
        "tensor": Tensor,
        "array": np.ndarray,
        "int": int,
        "float": float,
        "slice": slice,
        "tuple": tuple,
        "keys": tensors.KEYS,
        "numbers": operators.NUMBERS,
        "integers": operators.scalar_types("iu"),
        "bool": np.dtype(bool),
        "int64": np.dtype(np.int64),
        "trace": active,
        "tapes": tape.sessions,
        "profiles": timelines,
        "quiet": QUIET.copy(),
        "programs": dispatch.eager_cache,
        "kernels": dispatch.kernel_cache,
        "shortcut_name": "shortcut",
        "depth": 0,
        "stepped": tensors.stepped,
        "view_digest": stamps.VIEW,
        "none_digest": stamps.NONE,
        "ellipsis_digest": stamps.ELLIPSIS,
        "minus_one_digest": stamps.MINUS_ONE,
        "admit_atomic": interrupts.admit_atomic,
        "acquire": writing.lock.acquire,
        "release": writing.lock.release,
        **shortcuts.stamping_objects(),
    }
