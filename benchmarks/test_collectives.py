"""Collectives on 2 ranks beside MPICH, Open MPI and gloo: on one host, and on two that TCP joins."""

import os
import statistics
import sys

import hosts
import pytest

KIB, MIB = 2**10, 2**20
LARGE = [64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
OPS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
# `make bench` sets up the second environment.
FOLDERS = {"MPICH": f"{sys.prefix}/bin", "Open MPI": f"{sys.prefix}-openmpi/bin"}
OPTIONS = {"MPICH": [], "Open MPI": ["--allow-run-as-root", "--bind-to", "none"]}
ROUND, SETTLE = 0.03, 0.002

_against_mpich = []


def size_text(value):
    if isinstance(value, int):
        return f"{value // MIB} MiB" if value >= MIB else f"{value // KIB} KiB" if value >= KIB else f"{value} B"


def hire(contest, contender, mpi="MPICH", network=None):
    mpiexec = f"{FOLDERS[mpi]}/mpiexec"
    if not os.path.exists(mpiexec):
        contest.skip(f"missing peer: {mpi}")
    launcher = network.launcher(mpiexec, 1) if network else [mpiexec, *OPTIONS[mpi], "-n", "2"]
    contest.hire(contender, launcher, f"{FOLDERS[mpi]}/python")


def race(contest, case, targets, ours="nkern", rounds=15):
    medians, ratios = contest.race(contest.timers(case, [ours, *targets], 0, ROUND), rounds, SETTLE)
    for peer, target in targets.items():
        contest.report(medians[ours], medians[peer], peer.removesuffix(" on 2 hosts"), ratios[peer], target)
    return ratios


@pytest.mark.parametrize(
    "op, nbytes",
    [("all_reduce", nbytes) for nbytes in (8, 128, 2 * KIB, 16 * KIB)] + [(op, n) for op in OPS for n in LARGE],
    ids=size_text,
)
def test_one_host(contest, op, nbytes):
    contest.require("torch")
    for contender in ("nkern", "MPICH", "Open MPI", "gloo"):
        hire(contest, contender, "Open MPI" if contender == "Open MPI" else "MPICH")
    against_open_mpi = 1 if op != "all_reduce" else 1.5 if nbytes in LARGE else None
    ratios = race(contest, ["collective", op, nbytes], {"MPICH": 1, "Open MPI": against_open_mpi, "gloo": None})
    if op == "all_reduce":
        _against_mpich.append(ratios["MPICH"])
        if nbytes == LARGE[-1]:
            mean = statistics.geometric_mean(_against_mpich)
            contest.note(
                f"all sizes: {mean:.2f} times MPICH, against a target of 2  {'met' if mean >= 2 else 'MISSED'}"
            )


def test_resplit_64_mib(contest):
    contest.require("torch")
    for contender in ("nkern", "DTensor"):
        hire(contest, contender)
    race(contest, ["resplit", 4096, 4096], {"DTensor": 5})


@pytest.fixture(scope="module")
def network():
    try:
        with hosts.two_hosts() as made:
            yield made
    except hosts.UnavailableError as error:
        yield error


@pytest.mark.parametrize("mpi", FOLDERS)
@pytest.mark.parametrize("nbytes", [MIB, 4 * MIB, 16 * MIB, 64 * MIB], ids=size_text)
@pytest.mark.parametrize("op", OPS)
def test_two_hosts(network, contest, op, nbytes, mpi):
    if isinstance(network, Exception):
        contest.skip(str(network))
    ours, peer = f"nkern with {mpi}", f"{mpi} on 2 hosts"
    for contender in (ours, peer):
        hire(contest, contender, mpi, network)
    race(contest, ["collective", op, nbytes], {peer: 1 / 1.1}, ours, rounds=9)
