"""Collectives on 2 ranks beside MPICH, Open MPI and gloo: on one host, and on two that TCP joins."""

import collective_cases
import hosts
import pytest
from workers import MPIS

KIB, MIB = 2**10, 2**20
LARGE = [64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
OPS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]


def size_text(value):
    if isinstance(value, int):
        return f"{value // MIB} MiB" if value >= MIB else f"{value // KIB} KiB" if value >= KIB else f"{value} B"


@pytest.mark.group("collectives")
@pytest.mark.parametrize(
    "op, nbytes",
    [("all_reduce", nbytes) for nbytes in (8, 128, 2 * KIB, 16 * KIB)] + [(op, n) for op in OPS for n in LARGE],
    ids=size_text,
)
def test_one_host(contest, op, nbytes):
    contest.run([collective_cases.collective, op, nbytes], ["nkern", *MPIS, "gloo"], 0, 9, ranks=2)
    contest.judge(1 if nbytes in LARGE else None)
    if op == "all_reduce":
        contest.judge(1, beside=["MPICH"], group="all_reduce")
        if nbytes in LARGE:
            contest.judge(1.5, beside=["Open MPI"], group="named")


@pytest.mark.group("collectives")
def test_resplit_64_mib(contest):
    contest.run([collective_cases.resplit, 4096, 4096], ["nkern", "DTensor"], 0, 15, ranks=2)
    contest.judge(5)


@pytest.fixture(scope="module")
def network():
    try:
        with hosts.two_hosts() as made:
            yield made
    except hosts.UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.group("hosts")
@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("nbytes", [MIB, 4 * MIB, 16 * MIB, 64 * MIB], ids=size_text)
@pytest.mark.parametrize("op", OPS)
def test_two_hosts(network, contest, op, nbytes, mpi):
    contenders = [f"nkern with {mpi}", f"{mpi} on 2 hosts"]
    contest.run([collective_cases.collective, op, nbytes], contenders, 0, 7, ranks=2, network=network)
    contest.judge(1 / 1.1)
