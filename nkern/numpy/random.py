"""`numpy.random`: NumPy's own numbers for a seed, as tensors. With no seed, all the ranks still agree.

A draw in a `jit` function is made again at each call. A single number is given as NumPy gives it.
"""

import numpy as _numpy

from nkern.numpy import _modules
from nkern.numpy._generators import Generator as Generator
from nkern.numpy._generators import GlobalState as _GlobalState
from nkern.numpy._generators import RandomState as RandomState
from nkern.numpy._generators import default_rng as default_rng
from nkern.numpy._seeds import MT19937 as MT19937
from nkern.numpy._seeds import PCG64 as PCG64
from nkern.numpy._seeds import PCG64DXSM as PCG64DXSM
from nkern.numpy._seeds import SFC64 as SFC64
from nkern.numpy._seeds import Philox as Philox
from nkern.numpy._seeds import SeedSequence as SeedSequence

_state = _GlobalState()

globals().update({name: getattr(_state, name) for name in _numpy.random.__all__ if hasattr(_state, name)})
ranf = sample = _state.random_sample

_modules.complete(globals())
