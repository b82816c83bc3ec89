"""Sorts the arguments of a tensor's `to` into a placement, an SBP and a dtype."""

from collections.abc import Sequence
from typing import Any

from nkern.infer import dtypes
from nkern.infer.errors import PlacementError
from nkern.infer.layout.placement import Placement
from nkern.infer.layout.sbp import SBPLike, sbp_meant
from nkern.infer.misplaced import keyword_for

Target = Placement | SBPLike | dtypes.DTypeLike | None

# NumPy's one-letter codes are left out, since "B" and "P" are among them.
_DTYPE_NAMES = frozenset(["bfloat16", "int", "float", "complex", *(dtype.name for dtype in dtypes.SUPPORTED)])


def sorted_targets(targets: Sequence[Target], placement: object, sbp: object, dtype: object) -> tuple[Any, Any, Any]:
    """Return the placement, the SBP and the dtype, each from its keyword or from among the positional `targets`."""
    found = {"placement": placement, "sbp": sbp, "dtype": dtype}
    for target in targets:
        if target is None:
            continue
        keyword = _keyword_of(target)
        if found[keyword] is not None:
            cause = f"the {keyword} is given twice, as {found[keyword]!r} and as {target!r}."
            fix = "For a mesh, pass one tuple with an entry for each of its axes." if keyword == "sbp" else "Pass one."
            raise _refusal(cause, fix)
        found[keyword] = target
    return found["placement"], found["sbp"], found["dtype"]


def _keyword_of(target: object) -> str:
    if keyword := keyword_for(target):
        return keyword
    if isinstance(target, str) and target in _DTYPE_NAMES:
        return "dtype"
    if meant := sbp_meant(target):
        fix = f"For a layout, pass {meant}."
    elif hasattr(target, "spec"):
        fix = "To match another tensor y, pass y.placement, y.sbp or y.dtype."
    else:
        fix = 'Pass such as nk.S(0), nk.float32, "cpu", "cuda" or nk.Placement("cpu", [0, 1]).'
    shown = "a tensor" if hasattr(target, "spec") else f"{target!r:.60}"
    raise _refusal(f"{shown} is not a placement, an SBP or a dtype.", fix)


def _refusal(cause: str, fix: str) -> PlacementError:
    error = PlacementError(cause, fix)
    error.locate("to")
    return error
