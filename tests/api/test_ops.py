"""Users' functions as ops: on every layout they give what the function gives for the whole."""

import gc
import weakref

import numba
import numpy as np
import pytest
from layouts import every_sbp, pieces, placements

import nkern as nk
from nkern import comm, kernels

pytestmark = pytest.mark.ranks


def laid_out(array, placement, sbp, rng):
    return nk.from_local(pieces(array, placement, sbp, rng)[nk.rank()], placement, sbp)


@nk.op("... m k, k n -> ... m n", reduction="sum", gradient=lambda g, a, b: (g @ b.T, (a.mT @ g).sum(0)))
def product(a, b):
    return a @ b


@nk.op("i j -> i j", halo={"i": (2, 1), "j": lambda reach: reach})
def blurred(x, reach, gain=1.0, *, offset, global_shape):
    padded, (i, j) = np.pad(x, [(2, 1), (reach, reach)], "edge"), np.indices(x.shape)
    return (
        gain * padded[:-3, : x.shape[1]] - padded[3:, 2 * reach :] + (i + offset[0]) * global_shape[1] + j + offset[1]
    )


@nk.op("n k -> n, k", reduction="max", dtype=lambda x: (x, x))
def largest(x):
    return x.max(1), x.max(0)


@nk.op("n -> bins", reduction="sum", dtype=nk.int64)
def counted(x, bins):
    return np.bincount(x, minlength=bins)


@nk.op("... n -> ... n", whole="n", gradient=lambda g, x, result: result * (g - (g * result).sum(-1, keepdims=True)))
def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.cpu
def test_every_layout_gives_the_whole_result(rng):
    a, b, ids = rng.normal(size=(2, 7, 5)), rng.normal(size=(5, 3)), rng.integers(0, 4, 9)
    for placement in placements()[::2]:
        for sbp in every_sbp(placement, 2, placement.ndim == 1):
            x = laid_out(a[0], placement, sbp, rng)
            found = [product(x, laid_out(b, placement, sbp[::-1], rng)), blurred(x, 2, 0.5), *largest(x), softmax(x)]
            whole = blurred.function(a[0], 2, 0.5, offset=(0, 0), global_shape=(7, 5))
            expected = [a[0] @ b, whole, *largest.function(a[0]), softmax.function(a[0])]
            for y, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(y.numpy(), wanted, atol=1e-12, err_msg=str(sbp))
    assert (counted(nk.asarray(ids, sbp=nk.S(0)), 6).numpy() == np.bincount(ids, minlength=6)).all()
    assert (kernels.fuse(lambda a: product(a + 1, b))(a) == (a + 1) @ b).all()


def test_only_edges_move_and_numbers_wait_for_run_time():
    spec = nk.infer.TensorSpec.create((4000, 100), nk.float32, nk.Placement("cpu", range(4)), nk.S(0))
    plan = nk.jit(lambda x: blurred(x, 1)).job(spec).plan(rank=1)
    assert [(step.kind, step.nbytes) for step in plan.collectives] == [("edges", 3 * 400)]
    seen = []
    scaled = nk.op("n -> n", host=True)(lambda x, by, mode="a": seen.append((by, mode)) or x * by)
    step = nk.jit(lambda x, by: scaled(x, 2 * by, "b"))
    assert [step(nk.ones(1), by).item() for by in (1, 2)] == [2, 4]
    assert seen == [(2, "b"), (4, "b")] and len(step._cache.programs) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("wrap", [lambda f: f, nk.jit, lambda f: nk.jit(f, auto=True)], ids=["eager", "jit", "auto"])
def test_gradients(wrap, rng):
    a, b = nk.asarray(rng.normal(size=(2, 7, 5)), sbp=nk.S(2)), nk.asarray(rng.normal(size=(5, 3)), sbp=nk.S(0))
    found = wrap(nk.grad(lambda a, b: nk.sum(softmax(product(a, b)) ** 2), (0, 1)))(a, b)
    expected = nk.grad(lambda a, b: nk.sum(nk.nn.softmax(a @ b) ** 2), (0, 1))(a, b)
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x.numpy(), y.numpy(), atol=1e-12)


@pytest.mark.cpu
def test_numba_functions():
    @nk.op("n -> n", halo={"n": 1})
    @numba.njit("void(f8[::1], f8[::1], UniTuple(i8, 1))")
    def differences(x, out, offset):
        for i in range(1, len(x)):
            out[i] += x[i] - x[i - 1] + offset[0] + i

    assert differences(nk.arange(5.0, sbp=nk.S(0)) ** 2).tolist() == [0, 2, 5, 8, 11]


