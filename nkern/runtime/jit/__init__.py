"""Functions that are traced once for each key: `jit`, its automatic layouts, and kernels on plain arrays."""
