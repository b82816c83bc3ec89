"""The kernels that the runtime and the collectives need outside any plan: copying, filling and merging."""

import functools
from collections.abc import Sequence
from typing import Any

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray, device_of
from nkern.backends.cuda import driver
from nkern.backends.cuda.launches import Queued
from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.views import Buffer, View
from nkern.infer.passes.complexes import in_parts
from nkern.infer.passes.programs import merged_views
from nkern.infer.passes.steps import Instruction, Kernel, Program

# So many pieces are merged by one kernel.
_PIECES = 8


def assign(target: DeviceArray, source: Any) -> None:
    """Convert and copy an array of the same shape, or a 0-d one of the host's."""
    program = [Instruction("load", source.dtype, (), 0), Instruction("cast", target.dtype, (0,))]
    _run(program, [source, target])


def merge(op: str, target: DeviceArray, pieces: Sequence[DeviceArray], divisor: int) -> None:
    """Combine pieces in order by a scalar op, and divide; for integers, towards zero. Half types add in float32."""
    wide = dtypes.widened(target.dtype)
    while len(pieces) > _PIECES:
        merge(op, subtotal := DeviceArray.empty(target.shape, wide), pieces[:_PIECES], 1)
        pieces = [subtotal, *pieces[_PIECES:]]
    program, arrays = list[Instruction](), list[Any]()

    def emit(name: str, *arguments: int, dtype: Any = wide, array: Any = None) -> int:
        program.append(Instruction(name, dtype, arguments, None if array is None else len(arrays)))
        arrays.extend([] if array is None else [array])
        return len(program) - 1

    def load(array: Any, dtype: Any = wide) -> int:
        return emit("cast", emit("load", dtype=array.dtype, array=array), dtype=dtype)

    total = functools.reduce(functools.partial(emit, op), map(load, pieces))
    if divisor > 1 and dtypes.is_float(wide):
        total = emit("divide", total, load(dtypes.scalar_array(divisor, wide)))
    elif divisor > 1:
        long = dtypes.uint64 if wide == dtypes.uint64 else dtypes.int64
        x, count, zero = (
            emit("cast", total, dtype=long),
            *(load(dtypes.scalar_array(n, long), long) for n in (divisor, 0)),
        )
        raised = emit("add", x, load(dtypes.scalar_array(divisor - 1, long), long), dtype=long)
        total = emit(
            "floor_divide",
            emit("where", emit("less", x, zero, dtype=dtypes.bool_), raised, x, dtype=long),
            count,
            dtype=long,
        )
    emit("cast", total, dtype=target.dtype)
    _run(program, [*arrays, target])


def _run(program: list[Instruction], arrays: Sequence[Any]) -> None:
    target = arrays[-1]
    if not target.size:
        return
    program.append(Instruction("store", target.dtype, (len(program) - 1,), len(arrays) - 1))
    layouts = tuple((x.dtype, x.strides or (0,) * target.ndim, device_of(x)) for x in arrays)
    addresses = [memory.any_address(x) for x in arrays]
    driver.activate()
    _queued(tuple(program), target.shape, layouts)([*addresses, 0])


@functools.lru_cache(maxsize=256)
def _queued(program: Program, shape: Shape, layouts: Any) -> Queued:
    views = [
        View(Buffer("input", 0, at, device=device), dtype, shape, strides)
        for at, (dtype, strides, device) in enumerate(layouts)
    ]
    kernel = Kernel("rows", tuple(merged_views(views, range(len(shape)))), (), "", program)
    return Queued(in_parts(kernel), lambda view: (view.buffer.index, len(layouts), view.offset), (0, 0, 0))
