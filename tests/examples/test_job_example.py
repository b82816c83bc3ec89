"""The example that builds, inspects, trains and stores a job."""

import json
import re

import pytest
from launch import ROOT, run


def reports(ranks, steps, folder):
    printed = run(
        [str(ROOT / "examples/job.py"), "--steps", str(steps), "--out", str(folder)], ranks, timeout=120
    ).stdout
    assert re.search(r"hidden\.matmul_0 +matmul +\(250, 64\) float32 S\(0\)", printed) and "Peak memory" in printed
    found = re.findall(r"Step (\d+): accuracy ([\d.]+)(?:, loss (\S+))?", printed)
    return {int(step): (float(accuracy), float(loss or "nan")) for step, accuracy, loss in found}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """What one process has after 40 steps, before it is stored."""
    return reports(None, 40, tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("ranks", [2, 3])
def test_it_learns_alike_on_any_ranks_and_resumes_where_it_stopped(ranks, unbroken, tmp_path):
    found = reports(ranks, 20, tmp_path / "new folder")
    assert found[0][0] == unbroken[0][0] < 0.6 and unbroken[80][0] > 0.99
    assert found[40] == pytest.approx(unbroken[40], abs=2e-3)
    assert json.loads((tmp_path / "new folder/job.json").read_text())["format"] == "nkern-job/1"
