"""Collectives on arrays, keyed by group and instance. This is the only package that uses MPI."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
