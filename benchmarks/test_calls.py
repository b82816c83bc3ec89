"""The cost of a small call, and what a second thread or rank gains."""

import call_cases
import pytest
from contest import quick

# Some of torch's kernels wake its threads however small they are.
TORCH = ["torch", "torch on 1 thread"]


@pytest.mark.group("split")
@pytest.mark.parametrize("name", [quick(name) if name == "add" else name for name in call_cases.SPLIT_OPS])
def test_small_split_op(contest, name):
    contest.run([call_cases.split_op, name], ["nkern on 2 ranks", "DTensor on 2 ranks"], 1e-6, 11)
    contest.judge(2)


@pytest.mark.group("calls")
@pytest.mark.parametrize("name", [quick("softmax"), "gelu", "layer_norm", "matmul"])
def test_small_kernel(contest, name):
    contest.run([call_cases.small_kernel, name], ["nkern", *TORCH], 2e-6, 11)
    contest.judge(1)


@pytest.mark.group("calls")
@pytest.mark.parametrize("name", [quick(name) if name == "expression" else name for name in call_cases.JITTED])
def test_small_jit(contest, name):
    contest.run([call_cases.small_jit, name], ["nkern", *TORCH], 2e-6, 11)
    contest.judge(1)


@pytest.mark.group("scaling")
@pytest.mark.parametrize("name", [quick("product"), "attention", "elementwise"])
@pytest.mark.parametrize("two", ["2 threads", "2 ranks of 1 thread"], ids=["threads", "ranks"])
def test_two_beside_one(contest, two, name):
    contest.run([call_cases.computing, name], [f"nkern on {two}", "nkern on 1 thread"], 1e-6, 11)
    contest.judge(1.8)
