"""nkern: write NumPy-style Python once, and run it with `mpiexec` on any number of ranks.

Importing it starts neither MPI nor Numba; first use does. The public names are listed in `__init__.pyi`.
"""

import lazy_loader as _lazy_loader

from nkern.infer.missing_names import pointing as _pointing
from nkern.runtime import startup as _startup

__version__ = "0.1.0"
__array_api_version__ = "2025.12"

_find, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# xarray seeks these two in a tensor's namespace, though the standard has neither.
__getattr__ = _pointing(__name__, _find, {"gradient": "nkern.numpy", "lib": "nkern.numpy"})

_startup.connect(
    gpu="nkern.backends.cuda.device",
    world="nkern.runtime.world",
    profiles="nkern.runtime.profiles",
    launching="nkern.runtime.jobs.launching",
    shortcuts="nkern.native.shortcuts",
    direct_methods="nkern.native.direct_methods",
    numba_bridge="nkern.native.numba_bridge",
    numba_lowering="nkern.native.numba_lowering",
    functions="nkern.api.job_functions",
    numpy="nkern.numpy._protocols",
)
