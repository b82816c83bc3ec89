"""The example models under every plan, beside PyTorch's recorded losses, and what each plan sends and holds."""

import collections
import functools
import gc
import json
import sys
from pathlib import Path

import gpt2
import llama
import numpy as np
import optree
import plans
import pytest
import tiny
from launch import ROOT
from layouts import EAGER_TO_SPLIT, LONG

import nkern as nk
from nkern.arrays import memory
from nkern.infer import TensorSpec

RECORD = json.loads((ROOT / "tests/data/training_torch.json").read_text())
FAMILIES = {"gpt2": gpt2, "llama": llama}
LINES = ["data", "tensor", "sharded", "pipeline", "auto"]
MESHES = ["data,tensor", "sharded,tensor", "pipeline,data", "pipeline,tensor", "auto,auto"]


def trained(models, family, name, steps, count=1, frozen=None, dropout=0, dtype=nk.float32, **config):
    """Return the losses, and the weights at the end."""
    folder, model, plan = models / family, FAMILIES[family], plans.Plan(name.split(","))
    config = {**model.read_config(folder), "dropout": dropout, **config}
    weights = model.load(folder, config)
    weights = plans.laid_out(weights, plan.specs(weights, model.SPLITS))
    optimizer = nk.optim.AdamW(nk.optim.CosineSchedule(tiny.PEAK, tiny.STEPS, 4), weight_decay=tiny.DECAY)
    state, losses = optimizer.init(weights, decay=lambda w: w.ndim > 1, frozen=frozen), []
    options = {"auto": True, "cluster": EAGER_TO_SPLIT} if "auto" in name else {}
    step = plans.training_step(
        functools.partial(model.forward, config), optimizer, count, tiny.MAX_NORM, dtype, **options
    )
    for number in range(steps):
        batch = map(plan.batch, tiny.batch(number))
        weights, state, loss = step(weights, state, *batch, nk.random.key(5) if dropout else None)
        losses.append(float(loss))
    return losses, weights


@pytest.fixture
def models(folder, once, setting):
    setting("NKERN_TARGET", "compiled" if LONG or nk.world_size() == 2 else "numpy")
    for family in FAMILIES:
        once((folder / family).mkdir)
        once(tiny.write_model, folder / family, family)
    return folder


@pytest.mark.ranks(3, 2)
@pytest.mark.parametrize("name", [*LINES, *(pytest.param(name, marks=pytest.mark.ranks(4)) for name in MESHES)])
def test_twenty_steps_match_pytorch(name, models):
    size, turn = nk.world_size(), (LINES + MESHES).index(name)
    if name in MESHES and size != 4:
        pytest.skip("it takes a 2 x 2 mesh")
    # In the quick run the plans take the two models in turn.
    for family in FAMILIES if LONG else [list(FAMILIES)[turn % 2]]:
        losses, weights = trained(models, family, name, tiny.STEPS, 2 if "pipeline" in name else 1)
        np.testing.assert_allclose(losses, RECORD[family], rtol=1e-4)
        shards = [w for w in optree.tree_leaves(weights) if w.spec.shard_size < w.size or w.placement.size < size]
        assert bool(shards) == (size > 1 and name != "data")
        stored = FAMILIES[family].stored(tiny.CONFIGS[family], weights)
        assert {key: x.shape for key, x in stored.items()} == tiny.shapes(family)


def test_frozen_weights_and_accumulation_match_pytorch(models):
    frozen = {"tokens": True, "positions": False, "norm": False, "blocks": [True, False]}
    losses, weights = trained(models, "gpt2", "data", tiny.STEPS, 7, frozen)
    np.testing.assert_allclose(losses, RECORD["gpt2 frozen"], rtol=1e-4)
    assert (weights["tokens"].numpy() == tiny.write_model(models, "gpt2")["transformer.wte.weight"]).all()


@pytest.mark.ranks
def test_the_plans_match_each_other_with_dropout(models):
    size, run = nk.world_size(), functools.partial(trained, models, "gpt2", steps=3, dropout=0.3)
    expected, _ = run("data")
    assert abs(expected[0] / RECORD["gpt2"][0] - 1) > 1e-3
    others = {1: ["pipeline"], 2: ["tensor"], 3: ["sharded"], 4: ["pipeline,auto"]}.get(size, [])
    for name in LINES[1:] + MESHES * (size == 4) if LONG else others:
        np.testing.assert_allclose(run(name, count=2, recompute=size % 2)[0], expected, rtol=1e-5)


@pytest.mark.ranks(1)
def test_bfloat16_keeps_float32_master_weights(models):
    losses, weights = trained(models, "llama", "sharded", tiny.STEPS - 1, dtype=nk.bfloat16)
    assert 1e-4 < np.abs(np.divide(losses, RECORD["llama"][:-1]) - 1).max() < 3e-2
    w = weights["norm"].numpy()
    assert w.dtype == np.float32 and (w != w.astype(nk.bfloat16)).any()


