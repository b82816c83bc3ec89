"""Records training_torch.json: the losses of twenty steps of each tiny model, from PyTorch and transformers."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import tiny


def losses(family, frozen=()):
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_model(Path(folder), family)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    trained = [p for name, p in model.named_parameters() if not any(part in name for part in frozen)]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == decays], "weight_decay": tiny.DECAY * decays}
        for decays in (0, 1)
    ]
    optimizer = torch.optim.AdamW(groups, 1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, tiny.rate)
    for step in range(tiny.STEPS):
        ids, targets = map(torch.from_numpy, tiny.batch(step))
        loss = torch.nn.functional.cross_entropy(model(ids).logits.flatten(0, 1), targets.flatten())
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, tiny.MAX_NORM)
        optimizer.step()
        schedule.step()
        yield round(loss.item(), 7)


if __name__ == "__main__":
    record = {
        "source": f"torch {torch.__version__} and transformers {transformers.__version__}, in float32",
        **{family: list(losses(family)) for family in tiny.CONFIGS},
        "gpt2 frozen": list(losses("gpt2", ["wte", "h.0."])),
    }
    Path(__file__).with_name("training_torch.json").write_text(json.dumps(record) + "\n")
