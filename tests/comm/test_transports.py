"""Runs the tests that are marked `comm` on real MPI ranks, on each transport and across two hosts."""

import hosts
import pytest
from launch import ROOT, find, passes


def marked(*names):
    return ["-m", "comm", *(ROOT / f"tests/comm/test_{name}.py" for name in names)]


@pytest.mark.parametrize(
    "ranks, machine, names",
    [
        (2, "", "collectives keys stress buckets"),
        (4, "", "collectives stress"),
        (3, "no-pull single-threaded", "collectives keys"),
        (3, "no-shared-memory", "collectives stress"),
        (5, "hosts=abaca", "collectives keys stress buckets"),
        pytest.param(2, "", "failures", marks=pytest.mark.timed),
        pytest.param(3, "no-shared-memory", "failures", marks=pytest.mark.timed),
        pytest.param(4, "", "tensorflow", marks=pytest.mark.timed),
    ],
)
def test_on_one_host(ranks, machine, names):
    assert passes(marked(*names.split()), ranks, {"NKERN_TIMEOUT": 120, "NKERN_TEST_MACHINE": machine}) == ranks


def test_on_two_hosts():
    try:
        with hosts.two_hosts() as network:
            env = {"NKERN_TIMEOUT": 120, "NKERN_TEST_MACHINE": "networked"}
            assert passes(marked("collectives", "stress", "buckets"), env=env, prefix=network.launcher(find(), 2)) == 4
            assert network.bytes_sent() > 2**26
    except hosts.UnavailableError as error:
        pytest.skip(str(error))
