"""Collectives on arrays, keyed by group and instance. This is the only package that uses MPI."""

import lazy_loader as _lazy_loader

from nkern.infer.missing_names import pointing as _pointing

_find, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _pointing(__name__, _find)
