"""Calls share a program exactly when it may assume the same of them."""

import numpy as np
import pytest

import nkern as nk
from nkern.runtime import dispatch


def counted(function, **options):
    """Return a `jit` function, and a list that grows at each of its traces."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return nk.jit(traced, **options), traces


def test_numbers_that_are_one_object_need_no_other_program():
    f, traces = counted(lambda x, a, b: x * a - b)
    x = nk.ones(3)
    assert [f(x, *numbers).tolist()[0] for numbers in [(5, 2), (2, 2), (3, 1)]] == [3, 0, 2]
    assert len(traces) == 1


def test_keywords_are_not_taken_for_a_dict():
    f = nk.jit(lambda *args, **kwargs: nk.asarray(10 * len(args) + len(kwargs)))
    x, y = nk.ones(2), nk.ones(2)
    assert (f((x,), {"k": y}).item(), f(x, k=y).item()) == (20, 11)


def test_a_repeat_is_told_by_where_it_is():
    def bump(flag, a, b, c):
        a += 1
        return b * 10 + c

    f, traces = counted(bump)
    for order in [(0, 0, 1), (0, 1, 0), (0, 1, 1), (0, 1, 2)] * 2:
        tensors, arrays = [nk.zeros(2) for _ in range(3)], [np.zeros(2) for _ in range(3)]
        expected = bump(True, *(arrays[at] for at in order))
        np.testing.assert_array_equal(f(True, *(tensors[at] for at in order)).numpy(), expected)
    assert len(traces) == 4


@pytest.mark.cpu
@pytest.mark.parametrize("other", [np.arange(3.0).astype(">f8"), np.arange(3.0).view(np.recarray), [0.0, 1.0, 2.0]])
def test_an_operand_that_is_converted_shares_the_plain_arrays_program(other):
    x = nk.ones(3, sbp=nk.S(0))
    (x - np.arange(3.0)).tolist()
    programs = len(dispatch.eager_cache.programs)
    for _ in range(2):
        assert (x - other).tolist() == [1, 0, -1]
    assert len(dispatch.eager_cache.programs) == programs


def test_a_captured_array_that_changes_its_byte_order_is_not_misread():
    state = {"a": np.arange(3.0)}
    f, x = nk.jit(lambda x: x + state["a"]), nk.ones(3)
    assert f(x).tolist() == [1, 2, 3]
    state["a"] = np.arange(3.0).astype(np.dtype(np.float64).newbyteorder())
    assert f(x).tolist() == [1, 2, 3]
