"""Seeds for the generators that are given none, which all the ranks agree on without a message."""

import collections
import functools
import zlib
from typing import Any

import numpy as np

from nkern.comm.environment import environment
from nkern.infer.errors import user_line
from nkern.runtime import world

_made_at = collections.Counter[str]()


def agreed_seed(line: str = "") -> list[int] | None:
    """Return a new seed. They are counted by line, so a generator that one rank makes alone changes no other."""
    if world.world_size() == 1:
        return None
    line = line or user_line()
    _made_at[line] += 1
    sequence = np.random.SeedSequence(environment().entropy, spawn_key=(zlib.crc32(line.encode()), _made_at[line]))
    words: list[int] = sequence.generate_state(4).tolist()
    return words


@functools.cache
def global_generator() -> np.random.RandomState:
    """Return NumPy's own global generator, which SciPy shares. If nothing has seeded it, the ranks' are made alike."""
    generator: np.random.RandomState = np.random.random.__self__  # type: ignore[attr-defined]
    bits = generator._bit_generator
    sequence = bits.seed_seq
    if isinstance(sequence, np.random.SeedSequence) and isinstance(bits, np.random.MT19937):
        is_untouched = np.array_equal(bits.state["state"]["key"], np.random.MT19937(sequence).state["state"]["key"])
        # A seed that the system gave has 128 bits.
        if is_untouched and isinstance(sequence.entropy, int) and sequence.entropy >= 2**64 and world.world_size() > 1:
            np.random.seed(agreed_seed("the global generator"))
    return generator


def _agreeing(theirs: type, parameter: str) -> Any:
    """Return one of NumPy's classes that take a seed, with the agreed one for its default."""

    def __init__(self: Any, *args: object, **kwargs: object) -> None:
        seed = args[0] if args else kwargs.pop(parameter, None)
        if seed is None and kwargs.get("key") is None:
            seed = agreed_seed()
        theirs.__init__(self, seed, *args[1:], **kwargs)  # type: ignore[misc]

    # A generator's state holds the name of its class.
    return type(theirs.__name__, (theirs,), {"__init__": __init__, "__module__": "nkern.numpy.random"})


MT19937 = _agreeing(np.random.MT19937, "seed")
PCG64 = _agreeing(np.random.PCG64, "seed")
PCG64DXSM = _agreeing(np.random.PCG64DXSM, "seed")
Philox = _agreeing(np.random.Philox, "seed")
SFC64 = _agreeing(np.random.SFC64, "seed")
SeedSequence = _agreeing(np.random.SeedSequence, "entropy")
