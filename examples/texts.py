"""Reads a text file in any usual encoding, and deals its tokens into batches."""

from pathlib import Path
from typing import Any

import numpy as np
from plans import IGNORED


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Return the text, with plain newlines, and its encoding. Unless it is given, marked or UTF-8, that is a guess."""
    data = path.read_bytes()
    encoding = encoding or _guess(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text, so name its encoding with --encoding: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text in {encoding}. If it is text, name its encoding with --encoding")
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n"), encoding


def _guess(data: bytes) -> str:
    from charset_normalizer import from_bytes

    if b"\0" not in data and data.decode(errors="ignore").encode() == data:
        return "utf-8"
    matches = from_bytes(data)
    if (best := matches.best()) is None:
        return "utf-8"
    # The code pages for Latin letters are hard to tell apart, and the Western one is by far the commonest.
    is_western = any(
        "cp1252" in x.could_be_from_charset and x.chaos <= best.chaos + 0.01 and x.coherence >= best.coherence - 0.02
        for x in matches
    )
    return "cp1252" if is_western and not best.multi_byte_usage else best.encoding


class Batches:
    """The batch of each step, which depends only on the seed. An epoch's last may have fewer rows."""

    def __init__(self, tokens: Any, rows: int, length: int, seed: int) -> None:
        if len(tokens) < 2:
            raise ValueError(f"the text has {len(tokens)} tokens, but there is nothing to predict in fewer than 2")
        room = (0, -(len(tokens) - 1) % length)
        self._ids = np.pad(np.asarray(tokens[:-1], np.int64), room).reshape(-1, length)
        self._targets = np.pad(np.asarray(tokens[1:], np.int64), room, constant_values=IGNORED).reshape(-1, length)
        self._rows, self._seed = rows, seed
        self.per_epoch = -(-len(self._ids) // rows)

    def at(self, step: int, is_padded: bool = False) -> tuple[Any, Any]:
        """Return the tokens and their targets. If it `is_padded`, a short batch gets rows that count for nothing."""
        epoch, number = divmod(step, self.per_epoch)
        chosen = np.random.default_rng([self._seed, epoch]).permutation(len(self._ids))[number * self._rows :][
            : self._rows
        ]
        room = ((0, (self._rows - len(chosen)) * is_padded), (0, 0))
        return np.pad(self._ids[chosen], room), np.pad(self._targets[chosen], room, constant_values=IGNORED)
