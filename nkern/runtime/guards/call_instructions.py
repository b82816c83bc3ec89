"""Notes the instructions that call a function, or hand a value back to one."""

import functools
import itertools

from nkern.infer.ir.numbers import Number
from nkern.runtime.guards import calls
from nkern.runtime.guards.follower import Follower, Handlers, Stack
from nkern.runtime.guards.frames import NULL, VERSION, Instruction
from nkern.runtime.guards.inputs import is_number
from nkern.runtime.guards.libraries import arguments_read, is_logger
from nkern.runtime.guards.operator_instructions import format_text
from nkern.runtime.guards.refusals import DRAWING_LIBRARIES, global_states
from nkern.runtime.guards.sources import CONTAINERS, is_record

handlers = Handlers()


@handlers.of("RETURN_VALUE", "YIELD_VALUE")
def _give_back(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    """What a callback or a generator hands to a library is used where that cannot be seen."""
    if follower.findings.library_above(follower.frame) not in (None, "nkern"):
        follower.make_known(stack, 1)
        for source in list(follower.sources.within(stack[-1], set())):
            if not is_record(source.value):
                follower.sources.read_values(source)


@handlers.of("CALL", "CALL_KW")
def _call(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    end = len(stack)
    previous = follower.bytecode.instructions[instruction.position - 1]
    keywords = follower.frame.f_code.co_consts[previous.arg] if previous.name == "KW_NAMES" else ()
    if instruction.name == "CALL_KW":
        end -= 1
        keywords = stack[end]
    start = end - instruction.arg - 2
    function, *arguments = (x for x in stack[start:end] if x is not NULL)
    call = calls.taken_apart(function, arguments, keywords)
    is_discarded = follower.bytecode.instructions[instruction.position + 1].name == "POP_TOP"
    if function is next and is_discarded and isinstance(arguments[0], itertools.count):
        return
    if not follower.is_logging and calls.only_formats(call):
        format_text(follower, instruction, stack)
        return
    if call.library not in (None, "nkern") and Number in map(type, arguments):
        if follower.is_logging or calls.reads_only_types(call):
            follower.give_examples(stack, start)
            return
        if not call.keywords and _compute_later(follower, call, stack):
            return
        if not calls.only_stores(call):
            follower.make_known(stack, len(stack) - start)
            call = calls.taken_apart(function, [x for x in stack[start:end] if x is not NULL][1:], keywords)
    elif call.library == "nkern" and not follower.is_logging:
        follower.give_numbers_within(stack, start, arguments_read(call.function, call.arguments))
        call = calls.taken_apart(function, [x for x in stack[start:end] if x is not NULL][1:], keywords)
    _note_call(follower, instruction, call)


@handlers.of("CALL_FUNCTION_EX")
def _call_unpacked(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    count = 4 if VERSION >= (3, 14) else 3 + (instruction.arg & 1)
    function, given, *keywords = (x for x in stack[-count:] if x is not NULL)
    if not follower.is_logging:
        follower.calls.iterate(given)
    arguments = [
        *(given if isinstance(given, CONTAINERS) else [given]),
        *(keywords[0].values() if keywords else ()),
    ]
    _note_call(follower, instruction, calls.taken_apart(function, arguments, tuple(*keywords)))


def _compute_later(follower: Follower, call: calls.Call, stack: Stack) -> bool:
    """Put a function of run-time numbers, such as `math.sqrt`, on the tape. Return whether that can be done."""
    arguments = call.arguments
    are_numbers = all(follower.trace.is_captured_number(x) or is_number(x) for x in arguments)
    if not (are_numbers and calls.is_arithmetic(call.function)):
        return False
    follower.give_examples(stack, len(stack) - len(arguments))

    def finish(top: int) -> None:
        result = follower.trace.graph.tape.apply(call.function, *arguments)
        follower.trace.conditions.append((result, not is_number(result.example)))
        if is_number(result.example):
            follower.slots.replace(top, result)

    follower.afterwards.append(finish)
    return True


def _note_call(follower: Follower, instruction: Instruction, call: calls.Call) -> None:
    refusals = follower.findings.refusals
    if call.library == "nkern":
        refusals.check_call(call.library, call.name, call.arguments[:1])
    if follower.is_logging or is_logger(call.function):
        follower.callee = "logging"
        return
    if call.library is not None:
        follower.texts.use(call.arguments)
    if call.library == "nkern" or calls.goes_to_nkern(call):
        follower.give_to_nkern(arguments_read(call.function, call.arguments))
    elif call.library is not None:
        follower.callee = call.library
        if calls.gives_shared(call):
            follower.afterwards.append(functools.partial(_share, follower, f"{call.name}()"))
        follower.loaded(instruction, follower.calls.library_call(call))
        if call.library in DRAWING_LIBRARIES:
            before = global_states()
            follower.afterwards.append(lambda _: refusals.check_global_states(before))


def _share(follower: Follower, name: str, top: int) -> None:
    result = follower.slots.stack(top + 1)[-1]
    if not follower.findings.journal.holds_traced(result):
        follower.sources.root(result, name)
