"""Where `nkern.native` plugs in. The runtime makes every call itself until this gives it a shortcut."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nkern.infer.errors import SetupError

if TYPE_CHECKING:
    from nkern.runtime.running.program import Program

# `shortcut(callee, operands, options, out)` makes a call that it knows, and returns `MISSED` for any other.
Shortcut = Callable[[object, Sequence[object], tuple[object, ...], object], Any]

MISSED = NotImplemented
# In place of `out`, this tells a shortcut to change the first operand.
IN_PLACE = object()


class HotCall(NamedTuple):
    """A call that has just been made, and often before.

    Attributes:
        callee, operands, options, out: as a shortcut would be given them.
        leaves: what the program ran on, which should be some of the operands.
        gives_tuple: whether the results are returned as a tuple.
    """

    callee: Callable[..., object]
    operands: Sequence[Any]
    options: tuple[object, ...]
    out: Any
    program: "Program"
    leaves: Sequence[Any]
    gives_tuple: bool = False


def is_on() -> bool:
    """Return whether repeated calls may be made with no Python."""
    setting = os.environ.get("NKERN_NATIVE_CALLS", "")
    if setting not in ("", "0", "1"):
        raise SetupError(f"NKERN_NATIVE_CALLS is {setting!r}.", "Unset it, or set it to 0 or 1.")
    return setting != "0"


def no_shortcut(callee: object, operands: Sequence[object], options: tuple[object, ...], out: object) -> Any:
    """The shortcut that knows no call."""
    return MISSED
