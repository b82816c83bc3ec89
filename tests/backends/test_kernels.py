"""Row programs, products and attention at the edges of their tiles, on any strides, at each vector width."""

import itertools
import tracemalloc

import llvmlite.binding as llvm
import numpy as np
import pytest
import reference
from layouts import assert_matches, at_each_width

import nkern as nk
from nkern import kernels
from nkern.arrays import memory
from nkern.backends.cpu import kernel_batch
from nkern.backends.cpu.compiler import assembly, compile_module
from nkern.backends.cpu.matmul import MatmulKernel
from nkern.backends.cpu.target import BLOCKS, Target
from nkern.backends.cpu.tiles import BY_ROWS, Operand

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def stridings(x):
    """The same values in row-major, column-major, gapped and reversed memory."""
    gapped = np.repeat(x, 2, -1)[..., ::2]
    return [x, np.swapaxes(np.swapaxes(x, -1, -2).copy(), -1, -2), gapped[..., ::-1, :].copy()[..., ::-1, :], gapped]


@at_each_width(["float16", "float32", "float64"])
def test_row_and_column_programs(dtype, width, rng):
    for shape in [(3, 2), (2, 7), (5, 16), (3, 63), (2, 65), (70, 1100), (3, 4, 131)]:
        x, weight = rng.normal(size=shape).astype(dtype), rng.normal(size=shape[-1]).astype(dtype)
        for view in stridings(x):
            assert_matches(kernels.softmax(view), reference.softmax(x.astype(float)).astype(dtype))
        expected = reference.layer_norm(x.astype(float), weight.astype(float), weight.astype(float))
        assert_matches(kernels.layer_norm(x, weight, weight), expected.astype(dtype))


def test_reductions_keep_special_values(width, rng):
    for length, axis, special in itertools.product([3, 64, 77], [0, 1], [np.nan, np.inf, -np.inf]):
        x = rng.normal(size=(length, length)).astype(np.float32)
        x[np.arange(1, length), rng.permutation(length)[1:]] = special
        for name in ("sum", "max", "min", "argmax"):
            assert_matches(getattr(nk, name)(x, axis), getattr(np, name)(x, axis), note=name)
        assert_matches(nk.sum(x.astype(float), axis), x.astype(float).sum(axis))


