"""The kernels that the runtime and the collectives need outside any plan: copying, filling and merging."""

import functools
from collections.abc import Sequence

from nkern.arrays import memory
from nkern.arrays.devices import AnyArray, DeviceArray, device_of
from nkern.backends.buffer_map import Location
from nkern.backends.cuda import driver
from nkern.backends.cuda.launches import Launches
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import DType
from nkern.infer.ir.row_programs import LOAD, STORE, Instruction, Program, RowOp
from nkern.infer.ir.scalar import SCALAR_OPS, ScalarOp, cast
from nkern.infer.ir.steps import RowStep
from nkern.infer.ir.views import Buffer, BufferKind, View, merged_views
from nkern.infer.passes.complexes import in_parts
from nkern.infer.primitives.elementwise import where
from nkern.infer.primitives.scalar_ops import add, divide, floor_divide, less

# So many pieces are merged by one kernel.
_PIECES = 8

# An operand's dtype, strides and device.
_Layout = tuple[DType, Shape, str]


class _Writer:
    """A row program over some arrays, written line by line. Each method returns the number of its last line."""

    def __init__(self) -> None:
        self._program: list[Instruction] = []
        self._arrays: list[AnyArray] = []

    def emit(self, op: ScalarOp | RowOp, dtype: DType, *arguments: int, array: AnyArray | None = None) -> int:
        operand = None
        if array is not None:
            operand = len(self._arrays)
            self._arrays.append(array)
        self._program.append(Instruction(op, dtype, arguments, operand))
        return len(self._program) - 1

    def load(self, array: AnyArray, dtype: DType) -> int:
        return self.emit(cast, dtype, self.emit(LOAD, array.dtype, array=array))

    def number(self, value: int, dtype: DType) -> int:
        return self.load(dtypes.scalar_array(value, dtype), dtype)

    def run(self, line: int, target: DeviceArray) -> None:
        """Store a line, which has the target's dtype, and queue the kernel."""
        if not target.size:
            return
        self.emit(STORE, target.dtype, line, array=target)
        layouts = tuple((x.dtype, x.strides or (0,) * target.ndim, device_of(x)) for x in self._arrays)
        driver.activate()
        launches = _launches(tuple(self._program), target.shape, layouts)
        launches.queue([*map(memory.any_address, self._arrays), 0])


def assign(target: DeviceArray, source: AnyArray) -> None:
    """Convert and copy an array of the same shape, or a 0-d one of the host's."""
    writer = _Writer()
    writer.run(writer.load(source, target.dtype), target)


def merge(op: str, target: DeviceArray, pieces: Sequence[DeviceArray], divisor: int) -> None:
    """Combine pieces in order by a scalar op, and divide; for integers, towards zero. Half types add in float32."""
    wide = dtypes.widened(target.dtype)
    while len(pieces) > _PIECES:
        subtotal = DeviceArray.empty(target.shape, wide)
        merge(op, subtotal, pieces[:_PIECES], 1)
        pieces = [subtotal, *pieces[_PIECES:]]
    writer = _Writer()
    total = writer.load(pieces[0], wide)
    for piece in pieces[1:]:
        total = writer.emit(SCALAR_OPS[op], wide, total, writer.load(piece, wide))
    if divisor > 1 and dtypes.is_float(wide):
        total = writer.emit(divide, wide, total, writer.number(divisor, wide))
    elif divisor > 1:
        total = _truncated_quotient(writer, total, divisor, dtypes.uint64 if wide == dtypes.uint64 else dtypes.int64)
    writer.run(writer.emit(cast, target.dtype, total), target)


def _truncated_quotient(writer: _Writer, line: int, divisor: int, dtype: DType) -> int:
    """Division rounds down, so a negative dividend is first raised by one less than the divisor."""
    x = writer.emit(cast, dtype, line)
    is_negative = writer.emit(less, dtypes.bool_, x, writer.number(0, dtype))
    raised = writer.emit(add, dtype, x, writer.number(divisor - 1, dtype))
    dividend = writer.emit(where, dtype, is_negative, raised, x)
    return writer.emit(floor_divide, dtype, dividend, writer.number(divisor, dtype))


@functools.lru_cache(maxsize=256)
def _launches(program: Program, shape: Shape, layouts: tuple[_Layout, ...]) -> Launches:
    """Its table holds each operand's address, and then a shift of zero."""

    def locate(view: View) -> Location:
        return view.buffer.index, len(layouts), view.offset

    views = [
        View(Buffer(BufferKind.INPUT, 0, at, device=device), dtype, shape, strides)
        for at, (dtype, strides, device) in enumerate(layouts)
    ]
    kernel = RowStep(tuple(merged_views(views, range(len(shape)))), (), "", program)
    return Launches(in_parts(kernel), locate, (0, 0, 0))
