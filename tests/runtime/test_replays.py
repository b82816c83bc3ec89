"""A call that a trace repeats is not inferred again, and is still told from one that only looks the same."""

from unittest import mock

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern.infer.ir import graph


def warmed(x):
    """Add enough ops for the later calls to be remembered."""
    for _ in range(40):
        x = -x
    return x


def test_a_longer_loop_infers_nothing_more():
    def loss(x, steps):
        for _ in range(steps):
            x = nk.nn.sigmoid(x) * x[::-1] + 1
        return x.sum()

    def inferences(steps):
        with mock.patch.object(graph, "infer", wraps=graph.infer) as counted:
            nk.jit(nk.grad(loss), static=(1,)).job(nk.ones(4), steps)
        return counted.call_count

    # Only the sum of each step's two gradients is left.
    assert inferences(60) - inferences(40) <= 2 * 20


def test_numbers_that_compare_equal_are_told_apart():
    def products(x):
        x = warmed(x)
        return [x * number for number in (0.0, -0.0, 0, False, 0j, 0.0, -0.0)]

    x = np.arange(1, 4, dtype=np.int8)
    for found, expected in zip(nk.jit(products)(nk.asarray(x)), products(x), strict=True):
        assert (found.dtype, found.numpy().tobytes()) == (expected.dtype, expected.tobytes())


def test_operands_that_coincide_are_told_apart():
    def differences(x, y):
        x, y = warmed(x), warmed(y)
        return [x - x, x - y, y - y, y - x]

    x, y = np.arange(3.0), np.ones(3)
    for found, expected in zip(nk.jit(differences)(nk.asarray(x), nk.asarray(y)), differences(x, y), strict=True):
        assert_matches(found, expected)


@pytest.mark.parametrize(("first", "second"), [((0, 1), (1, 2)), ([0, 1], [1, 2])])
def test_a_captured_key_is_guarded(first, second):
    state = {"key": first}
    pick = nk.jit(lambda x: x[state["key"]] * 1)
    x = np.arange(9.0).reshape(3, 3)
    assert_matches(pick(nk.asarray(x)), x[first])
    state["key"] = second
    assert_matches(pick(nk.asarray(x)), x[second])
