"""What a kernel's call sites in users' `njit` code ask of nkern.

Numba's cache holds the names of this module and of its functions, and outlives an upgrade. It holds no other name of
ours, so all else may move, but these may not.
"""

from nkern.infer.layout.environment import providers


def bind(text: str) -> int:
    """Return the address of the Numba bridge that a text describes."""
    address: int = providers["numba_bridge"]().bind(text)
    return address


def kernel_type(reference: str, static: frozenset[int | str], is_portable: bool) -> object:
    """Return the type of a kernel that a cached function takes as an argument."""
    return providers["numba_lowering"]().KernelType(reference, static, is_portable)
