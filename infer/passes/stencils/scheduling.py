"""Writes one rank's part in a stencil loop: its working arrays, what fills them, and the sweep."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.local import LocalGraph, Node
from nkern.infer.ir.steps import RowStep, Step
from nkern.infer.ir.sweeps import LocalStencilLoop, Span, StencilSchedule, SweepStep, SweptKernel, Visit
from nkern.infer.ir.views import Buffer, BufferKind, View, row_major
from nkern.infer.layout.spec import Region, TensorSpec
from nkern.infer.layout.traffic import intersection
from nkern.infer.passes.complexes import in_parts
from nkern.infer.passes.stencils.axes import bounds_of
from nkern.infer.passes.stencils.blocking import Blocking
from nkern.infer.passes.stencils.halos import Halos
from nkern.infer.passes.stencils.storage import IMAGES, has_halos, held_by, storage_of, window_of


@dataclass(frozen=True)
class Iterations:
    """What a loop runs over.

    Attributes:
        count: None if its last two operands are the bounds of a range.
        sequences: the operands of which each iteration reads a row.
        reverse: whether it starts from the last row.
    """

    count: int | None
    sequences: range
    reverse: bool


def lower_stencil_loop(
    graph: LocalGraph,
    blocking: Blocking,
    iterations: Iterations,
    operands: Sequence[Node],
    specs: Sequence[TensorSpec],
    rank: int,
) -> list[Node]:
    """Add a loop whose operands are laid out as `specs`, and return the node of each carry's last value."""
    scheduler = _Scheduler(graph, blocking, iterations, specs, rank)
    schedule = scheduler.schedule()
    carries = operands[: blocking.body.carries]
    types = [(x.shape, x.dtype) for x in carries]
    types += [((buffer.nbytes,), dtypes.uint8) for buffer in scheduler.workspaces]
    op = LocalStencilLoop(schedule, len(carries) if schedule.is_in_place else 0)
    return graph.add_several(op, operands, types)[: len(carries)]


