"""Reads a text file, and divides its tokens into batches."""

from pathlib import Path
from typing import Any

import numpy as np
from plans import IGNORED


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the text, with plain newlines. With no `encoding` it is UTF-8, or UTF-16 if a byte order mark says so."""
    import webencodings

    data = path.read_bytes()
    fix = "Name its encoding with --encoding"
    try:
        text = data.decode(encoding) if encoding else webencodings.decode(data, "utf-8", "strict")[0]
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        # The decoder is not shown a byte order mark.
        offset = error.start + len(data) - len(error.object)
        found = f"it has the byte {data[offset]:#04x} at offset {offset}"
        raise ValueError(f"{path} is not {encoding or error.encoding} text: {found}. {fix}, or mend the file") from None
    if "\0" in text:
        raise ValueError(f"{path} has the byte 0x00, so it is not {encoding or 'utf-8'} text. {fix}")
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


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
