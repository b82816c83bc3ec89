"""Runs a function that is being traced, and finds all the state that it reads and changes on the way."""

import functools
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from nkern.runtime.guards import events
from nkern.runtime.guards.aliases import Aliases, with_originals
from nkern.runtime.guards.effects import parts_of
from nkern.runtime.guards.follower import Findings, Follower
from nkern.runtime.guards.frames import Bytecode
from nkern.runtime.guards.guard import has_values
from nkern.runtime.guards.idioms import Texts
from nkern.runtime.guards.inputs import History
from nkern.runtime.guards.instructions import HANDLERS
from nkern.runtime.guards.libraries import is_apart, is_standard, library_of
from nkern.runtime.guards.objects import SCALARS, is_record
from nkern.runtime.guards.sources import Access, Source
from nkern.runtime.signatures import Name, Signature, named
from nkern.runtime.trees import flatten, telling


class Observer(Findings):
    """Traces a function once, and follows the frames of the user's code that it runs.

    Attributes:
        statics: the source of each static object that may have attributes, by its index among the signature's items.
        needed: the number arguments that the function is given as they are, by their positions among the leaves.
    """

    def __init__(
        self, name: str, signature: Signature, is_local: bool, history: History, needed: Collection[int]
    ) -> None:
        super().__init__(name, signature.leaves, is_local, history)
        self.needed = {at: signature.leaves[at] for at in sorted(needed)}
        for at, number in self.needed.items():
            self.trace.stand_ins[at] = number
        self.steps: dict[types.FrameType, Callable[[int], None]] = {}
        self.statics: dict[int, Source] = {}
        self._signature = signature
        self._bytecodes: dict[int, Bytecode] = {}
        self._entered: set[types.FunctionType] = set()

    def run(
        self, function: Callable[..., object], arguments: Mapping[Name, Any], shared: Collection[int]
    ) -> tuple[list[Any], Any]:
        """Trace the function, and return its result's leaves and tree. Its stores are taken back, come what may.

        It is given copies of the arguments' containers, except those whose ids are `shared`.
        """
        args, kwargs = self._signature.arguments(self.trace.stand_ins)
        if shared:
            args = tuple(with_originals(x, arguments[at], shared) for at, x in enumerate(args))
            kwargs = {name: with_originals(x, arguments[name], shared) for name, x in kwargs.items()}
        self.sources.root(function, getattr(function, "__name__", "self"))
        for name, given in named(args, kwargs).items():
            self.journal.give(given, arguments[name], (name,), shared)
        for at, name in self._signature.statics().items():
            x = self._signature.items[at]
            if not isinstance(x, SCALARS):
                self.statics[at] = source = self.sources.root(x, f"argument {name!r}")
                source.is_static = is_record(x) and source.parent is None
        try:
            with self.trace.running(), events.reporting(self), telling(self.sources.read_tree):
                returned = function(*args, **kwargs)
            self.sources.read_tree(returned)
            results, structure = flatten(returned)
            self.journal.outputs += results
        finally:
            self.followers.clear()
            self.made.clear()
            self.texts = Texts()
            self.steps.clear()
            self.journal.close()
            self._restore_arrays()
        if self.refusals.error is not None:
            raise self.refusals.error
        if self.caught is not None:
            # As if it had not been caught: the function is traced again with those numbers' values, if it can be.
            self.trace.graph.tape.refused = self.caught.numbers
            raise self.caught.error
        self.trace.counters.check(self.refusals)
        self.unseen = self.unseen or self.journal.unrepeatable
        return results, structure

    @functools.cached_property
    def aliases(self) -> Aliases:
        """What the finished trace assumes of its arguments' containers."""
        return Aliases(self.journal, self.sources.all)

    def _restore_arrays(self) -> None:
        """Find the writes that a library made, as through `out=`, by their results."""
        for source in self.sources.all:
            x = source.value
            is_copied = isinstance(x, np.ndarray) and source.contents is not None
            if is_copied and x.flags.writeable and not has_values(x, source.contents):
                x[...] = source.contents
                self.refusals.array_write(source, source.line)

    def suspects(self) -> set[Hashable]:
        """Return the paths of the captured numbers whose being run-time inputs may have made the trace fail."""
        waiting = list(self.last_operands)
        found: set[Hashable] = set()
        for x in waiting:
            found.update(source.path for source in self.trace.origins(x) if source is not None)
            if self.sources.of(x) is None and isinstance(x, list | tuple | slice):
                waiting += [x.start, x.stop, x.step] if isinstance(x, slice) else parts_of(x).values()
        return found or {source.path for source in self.sources.all if source.number is not None}

    def enter(self, frame: types.FrameType) -> None:
        """Follow a frame of the user's code that is starting, unless it runs for a log, an import or the collector."""
        code = frame.f_code
        if frame in self.steps or code.co_name == "__del__" or self._is_apart(frame):
            return
        if is_standard(frame.f_globals) and frame.f_back not in self.followers:
            return
        if id(code) not in self._bytecodes:
            self._bytecodes[id(code)] = Bytecode(code)
            self.note_made(code)
        bytecode = self._bytecodes[id(code)]
        self.followers[frame] = follower = Follower(self, frame, bytecode, HANDLERS)
        self.steps[frame] = follower.step
        for name in code.co_cellvars:
            self.note_made(follower.slots.variable(bytecode.variables.index(name)))
        function = follower.slots.function
        if id(function) not in self.made and function not in self._entered and not is_standard(frame.f_globals):
            self._entered.add(function)
            if code.co_argcount and self.sources.of(function) is None:
                self._read_method(function, follower.slots.variable(0))
            self._read_function(function)

    def _is_apart(self, frame: types.FrameType) -> bool:
        caller = frame.f_back
        while caller is not None and caller.f_code is not Observer.run.__code__:
            if caller in self.followers:
                return self.followers[caller].callee == "logging"
            if is_apart(caller.f_globals) or caller.f_globals.get("__package__") == __package__:
                return True
            caller = caller.f_back
        return False

    def _read_function(self, function: types.FunctionType) -> None:
        source = self.sources.root(function, function.__name__)
        # Reloading a module in a notebook gives each function new code.
        self.sources.child(source, Access.ATTRIBUTE, "__code__", source.name)
        for attribute in ("__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                defaults = self.sources.child(source, Access.ATTRIBUTE, attribute, f"the defaults of {source.name}")
                if type(defaults.value) is tuple and all(isinstance(x, SCALARS) for x in defaults.value):
                    defaults.is_pinned = True
                else:
                    self.sources.read_items(defaults.value)

    def _read_method(self, function: types.FunctionType, first: object) -> None:
        """Operators and `super` find a method with no instruction that names it."""
        instance = first.cell_contents if isinstance(first, types.CellType) else first
        for owner in type(instance).__mro__ if is_record(instance) else ():
            if vars(owner).get(function.__name__) is function and library_of(owner) is None:
                self.sources.child(self.sources.root(owner, owner.__name__), Access.OWN, function.__name__)
