"""Follows one frame of the user's code, and notes what each instruction is about to read or change."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nkern.infer.errors import Error, user_line
from nkern.infer.ir.numbers import Number
from nkern.runtime.guards import calls, patterns, texts
from nkern.runtime.guards.accesses import has_users_method
from nkern.runtime.guards.frames import NULL, VERSION, Bytecode, Instruction, Slots
from nkern.runtime.guards.inputs import is_number
from nkern.runtime.guards.libraries import arguments_read, is_logger, is_standard
from nkern.runtime.guards.refusals import DRAWING_LIBRARIES, global_states
from nkern.runtime.guards.sources import CONTAINERS, MISSING, SCALARS, SEQUENCES, Access, Source, is_record
from nkern.runtime.tensor import Tensor

if TYPE_CHECKING:
    from nkern.runtime.guards.observer import Observer

Stack = list[Any]
Handler = Callable[["Follower", Instruction, Stack], None]

_handlers: dict[str, Handler] = {}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(names, handler))
        return handler

    return register


class Follower:
    """Has a handler for each instruction that can reach state. It is given the stack before the instruction runs.

    Attributes:
        callee: the library that the frame is now calling, if it is calling one.
    """

    def __init__(self, observer: "Observer", frame: types.FrameType, bytecode: Bytecode) -> None:
        self._observer, self._frame, self._bytecode = observer, frame, bytecode
        self._sources, self._accesses, self._calls = observer.sources, observer.accesses, observer.calls
        self._trace, self._texts = observer.trace, observer.texts
        self.slots = Slots(frame, bytecode)
        self.callee: str | None = None
        self._last, self._is_logging = -1, False
        self._afterwards: list[Callable[[int], None]] = []
        # The uses of the value that is about to be formatted.
        self._formatted: list[texts.Use] = []
        # For each store that may end a count, the source that was loaded for it.
        self._counts: dict[int, Source] = {}

    def step(self, offset: int) -> None:
        """Finish with the last instruction, and note the one at an offset."""
        try:
            self._step(offset)
        except Error:
            raise
        except Exception as error:
            # The user's code is not at fault, and tracing it at each call still gives the right result.
            self._observer.unseen = f"nkern could not follow {user_line()} ({error!r})"

    def _step(self, offset: int) -> None:
        instruction = self._bytecode.at.get(offset)
        if instruction is None:
            return
        self.callee, handler = None, _handlers.get(instruction.name)
        if handler is None and not self._afterwards and not self._texts:
            return
        afterwards, self._afterwards = self._afterwards, []
        # After an exception the result is not there.
        if instruction.position == self._last + 1:
            for finish in afterwards:
                finish(instruction.depth - 1)
        if handler is None and not self._texts:
            return
        self._last, stack = instruction.position, self.slots.stack(instruction.depth)
        self._is_logging = patterns.is_logging(stack)
        if self._is_logging:
            self.callee = "logging"
        elif self._texts and (count := texts.operand_count(self._bytecode, instruction)):
            self._texts.use(stack[-count:])
        if handler is not None and (not self._is_logging or instruction.name.startswith(("STORE_", "CALL"))):
            handler(self, instruction, stack)

    def _loaded(self, instruction: Instruction, source: Source | None) -> None:
        """Note the value that an instruction is about to put on the stack."""
        if source is None:
            return
        if isinstance(source.value, SCALARS) and texts.is_formatted(self._bytecode, instruction):
            self._formatted = [source.use]
            return
        if self._accesses.is_overwritten(source):
            value, is_used = source.value, source.number is None
            source.uses += is_used
        else:
            uses, value = source.uses, self._trace.loaded(source)
            is_used = source.uses > uses
        if isinstance(value, np.ndarray) and source.parent is not None and isinstance(source.parent.value, np.ndarray):
            # Each load makes a new view, and only the source's own can be told again.
            self._afterwards.append(lambda top: self.slots.replace(top, value))
        elif value is not source.value:
            self._afterwards.append(functools.partial(self._substitute, source.value, value))
        elif is_used and (source.value is MISSING or isinstance(source.value, int | float | np.number)):
            store = patterns.counting_store(self._bytecode, instruction)
            if store is not None:
                self._counts[store.position] = source

    def _substitute(self, old: Any, new: Any, top: int) -> None:
        # A scalar of an array is made anew for each load.
        found = self.slots.stack(top + 1)[-1]
        if found is old or (type(found) is type(old) and isinstance(old, np.generic | int)):
            self.slots.replace(top, new)
        else:
            self._fix(new if type(new) is Number else new.bits)

    def _fix(self, number: Number) -> None:
        self._trace.conditions.append((number, True))

    def _make_known(self, stack: Stack, count: int) -> None:
        """Give the instruction the values of the captured numbers among its operands, and check those from now on."""
        for at in range(len(stack) - count, len(stack)):
            x = stack[at]
            if (known := self._known(x)) is not x:
                stack[at] = known
                self.slots.replace(at, known)

    def _known(self, x: Any) -> Any:
        if type(x) is slice:
            bounds = (x.start, x.stop, x.step)
            return slice(*map(self._known, bounds)) if Number in map(type, bounds) else x
        if type(x) is tuple and any(type(y) in (Number, slice) for y in x):
            items = tuple(map(self._known, x))
            return x if all(a is b for a, b in zip(items, x, strict=True)) else items
        if not self._trace.is_captured_number(x):
            return x
        self._fix(x)
        return x.example

    def _counts_up(self, instruction: Instruction, holder: Source | None, key: Any) -> bool:
        """Return whether a store only adds to what was loaded from the same place, which is then no use of it."""
        source = self._counts.pop(instruction.position, None)
        if source is None or source.parent is not holder or not (source.key is key or source.key == key):
            return False
        source.uses -= 1
        return True

    def _store(self, instruction: Instruction, holder: Source, access: Access, key: Any) -> None:
        self._observer.journal.write(holder, access, key, self._counts_up(instruction, holder, key))

    def _globals(self) -> Source:
        return self._accesses.globals(self._frame.f_globals)

    def _cell(self, instruction: Instruction) -> Source | None:
        if is_standard(self._frame.f_globals):
            return None
        return self._observer.cell(self.slots.variable(instruction.arg), instruction.value)

    @_handles("LOAD_GLOBAL", "LOAD_NAME")
    def _load_global(self, instruction: Instruction, stack: Stack) -> None:
        if is_standard(self._frame.f_globals):
            return
        source = self._accesses.load(self._globals(), Access.ITEM, instruction.value, instruction.value)
        # Before a call it pushes an empty slot too, and then the value is no number.
        if source is not None and instruction.name == "LOAD_GLOBAL" and instruction.arg & 1:
            source.use()
        else:
            self._loaded(instruction, source)

    @_handles("STORE_GLOBAL", "DELETE_GLOBAL")
    def _store_global(self, instruction: Instruction, stack: Stack) -> None:
        self._store(instruction, self._globals(), Access.ITEM, instruction.value)

    @_handles("LOAD_DEREF")
    def _load_cell(self, instruction: Instruction, stack: Stack) -> None:
        if (holder := self._cell(instruction)) is not None:
            self._loaded(instruction, self._accesses.load(holder, Access.CELL, None))

    @_handles("STORE_DEREF", "DELETE_DEREF")
    def _store_cell(self, instruction: Instruction, stack: Stack) -> None:
        if (holder := self._cell(instruction)) is not None:
            self._store(instruction, holder, Access.CELL, None)

    @_handles("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    def _load_attribute(self, instruction: Instruction, stack: Stack) -> None:
        if instruction.name != "IMPORT_FROM":
            self._make_known(stack, 1)
        self._loaded(instruction, self._accesses.load_attribute(stack[-1], instruction.value))

    @_handles("LOAD_SUPER_ATTR")
    def _load_inherited(self, instruction: Instruction, stack: Stack) -> None:
        self._accesses.load_attribute(super(stack[-2], stack[-1]), instruction.value)

    @_handles("STORE_ATTR", "DELETE_ATTR")
    def _store_attribute(self, instruction: Instruction, stack: Stack) -> None:
        x, name = stack[-1], instruction.value
        # The user's own `__setattr__` may do anything with the sum.
        holder = None if has_users_method(x, "__setattr__") else self._accesses.holder_of_attributes(x)
        counts = self._counts_up(instruction, holder, name)
        self._accesses.store_attribute(x, name, _stored(instruction, stack, 2), counts)

    @_handles("BINARY_SUBSCR")
    def _load_item(self, instruction: Instruction, stack: Stack) -> None:
        x = stack[-2]
        if type(x) is Tensor:
            self._give_to_nkern(stack[-1:])
        elif not has_users_method(x, "__getitem__"):
            self._make_known(stack, 2)
            self._calls.read_whole(stack[-1:])
            self._loaded(instruction, self._accesses.load_item(x, stack[-1]))

    @_handles("BINARY_SLICE")
    def _load_slice(self, instruction: Instruction, stack: Stack) -> None:
        x = stack[-3]
        if type(x) is not Tensor and not has_users_method(x, "__getitem__"):
            self._make_known(stack, 2)
            self._loaded(instruction, self._accesses.load_item(x, slice(*stack[-2:])))

    @_handles("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
    def _store_item(self, instruction: Instruction, stack: Stack) -> None:
        count = 2 if instruction.name == "STORE_SLICE" else 1
        x, value = stack[-count - 1], _stored(instruction, stack, count + 2)
        if type(x) is Tensor:
            self._give_to_nkern([value, *stack[-count:]])
            return
        if has_users_method(x, "__delitem__" if value is MISSING else "__setitem__"):
            return
        if not isinstance(x, CONTAINERS) and value is not MISSING:
            self._make_known(stack, count + 2)
            self._calls.read_whole([value])
        self._make_known(stack, count)
        key = slice(*stack[-2:]) if count == 2 else stack[-1]
        self._calls.read_whole([key])
        counts = self._counts_up(instruction, self._sources.of(x), key)
        self._accesses.store_item(x, key, value, counts)

    @_handles("BINARY_OP", "COMPARE_OP")
    def _operate(self, instruction: Instruction, stack: Stack) -> None:
        left, right = operands = stack[-2:]
        if type(left) in (int, float) and type(right) in (int, float):
            return
        if type(left) is str and (instruction.text == "%" or (instruction.text in ("+", "+=") and type(right) is str)):
            Follower._format(self, instruction, stack)
            return
        self._texts.use(operands)
        if instruction.text == "[]":
            Follower._load_item(self, instruction, stack)
            return
        is_in_place = instruction.name == "BINARY_OP" and instruction.text.endswith("=")
        holder = self._sources.of(left) if is_in_place else None
        if holder is not None and isinstance(left, np.ndarray):
            raise self._observer.refusals.array_write(holder)
        if any(type(x) is Tensor or (type(x) is Number and not self._trace.is_captured_number(x)) for x in operands):
            self._give_to_nkern(operands)
        elif holder is not None and isinstance(left, list) and isinstance(right, list | tuple):
            self._calls.iterate(right)
            self._observer.journal.append(holder, right)
        elif holder is not None and isinstance(left, CONTAINERS) and not isinstance(left, tuple):
            self._calls.iterate(right)
            self._observer.journal.rearrange(holder)
        elif instruction.name == "BINARY_OP" and any(isinstance(x, (dict, *SEQUENCES)) for x in operands):
            self._make_known(stack, 2)
            is_joining = all(isinstance(x, (int, dict, *SEQUENCES)) for x in stack[-2:])
            for x in stack[-2:]:
                if is_joining:
                    self._calls.iterate(x)
                else:
                    self._calls.read_whole([x])
        elif not all(type(x) in (Number, bool) or is_number(x) for x in operands):
            self._make_known(stack, 2)
            self._calls.read_whole([x for x in operands if instruction.name == "COMPARE_OP" or not is_record(x)])
            self.callee = "builtins"
        elif instruction.text.startswith("bool(") and any(map(self._trace.is_captured_number, operands)):
            # From Python 3.13 a comparison tests its own result.
            self._fix(_COMPARISONS[instruction.value](left, right))
            self._give_examples(stack, len(stack) - 2)
        elif "**" in instruction.text and Number in map(type, operands):
            self._afterwards.append(self._keep_type)

    def _keep_type(self, top: int) -> None:
        """The type of a power can depend on the values."""
        if self._trace.is_captured_number(result := self.slots.stack(top + 1)[-1]):
            self._trace.conditions.append((result, False))

    @_handles("IS_OP")
    def _compare_identities(self, instruction: Instruction, stack: Stack) -> None:
        if all(x is not None for x in stack[-2:]):
            self._make_known(stack, 2)
            sources = [self._sources.of(x) for x in stack[-2:]]
            # That two sources are one object is checked anyway. Two that differ could come to be one.
            if sources[0] is not sources[1] and all(sources):
                for source in filter(None, sources):
                    source.is_pinned = True

    @_handles("CONTAINS_OP")
    def _contain(self, instruction: Instruction, stack: Stack) -> None:
        if not has_users_method(stack[-1], "__contains__"):
            self._make_known(stack, 2)
            self._calls.membership(*stack[-2:])

    @_handles("TO_BOOL", "UNARY_NOT", "JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
    @_handles("POP_JUMP_IF_TRUE", "POP_JUMP_FORWARD_IF_TRUE", "POP_JUMP_BACKWARD_IF_TRUE")
    @_handles("POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE", "POP_JUMP_BACKWARD_IF_FALSE")
    def _test(self, instruction: Instruction, stack: Stack) -> None:
        x = stack[-1]
        if self._trace.is_captured_number(x) and not instruction.name.endswith("OR_POP"):
            self.slots.replace(len(stack) - 1, self._known(x.tape.apply(bool, x)))
            return
        self._make_known(stack, 1)
        if (source := self._calls.size(x, bool)) is not None:
            source.use()

    @_handles("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX")
    @_handles("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "GET_LEN")
    def _iterate(self, instruction: Instruction, stack: Stack) -> None:
        if instruction.name == "UNPACK_SEQUENCE":
            self._give_numbers_within(stack, len(stack) - 1, stack[-1:])
        self._calls.iterate(stack[-1])

    @_handles("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CALL_INTRINSIC_1")
    def _operate_on_one(self, instruction: Instruction, stack: Stack) -> None:
        if isinstance(stack[-1], np.ndarray):
            self._calls.read_whole(stack[-1:])

    @_handles(*texts.FORMATS, "BUILD_STRING")
    def _format(self, instruction: Instruction, stack: Stack) -> None:
        start = self._bytecode.instructions[instruction.position + 1].depth - 1
        uses, self._formatted = self._formatted, []
        # The right side of `%` may be a tuple of values.
        parts = [y for x in stack[start:] for y in (x if type(x) is tuple and not self._sources.of(x) else [x])]
        for x in parts:
            if self._trace.is_captured_number(x):
                uses.append(functools.partial(self._fix, x))
            elif not isinstance(x, SCALARS):
                uses.append(functools.partial(self._calls.read_formatted, x))
        self._give_examples(stack, start)
        self._afterwards.append(lambda top: self._texts.made(self.slots.stack(top + 1)[-1], parts, uses))

    @_handles("MATCH_KEYS", "MATCH_CLASS")
    def _match(self, instruction: Instruction, stack: Stack) -> None:
        count = 2 if instruction.name == "MATCH_KEYS" else 3
        self._make_known(stack, count)
        self._calls.read_whole(stack[-count:])
        subject = self._sources.of(stack[-count])
        if subject is not None and is_record(subject.value):
            self._sources.read_attributes(subject)

    @_handles("MAKE_FUNCTION")
    def _make_function(self, instruction: Instruction, stack: Stack) -> None:
        self._afterwards.append(lambda top: self._observer.made(self.slots.stack(top + 1)[-1]))

    @_handles("MAKE_CELL")
    def _make_cell(self, instruction: Instruction, stack: Stack) -> None:
        self._afterwards.append(lambda _: self._observer.made(self.slots.variable(instruction.arg)))

    @_handles("RETURN_VALUE", "YIELD_VALUE")
    def _give_back(self, instruction: Instruction, stack: Stack) -> None:
        """What a callback or a generator hands to a library is used where that cannot be seen."""
        caller = self._observer.caller_of(self._frame)
        if caller is not None and caller.callee not in (None, "nkern"):
            self._make_known(stack, 1)
            for source in list(self._sources.within(stack[-1], set())):
                if not is_record(source.value):
                    self._sources.read_values(source)

    @_handles("CALL", "CALL_KW")
    def _call(self, instruction: Instruction, stack: Stack) -> None:
        end, previous = len(stack), self._bytecode.instructions[instruction.position - 1]
        keywords = self._frame.f_code.co_consts[previous.arg] if previous.name == "KW_NAMES" else ()
        if instruction.name == "CALL_KW":
            end, keywords = end - 1, stack[-1]
        start = end - instruction.arg - 2
        function, *arguments = (x for x in stack[start:end] if x is not NULL)
        call = calls.taken_apart(function, arguments, keywords)
        is_discarded = self._bytecode.instructions[instruction.position + 1].name == "POP_TOP"
        if function is next and is_discarded and isinstance(arguments[0], itertools.count):
            return
        if not self._is_logging and calls.only_formats(call):
            Follower._format(self, instruction, stack)
            return
        if call.library not in (None, "nkern") and Number in map(type, arguments):
            if self._is_logging or calls.reads_only_types(call):
                self._give_examples(stack, start)
                return
            if not call.keywords and self._compute_later(call, stack):
                return
            if not calls.only_stores(call):
                self._make_known(stack, len(stack) - start)
                call = calls.taken_apart(function, [x for x in stack[start:end] if x is not NULL][1:], keywords)
        elif call.library == "nkern" and not self._is_logging:
            self._give_numbers_within(stack, start, arguments_read(call.function, call.arguments))
            call = calls.taken_apart(function, [x for x in stack[start:end] if x is not NULL][1:], keywords)
        self._note_call(instruction, call)

    @_handles("CALL_FUNCTION_EX")
    def _call_unpacked(self, instruction: Instruction, stack: Stack) -> None:
        count = 4 if VERSION >= (3, 14) else 3 + (instruction.arg & 1)
        function, given, *keywords = (x for x in stack[-count:] if x is not NULL)
        if not self._is_logging:
            self._calls.iterate(given)
        arguments = [
            *(given if isinstance(given, CONTAINERS) else [given]),
            *(keywords[0].values() if keywords else ()),
        ]
        self._note_call(instruction, calls.taken_apart(function, arguments, tuple(*keywords)))

    def _give_numbers_within(self, stack: Stack, start: int, read: Sequence[Any]) -> None:
        """Make run-time numbers of those in a container that is only read, such as an optimizer's count of steps."""
        for at in range(start, len(stack)):
            x = stack[at]
            if any(x is y for y in read) and (copy := self._trace.with_numbers(x)) is not x:
                stack[at] = copy
                self.slots.replace(at, copy)

    def _give_examples(self, stack: Stack, start: int) -> None:
        """Give a call this trace's values of the captured numbers, where they make no difference to the program."""
        for at in range(start, len(stack)):
            if (example := self._example(stack[at])) is not stack[at]:
                self.slots.replace(at, example)

    def _example(self, x: Any) -> Any:
        if type(x) is tuple and any(map(self._trace.is_captured_number, x)):
            return tuple(map(self._example, x))
        return x.example if self._trace.is_captured_number(x) else x

    def _compute_later(self, call: calls.Call, stack: Stack) -> bool:
        """Put a function of run-time numbers, such as `math.sqrt`, on the tape. Return whether that can be done."""
        arguments = call.arguments
        are_numbers = all(self._trace.is_captured_number(x) or is_number(x) for x in arguments)
        if not (are_numbers and calls.is_arithmetic(call.function)):
            return False
        self._give_examples(stack, len(stack) - len(arguments))

        def finish(top: int) -> None:
            result = self._trace.graph.tape.apply(call.function, *arguments)
            self._trace.conditions.append((result, not is_number(result.example)))
            if is_number(result.example):
                self.slots.replace(top, result)

        self._afterwards.append(finish)
        return True

    def _note_call(self, instruction: Instruction, call: calls.Call) -> None:
        refusals = self._observer.refusals
        if call.library == "nkern":
            refusals.check_call(call.library, call.name, call.arguments[:1])
        if self._is_logging or is_logger(call.function):
            self.callee = "logging"
            return
        if call.library is not None:
            self._texts.use(call.arguments)
        if call.library == "nkern" or calls.goes_to_nkern(call):
            self._give_to_nkern(arguments_read(call.function, call.arguments))
        elif call.library is not None:
            self.callee = call.library
            if calls.gives_shared(call):
                self._afterwards.append(functools.partial(self._share, f"{call.name}()"))
            self._loaded(instruction, self._calls.library_call(call))
            if call.library in DRAWING_LIBRARIES:
                before = global_states()
                self._afterwards.append(lambda _: refusals.check_global_states(before))

    def _share(self, name: str, top: int) -> None:
        result = self.slots.stack(top + 1)[-1]
        if not self._observer.journal.holds_traced(result):
            self._sources.root(result, name)

    def _give_to_nkern(self, values: Sequence[Any]) -> None:
        self.callee = "nkern"
        self._observer.last_operands = values
        arrays = self._calls.operands(values)

        def finish(_: int) -> None:
            for source, uses in arrays:
                # An array that did not become an operand was read there and then, as an option or a mask is.
                if source.operand_uses == uses:
                    self._sources.read_values(source)

        if arrays:
            self._afterwards.append(finish)


def _stored(instruction: Instruction, stack: Stack, depth: int) -> Any:
    """Return the value that a store takes from the stack, or MISSING for a deletion."""
    return MISSING if instruction.name.startswith("DELETE_") else stack[-depth]
