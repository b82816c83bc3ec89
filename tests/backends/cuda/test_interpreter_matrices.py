"""The interpreter's `mma` and `ldmatrix` lay matrices out as CuTe's traits do, and catch planted bugs.

The interpreter follows the PTX manual's formulas. The layouts here are a second account of the same hardware, from
CUTLASS's `mma_traits_sm80.hpp` and `copy_traits_sm75.hpp`.
"""

import numpy as np
import pytest
from handwritten_ptx import kernel_of, run
from ptx import DivergenceError, MisalignedError, OverrunError, PtxError, RaceError, UninitialisedError
from ptx.operations import TYPES

pytest.importorskip("numba_cuda")
pytestmark = pytest.mark.cuda


def layout(shape, strides):
    """A CuTe layout from (lane, value) to an offset, as a table. The first mode varies fastest."""
    coordinates = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return np.dot(strides, coordinates).reshape(-1, 32).T


# Offsets in column-major matrices: A is M x K, B is N x K, and C is M x N.
C_LAYOUT = layout((4, 8, 2, 2), (32, 1, 16, 8))
A_LAYOUTS = {8: C_LAYOUT, 16: layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))}
B_LAYOUTS = {8: layout((4, 8, 2), (16, 1, 8)), 16: layout((4, 8, 2, 2), (16, 1, 8, 64))}
# Offsets, in elements, in the rows of 8 that the lanes point to, laid end to end.
LOADED = {"": layout((32, 2, 4), (2, 1, 64)), ".trans": layout((4, 8, 2, 4), (16, 1, 8, 64))}


def fragments(matrices, table):
    return np.ascontiguousarray(matrices.swapaxes(1, 2).reshape(len(matrices), -1)[:, table])


def vector(stem, first, count):
    return "{" + ", ".join(f"%{stem}{first + k}" for k in range(count)) + "}"


def load_words(first, count, parameter):
    loads = "".join(f"ld.global.b32 %r{first + k}, [%d0+{4 * k}];" for k in range(count))
    return f"mad.wide.u32 %d0, %i, {4 * count}, %a{parameter}; {loads}"


def multiply_fragments(a, b, c, kind, guard=""):
    depth = a.shape[2]
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32"
    sums = vector("f", 0, 4)
    body = f"""
        {load_words(0, depth // 4, 0)} {load_words(4, depth // 8, 1)}
        mad.wide.u32 %d0, %i, 16, %a2; ld.global.v4.f32 {sums}, [%d0];
        {guard} {opcode} {sums}, {vector("r", 0, depth // 4)}, {vector("r", 4, depth // 8)}, {sums};
        st.global.v4.f32 [%d0], {sums};"""
    arrays = fragments(a, A_LAYOUTS[depth]), fragments(b.swapaxes(1, 2), B_LAYOUTS[depth]), fragments(c, C_LAYOUT)
    return run(kernel_of(body, 3), len(a) // 2, 64, *arrays)[2]


def operands(rng, kind, depth=16):
    a = rng.normal(size=(6, 16, depth)).astype(TYPES[kind])
    b = rng.normal(size=(6, depth, 8)).astype(TYPES[kind])
    return a, b, rng.normal(size=(6, 16, 8)).astype(np.float32)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_mma(kind, depth, rng):
    a, b, c = operands(rng, kind, depth)
    a[0, 3, 5], b[0, 5, 2], b[1, 1, 1] = np.inf, 0, np.nan
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b.astype(np.float64) + c
    np.testing.assert_allclose(multiply_fragments(a, b, c, kind), fragments(expected, C_LAYOUT), rtol=1e-7)


def test_a_warp_may_skip_an_mma_but_a_lane_may_not(rng):
    a, b, c = operands(rng, "f16")
    expected = c.astype(np.float64)
    expected[1::2] += a[1::2].astype(np.float64) @ b[1::2].astype(np.float64)
    got = multiply_fragments(a, b, c, "f16", "setp.ge.u32 %p0, %t, 32; @%p0")
    np.testing.assert_allclose(got, fragments(expected, C_LAYOUT), rtol=1e-7)
    with pytest.raises(DivergenceError, match="mma"):
        multiply_fragments(a, b, c, "f16", "setp.ge.u32 %p0, %t, 33; @%p0")


# Each thread puts 16 bytes in shared memory, at %r6. %r7 is the start of the array.
STAGE = """
    mad.wide.u32 %d0, %i, 16, %a0; ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];
    mov.u32 %r7, s; mad.lo.u32 %r6, %t, 16, %r7; st.shared.v4.b32 [%r6], {%r0, %r1, %r2, %r3};"""


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transposed, rng):
    rows = rng.permutation(3 * 64 * 8).astype(np.uint16).reshape(3, 64, 8)
    chosen = rng.integers(64, size=(3, 2, 32)).astype(np.uint32)
    offsets = 16 * chosen
    # The lanes that give no row may hold anything.
    offsets[:, :, 8 * count :] = 12345
    body = f"""{STAGE} bar.sync 0; {load_words(5, 1, 1)} add.u32 %r5, %r5, %r7;
        ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {vector("r", 0, count)}, [%r5];
        mad.wide.u32 %d0, %i, 16, %a0; st.global.v4.b32 [%d0], {vector("r", 0, 4)};"""
    got = run(kernel_of(body, 2, ".shared .align 16 .b8 s[1024];"), 3, 64, rows, offsets)[0]
    pointed_to = rows[np.arange(3)[:, None, None], chosen].reshape(6, 256)
    expected = pointed_to[:, LOADED[transposed]].reshape(3, 64, 8)
    np.testing.assert_array_equal(got[..., : 2 * count], expected[..., : 2 * count])


