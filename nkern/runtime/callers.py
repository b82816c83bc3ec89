"""Tells who is calling: a program that was written for NumPy, one that was written for `nk`, or a library."""

import sys
from collections.abc import Sequence
from types import FrameType

from nkern.infer.functions.automatic_splits import is_large_and_unsplit
from nkern.infer.layout.scopes import states_sbp
from nkern.runtime.tensor_data import Tensor

_LINEAR_OPERATORS = "scipy.sparse.linalg._interface"
# From 1.18, SciPy's linear operators reach NumPy through these.
_SCIPYS_WRAPPERS = ("scipy._lib.", "scipy._external.")


def are_parts_of_a_whole(operands: Sequence[object]) -> bool:
    """Return whether some are views of a large array that is kept whole, to which their result is likely to go."""
    return any(type(x) is Tensor and is_large_and_unsplit(x._base.spec) for x in operands)


def leaves_layouts_open(operands: Sequence[object]) -> bool:
    """Return whether a large result of these whole operands is to be split: the caller imports `nkern.numpy`."""
    namespace = sys.modules.get("nkern.numpy")
    if namespace is None or states_sbp.get() or are_parts_of_a_whole(operands):
        return False
    # `from nkern.numpy import *` leaves only the functions.
    marks = {id(namespace), id(namespace.zeros), id(namespace.array)}
    return not marks.isdisjoint(map(id, list(_caller().f_globals.values())))


def calling_module() -> str:
    """Return the name of the innermost caller's module outside nkern."""
    return str(_caller().f_globals.get("__name__", ""))


def calling_function() -> str:
    """Return the name of the innermost caller outside nkern, after that of its module."""
    return f"{calling_module()}.{_caller().f_code.co_name}"


def is_linear_operator() -> bool:
    """Return whether SciPy is taking what a `matvec` returned. Its solvers work in place in that, so need a copy."""
    return _caller(("nkern.", *_SCIPYS_WRAPPERS)).f_globals.get("__name__") == _LINEAR_OPERATORS


def _caller(skipped: tuple[str, ...] = ("nkern.",)) -> FrameType:
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(skipped) and frame.f_back is not None:
        frame = frame.f_back
    return frame
