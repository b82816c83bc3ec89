"""What each instruction that can reach state reads or stores: loads and stores, then operators, then calls."""

import dis
import functools
import itertools
import operator
from collections.abc import Callable

import numpy as np

from nkern.infer.ir.numbers import Number, note_refused
from nkern.runtime.guards import calls, extremes
from nkern.runtime.guards.accesses import has_users_method
from nkern.runtime.guards.follower import Follower, Handler
from nkern.runtime.guards.frames import NULL, VERSION, Instruction, Stack
from nkern.runtime.guards.idioms import FORMATS
from nkern.runtime.guards.libraries import arguments_read, is_logger, is_standard
from nkern.runtime.guards.objects import CONTAINERS, MISSING, SCALARS, SEQUENCES, is_number, is_record
from nkern.runtime.guards.refusals import DRAWING_LIBRARIES, global_states
from nkern.runtime.guards.sources import Access
from nkern.runtime.tensor import Tensor

HANDLERS: dict[str, Handler] = {}
# In the order of `dis.cmp_op`.
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@_handles("LOAD_GLOBAL", "LOAD_NAME")
def _load_global(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if is_standard(follower.frame.f_globals):
        return
    holder = follower.accesses.globals(follower.frame.f_globals)
    source = follower.accesses.load(holder, Access.ITEM, instruction.value, instruction.value)
    # Before a call it pushes an empty slot too, and then the value is no number.
    if source is not None and instruction.name == "LOAD_GLOBAL" and instruction.arg & 1:
        source.use()
    else:
        follower.loaded(instruction, source)


@_handles("STORE_GLOBAL", "DELETE_GLOBAL")
def _store_global(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    holder = follower.accesses.globals(follower.frame.f_globals)
    counts = follower.counts_up(instruction, holder, instruction.value)
    follower.findings.journal.write(holder, Access.ITEM, instruction.value, counts)


@_handles("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF")
def _access_cell(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    cell = follower.slots.variable(instruction.arg)
    if is_standard(follower.frame.f_globals) or id(cell) in follower.findings.made:
        return
    holder = follower.sources.root(cell, instruction.value)
    if instruction.name == "LOAD_DEREF":
        follower.loaded(instruction, follower.accesses.load(holder, Access.CELL, None))
    else:
        follower.findings.journal.write(holder, Access.CELL, None, follower.counts_up(instruction, holder, None))


@_handles("PUSH_EXC_INFO")
def _enter_handler(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    findings = follower.findings
    failure = findings.trace.graph.tape.failure
    if failure is not None and failure.error is stack[-1]:
        findings.caught = findings.caught or failure


@_handles("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
def _load_attribute(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if instruction.name != "IMPORT_FROM":
        stack.change(1, follower.trace.known)
    follower.loaded(instruction, follower.accesses.load_attribute(stack[-1], instruction.value))


@_handles("LOAD_SUPER_ATTR")
def _load_inherited(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    follower.accesses.load_attribute(super(stack[-2], stack[-1]), instruction.value)


@_handles("STORE_ATTR", "DELETE_ATTR")
def _store_attribute(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-1]
    name = instruction.value
    # The user's own `__setattr__` may do anything with the sum.
    holder = None if has_users_method(x, "__setattr__") else follower.accesses.holder_of_attributes(x)
    counts = follower.counts_up(instruction, holder, name)
    follower.accesses.store_attribute(x, name, _stored(instruction, stack, 2), counts)


@_handles("BINARY_SUBSCR")
def _load_item(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-2]
    if type(x) is Tensor:
        follower.give_to_nkern(stack[-1:])
    elif not has_users_method(x, "__getitem__"):
        stack.change(2, follower.trace.known)
        follower.accesses.read_whole(stack[-1:])
        follower.loaded(instruction, follower.accesses.load_item(x, stack[-1]))


@_handles("BINARY_SLICE")
def _load_slice(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-3]
    if type(x) is not Tensor and not has_users_method(x, "__getitem__"):
        stack.change(2, follower.trace.known)
        follower.loaded(instruction, follower.accesses.load_item(x, slice(*stack[-2:])))


@_handles("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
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
        stack.change(count + 2, follower.trace.known)
        follower.accesses.read_whole([value])
    stack.change(count, follower.trace.known)
    key = slice(*stack[-2:]) if count == 2 else stack[-1]
    follower.accesses.read_whole([key])
    counts = follower.counts_up(instruction, follower.sources.of(x), key)
    follower.accesses.store_item(x, key, value, counts)


@_handles("MAKE_FUNCTION")
def _make_function(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    follower.afterwards.append(lambda after: follower.findings.note_made(after[-1]))


@_handles("MAKE_CELL")
def _make_cell(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    follower.afterwards.append(lambda _: follower.findings.note_made(follower.slots.variable(instruction.arg)))


def _stored(instruction: Instruction, stack: Stack, depth: int) -> object:
    """Return the value that a store takes from the stack, or MISSING for a deletion."""
    return MISSING if instruction.name.startswith("DELETE_") else stack[-depth]


@_handles("BINARY_OP", "COMPARE_OP")
def _operate(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    left, right = operands = stack[-2:]
    if type(left) in (int, float) and type(right) in (int, float):
        return
    if type(left) is str and (instruction.text == "%" or (instruction.text in ("+", "+=") and type(right) is str)):
        _format_text(follower, instruction, stack)
        return
    follower.texts.use(operands)
    if instruction.text == "[]":
        _load_item(follower, instruction, stack)
        return
    is_in_place = instruction.name == "BINARY_OP" and instruction.text.endswith("=")
    holder = follower.sources.of(left) if is_in_place else None
    if holder is not None and isinstance(left, np.ndarray):
        raise follower.findings.refusals.array_write(holder)
    if any(type(x) is Tensor or (type(x) is Number and not follower.trace.is_captured_number(x)) for x in operands):
        follower.give_to_nkern(operands)
    elif holder is not None and isinstance(left, list) and isinstance(right, list | tuple):
        follower.accesses.iterate(right)
        follower.findings.journal.append(holder, right)
    elif holder is not None and isinstance(left, CONTAINERS) and not isinstance(left, tuple):
        follower.accesses.iterate(right)
        follower.findings.journal.rearrange(holder)
    elif instruction.name == "BINARY_OP" and any(isinstance(x, (dict, *SEQUENCES)) for x in operands):
        stack.change(2, follower.trace.known)
        is_joining = all(isinstance(x, (int, dict, *SEQUENCES)) for x in stack[-2:])
        for x in stack[-2:]:
            if is_joining:
                follower.accesses.iterate(x)
            else:
                follower.accesses.read_whole([x])
    elif not all(type(x) in (Number, bool) or is_number(x) for x in operands):
        stack.change(2, follower.trace.known)
        follower.accesses.read_whole([x for x in operands if instruction.name == "COMPARE_OP" or not is_record(x)])
        follower.callee = "builtins"
    elif instruction.text.startswith("bool(") and any(map(follower.trace.is_captured_number, operands)):
        # From Python 3.13 a comparison tests its own result.
        follower.trace.fix(_COMPARISONS[dis.cmp_op.index(instruction.value)](left, right))
        stack.change(2, follower.trace.example)
    elif "**" in instruction.text and Number in map(type, operands):
        follower.afterwards.append(functools.partial(_keep_type, follower))


def _keep_type(follower: Follower, after: Stack) -> None:
    """The type of a power can depend on the values."""
    if follower.trace.is_captured_number(after[-1]):
        follower.trace.conditions.append((after[-1], False))


@_handles("IS_OP")
def _compare_identities(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if all(x is not None for x in stack[-2:]):
        stack.change(2, follower.trace.known)
        sources = [follower.sources.of(x) for x in stack[-2:]]
        # That two sources are one object is checked anyway. Two that differ could come to be one.
        if sources[0] is not sources[1] and all(sources):
            for source in filter(None, sources):
                source.is_pinned = True


@_handles("CONTAINS_OP")
def _contain(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if not has_users_method(stack[-1], "__contains__"):
        stack.change(2, follower.trace.known)
        follower.accesses.membership(*stack[-2:])


@_handles("TO_BOOL", "UNARY_NOT", "JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
@_handles("POP_JUMP_IF_TRUE", "POP_JUMP_FORWARD_IF_TRUE", "POP_JUMP_BACKWARD_IF_TRUE")
@_handles("POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE", "POP_JUMP_BACKWARD_IF_FALSE")
def _test(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    x = stack[-1]
    if follower.trace.is_captured_number(x) and not instruction.name.endswith("OR_POP"):
        stack.replace(-1, follower.trace.known(x.tape.apply(bool, x)))
        return
    stack.change(1, follower.trace.known)
    source = follower.accesses.size(x, bool)
    if source is not None:
        source.use()


@_handles("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX")
@_handles("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "GET_LEN")
def _iterate(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if instruction.name == "UNPACK_SEQUENCE":
        stack.change(1, follower.trace.with_numbers)
    follower.accesses.iterate(stack[-1])


@_handles("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CALL_INTRINSIC_1")
def _operate_on_one(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    if isinstance(stack[-1], np.ndarray):
        follower.accesses.read_whole(stack[-1:])


@_handles(*FORMATS, "BUILD_STRING")
def _format_text(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    """Note the making of a text. Its values count as used only if the text is."""
    start = follower.bytecode.after(instruction).depth - 1
    uses = follower.formatted
    follower.formatted = []
    # The right side of `%` may be a tuple of values.
    parts = [y for x in stack[start:] for y in (x if type(x) is tuple and not follower.sources.of(x) else [x])]
    for x in parts:
        if follower.trace.is_captured_number(x):
            uses.append(functools.partial(follower.trace.fix, x))
        elif not isinstance(x, SCALARS):
            uses.append(functools.partial(follower.accesses.read_formatted, x))
    stack.change(len(stack) - start, follower.trace.example)
    follower.afterwards.append(lambda after: follower.texts.made(after[-1], parts, uses))


@_handles("MATCH_KEYS", "MATCH_CLASS")
def _match(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    count = 2 if instruction.name == "MATCH_KEYS" else 3
    stack.change(count, follower.trace.known)
    follower.accesses.read_whole(stack[-count:])
    subject = follower.sources.of(stack[-count])
    if subject is not None and is_record(subject.value):
        follower.sources.read_attributes(subject)


@_handles("RETURN_VALUE", "YIELD_VALUE")
def _give_back(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    """What a callback or a generator hands to a library is used where that cannot be seen."""
    if follower.library_above() not in (None, "nkern"):
        stack.change(1, follower.trace.known)
        for source in follower.sources.within(stack[-1]):
            if not is_record(source.value):
                follower.sources.read_values(source)


@_handles("CALL", "CALL_KW")
def _call(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    end = len(stack)
    previous = follower.bytecode.instructions[instruction.position - 1]
    keywords = follower.frame.f_code.co_consts[previous.arg] if previous.name == "KW_NAMES" else ()
    if instruction.name == "CALL_KW":
        end -= 1
        keywords = stack[end]
    start = end - instruction.arg - 2
    count = len(stack) - start
    function, *arguments = (x for x in stack[start:end] if x is not NULL)
    traceable = None if keywords else extremes.replacement(function, arguments)
    if traceable is not None:
        stack.replace(start + (stack[start] is NULL), traceable)
        function = traceable
    call = calls.taken_apart(function, arguments, keywords)
    is_discarded = follower.bytecode.after(instruction).name == "POP_TOP"
    if function is next and is_discarded and isinstance(arguments[0], itertools.count):
        return
    if not follower.is_logging and calls.only_formats(call):
        _format_text(follower, instruction, stack)
        return
    if call.library not in (None, "nkern") and Number in map(type, arguments):
        if calls.reads_only_types(call):
            stack.change(count, lambda x: x.example if type(x) is Number else x)
            return
        if follower.is_logging:
            stack.change(count, follower.trace.example)
            return
        if not call.keywords and _compute_later(follower, call, stack):
            return
        if not calls.only_stores(call):
            stack.change(count, follower.trace.known)
            call = calls.taken_apart(function, stack[end - len(arguments) : end], keywords)
            if call.library == "numpy" and not calls.goes_to_nkern(call):
                # NumPy raises without asking for the value.
                note_refused(*call.arguments)
    elif call.library == "nkern" and not follower.is_logging:
        # The numbers in a container that is only read, such as an optimizer's count of steps, can be run-time ones.
        read = set(map(id, arguments_read(call.function, call.arguments)))
        stack.change(count, lambda x: follower.trace.with_numbers(x) if id(x) in read else x)
        call = calls.taken_apart(function, stack[end - len(arguments) : end], keywords)
    _note_call(follower, instruction, call)


@_handles("CALL_FUNCTION_EX")
def _call_unpacked(follower: Follower, instruction: Instruction, stack: Stack) -> None:
    count = 4 if VERSION >= (3, 14) else 3 + (instruction.arg & 1)
    function, given, *keywords = (x for x in stack[-count:] if x is not NULL)
    if not follower.is_logging:
        follower.accesses.iterate(given)
    positional = given if isinstance(given, CONTAINERS) else [given]
    arguments = [*positional, *(keywords[0].values() if keywords else ())]
    _note_call(follower, instruction, calls.taken_apart(function, arguments, tuple(*keywords)))


def _compute_later(follower: Follower, call: calls.Call, stack: Stack) -> bool:
    """Put a function of run-time numbers, such as `math.sqrt`, on the tape. Return whether that can be done."""
    arguments = call.arguments
    are_numbers = all(follower.trace.is_captured_number(x) or is_number(x) for x in arguments)
    if not (are_numbers and calls.is_arithmetic(call.function)):
        return False
    stack.change(len(arguments), follower.trace.example)

    def finish(after: Stack) -> None:
        result = follower.trace.graph.tape.apply(call.function, *arguments)
        follower.trace.conditions.append((result, not is_number(result.example)))
        if is_number(result.example):
            after.replace(-1, result)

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
        follower.loaded(instruction, calls.library_call(follower.accesses, call))
        if call.library in DRAWING_LIBRARIES:
            before = global_states()
            follower.afterwards.append(lambda _: refusals.check_global_states(before))


def _share(follower: Follower, name: str, after: Stack) -> None:
    if not follower.findings.journal.holds_traced(after[-1]):
        follower.sources.root(after[-1], name)
