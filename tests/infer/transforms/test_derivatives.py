"""Every differentiable function beside finite differences, on awkward layouts, eager and under jit."""

import zlib

import numpy as np
import pytest
from layouts import assert_matches, every_sbp, placements, scattered

import nkern as nk
from nkern.infer.ir.op import Op
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.primitives.configs import OPS
from nkern.infer.primitives.elementwise import ScalarFunction

pytestmark = pytest.mark.ranks

IDS = np.array([[1, 4, 1], [0, 4, 2]])
MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]], bool)


def assigned(x, y):
    x = x * 2
    x[1:, ::2] = y
    x[0] *= x[1]
    return x


def each(names, *shapes, module=nk):
    return {name: (getattr(module, name), *shapes) for name in names.split()}


# A function, and the shapes of its arguments, whose elements are from 0.25 to 2 in size. A list marks positive ones.
CASES = {
    **each("negative abs exp expm1 tanh erf sin cos square reciprocal floor sign", (5,)),
    **each("sqrt log log1p", [5]),
    **each("add subtract multiply divide remainder maximum minimum", (3, 1, 2), (4, 2)),
    **each("sum prod mean var std max min", (3, 4)),
    **each("softmax log_softmax logsumexp gelu relu silu sigmoid", (3, 4), module=nk.nn),
    "pow": (nk.pow, [3, 2], (2,)),
    "scalars": (lambda x: (2 - x / 3) ** 3 * 0.5 + 2.0**x + x**0, (5,)),
    "where": (lambda x, y: nk.where(x > 0, x * x, y) + nk.clip(x, -1, 1), (3, 2), (2,)),
    "reduce an axis": (lambda x: nk.max(x, axis=0) * nk.prod(x, axis=0) + nk.var(x, axis=(0, 2))[:, None], (2, 3, 2)),
    "matmul": (nk.matmul, (2, 3, 4), (4, 2)),
    "stacked matmul": (nk.matmul, (2, 1, 3, 2), (3, 2, 2)),
    "vectors": (lambda a, b: a @ b @ a + nk.vecdot(a, a) + nk.tensordot(b, b), (3,), (3, 3)),
    "movement": (lambda x: nk.broadcast_to(nk.permute_dims(x, (2, 0, 1)).reshape(4, 3), (2, 4, 3)), (3, 2, 2)),
    "slices": (lambda x: x[::-2, 1:] * x[1, None, :2], (5, 3)),
    "concat": (lambda x, y: nk.concat([x, y, x[:0], x]), (2, 3), (1, 3)),
    "assignment": (assigned, (3, 4), (2,)),
    "take": (lambda x: x[:, IDS - 2], (2, 5)),
    "take_along_axis": (
        lambda x: nk.take_along_axis(x, IDS, axis=1) * nk.take_along_axis(x, IDS[:, :1], axis=1),
        (2, 5),
    ),
    "boxing": (
        lambda x: (
            x.to(sbp=nk.P).to(sbp=[nk.S(1)] * x.placement.ndim).to(placement=nk.Placement("cpu", [0])).to(x.placement)
            * x
        ),
        (3, 2),
    ),
    "embedding": (lambda table: nk.nn.embedding(IDS, table), (5, 2)),
    "tanh gelu": (lambda x: nk.nn.gelu(x, "tanh"), (5,)),
    "layer_norm": (nk.nn.layer_norm, (2, 2, 3), (3,), (3,), []),
    "rms_norm": (nk.nn.rms_norm, (3, 4), (4,)),
    "cross_entropy": (lambda x: nk.nn.cross_entropy(x, IDS, ignore_index=2), (2, 3, 5)),
    "attention": (lambda q, k, v: nk.nn.attention(q, k, v, True), (1, 4, 2, 2), (1, 2, 3, 2), (1, 2, 3, 1)),
    "rotary": (lambda x: nk.nn.rotary(x, 2, 9), (2, 3, 4)),
    "masked attention": (lambda q, k: nk.nn.attention(q, k, k, mask=MASK), (2, 1, 3, 1), (1, 1, 4, 1)),
    "biased attention": (lambda q, b, s: nk.nn.attention(q, q, q, False, b, s), (1, 2, 2, 2), (2, 2), ()),
}


def test_every_primitive_has_a_rule():
    without = {name for name, op in OPS.items() if op.gradient is Op.gradient and op.gradients is Op.gradients}
    # The first two are steps of composites, which bring their own. A loop's gradient is a transform of its body.
    assert {name for name in without if OPS[name].arity != 0} == {"each", "call_each", "loop", "result"}
    functions = [op for op in SCALAR_OPS.values() if isinstance(op, ScalarFunction) and "f" in op.kinds]
    floats = [op for op in functions if op.result_type(nk.float32) != nk.bool]
    # These only ever see random bits.
    assert {op.name for op in floats if len(op.gradients) != op.arity} == {"portable_log", "normal_tail"}


def slope(f, arrays, directions, step=1e-6):
    """Return the derivative along some directions, from two values."""
    ends = [[nk.asarray(x + side * d) for x, d in zip(arrays, directions, strict=True)] for side in (step, -step)]
    return (float(f(*ends[0])) - float(f(*ends[1]))) / (2 * step)


@pytest.mark.ranks(3, 1, 1, 4, 1, 2)
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name, setting):
    setting("NKERN_TARGET", "numpy")
    rng, (function, *shapes) = np.random.default_rng(zlib.crc32(name.encode())), CASES[name]
    arrays = [rng.uniform(0.25, 2, s) * (1 if isinstance(s, list) else rng.choice([-1, 1], s)) for s in shapes]
    arrays = [np.asarray(x) for x in arrays]
    weights, everything = rng.normal(size=function(*map(nk.asarray, arrays)).shape), range(len(arrays))

    def first(*xs):
        return nk.sum(nk.sin(function(*xs)) * weights)

    def second(*xs):
        return sum(nk.sum(nk.sin(g)) for g in nk.grad(first, everything)(*xs))

    for f in (first, second):
        expected = [g.numpy() for g in nk.grad(f, everything)(*map(nk.asarray, arrays))]
        for index in everything:
            directions = [rng.normal(size=x.shape) * (at == index) for at, x in enumerate(arrays)]
            found = np.sum(expected[index] * directions[index])
            np.testing.assert_allclose(found, slope(nk.jit(f), arrays, directions), 2e-5, 1e-6, err_msg=f.__name__)
        for wrap in (nk.jit, nk.recompute, lambda f: nk.jit(nk.recompute(f)))[: 3 if f is first else 1]:
            placement = placements()[rng.integers(len(placements()))]
            layouts = [every_sbp(placement, x.ndim) for x in arrays]
            xs = [
                scattered(x, placement, sbps[rng.integers(len(sbps))], rng)
                for x, sbps in zip(arrays, layouts, strict=True)
            ]
            for x, g, wanted in zip(xs, nk.grad(wrap(f), everything)(*xs), expected, strict=True):
                assert g.spec is x.spec.resolved()
                assert_matches(g, wanted, 1e-8, f"{f.__name__} of {xs}")
