"""Random nests of loops and branches, whose carries are updated, swapped, repeated and viewed, beside plain Python."""

import numpy as np
import pytest
from layouts import LONG, assert_matches
from plain_loops import PLAIN

import nkern as nk
from nkern import B, S

SIDE = 4


def statement(rng, depth, is_counted):
    """Return a function of a namespace, a counter and three square arrays, which gives three more."""
    kinds = ["row", "column", "element", "whole", "shuffle", "view", "constant"]
    kind = rng.choice(
        kinds + ["fori", "fori", "cond", "cond", "range", "while"][: 4 if is_counted else 6] * (depth > 0)
    )
    x, y, z = rng.integers(3, size=3).tolist()
    step, start, count = rng.integers(1, 4, size=3).tolist()
    is_common = bool(rng.integers(2))
    inner, other = (block(rng, depth - 1, is_counted) if kind not in kinds else None for _ in range(2))

    def run(xp, i, arrays):
        arrays = list(arrays)
        at = (step * i + start) % SIDE
        match kind:
            case "row":
                arrays[x][at] = arrays[y][at - 1] / 2 + arrays[z][:, at] / 3
            case "column":
                arrays[x][1:3, at] += arrays[y][at % 3 : at % 3 + 2, 0] / (i + 2)
            case "element":
                arrays[x][at, -at] = arrays[y].sum() / 20 - 0.1 * i
            case "whole":
                arrays[x] = xp.tanh(arrays[y] + arrays[z]) if is_common else arrays[y] @ arrays[z] / 9
            case "shuffle":
                arrays[x], arrays[y] = arrays[y], arrays[x]
            case "view":
                arrays[x] = (arrays[y].T if is_common else arrays[y][::-1] if step > 1 else arrays[y]).copy()
            case "constant":
                arrays[x] = xp.ones_like(arrays[x])
            case "fori":
                return xp.fori_loop(start, start + count, lambda j, c: inner(xp, i + j, c), arrays)
            case "range":
                return xp.fori_loop(0, at, lambda j, c: inner(xp, j, c), arrays)
            case "while":
                return xp.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, inner(xp, i, c[1])), (0, arrays))[1]
            case "cond":
                predicate = at < 2 if is_common else arrays[x].sum() > 0.123
                return xp.cond(predicate, lambda c: inner(xp, i, c), lambda c: other(xp, i, c), arrays)
        return arrays

    return run


def block(rng, depth, is_counted):
    statements = [statement(rng, depth, is_counted) for _ in range(rng.integers(0 if depth < 2 else 2, 4))]

    def run(xp, i, arrays):
        for each in statements:
            arrays = each(xp, i, arrays)
        return arrays

    return run


def program(seed, is_counted):
    rng = np.random.default_rng(seed)
    body, count = block(rng, 2, is_counted), int(rng.integers(2, 6))
    arrays = list(rng.normal(size=(3, SIDE, SIDE)))
    tensors = [nk.asarray(x, sbp=[B, S(0), S(1)][rng.integers(3)]) for x in arrays]
    return lambda xp, arrays: xp.fori_loop(0, count, lambda i, c: body(xp, i, c), arrays), arrays, tensors


@pytest.mark.ranks(3, 1)
@pytest.mark.parametrize("seed", range(150 if LONG else 6))
def test_results(seed):
    f, arrays, tensors = program(seed, is_counted=False)
    jitted = nk.jit(lambda tensors: f(nk, tensors))
    for _ in range(2):
        for found, expected in zip(jitted(tensors), f(PLAIN, arrays), strict=True):
            assert_matches(found, expected)


@pytest.mark.ranks(2, 1)
@pytest.mark.parametrize("seed", range(1000, 1060 if LONG else 1002))
def test_gradients(seed):
    f, arrays, tensors = program(seed, is_counted=True)

    def loss(xp, arrays):
        return sum((xp.tanh(x) * weight).sum() for weight, x in enumerate(f(xp, arrays), 1))

    change = 1e-6 * np.random.default_rng(0).normal(size=(3, SIDE, SIDE))
    expected = (loss(PLAIN, list(arrays + change)) - loss(PLAIN, list(arrays - change))) / 2
    gradients = nk.jit(nk.grad(lambda tensors: loss(nk, tensors)))(tensors)
    assert (np.stack([g.numpy() for g in gradients]) * change).sum() == pytest.approx(expected, rel=1e-5, abs=1e-12)
