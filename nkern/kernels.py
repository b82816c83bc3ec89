"""The `nk.nn` functions and `matmul` on plain arrays of any strides, in this process alone and with no MPI.

Each takes `out=`, an array of the result's shape and dtype, which may overlap an operand. Each can be called inside
`numba.njit`, and has `explain` and `source`.

>>> from nkern import kernels
>>> y = kernels.softmax(np.zeros(2))
>>> y, kernels.softmax_backward(np.array([1.0, 0.0]), y)
(array([0.5, 0.5]), array([ 0.25, -0.25]))
>>> x = np.array([1.0, 5.0])
>>> kernels.layer_norm(x, eps=0.0, out=x)
array([-1.,  1.])
"""

from nkern.api.kernels import adamw as adamw
from nkern.api.kernels import declared_kernels
from nkern.api.kernels import fuse as fuse
from nkern.infer import missing_names as _missing_names

_kernels = declared_kernels()
globals().update(_kernels)
__all__ = sorted([*_kernels, "adamw", "fuse"])

__getattr__ = _missing_names.nothing_lazy(__name__)
