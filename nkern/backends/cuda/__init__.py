"""The CUDA target. Only `driver` imports CuPy, only `compiler` numba-cuda, and only `intrinsics` NVVM's own names."""