# One warp multiplies a row-major A of 16 x 16 by a row-major B of 16 x 8, through shared memory.
PRODUCT = """
    mov.u32 %r7, s; mad.lo.u32 %r6, %t, 16, %r7;
    mad.wide.u32 %d0, %t, 16, %a0; cp.async.cg.shared.global [%r6], [%d0], 16;
    setp.lt.u32 %p0, %t, 16;
    mad.wide.u32 %d0, %t, 16, %a1; @%p0 cp.async.cg.shared.global [%r6+512], [%d0], 16;
    cp.async.wait_all; bar.warp.sync -1;
    ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r4, %r5}, [%r6+512];
    and.b32 %r0, %t, 15; shr.u32 %r1, %t, 4; mad.lo.u32 %r0, %r0, 32, %r7; mad.lo.u32 %r0, %r1, 16, %r0;
    ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%r0+0];
    mov.f32 %f4, 0f00000000;
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
        {%f0, %f1, %f2, %f3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%f4, %f4, %f4, %f4};
    mad.wide.u32 %d0, %t, 8, %a2; st.global.v2.f32 [%d0], {%f0, %f1}; st.global.v2.f32 [%d0+256], {%f2, %f3};"""


def product_error(rng, right="", wrong="", threads=32):
    assert right in PRODUCT
    a, b = (rng.integers(-9, 9, shape).astype(np.float16) for shape in [(16, 16), (16, 8)])
    kernel = kernel_of(PRODUCT.replace(right, wrong), 3, ".shared .align 16 .b8 s[896];")
    got = run(kernel, 1, threads, a, b, np.zeros((16, 8), np.float32))[2]
    return np.abs(got - a.astype(np.float64) @ b.astype(np.float64)).max()


def test_product_through_shared_memory(rng):
    assert product_error(rng) == 0


WRONG_PRODUCTS = {
    "no transposition": (".trans", ""),
    "A's fragments swapped": ("{%r0, %r1, %r2, %r3}, {%r4", "{%r0, %r2, %r1, %r3}, {%r4"),
    "B's fragments swapped": ("{%r4, %r5}, {%f4", "{%r5, %r4}, {%f4"),
    "accumulators swapped": ("{%f0, %f1, %f2, %f3}", "{%f0, %f2, %f1, %f3}"),
    "wrong type": ("f16.f16", "bf16.bf16"),
}


@pytest.mark.parametrize("name", WRONG_PRODUCTS)
def test_planted_bug_changes_the_product(name, rng):
    assert product_error(rng, *WRONG_PRODUCTS[name]) > 10


