"""A container that a `jit` function changes may be passed twice, or passed and captured."""

import dataclasses
import itertools

import numpy as np
import pytest

import nkern as nk


@dataclasses.dataclass
class Box:
    x: object

    def __getitem__(self, _):
        return self.x

    def __setitem__(self, _, value):
        self.x = value


KINDS = {"dict": lambda x: {0: x}, "list": lambda x: [x], "dataclass": Box}


def function_of(routes, captured):
    """It writes by the first route, and reads by the second, both before and after."""
    writer, reader = routes

    def f(a, nested, *, scale):
        found = {"a": a, "b": nested[0]["b"], "captured": captured}
        before = found[reader][0]
        found[writer][0] = found[writer][0] * scale + 1
        return found[reader][0] + 100 * before

    return f


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore::nkern.RetraceWarning")
@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("routes", [("a", "b"), ("a", "captured"), ("captured", "b")], ids=" to ".join)
def test_every_route_sees_a_store(routes, kind, auto):
    start = np.arange(21.0).reshape(3, 7)
    plain = [KINDS[kind](x.copy()) for x in start]
    ours = [KINDS[kind](nk.asarray(x, sbp=nk.S(0))) for x in start]
    expected, jitted = function_of(routes, plain[0]), nk.jit(function_of(routes, ours[0]), auto=auto)
    pairs = list(itertools.product(range(3), repeat=2))
    for at in np.random.default_rng(0).permutation(2 * len(pairs)):
        a, b = pairs[at % len(pairs)]
        found = jitted(ours[a], ({"b": ours[b]},), scale=0.5)
        np.testing.assert_allclose(found.numpy(), expected(plain[a], ({"b": plain[b]},), scale=0.5))
        np.testing.assert_allclose([x[0].numpy() for x in ours], [x[0] for x in plain])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("donate", [(), 0])
def test_a_step_that_updates_the_dict_that_it_is_passed(donate):
    params, traces = {"w": nk.zeros(7, sbp=nk.S(0))}, []

    def step(p, x):
        traces.append(None)
        params["w"] = p["w"] + x
        return p["w"].sum()

    jitted, x = nk.jit(step, donate=donate), nk.ones(7, sbp=nk.S(0))
    assert [float(jitted(params, x)) for _ in range(320)] == [7.0 * count for count in range(1, 321)]
    assert len(traces) == 2


def test_containers_that_are_only_read_are_not_pinned():
    traces = []
    jitted = nk.jit(lambda a, b: traces.append(None) or a["x"] + b["x"])
    for value in range(5):
        same = {"x": nk.full(3, float(value))}
        assert float(jitted(same, same)[0]) == 2 * value
    assert len(traces) == 1
