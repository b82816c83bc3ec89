"""Prints an array that was split without being asked as NumPy would, which shows only its corners.

One rank may print alone, so the ranks first find out whether they all are.
"""

import functools

import numpy as np

from nkern.arrays.transfers import to_host
from nkern.comm.attendance import all_attend
from nkern.infer.dtypes import Array
from nkern.infer.layout.sbp import B
from nkern.infer.layout.spec import TensorSpec
from nkern.runtime import dispatch, world
from nkern.runtime.methods import writes
from nkern.runtime.running.collectives import keyspace_of
from nkern.runtime.tensor_data import Tensor


def summary(x: Tensor) -> str | None:
    """Return NumPy's text for a tensor that needs other ranks' values, or None unless they are all printing it."""
    base = x._base
    if dispatch.is_tracing() or base._shard is None or x._spent or type(base._fingerprint) is not int:
        return None
    if not x.spec.is_automatic and not (x._is_out_of_date and base.spec.is_automatic and writes.refresh_sends(x)):
        return None
    if not all_attend(x.placement.ranks):
        return None
    x._bring_up_to_date()
    spec = x.spec
    options = np.get_printoptions()
    has_parts = B not in spec.sbp and spec.pending in (None, "sum") and spec.storage_dtype.kind in "biufc"
    if not has_parts or spec.size <= options["threshold"]:
        return str(x.numpy())
    shown = [_shown_positions(extent, options["edgeitems"]) for extent in spec.shape]
    own = _own_corners(x, shown).tobytes().hex()
    alike = {"tensor": str(x._fingerprint)}
    texts = keyspace_of(spec.placement.ranks).all_gather_object("print", alike, own).details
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
