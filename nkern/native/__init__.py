"""Calls that run with no Python, and calls from Numba's compiled code."""
