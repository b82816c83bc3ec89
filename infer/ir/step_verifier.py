"""Checks that a plan's steps are well formed, and use memory safely. `verifier.is_on` turns it on."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from nkern.infer import dtypes
from nkern.infer.ir import steps as ir
from nkern.infer.ir import verifier
from nkern.infer.ir.local_verifier import check_blocks, scalar_result_type
from nkern.infer.ir.row_programs import COUNTER, GATHER, LOAD, MATMUL, STORE, Instruction, Reduction
from nkern.infer.ir.scalar import ScalarOp, check
from nkern.infer.ir.steps import Collective, FusedKernel, MatmulStep, ParallelStep, Step, WaitStep
from nkern.infer.ir.verifier import VerificationError, require
from nkern.infer.ir.views import ALIGNMENTS, Buffer, BufferKind, View, extent_in_bytes

# What a plan fills itself.
_OWN = (BufferKind.TEMPORARY, BufferKind.OUTPUT)


def verify_steps(
    steps: Sequence[Step],
    outputs: Iterable[View | None],
    after: str,
    strided: Collection[int] = (),
    donated: Collection[int] = (),
) -> None:
    """Raise unless each step fits its views, reads only what has been written, and leaves running collectives alone.

    The inputs that are `strided` lie in memory of an unknown size. Only the `donated` ones may be written.
    """
    if not verifier.is_on:
        return
    memory = _Memory(strided, donated)
    for number, step in enumerate(steps):
        try:
            memory.run(step)
        except VerificationError as error:
            about = f"step {number}, {step.kind} of {', '.join(step.ops)} at {step.line},"
            raise VerificationError(f"after {after}, {about} {error}") from None
    try:
        require(not memory.running, "leaves a collective running that nothing waits for")
        for view in filter(None, outputs):
            memory.read(view)
    except VerificationError as error:
        raise VerificationError(f"after {after}, the plan's end {error}") from None


def verify_arenas(steps: Sequence[Step], arenas: Mapping[str, int]) -> None:
    """Raise unless each temporary lies in its device's arena, clear of those that are live at the same time."""
    if not verifier.is_on:
        return
    last_uses = {view.buffer: number for number, step in enumerate(steps) for view in step.views}
    live: list[Buffer] = []
    for number, step in enumerate(steps):
        live = [buffer for buffer in live if last_uses[buffer] >= number]
        about = f"after allocating, a temporary of step {number}, {step.kind} at {step.line},"
        for buffer in dict.fromkeys(view.buffer for view in step.views):
            if buffer.kind is not BufferKind.TEMPORARY or not buffer.nbytes or buffer in live:
                continue
            start, stop = buffer.index, buffer.index + buffer.nbytes
            require(start >= 0 and stop <= arenas.get(buffer.device, 0), f"{about} lies outside its arena")
            require(start % ALIGNMENTS[buffer.device] == 0, f"{about} is not aligned")
            overlaps = any(x.device == buffer.device and x.index < stop and start < x.index + x.nbytes for x in live)
            require(not overlaps, f"{about} overlaps another that is live")
            live.append(buffer)


class _Memory:
    """Follows what the steps do to their buffers."""

    def __init__(self, strided: Collection[int], donated: Collection[int]) -> None:
        # The collectives that have not been waited for, by the buffer of their results.
        self.running: dict[Buffer, Collective] = {}
        self._strided = strided
        self._donated = donated
        # The bounds of the views of each buffer that have been written.
        self._written: dict[Buffer, set[tuple[int, int]]] = defaultdict(set)

    def run(self, step: Step) -> None:
        if isinstance(step, WaitStep):
            started = self.running.pop(step.views[-1].buffer, None)
            require(started is not None and started.views == step.views, "waits for no collective that is running")
            return
        if isinstance(step, ParallelStep):
            _check_independent(step)
            for kernel in step.kernels:
                self.run(kernel)
            return
        _check_step(step)
        for view in step.operands:
            self.read(view)
        for view in step.results:
            self._write(view)
        if isinstance(step, Collective) and step.overlaps:
            self.running[step.views[-1].buffer] = step

    def read(self, view: View) -> None:
        buffer = view.buffer
        require(buffer not in self.running, "reads the result of a collective that is still running")
        self._check_bounds(view)
        if buffer.kind not in _OWN or 0 in view.shape:
            return
        # Bounds say nothing of the bytes between a view's elements, so only its first and last are followed.
        low, high = view.bounds
        for byte in (low, high - 1):
            is_written = any(start <= byte < stop for start, stop in self._written[buffer])
            require(is_written, "reads memory that nothing has written")

    def _write(self, view: View) -> None:
        buffer = view.buffer
        is_donated = buffer.kind is BufferKind.INPUT and buffer.index in self._donated
        require(buffer.kind in _OWN or is_donated, f"may not write to its {buffer.kind}")
        is_in_use = any(x.buffer is buffer for collective in self.running.values() for x in collective.views)
        require(not is_in_use, "writes memory that a running collective uses")
        self._check_bounds(view)
        self._written[buffer].add(view.bounds)

    def _check_bounds(self, view: View) -> None:
        buffer = view.buffer
        require(len(view.shape) == len(view.strides), "has a view without a stride for each axis")
        is_strided = buffer.kind is BufferKind.INPUT and buffer.index in self._strided
        if buffer.kind is BufferKind.COUNTER or 0 in view.shape or is_strided:
            return
        low, high = extent_in_bytes(view.offset, view.shape, view.strides, view.dtype)
        # Only a run can tell where a shifted view is.
        is_inside = high - low <= buffer.nbytes if view.shifts else low >= 0 and high <= buffer.nbytes
        require(is_inside, "has a view that leaves its buffer")


