"""Tiny random models in Hugging Face's files, and the batches and settings that they are trained with."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, STEPS, PEAK, DECAY, MAX_NORM = 23, 20, 1e-2, 0.1, 1.0
# Each has fewer heads than the most ranks that run it.
CONFIGS = {
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": 24,
        "n_head": 3,
        "n_layer": 2,
        "n_positions": 16,
        "vocab_size": WORDS,
        "layer_norm_epsilon": 1e-5,
        "bos_token_id": 0,
        "eos_token_id": -1,
    },
    "llama": {
        "model_type": "llama",
        "hidden_size": 24,
        "intermediate_size": 38,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 16,
        "vocab_size": WORDS,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_theta": 50.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 0.5,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 15,
        },
    },
}


def shapes(family):
    if family == "llama":
        found = {"model.embed_tokens": (WORDS, 24), "lm_head": (WORDS, 24), "model.norm": (24,)}
        parts = {f"self_attn.{name}_proj": (rows, 24) for name, rows in zip("qkvo", (24, 12, 12, 24), strict=True)}
        parts |= {"mlp.gate_proj": (38, 24), "mlp.up_proj": (38, 24), "mlp.down_proj": (24, 38)}
        parts |= {"input_layernorm": (24,), "post_attention_layernorm": (24,)}
        found |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in parts.items()}
        return {f"{name}.weight": shape for name, shape in found.items()}
    found = {"wte.weight": (WORDS, 24), "wpe.weight": (16, 24), "ln_f.weight": (24,), "ln_f.bias": (24,)}
    parts = {"ln_1": (24,), "ln_2": (24,), "attn.c_attn": (24, 72), "attn.c_proj": (24, 24)}
    for layer in range(2):
        for name, shape in {**parts, "mlp.c_fc": (24, 96), "mlp.c_proj": (96, 24)}.items():
            found |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in found.items()}


def write_model(folder, family):
    """Fill a folder, and return the arrays. NumPy promises that a RandomState's numbers never change."""
    rng = np.random.RandomState(0)
    state = {name: rng.normal(0, 0.5, shape).astype(np.float16) for name, shape in shapes(family).items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIGS[family]))
    tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return state


def batch(step):
    """Rows that count upwards. Many targets are ignored, all of them in one row, and the last batch has 3 rows of 7."""
    rng = np.random.RandomState(step)
    rows = (rng.randint(0, WORDS, (7 if step < STEPS - 1 else 3, 1)) + np.arange(10)) % WORDS
    targets = np.where(np.arange(9) < rng.randint(1, 10, (len(rows), 1)), rows[:, 1:], -100)
    targets[1] = -100
    return rows[:, :-1].astype(np.int64), targets.astype(np.int64)


def rate(step):
    """Four steps of warm-up, and then half a cosine."""
    return PEAK * ((step + 1) / 4 if step < 4 else (1 + np.cos(np.pi * (step - 4) / (STEPS - 4))) / 2)
