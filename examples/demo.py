"""Trains a small GPT from scratch, in layouts that nkern chooses, on the help text that comes with Python.

mpiexec -n 2 python examples/demo.py
"""

import argparse
import functools
import time
from pydoc_data.topics import topics

import gpt2
import numpy as np
import plans
import texts
from hub import Tree

import nkern as nk

ROWS, LENGTH = 16, 64
# A token is a character.
CONFIG = {
    "n_embd": 128,
    "n_head": 4,
    "n_layer": 4,
    "n_positions": LENGTH,
    "vocab_size": 128,
    "layer_norm_epsilon": 1e-5,
}


def say(text: str) -> None:
    if nk.rank() == 0:
        print(text, flush=True)


def continued(weights: Tree, text: str, count: int) -> str:
    """Return a text with more characters, each drawn from the model."""

    @nk.jit
    def draw(weights: Tree, ids: nk.Tensor, last: int, key: nk.random.Key) -> nk.Tensor:
        return nk.random.categorical(key, gpt2.forward(CONFIG, weights, ids)[0, last] * 1.5)

    for key in nk.random.split(nk.random.key(1), count):
        recent = list(text[-LENGTH:].encode())
        text += chr(int(draw(weights, np.array([recent + [0] * (LENGTH - len(recent))]), len(recent) - 1, key)))
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT, with no download.")
    parser.add_argument("--steps", type=int, default=800)
    steps, start = max(parser.parse_args().steps, 2), time.perf_counter()

    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    batches = texts.Batches(np.frombuffer(text.encode("ascii", "ignore"), np.uint8), ROWS, LENGTH, 0)
    weights, optimizer = (
        gpt2.initial(CONFIG, nk.random.key(0)),
        nk.optim.AdamW(nk.optim.CosineSchedule(4e-3, steps, steps // 10)),
    )
    state = optimizer.init(weights, decay=lambda w: w.ndim > 1)
    step = plans.training_step(functools.partial(gpt2.forward, CONFIG), optimizer, max_norm=1.0, auto=True)
    say(f"Training a GPT of {CONFIG['n_layer']} layers on {len(text):,} characters, on {nk.world_size()} rank(s).")
    say(step.explain(weights, state, *batches.at(0)).summary() + "\n\n step  seconds  loss")

    losses: list[float] = []
    for number in range(steps):
        weights, state, loss = step(weights, state, *batches.at(number, is_padded=True))
        losses.append(float(loss))
        if number == 0 or (number + 1) % (every := -(-steps // 16)) == 0:
            mean = np.mean(losses[-every:] if number else losses)
            say(f"{number + 1:5} {time.perf_counter() - start:8.1f}  {mean:.3f}  {'#' * round(12 * mean)}")
    if not losses[-1] < losses[0]:
        raise SystemExit("The loss did not fall.")
    say(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}. The model goes on:\n")
    say(continued(weights, "The return value of the ", 200))


if __name__ == "__main__":
    main()
