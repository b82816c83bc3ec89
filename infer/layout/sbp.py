"""How a tensor lies along one mesh axis: split, broadcast or partial (SBP)."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nkern.infer.arguments import as_int
from nkern.infer.errors import PlacementError
from nkern.infer.layout.symbols import Symbol
from nkern.infer.misplaced import fix_for

REDUCTIONS = ("sum", "prod", "max", "min")

_SPELLED = re.compile(r"(?:nk\.)?(B|P|S\(-?[0-9]+\)|P\(\S+\))")


@dataclass(frozen=True, eq=False, repr=False)
class SBP(Symbol):
    """Split, broadcast or partial sum: how a tensor is laid out over ranks. A mesh of ranks has one for each axis.

    With `S(axis)`, each rank holds a slice along that axis, its shard. With `B`, each holds the whole tensor. With `P`,
    each holds an array of the whole shape, and the tensor is their sum, which is pending until something needs it.
    `P("prod")`, `P("max")` and `P("min")` are the same for the other reductions.

    Attributes:
        axis: the tensor axis that is split, or None.
        pending: the reduction still to be made over the ranks' pieces, or None.

    >>> x = nk.ones((2, 6), sbp=nk.S(1))
    >>> y = x @ x.T  # each rank multiplies its own columns, which gives a partial sum
    >>> y.sbp, y.tolist()
    ((P,), [[6.0, 6.0], [6.0, 6.0]])
    """

    _keyword = "sbp"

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

    def __eq__(self, other: object) -> bool:
        """A layout of one mesh axis, such as `x.sbp`, is equal to its only entry. It still hashes as a tuple."""
        if isinstance(other, tuple):
            return len(other) == 1 and other[0] is self
        return self is other if isinstance(other, SBP) else NotImplemented

    __hash__ = Symbol.__hash__

    def __repr__(self) -> str:
        if self.pending is not None:
            return "P" if self.pending == "sum" else f'P("{self.pending}")'
        return "B" if self.axis is None else f"S({self.axis})"


_entry = functools.lru_cache(maxsize=128)(SBP)


def S(axis: int) -> SBP:
    """Return the layout in which each rank holds a slice along `axis`. See `SBP` (split, broadcast, partial sum).

    >>> nk.zeros((4, 6), sbp=nk.S(1)).local().shape[0]  # each rank has all 4 rows of its own columns
    4
    """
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
        meant = sbp_meant(sbp)
        fix = f"Pass sbp={meant}." if meant else fix_for(sbp, "Pass nk.S(axis), nk.B or nk.P, or a tuple of them.")
        raise PlacementError(f"{sbp!r} is not an SBP (split, broadcast, partial sum).", fix)
    if len(entries) != mesh_ndim:
        raise PlacementError(
            f"sbp {sbp} has {len(entries)} entries, but the placement has {mesh_ndim} mesh axes.",
            "Pass one entry for each mesh axis.",
        )
    return entries


def sbp_meant(value: object) -> str | None:
    """Return how to write the SBP that a value seems to stand for, such as "S(0)" in quotes or the bare axis 0."""
    if isinstance(value, tuple | list):
        entries = [entry for entry in map(sbp_meant, value) if entry]
        if not entries or len(entries) < len(value):
            return None
        return entries[0] if len(entries) == 1 else f"({', '.join(entries)})"
    if value is S:
        return "nk.S(axis)"
    if type(value) is int:
        return f"nk.S({value})"
    found = _SPELLED.fullmatch(str(value)) if isinstance(value, str | SBP) else None
    return f"nk.{found[1]}" if found else None


def sbp_text(sbp: Sequence[SBP]) -> str:
    """Return `S(0)` for a line of ranks and `(B, S(1))` for a mesh."""
    return repr(sbp[0]) if len(sbp) == 1 else repr(tuple(sbp))
