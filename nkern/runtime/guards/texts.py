"""Follows the text that captured values are formatted into. If it only ends in a log, the values were not used."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nkern.runtime.guards.frames import Bytecode, Instruction

# Notes that the trace depends on a value.
Use = Callable[[], None]

FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
# These do not look at the text, or have handlers that follow it.
_CARRYING = {"STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST", "POP_TOP", "COPY", "SWAP", "PUSH_NULL"}
_CARRYING |= {"KW_NAMES", "NOP", "BINARY_OP", "BUILD_STRING", "CALL", "CALL_KW", "CALL_FUNCTION_EX", *FORMATS}
# A larger dict or tuple is data, and putting a text into that has used it.
_MOST_ARGUMENTS = 255


class Texts:
    """Each string that was made of captured values, with the uses that would follow from any other use of it."""

    def __init__(self) -> None:
        self._uses: dict[int, tuple[str, list[Use]]] = {}

    def __bool__(self) -> bool:
        return bool(self._uses)

    def made(self, text: str, parts: Sequence[object], uses: Iterable[Use] = ()) -> None:
        """Note a string that was made of some parts, and of values that would have these uses."""
        found = [*uses, *(use for x in (text, *parts) if id(x) in self._uses for use in self._uses[id(x)][1])]
        if found:
            self._uses[id(text)] = (text, found)

    def use(self, values: Iterable[Any]) -> None:
        """Note that some values are used. A call may have packed its arguments into a tuple or a dict."""
        for x in values if self._uses else ():
            is_packed = type(x) in (dict, tuple) and len(x) <= _MOST_ARGUMENTS
            for part in (x.values() if type(x) is dict else x) if is_packed else (x,):
                for use in self._uses.pop(id(part), ("", []))[1]:
                    use()


def operand_count(bytecode: Bytecode, instruction: Instruction) -> int:
    """Return how many values at the top of the stack an instruction may look at, without following them."""
    name = instruction.name
    following = bytecode.instructions[instruction.position + 1 : instruction.position + 2]
    if name in _CARRYING or (name.startswith("LOAD_") and name not in ("LOAD_ATTR", "LOAD_METHOD")):
        return 0
    depth = following[0].depth if following else 0
    return min(instruction.depth, 1 + max(instruction.depth - depth, 0))


def is_formatted(bytecode: Bytecode, load: Instruction) -> bool:
    """Return whether the value that an instruction gives goes straight into an f-string."""
    first, second, *_ = *bytecode.instructions[load.position + 1 : load.position + 3], load, load
    if first.name in FORMATS:
        return not _has_specification(first)
    return first.name == "LOAD_CONST" and second.name in FORMATS and _has_specification(second)


def _has_specification(instruction: Instruction) -> bool:
    return instruction.name == "FORMAT_WITH_SPEC" or (instruction.name == "FORMAT_VALUE" and bool(instruction.arg & 4))