def test_mistakes_are_named():
    x = nk.ones((4, 4), sbp=nk.S(1))
    for call, message in [
        (lambda: nk.op("(m,k),(k,n)->(m,n)"), "not a term"),
        (lambda: nk.op("n -> n", whole="k"), "no operand has the factor 'k'"),
        (lambda: nk.op("n ->", halo={"n": 1}), "each result must have it"),
        (lambda: nk.op("n, n -> n")(lambda x, out: x), "2 operands"),
        (lambda: nk.op("n -> n", host="y")(lambda x: x), "'y' is not the op's"),
        (lambda: nk.op("ij -> ij")(np.exp)(x), "does not fit 'ij'"),
        (lambda: product(x, x[1:]), "operand 1 has 3 for the factor 'k', which is 4"),
        (lambda: nk.op("n -> n")(lambda x, offset=1.0: x), "fills that in"),
        (lambda: nk.op("n ->", host=True)(lambda x: x.sum())(nk.ones(3, nk.uint8)), "returned uint64"),
        (lambda: product(x), "missing a required argument: 'b'"),
        (lambda: blurred(x, 1, np.ones(2)), "Give an array a term"),
        (lambda: nk.op("i _ -> i")(lambda x: x)(x), r"returned shape \(\d, 4\)"),
        (lambda: nk.op("... -> ...", host=True)(np.isnan)(x.to(sbp=nk.B)), "returned bool"),
        (lambda: nk.op("... -> ...")(lambda x: None)(x.to(sbp=nk.B)), "returned a NoneType"),
        (lambda: nk.grad(lambda x: nk.op("... -> ...", host=True)(np.exp)(x).sum())(x), "exp has no gradient"),
    ]:
        with pytest.raises(nk.Error, match=message):
            call()
    with pytest.raises(ValueError, match="read-only"):
        nk.op("... -> ...", host=True)(lambda x: x.fill(2))(nk.ones(2))
    with pytest.raises(np.linalg.LinAlgError):
        nk.op("n n -> n n", host=True)(lambda x: np.linalg.inv(x))(x)
    assert (x.numpy() == 1).all()


@pytest.mark.cpu
def test_map_shards(rng):
    a = rng.normal(size=(9, 2))
    x, y = (laid_out(a, nk.Placement("cpu"), (nk.S(0),), rng) for _ in range(2))

    def chosen(x, y, least, offset):
        return np.flatnonzero(x[:, 0] > least) + offset[0], (x * y).sum()

    positions, total = nk.map_shards(chosen, x, y, 0, sbp=[nk.S(0), nk.P])
    assert positions.tolist() == np.flatnonzero(a[:, 0] > 0).tolist() and np.isclose(total.item(), (a * a).sum())
    alone = nk.map_shards(np.repeat, x.to(nk.Placement("cpu", [0])), 2, 0)
    assert alone.shape == (18, 2) and alone.sbp == (nk.S(0),)
    with pytest.raises(ZeroDivisionError if nk.rank() == 0 else comm.CollectiveError, match="division"):
        nk.map_shards(lambda x: x * (1 / nk.rank()), x)


@pytest.mark.cuda
@pytest.mark.ranks(1)
def test_on_a_gpu(cupy):
    seen = []

    @nk.op("n, k -> n", halo={"n": (0, 1)}, host="table")
    def shifted(x, table, at, *, out):
        seen.append(list(map(type, (x, table, at))))
        out[...] = cupy.asarray(np.append(x.get()[1:], table[at]))

    x = nk.arange(7.0, placement="cuda", sbp=nk.S(0))
    assert shifted(x, nk.asarray([8.0, 9.0], placement="cuda"), 1).tolist() == [1, 2, 3, 4, 5, 6, 9]
    assert seen == [[cupy.ndarray, np.ndarray, int]]
    nk.testing.check_op(shifted, cupy.asarray(np.arange(7.0)), np.ones(2), 1)
    y = nk.op("n -> n", whole="n", host=True)(np.cumsum)(x)
    assert y.placement is x.placement and y.tolist()[-1] == 21


@pytest.mark.parametrize("how", ["eager", "grad", "jit"])
def test_what_an_op_captures_goes_with_it(how):
    references, x = [], nk.ones(4)

    def scaled(x):
        references.append(weakref.ref(scale := np.full(4, 3, np.float32)))
        return nk.op("n -> n", whole="n", gradient=lambda g, x: g * scale)(lambda block: block * scale)(x)

    call = {"eager": scaled, "grad": nk.grad(lambda x: scaled(x).sum()), "jit": lambda x: nk.jit(scaled)(x)}[how]
    assert call(x).tolist() == [3] * 4
    gc.collect()
    gc.collect()
    assert references[0]() is None
