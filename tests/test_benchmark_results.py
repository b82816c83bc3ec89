"""The benchmarks' verdicts, and the merging and comparing of their saved runs. Nothing is timed."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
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
