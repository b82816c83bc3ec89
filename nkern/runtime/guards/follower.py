"""Follows one frame of the user's code, and has each instruction noted before it runs."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nkern.infer.errors import Error, user_line
from nkern.infer.ir.numbers import Failure, Number
from nkern.runtime.guards import idioms
from nkern.runtime.guards.accesses import Accesses
from nkern.runtime.guards.counters import LoopCounters
from nkern.runtime.guards.frames import Bytecode, Instruction, Slots, Stack
from nkern.runtime.guards.inputs import CapturingTrace, History
from nkern.runtime.guards.objects import MISSING, SCALARS, is_record
from nkern.runtime.guards.sources import Source
from nkern.runtime.tensor import Tensor

# It is given the stack before the instruction runs.
Handler = Callable[["Follower", Instruction, Stack], None]

_ARITHMETIC = ("BINARY_OP", "COMPARE_OP")
_OPERAND_COUNTS = {"BINARY_OP": 2, "COMPARE_OP": 2, "BINARY_SUBSCR": 2, "STORE_SUBSCR": 3}
_PLAIN_OPERANDS = frozenset([Tensor, int, float])
_PLAIN_KEYS = frozenset([int, slice, type(None), type(...)])


class Findings:
    """What the frames of one trace share: the state that the function has read and changed so far.

    Attributes:
        made: the cells and functions that do not outlast the call, by their ids, which no other object can then take.
        unseen: why the trace can serve only the call that made it, or "" if it can be kept.
        last_operands: what the function last gave to nkern.
        caught: an error about a run-time number that the function has caught, and so taken a way that it might not.
    """

    def __init__(self, name: str, leaves: Sequence[object], is_local: bool, history: History) -> None:
        self.accesses = Accesses(name)
        self.sources = self.accesses.sources
        self.journal = self.accesses.journal
        self.refusals = self.accesses.refusals
        self.trace = CapturingTrace(leaves, is_local, self.sources, history, LoopCounters(self.journal))
        self.texts = idioms.Texts()
        self.followers: dict[types.FrameType, Follower] = {}
        self.made: dict[int, object] = {}
        self.unseen = ""
        self.last_operands: Sequence[object] = ()
        self.caught: Failure | None = None

    def note_made(self, x: object) -> None:
        self.made[id(x)] = x


class Follower:
    """One frame that is being followed, and what its handlers share.

    Attributes:
        callee: the library that the frame is now calling, if it is calling one.
        is_logging: whether the instruction serves only a call of a logger.
        afterwards: what is to be done once the instruction has run. Each is given the stack as it is then.
        formatted: the uses of the value that is about to be formatted.
    """

    def __init__(
        self, findings: Findings, frame: types.FrameType, bytecode: Bytecode, handlers: Mapping[str, Handler]
    ) -> None:
        self.findings = findings
        self.sources = findings.sources
        self.accesses = findings.accesses
        self.trace = findings.trace
        self.texts = findings.texts
        self.frame = frame
        self.bytecode = bytecode
        self.slots = Slots(frame, bytecode)
        self.callee: str | None = None
        self.is_logging = False
        self.afterwards: list[Callable[[Stack], None]] = []
        self.formatted: list[idioms.Use] = []
        self._handlers = handlers
        # The position of the last instruction that was looked at.
        self._last = -1
        # For each store that may end a count, the source that was loaded for it.
        self._counts: dict[int, Source] = {}

    def step(self, offset: int) -> None:
        """Finish with the last instruction, and note the one at an offset."""
        instruction = self.bytecode.at.get(offset)
        if instruction is None:
            return
        self.callee = None
        handler = self._handlers.get(instruction.name)
        is_settled = not self.afterwards and not self.texts.uses
        if is_settled and handler is None:
            return
        try:
            if not (is_settled and self._passes_plain_operands(instruction)):
                self._step(instruction, handler)
        except Error:
            raise
        except Exception as error:
            # The user's code is not at fault, and tracing it at each call still gives the right result.
            self.findings.unseen = f"nkern could not follow {user_line()} ({error!r})"

    def _passes_plain_operands(self, instruction: Instruction) -> bool:
        """Note an operator or a subscript that reads no state, as most of a numerical loop's do, if this is one."""
        count = _OPERAND_COUNTS.get(instruction.name)
        if count is None:
            return False
        operands = self.slots.operands(instruction.depth, count)
        if instruction.name in _ARITHMETIC and instruction.text != "[]":
            is_plain = _PLAIN_OPERANDS.issuperset(map(type, operands))
        else:
            is_tensor = type(operands[-2]) is Tensor
            is_plain = is_tensor and type(operands[0]) in _PLAIN_OPERANDS and self._is_plain_key(operands[-1])
        if not is_plain:
            return False
        if Tensor in map(type, operands):
            self.callee = "nkern"
            self.findings.last_operands = operands
        return True

    def _is_plain_key(self, key: object) -> bool:
        parts = key if type(key) is tuple else (key,)
        return _PLAIN_KEYS.issuperset(map(type, parts)) and not self.sources.has_any([key, *parts])

    def _step(self, instruction: Instruction, handler: Handler | None) -> None:
        stack = Stack(self.slots, instruction.depth)
        afterwards = self.afterwards
        self.afterwards = []
        # After an exception the result is not there.
        if instruction.position == self._last + 1:
            for finish in afterwards:
                finish(stack)
        if handler is None and not self.texts:
            return
        self._last = instruction.position
        self.is_logging = idioms.is_logging(stack)
        if self.is_logging:
            self.callee = "logging"
        elif self.texts:
            self.texts.use(stack[len(stack) - idioms.operand_count(self.bytecode, instruction) :])
        if handler is not None and (not self.is_logging or instruction.name.startswith(("STORE_", "CALL"))):
            handler(self, instruction, stack)

    def library_above(self) -> str | None:
        """Return the library that the nearest followed frame above this one is calling, if it is calling one."""
        followers = self.findings.followers
        caller = self.frame.f_back
        while caller is not None and caller not in followers:
            caller = caller.f_back
        return None if caller is None else followers[caller].callee

    def loaded(self, instruction: Instruction, source: Source | None) -> None:
        """Note the value that an instruction is about to put on the stack."""
        if source is None:
            return
        if isinstance(source.value, SCALARS) and idioms.is_formatted(self.bytecode, instruction):
            self.formatted = [source.use]
            return
        uses = source.uses
        value = source.value
        if not self.accesses.is_overwritten(source):
            value = self.trace.loaded(source)
        elif source.number is None:
            source.uses += 1
        if isinstance(value, np.ndarray) and source.parent is not None and isinstance(source.parent.value, np.ndarray):
            # Each load makes a new view, and only the source's own can be told again.
            self.afterwards.append(lambda stack: stack.replace(-1, value))
        elif value is not source.value:
            self.afterwards.append(functools.partial(self._substitute, source.value, value))
        elif source.uses > uses and (value is MISSING or isinstance(value, int | float | np.number)):
            store = idioms.counting_store(self.bytecode, instruction)
            if store is not None:
                self._counts[store.position] = source

    def _substitute(self, old: object, new: Any, stack: Stack) -> None:
        # A scalar of an array is made anew for each load.
        if stack[-1] is old or (type(stack[-1]) is type(old) and isinstance(old, np.generic | int)):
            stack.replace(-1, new)
        else:
            self.trace.fix(new if type(new) is Number else new.bits)

    def counts_up(self, instruction: Instruction, holder: Source | None, key: object) -> bool:
        """Return whether a store only adds to what was loaded from the same place, which is then no use of it."""
        source = self._counts.pop(instruction.position, None)
        if source is None or source.parent is not holder or not (source.key is key or source.key == key):
            return False
        source.uses -= 1
        return True

    def give_to_nkern(self, values: Sequence[object]) -> None:
        """Note the operands of one of our own calls."""
        self.callee = "nkern"
        self.findings.last_operands = values
        arrays = {}
        for source in self.sources.within(values):
            self.findings.refusals.check_not_iterator(source)
            if not is_record(source.value) and not callable(source.value):
                arrays[source] = source.operand_uses

        def finish(_: Stack) -> None:
            for source, uses in arrays.items():
                # An array that did not become an operand was read there and then, as an option or a mask is.
                if source.operand_uses == uses:
                    self.sources.read_values(source)

        if arrays:
            self.afterwards.append(finish)
