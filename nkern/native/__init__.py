"""Calls that run with no Python, and calls from Numba's compiled code. The runtime gives the same results without them.

A `table` holds programs as native calls, which are found by their keys. `shortcuts` fills the tables for Python's
repeated calls, and `numba_bridge` those for compiled code, whose side `numba_lowering` writes. The runtime reaches
those three as `providers`, which are imported on first use. `code` writes the machine code that reads the tables.
"""
