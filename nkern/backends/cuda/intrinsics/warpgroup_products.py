"""Products of `tiles` that four warps make together, with sm_90's `wgmma`. There, `mma` cannot reach the peak.

These functions are like those of `warp_products`. But the tiles must be swizzled, each warp holds 16 rows, and the four
warps of a warpgroup must make the same calls. `wgmma` works in the background, on the registers that it was given.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import cuda, float32, int32, int64, uint32
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from nkern.backends.cuda.intrinsics import halves
from nkern.backends.cuda.intrinsics.instructions import instruction, wait_for_copies
from nkern.backends.cuda.intrinsics.loops import unrolled
from nkern.backends.cuda.intrinsics.scalar_ops import device
from nkern.backends.cuda.intrinsics.tiles import Tile, offset_of
from nkern.backends.cuda.intrinsics.warp_products import pack_for

_ALL_LANES = -1
# The columns that a product may have.
_COLUMNS = (16, 32, 64, 128, 192, 256)
_MOST_STEPS = 16
_NAMES = {halves.float16: "f16", halves.bfloat16: "bf16"}
# A descriptor's upper half says that groups of eight rows are 1,024 bytes apart, and swizzled over 128 bytes.
_SWIZZLED = (1 << 62) | (1024 >> 4) << 32

_begin = instruction("wgmma.fence.sync.aligned;", [], [])
_finish = instruction("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 0;", [], [])
# `wgmma` reads shared memory by another path than that by which `cp.async` writes it.
_publish_copies = instruction("fence.proxy.async.shared::cta;", [], [])


@intrinsic
def _pinned(typing: object, x: types.Type) -> Any:
    """Return a number, which the compiler must have made before this point, and may use only after it."""

    def generate(context: Any, builder: IRBuilder, signature: Any, arguments: Sequence[Value]) -> Value:
        kind = arguments[0].type
        return builder.asm(ir.FunctionType(kind, [kind]), "", "=f,0" if x == float32 else "=r,0", arguments, True)

    return x(x), generate


def _multiplying(adds: bool) -> Any:
    """Return `multiply(out, a, b, half)`, which starts to make the product of 16 terms, and to add it if this `adds`.

    `b` is a descriptor. If `a` is one too, `b` is transposed. Otherwise `a` is four registers, as `mma` takes them.
    """

    def generate(context: Any, builder: IRBuilder, signature: Any, arguments: Sequence[Value]) -> Value:
        out = context.make_array(signature.args[0])(context, builder, arguments[0])
        is_in_registers = isinstance(signature.args[1], types.BaseTuple)
        a = cgutils.unpack_tuple(builder, arguments[1]) if is_in_registers else [arguments[1]]
        own_columns = builder.extract_value(out.shape, 1)
        # A shape is no part of a type. But it is a constant, and so only one of these branches is left.
        for columns in _COLUMNS:
            with builder.if_then(builder.icmp_signed("==", own_columns, own_columns.type(columns // 4))):
                _emit(builder, out.data, columns, a, arguments[2], _NAMES[signature.args[3].dtype], adds)
        return context.get_dummy_value()

    def multiply(typing: object, out: types.Type, a: types.Type, b: types.Type, half: types.Type) -> Any:
        return types.void(out, a, b, half), generate

    return intrinsic(multiply)


def _emit(builder: IRBuilder, out: Value, columns: int, a: list[Value], b: Value, half: str, adds: bool) -> None:
    # For each eight columns, a lane has a pair in its upper row and a pair in its lower one.
    offsets = [i * columns // 4 + j + k for j in range(0, columns // 4, 2) for i in range(2) for k in range(2)]
    places = [builder.gep(out, [ir.IntType(64)(offset)]) for offset in offsets]
    count = len(places)
    names = [f"${at}" for at in range(count + len(a) + 1)]
    sums = "{" + ",".join(names[:count]) + "}"
    # The last numbers say whether to add, the operands' signs, and whether each tile has its terms down the rows.
    if len(a) == 1:
        operands = f"{names[-2]}, {names[-1]}, {int(adds)}, 1, 1, 0, 0"
    else:
        operands = "{" + ",".join(names[count:-1]) + "}, " + f"{names[-1]}, {int(adds)}, 1, 1, 1"
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{half}.{half} {sums}, {operands};"
    inputs = [*a, b, *(builder.load(place) for place in places if adds)]
    constraints = ["=f"] * count + (["l"] if len(a) == 1 else ["r"] * 4) + ["l"]
    if adds:
        constraints += map(str, range(count))
    kind = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * count), [x.type for x in inputs])
    found = builder.asm(kind, text, ",".join(constraints), inputs, True)
    found.attributes.add("convergent")
    for at, place in enumerate(places):
        builder.store(builder.extract_value(found, at), place)


_multiply = _multiplying(adds=False)
_multiply_and_add = _multiplying(adds=True)


@device
def _descriptor(tile: Tile, row: int) -> Any:
    """Return what tells `wgmma` of a tile from a row on. It counts in 16 bytes, and has the size of a panel too."""
    address = uint32(tile.address + row * 128) & 0x3FFFF
    return int64(_SWIZZLED | (tile.rows * 128 >> 4) << 16 | address >> 4)


@device
def _further(descriptor: int, tile: Tile, row: int, column: int) -> Any:
    """Only the lower half changes, and an addition that cannot carry saves an instruction."""
    return int64(_SWIZZLED | uint32(descriptor + (offset_of(tile, row, column) >> 4)))


@device
def _pin(matrix: Any) -> None:
    for i in unrolled(matrix.shape[0]):
        for j in unrolled(matrix.shape[1]):
            matrix[i, j] = _pinned(matrix[i, j])


@device
def wait_for_tiles() -> None:
    wait_for_copies()
    _publish_copies()
    cuda.syncthreads()


@device
def multiply_transposed(out: Any, left: Tile, first_row: int, right: Tile, half: Any) -> None:
    # Taking the first lane's tells the assembler that all have the same, and it keeps one copy for the warp.
    a = _descriptor(left, cuda.shfl_sync(_ALL_LANES, int32(first_row & -64), 0))
    b = _descriptor(right, 0)
    _begin()
    _multiply(out, a, b, half)
    for step in unrolled((left.width - 1) // 16):
        column = 16 * (step + 1)
        _multiply_and_add(out, _further(a, left, 0, column), _further(b, right, 0, column), half)
    _finish()
    _pin(out)


@device
def add_product(out: Any, left: Any, right: Tile, half: Any) -> None:
    pack = pack_for(half)
    a = cuda.local.array((_MOST_STEPS, 4), uint32)
    for step in unrolled(left.shape[1] // 4):
        for part in unrolled(4):
            j = 4 * step + (part & 2)
            a[step, part] = _pinned(pack(left[part & 1, j], left[part & 1, j + 1]))
    b = _descriptor(right, 0)
    _pin(out)
    _begin()
    for step in unrolled(left.shape[1] // 4):
        registers = a[step, 0], a[step, 1], a[step, 2], a[step, 3]
        _multiply_and_add(out, registers, _further(b, right, 16 * step, 0), half)
    _finish()
    _pin(out)
