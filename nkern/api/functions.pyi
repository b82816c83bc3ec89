# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from nkern.api.public import TensorLike
from nkern.runtime.tensor import Tensor

def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Return `x1 @ x2`, with NumPy's rules for vectors and stacks of matrices."""
