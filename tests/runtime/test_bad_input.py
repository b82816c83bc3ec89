"""Mistakes raise an error of ours that is also NumPy's, name their cause, and lose nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nkern as nk
from nkern import S

pytestmark = pytest.mark.ranks


def assign(x, key, value):
    x[key] = value


def add_in_place(x, value):
    x += value


MISTAKES = [
    (lambda x: x + np.ones(5), ValueError, "do not broadcast"),
    (lambda x: x @ x, ValueError, "cannot be multiplied"),
    (lambda x: x @ 2, ValueError, "at least one axis"),
    (lambda x: x.reshape(5, -1), ValueError, "12 elements"),
    (lambda x: x.reshape(-2, -6), ValueError, "negative"),
    (lambda x: x.transpose(0, 0), ValueError, "twice"),
    (lambda x: x.transpose(0), ValueError, "permutation"),
    (lambda x: x.sum(2), np.exceptions.AxisError, "out of range"),
    (lambda x: x.sum(1.5), TypeError, "must be an integer"),
    (lambda x: x.sum({}), TypeError, "option"),
    (lambda x: nk.max(x[:0], 0), ValueError, "empty axis"),
    (lambda x: nk.var(x, correction="one"), TypeError, "correction"),
    (lambda x: nk.concat([x, x.T]), ValueError, "cannot be joined"),
    (lambda x: nk.concat([]), ValueError, "nothing to join"),
    (lambda x: nk.concat([x, None]), TypeError, "NoneType"),
    (lambda x: nk.exp(None), TypeError, "NoneType"),
    (lambda x: nk.add(x, "one"), TypeError, "not supported"),
    (lambda x: (x * 1j).astype(nk.float32), TypeError, "imaginary part"),
    (lambda x: x / 2 & 1, TypeError, "not defined for float64"),
    (lambda x: x.astype("float33"), TypeError, "not a dtype"),
    (lambda x: x + 2**70, OverflowError, "does not fit"),
    (lambda x: x**-1, ValueError, "negative power"),
    (lambda x: x**-7, ValueError, "negative power"),
    (lambda x: x[4], IndexError, "out of range"),
    (lambda x: x[0, 0, 0], IndexError, "3 entries"),
    (lambda x: x[1.5], IndexError, "not an index"),
    (lambda x: x[::0], ValueError, "zero"),
    (nk.jit(lambda x: x[x > 0]), TypeError, "nk.where"),
    (lambda x: assign(x, 0, np.ones(4)), ValueError, "broadcast"),
    (lambda x: assign(x, 0, np.ones((2, 3))), ValueError, "does not fit"),
    (lambda x: assign(x, 0, np.nan), OverflowError, "does not fit"),
    (lambda x: add_in_place(x, 0.5), TypeError, "does not fit"),
    (lambda x: add_in_place(x, np.ones((2, 4, 3), int)), ValueError, "does not fit"),
    (lambda x: float(x), TypeError, "not one number"),
    (lambda x: bool(x), ValueError, "not one number"),
    (lambda x: x.to(sbp=S(2)), ValueError, "does not have"),
    (lambda x: x.to(sbp=(S(0), S(1))), ValueError, "one entry for each"),
    (lambda x: x.to(sbp="S0"), ValueError, "not an SBP"),
    (lambda x: x.to(placement=S(0)), ValueError, "not a placement"),
    (lambda x: x.to(nk.Placement("cpu", [99])), ValueError, "mpiexec -n 100"),
    (lambda x: x + nk.ones(3, placement=nk.Placement("cpu", [[0]]), sbp=(S(0), S(0))), ValueError, ".to("),
    (lambda x: nk.zeros((2**40, 2**40)), ValueError, "too large"),
    (lambda x: nk.zeros(2**55), MemoryError, "could not allocate"),
    (lambda x: nk.asarray([[1], [2, 3]]), ValueError, "not an array"),
    (lambda x: nk.asarray([300], nk.int8), OverflowError, "300"),
    (lambda x: nk.asarray([1], copy=False), ValueError, "needs a copy"),
    (lambda x: nk.asarray(np.ma.array([1])), TypeError, "mask"),
    (lambda x: nk.arange(0, 1, 0), ValueError, "no finite range"),
    (lambda x: nk.nn.softmax(x), TypeError, "floating-point"),
    (lambda x: nk.nn.gelu(x / 1, "fast"), ValueError, "tanh"),
    (lambda x: nk.nn.layer_norm(x / 1, np.ones(4)), ValueError, "trailing axes"),
    (lambda x: nk.nn.layer_norm(x / 1, eps=None), TypeError, "NoneType"),
    (lambda x: nk.nn.attention(x / 1, x / 1, x / 1), ValueError, "four axes"),
    (lambda x: nk.nn.attention(*[x[None, None] / 1] * 3, np.ones((4, 4), bool)), TypeError, "mask="),
    (lambda x: nk.nn.attention(*[x[None, None] / 1] * 3, scale=np.ones(2)), ValueError, "scale"),
    (lambda x: nk.nn.attention(*[x[None, None] / 1] * 3, mask=np.ones((1,) * 5)), ValueError, "the mask"),
    (lambda x: x[[[1], [1, 2]]], ValueError, "not an array"),
    (lambda x: nk.nn.embedding(x / 1, x), TypeError, "must be integers"),
    (lambda x: nk.nn.embedding(x, x, padding_idx=4), ValueError, "padding_idx"),
    (lambda x: nk.nn.cross_entropy(x / 1, x), ValueError, "last axis"),
    (lambda x: nk.jit(lambda x: x, static=(3,)), ValueError, "no parameter"),
    (lambda x: nk.jit(lambda x: x)(object()), TypeError, "static="),
]


@pytest.mark.parametrize("mistake, builtin, text", MISTAKES, ids=[text for *_, text in MISTAKES])
def test_mistakes(mistake, builtin, text):
    x = nk.ones((4, 3), int, sbp=S(0))
    with pytest.raises(nk.Error) as caught:
        mistake(x)
    assert isinstance(caught.value, builtin)
    assert text in str(caught.value)
    assert x.numpy().tolist() == [[1] * 3] * 4


def test_an_error_names_the_op_shapes_layouts_line_and_fix():
    with pytest.raises(nk.ShapeError) as caught:
        nk.ones((4, 3), sbp=S(0)) @ nk.ones((4, 5), sbp=S(1))
    lines = str(caught.value).splitlines()
    expected = ["matmul: ", "(4, 3) float64 S(0) on", "(4, 5) float64 S(1) on", "at test_bad_input.py:", "transpose"]
    assert all(text in line for text, line in zip(expected, lines, strict=True))


def test_pieces_that_do_not_fit_raise_on_every_rank():
    if nk.world_size() == 1:
        pytest.skip("one rank cannot disagree")
    odd = nk.rank() == 1
    for piece in (
        np.ones((2, 3 + odd)),
        np.ones(2, "f" if odd else "d"),
        np.ones((2,) * (1 + odd)),
        "text" if odd else [1],
    ):
        with pytest.raises(nk.Error, match="from_local"):
            nk.from_local(piece, sbp=S(0))
    assert nk.from_local([1], sbp=S(0)).shape == (nk.world_size(),)


@pytest.mark.parametrize("bad", [5, -1, 2**40, -(2**63)])
def test_an_index_out_of_range_raises_on_every_rank_by_the_next_read(bad, target):
    for ids_sbp, table_sbp in [(nk.B, nk.B), (S(0), nk.B), (nk.B, S(0)), (nk.B, S(1))]:
        ids, table = nk.asarray([0, 1, bad], sbp=ids_sbp), nk.ones((5, 3), sbp=table_sbp)
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of extent 5"):
            nk.nn.embedding(ids, table).numpy()
        with pytest.raises(IndexError, match="cross_entropy"):
            float(nk.nn.cross_entropy(table.T, ids))
        assert float(nk.sum(table)) == 15


def test_an_index_fault_in_another_thread_is_not_lost():
    with pytest.raises(IndexError), ThreadPoolExecutor(1) as pool:
        pool.submit(nk.take, nk.ones(3), nk.asarray([0, 9], sbp=S(0))).result().numpy()


def test_a_call_that_fails_on_an_index_leaves_its_arguments_whole(target):
    def write(cache, ids):
        cache[:] = nk.nn.embedding(ids, nk.ones((2, 3)))

    cache, out = nk.zeros((2, 3), sbp=S(0)), np.zeros((2, 3))
    for ids in ([0, 2], [2]):
        with pytest.raises(IndexError):
            nk.jit(write)(cache, np.array(ids))
    with pytest.raises(IndexError):
        nk.kernels.embedding(np.array([0, 2]), np.ones((2, 3)), out=out)
    assert not cache.numpy().any() and not out.any()
