"""Runs the tests that are marked `comm` on real MPI ranks, on each transport and across two hosts."""

import hosts
import pytest
from launch import ROOT, find, run

PYTEST = ["-m", "pytest", "-q", "-x", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark", "-m", "comm"]


def files(*names):
    return [ROOT / f"tests/comm/test_{name}.py" for name in names]


@pytest.mark.parametrize(
    "ranks, machine, names",
    [
        (2, "", ["collectives", "failures", "keys", "stress", "buckets"]),
        (4, "", ["collectives", "stress", "tensorflow"]),
        (3, "no-pull single-threaded", ["collectives", "keys"]),
        (3, "no-shared-memory", ["collectives", "failures", "stress"]),
        (5, "hosts=abaca", ["collectives", "keys", "stress", "buckets"]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_on_one_host(ranks, machine, names):
    result = run([*PYTEST, *files(*names)], ranks, env={"NKERN_TIMEOUT": 120, "NKERN_TEST_MACHINE": machine})
    assert result.stdout.count(" passed") == ranks


def test_on_two_hosts():
    try:
        with hosts.two_hosts() as network:
            env = {"NKERN_TIMEOUT": 120, "NKERN_TEST_MACHINE": "networked"}
            result = run(
                [*PYTEST, *files("collectives", "stress", "buckets")], env=env, prefix=network.launcher(find(), 2)
            )
            assert result.stdout.count(" passed") == 4
            assert network.bytes_sent() > 2**26
    except hosts.UnavailableError as error:
        pytest.skip(str(error))