class _Scheduler:
    """Gives each array a slot, and writes the steps on those.

    Attributes:
        workspaces: the buffers that need memory besides the loop's operands and results.
    """

    def __init__(
        self, graph: LocalGraph, blocking: Blocking, iterations: Iterations, specs: Sequence[TensorSpec], rank: int
    ) -> None:
        self._graph = graph
        self._blocking = blocking
        self._body = body = blocking.body
        self._iterations = iterations
        self._specs = specs
        self._rank = rank
        self._window = window_of(blocking, specs, rank)
        self._is_in_place = not has_halos(blocking)
        numbers = range(len(body.arrays))
        self._storage = [storage_of(blocking, number, self._window, not self._is_in_place) for number in numbers]

        self._slots: list[int] = []
        self.workspaces: list[Buffer] = []
        # A loop that works in place is not given its carries' first values, which are already in its results.
        given = range(body.carries if self._is_in_place else 0, len(specs))
        self._operands = {at: self._shard(specs[at]) for at in given}
        self._results = [self._shard(spec) for spec in specs[: body.carries]]
        self._views = len(self._slots)
        self._buffers = [self._working_buffer(number) for number in numbers]

    def schedule(self) -> StencilSchedule:
        graph, body = self._graph, self._body
        assert graph.subject is not None
        boxes = self._workspace(0), self._workspace(0)
        halos = Halos(self._blocking, self._specs, self._rank, *boxes, graph.label, graph.line, graph.subject)
        start: list[Step] = []
        exchange: list[Step] = []
        for number, array in enumerate(body.arrays):
            if array.parameter is not None and not self._is_in_place:
                start += self._copy(self._operands[array.parameter], self._held(number, array.parameter))
                # What is only read needs its halos once.
                steps = exchange if number < body.carries else start
                steps += halos.steps(number, self._storage[number], self._buffers[number])
        finish = [step for at, x in enumerate(self._results) for step in self._copy(self._held(at, at), x)]

        successors = list(range(len(self._slots)))
        for buffer, successor in zip(self._buffers, body.successors, strict=True):
            successors[buffer.index] = self._buffers[successor].index
        return StencilSchedule(
            self._iterations.count,
            self._iterations.reverse,
            tuple(self._slots),
            tuple(successors),
            tuple((self._buffers[at].index, x.buffer.index) for at, x in enumerate(self._results)),
            tuple(map(in_parts, start)),
            tuple(map(in_parts, exchange)),
            self._sweep(),
            tuple(map(in_parts, finish)),
        )

    def _slot(self, view: int, nbytes: int) -> Buffer:
        """Return the buffer of a new slot, which starts with one of the loop's views."""
        self._slots.append(view)
        return Buffer(BufferKind.INPUT, nbytes, len(self._slots) - 1)

    def _shard(self, spec: TensorSpec) -> View:
        """Give a slot to the loop's next operand or result."""
        shape = tuple(stop - start for start, stop in held_by(spec, self._rank))
        buffer = self._slot(len(self._slots), math.prod(shape) * spec.dtype.itemsize)
        return View(buffer, spec.dtype, shape, row_major(shape, spec.dtype))

    def _workspace(self, nbytes: int) -> Buffer:
        self.workspaces.append(self._slot(self._views + len(self.workspaces), nbytes))
        return self.workspaces[-1]

    def _working_buffer(self, number: int) -> Buffer:
        nbytes = self._storage[number].nbytes
        if self._is_in_place and number < self._body.carries:
            return self._slot(self._results[number].buffer.index, nbytes)
        return self._workspace(nbytes)

    def _held(self, number: int, parameter: int) -> View:
        """Return where this rank's shard of a parameter lies in an array."""
        spec = self._specs[parameter]
        return self._storage[number].view(self._buffers[number], spec.dtype, held_by(spec, self._rank))

    def _copy(self, source: View, target: View) -> list[Step]:
        return [RowStep.copy(source, target, (self._graph.label,), self._graph.line)] if source.size else []

    def _sweep(self) -> SweepStep:
        blocking, body = self._blocking, self._body
        rotation = body.rotation
        kernels: list[SweptKernel] = []
        # The position among those of each kernel of the body, for each iteration of a rotation and each image.
        known: dict[tuple[int, int, Shape], int] = {}
        images = [list(self._images(number)) for number in range(len(body.kernels))]
        lags = [list(zip(*(axis.lags[at] for axis in blocking.axes), strict=True)) for at in range(blocking.depth)]
        visits = []
        for iteration, number in itertools.product(range(blocking.depth), range(len(body.kernels))):
            pairs = zip(self._window, lags[iteration][number], strict=True)
            valid = tuple((low + lag.lower, high - lag.upper) for (low, high), lag in pairs)
            phase = iteration % len(rotation)
            for image, box in images[number]:
                bounds = intersection(box, valid)
                if bounds is None:
                    continue
                if (number, phase, image) not in known:
                    known[number, phase, image] = len(kernels)
                    kernels.append(self._swept(number, rotation[phase], image))
                visits.append(Visit(known[number, phase, image], iteration, bounds))

        arrays = [
            storage.view(buffer, array.dtype, storage.box)
            for storage, buffer, array in zip(self._storage, self._buffers, body.arrays, strict=True)
        ]
        read = {view.buffer: view for swept in kernels for view in swept.kernel.views}
        operands = [_all_of(view) for buffer, view in read.items() if buffer not in self._buffers]
        ops = tuple(dict.fromkeys(op for kernel in body.kernels for op in kernel.step.ops))
        line = max(body.kernels, key=lambda kernel: math.prod(kernel.shape)).step.line
        return SweepStep(
            (*operands, *reversed(arrays)),
            ops,
            line,
            tuple(kernels),
            tuple(visits),
            lags,
            blocking.position_bytes,
            tuple(axis.granule for axis in blocking.axes),
            len(arrays),
        )

    def _images(self, number: int) -> Iterator[tuple[Shape, Region]]:
        """Yield each image of a kernel that meets this rank's window, and its positions."""
        axes = self._blocking.axes
        shape = self._body.kernels[number].shape
        for image in itertools.product(*(IMAGES if axis.period else (0,) for axis in axes)):
            box = []
            for axis, shift in zip(axes, image, strict=True):
                start, stop = bounds_of(axis.kernels[number], shape)
                box.append((start + shift * axis.period, stop + shift * axis.period))
            if intersection(tuple(box), self._window) is not None:
                yield image, tuple(box)

    def _swept(self, number: int, owners: Sequence[int], image: Shape) -> SweptKernel:
        """Return an image of a kernel, on this rank's memory, in the iterations in which the arrays have `owners`."""
        axes = self._blocking.axes
        kernel = self._body.kernels[number]
        views = [self._read_in_place(view) for view in kernel.step.views]
        for access in kernel.accesses:
            owner = owners[access.array]
            storage = self._storage[owner]
            offset = storage.offset
            for axis, shift, stride in zip(axes, image, storage.image_strides, strict=True):
                offset += (shift - axis.reaches[number][access.view].wraps) * stride
            dtype = views[access.view].dtype
            whole = View(self._buffers[owner], dtype, self._body.arrays[owner].shape, storage.strides, offset)
            views[access.view] = whole.reindexed(access.index_map, kernel.shape)

        spans = [Span(None, 0, 1, extent) for extent in kernel.shape]
        for at, (axis, shift) in enumerate(zip(axes, image, strict=True)):
            own, start, step = axis.kernels[number]
            if own >= 0:
                spans[own] = Span(at, start + shift * axis.period, step, 1)
        views, spans = _merged(views, spans)
        step_in_parts = in_parts(replace(kernel.step, views=tuple(views)))
        direction = -1 if self._iterations.reverse else 1
        advances = tuple(direction * sum(stride for _, stride in view.shifts) for view in step_in_parts.views)
        return SweptKernel(step_in_parts, number, tuple(spans), advances)

    def _read_in_place(self, view: View) -> View:
        """Return a view of an operand of which this rank has the whole. That of a sequence moves with the row."""
        if view.buffer.kind is not BufferKind.INPUT or view.buffer.index not in self._operands:
            return view
        operand = self._operands[view.buffer.index]
        shifts = ((0, operand.strides[0]),) if view.buffer.index in self._iterations.sequences else ()
        return replace(view, buffer=operand.buffer, shifts=shifts)


def _all_of(view: View) -> View:
    """Return the buffer of a view that is only read, or the present row of a sequence."""
    size = view.dtype.itemsize
    nbytes = view.shifts[0][1] if view.shifts else view.buffer.nbytes
    return View(view.buffer, view.dtype, (nbytes // size,), (size,), 0, view.shifts)


def _merged(views: list[View], spans: list[Span]) -> tuple[list[View], list[Span]]:
    """Merge each axis that is never cut into the one before, if the views allow. That makes short rows long."""
    for axis in reversed(range(1, len(spans))):
        outer, inner = spans[axis - 1 : axis + 1]
        if inner.axis is not None or any(x.strides[axis - 1] != x.strides[axis] * inner.width for x in views):
            continue
        shape = views[0].shape
        merged = (*shape[: axis - 1], shape[axis - 1] * inner.width, *shape[axis + 1 :])
        views = [x.strided(merged, x.strides[: axis - 1] + x.strides[axis:]) for x in views]
        spans = [*spans[: axis - 1], outer._replace(width=outer.width * inner.width), *spans[axis + 1 :]]
    return views, spans
