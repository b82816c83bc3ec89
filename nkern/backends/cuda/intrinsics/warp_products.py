"""Products of `tiles` that each warp makes by itself, with `mma`. The tiles must not be swizzled."""

from collections.abc import Sequence
from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba import cuda, uint32
from numba.cuda import types
from numba.cuda.extending import intrinsic

from nkern.backends.cuda.intrinsics import halves
from nkern.backends.cuda.intrinsics.instructions import (
    ldmatrix,
    ldmatrix_transposed,
    mma_bfloat16,
    mma_float16,
    pack_bfloat16,
    pack_float16,
    wait_for_copies,
)
from nkern.backends.cuda.intrinsics.loops import unrolled
from nkern.backends.cuda.intrinsics.scalar_ops import device
from nkern.backends.cuda.intrinsics.tiles import Tile, fill, offset_of


def _by_half_type(for_float16: Any, for_bfloat16: Any) -> Any:
    """Return a function that gives one of two instructions, given an array's dtype."""

    def generate(context: Any, builder: IRBuilder, signature: Any, arguments: Sequence[Value]) -> Value:
        return context.get_dummy_value()

    def choose(typing: Any, half: types.Type) -> Any:
        chosen = {halves.float16: for_float16, halves.bfloat16: for_bfloat16}[half.dtype]
        return typing.resolve_value_type(chosen)(half), generate

    return intrinsic(choose)


_mma_for = _by_half_type(mma_float16, mma_bfloat16)
pack_for = _by_half_type(pack_float16, pack_bfloat16)


@device
def wait_for_tiles() -> None:
    """Wait until the block's copies can be multiplied, and its earlier products have read their tiles."""
    wait_for_copies()
    cuda.syncthreads()


@device
def multiply_transposed(out: Any, left: Tile, first_row: int, right: Tile, half: Any) -> None:
    """Set this warp's `out` to `left[first_row:] @ right.T`, for as many rows as it has."""
    lane = cuda.threadIdx.x & 31
    own_left = left.address + offset_of(left, first_row + (lane & 15), 8 * (lane >> 4))
    own_right = right.address + offset_of(right, (lane & 7) + 8 * (lane >> 4), lane & 8)
    a = cuda.local.array((2, 4), uint32)
    fill(out, 0)
    for step in unrolled((left.width + 15) // 16):
        for strip in unrolled(out.shape[0] // 2):
            address = own_left + offset_of(left, 16 * strip, 16 * step)
            a[strip, 0], a[strip, 1], a[strip, 2], a[strip, 3] = ldmatrix(address)
        for block in unrolled(out.shape[1] // 4):
            b = ldmatrix(own_right + offset_of(right, 16 * block, 16 * step))
            _add_products(out, block, a, b, half)


@device
def add_product(out: Any, left: Any, right: Tile, half: Any) -> None:
    """Add `left @ right` to this warp's `out`. `left` is in registers too, and is rounded to the half type."""
    lane = cuda.threadIdx.x & 31
    own_right = right.address + offset_of(right, lane & 15, 8 * (lane >> 4))
    pack = pack_for(half)
    a = cuda.local.array((2, 4), uint32)
    for step in unrolled(left.shape[1] // 4):
        for strip in unrolled(out.shape[0] // 2):
            for part in unrolled(4):
                i = 2 * strip + (part & 1)
                j = 4 * step + (part & 2)
                a[strip, part] = pack(left[i, j], left[i, j + 1])
        for block in unrolled((right.width + 15) // 16):
            b = ldmatrix_transposed(own_right + offset_of(right, 16 * step, 16 * block))
            _add_products(out, block, a, b, half)


@device
def _add_products(out: Any, block: int, a: Any, b: Any, half: Any) -> None:
    """Add to one block of 16 columns of `out` the product of one or two strips of 16 x 16 and a matrix of 16 x 16."""
    mma = _mma_for(half)
    for strip in unrolled(out.shape[0] // 2):
        a0, a1, a2, a3 = a[strip, 0], a[strip, 1], a[strip, 2], a[strip, 3]
        for side in unrolled(2):
            b0, b1 = (b[0], b[1]) if side == 0 else (b[2], b[3])
            i = 2 * strip
            j = 4 * block + 2 * side
            sums = mma(a0, a1, a2, a3, b0, b1, out[i, j], out[i, j + 1], out[i + 1, j], out[i + 1, j + 1])
            out[i, j], out[i, j + 1], out[i + 1, j], out[i + 1, j + 1] = sums
