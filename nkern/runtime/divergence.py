"""Finds the line at which ranks diverged, once a collective has shown that their fingerprints differ.

Two ranks that differ tell all the others which fingerprints they have met. Each rank then walks back from its own
record, through the operands that those two do not share, to the first call that made a difference.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nkern.comm.errors import DivergenceError, ranks_text
from nkern.runtime import world
from nkern.runtime.fingerprints import PlacedRecord, Record, line_at, origins, remembered

if TYPE_CHECKING:
    from nkern.comm.keyspace import KeySpace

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
    "they made different calls, or used different data",
    "Make the same calls on the same data on every rank, and put only the printing under `if nk.rank() == 0`. "
    "To loop over loaders that end at different times, use nk.in_step(loader).",
)
# The members may have been in collectives of different names, so the search has its own.
_SEARCH = "the search for a divergence"
_TOLD_ORIGINS, _SHOWN_ORIGINS = 32, 3


class _Parting(NamedTuple):
    """Where one rank first differed.

    Attributes:
        is_first: False if the call had an operand that differed already, and is too old to be remembered.
        operands: the fingerprint of each tensor that the call read, and the line that last made it.
        origins: the lines at which it made new tensors that others lack, the latest first.
    """

    line: str
    digest: int
    data: int
    is_first: bool
    operands: list[tuple[int, str]]
    origins: list[str]


def explained(keyspace: "KeySpace", name: str, placed: PlacedRecord | None, terms: str = "") -> DivergenceError:
    """Return the error for a collective whose members' records differ. All call it, with None for no record.

    `terms` says what else the members disagree on.
    """
    records = [*remembered(), *filter(None, [placed])]
    gathered = keyspace.all_gather_object(_SEARCH, {}, hash(placed[0]) if placed else 0)
    held = [(rank, found) for rank, found in zip(gathered.ranks, gathered.details, strict=True) if found]
    pair = held[0][0], next(rank for rank, found in held if found != held[0][1])
    met = keyspace.all_gather_object(_SEARCH, {}, sorted(_met(records)) if world.rank() in pair else [])
    first, second = (met.details[gathered.ranks.index(rank)] for rank in pair)
    own = _parting(placed, records, set(first) & set(second)) if placed else 0
    told = keyspace.all_gather_object(_SEARCH, {}, own).details
    partings = {rank: _Parting(*found) for rank, found in zip(gathered.ranks, told, strict=True) if found}
    return _error(f"{name} at {' and '.join(dict.fromkeys(gathered.lines))}", partings, terms)


def _met(records: Sequence[PlacedRecord]) -> set[int]:
    return {word for record, _, _ in records for word in (hash(record), *_tensors(record))}


def _tensors(record: Record) -> list[int]:
    return [word for word in record[1:] if type(word) is int]


def _parting(placed: PlacedRecord, records: Sequence[PlacedRecord], shared: set[int]) -> _Parting:
    known = {hash(each[0]): each for each in records}
    while True:
        differing = [word for word in _tensors(placed[0]) if word not in shared]
        earlier = next((known[word] for word in differing if word in known), None)
        if earlier is None:
            break
        placed = earlier
    record, code, offset = placed
    operands = [(word, line_at(*known[word][1:]) if word in known else "?") for word in _tensors(record)]
    own = dict.fromkeys(line_at(*each[1:]) for each in reversed(origins.copy()) if hash(each[0]) not in shared)
    data = hash(tuple(word for word in record[1:] if type(word) is not int))
    return _Parting(line_at(code, offset), record[0], data, not differing, operands, list(own)[:_TOLD_ORIGINS])


def _error(collective: str, partings: dict[int, _Parting], terms: str) -> DivergenceError:
    each = list(partings.values())
    lines = _by_rank({rank: x.line for rank, x in partings.items()})
    place = f"at {lines}"
    cause, fix = _DATA
    if not all(x.is_first for x in each):
        likely = [line for line in each[0].origins if all(line in x.origins for x in each)][:_SHOWN_ORIGINS]
        place = f"most likely at {' or '.join(likely)}" if likely else f"at or before {lines}"
        cause = cause if likely else "their tensors differed"
    elif len({x.line for x in each}) > 1:
        cause, fix = _CALLS
    elif len({x.digest for x in each}) > 1:
        cause, fix = _OPTIONS
    elif len({x.data for x in each}) == 1:
        columns = zip(*(x.operands for x in each), strict=False)
        differing = next((column for column in columns if len({word for word, _ in column}) > 1), ())
        cause, fix = _TENSORS
        cause += f", made at {_by_rank({rank: line for rank, (_, line) in zip(partings, differing, strict=False)})}"
    stopped = f"{collective} was stopped before it could mix or store their tensors"
    return DivergenceError(f"the ranks diverged {place}, where {cause}.\n  {stopped}.\n{terms}".rstrip(), fix)


def _by_rank(lines: dict[int, str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, line in lines.items():
        ranks.setdefault(line, []).append(rank)
    return " and ".join(f"{line} on {ranks_text(there)}" for line, there in ranks.items())
