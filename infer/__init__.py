"""Inference of shapes, layouts and data movement. It needs neither MPI nor a compiler."""

import lazy_loader as _lazy_loader

from nkern.infer.missing_names import pointing as _pointing

_find, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _pointing(__name__, _find)
