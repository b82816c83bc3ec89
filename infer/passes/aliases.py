"""Which of a plan's inputs each of its outputs may be written straight over."""

from collections.abc import Sequence

from nkern.infer.ir.views import View
from nkern.infer.passes.buffers import overwritable
from nkern.infer.passes.steps import Step


def shareable_inputs(steps: Sequence[Step], outputs: Sequence[View | None]) -> list[set[int]]:
    """Return, for each output, the inputs whose very memory it could be given in place of its own."""
    first = {view.buffer: at for at, step in reversed([*enumerate(steps)]) for view in step.views}
    last = {view.buffer: at for at, step in enumerate(steps) for view in step.views if view.buffer.kind == "input"}
    found = []
    for output in outputs:
        if output is None or output.buffer.kind != "output" or output.buffer not in first:
            found.append(set[int]())
            continue
        step = steps[at := first[output.buffer]]
        written = [view for view in step.results if view.buffer is output.buffer]
        safe = overwritable(step, written[0]) if len(written) == 1 else []
        found.append({x.index for x, read in last.items() if read < at or (read == at and x in safe)})
    return found
