"""A plan's steps as events of a profile: what each is called, and the wrappers that time it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from nkern.backends import cache
from nkern.backends.interface import Backend
from nkern.comm import timeline
from nkern.comm.timeline import label, timelines
from nkern.infer.ir.steps import (
    Collective,
    CopyStep,
    DistributedRoutineStep,
    FusedKernel,
    ParallelStep,
    RoutineStep,
    Step,
)
from nkern.infer.ir.views import BufferKind, View
from nkern.infer.layout.sbp import sbp_text
from nkern.runtime.running.bound_steps import RunFrame

Action = Callable[[RunFrame], None]

# The most ops in a name.
_OPS = 4
# The most operands that are listed.
_OPERANDS = 8
# Code that came in fewer nanoseconds than this was in the process already.
_LEAST_LOAD = 100_000


def step_label(step: Step, target: str, is_eager: bool) -> str:
    """Return a step's label. An eager call's plan serves every line that makes it, so its steps name none."""
    details: dict[str, object] = {"kind": step.kind, "ops": ", ".join(step.ops), "line": "" if is_eager else step.line}
    if isinstance(step, Collective):
        route = step.route
        layouts = f"{sbp_text(route.source.sbp)} -> {sbp_text(route.target.sbp)}"
        category, name = ("routine", _name(step)) if isinstance(step, DistributedRoutineStep) else ("boxing", layouts)
        return label(category, name, **details, tensor=str(route), bytes=step.nbytes)
    unshown = (BufferKind.CONSTANT, BufferKind.COUNTER, BufferKind.FAULT)
    operands = [view for view in step.views if view.buffer.kind not in unshown]
    results = [_array_text(view) for view in step.results]
    if isinstance(step, FusedKernel) and step.shape is not None:
        # A kernel's own views have their axes merged.
        results[-1] = f"{step.shape} {step.views[-1].dtype}"
    details |= {
        "reads": _listed([_array_text(view) for view in operands if view not in step.results], _OPERANDS),
        "writes": _listed(results, _OPERANDS),
        "bytes": sum(map(_nbytes, operands)),
    }
    if isinstance(step, CopyStep):
        return label("copy", step.kind, **details)
    details |= {"kernels": len(step.kernels)} if isinstance(step, ParallelStep) else {}
    return label("routine" if isinstance(step, RoutineStep) else "kernel", _name(step), **details, target=target)


def _name(step: Step) -> str:
    return _listed(list(dict.fromkeys(step.ops)), _OPS) or step.kind


def _listed(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def _array_text(view: View) -> str:
    return f"{view.shape} {view.dtype}"


def _nbytes(view: View) -> int:
    """An element that is broadcast counts once."""
    axes = zip(view.shape, view.strides, strict=True)
    return view.dtype.itemsize * math.prod(extent if stride else min(extent, 1) for extent, stride in axes)


def timed(actions: Sequence[Action], labels: Sequence[str], backend: Backend | None) -> Action:
    """Return what calls each action in turn, as an event."""
    pairs = list(zip(actions, labels, strict=True))

    def run(frame: RunFrame) -> None:
        for action, text in pairs:
            start = timeline.now()
            try:
                action(frame)
                # Queuing a kernel takes no time to speak of.
                if backend is not None:
                    backend.synchronise()
            finally:
                for events in timelines:
                    events.add(text, start)

    return run


@contextlib.contextmanager
def compiling(step: Step, name: str = "") -> Iterator[None]:
    """Make an event of compiling the code for a step, or of loading it from the cache."""
    start = timeline.now()
    yield
    elapsed = timeline.now() - start
    if timelines and elapsed > _LEAST_LOAD:
        verb = "compile" if cache.seconds_since_compiling() * 1e9 < elapsed else "load"
        for events in timelines:
            events.add(label("compile", f"{verb} {name or _name(step)}"), start, step.line)
