"""Calls that run with no Python, and calls from Numba's compiled code. The runtime gives the same results without them.

A `table` holds programs as native calls, which are found by their keys. `shortcuts` fills the tables for Python's
repeated calls, and `numba_bridge` those for compiled code, whose side `numba_lowering` writes. `direct_methods`
replaces a tensor's indexing and operators. The runtime reaches those four as `providers`, which are imported on first
use. `code` writes the machine code.
"""
