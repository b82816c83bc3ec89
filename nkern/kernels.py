"""The `nk.nn` functions and `matmul` on plain arrays of any strides, in this process alone and with no MPI.

Each takes `out=`, an array of the result's shape and dtype, which may overlap an operand. Each can be called inside
`numba.njit`, and has `explain` and `source`.
"""

from nkern.api.kernels import adamw as adamw
from nkern.api.kernels import declared_kernels
from nkern.api.kernels import fuse as fuse

_kernels = declared_kernels()
globals().update(_kernels)
__all__ = sorted([*_kernels, "adamw", "fuse"])
