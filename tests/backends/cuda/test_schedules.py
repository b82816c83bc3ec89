"""Each schedule of a row program gives NumPy's results, whatever the lengths, strides and alignment of its operands."""

import numpy as np
import pytest
import reference
from layouts import LONG, assert_matches

import nkern as nk
from nkern import kernels, nn
from nkern.backends.cuda.generator import fitting

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy")]

DTYPES = [nk.float32, nk.bfloat16, nk.float64, nk.float16]
# Around each size at which another group of threads takes a row, or its loads change.
LENGTHS = [1, 3, 8, 9, 64, 68, 127, 129, 1001, 1024, 1031, 5000, 8199, 20001]


def by_turns(values):
    """Give each value with each dtype. The short run takes one of those."""
    for turn, value in enumerate(values):
        for at, dtype in enumerate(DTYPES):
            marks = () if turn % len(DTYPES) == at else pytest.mark.long
            yield pytest.param(value, dtype, marks=marks, id=f"{value}-{dtype}")


def within_nans(cupy, x, before=0, between=0):
    """Return a copy on the GPU that begins so many elements into its memory, with so many NaNs after each row."""
    *lead, length = x.shape
    room = np.full(before + int(np.prod(lead)) * (length + between), np.nan, x.dtype)
    room[before:].reshape(*lead, -1)[..., :length] = x
    return cupy.asarray(room)[before:].reshape(*lead, -1)[..., :length]


def centred(x, weight):
    return nn.softmax(x * weight) - nk.mean(x, axis=-1, keepdims=True), nk.argmax(x, axis=-1)


@pytest.mark.parametrize("length, dtype", list(by_turns(LENGTHS)))
def test_rows_of_any_length_and_alignment(length, dtype, cupy, rng):
    x = rng.normal(size=(3 if length > 2000 else 37, length)).astype(dtype)
    weight = rng.normal(size=length).astype(dtype)
    wide = x.astype(float)
    expected = reference.softmax((x * weight).astype(float)) - wide.mean(-1, keepdims=True)
    for before, between in [(0, 0), (1, 0), (0, -length % 8), (3, 5)] if LONG else [(0, 0), (3, 5)]:
        found, largest = kernels.fuse(centred)(within_nans(cupy, x, before, between), cupy.asarray(weight))
        assert_matches(found.get(), expected.astype(dtype))
        assert_matches(largest.get(), wide.argmax(-1))


@pytest.mark.parametrize("length, dtype", [(17001, nk.bfloat16), (9000, nk.float32)])
def test_a_long_rows_maximum_and_sum_of_exponentials_take_one_pass(length, dtype, cupy, rng):
    def spread(x, bias):
        scores = x.astype(nk.float32) + bias
        largest = nk.max(scores, axis=-1, keepdims=True)
        return nk.log(nk.sum(nk.exp(scores - largest), axis=-1, keepdims=True)) + largest

    x, bias = rng.normal(size=(8, length)) * 3 - 200, rng.normal(size=length).astype(np.float32)
    x[1] += np.linspace(0, 400, length)
    x[2, :-1] = x[3] = -np.inf
    x[4, -1], x[5, 0], x[6, 0] = np.inf, np.nan, 50
    x, fused = x.astype(dtype), kernels.fuse(spread)
    scores = (x.astype(np.float32) + bias).astype(float)
    with np.errstate(invalid="ignore"):
        largest = scores.max(-1, keepdims=True)
        expected = np.log(np.exp(scores - largest).sum(-1, keepdims=True)) + largest
    for before in (0, 3):
        there = within_nans(cupy, x, before, before)
        assert fused.source(there, bias, form="numba").count("for first in steps") == 1
        np.testing.assert_allclose(fused(there, cupy.asarray(bias)).get(), expected, rtol=2e-7)


@pytest.mark.parametrize("shape", [(), (7, 3), (40, 40), (64,)], ids=str)
def test_an_operand_is_read_before_any_result_overwrites_it(shape, rng):
    def divided(a, b):
        shared = b.T * 2
        return shared, a / shared

    a, b = rng.normal(size=shape), rng.normal(size=shape[::-1])
    found = nk.jit(divided, donate=(0,))(nk.asarray(a, placement="cuda"), nk.asarray(b, placement="cuda"))
    for x, expected in zip(found, divided(a, b), strict=True):
        assert_matches(x, np.asarray(expected))


