# `python tests/support/reference_page.py` writes this file from the declarations in infer/functions/.
from nkern.api.public import TensorLike
from nkern.api.random import bernoulli as bernoulli
from nkern.api.random import fold_in as fold_in
from nkern.api.random import integers as integers
from nkern.api.random import key as key
from nkern.api.random import normal as normal
from nkern.api.random import permutation as permutation
from nkern.api.random import split as split
from nkern.api.random import uniform as uniform
from nkern.infer.arguments import Axes
from nkern.infer.functions.random_keys import Key as Key
from nkern.runtime.tensor_data import Tensor

def categorical(key: Key, logits: TensorLike, axis: int = -1, shape: Axes = None) -> Tensor:
    """Return int64 positions along an axis, each with the probability that `softmax(logits, axis)` gives it."""
