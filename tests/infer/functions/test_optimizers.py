"""Masks, schedules, clipping and mixed precision, beside NumPy."""

import numpy as np
import pytest
from layouts import assert_matches, every_sbp, placements, scattered

import nkern as nk
from nkern import B


@pytest.mark.ranks
@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_clipping_counts_each_element_once_on_any_layouts_and_placements(max_norm, rng):
    size = nk.world_size()
    homes = [*placements(), nk.Placement("cpu", [size - 1]), nk.Placement("cpu", range(-(-size // 2)))]
    layouts = [(home, sbp) for home in homes for sbp in every_sbp(home, 2)[:: home.ndim**2 + 1 - (home.ndim == 1)]]
    arrays = list(rng.integers(-8, 9, (len(layouts), 3, 5)) / 4)
    grads = [scattered(x, *layout, rng) for x, layout in zip(arrays, layouts, strict=True)]
    clipped, norm = nk.optim.clip_by_global_norm({"a": grads, "frozen": None}, max_norm)
    assert_matches(norm, np.linalg.norm(arrays))
    for found, x, g in zip(clipped["a"], arrays, grads, strict=True):
        assert found.placement is g.placement
        assert_matches(found.to(nk.Placement("cpu"), B), x * min(max_norm / (np.linalg.norm(arrays) + 1e-6), 1))


def test_masks_choose_what_decays_and_what_is_frozen(tmp_path):
    params = {"a": [nk.ones((2, 2)), nk.ones(2)], "b": {"w": nk.ones((2, 2))}}
    optimizer, grads = (
        nk.optim.SGD(0.5, 0.9, weight_decay=1),
        {"a": [np.zeros((2, 2)), np.full(2, 2**0.5)], "b": {"w": np.full((2, 2), 9.0)}},
    )
    state = optimizer.init(params, decay=lambda p: p.ndim > 1, frozen={"a": False, "b": True})
    assert state["velocity"]["b"] == {"w": None}
    nk.save(tmp_path / "state", state)
    for kept in (nk.load(tmp_path / "state"), nk.load(tmp_path / "state", like=state)):
        new, _ = nk.jit(optimizer.update)(grads, kept, params, max_norm=1.0)
        for found, expected in [(new["a"][0], 0.5), (new["a"][1], 1 - 0.5 * 0.5**0.5), (new["b"]["w"], 1)]:
            assert_matches(found, np.full(found.shape, expected, float), 1e-6)


@pytest.mark.parametrize(
    "schedule, rates",
    [
        (nk.optim.LinearSchedule(1, 6, warmup=2, final=0.2), [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (nk.optim.CosineSchedule(2.0, 3), [2, 1.5, 0.5, 0, 0]),
        (lambda step: 1 if step < 2 else 0.25, [1, 1, 0.25]),
    ],
)
def test_a_schedule_plans_nothing_anew(schedule, rates):
    optimizer, p = nk.optim.SGD(schedule), nk.zeros(3)
    state, step = optimizer.init(p), nk.jit(optimizer.update)
    for done in range(len(rates)):
        p, state = (step if done != 1 else optimizer.update)(nk.ones(3), state, p)
        assert_matches(p, np.full(3, -sum(rates[: done + 1]), float))
    assert len(step._cache.programs) == 1


@pytest.mark.parametrize("wrap", [nk.jit, lambda f: f])
def test_mixed_precision_computes_in_halves_and_gives_float32(wrap):
    def f(tree, ids):
        assert (tree["w"].dtype, ids.dtype) == (nk.bfloat16, nk.int64)
        return nk.sum(tree["w"] * tree["w"])

    w = np.float32([1.001, 3])
    value, grads = wrap(nk.value_and_grad(nk.mixed_precision(f)))({"w": nk.asarray(w)}, nk.arange(2))
    assert_matches(value, np.float32(10), 0)
    assert_matches(grads["w"], np.float32([2, 6]), 0)


P, OPTIMIZER = {"w": np.ones(2)}, nk.optim.AdamW()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda p: OPTIMIZER.init(p, decay={"v": True}), "decay must have the parameters' tree"),
        (lambda p: OPTIMIZER.init(p, frozen=["w"]), "frozen must have"),
        (lambda p: OPTIMIZER.init(p, frozen={"w": 1}), "True or False"),
        (lambda p: OPTIMIZER.update(P, OPTIMIZER.init(p), p, max_norm=0), "max_norm is 0"),
        (lambda p: OPTIMIZER.update(P, OPTIMIZER.init(p), p, lr=lambda step: -1), "after 0 steps is -1"),
        (lambda p: nk.optim.clip_by_global_norm({}, 1), "no gradients"),
        (lambda p: nk.optim.CosineSchedule(1e-3, 5, warmup=6), "warmup is 6"),
        (lambda p: nk.mixed_precision(nk.sum, nk.float64), "not a half type"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(nk.Error, match=message):
        call({"w": nk.ones(2)})
