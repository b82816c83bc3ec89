"""The examples with `--device cuda`, as a user would run them, beside the same on the CPU."""

import sys

import gpt2
import numpy as np
import pytest
import tiny
import train
from launch import ROOT, run
from safetensors.numpy import load_file

import nkern as nk
from nkern.arrays import devices

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("cupy")]

STARTER = ROOT / "tests/support/gpu.py"


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture
def output_of(monkeypatch, capsys, setting):
    """Run an example, and return what it prints: in this process, unless it is to have more `ranks`."""

    def call(example, arguments, ranks=1):
        # Compiling the CPU's kernels would take as long as all the rest.
        setting("NKERN_TARGET", "compiled" if "cuda" in arguments else "numpy")
        if ranks > 1:
            return run([STARTER, example.__file__, *arguments], ranks, {"NKERN_TIMEOUT": 300}).stdout
        monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
        synchronise = devices.gpu().synchronise
        waits = []
        with monkeypatch.context() as patch:
            patch.setattr(devices.gpu(), "synchronise", lambda: waits.append(synchronise()))
            example.main()
        assert bool(waits) == ("cuda" in arguments), "it ran on the wrong device"
        return capsys.readouterr().out

    return call


@pytest.mark.gpu_ranks
def test_gpt2_generates_the_cpus_text(output_of, folder, once):
    once(tiny.write_model, folder, "gpt2")
    arguments = ["3 22 7", "--model", folder, "--tokens", 8]
    found, expected = (output_of(gpt2, [*arguments, "--device", device]) for device in ("cuda", "cpu"))
    assert found.partition("\n")[0] == expected.partition("\n")[0]
    assert (f"[8 tokens on {nk.world_size()} rank" in found) == (nk.rank() == 0)


@pytest.mark.long
def test_gpt2_runs_from_the_command_line_on_two_ranks(output_of, tmp_path):
    tiny.write_model(tmp_path, "gpt2")
    arguments = ["3 22 7", "--model", tmp_path, "--tokens", 8]
    text, summary = output_of(gpt2, [*arguments, "--device", "cuda"], 2).splitlines()
    assert text == output_of(gpt2, arguments).splitlines()[0]
    assert len(set(text.split()[3:])) > 1
    assert summary.startswith("[8 tokens on 2 ranks")


@pytest.mark.parametrize(
    "ranks, family, options",
    [
        (1, "gpt2", ""),
        long(2, "gpt2", "--plan data"),
        long(2, "gpt2", "--plan pipeline --dropout 0.1"),
        long(2, "llama", "--plan tensor --recompute"),
        long(2, "gpt2", "--plan sharded --dtype bfloat16"),
    ],
)
def test_training_has_the_cpus_losses_and_resumes_and_saves(ranks, family, options, output_of, tmp_path):
    tiny.write_model(tmp_path, family)
    (tmp_path / "text").write_text(" ".join(str(n % tiny.WORDS) for n in range(129)))
    common = [tmp_path / "text", "--model", tmp_path, "--length", 8, "--steps", 4, "--lr", 0.01, *options.split()]
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    output_of(train, [*common, "--out", cpu], ranks)
    for more in (["--stop-after", 2], ["--resume"]):
        output_of(train, [*common, "--out", gpu, "--device", "cuda", *more], ranks)

    is_half = "bfloat16" in options
    losses, expected_losses = (np.loadtxt(folder / "losses.txt") for folder in (gpu, cpu))
    np.testing.assert_allclose(losses, expected_losses, 2e-2 if is_half else 1e-4)
    weights, expected, initial = (load_file(x / "model.safetensors") for x in (gpu / "model", cpu / "model", tmp_path))
    assert weights.keys() == expected.keys()

    def distance(others):
        return np.linalg.norm([np.linalg.norm(x - others[name]) for name, x in weights.items()])

    # Where a gradient is only rounding, as the keys' bias's is, Adam's step has either sign.
    assert distance(expected) < (0.3 if is_half else 0.1) * distance(initial)


@pytest.mark.parametrize("name", ["gpt2.py", long("train.py")])
def test_with_no_gpu_there_is_one_sentence(name):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    result = run([ROOT / "examples" / name, "text", "--model", "/missing", "--device", "cuda"], env=env, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f'{name}: "cuda" cannot be used, because no GPU answers')
    assert ". " not in line
