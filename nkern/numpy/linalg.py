"""NumPy's `linalg`."""

from nkern import linalg as _ours
from nkern.numpy._modules import complete

complete(globals(), _ours.__all__, lambda name: getattr(_ours, name))
