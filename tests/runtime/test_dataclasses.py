"""The user's dataclasses are trees."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar

import optree
import pytest

import nkern as nk

pytestmark = pytest.mark.ranks


@dataclass(frozen=True, slots=True)
class Base:
    w: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer(Base):
    b: Any = field(init=False)

    def __post_init__(self):
        assert self.w.numpy().min() > 0
        object.__setattr__(self, "b", self.w + 1)


@dataclass
class Model:
    layers: list
    scale: Any


@dataclass
class State:
    total: Any
    steps: int = 0
    name: str = "state"
    act: Any = nk.abs
    rate: ClassVar[float] = 2.0

    def __post_init__(self):
        self.extra = None

    @functools.cached_property
    def doubled(self):
        return self.total * 2

    @nk.jit
    def add(self, x):
        self.total = self.total + self.act(x) * self.rate
        self.steps += 1


@dataclass(frozen=True)
class Config:
    width: int
    options: Any = None


def vector(value=1.0):
    return nk.full(5, value, sbp=nk.S(0))


def model(value=1.0):
    return Model([Layer(vector(value))], vector(3.0))


def loss(m):
    (layer,) = m.layers
    return ((layer.w * layer.w - layer.b) * m.scale).sum()


def values(m):
    assert type(m) is Model and type(m.layers[0]) is Layer
    return [float(x.mean()) for x in (m.layers[0].w, m.layers[0].b, m.scale)]


@pytest.mark.parametrize("wrap", [lambda f: f, nk.jit, nk.mixed_precision, nk.recompute])
def test_gradients(wrap):
    assert values(nk.grad(wrap(loss))(model())) == [6, -3, -1]
    assert optree.tree_is_leaf(model())


def test_a_step_that_donates_and_a_checkpoint(tmp_path):
    optimizer = nk.optim.SGD(0.5, momentum=0.5)
    given = model()
    state = optimizer.init(given, frozen=Model(False, True))
    step = nk.jit(lambda m, state: optimizer.update(nk.grad(loss)(m), state, m), donate=(0, 1))
    new, state = step(given, state)
    assert values(new) == [-2, 3.5, 3]
    with pytest.raises(nk.SpentError):
        given.layers[0].w + 1
    path = nk.from_rank(str(tmp_path / "checkpoint"))
    nk.save(path, new)
    assert values(nk.load(path, like=model())) == values(new)
    assert list(nk.load(path)["layers"][0]) == ["w", "b"]


def test_scan():
    carry, stacked = nk.scan(lambda c, x: (Base(c.w + x.w), c), Base(vector()), Base(nk.ones((3, 5))))
    assert float(carry.w.mean()) == 4 and stacked.w.shape == (3, 5)


def test_assignments_reach_the_argument(monkeypatch):
    state = State(vector(0.0))
    for _ in range(3):
        state.add(vector(-1.0))
    assert (float(state.total.mean()), state.steps, state.extra) == (6, 3, None)
    monkeypatch.setattr(State, "rate", 4.0)
    state.add(vector())
    assert float(state.total.mean()) == 10


def test_a_cached_value_is_no_child():
    state = State(vector())
    assert float(state.doubled.mean()) == 2
    assert float(nk.jit(lambda s: dataclasses.replace(s, total=s.total + 1))(state).doubled.mean()) == 4
    assert "doubled" not in vars(nk.stop_gradient(state))


def test_an_assignment_that_would_be_missed_is_refused():
    def assign(a, b):
        a.scale = a.scale * 2
        return b.scale.sum()

    m = Model([], nk.ones(3, nk.float32))
    for function in (nk.grad(assign), nk.mixed_precision(assign)):
        with pytest.raises(nk.Error, match="assigns to"):
            function(m, m)


def test_static_dataclasses_stay_whole():
    nk.jit(lambda config: config.width)(Config(1))
    config = Config(2, object())

    def function(x, config_, others):
        assert config_ is config and others["a"] is config
        return x.reshape(config_.width, -1)

    assert nk.jit(function, static=(1, 2))(nk.ones(4), config, others={"a": config}).shape == (2, 2)
    assert nk.mixed_precision(function)(nk.ones(4), config, {"a": config}).shape == (2, 2)


def test_a_static_self_may_hold_itself():
    @dataclass(eq=False)
    class Owner:
        w: Any
        parent: Any = None

        @nk.jit(static="self")
        def step(self):
            self.w = self.w + nk.stop_gradient(self).w

    owner = Owner(vector())
    owner.parent = owner
    owner.step()
    owner.step()
    assert float(owner.w.mean()) == 4


def test_a_captured_tree_is_guarded():
    m = model()
    gradient = nk.jit(lambda: nk.grad(loss)(m))
    same = nk.jit(lambda: m)
    for scale in (3.0, 5.0, 7.0):
        m.scale = vector(scale)
        assert values(gradient()) == [2 * scale, -scale, -1] and values(same()) == [1, 2, scale]
    m.layers[0] = Layer(vector(2.0))
    assert values(gradient()) == [28, -7, 1]


def test_nkerns_own_stay_whole():
    x = nk.jit(lambda x, sbp, placement: x.to(placement, sbp))(vector(), nk.B, nk.Placement("cpu"))
    assert x.sbp == nk.B
    optimizer = nk.optim.SGD(0.1)
    assert nk.stop_gradient(optimizer) is optimizer


def test_micro_batches():
    def mean(batch):
        return Base(batch.scale.mean())

    def assign(batch):
        batch.scale = batch.scale * 2
        return batch.scale.mean()

    batch = Model([], nk.arange(8.0))
    assert float(nk.micro_batched(mean, 2, batch=0)(batch).w) == 3.5
    with pytest.raises(nk.Error, match="assigns to"):
        nk.micro_batched(assign, 2, batch=0)(batch)


def test_a_custom_gradient():
    @nk.custom_gradient
    def scaled(pair, config):
        assert config is settings
        return pair.w.sum(), lambda g: (Base(nk.ones_like(pair.w) * g * config.width), None)

    settings = Config(3, object())
    assert float(nk.grad(lambda x: scaled(Base(x), settings))(vector()).mean()) == 3


def test_from_rank():
    assert nk.from_rank(Config(nk.rank(), "text")) == Config(0, "text")


def test_a_jobs_tensors_are_found_in_one():
    with nk.infer.Job("in a dataclass") as job:
        x = job.add_op("input", name="x", shape=3).output
        assert nk.jit(lambda pair: Base(pair.w * 2))(Base(x)).w.shape == (3,)
    job.discard()


def test_a_callable_one_is_still_a_function():
    @dataclass
    class Step:
        scale: Any
        log: Any

        def __call__(self, carry, x):
            return carry * self.scale + x, None

    step = Step(2.0, object())

    def total(x):
        return nk.scan(nk.recompute(step), x, nk.ones((2, 5)))[0].mean()

    for function in (total, nk.jit(total), lambda x: nk.scan(step, x, nk.ones((2, 5)))[0].mean()):
        for step.scale, expected in ((2.0, 7), (3.0, 13)):
            assert float(function(vector())) == expected
