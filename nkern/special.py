"""The elementwise functions of `scipy.special`, by the same names, which each rank applies to its own shard.

`scipy.special` looks here first, and would otherwise gather. They run on the host, outside `jit` and `grad`,
and can be ops of a job. They need SciPy.
"""

from nkern.api.scipy_special import special_function

__getattr__ = special_function
