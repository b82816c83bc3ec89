"""Recognises the idioms whose reads are no part of a function's result: counting and logging."""

from collections.abc import Sequence

from nkern.runtime.guards.frames import NULL, VERSION, Bytecode, Instruction
from nkern.runtime.guards.libraries import is_logger

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_SUMS = ("+", "-", "+=", "-=")


def counting_store(bytecode: Bytecode, load: Instruction) -> Instruction | None:
    """Return the store that takes a loaded value, if all that happens to it is an addition, as in `n += 1`."""
    following = iter(bytecode.instructions[load.position + 1 :])
    depth = bytecode.instructions[load.position + 1].depth
    for x in following:
        if x.name == "BINARY_OP" and x.depth == depth + 1:
            if x.text not in _SUMS:
                return None
            store = next((y for y in following if not _only_moves(y, depth)), None)
            return store if store is not None and store.name in _STORES else None
        # Anything but a new load, with the value on top, would use it.
        is_on_top = x.depth <= depth
        if x.is_jump or (is_on_top and not _pushes(x)):
            return None
        if x.position + 1 < len(bytecode.instructions) and bytecode.instructions[x.position + 1].depth <= depth:
            return None
    return None


def _pushes(x: Instruction) -> bool:
    return x.name == "PUSH_NULL" or (x.name.startswith("LOAD_") and x.name not in ("LOAD_ATTR", "LOAD_METHOD"))


def _only_moves(x: Instruction, depth: int) -> bool:
    """Return whether an instruction only brings up the target of a store, above the value at a depth."""
    return x.name == "SWAP" or _pushes(x) or (x.name == "LOAD_ATTR" and x.depth > depth)


def is_logging(stack: Sequence[object]) -> bool:
    """Return whether a frame is working out the arguments of a call that only logs them."""
    for at, x in enumerate(stack):
        if callable(x) and is_logger(x):
            # A function that is being called has an empty slot beside it, and a method has its instance after it.
            beside = stack[at + 1 : at + 2] if VERSION >= (3, 13) else stack[max(at - 1, 0) : at]
            if any(y is NULL for y in beside) or _is_method_of(x, stack[at + 1 : at + 2]):
                return True
    return False


def _is_method_of(function: object, following: Sequence[object]) -> bool:
    return any(getattr(type(x), getattr(function, "__name__", ""), None) is function for x in following)
