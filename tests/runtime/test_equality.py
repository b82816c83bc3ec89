"""Arguments that Python calls equal, but that a function can tell apart, get a plan each."""

import collections
import dataclasses
import decimal
import fractions

import numpy as np
import pytest
from layouts import assert_matches

import nkern as nk
from nkern import kernels


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@dataclasses.dataclass(frozen=True)
class Uncompared:
    value: object = dataclasses.field(compare=False)


class Named:
    """It has an equality of its own, which passes over its history, and it refers to itself."""

    def __init__(self, value):
        self.values, self.history, self.owner = [value], [0.0], self

    def __eq__(self, other):
        return self.values == other.values

    def __hash__(self):
        return hash(self.values[0])


Pair = collections.namedtuple("Pair", "value other")

# What holds a number, and what takes it out again.
HOLDERS = {
    "itself": (lambda x: x, lambda x: x),
    "dataclass": (Config, lambda x: x.value),
    "slots": (Slotted, lambda x: x.value),
    "nested": (lambda x: Config((1, Config(Pair(x, 0)))), lambda x: x.value[1].value.value),
    "uncompared": (Uncompared, lambda x: x.value),
    "own equality": (Named, lambda x: x.values[0]),
    "frozenset": (lambda x: frozenset([x]), min),
    "dict key": (lambda x: {x: "text"}, min),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_static_arguments(holder):
    hold, take = HOLDERS[holder]
    function, x = kernels.fuse(lambda x, held: x * take(held), static=1), np.array([True, True])
    for number in (1, 1.0, True, np.float32(1), 0.0, -0.0):
        found = function(x, hold(number))
        assert (found.dtype, found.tobytes()) == ((x * number).dtype, (x * number).tobytes()), repr(number)


def test_other_equal_values():
    function = nk.jit(lambda x, held: (x, repr(held)), static=1)
    pairs = [(range(1), range(0, 3, 5)), (decimal.Decimal("1.0"), decimal.Decimal("1.00"))]
    pairs += [(Config(fractions.Fraction(2)), Config(2)), (Uncompared(np.zeros(1)), Uncompared(np.ones(1)))]
    for pair in pairs:
        assert [function(nk.ones(1), held)[1] for held in pair] == list(map(repr, pair))


def test_the_keys_of_a_tree_that_is_not_static():
    function = nk.jit(lambda tree: {key: x * key for key, x in tree.items()})
    for key in (2, 2.0):
        ((found, result),) = function({key: nk.arange(3)}).items()
        assert type(found) is type(key)
        assert_matches(result, np.arange(3) * key)


def test_the_same_value_is_traced_once():
    traces = []
    function = nk.jit(lambda x, held: traces.append(held) or x, static=1)
    for _ in range(3):
        function(nk.ones(1), Config(("text", Named(2.0))))
    assert len(traces) == 1


def test_eager_options():
    x = nk.ones((2, 3))
    for good, bad in [(1, 1.0), ((0, 1), (0, 1.0))]:
        nk.sum(x, axis=good)
        with pytest.raises(nk.ArgumentTypeError, match="must be an integer"):
            nk.sum(x, axis=bad)
    told = nk.op("n -> n", host=True)(lambda x, by: x * 0 + len(repr(by)))
    for by in (2, 2.0, (0.0,), (-0.0,), (False,)):
        assert float(told(x[0], by=by)[0]) == len(repr(by))
    for zero in (0.0, -0.0):
        assert np.signbit(np.nan_to_num(x * np.nan, nan=zero).numpy()).all() == np.signbit(zero)


def test_what_an_objects_equality_passes_over_may_grow():
    traces, held = [], Named(2.0)
    function = nk.jit(lambda x, held: traces.append(held) or x, static=1)
    for step in range(40):
        held.history.append(step / 2)
        function(nk.ones(1), held)
    assert len(traces) == 1
