"""The keys by which the members' calls are matched.

A key's text is its whole name, such as `"grads" in group 7`. The leader compares texts, and errors show them. Its id
is the number that stands for it on the shared-memory fast path.
"""

import functools
import hashlib
import json
import operator
from typing import SupportsIndex

Key = int | str

MAX_KEY = 4096
# At least this many of a key space's latest keys can be named by `wait_for`.
REMEMBERED_KEYS = 4096

# The numbers of a key space start somewhere below this.
_FIRST_IDS = 2**28


def digest(text: str) -> int:
    """Return a hash that is the same on every rank, and negative, so that it is no automatic number."""
    hashed = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return ~(int.from_bytes(hashed) >> 1)


def first_id(space: str) -> int:
    """Return the id of a key space's number 0. Spaces start apart, so that one's pending keys do not slow another's."""
    return digest(space) % _FIRST_IDS


def key_text(key: Key) -> str:
    """Return a key as messages show it. No two keys have the same text, so text is all that is compared."""
    if not isinstance(key, str):
        return str(operator.index(key))
    if len(key) > MAX_KEY:
        raise ValueError(f"a key has at most {MAX_KEY} characters, not {len(key)}.")
    return json.dumps(key, ensure_ascii=not key.isprintable())


def full_key(space: str, instance: str, frame: SupportsIndex, iteration: SupportsIndex) -> tuple[str, int]:
    """Return the text and the id of a key."""
    frame, iteration = operator.index(frame), operator.index(iteration)
    place = f" (frame {frame}, iteration {iteration})" if frame or iteration else ""
    text = f"{instance}{place} {space}"
    return text, digest(text)


@functools.lru_cache(maxsize=4096, typed=True)
def named_key(space: str, instance: Key, frame: int, iteration: int) -> tuple[str, int]:
    """Return the text and the id of a key that the user named."""
    return full_key(space, key_text(instance), frame, iteration)


class RecentKeys:
    """The ids of the latest keys, in bounded memory."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, key_id: int) -> None:
        """Remember an id, and perhaps forget the oldest."""
        self._newer.add(key_id)
        if len(self._newer) > REMEMBERED_KEYS:
            self._older = self._newer
            self._newer = set()

    def __contains__(self, key_id: int) -> bool:
        return key_id in self._newer or key_id in self._older
