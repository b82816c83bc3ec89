"""`examples/train.py` and the prediction for a cluster, as a user would run them."""

import json
import signal
import sys

import handlers
import numpy as np
import pytest
import reference
import texts
import tiny
import train
from launch import ROOT, run
from safetensors.numpy import load_file

SAMPLES = {
    "Le cœur a ses raisons que la raison ne connaît point. « Où êtes-vous allés cet été ? » dit-elle, déçue.\n": [
        *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    ],
    "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n": ["cp1251"],  # noqa: RUF001
    "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n": ["shift_jis", "euc_jp", "utf-8"],
}


@pytest.mark.parametrize("text, encoding", [(text, name) for text, names in SAMPLES.items() for name in names])
def test_usual_encodings_are_read(text, encoding, tmp_path):
    (tmp_path / "a").write_bytes((text * 5).replace("\n", "\r\n").encode(encoding))
    assert texts.read_text(tmp_path / "a", encoding) == text * 5
    if encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert texts.read_text(tmp_path / "a") == text * 5
    else:
        with pytest.raises(ValueError, match="--encoding"):
            texts.read_text(tmp_path / "a")


@pytest.mark.parametrize("start, offset", [(b"", 5), (b"\xef\xbb\xbf", 8)])
def test_a_stray_byte_is_named(start, offset, tmp_path):
    (tmp_path / "a").write_bytes(start + "été".encode() + b"\x92 et la suite")
    with pytest.raises(ValueError, match=f"byte 0x92 at offset {offset}.*--encoding"):
        texts.read_text(tmp_path / "a")


def test_an_epoch_has_each_target_once():
    batches = texts.Batches(np.arange(100), 4, 7, 0)
    targets = [batches.at(step)[1] for step in range(batches.per_epoch, 2 * batches.per_epoch)]
    assert [len(x) for x in targets] == [4, 4, 4, 3]
    assert sorted(np.concatenate(targets).ravel().tolist()) == [-100] * 6 + list(range(1, 100))


def arguments(folder, family, *more):
    tiny.write_model(folder, family)
    (folder / "text").write_text(" ".join(str(n % tiny.WORDS) for n in range(150)), "utf-16")
    return [
        folder / "text",
        "--model",
        folder,
        "--length",
        8,
        "--steps",
        12,
        "--lr",
        0.03,
        "--out",
        folder / "a",
        *more,
    ]


@pytest.mark.long
def test_a_resumed_run_repeats_the_whole_one_bit_for_bit(tmp_path, setting):
    setting("NKERN_TARGET", "numpy")
    common = [ROOT / "examples/train.py", *arguments(tmp_path, "gpt2", "--plan", "sharded", "--dropout", 0.1)]
    whole = run(common, 2)
    assert "12/12" in whole.stderr and whole.stdout.count("After 12 steps") == 1
    for more in (["--stop-after", 4], ["--resume"]):
        run([*common, "--out", tmp_path / "b", *more], 2)
    for name in ("losses.txt", "model/model.safetensors"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert (tmp_path / "a/loss.png").read_bytes().startswith(b"\x89PNG")
    # The exported file is read by a model that knows nothing of ours.
    state = {
        name.removeprefix("transformer."): x for name, x in load_file(tmp_path / "a/model/model.safetensors").items()
    }
    rows, losses = np.arange(36).reshape(4, 9) % tiny.WORDS, np.loadtxt(tmp_path / "a/losses.txt")
    loss = reference.cross_entropy(reference.gpt2(state, tiny.CONFIGS["gpt2"], rows[:, :-1]), rows[:, 1:])
    assert loss < losses[-1] + 0.1 < losses[0] - 0.5


def call(monkeypatch, arguments):
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
    with handlers.restored():
        train.main()


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_with_no_learning_the_export_is_the_model(family, tmp_path, monkeypatch, setting):
    setting("NKERN_TARGET", "numpy")
    more = ["--lr", 0, "--steps", 2, "--plan", "auto", "--freeze", 1, "--dtype", "bfloat16", "--recompute"]
    call(monkeypatch, arguments(tmp_path, family, *more))
    exported, given = load_file(tmp_path / "a/model/model.safetensors"), load_file(tmp_path / "model.safetensors")
    np.testing.assert_equal(exported, {name: x.astype(np.float32) for name, x in given.items()})
    assert json.loads((tmp_path / "a/model/config.json").read_text()) == {**tiny.CONFIGS[family], "dtype": "float32"}


def test_a_signal_saves_and_stops(tmp_path, monkeypatch, capsys, setting):
    setting("NKERN_TARGET", "numpy")
    common, batch_at = arguments(tmp_path, "llama", "--steps", 3), texts.Batches.at

    def preempted(self, step, *more):
        if step == 1:
            signal.raise_signal(signal.SIGTERM)
        return batch_at(self, step, *more)

    monkeypatch.setattr(texts.Batches, "at", preempted)
    call(monkeypatch, common)
    assert "with step 2 saved" in capsys.readouterr().out and not (tmp_path / "a/model").exists()
    (tmp_path / "a/model").mkdir()
    (tmp_path / "a/model/config.json").symlink_to(tmp_path / "text")
    text = (tmp_path / "text").read_bytes()
    call(monkeypatch, [*common, "--resume"])
    assert "After 3 steps" in capsys.readouterr().out and (tmp_path / "text").read_bytes() == text


def test_mistakes_are_named_and_lose_nothing(tmp_path, monkeypatch, capsys, setting):
    setting("NKERN_TARGET", "numpy")
    common = arguments(tmp_path, "llama", "--steps", 1)
    call(monkeypatch, common)
    (tmp_path / "empty").touch()
    fresh, index = ["--out", tmp_path / "b"], (tmp_path / "a/checkpoint/nkern-checkpoint.json").read_bytes()
    for given, message in [
        (common, "holds a run: pass --resume"),
        ([*common, "--resume", "--batch", 3], "had another --batch"),
        ([*common, *fresh, "--resume"], "holds no run"),
        ([*common, "--out", "s3://bucket/run"], "is a URL"),
        ([*common, *fresh, "--plan", "fsdp"], "a plan is one of"),
        ([*common, *fresh, "--mesh", "2"], "product is 1"),
        ([*common, *fresh, "--length", 17], "at most 16 tokens"),
        ([*common, *fresh, "--dropout", 1], "below 1"),
        ([*common, *fresh, "--encoding", "ascii"], "is not ascii text"),
        ([*common, *fresh, "--plan", "auto", "--memory-limit", "1KiB"], "no layout fits"),
        ([tmp_path / "empty", *common[1:], *fresh], "has 0 tokens"),
        ([tmp_path / "model.safetensors", *common[1:], *fresh], "--encoding"),
        ([tmp_path / "missing", *common[1:], *fresh], "No such file"),
    ]:
        with pytest.raises(SystemExit):
            call(monkeypatch, given)
        assert message in capsys.readouterr().err
    assert (tmp_path / "a/checkpoint/nkern-checkpoint.json").read_bytes() == index


def test_a_cluster_is_planned_for_with_no_mpi():
    output = run(["-X", "importtime", ROOT / "examples/llama_70b.py", "--layers", 2, "--machines", 16, "--batch", 128])
    assert "prediction for 16 machines of 8 ranks" in output.stdout and "mpi4py" not in output.stderr
