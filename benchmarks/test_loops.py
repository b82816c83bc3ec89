"""Starting, planning and micro-batches beside the released commit, which unrolls those, and a scan beside JAX's."""

import subprocess
import sys
import time

import loop_cases
import pytest
from contest import WITHIN_NOISE, shown
from workers import RELEASED, environment

pytestmark = pytest.mark.group("loops")
KINDS = pytest.mark.parametrize("kind", ["data", "sharded", "pipeline"])
BOTH = ["nkern on 2 ranks", f"nkern on 2 ranks at {RELEASED}"]


@pytest.mark.released
@pytest.mark.parametrize("source", ["import nkern", "import nkern as nk; nk.zeros(3) + 1"], ids=["alone", "first call"])
def test_import(contest, source, tmp_path):
    def seconds(contender):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", source], env=environment(contender), cwd=tmp_path, check=True)
        return time.perf_counter() - start

    contenders = contest.present("nkern", f"nkern at {RELEASED}")
    contest.race({name: lambda name=name: seconds(name) for name in contenders}, 21)
    contest.judge(WITHIN_NOISE)


@pytest.mark.released
@KINDS
def test_planning_one_batch(contest, kind):
    contest.run([loop_cases.planning, kind, 1], BOTH, 0)
    contest.judge(1)


@KINDS
def test_planning_64_parts_beside_2(contest, kind):
    contest.run([loop_cases.planning, kind, 0], [f"nkern with {count} parts on 2 ranks" for count in (64, 2)], 0, 3)
    contest.judge(WITHIN_NOISE)


@pytest.mark.released
@KINDS
def test_step_of_8_parts(contest, kind):
    contest.run([loop_cases.micro_batches, kind, 8], BOTH, 1e-5)
    contest.judge(WITHIN_NOISE)


@pytest.mark.parametrize("shape", [(1000, 1, 16), (200, 64, 512)], ids=shown)
def test_gradient_of_a_scan(contest, shape):
    contest.run([loop_cases.recurrence, *shape], ["nkern", "JAX"], 1e-3)
    contest.judge(None)
