"""Warns of each large gather that the user did not ask for, once for each op and line."""

from collections.abc import Sequence

from nkern.infer.errors import GatherWarning, user_line, warn
from nkern.infer.layout.drawing import bytes_text
from nkern.infer.layout.sbp import B, sbp_text
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import LARGE, is_gather
from nkern.infer.passes.gathers import Gather

_OP_FIX = "Split it along an axis that the op can keep, or gather it yourself with .to(sbp=nk.B)."
_ASSIGNMENT_FIX = "Split the tensor that it is assigned to, or gather it yourself with .to(sbp=nk.B)."

_warned: set[tuple[str, str]] = set()


def warn_of_plan(gathers: Sequence[Gather], line: str) -> None:
    """Warn of a plan's gathers. An eager call's plan serves every line that makes it, so it is told the `line`."""
    for gather in gathers:
        fix = _ASSIGNMENT_FIX if gather.is_assigned else _OP_FIX
        _warn_once(gather.op, line or gather.line, gather.operand, gather.nbytes, fix)


def warn_of_whole(op: str, spec: TensorSpec, fix: str) -> None:
    """Warn, if it is split and large, that an op is about to take the whole of a tensor."""
    nbytes = spec.size * spec.dtype.itemsize
    if nbytes >= LARGE and is_gather(spec, spec.moved(sbp=B)):
        _warn_once(op, user_line(), spec, nbytes, fix)


def _warn_once(op: str, line: str, operand: TensorSpec, nbytes: int, fix: str) -> None:
    if (op, line) in _warned:
        return
    # A filter that makes this an error must do so every time.
    warn(
        f"{op} at {line} has to gather a {operand.shape} {operand.dtype} tensor that is {sbp_text(operand.sbp)}, "
        f"so each rank holds {bytes_text(nbytes)} ({nbytes} bytes) of it. {fix}",
        GatherWarning,
    )
    _warned.add((op, line))
