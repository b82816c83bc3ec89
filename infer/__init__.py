"""Inference of shapes, layouts and data movement. It needs neither MPI nor a compiler."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
