"""The functions that are the same in `nk`."""

import nkern


def __getattr__(name: str) -> object:
    return getattr(nkern, name)
