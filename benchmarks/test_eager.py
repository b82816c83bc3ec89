"""Eager ops on large arrays, on one rank beside NumPy. Choose some by name, as in `-k "eager and argmax"`."""

import eager_cases
import pytest


@pytest.mark.group("eager")
@pytest.mark.parametrize("name", eager_cases.EXPRESSIONS)
def test_eager(contest, name):
    contest.run([eager_cases.eager, name], ["nkern", "NumPy"], eager_cases.tolerance(name))
    contest.judge(1 / 1.1)
