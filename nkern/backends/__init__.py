"""From a plan's kernels to something that runs: machine code, or NumPy calls. It knows nothing of ranks."""
