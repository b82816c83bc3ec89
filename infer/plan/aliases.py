"""Which of a plan's inputs each of its outputs may be written straight over."""

from nkern.infer.plan.buffers import _overwritable as overwritable
from nkern.infer.plan.plan import Plan


def shareable_inputs(plan: Plan) -> list[frozenset[int]]:
    """Return, for each output, the row-major inputs whose very memory it could be given in place of its own."""
    first = {view.buffer: at for at, step in reversed([*enumerate(plan.steps)]) for view in step.views}
    last = {view.buffer: at for at, step in enumerate(plan.steps) for view in step.views if view.buffer.kind == "input"}
    found = []
    for output in plan.outputs:
        if output is None or output.buffer.kind != "output" or output.buffer not in first:
            found.append(frozenset[int]())
            continue
        step = plan.steps[at := first[output.buffer]]
        written = [view for view in step.results if view.buffer is output.buffer]
        safe = overwritable(step, written[0]) if len(written) == 1 else []
        found.append(frozenset(x.index for x, read in last.items() if read < at or (read == at and x in safe)))
    return found
