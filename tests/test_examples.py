"""The examples, and the code in the docs, run as a user would run them."""

import json
import os
import re

import numpy as np
import pytest
import reference
from huggingface_hub import try_to_load_from_cache
from launch import ROOT, run, script
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

GPT2 = ROOT / "examples/gpt2.py"
MODEL = "openai-community/gpt2"
PAGES = sorted({path.stem for path in ROOT.glob("docs/*.md")} - {"performance"})
CONFIG = {
    "model_type": "gpt2",
    "n_embd": 24,
    "n_head": 3,
    "n_layer": 2,
    "n_positions": 16,
    "vocab_size": 23,
    "layer_norm_epsilon": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": -1,
}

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
def tiny(tmp_path, rng):
    """A random GPT-2 in a folder, with fewer heads than the most ranks that run it."""
    shapes = {"wte.weight": (23, 24), "wpe.weight": (16, 24), "ln_f.weight": (24,), "ln_f.bias": (24,)}
    parts = {"ln_1": (24,), "ln_2": (24,), "attn.c_attn": (24, 72), "attn.c_proj": (24, 24)}
    for layer in range(2):
        for name, shape in {**parts, "mlp.c_fc": (24, 96), "mlp.c_proj": (96, 24)}.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    state = {name: rng.normal(0, 0.5, shape).astype(np.float16) for name, shape in shapes.items()}
    save_file({f"transformer.{name}": array for name, array in state.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(23)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return state


@pytest.mark.parametrize("ranks", [1, 2, 5])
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
    result = run([GPT2, "3", "--model", tmp_path, *arguments], 2, check=False, timeout=60)
    assert result.returncode != 0
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("ranks", [1, 3])
def test_real_gpt2_matches_transformers(ranks, tmp_path):
    if not os.environ.get("NKERN_TEST_DOWNLOAD") and not try_to_load_from_cache(MODEL, "model.safetensors"):
        pytest.skip("NKERN_TEST_DOWNLOAD=1 allows the download of 550 MB")
    record = json.loads((ROOT / "tests/data/gpt2_transformers.json").read_text())
    assert run([GPT2, "The meaning of life is", "--tokens", 20], ranks).stdout.startswith(record["text"] + "\n[20 ")
    logits, share = probe(MODEL, [record["ids"]], ranks, tmp_path)
    np.testing.assert_allclose(logits[0, ::3, ::1031], record["logits"], rtol=0, atol=2e-3)
    assert share < 1 / ranks + 0.05


def test_demo():
    output = run([ROOT / "examples/demo.py"], 2).stdout
    assert all(text in output for text in ("1 collective", "difference from NumPy", "nkern on 2 rank"))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_code_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for ranks in (None, 4):
        run(["-c", "\n".join(blocks)], ranks)
