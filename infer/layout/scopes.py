"""Nested defaults for the placement and SBP of new tensors."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from nkern.infer.errors import ArgumentError
from nkern.infer.layout import environment
from nkern.infer.layout.placement import Placement, as_placement
from nkern.infer.layout.sbp import SBP, B, SBPLike, per_mesh_axis
from nkern.infer.layout.symbols import Symbol


@dataclass(frozen=True, eq=False)
class Scope(Symbol):
    """The defaults in force inside a `with scope(...)` block."""

    placement: Placement
    sbp: tuple[SBP, ...]
    parent: "Scope | None" = None
    prefix: str = ""

    def sbp_for(self, placement: Placement) -> tuple[SBP, ...]:
        """Return the default SBP on `placement`: this scope's if it has the right length, else broadcast."""
        return self.sbp if len(self.sbp) == placement.ndim else (B,) * placement.ndim


# None stands for the outermost scope, which cannot be made without knowing the job's size.
entered: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
# The innermost placement that a scope was given. One that only sets a prefix or an SBP moves no op of a job.
stated_placement: contextvars.ContextVar[Placement | None] = contextvars.ContextVar("placement", default=None)
# Whether some scope was given an SBP. Its tensors are then no work arrays, and none is split without being asked.
states_sbp: contextvars.ContextVar[bool] = contextvars.ContextVar("states_sbp", default=False)


@functools.lru_cache(maxsize=4)
def _outermost(size: int) -> Scope:
    return Scope(Placement("cpu", range(size)), (B,))


def current_scope() -> Scope:
    """Return this thread's innermost scope. The outermost is every rank, "cpu" and `B`."""
    return entered.get() or _outermost(sum(map(len, environment.machines())))


def scope_options() -> dict[str, str]:
    """Return the options that `scope` accepts, each with its meaning."""
    return {
        "placement": 'The placement of new tensors, and of a job\'s new ops. Outermost, it is every rank, on "cpu".',
        "sbp": "The SBP of new tensors, where it fits their shape. Outermost, it is B.",
        "prefix": "Text to put before the names of a job's new ops, after that of the enclosing scope.",
    }


@contextlib.contextmanager
def scope(placement: Placement | None = None, sbp: SBPLike | None = None, prefix: str = "") -> Iterator[Scope]:
    """Set the default placement and layout of the tensors that a `with` block makes. What is left out is inherited.

    Args:
        placement: their device and ranks. Outside any scope it is every rank, on "cpu".
        sbp: whether they are split, broadcast or partial, where that fits their shape. Outside any scope it is `B`.
        prefix: text to put before the names of a job's new ops.

    >>> with nk.scope(sbp=nk.S(0)):
    ...     x = nk.ones((6, 2))
    >>> x.sbp
    (S(0),)
    """
    if not isinstance(prefix, str) or "/" in prefix:
        raise ArgumentError(f"the prefix {prefix!r} cannot begin an op's name.", 'Pass text without "/".', "bad_name")
    parent = entered.get()
    stated = stated_placement.get() if placement is None else as_placement(placement)
    placement = stated or current_scope().placement
    has_sbp = sbp is not None or states_sbp.get()
    if sbp is None:
        sbp = parent.sbp_for(placement) if parent else B
    inner = Scope(placement, per_mesh_axis(sbp, placement.ndim), parent, (parent.prefix if parent else "") + prefix)
    token = entered.set(inner)
    placement_token = stated_placement.set(stated)
    sbp_token = states_sbp.set(has_sbp)
    try:
        yield inner
    finally:
        states_sbp.reset(sbp_token)
        stated_placement.reset(placement_token)
        entered.reset(token)
