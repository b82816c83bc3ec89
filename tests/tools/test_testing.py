"""The checker passes what is right and explains what is not, and a test that fails on one rank fails."""

import numpy as np
import pytest
from launch import run

import nkern as nk
from nkern.testing import check_op, on_ranks


def smoothed(x, gain=1.0):
    padded = np.pad(x, [(0, 0), (1, 1)])
    return gain * (padded[:, 2:] + padded[:, :-2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_right_ops_pass(dtype, rng):
    x = rng.normal(size=(5, 9)).astype(dtype)
    smooth = nk.op("b n -> b n", halo={"n": 1}, gradient=lambda g, x, gain: smooth(g, gain))(smoothed)
    check_op(smooth, x, gain=0.5)
    both = nk.op("... n, n -> ..., ... n", reduction="sum", gradient=lambda g, x, w: (g[0][:, None] * w + g[1], None))
    check_op(both(lambda x, w: (x @ w, x)), x, x[0])
    check_op(nk.op("b n -> b", reduction="sum")(lambda x: x.sum(1)), x - x.mean(1, keepdims=True))
    check_op(nk.op("... -> ...", gradient=lambda g, x: g / x)(np.log), x**4)


@pytest.mark.parametrize(
    "signature, options, function, message",
    [
        ("b n -> b n", {}, smoothed, r"when n is cut at \(0, "),
        ("b n -> b n", {"halo": {"n": (1, 0)}}, smoothed, "give that factor a halo"),
        ("... n -> ... n", {"whole": "n"}, lambda x: x - x.mean(0), "leading axis 0 is cut"),
        ("b n -> b", {"reduction": "sum"}, lambda x: x.mean(1), "B -> P|S.1. -> P"),
        ("b n -> b n", {}, lambda x: x * np.random.default_rng().random(), "called again"),
        ("b n -> b n", {"gradient": lambda g, x: g * x * 2.01}, np.square, "operand 0 differs from finite"),
    ],
)
def test_wrong_ops_are_caught(signature, options, function, message, rng):
    with pytest.raises(AssertionError, match=message):
        check_op(nk.op(signature, **options)(function), rng.normal(size=(5, 9)))


@pytest.mark.parametrize("name", ["a [b]::c"])
@on_ranks(3)
def test_a_test_runs_on_its_ranks(name, group):
    assert (name, group.all_reduce(1)) == ("a [b]::c", 3)


def test_a_failure_on_one_rank_is_reported(tmp_path):
    (path := tmp_path / "trial.py").write_text(
        "import nkern as nk\n"
        "@nk.testing.on_ranks(2)\n"
        "def check(wrong):\n"
        "    assert nk.rank() != wrong, 'not this rank'\n"
        "    nk.comm.world().barrier()\n"
        "if __name__ == '__main__':\n"
        "    check(1)\n"
    )
    errors = run([path], check=False, timeout=100).stderr
    assert "check on 2 rank(s) failed" in errors and "AssertionError: not this rank" in errors