@pytest.mark.long
def test_memory_stays_flat_over_a_thousand_steps(compiled):
    config = {**tiny.CONFIGS["gpt2"], "n_layer": 1, "dropout": 0.1}
    weights, optimizer = gpt2.initial(config, nk.random.key(0)), nk.optim.AdamW(nk.optim.LinearSchedule(1e-3, 1000))
    state, step = (
        optimizer.init(weights),
        plans.training_step(functools.partial(gpt2.forward, config), optimizer, 2, 1.0),
    )
    sizes = []
    for number in range(1100):
        weights, state, _ = step(weights, state, *map(nk.asarray, tiny.batch(number % 7)), nk.random.key(number))
        if number in (99, 1099):
            gc.collect()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) if sys.platform == "linux" else 0
            sizes.append([sys.getallocatedblocks(), resident, memory.pool.idle_bytes, nk.infer.symbol_count()])
    # A leak of one object or one page in each step would show.
    assert (np.subtract(sizes[1], sizes[0]) <= [500, 200, 0, 0]).all(), sizes
    assert len(step._cache.programs) == 1


GPT2 = {
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "vocab_size": 50257,
    "layer_norm_epsilon": 1e-5,
}


def planned(name, ranks, monkeypatch, rows=4, layers=12, count=1, dtype=nk.float32, **options):
    """Return the step of GPT-2 124M and its arguments, with no data."""
    monkeypatch.setattr(nk, "world_size", lambda: ranks)
    config, plan, optimizer = {**GPT2, "n_layer": layers}, plans.Plan(name.split(",")), nk.optim.AdamW()
    sizes = {
        "norm1": (768,),
        "qkv": (768, 2304),
        "merge": (768, 768),
        "norm2": (768,),
        "up": (768, 3072),
        "down": (3072, 768),
    }
    spec = functools.partial(TensorSpec.create, dtype=nk.float32)
    block = {name: (spec(shape), spec(shape[-1:])) for name, shape in sizes.items()}
    weights = {
        "tokens": spec((50257, 768)),
        "positions": spec((1024, 768)),
        "norm": block["norm1"],
        "blocks": [block] * layers,
    }
    weights = plan.specs(weights, gpt2.SPLITS)
    sbp = [nk.S(0) if kind in ("data", "sharded") else nk.B for kind in plan.kinds]
    ids = TensorSpec.create((rows, 128), nk.int64, plan.stages[0], sbp)
    step = plans.training_step(functools.partial(gpt2.forward, config), optimizer, count, None, dtype, **options)
    return step, (weights, optimizer.init(weights), ids, ids)


def explained(*arguments, **options):
    step, specs = planned(*arguments, **options)
    return step.explain(*specs)


def kinds(plan):
    return collections.Counter(step.kind for step in plan.collectives)


def test_a_fully_sharded_rank_holds_under_35_percent(monkeypatch):
    alone, sharded = explained("data", 1, monkeypatch), explained("sharded", 4, monkeypatch)
    assert sharded.peak_memory < 0.35 * alone.peak_memory
    assert not sharded.gathers and kinds(sharded).keys() <= {"all_gather", "reduce_scatter", "all_reduce"}
    # Each matrix is gathered for the forward pass, again for the backward, and its gradient is scattered once.
    matrices = collections.Counter(x.kind for x in sharded.collectives if x.route.source.shape == (768, 3072))
    assert matrices == {"all_gather": 24, "reduce_scatter": 12}


@pytest.mark.parametrize("dtype", [nk.float32, nk.bfloat16])
def test_accumulated_gradients_are_reduced_once_in_buckets_that_overlap(dtype, monkeypatch):
    plan = explained("data", 2, monkeypatch, rows=8, layers=2, count=4, dtype=dtype)
    weights = 4 * (50257 * 768 + 128 * 768 + 2 * 12 * 768**2)
    assert kinds(plan).keys() == {"all_reduce"} and weights < plan.traffic < 1.02 * weights
    # There is a message for each matrix, and one for all the vectors.
    large = [step for step in plan.collectives if step.nbytes > 2**20]
    assert len(large) == 9 and all(step.overlaps and len({x.buffer for x in step.views}) == 1 for step in large)
    assert [len(step.route.others) // 2 + 1 for step in plan.collectives if step.route.source.ndim == 1] == [18]


def test_tensor_parallelism_sends_only_activations(monkeypatch):
    plan = explained("tensor", 4, monkeypatch, layers=2)
    assert kinds(plan).keys() == {"all_reduce"}
    assert sum(step.nbytes > 2**20 for step in plan.collectives) == 4 * 2 + 2


@pytest.mark.long
def test_the_automatic_plan_is_the_quickest_and_shards_as_the_limit_tightens(monkeypatch):
    options = {"rows": 64, "layers": 2, "cluster": nk.infer.Cluster(4)}
    written = {name: explained(name, 4, monkeypatch, **options) for name in ("data", "tensor", "sharded")}
    free = explained("auto", 4, monkeypatch, auto=True, **options)
    assert free.seconds < 1.02 * min(plan.seconds for plan in written.values())
    with pytest.raises(nk.OutOfMemoryError, match=r"no layout fits .* 1.0 MiB") as caught:
        explained("auto", 4, monkeypatch, auto=True, memory_limit=2**20, **options)
    needed = int(caught.value.cause.split("(")[1].split()[0])
    tight = explained("auto", 4, monkeypatch, auto=True, memory_limit=needed, **options)
    assert tight.peak_memory <= needed < min(free.peak_memory, 1.02 * written["sharded"].peak_memory)
    assert tight.memory["inputs"] < 1.01 * written["sharded"].memory["inputs"] < free.memory["inputs"]
