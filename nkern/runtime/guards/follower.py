"""Follows one frame of the user's code, and has each instruction noted before it runs."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nkern.infer.errors import Error, user_line
from nkern.infer.ir.numbers import Number
from nkern.runtime.guards import patterns, texts
from nkern.runtime.guards.findings import Findings
from nkern.runtime.guards.frames import Bytecode, Instruction, Slots
from nkern.runtime.guards.sources import MISSING, SCALARS, Source

Stack = list[Any]
# It is given the stack before the instruction runs.
Handler = Callable[["Follower", Instruction, Stack], None]


class Handlers(dict[str, Handler]):
    """What notes each instruction that can reach state, by the instruction's name."""

    def of(self, *names: str) -> Callable[[Handler], Handler]:
        """Return the decorator that makes a function the handler of some instructions."""

        def register(handler: Handler) -> Handler:
            self.update(dict.fromkeys(names, handler))
            return handler

        return register


class Follower:
    """One frame that is being followed, and what its handlers share.

    Attributes:
        callee: the library that the frame is now calling, if it is calling one.
        is_logging: whether the instruction serves only a call of a logger.
        afterwards: what is to be done once the instruction has run. Each is given the position of the stack's top.
        formatted: the uses of the value that is about to be formatted.
    """

    def __init__(
        self, findings: Findings, frame: types.FrameType, bytecode: Bytecode, handlers: Mapping[str, Handler]
    ) -> None:
        self.findings = findings
        self.sources = findings.sources
        self.accesses = findings.accesses
        self.calls = findings.calls
        self.trace = findings.trace
        self.texts = findings.texts
        self.frame = frame
        self.bytecode = bytecode
        self.slots = Slots(frame, bytecode)
        self.callee: str | None = None
        self.is_logging = False
        self.afterwards: list[Callable[[int], None]] = []
        self.formatted: list[texts.Use] = []
        self._handlers = handlers
        # The position of the last instruction that was looked at.
        self._last = -1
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
            self.findings.unseen = f"nkern could not follow {user_line()} ({error!r})"

    def _step(self, offset: int) -> None:
        instruction = self.bytecode.at.get(offset)
        if instruction is None:
            return
        self.callee = None
        handler = self._handlers.get(instruction.name)
        if handler is None and not self.afterwards and not self.texts:
            return
        afterwards = self.afterwards
        self.afterwards = []
        # After an exception the result is not there.
        if instruction.position == self._last + 1:
            for finish in afterwards:
                finish(instruction.depth - 1)
        if handler is None and not self.texts:
            return
        self._last = instruction.position
        stack = self.slots.stack(instruction.depth)
        self.is_logging = patterns.is_logging(stack)
        if self.is_logging:
            self.callee = "logging"
        elif self.texts:
            count = texts.operand_count(self.bytecode, instruction)
            if count:
                self.texts.use(stack[-count:])
        if handler is not None and (not self.is_logging or instruction.name.startswith(("STORE_", "CALL"))):
            handler(self, instruction, stack)

    def loaded(self, instruction: Instruction, source: Source | None) -> None:
        """Note the value that an instruction is about to put on the stack."""
        if source is None:
            return
        if isinstance(source.value, SCALARS) and texts.is_formatted(self.bytecode, instruction):
            self.formatted = [source.use]
            return
        if self.accesses.is_overwritten(source):
            value = source.value
            is_used = source.number is None
            if is_used:
                source.uses += 1
        else:
            uses = source.uses
            value = self.trace.loaded(source)
            is_used = source.uses > uses
        if isinstance(value, np.ndarray) and source.parent is not None and isinstance(source.parent.value, np.ndarray):
            # Each load makes a new view, and only the source's own can be told again.
            self.afterwards.append(lambda top: self.slots.replace(top, value))
        elif value is not source.value:
            self.afterwards.append(functools.partial(self._substitute, source.value, value))
        elif is_used and (source.value is MISSING or isinstance(source.value, int | float | np.number)):
            store = patterns.counting_store(self.bytecode, instruction)
            if store is not None:
                self._counts[store.position] = source

    def _substitute(self, old: Any, new: Any, top: int) -> None:
        # A scalar of an array is made anew for each load.
        found = self.slots.stack(top + 1)[-1]
        if found is old or (type(found) is type(old) and isinstance(old, np.generic | int)):
            self.slots.replace(top, new)
        else:
            self.fix(new if type(new) is Number else new.bits)

    def fix(self, number: Number) -> None:
        """Have the guard require the value that a run-time number has now."""
        self.trace.conditions.append((number, True))

    def make_known(self, stack: Stack, count: int) -> None:
        """Give the instruction the values of the captured numbers among its operands, and check those from now on."""
        for at in range(len(stack) - count, len(stack)):
            known = self.known(stack[at])
            if known is not stack[at]:
                stack[at] = known
                self.slots.replace(at, known)

    def known(self, x: Any) -> Any:
        """Return an operand with the values of its captured numbers, which the guard then requires."""
        if type(x) is slice:
            bounds = (x.start, x.stop, x.step)
            return slice(*map(self.known, bounds)) if Number in map(type, bounds) else x
        if type(x) is tuple and any(type(y) in (Number, slice) for y in x):
            items = tuple(map(self.known, x))
            return x if all(a is b for a, b in zip(items, x, strict=True)) else items
        if not self.trace.is_captured_number(x):
            return x
        self.fix(x)
        return x.example

    def counts_up(self, instruction: Instruction, holder: Source | None, key: object) -> bool:
        """Return whether a store only adds to what was loaded from the same place, which is then no use of it."""
        source = self._counts.pop(instruction.position, None)
        if source is None or source.parent is not holder or not (source.key is key or source.key == key):
            return False
        source.uses -= 1
        return True

    def give_numbers_within(self, stack: Stack, start: int, read: Sequence[object]) -> None:
        """Make run-time numbers of those in a container that is only read, such as an optimizer's count of steps."""
        for at in range(start, len(stack)):
            x = stack[at]
            copy = self.trace.with_numbers(x) if any(x is y for y in read) else x
            if copy is not x:
                stack[at] = copy
                self.slots.replace(at, copy)

    def give_examples(self, stack: Stack, start: int) -> None:
        """Give a call this trace's values of the captured numbers, where they make no difference to the program."""
        for at in range(start, len(stack)):
            example = self._example(stack[at])
            if example is not stack[at]:
                self.slots.replace(at, example)

    def _example(self, x: Any) -> Any:
        if type(x) is tuple and any(map(self.trace.is_captured_number, x)):
            return tuple(map(self._example, x))
        return x.example if self.trace.is_captured_number(x) else x

    def give_to_nkern(self, values: Sequence[object]) -> None:
        """Note the operands of one of our own calls."""
        self.callee = "nkern"
        self.findings.last_operands = values
        arrays = self.calls.operands(values)

        def finish(_: int) -> None:
            for source, uses in arrays:
                # An array that did not become an operand was read there and then, as an option or a mask is.
                if source.operand_uses == uses:
                    self.sources.read_values(source)

        if arrays:
            self.afterwards.append(finish)
