"""Notes the instructions that compute with, test, iterate over or format a value."""

import functools
import operator

import numpy as np

from nkern.infer.ir.numbers import Number
from nkern.runtime.guards import texts
from nkern.runtime.guards.accesses import has_users_method
from nkern.runtime.guards.follower import Follower, Handlers, Stack
from nkern.runtime.guards.frames import Instruction
from nkern.runtime.guards.inputs import is_number
from nkern.runtime.guards.load_instructions import load_item
from nkern.runtime.guards.sources import CONTAINERS, SCALARS, SEQUENCES, is_record
from nkern.runtime.tensor import Tensor

handlers = Handlers()
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}


@handlers.of("BINARY_OP", "COMPARE_OP")
def _operate(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    left, right = operands = stack[-2:]
    if type(left) in (int, float) and type(right) in (int, float):
        return
    if type(left) is str and (instruction.text == "%" or (instruction.text in ("+", "+=") and type(right) is str)):
        format_text(follower, instruction, stack)
        return
    follower.texts.use(operands)
    if instruction.text == "[]":
        load_item(follower, instruction, stack)
        return
    is_in_place = instruction.name == "BINARY_OP" and instruction.text.endswith("=")
    holder = follower.sources.of(left) if is_in_place else None
    if holder is not None and isinstance(left, np.ndarray):
        raise follower.findings.refusals.array_write(holder)
    if any(type(x) is Tensor or (type(x) is Number and not follower.trace.is_captured_number(x)) for x in operands):
        follower.give_to_nkern(operands)
    elif holder is not None and isinstance(left, list) and isinstance(right, list | tuple):
        follower.calls.iterate(right)
        follower.findings.journal.append(holder, right)
    elif holder is not None and isinstance(left, CONTAINERS) and not isinstance(left, tuple):
        follower.calls.iterate(right)
        follower.findings.journal.rearrange(holder)
    elif instruction.name == "BINARY_OP" and any(isinstance(x, (dict, *SEQUENCES)) for x in operands):
        follower.make_known(stack, 2)
        is_joining = all(isinstance(x, (int, dict, *SEQUENCES)) for x in stack[-2:])
        for x in stack[-2:]:
            if is_joining:
                follower.calls.iterate(x)
            else:
                follower.calls.read_whole([x])
    elif not all(type(x) in (Number, bool) or is_number(x) for x in operands):
        follower.make_known(stack, 2)
        follower.calls.read_whole([x for x in operands if instruction.name == "COMPARE_OP" or not is_record(x)])
        follower.callee = "builtins"
    elif instruction.text.startswith("bool(") and any(map(follower.trace.is_captured_number, operands)):
        # From Python 3.13 a comparison tests its own result.
        follower.fix(_COMPARISONS[instruction.value](left, right))
        follower.give_examples(stack, len(stack) - 2)
    elif "**" in instruction.text and Number in map(type, operands):
        follower.afterwards.append(functools.partial(_keep_type, follower))


def _keep_type(follower: Follower, top: int) -> None:
    """The type of a power can depend on the values."""
    result = follower.slots.stack(top + 1)[-1]
    if follower.trace.is_captured_number(result):
        follower.trace.conditions.append((result, False))


@handlers.of("IS_OP")
def _compare_identities(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if all(x is not None for x in stack[-2:]):
        follower.make_known(stack, 2)
        sources = [follower.sources.of(x) for x in stack[-2:]]
        # That two sources are one object is checked anyway. Two that differ could come to be one.
        if sources[0] is not sources[1] and all(sources):
            for source in filter(None, sources):
                source.is_pinned = True


@handlers.of("CONTAINS_OP")
def _contain(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if not has_users_method(stack[-1], "__contains__"):
        follower.make_known(stack, 2)
        follower.calls.membership(*stack[-2:])


@handlers.of("TO_BOOL", "UNARY_NOT", "JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
@handlers.of("POP_JUMP_IF_TRUE", "POP_JUMP_FORWARD_IF_TRUE", "POP_JUMP_BACKWARD_IF_TRUE")
@handlers.of("POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE", "POP_JUMP_BACKWARD_IF_FALSE")
def _test(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-1]
    if follower.trace.is_captured_number(x) and not instruction.name.endswith("OR_POP"):
        follower.slots.replace(len(stack) - 1, follower.known(x.tape.apply(bool, x)))
        return
    follower.make_known(stack, 1)
    source = follower.calls.size(x, bool)
    if source is not None:
        source.use()


@handlers.of("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX")
@handlers.of("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "GET_LEN")
def _iterate(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if instruction.name == "UNPACK_SEQUENCE":
        follower.give_numbers_within(stack, len(stack) - 1, stack[-1:])
    follower.calls.iterate(stack[-1])


@handlers.of("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CALL_INTRINSIC_1")
def _operate_on_one(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if isinstance(stack[-1], np.ndarray):
        follower.calls.read_whole(stack[-1:])


@handlers.of(*texts.FORMATS, "BUILD_STRING")
def format_text(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    """Note the making of a text. Its values count as used only if the text is."""
    start = follower.bytecode.instructions[instruction.position + 1].depth - 1
    uses = follower.formatted
    follower.formatted = []
    # The right side of `%` may be a tuple of values.
    parts = [y for x in stack[start:] for y in (x if type(x) is tuple and not follower.sources.of(x) else [x])]
    for x in parts:
        if follower.trace.is_captured_number(x):
            uses.append(functools.partial(follower.fix, x))
        elif not isinstance(x, SCALARS):
            uses.append(functools.partial(follower.calls.read_formatted, x))
    follower.give_examples(stack, start)
    follower.afterwards.append(lambda top: follower.texts.made(follower.slots.stack(top + 1)[-1], parts, uses))


@handlers.of("MATCH_KEYS", "MATCH_CLASS")
def _match(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    count = 2 if instruction.name == "MATCH_KEYS" else 3
    follower.make_known(stack, count)
    follower.calls.read_whole(stack[-count:])
    subject = follower.sources.of(stack[-count])
    if subject is not None and is_record(subject.value):
        follower.sources.read_attributes(subject)
