"""GPT-2 124M beside transformers, which has all the cores that nkern's ranks have between them."""

import compileall
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
OURS = ["nkern", "nkern on 2 ranks"]

FIRST_TOKEN = """
import torch
from tokenizers import Tokenizer
from huggingface_hub import try_to_load_from_cache
from transformers import GPT2LMHeadModel
name = "openai-community/gpt2"
tokenizer = Tokenizer.from_file(try_to_load_from_cache(name, "tokenizer.json"))
model = GPT2LMHeadModel.from_pretrained(name, local_files_only=True)
ids = tokenizer.encode("The meaning of life is").ids
with torch.inference_mode():
    print(tokenizer.decode([*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]), flush=True)
"""

WEIGHTS = """
import gpt2, nkern as nk, optree
folder = gpt2.hub.find_model("openai-community/gpt2")
weights = optree.tree_leaves(gpt2.load(folder, gpt2.read_config(folder)))
share = sum(w.local().size for w in weights) / sum(w.size for w in weights)
largest = nk.comm.world().all_reduce(share, "max")
if nk.rank() == 0:
    print(largest)
"""


@pytest.mark.parametrize("ours", OURS)
def test_forward(contest, ours):
    contest.run(["forward"], ours, ["transformers"], target=1.5, tolerance=2e-3, rounds=11)


@pytest.mark.parametrize("ours", OURS)
def test_decoding(contest, ours):
    contest.run(["decoding"], ours, ["transformers"], target=1.5, tolerance=0, rounds=7)


def seconds_until(text, *command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(len(text)).decode() == text
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


@pytest.mark.parametrize("launcher", [[], ["mpiexec", "-n", "2"]], ids=OURS)
def test_first_token(contest, launcher):
    contest.require("transformers")
    text, example = "The meaning of life is not", [*launcher, sys.executable, EXAMPLES / "gpt2.py"]
    timers = {
        "nkern": lambda: seconds_until(text, *example, "The meaning of life is", "--tokens", "1"),
        "transformers": lambda: seconds_until(text, sys.executable, "-c", FIRST_TOKEN),
    }
    for warm_up in timers.values():
        warm_up()
    contest.compare(timers, target=1, rounds=3)


@pytest.mark.parametrize(
    "statement", ["import nkern", "from nkern import asarray, jit, nn"], ids=["bare", "with tensors"]
)
def test_import(contest, statement):
    # NumPy's installer has compiled it to bytecode. Python may not have been allowed to do that for a checkout.
    for folder in ("nkern", "infer", "comm"):
        compileall.compile_dir(EXAMPLES.parent / folder, quiet=1)

    def seconds(statement):
        source = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        return float(subprocess.check_output([sys.executable, "-c", source]))

    contest.compare(
        {"nkern": lambda: seconds(statement), "numpy": lambda: seconds("import numpy")}, target=0.5, rounds=11
    )


def test_weights_on_each_of_2_ranks(contest, benchmark):
    command, env = ["mpiexec", "-n", "2", sys.executable, "-c", WEIGHTS], {**os.environ, "PYTHONPATH": str(EXAMPLES)}
    share = float(benchmark.pedantic(subprocess.check_output, [command], {"env": env}))
    contest.note(f"{share:.1%} of the weights, against a target of under 65%  {'met' if share < 0.65 else 'MISSED'}")
