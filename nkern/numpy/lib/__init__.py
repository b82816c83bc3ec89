"""NumPy's `lib`."""

from nkern.numpy import _modules

_modules.complete(globals())
