"""A tensor as text. One rank may ask for that alone, so it never communicates."""

import numpy as np

from nkern.arrays.transfers import to_host
from nkern.comm.errors import Failure
from nkern.infer import dtypes
from nkern.infer.dtypes import Array
from nkern.infer.layout.sbp import sbp_text
from nkern.runtime.methods import writes
from nkern.runtime.tensor_data import Tensor


def values_at_hand(x: Tensor) -> Array | None:
    """Return the whole, if this rank has it without communicating."""
    has_values = x._view is not None and x._base._key is not None
    if x._is_out_of_date and has_values and not writes.refresh_sends(x):
        writes.refresh(x)
    if x._shard is None or not x.spec.is_broadcast or type(x._fingerprint) is Failure:
        return None
    shown = x._shard if isinstance(x._shard, np.ndarray) else to_host(x._shard)
    return shown.astype(np.float32) if dtypes.is_bfloat16(x.dtype) else shown


def described(x: Tensor) -> str:
    """Return its `repr`."""
    about = f"shape={x.shape}, dtype={x.dtype}, sbp={sbp_text(x.sbp)}, placement={x.placement}"
    shown = values_at_hand(x)
    if shown is not None:
        return f"Tensor({np.array2string(shown, separator=', ', prefix='Tensor(')}, {about})"
    base = x._base
    if x._spent or (x._is_out_of_date and base._spent):
        state = "spent"
    elif base._value is not None:
        state = "traced"
    elif x._is_out_of_date:
        state = "out of date"
    elif type(x._fingerprint) is Failure:
        state = x._fingerprint.kind
    else:
        state = "elsewhere" if x._shard is None else f"shard {x._shard.shape}"
    return f"Tensor(<{state}>, {about})"
