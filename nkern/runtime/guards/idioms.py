"""Recognises the idioms whose reads are no part of a function's result: counting, logging, and text for a log."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nkern.runtime.guards.frames import NULL, VERSION, Bytecode, Instruction
from nkern.runtime.guards.libraries import is_logger

# Notes that the trace depends on a value.
Use = Callable[[], None]

FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
# These do not look at the text, or have handlers that follow it.
_CARRYING = {"STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST", "POP_TOP", "COPY", "SWAP"}
_CARRYING |= {"KW_NAMES", "NOP", "BINARY_OP", "BUILD_STRING", "CALL", "CALL_KW", "CALL_FUNCTION_EX", *FORMATS}
# A larger dict or tuple is data, and putting a text into that has used it.
_MOST_ARGUMENTS = 255
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_SUMS = ("+", "-", "+=", "-=")


def counting_store(bytecode: Bytecode, load: Instruction) -> Instruction | None:
    """Return the store that takes a loaded value, if all that happens to it is an addition, as in `n += 1`."""
    following = iter(bytecode.instructions[load.position + 1 :])
    depth = bytecode.after(load).depth
    for x in following:
        if x.name == "BINARY_OP" and x.depth == depth + 1:
            if x.text not in _SUMS:
                return None
            store = next((y for y in following if not _only_moves(y, depth)), None)
            return store if store is not None and store.name in _STORES else None
        # Anything but a new load, with the value on top, would use it.
        is_on_top = x.depth <= depth
        if x.is_jump or (is_on_top and not x.only_pushes) or bytecode.after(x).depth <= depth:
            return None
    return None


def _only_moves(x: Instruction, depth: int) -> bool:
    """Return whether an instruction only brings up the target of a store, above the value at a depth."""
    return x.name == "SWAP" or x.only_pushes or (x.name == "LOAD_ATTR" and x.depth > depth)


def is_logging(stack: Sequence[Any]) -> bool:
    """Return whether a frame is working out the arguments of a call that only logs them."""
    for at, x in enumerate(stack):
        if callable(x) and is_logger(x):
            # A function that is being called has an empty slot beside it, and a method has its instance after it.
            after = stack[at + 1 : at + 2]
            beside = after if VERSION >= (3, 13) else stack[max(at - 1, 0) : at]
            if any(y is NULL for y in beside) or any(getattr(type(y), x.__name__, None) is x for y in after):
                return True
    return False


class Texts:
    """Each string that was made of captured values, with the uses that would follow from any other use of it."""

    def __init__(self) -> None:
        self.uses: dict[int, tuple[str, list[Use]]] = {}

    def __bool__(self) -> bool:
        return bool(self.uses)

    def made(self, text: str, parts: Sequence[object], uses: Iterable[Use]) -> None:
        """Note a string that was made of some parts, and of values that would have these uses."""
        found = [*uses, *(use for x in (text, *parts) if id(x) in self.uses for use in self.uses[id(x)][1])]
        if found:
            self.uses[id(text)] = (text, found)

    def use(self, values: Iterable[Any]) -> None:
        """Note that some values are used. A call may have packed its arguments into a tuple or a dict."""
        for x in values if self.uses else ():
            is_packed = type(x) in (dict, tuple) and len(x) <= _MOST_ARGUMENTS
            for part in (x.values() if type(x) is dict else x) if is_packed else (x,):
                for use in self.uses.pop(id(part), ("", []))[1]:
                    use()


def operand_count(bytecode: Bytecode, instruction: Instruction) -> int:
    """Return how many values at the top of the stack an instruction may look at, without following them."""
    if instruction.name in _CARRYING or instruction.only_pushes:
        return 0
    return min(instruction.depth, 1 + max(instruction.depth - bytecode.after(instruction).depth, 0))


def is_formatted(bytecode: Bytecode, load: Instruction) -> bool:
    """Return whether the value that an instruction gives goes straight into an f-string."""
    first = bytecode.after(load)
    if first.name == "LOAD_CONST":
        return _has_specification(bytecode.after(first))
    return first.name in FORMATS and not _has_specification(first)


def _has_specification(instruction: Instruction) -> bool:
    return instruction.name == "FORMAT_WITH_SPEC" or (instruction.name == "FORMAT_VALUE" and bool(instruction.arg & 4))
