"""GPT-2 124M and a Llama beside transformers and JAX, which have all the cores that nkern's ranks have between them."""

import compileall
import functools
import math
import os
import subprocess
import sys
import time

import model_cases
import pytest
from cases import EXAMPLES
from contest import quick
from limits import Work
from workers import environment

OURS = ["nkern", "nkern on 2 ranks"]
MODELS = pytest.mark.parametrize("name", [quick(name) for name in model_cases.MODELS])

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


@pytest.mark.memory(9)
@pytest.mark.group("forward")
@MODELS
def test_forward(contest, name):
    case = [model_cases.forward, name]
    contest.run(case, ["nkern", "transformers"], 1e-4, also=OURS[1:], slow=["torch.compile", "JAX"])
    work = Work(2 * math.prod(model_cases.BATCH) * model_cases.multiplied_weights(name))
    for ours in contest.ours:
        contest.judge(2, work, ours=ours, name=f"forward[{name}-{ours}]")


@pytest.mark.memory(9)
@pytest.mark.group("decoding")
@MODELS
def test_decoding(contest, name):
    contest.run([model_cases.decoding, name], ["nkern", "transformers"], 0, also=OURS[1:], slow=["torch.compile"])
    weights = 4 * model_cases.multiplied_weights(name)
    work = Work(moved=model_cases.NEW_TOKENS * weights, access="read", held=weights)
    for ours in contest.ours:
        contest.judge(2, work, ours=ours, name=f"decoding[{name}-{ours}]", least_share=0.85)


def seconds_until(text, contender, *command):
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment(contender)
    ) as process:
        assert process.stdout.read(len(text)).decode() == text
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


@pytest.mark.group("start")
def test_first_token(contest):
    example = [sys.executable, EXAMPLES / "gpt2.py", "The meaning of life is", "--tokens", "1"]
    commands = {
        "nkern": example,
        "nkern on 2 ranks": ["mpiexec", "-n", "2", *example],
        "transformers": [sys.executable, "-c", FIRST_TOKEN],
    }
    timers = {
        contender: functools.partial(seconds_until, "The meaning of life is not", contender, *commands[contender])
        for contender in contest.present(*commands)
    }
    for warm_up in timers.values():
        warm_up()
    contest.ours = OURS
    contest.race(timers, 3)
    for ours in OURS:
        contest.judge(1, ours=ours, name=f"first_token[{ours}]")


@pytest.mark.group("import")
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

    contest.race({"nkern": lambda: seconds(statement), "NumPy": lambda: seconds("import numpy")}, 11)
    contest.judge(0.5)


@pytest.mark.group("memory")
def test_weights_on_each_of_2_ranks(contest):
    path = os.pathsep.join([str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, env = ["mpiexec", "-n", "2", sys.executable, "-c", WEIGHTS], {**os.environ, "PYTHONPATH": path}
    contest.figure("at most", 100 * float(contest.once(subprocess.check_output, command, env=env)), "%", 65)
