"""The CUDA target. Only `driver` touches CuPy, only `compiler` numba-cuda, and only `intrinsics` NVVM's own names."""