@pytest.mark.parametrize("length, dtype", list(by_turns([5, 130, 1001, 1004])))
def test_nothing_is_written_beyond_a_row(length, dtype, cupy, rng):
    x, bias = rng.normal(size=(9, length + 7)).astype(dtype), rng.normal(size=length).astype(dtype)

    def update(x, bias):
        x[1:, 3:-4] += bias
        x[:-1, 2:-5] /= nk.max(abs(x[:-1, 2:-5]), axis=1, keepdims=True)

    there = cupy.asarray(x)
    kernels.fuse(update)(there, cupy.asarray(bias))
    x[1:, 3:-4] += bias
    x[:-1, 2:-5] /= abs(x[:-1, 2:-5]).max(1, keepdims=True)
    assert there.get().tobytes() == x.tobytes()


@pytest.mark.parametrize("shape, dtype", list(by_turns([(16, 16), (33, 70), (31, 3, 65), (40, 2, 100)])))
def test_transposes(shape, dtype, cupy, rng):
    x, y = rng.normal(size=shape).astype(dtype), rng.normal(size=shape[::-1]).astype(dtype)
    mask = rng.random(shape) < 0.5
    mixed = kernels.fuse(lambda x, y, mask: nk.where(mask.T, x.T, y * 2))
    assert "elementwise_tiles" in mixed.source(x, y, mask, form="numba")
    assert_matches(mixed(*map(cupy.asarray, (x, y, mask))).get(), np.where(mask.T, x.T, y * 2).astype(dtype), 0)


@pytest.mark.parametrize("shape, dtype", list(by_turns([(70, 3), (45, 264), (2, 33, 130), (300, 40)])))
def test_columns(shape, dtype, cupy, rng):
    x, scale = rng.normal(size=shape).astype(dtype), rng.normal(size=shape[-1]).astype(dtype)
    f = kernels.fuse(lambda x, scale: (nn.softmax(x, -2) * scale, nk.sum(x, axis=-2) + scale))
    wide = x.astype(float)
    expected = reference.softmax(wide, -2) * scale.astype(float), wide.sum(-2) + scale.astype(float)
    for found, wanted in zip(f(within_nans(cupy, x, 0, 8), cupy.asarray(scale)), expected, strict=True):
        assert_matches(found.get(), wanted.astype(dtype), 0.1 if dtype.itemsize == 2 else None)


def test_a_check_sees_only_the_elements_of_a_row(cupy):
    """A ragged vector's other lanes hold zeros, which here would be out of range."""
    table, positions = np.arange(5.0), np.arange(301) % 5 + 7
    shifted = kernels.fuse(lambda table, positions: table[positions - 7])
    assert_matches(shifted(cupy.asarray(table), cupy.asarray(positions)).get(), table[positions - 7])
    positions[-1] = 12
    with pytest.raises(nk.IndexingError, match="5"):
        shifted(cupy.asarray(table), cupy.asarray(positions))


@pytest.mark.parametrize("dtype", [nk.bfloat16, nk.float16])
def test_quicker_instructions_do_not_show_in_a_half_type(dtype, cupy):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    for name, function, exact in [("exp", nk.exp, np.exp), ("divide", nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)))]:
        fused = kernels.fuse(function)
        assert f"approximate_{name}" in fused.source(x, form="numba")
        assert "approximate" not in fused.source(x.astype(np.float32), form="numba")
        with np.errstate(all="ignore"):
            expected = exact(x.astype(float)).astype(dtype)
        found = fused(cupy.asarray(x)).get()
        is_number = expected == expected
        assert ((found == found) == is_number).all()
        steps = abs(found.view(np.int16).astype(int) - expected.view(np.int16))[is_number]
        # Where exp(-x) overflows float32, sigmoid gives zero in place of a subnormal.
        assert steps[abs(expected[is_number].astype(float)) > 1e-38].max() <= 1


def test_a_rerun_gives_the_same_bits(cupy, rng):
    x = cupy.asarray(rng.normal(size=(3, 9001)).astype(np.float32))
    assert len({kernels.log_softmax(x).get().tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize(
    "f",
    [lambda x: x * 2 + 1, lambda x: x + x.mT, lambda x: x - x.max(-1, keepdims=True), lambda x: x.sum(-2)],
    ids=["elementwise", "tiles", "rows", "columns"],
)
def test_the_indices_of_arrays_that_are_too_large_for_32_bits(f, cupy, monkeypatch, rng):
    monkeypatch.setattr(fitting, "_WIDE_FROM", 0)
    x = rng.normal(size=(2, 131, 131))
    fused, there = kernels.fuse(f), within_nans(cupy, x, 3, 5)
    assert "first_item = int64(" in fused.source(there, form="numba")
    assert_matches(fused(there).get(), f(x))
