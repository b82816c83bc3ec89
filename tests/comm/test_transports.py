"""Runs the tests that are marked `comm` on real MPI ranks, on each transport and across two hosts."""

import hosts
import pytest
from launch import ROOT, find, passes


def marked(*names):
    paths = {path.stem.removeprefix("test_"): path for path in (ROOT / "tests/comm").rglob("test_*.py")}
    return ["-m", "comm", *(paths[name] for name in names)]


def long_case(*case):
    return pytest.param(*case, marks=pytest.mark.long)


# The quick run tries each file once and each kind of machine once.
@pytest.mark.parametrize(
    "ranks, machine, names",
    [
        (5, "hosts=abaca", "stress"),
        (3, "", "collectives"),
        (2, "", "keys stress buckets"),
        (3, "no-pull single-threaded", "keys"),
        (3, "no-shared-memory", "stress"),
        long_case(5, "hosts=abaca", "collectives keys buckets"),
        long_case(4, "", "collectives stress"),
        long_case(2, "", "collectives"),
        long_case(3, "no-pull single-threaded", "collectives"),
        long_case(3, "no-shared-memory", "collectives"),
        pytest.param(2, "", "failures", marks=pytest.mark.timed),
        pytest.param(3, "no-shared-memory", "failures", marks=[pytest.mark.timed, pytest.mark.long]),
        pytest.param(4, "", "tensorflow", marks=pytest.mark.timed),
    ],
)
def test_on_one_host(ranks, machine, names):
    assert passes(marked(*names.split()), ranks, {"NKERN_TIMEOUT": 120, "NKERN_TEST_MACHINE": machine}) == ranks


@pytest.mark.parametrize("names, least", [("stress", 2**20), long_case("collectives buckets", 2**26)])
def test_on_two_hosts(names, least):
    try:
        with hosts.two_hosts() as network:
            env = {"NKERN_TIMEOUT": 120, "NKERN_TEST_MACHINE": "networked"}
            assert passes(marked(*names.split()), env=env, prefix=network.launcher(find(), 2)) == 4
            assert network.bytes_sent() > least
    except hosts.UnavailableError as error:
        pytest.skip(str(error))
