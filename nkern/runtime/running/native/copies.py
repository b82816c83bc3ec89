"""Writes copies between strided arrays whose addresses are in registers, and `put`, which is made of them."""

from nkern.backends.buffer_map import Location
from nkern.backends.cpu.argument_table import FIRST_ARRAY_SLOT, ZERO_SLOT, ArgumentTable
from nkern.backends.cpu.interpreter import Opcode
from nkern.backends.cpu.kernel_batch import KernelBatch
from nkern.backends.interface import Settings
from nkern.infer import dtypes
from nkern.infer.ir.steps import RoutineStep, RowStep, Step
from nkern.infer.ir.views import View, is_row_major
from nkern.infer.passes.complexes import in_parts
from nkern.runtime.running import timing
from nkern.runtime.running.native.assembler import Assembler, Label, Register
from nkern.runtime.running.native.bodies import Body

# NumPy puts more slices than this sooner, though Python has to call it.
_MOST_SLICES = 128


class _CopyTable(ArgumentTable):
    """The table of a copy, whose two arrays are its source and its target."""

    def __init__(self, source: View) -> None:
        self._source = source.buffer

    def locate(self, view: View) -> Location:
        slot = FIRST_ARRAY_SLOT if view.buffer is self._source else FIRST_ARRAY_SLOT + 1
        return slot, ZERO_SLOT, view.offset


def write_copy(assembler: Assembler, target: tuple[Register, View], source: tuple[Register, View], step: Step) -> None:
    """Write a copy for a step. Each side is the address of its first element, and a view with its shape and strides."""
    addresses = [source[0], target[0]]
    views = [View.fresh(x.shape, x.dtype, "cpu").strided(x.shape, x.strides) for x in (source[1], target[1])]
    if all(is_row_major(x.shape, x.strides, x.dtype) for x in views):
        assembler.copy(target[0], source[0], views[0].buffer.nbytes)
        return
    kernel = in_parts(RowStep.copy(views[0], views[1], step.ops, step.line))
    batch = KernelBatch([kernel], _CopyTable(views[0]), Settings(1, timing.compiling))
    assembler.kept.append(batch)
    table = assembler.table(assembler.reserve(batch.scratch), addresses)
    assembler.launch([batch], 0, table)


def is_small_put(step: Step) -> bool:
    """Return whether a step assigns to a few positions that are data, as `a[i] = x` does with `i` a tensor."""
    if not isinstance(step, RoutineStep) or step.call.routine != "put" or step.call.function is not None:
        return False
    index, values, result = step.views
    return index.dtype == dtypes.int64 and index.size <= _MOST_SLICES and values.dtype == result.dtype


def write_put(body: Body, step: RoutineStep) -> None:
    """Copy each slice whose position is in this rank's shard. They go in order, so the last to collide wins."""
    assembler = body.assembler
    index, values, result = step.views
    axis = dict(step.call.options)["axis"]
    others = [at for at in range(len(result.shape)) if at != axis]
    shape = tuple(result.shape[at] for at in others)
    index_address, source = (assembler.computed(Opcode.MOVE, body.address(view)) for view in (index, values))
    first = body.address(result)
    left = assembler.computed(Opcode.MOVE, assembler.constant(index.size))

    test, following, end = Label(), Label(), Label()
    assembler.place(test)
    assembler.jump_unless(left, end)
    origin = assembler.constant(step.call.origins[0][axis])
    position = assembler.computed(Opcode.SUBTRACT, assembler.computed(Opcode.LOAD, index_address), origin)
    assembler.require_within(position, 0, result.shape[axis], following)
    offset = assembler.computed(Opcode.MULTIPLY, position, assembler.constant(result.strides[axis]))
    target = assembler.computed(Opcode.ADD, first, offset)
    write_copy(assembler, (target, result.along(others, shape)), (source, values.along(others, shape)), step)
    assembler.place(following)
    for register, change in ((index_address, index.strides[0]), (source, values.strides[axis]), (left, -1)):
        assembler.write(Opcode.ADD, register, register, assembler.constant(change))
    assembler.jump(test)
    assembler.place(end)
