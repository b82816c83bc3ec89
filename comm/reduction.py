"""Reductions across ranks. Pieces are merged in rank order, so every member and every rerun gets the same bits."""

import functools
from collections.abc import Sequence

import numpy as np

from nkern.comm.meeting import Meeting
from nkern.infer import dtypes
from nkern.infer.dtypes import Array

MERGES: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
FINALS = ("id", "div")

# Up to this many bytes in all travel with the members' notes, which saves two round trips.
_INLINE = 2**15


def all_reduce(meeting: Meeting, terms: str, x: Array, out: Array, merge: str, final: str = "id") -> None:
    """Merge every member's `x` into the contiguous `out`, which must not overlap it."""
    ranks, flat, result = meeting.ranks, np.ascontiguousarray(x).reshape(-1), out.reshape(-1)
    inline = x.nbytes * (len(ranks) - 1) <= _INLINE
    meeting.agree("all_reduce", terms, payload=flat if inline else None)
    if inline:
        pieces = [flat if rank == meeting.rank else meeting.payloads[rank].view(x.dtype) for rank in ranks]
        _merge(pieces, result, merge, final)
        return
    parts = dict(zip(ranks, np.array_split(result, len(ranks)), strict=True))
    mine = parts.pop(meeting.rank)
    reduce_scatter(meeting, np.array_split(flat, len(ranks)), mine, merge, final)
    meeting.transfer([(rank, mine) for rank in parts], list(parts.items()))


def reduce_scatter(meeting: Meeting, parts: Sequence[Array], out: Array, merge: str, final: str) -> None:
    """Send each member its part, and merge those that arrive into `out`. The members have already agreed."""
    sends = dict(zip(meeting.ranks, parts, strict=True))
    mine = sends.pop(meeting.rank)
    pieces = {rank: np.empty(out.shape, out.dtype) for rank in sends}
    meeting.transfer(list(sends.items()), list(pieces.items()))
    _merge([pieces.get(rank, mine) for rank in meeting.ranks], out, merge, final)


def _merge(pieces: Sequence[Array], out: Array, merge: str, final: str) -> None:
    wide = dtypes.widened(out.dtype)
    total = out if wide == out.dtype else np.empty(out.shape, wide)
    with np.errstate(all="ignore"):
        first, *others = (piece.astype(wide, copy=False) for piece in pieces)
        merged = functools.reduce(lambda a, b: MERGES[merge](a, b, out=total), others, first)
        if final == "div" and wide.kind == "f":
            merged = merged / len(pieces)
        elif final == "div":
            count = np.array(len(pieces), np.uint64 if wide.kind == "u" else np.int64)
            merged = (merged - np.fmod(merged, count)) // count
        if merged is not out:
            out[...] = merged