BUGS = {
    "misaligned row": (MisalignedError, "[%r0+0]", "[%r0+8]"),
    "row past the end": (OverrunError, "[%r0+0]", "[%r0+896]"),
    "unwritten row": (UninitialisedError, "[%r0+0]", "[%r0+272]"),
    "no wait": (RaceError, "cp.async.wait_all;", ""),
    "no barrier": (RaceError, "bar.warp.sync -1;", ""),
    "diverged ldmatrix": (DivergenceError, "ldmatrix.sync.aligned.m8n8.x2", "@%p0 ldmatrix.sync.aligned.m8n8.x2"),
    "diverged mma": (DivergenceError, "mma.sync", "@%p0 mma.sync"),
    "exited lanes": (DivergenceError, "mov.f32 %f4", "@%p0 ret; mov.f32 %f4"),
    "overwritten while read": (RaceError, "mov.f32 %f4", "@%p0 st.shared.u16 [%r6+512], 0; mov.f32 %f4"),
}


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug(name, rng):
    error, right, wrong = BUGS[name]
    with pytest.raises(PtxError) as caught:
        product_error(rng, right, wrong)
    assert caught.type is error


def test_a_short_warp_cannot_use_the_tensor_cores(rng):
    with pytest.raises(DivergenceError, match="ldmatrix"):
        product_error(rng, threads=24)


def swizzled(tile):
    """The manual's layout for 128 bytes, of a tile with rows of 64: bits 3 to 5 of an offset take in bits 6 to 8."""
    offsets = np.arange(tile.size)
    return tile.ravel()[offsets ^ (offsets >> 3 & 0b111000)]


def multiply_tiles(a, b, is_b_by_rows, fence="fence.proxy.async;", alignment=1024):
    """Return the product of the last 16 columns of `a`, of 64 x 64, and 16 x 16 of `b`."""
    sums = vector("f", 0, 8)
    body = f"""
        mov.u32 %r0, tiles; mad.lo.u32 %r1, %t, 16, %r0; mad.wide.u32 %d0, %t, 16, %a0;
        {"".join(f"cp.async.cg.shared.global [%r1+{at}], [%d0+{at}], 16;" for at in range(0, 10240, 2048))}
        cp.async.wait_all; {fence} bar.sync 0;
        bfe.u32 %r0, %r0, 4, 14; cvt.u64.u32 %d1, %r0; or.b64 %d1, %d1, 0x4000004000010000;
        add.u64 %d2, %d1, 512; add.u64 %d1, %d1, 6;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {sums}, %d1, %d2, 0, 1, 1, 0, {int(is_b_by_rows)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mad.wide.u32 %d0, %t, 32, %a1;
        st.global.v4.f32 [%d0], {vector("f", 0, 4)}; st.global.v4.f32 [%d0+16], {vector("f", 4, 4)};"""
    kernel = kernel_of(body, 2, f".extern .shared .align {alignment} .b8 tiles[];", architectures=["90a"])
    tiles = np.concatenate([swizzled(a), swizzled(b)])
    _, found = run(kernel, 1, 128, tiles, np.zeros((4, 32, 2, 4), np.float32), shared=10240)
    return found


@pytest.mark.parametrize("is_b_by_rows", [False, True])
def test_wgmma(is_b_by_rows, rng):
    a, b = (rng.normal(size=(rows, 64)).astype(np.float16) for rows in (64, 16))
    product = a[:, 48:].astype(float) @ (b[:, :16] if is_b_by_rows else b[:, :16].T)
    # Each warp has 16 rows, and holds each eight columns of them as `mma` does.
    expected = np.stack([fragments(half.reshape(4, 16, 8), C_LAYOUT) for half in np.hsplit(product, 2)], axis=2)
    np.testing.assert_allclose(multiply_tiles(a, b, is_b_by_rows), expected, rtol=1e-7)


def test_wgmma_needs_a_fence_and_an_aligned_tile():
    a, b = np.ones((64, 64), np.float16), np.ones((16, 64), np.float16)
    with pytest.raises(RaceError, match=r"no fence\.proxy\.async"):
        multiply_tiles(a, b, False, fence="")
    with pytest.raises(PtxError, match="aligned to 1,024"):
        multiply_tiles(a, b, False, alignment=16)
