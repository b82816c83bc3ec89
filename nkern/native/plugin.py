"""What the runtime's hook is given. LLVM and Numba are imported only when they are first needed."""

from typing import Any

from nkern.runtime.native_hook import HotCall, Shortcut


def extended(shortcut: Shortcut, call: HotCall, capacity: int) -> Shortcut | None:
    """Return a shortcut that also makes this call, or None if it cannot or already does."""
    from nkern.native import shortcuts

    return shortcuts.extended(shortcut, call, capacity)


def numba_type(kernel: Any) -> object:
    """Return the type by which Numba's compiled code calls a kernel."""
    from nkern.native.numba_lowering import KernelType

    return KernelType(kernel)
