"""Runs every test that is marked `ranks` again on real MPI ranks."""

import pytest
from launch import ROOT, run


# The compiled target's part of the tests is slow, and takes uneven and empty shards on 3 ranks as well as on more.
@pytest.mark.parametrize(
    "ranks, selection", [(2, "not compiled"), (3, ""), (4, "not compiled"), (5, "not (compiled or second_derivatives)")]
)
def test_marked_tests_pass(ranks, selection):
    options = ["-q", "-x", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark", "-m", "ranks", "-k", selection]
    result = run(["-m", "pytest", *options, ROOT / "tests"], ranks, env={"NKERN_TIMEOUT": 300}, timeout=900)
    assert result.stdout.count(" passed") == ranks
