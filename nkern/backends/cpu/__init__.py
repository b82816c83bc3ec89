"""The CPU target: kernels as LLVM IR on explicit vectors, compiled by Numba."""
