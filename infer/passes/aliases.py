"""Which of a plan's inputs each of its outputs may be written straight over."""

from collections.abc import Sequence

from nkern.infer.ir.steps import Step
from nkern.infer.ir.views import Buffer, View


def shareable_inputs(steps: Sequence[Step], outputs: Sequence[View | None]) -> list[set[int]]:
    """Return, for each output, the inputs whose very memory it could be given in place of its own."""
    first_writes: dict[Buffer, int] = {}
    last_reads: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        for view in step.views:
            if view.buffer.kind == "output":
                first_writes.setdefault(view.buffer, at)
            elif view.buffer.kind == "input":
                last_reads[view.buffer] = at

    def shareable(output: View | None) -> set[int]:
        if output is None or output.buffer not in first_writes:
            return set()
        at = first_writes[output.buffer]
        written = [view for view in steps[at].results if view.buffer is output.buffer]
        safe = steps[at].overwritable(written[0]) if len(written) == 1 else []
        return {buffer.index for buffer, read in last_reads.items() if read < at or (read == at and buffer in safe)}

    return [shareable(output) for output in outputs]
