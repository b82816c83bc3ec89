"""NumPy's names with NumPy's meanings, on tensors: `import nkern.numpy as np`.

`__init__.pyi` lists what nkern computes itself, and each is imported on first use. Any other name is NumPy's own, made
to take and give tensors.
"""

import lazy_loader as _lazy_loader
import numpy as _numpy

from nkern.numpy import _modules

_find, _, _native = _lazy_loader.attach_stub(__name__, __file__)

__version__ = _numpy.__version__

_modules.complete(globals(), _native, _find)
