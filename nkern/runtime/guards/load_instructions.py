"""Notes the instructions that load or store a global, a cell, an attribute or an item."""

from typing import Any

from nkern.runtime.guards.accesses import has_users_method
from nkern.runtime.guards.follower import Follower, Handlers, Stack
from nkern.runtime.guards.frames import Instruction
from nkern.runtime.guards.libraries import is_standard
from nkern.runtime.guards.sources import CONTAINERS, MISSING, Access, Source
from nkern.runtime.tensor import Tensor

handlers = Handlers()


@handlers.of("LOAD_GLOBAL", "LOAD_NAME")
def _load_global(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if is_standard(follower.frame.f_globals):
        return
    source = follower.accesses.load(_globals(follower), Access.ITEM, instruction.value, instruction.value)
    # Before a call it pushes an empty slot too, and then the value is no number.
    if source is not None and instruction.name == "LOAD_GLOBAL" and instruction.arg & 1:
        source.use()
    else:
        follower.loaded(instruction, source)


@handlers.of("STORE_GLOBAL", "DELETE_GLOBAL")
def _store_global(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    _store(follower, instruction, _globals(follower), Access.ITEM, instruction.value)


@handlers.of("LOAD_DEREF")
def _load_cell(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    holder = _cell(follower, instruction)
    if holder is not None:
        follower.loaded(instruction, follower.accesses.load(holder, Access.CELL, None))


@handlers.of("STORE_DEREF", "DELETE_DEREF")
def _store_cell(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    holder = _cell(follower, instruction)
    if holder is not None:
        _store(follower, instruction, holder, Access.CELL, None)


@handlers.of("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
def _load_attribute(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if instruction.name != "IMPORT_FROM":
        follower.make_known(stack, 1)
    follower.loaded(instruction, follower.accesses.load_attribute(stack[-1], instruction.value))


@handlers.of("LOAD_SUPER_ATTR")
def _load_inherited(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    follower.accesses.load_attribute(super(stack[-2], stack[-1]), instruction.value)


@handlers.of("STORE_ATTR", "DELETE_ATTR")
def _store_attribute(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-1]
    name = instruction.value
    # The user's own `__setattr__` may do anything with the sum.
    holder = None if has_users_method(x, "__setattr__") else follower.accesses.holder_of_attributes(x)
    counts = follower.counts_up(instruction, holder, name)
    follower.accesses.store_attribute(x, name, _stored(instruction, stack, 2), counts)


@handlers.of("BINARY_SUBSCR")
def load_item(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    """Note `x[key]`."""
    x = stack[-2]
    if type(x) is Tensor:
        follower.give_to_nkern(stack[-1:])
    elif not has_users_method(x, "__getitem__"):
        follower.make_known(stack, 2)
        follower.calls.read_whole(stack[-1:])
        follower.loaded(instruction, follower.accesses.load_item(x, stack[-1]))


@handlers.of("BINARY_SLICE")
def _load_slice(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-3]
    if type(x) is not Tensor and not has_users_method(x, "__getitem__"):
        follower.make_known(stack, 2)
        follower.loaded(instruction, follower.accesses.load_item(x, slice(*stack[-2:])))


@handlers.of("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
def _store_item(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    count = 2 if instruction.name == "STORE_SLICE" else 1
    x = stack[-count - 1]
    value = _stored(instruction, stack, count + 2)
    if type(x) is Tensor:
        follower.give_to_nkern([value, *stack[-count:]])
        return
    if has_users_method(x, "__delitem__" if value is MISSING else "__setitem__"):
        return
    if not isinstance(x, CONTAINERS) and value is not MISSING:
        follower.make_known(stack, count + 2)
        follower.calls.read_whole([value])
    follower.make_known(stack, count)
    key = slice(*stack[-2:]) if count == 2 else stack[-1]
    follower.calls.read_whole([key])
    counts = follower.counts_up(instruction, follower.sources.of(x), key)
    follower.accesses.store_item(x, key, value, counts)


@handlers.of("MAKE_FUNCTION")
def _make_function(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    follower.afterwards.append(lambda top: follower.findings.made(follower.slots.stack(top + 1)[-1]))


@handlers.of("MAKE_CELL")
def _make_cell(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    follower.afterwards.append(lambda _: follower.findings.made(follower.slots.variable(instruction.arg)))


def _store(follower: Follower, instruction: Instruction, holder: Source, access: Access, key: object) -> None:
    follower.findings.journal.write(holder, access, key, follower.counts_up(instruction, holder, key))


def _globals(follower: Follower) -> Source:
    return follower.accesses.globals(follower.frame.f_globals)


def _cell(follower: Follower, instruction: Instruction) -> Source | None:
    if is_standard(follower.frame.f_globals):
        return None
    return follower.findings.cell(follower.slots.variable(instruction.arg), instruction.value)


def _stored(instruction: Instruction, stack: Stack, depth: int) -> Any:
    """Return the value that a store takes from the stack, or MISSING for a deletion."""
    return MISSING if instruction.name.startswith("DELETE_") else stack[-depth]
