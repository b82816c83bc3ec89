"""The examples, and the code in the docs, run as a user would run them."""

import json
import os
import re

import numpy as np
import pytest
import reference
from huggingface_hub import try_to_load_from_cache
from launch import ROOT, run, script
from layouts import LONG, long
from tiny import CONFIGS, write_model

GPT2 = ROOT / "examples/gpt2.py"
MODEL = "openai-community/gpt2"
CONFIG = CONFIGS["gpt2"]

# Saves the logits, and prints the kinds of collective in one block and the share of the weights that rank 0 holds.
PROBE = """
    import json, optree, sys
    sys.path.insert(0, {examples!r})
    import gpt2
    folder = gpt2.hub.find_model({model!r})
    weights = gpt2.load(folder, config := gpt2.read_config(folder))
    logits = nk.jit(lambda ids: gpt2.forward(config, weights, ids))(np.array({ids})).numpy()
    x = nk.zeros((2, 7, config["n_embd"]), nk.float32)
    plan = nk.jit(lambda w, x: gpt2.block(config, w, x)).explain(weights["blocks"][0], x)
    leaves = optree.tree_leaves(weights)
    if nk.rank() == 0:
        np.save({saved!r}, logits)
        share = sum(w.local().size for w in leaves) / sum(w.size for w in leaves)
        print(json.dumps([[step.kind for step in plan.collectives], share]))
"""


def probe(model, ids, ranks, folder):
    saved = str(folder / "logits.npy")
    source = PROBE.format(examples=str(GPT2.parent), model=str(model), ids=ids, saved=saved)
    kinds, share = json.loads(script(source, ranks).stdout)
    assert kinds == ["all_reduce"] * 2 * (ranks > 1)
    return np.load(saved), share


@pytest.fixture
def tiny(tmp_path):
    return {name.removeprefix("transformer."): x for name, x in write_model(tmp_path, "gpt2").items()}


@pytest.mark.parametrize("ranks", [2, *long(1, 3, 5)])
def test_gpt2_from_a_local_folder(ranks, tiny, tmp_path):
    ids = [3, 22, 7]
    for _ in range(8):
        ids.append(int(reference.gpt2(tiny, CONFIG, np.array([ids]))[0, -1].argmax()))
    logits, _ = probe(tmp_path, [ids, ids[::-1]], ranks, tmp_path)
    np.testing.assert_allclose(logits, reference.gpt2(tiny, CONFIG, np.array([ids, ids[::-1]])), atol=1e-4)
    text, summary = run([GPT2, "3 22 7", "--model", tmp_path, "--tokens", 8], ranks).stdout.splitlines()
    assert text.split() == list(map(str, ids))
    assert "tokens/s" in summary


@pytest.mark.parametrize(
    "damage, arguments, message",
    [
        (lambda folder: None, ["--tokens", 16], "from 1 to 15"),
        (lambda folder: (folder / "tokenizer.json").unlink(), [], "has no tokenizer.json"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), [], "not hold a GPT-2"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "gpt2"}'), [], "number as n_embd"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), ["--tokens", 2], "model.safetensors"),
    ],
)
def test_gpt2_names_what_is_wrong(damage, arguments, message, tiny, tmp_path):
    damage(tmp_path)
    ranks = 2 if LONG or message == "model.safetensors" else None
    result = run([GPT2, "3", "--model", tmp_path, *arguments], ranks, check=False, timeout=60)
    assert result.returncode != 0
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("ranks", [2, *long(1, 3)])
def test_real_gpt2_matches_transformers(ranks, tmp_path):
    if not os.environ.get("NKERN_TEST_DOWNLOAD") and not try_to_load_from_cache(MODEL, "model.safetensors"):
        pytest.skip("NKERN_TEST_DOWNLOAD=1 allows the download of 550 MB")
    record = json.loads((ROOT / "tests/data/gpt2_transformers.json").read_text())
    assert run([GPT2, "The meaning of life is", "--tokens", 20], ranks).stdout.startswith(record["text"] + "\n[20 ")
    logits, share = probe(MODEL, [record["ids"]], ranks, tmp_path)
    np.testing.assert_allclose(logits[0, ::3, ::1031], record["logits"], rtol=0, atol=2e-3)
    assert share < 1 / ranks + 0.05


@pytest.mark.long
def test_demo():
    output = run([ROOT / "examples/demo.py", "--steps", 40], 2).stdout
    first, last = map(float, re.findall(r"The loss fell from (\S+) to (\S+)\. ", output)[0])
    assert last < first - 1 and "on 2 rank" in output


def test_torch_hooks_equal_one_process():
    pytest.importorskip("torch")
    source = (ROOT / "examples/torch_hooks.py").read_text()
    assert source.count("  # nkern\n") <= 10
    trial = """
        import sys, torch
        sys.path.insert(0, {!r})
        import torch_hooks as example
        ours, alone = example.make_model(32), example.make_model(32)
        step, optimizer = example.trainer(ours), torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
        for number in range(20):
            step(*(batch := example.make_batch(number, 10, 32)))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(alone(batch[0]), batch[1]).backward()
            optimizer.step()
        torch.testing.assert_close([*ours.parameters()], [*alone.parameters()], rtol=0, atol=1e-5)
        print("equal", end="")
    """
    assert script(trial.format(str(GPT2.parent)), 3).stdout == "equal" * 3


@pytest.mark.parametrize(
    "name, arguments, command",
    [
        ("train", ["book.txt"], 'pip install ".[examples]"'),
        ("gpt2", ["Hello"], 'pip install ".[examples]"'),
        ("heat", [], 'pip install ".[examples]"'),
        ("torch_hooks", [], "pip install torch"),
        ("demo", ["--help"], ""),
    ],
)
def test_a_missing_package_is_named_once(name, arguments, command):
    source = """
        import runpy, sys
        sys.modules.update(dict.fromkeys("huggingface_hub matplotlib tokenizers torch tqdm webencodings".split()))
        sys.path.insert(0, {!r})
        sys.argv = {!r}
        runpy.run_module(sys.argv[0], run_name="__main__")
    """
    assert "usage:" in script(source.format(str(ROOT / "examples"), [name, "--help"])).stdout
    if command:
        stopped = script(source.format(str(ROOT / "examples"), [name, *arguments]), 2, check=False)
        assert stopped.returncode and stopped.stderr.count(command) == 1 and "Traceback" not in stopped.stderr
