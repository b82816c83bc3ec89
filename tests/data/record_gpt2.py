"""Records gpt2_transformers.json: a greedy text and samples of the logits, from transformers on the real weights."""

import json
from pathlib import Path

import torch
import transformers

NAME, PROMPT = "openai-community/gpt2", "The meaning of life is"

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    with torch.inference_mode():
        ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=20, do_sample=False)
        logits = model(ids).logits[0, ::3, ::1031]
    record = {
        "source": f"transformers {transformers.__version__} on {NAME}; logits[::3, ::1031]",
        "text": tokenizer.decode(ids[0]),
        "ids": ids[0].tolist(),
        "logits": logits.double().round(decimals=5).tolist(),
    }
    Path(__file__).with_name("gpt2_transformers.json").write_text(json.dumps(record) + "\n")
