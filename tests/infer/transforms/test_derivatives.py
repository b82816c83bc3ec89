"""Every differentiable function beside finite differences, on awkward layouts, eager and under jit."""

import zlib

import numpy as np
import pytest
from differentiable import CASES
from layouts import assert_matches, every_sbp, placements, scattered

import nkern as nk
from nkern.infer.ir.op import Op
from nkern.infer.ir.scalar import SCALAR_OPS
from nkern.infer.primitives.configs import OPS
from nkern.infer.primitives.elementwise import ScalarFunction

pytestmark = pytest.mark.ranks


def test_every_primitive_has_a_rule():
    without = {name for name, op in OPS.items() if op.gradient is Op.gradient and op.gradients is Op.gradients}
    # The first two are steps of composites, which bring their own. A loop's gradient is a transform of its body.
    expected = {"each", "call_each", "loop", "range", "while", "cond", "result"}
    assert {name for name in without if OPS[name].arity != 0} == expected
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