def _check_independent(step: ParallelStep) -> None:
    require(step.views == tuple(view for kernel in step.kernels for view in kernel.views), "lacks its kernels' views")
    uses: dict[Buffer, list[tuple[Step, View]]] = defaultdict(list)
    for kernel in step.kernels:
        for view in kernel.views:
            uses[view.buffer].append((kernel, view))
    for kernel in step.kernels:
        for result in kernel.results:
            conflicts = any(other is not kernel and view.may_overlap(result) for other, view in uses[result.buffer])
            require(not conflicts, "has kernels that depend on each other")


def _check_step(step: Step) -> None:
    require(step.writes <= len(step.views), "has more results than views")
    match step:
        case FusedKernel():
            _check_kernel(step)
        case ir.CopyStep() | ir.AllReduceStep():
            source, result = step.views
            require((source.shape, source.dtype) == (result.shape, result.dtype), "changes its operand's type")
        case ir.ExchangeStep():
            check_blocks(step.sends, step.views[0].shape, step.route.ranks)
            check_blocks(step.receives, step.views[-1].shape, step.route.ranks)


def _check_kernel(kernel: FusedKernel) -> None:
    shape = kernel.views[-1].shape
    first = 0
    if isinstance(kernel, MatmulStep):
        a, b, *_ = kernel.views
        fits = a.shape[:-1] == shape[:-1] and b.shape == (*shape[:-2], a.shape[-1], shape[-1])
        require(fits, "has operands that cannot be multiplied into its result")
        first = 2
    require(all(view.shape == shape for view in kernel.views[first:]), "has views of different shapes")
    operands = [line.operand for line in kernel.program if line.operand is not None]
    require(sorted(operands) == [*range(first, len(kernel.views))], "does not name each of its views once")
    # A store may overwrite an operand, so nothing else may follow one.
    stores = list(itertools.dropwhile(lambda line: line.op is not STORE, kernel.program))
    expected = [(STORE, at) for at in range(len(kernel.views) - kernel.writes, len(kernel.views))]
    require([(line.op, line.operand) for line in stores] == expected, "does not end by storing its results")
    for number, line in enumerate(kernel.program):
        try:
            require(all(0 <= argument < number for argument in line.arguments), "reads a line that is not before it")
            _check_line(kernel, line)
        except VerificationError as error:
            raise VerificationError(f"has a line {number}, {line.op}, that {error}") from None


def _check_line(kernel: FusedKernel, line: Instruction) -> None:
    op = line.op
    view = kernel.view_of(line)
    given = [kernel.program[argument].dtype for argument in line.arguments]
    require(len(given) == op.arity, "has the wrong number of arguments")
    require((view is not None) == (op in (LOAD, STORE, COUNTER, GATHER, check)), "lacks a view, or has one to spare")
    require(op is not MATMUL or isinstance(kernel, MatmulStep), "is outside a matmul's epilogue")
    expected = None
    if isinstance(op, ScalarOp):
        expected = scalar_result_type(op, given)
    elif isinstance(op, Reduction):
        expected = dtypes.widened(given[0])
    elif view is not None:
        expected = view.dtype
    if expected is not None and line.dtype != expected:
        raise VerificationError(f"should give {expected}, not {line.dtype}")
    require(op is not STORE or given[0] == line.dtype, "stores a value of another dtype")
