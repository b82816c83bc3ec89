"""How a tensor lies along one mesh axis: split, broadcast or pending."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.infer.arguments import as_int
from nkern.infer.errors import PlacementError
from nkern.infer.layout.symbols import Symbol

REDUCTIONS = ("sum", "prod", "max", "min")


@dataclass(frozen=True, eq=False, repr=False)
class SBP(Symbol):
    """One of `S(axis)`, `B`, `P` and `P(op)`.

    Attributes:
        axis: the tensor axis that is split, or None.
        pending: the reduction still to be made over the ranks' pieces, or None.
    """

    axis: int | None = None
    pending: str | None = None

    def __post_init__(self) -> None:
        if self.pending is not None and (self.pending not in REDUCTIONS or self.axis is not None):
            raise PlacementError(f"P({self.pending!r}) is not an SBP.", f"P takes one of {', '.join(REDUCTIONS)}.")

    def __call__(self, op: str = "sum") -> "SBP":
        """Return the pending form of another reduction, as in `P("max")`."""
        if self.pending is None:
            raise PlacementError(f"{self} takes no argument.", f"Write {self} without parentheses.")
        return _entry(None, str(op))

    def __repr__(self) -> str:
        if self.pending is not None:
            return "P" if self.pending == "sum" else f'P("{self.pending}")'
        return "B" if self.axis is None else f"S({self.axis})"


_entry = functools.lru_cache(maxsize=128)(SBP)


def S(axis: int) -> SBP:
    """Return the SBP of a tensor that is split along `axis`."""
    return _entry(as_int(axis, "a split axis"), None)


B = SBP()
P = SBP(pending="sum")

SBPLike = SBP | Sequence[SBP]


def per_mesh_axis(sbp: SBPLike, mesh_ndim: int) -> tuple[SBP, ...]:
    """Return one SBP for each mesh axis. A lone `B` or `P` stands for every axis."""
    if isinstance(sbp, SBP):
        entries = (sbp,) * (mesh_ndim if sbp.axis is None else 1)
    elif isinstance(sbp, tuple | list) and all(isinstance(entry, SBP) for entry in sbp):
        entries = tuple(sbp)
    else:
        raise PlacementError(f"{sbp!r} is not an SBP.", "Pass nk.S(axis), nk.B or nk.P, or a tuple of them.")
    if len(entries) != mesh_ndim:
        raise PlacementError(
            f"sbp {sbp} has {len(entries)} entries, but the placement has {mesh_ndim} mesh axes.",
            "Pass one entry for each mesh axis.",
        )
    return entries


def sbp_text(sbp: Sequence[SBP]) -> str:
    """Return `S(0)` for a line of ranks and `(B, S(1))` for a mesh."""
    return repr(sbp[0]) if len(sbp) == 1 else repr(tuple(sbp))
