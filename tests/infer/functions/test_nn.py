"""`nk.nn` on every layout, and `kernels` on plain arrays, beside float64 references."""

import numpy as np
import pytest
import reference
from layouts import assert_matches, every_sbp, long, placements, quarters, scattered

import nkern as nk
from nkern import kernels


def cases(rng, dtype):
    x, weight = quarters(rng, (3, 5, 7), dtype), quarters(rng, 7, dtype)
    targets = np.where(rng.random((3, 5)) < 0.3, -100, rng.integers(0, 7, (3, 5)))
    q, k, v = (quarters(rng, shape, dtype) for shape in [(2, 6, 4, 3), (2, 3, 5, 3), (2, 3, 5, 2)])
    return [
        *((name, [x], {"axis": axis}) for name in ("softmax", "log_softmax", "logsumexp") for axis in (-1, 1)),
        *((name, [x], {}) for name in ("layer_norm", "rms_norm", "gelu", "relu", "silu", "sigmoid")),
        ("gelu", [x], {"approximate": "tanh"}),
        ("layer_norm", [x, weight, weight[::-1]], {"eps": 0.25}),
        ("rms_norm", [x, weight], {"eps": 0.25}),
        *(("cross_entropy", [x, targets], {"reduction": name}) for name in ("mean", "sum", "none")),
        ("attention", [q, k, v], {"causal": True}),
        ("attention", [q, k, v], {"mask": rng.random((6, 4, 5)) < 0.5, "scale": 0.3}),
        ("rotary", [v], {"positions": 1000, "base": 50}),
        ("rotary", [q.swapaxes(2, 3), rng.integers(0, 99, (2, 3))], {"frequencies": np.array([1, 0.3])}),
        ("embedding", [abs(targets) % 5, x[0]], {}),
    ]


def expected(name, operands, options, dtype):
    wide = [x if x.dtype.kind == "i" else x.astype(float) for x in operands]
    function = (lambda ids, table: table[ids]) if name == "embedding" else getattr(reference, name)
    return np.asarray(function(*wide, **options)).astype(dtype)


@pytest.mark.ranks
def test_functions_on_every_layout(target, rng):
    for placement in placements()[:: 2 if target == "numpy" else 3]:
        for name, operands, options in cases(rng, np.float32):
            for sbp in every_sbp(placement, operands[0].ndim)[:: placement.ndim**2]:
                layouts = [
                    sbp,
                    *(rng.permutation(np.array(every_sbp(placement, x.ndim)))[0].tolist() for x in operands[1:]),
                ]
                tensors = [
                    scattered(x, placement, tuple(layout), rng) for x, layout in zip(operands, layouts, strict=True)
                ]
                found = getattr(nk.nn, name)(*tensors, **options)
                assert_matches(found, expected(name, operands, options, np.float32), note=f"{name} {layouts}")


@pytest.mark.parametrize("dtype", ["bfloat16", *long("float16", "float64")])
def test_kernels_in_every_float(dtype, target, rng):
    dtype = getattr(nk, dtype)
    for name, operands, options in cases(rng, dtype):
        wanted = expected(name, operands, options, dtype)
        out = np.empty_like(wanted)
        assert getattr(kernels, name)(*operands, **options, out=out) is out
        assert_matches(out, wanted, note=name)


@pytest.mark.ranks
def test_hard_values(target):
    def split(values, dtype=nk.float32):
        return nk.asarray(values, dtype, sbp=nk.S(0))

    inf = np.inf
    assert_matches(nk.nn.softmax(split([-inf, -inf, 0, 0])), np.float32([0, 0, 0.5, 0.5]))
    assert_matches(nk.nn.logsumexp(split([[-inf, -inf], [inf, 1], [1000, 1000]])), np.float32([-inf, inf, 1000.6931]))
    assert_matches(nk.nn.layer_norm(split([9999, 10001, 9999, 10001])), np.float32([-1, 1, -1, 1]))
    assert float(nk.var(split([9999, 10001, 9999, 10001]))) == 1
    assert_matches(nk.nn.sigmoid(split([-inf, -200, 200, inf, np.nan])), np.float32([0, 0, 1, 1, np.nan]))
    assert_matches(nk.nn.gelu(split([-1e30, 1e30, inf]), "tanh"), np.float32([0, 1e30, inf]))
    logits = split([[0, -inf]] * 3 + [[np.nan, 0]])
    assert float(nk.nn.cross_entropy(logits, split([0, 0, 0, -100], int))) == 0
    assert np.isnan(float(nk.nn.cross_entropy(logits, split([-100] * 4, int))))


def test_norms_take_several_trailing_axes(target, rng):
    x, weight = rng.normal(size=(3, 4, 5)), rng.normal(size=(4, 5))
    wanted = reference.layer_norm(x.reshape(3, 20), weight.ravel()).reshape(x.shape)
    assert_matches(kernels.layer_norm(x, weight), wanted)
    assert_matches(kernels.layer_norm(np.asfortranarray(x), weight), wanted)


def test_out_may_overlap_or_be_strided(target, rng):
    memory = rng.normal(size=(41, 40))
    for x, out in [(memory, memory), (memory[:-1], memory[1:]), (memory[:40], memory[:40].T)]:
        wanted = reference.softmax(x)
        assert_matches(kernels.softmax(x, out=out), wanted)
    a = np.array([1, 2])
    assert kernels.fuse(lambda x: x + 6)(a, out=a).tolist() == [7, 8]


@pytest.mark.parametrize(
    "out",
    [np.zeros((3, 2)), np.zeros((2, 3), "f"), [[0.0] * 3] * 2, np.broadcast_to(0.0, (2, 3)), np.zeros((2, 3), ">f8")],
)
@pytest.mark.cpu
def test_an_unsuitable_out_is_refused_untouched(out):
    with pytest.raises(nk.ArgumentError, match="softmax: out is"):
        kernels.softmax(np.ones((2, 3)), out=out)
    assert not np.any(out)


@pytest.mark.cpu
def test_assignments_that_could_be_lost_are_refused():
    @kernels.fuse
    def mark(a, b):
        a[0], b[1] = 1, 2
        return np.zeros(2)

    array = np.zeros(4)
    for arguments in [(array[:3], array[1:]), (array, np.zeros(2, ">f8")), (array, np.broadcast_to(0.0, 2))]:
        with pytest.raises(nk.ArgumentError, match="assigns into"):
            mark(*arguments)
    mark(array[::2], array[1::2])[:] = 5
    assert (array.tolist(), mark(array, array).tolist()) == ([1, 0, 0, 2], [0, 0])


@pytest.mark.cpu
def test_fuse_takes_trees_and_numbers_and_returns_arrays_of_their_own(target):
    @kernels.fuse
    def step(state, rate):
        state["x"] -= rate * nk.arange(3)
        return {"same": state["x"], "again": state["x"], "input": state["y"].T, "rate": rate / 2, "ones": nk.ones(2)}

    state = {"x": np.ones(3), "y": np.ones((2, 2), ">f4")}
    result = step(state, 0.5)
    assert state["x"].tolist() == result["same"].tolist() == [1, 0.5, 0]
    assert result.pop("rate") == 0.25
    arrays = [*state.values(), *result.values()]
    assert all(type(x) is np.ndarray and x.flags.writeable for x in arrays)
    assert not any(np.shares_memory(x, y) for index, x in enumerate(arrays) for y in arrays[:index])
    with pytest.raises(TypeError, match="plain arrays"):
        kernels.relu(nk.ones(2))
