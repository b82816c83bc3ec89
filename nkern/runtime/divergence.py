"""Finds the line at which ranks parted, once a collective has shown that their fingerprints differ.

Two ranks that differ tell all the others which fingerprints they have met. Each rank then walks back from its own
record, through the operands that those two do not share, to the first call that made a difference.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nkern.comm.errors import DivergenceError, ranks_text
from nkern.comm.series import Series
from nkern.runtime import world
from nkern.runtime.fingerprints import Entry, Record, history, line_at, origins

_DATA = (
    "they were given different numbers or arrays",
    "Seed every rank alike, or take one rank's value for all with nk.from_rank(value). "
    "Join the ranks' own batches with nk.from_local(batch, sbp=nk.S(0)).",
)
_TENSORS = (
    "they were given different tensors",
    "Make the same calls in the same order on every rank. A set's order differs by process, so loop over "
    "sorted(a_set), and a thread pool's differs by run.",
)
_OPTIONS = (
    "they made different calls, or gave one different shapes, indices or options",
    "Make the same call on every rank. To take one rank's value for all, use nk.from_rank(value).",
)
_CALLS = (
    "they made different calls",
    "Make the same calls on every rank, and put only the printing under `if nk.rank() == 0`. "
    "To loop over loaders that end at different times, use nk.in_step(loader).",
)
_LISTED_ORIGINS = 32


class _Parting(NamedTuple):
    """Where one rank first differed.

    Attributes:
        is_first: False if the call had an operand that differed already, and is too old to be remembered.
        origins: the lines at which it made tensors that others lack.
    """

    line: str
    digest: int
    data: int
    is_first: bool
    origins: list[str]


def explained(series: Series, name: str, entry: Entry | None) -> DivergenceError:
    """Return the error for a collective whose members' records differ. All call it, with None for no record."""
    entries = [*origins.copy(), *history.copy(), *filter(None, [entry])]
    sides = series.census(name, {}, hash(entry[0]) if entry else 0)
    held = [(rank, found) for rank, found in zip(sides.ranks, sides.details, strict=True) if found]
    pair = held[0][0], next(rank for rank, found in held if found != held[0][1])
    met = series.census(name, {}, sorted(_met(entries)) if world.rank() in pair else [])
    first, second = (met.details[sides.ranks.index(rank)] for rank in pair)
    own = _parting(entry, entries, set(first) & set(second)) if entry else 0
    told = series.census(name, {}, own).details
    partings = {rank: _Parting(*found) for rank, found in zip(sides.ranks, told, strict=True) if found}
    return _error(f"{name} at {' and '.join(dict.fromkeys(sides.lines))}", partings)


def _met(entries: Sequence[Entry]) -> set[int]:
    return {word for record, _, _ in entries for word in (hash(record), *_tensors(record))}


def _tensors(record: Record) -> list[int]:
    return [word for word in record[1:] if type(word) is int]


def _parting(entry: Entry, entries: Sequence[Entry], shared: set[int]) -> _Parting:
    known = {hash(each[0]): each for each in reversed(entries)}
    while True:
        differing = [word for word in _tensors(entry[0]) if word not in shared]
        earlier = next((known[word] for word in differing if word in known), None)
        if earlier is None:
            break
        entry = earlier
    record, *place = entry
    own = dict.fromkeys(line_at(code, offset) for each, code, offset in origins.copy() if hash(each) not in shared)
    data = hash(tuple(word for word in record[1:] if type(word) is not int))
    return _Parting(line_at(*place), record[0], data, not differing, list(own)[:_LISTED_ORIGINS])  # type: ignore[arg-type]


def _error(collective: str, partings: dict[int, _Parting]) -> DivergenceError:
    each = list(partings.values())
    if not all(x.is_first for x in each):
        for line in each[0].origins:
            if all(line in x.origins for x in each):
                return _described(collective, f"most likely at {line}", _DATA)
        return _described(collective, f"at or before {_lines(partings)}", ("their tensors differed", _DATA[1]))
    if _differ(each, "line"):
        cause = _CALLS
    elif _differ(each, "digest"):
        cause = _OPTIONS
    else:
        cause = _DATA if _differ(each, "data") else _TENSORS
    return _described(collective, f"at {_lines(partings)}", cause)


def _differ(partings: Sequence[Any], field: str) -> bool:
    return len({getattr(x, field) for x in partings}) > 1


def _lines(partings: dict[int, _Parting]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, parting in partings.items():
        ranks.setdefault(parting.line, []).append(rank)
    return " and ".join(f"{line} on {ranks_text(there)}" for line, there in ranks.items())


def _described(collective: str, place: str, cause: tuple[str, str]) -> DivergenceError:
    text = f"the ranks parted {place}, where {cause[0]}.\n  {collective} was stopped before it could mix their tensors."
    return DivergenceError(text, cause[1])
