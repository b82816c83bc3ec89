"""Prints an array that was split without being asked as NumPy would, which shows only its corners.

One rank may print alone, so this is no collective. The ranks offer each other their parts, and wait only briefly.
"""

import collections
import functools

import numpy as np

from nkern.arrays.transfers import to_host
from nkern.comm.mailbox import exchange_within
from nkern.infer.dtypes import Array
from nkern.infer.errors import user_line
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import world
from nkern.runtime.tensor_data import Tensor

_WAIT_SECONDS = 3.0

_printed_at = collections.Counter[str]()
# The lines at which this rank has waited in vain, and so waits no more.
_printed_alone: set[str] = set()


def summary(x: Tensor) -> str | None:
    """Return NumPy's text for a tensor, or None unless all its ranks are printing it."""
    spec, line = x.spec, user_line()
    options = np.get_printoptions()
    has_parts = B not in spec.sbp and spec.pending in (None, "sum") and spec.storage_dtype.kind in "biufc"
    is_sound = x._shard is not None and type(x._fingerprint) is int
    if not (has_parts and is_sound) or spec.size <= options["threshold"] or line in _printed_alone:
        return None
    shown = [_shown_positions(extent, options["edgeitems"]) for extent in spec.shape]
    _printed_at[line] += 1
    key = f"print {_printed_at[line]} at {line} of {x._fingerprint}"
    texts = exchange_within(key, spec.placement.ranks, _own_corners(x, shown).tobytes().hex(), _WAIT_SECONDS)
    if texts is None:
        _printed_alone.add(line)
        return None
    shape = tuple(map(len, shown))
    parts = [np.frombuffer(bytes.fromhex(text), spec.storage_dtype).reshape(shape) for text in texts]
    with np.printoptions(threshold=0):
        return str(functools.reduce(np.add, parts).astype(spec.dtype))


def _shown_positions(extent: int, edge: int) -> Array:
    """One more in the middle makes NumPy write its dots."""
    return np.arange(extent) if extent <= 2 * edge else np.r_[: edge + 1, extent - edge : extent]


def _own_corners(x: Tensor, shown: list[Array]) -> Array:
    """Return the elements at some positions as an addend: -0.0 where other ranks hold them."""
    spec: TensorSpec = x.spec
    shard = spec.shard(world.rank())
    assert shard is not None and x._shard is not None
    held = [(at >= piece.start) & (at < piece.stop) for at, piece in zip(shown, shard.slices, strict=True)]
    local = [at[mask] - offset for at, mask, offset in zip(shown, held, shard.offsets, strict=True)]
    values = x._shard if isinstance(x._shard, np.ndarray) else to_host(x._shard)
    zeros = np.zeros(tuple(map(len, shown)), spec.storage_dtype)
    corners = -zeros if zeros.dtype.kind in "fc" else zeros
    corners[np.ix_(*held)] = values[np.ix_(*local)]
    return corners
