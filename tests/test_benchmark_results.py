"""The benchmarks' verdicts, the merging and comparing of saved runs, and the docs' figures. Nothing is timed."""

import dataclasses
import importlib
import re
import sys

import numpy as np
import pytest
from launch import ROOT


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("results")


@pytest.mark.parametrize(
    "ours, peer, target, floor, expected",
    [
        (1, 2, 2, None, "met"),
        (1, 1.9, 2, None, "missed"),
        (1, 1.5, 2, 0.9, "met at the limit"),
        (1, 1.5, 2, 0.8, "missed"),
        # The target is within the limit, so being near the limit is not enough.
        (1, 1.9, 2, 0.9, "missed"),
        # A peer that passes the measured limit moves it.
        (1, 0.9, 1, 1.2, "missed"),
        (1, 0.5, 2, 1.2, "missed"),
    ],
)
def test_verdict(results, ours, peer, target, floor, expected):
    seconds = {"nkern": [ours] * 3, "slow": [50, 50], "fast": [peer, peer, 99]}
    row = results.Row("rows", "case", seconds=seconds, target=target, floor=floor)
    assert (row.ratio, row.verdict) == (pytest.approx(peer / ours), expected)


def test_merging_and_comparing(results, tmp_path):
    def saved(run, *cases):
        rows = [
            results.Row("rows", name, run, vector, seconds, {"JAX": "missing"}, 1) for name, vector, seconds in cases
        ]
        results.Results({run: {"host": run}}, rows).save(tmp_path / run)
        return results.load(tmp_path / run)

    old = saved("old", ("a", "", {"nkern": [1], "torch": [2], "NumPy": [1]}), ("b", "", {"nkern": [1]}))
    # This host is ten times slower, and lacks the peer that was fastest.
    new = saved("new", ("a", "", {"nkern": [10], "torch": [30]}), ("a", "avx2", {"nkern": [1], "torch": [12]}))
    merged = results.merged([old, new])
    assert [(row.name, row.run, row.ratio, row.verdict) for row in merged.rows] == [
        ("a", "new", 3, "met"),
        ("b", "old", None, ""),
        ("a", "new", 12, "met"),
    ]
    assert results.changes(merged, old) == {("", "rows", "a"): 1.5}
    assert "| 2 | 3.00 | 3.00 | 1 | a mean of 2: met | 1.50 | JAX missing (2) |" in importlib.import_module(
        "report"
    ).summary(merged, old)

    (tmp_path / "new").write_text('{"format": "nkern-bench/0"}')
    with pytest.raises(ValueError, match="its format is 'nkern-bench/0'"):
        results.load(tmp_path / "new")


@pytest.fixture
def whole_run(results):
    return results.load(ROOT / "benchmarks/published.json")


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/published*.json")), ids=lambda path: path.name)
def test_the_docs_show_the_published_run(results, path):
    publish, published = map(importlib.import_module, ["publish", "published"])
    whole_run = results.load(path)
    assert published.faults(whole_run) == []
    for page in publish.BLOCKS:
        text = page.read_text("utf-8")
        assert publish.rewritten(page, published.Published(whole_run)) == text, "Run python benchmarks/publish.py."
        prose = publish.MARKED.sub("", text)
        assert not re.findall(r"[\d.]+ times (?:as fast|the speed)", prose), "A ratio stands outside the run's blocks."


def test_a_published_ratio_is_that_of_the_saved_rounds(whole_run):
    seconds = next(row for row in whole_run.rows if row.name == "step_on_two_ranks[auto]").seconds
    ratio = np.median(np.divide(seconds["DDP on 2 ranks"], seconds["nkern auto on 2 ranks"]))
    assert f"PyTorch DDP {ratio:.2f}" in (ROOT / "docs/performance.md").read_text("utf-8")
    assert f"{ratio:.2f} times as fast as PyTorch DDP's" in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    "spoil, fault",
    [
        (lambda run, rows: run.pop("limits at the end"), "did not finish"),
        (lambda run, rows: run.update(mode="quick"), "not the usual run"),
        (lambda run, rows: run.update(mode="programs, tiny"), "not the usual run"),
        (lambda run, rows: run.update(mode="programs"), "no case in the group eager programs"),
        (lambda run, rows: run.update(forced="avx2"), "not the usual run"),
        (lambda run, rows: run.update(commit="1234567-dirty"), "not that of a commit"),
        (lambda run, rows: rows[0].absent.update(JAX="failed"), "lacks JAX"),
        (lambda run, rows: rows.append(dataclasses.replace(rows[0], problem="failed")), "did not run"),
        (lambda run, rows: rows.remove(next(x for x in rows if x.name == "cold_compile")), "no case cold_compile"),
    ],
)
def test_only_a_whole_run_is_published(whole_run, spoil, fault, tmp_path, monkeypatch, capsys):
    spoil(*whole_run.runs.values(), whole_run.rows)
    whole_run.save(tmp_path / "run.json")
    monkeypatch.setattr(sys, "argv", ["publish.py", str(tmp_path / "run.json")])
    with pytest.raises(SystemExit):
        importlib.import_module("publish").main()
    assert fault in capsys.readouterr().err


def test_a_share_is_of_the_higher_of_the_two_limits(results, tmp_path, monkeypatch):
    def limits(peak, bandwidth):
        memory = {"name": "memory", "read": bandwidth, "copy": bandwidth, "update": bandwidth}
        return {"operations": {"float32": peak}, "levels": [memory]}

    recording = importlib.import_module("recording")
    monkeypatch.setattr(recording, "_measured_limits", iter([limits(10, 8), limits(20, 4)]).__next__)
    run, work = recording.Run(tmp_path, ""), importlib.import_module("limits").Work
    run.record(work(operations=10), group="rows", name="arithmetic", seconds={"nkern": [2]})
    run.record(work(moved=8), group="rows", name="traffic", seconds={"nkern": [2]})
    assert [row.share for row in results.load(run.path).rows] == [0.5, 0.5]
    run.finish()
    assert [row.share for row in results.load(run.path).rows] == [0.25, 0.5]
