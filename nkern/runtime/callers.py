"""Tells a program that was written for NumPy from one that was written for `nk`, since their operators are the same."""

import sys
from collections.abc import Sequence

from nkern.infer.functions.automatic_splits import is_large_and_unsplit
from nkern.infer.layout.scopes import states_sbp
from nkern.runtime.tensor_data import Tensor


def are_parts_of_a_whole(operands: Sequence[object]) -> bool:
    """Return whether some are views of a large array that is kept whole, to which their result is likely to go."""
    return any(type(x) is Tensor and is_large_and_unsplit(x._base.spec) for x in operands)


def leaves_layouts_open(operands: Sequence[object]) -> bool:
    """Return whether a large result of these whole operands is to be split: the caller imports `nkern.numpy`."""
    namespace = sys.modules.get("nkern.numpy")
    if namespace is None or states_sbp.get() or are_parts_of_a_whole(operands):
        return False
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("nkern.") and frame.f_back is not None:
        frame = frame.f_back
    # `from nkern.numpy import *` leaves only the functions.
    marks = {id(namespace), id(namespace.zeros), id(namespace.array)}
    return not marks.isdisjoint(map(id, list(frame.f_globals.values())))
