"""Finds the number arguments whose values a function needs, from the way its trace failed.

An argument is a run-time number until it sets a shape, a count or a branch. The function is then traced again with its
value, and that version serves only calls that pass the same. Nothing is carried over from other calls, so a rank that
has made more of them still plans as the others do.
"""

from collections.abc import Sequence

from nkern.infer.errors import Error
from nkern.infer.ir.numbers import Number, Tape


def needed_positions(error: Exception, tape: Tape, stand_ins: Sequence[object]) -> set[int]:
    """Return the positions of the arguments whose being run-time numbers may have caused an error."""
    positions = {x.index: at for at, x in enumerate(stand_ins) if type(x) is Number}
    found = {positions[index] for index in _ancestors(tape, tape.refused) if index in positions}
    if not found and not isinstance(error, Error):
        # Other code fails in its own way on what it takes for no number, and does not say which it was.
        return set(positions.values())
    return found


def _ancestors(tape: Tape, numbers: Sequence[Number]) -> set[int]:
    """Return the indices of some numbers, and of all that they are computed from."""
    found: set[int] = set()
    waiting = list(numbers)
    while waiting:
        index = waiting.pop().index
        if index not in found:
            found.add(index)
            waiting += [x for x in tape.entries[index][1] if type(x) is Number]
    return found