@pytest.mark.parametrize("dtype", [nk.float32, nk.float64])
@pytest.mark.large
def test_sums_are_accurate_at_any_length(dtype, target):
    tenth = np.broadcast_to(dtype.type(0.1), (2**23,)).copy()
    for x, axis in [
        (tenth, 0),
        (tenth.reshape(-1, 4), 0),
        (tenth.reshape(2, -1), 1),
        (tenth.reshape(-1, 2, 2), (0, 2)),
    ]:
        total = nk.sum(x, axis).numpy()
        np.testing.assert_allclose(total, float(tenth[0]) * (x.size // total.size), 4 * np.finfo(dtype).eps)
    assert float(nk.sum(nk.ones(2**25, nk.float32))) == 2**25


@pytest.mark.cpu
def test_indices_are_64_bits():
    count = 2**31 + 4
    assert int(nk.jit(lambda: nk.max(nk.arange(count)))()) == count - 1
    # Untouched pages cost nothing.
    far = np.zeros(2**32 + 8, np.uint8)
    far[[2**31, 2**32]] = 5, 7
    x = nk.asarray(far, copy=False)
    assert int(nk.sum(nk.broadcast_to(x[:: 2**31], (2**14, 3)))) == 12 * 2**14
    assert nk.take(x, np.full(2**14, 2**32)).numpy().min() == 7


@at_each_width(["float32", "float64", "bfloat16"])
def test_products(dtype, width, rng):
    dtype = getattr(nk, dtype)
    sizes = [
        (1, 1, 1),
        (1, 77, 130),
        (6, 4100, 9),
        (7, 3, 7),
        (16, 300, 530),
        (17, 3, 7),
        (19, 385, 65),
        (50, 800, 1),
        (51, 300, 11),
        (100, 40, 1030),
        (1550, 9, 17),
        (35, 9001, 50),
        (17, 8200, 256),
    ]
    for m, k, n in sizes:
        a, b = (rng.normal(0, k**-0.25, shape).astype(dtype) for shape in [(m, k), (k, n)])
        expected = (a.astype(float) @ b.astype(float)).astype(dtype)
        pairs = (
            zip(stridings(a), stridings(b), strict=True)
            if dtype == nk.float32
            else [(a, b), [stridings(x)[1] for x in (a, b)]]
        )
        for left, right in pairs:
            assert_matches(kernels.matmul(left, right), expected, note=f"{m} x {k} x {n}")


def test_bfloat16_products_use_nothing_beside_their_operands(compiled, rng):
    """Small integers make every sum exact. NaN lies around each operand, and in scratch memory from the call before."""

    def surrounded(x, is_turned):
        x = x.T if is_turned else x
        inner = np.pad(x, 3, constant_values=np.nan).astype(nk.bfloat16)[3:-3, 3:-3]
        return inner.T if is_turned else inner

    sizes = [(5, 1, 5), (32, 32, 32), (64, 288, 128), (65, 4161, 33), (16, 512, 96), (40, 2112, 300), (1570, 34, 129)]
    for m, k, n in [*sizes, *rng.integers(5, 100, (8, 3))]:
        a, b = rng.integers(-1, 2, (m, k)).astype(float), rng.integers(-1, 2, (k, n)).astype(float)
        a[-1, -1], b[0, 0] = np.inf, np.nan
        for turns in itertools.product([False, True], repeat=2):
            left, right = map(surrounded, (a, b), turns)
            for step in (1, -1):
                kernels.matmul(*(np.full(shape, np.nan, nk.bfloat16) for shape in [(64, 256), (256, 160)]))
                found = kernels.matmul(left[::step], right)
                np.testing.assert_array_equal(found.astype(float), (a[::step] @ b).astype(nk.bfloat16).astype(float))


def test_the_tile_for_amx_compiles_on_any_x86_host():
    if not llvm.get_process_triple().startswith("x86_64"):
        pytest.skip("it names an instruction")
    target = Target(llvm.get_process_triple(), "sapphirerapids", "", BLOCKS["avx512"])
    a, b = (Operand(np.dtype(nk.bfloat16), BY_ROWS, axis) for axis in (1, 0))
    assert assembly(MatmulKernel(a, b, uses_amx=True).emit(target), target).count("tdpbf16ps") == 4


def test_stacked_products_and_epilogues(compiled, rng):
    layer = kernels.fuse(lambda a, b, bias, skip: nk.nn.gelu(a @ b + bias).astype(nk.float64) + skip)
    for left, right in [
        ((2, 3, 9, 500), (500, 70)),
        ((2, 7, 500), (500, 70)),
        ((3, 20, 8200), (3, 8200, 21)),
        ((2, 20, 30), (2, 30, 300)),
        ((3, 1, 19, 20), (2, 20, 5)),
        ((9, 20), (4, 20, 33)),
        ((5, 1, 8), (5, 8, 1)),
    ]:
        a, b = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in (left, right))
        product = a.astype(float) @ b
        bias, skip = rng.normal(size=product.shape[-1]).astype(np.float32), rng.normal(size=product.shape[::-1]).T
        assert len(layer.explain(a, b, bias, skip).steps) == 1
        assert_matches(layer(a, b, bias, skip), reference.gelu(product + bias) + skip, 2e-5)


def test_products_keep_special_values_and_integers(target):
    a, b = np.ones((20, 30), np.float32), np.ones((30, 20), np.float32)
    a[3, 29], b[29, 5], b[0, 19] = np.inf, 0, np.nan
    for rows in (4, 20):
        assert_matches(kernels.matmul(a[:rows], b), a[:rows] @ b)
    for x in (np.arange(12, dtype=np.int8).reshape(3, 4) * 9, np.eye(3, 4, dtype=bool)):
        assert_matches(kernels.matmul(x, x.T), x @ x.T)


@at_each_width(["float32", "float64", "float16"])
def test_attention(dtype, width, rng):
    for length, keys, depth, out in [(1, 1, 2, 2), (1, 600, 64, 64), (5, 3, 7, 3), (13, 270, 20, 70), (400, 400, 8, 8)]:
        shapes = [(2, 4, length, depth), (2, 2, keys, depth), (2, 2, keys, out)]
        q, k, v = (rng.normal(size=shape).astype(dtype) for shape in shapes)
        wide = [x.astype(float) for x in (q, k, v)]
        masks = [None, rng.random((2, 1, length, keys)) < 0.3]
        if dtype == "float32":
            masks += [
                np.where(masks[1][0, 0], -np.inf, rng.normal(size=(length, keys))).astype(dtype),
                masks[1][..., :1],
            ]
        for causal, mask in itertools.product([False, True], masks):
            expected = reference.attention(*wide, causal, mask).astype(dtype)
            assert_matches(kernels.attention(q, k, v, causal, mask), expected, note=f"{shapes} {causal}")


def test_attention_on_any_strides_and_special_values(target, rng):
    q, k, v = rng.normal(size=(3, 1, 2, 20, 12)).astype(np.float32)
    expected = reference.attention(q, k, v, scale=30.0)
    for operands in zip(*map(stridings, (q, k, v)), strict=True):
        assert_matches(kernels.attention(*operands, scale=30.0), expected, 1e-3)
    cache = np.concatenate([v, np.full_like(v, np.nan)], 2)
    for mask in (np.arange(40) < 20, np.where(np.arange(40) < 20, 0, -np.inf)):
        assert_matches(kernels.attention(q, cache, cache, mask=mask), reference.attention(q, v, v).astype("f"))
    q[0, 0, 3, 0] = np.nan
    assert np.isnan(kernels.attention(q, k, v)).any(-1).nonzero()[2].tolist() == [3]
    assert not kernels.attention(q, k, v, mask=np.zeros(20, bool)).any()
    assert kernels.attention(q, k[:, :, :0], v[:, :, :0]).tolist() == np.zeros_like(q).tolist()


@pytest.mark.cpu
def test_attention_never_holds_the_scores(target):
    q = np.ones((1, 1, 4096, 8), np.float32)
    kernels.attention(q[:, :, :64], q, q)
    memory.pool.shrink(0)
    tracemalloc.start()
    kernels.attention(q, q, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 * 4 / 4


@pytest.mark.parametrize(
    "triple, cpu, name, evidence",
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "avx512", "%zmm"),
        ("aarch64-unknown-linux-gnu", "generic", "portable", ".4s"),
    ],
)
@pytest.mark.cpu
@pytest.mark.long
def test_kernels_compile_for_other_processors(triple, cpu, name, evidence):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target, x = Target(triple, cpu, "", BLOCKS[name]), np.ones((1, 2, 32, 32), np.float16)
    steps = kernels.fuse(lambda x: nk.nn.softmax(nk.nn.gelu(nk.nn.attention(x, x, x) @ x), 2)).explain(x).steps
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
    for description in (x for step in steps for x in kernel_batch.prepare(step, target, 1)[0].descriptions):
        module = description.emit(target)
        assert evidence in machine.emit_assembly(llvm.parse_assembly(str(module)))
        assert triple != llvm.get_process_triple() or compile_module(module, target)
