"""Reports each instruction that the user's code runs on this thread, beside any debugger or coverage tool."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

from nkern.runtime.guards import frames
from nkern.runtime.guards.libraries import is_followed
from nkern.runtime.listening import thread


class Listener(Protocol):
    """What the instructions are reported to.

    Attributes:
        steps: for each frame that is followed, what takes the offset of its next instruction.
        unseen: why some instructions went unreported, if any did.
    """

    steps: dict[FrameType, Callable[[int], None]]
    unseen: str

    def enter(self, frame: FrameType) -> None:
        """Add a frame of the user's code that is starting to `steps`, if it is to be followed."""


@contextlib.contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    outer = thread.listener
    thread.listener = listener
    try:
        if not frames.IS_SUPPORTED:
            listener.unseen = "nkern cannot follow this version of Python"
        if outer is not None or not frames.IS_SUPPORTED:
            yield
        else:
            with _TraceHook(listener) if frames.VERSION == (3, 11) else _monitor.running(listener):
                yield
    finally:
        thread.listener = outer


class _TraceHook:
    """Python 3.11 has one hook for each thread, so this passes every event on to the `other` that it replaces."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.open_frames = 0
        self.other: Any = sys.gettrace()
        # The modules whose frames have been seen not to be followed. Most calls are nkern's own.
        self._libraries: set[object] = set()

    def __enter__(self) -> None:
        self._outer_hook = thread.hook
        thread.hook = self.on_call if self.other is None else None
        sys.settrace(self.on_call)

    def __exit__(self, *_: object) -> None:
        thread.hook = self._outer_hook
        current = sys.gettrace()
        if current is None or current == self.on_call:
            sys.settrace(self.other)
        if current != self.on_call or self.open_frames:
            self._listener.unseen = "a debugger took over while it was traced"

    def pass_on(self, other: Any, frame: FrameType, event: str, argument: object) -> Any:
        result = other(frame, event, argument)
        # Coverage installs itself again when it is called, and a debugger removes itself to continue.
        if sys.gettrace() != self.on_call:
            self.other = sys.gettrace()
            sys.settrace(self.on_call)
        return result

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        other = None if self.other is None else self.pass_on(self.other, frame, event, argument)
        module = frame.f_globals.get("__name__")
        if module in self._libraries:
            return other
        if not is_followed(frame.f_globals):
            self._libraries.add(module)
            return other
        listener = thread.listener
        if listener is None:
            return other
        listener.enter(frame)
        step = listener.steps.get(frame)
        if step is None:
            return other
        self.open_frames += 1
        frame.f_trace_opcodes = True
        return _FrameHook(self, step, other).on_event


class _FrameHook:
    """Takes one frame's events in Python 3.11."""

    def __init__(self, hook: _TraceHook, step: Callable[[int], None], other: Any) -> None:
        self._hook = hook
        self._step = step
        self._other = other

    def on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "opcode":
            self._step(frame.f_lasti)
            return None
        if self._other is not None and self._hook.other is not None:
            self._other = self._hook.pass_on(self._other, frame, event, argument) or self._other
        if event != "return":
            return self.on_event
        # A generator may be resumed after the trace.
        self._hook.open_frames -= 1
        frame.f_trace = self._other
        frame.f_trace_opcodes = False
        return None


class _Monitor:
    """A tool of `sys.monitoring`, which all threads share. It is registered only while one of them is tracing."""

    # Python reserves the other numbers for debuggers, coverage, profilers and optimizers.
    _TOOLS = (4, 3)

    def __init__(self) -> None:
        self._api: Any = getattr(sys, "monitoring", None)
        self._lock = threading.RLock()
        self._users = 0
        self._tool: int | None = None
        self._codes: dict[int, CodeType] = {}

    @contextlib.contextmanager
    def running(self, listener: Listener) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._tool is None:
                self._register()
            if self._tool is None:
                listener.unseen = "other tools hold sys.monitoring's numbers 3 and 4"
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._tool is not None:
                    self._unregister()

    def _register(self) -> None:
        api = self._api
        self._tool = next((tool for tool in self._TOOLS if api.get_tool(tool) is None), None)
        if self._tool is not None:
            api.use_tool_id(self._tool, "nkern")
            api.register_callback(self._tool, api.events.PY_START, self._on_start)
            api.register_callback(self._tool, api.events.INSTRUCTION, self._on_instruction)
            api.set_events(self._tool, api.events.PY_START)

    def _unregister(self) -> None:
        self._api.set_events(self._tool, 0)
        while self._codes:
            self._api.set_local_events(self._tool, self._codes.popitem()[1], 0)
        self._api.free_tool_id(self._tool)
        self._tool = None

    def _on_start(self, code: CodeType, _: int) -> Any:
        frame = sys._getframe(1)
        if not is_followed(frame.f_globals):
            return self._api.DISABLE
        listener = thread.listener
        if listener is not None:
            listener.enter(frame)
            if frame in listener.steps and id(code) not in self._codes:
                self._api.set_local_events(self._tool, code, self._api.events.INSTRUCTION)
                self._codes[id(code)] = code
        return None

    def _on_instruction(self, _: CodeType, offset: int) -> None:
        listener = thread.listener
        step = None if listener is None else listener.steps.get(sys._getframe(1))
        if step is not None:
            step(offset)


_monitor = _Monitor()
