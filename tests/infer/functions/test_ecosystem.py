"""scikit-learn and SciPy give NumPy's results on tensors that are split unevenly, and gather none of them."""

import pytest
from launch import ROOT, run


@pytest.mark.long
def test_on_three_ranks():
    result = run([ROOT / "tests/support/ecosystem.py"], 3, env={"SCIPY_ARRAY_API": 1, "OMP_NUM_THREADS": 1})
    assert result.stdout.count("agreed") == 3
