"""Which transport carries a transfer. Nothing is set up until one runs, so this needs no ranks."""

import pytest

from nkern.comm.transports.device import CudaAware, DeviceMemory, Staged
from nkern.comm.transports.hierarchical import Hierarchical
from nkern.comm.transports.mpi_collectives import MpiCollectives
from nkern.comm.transports.mpi_messages import MpiMessages
from nkern.comm.transports.ring import Ring
from nkern.comm.transports.selection import Algorithm, Local, Transports, _SharedMemoryIfPossible


def of_each_member(hosts):
    """Return each member's transports. With the hosts "aab", rank 2 is on a machine of its own."""
    machine_of = dict(enumerate(map(ord, hosts)))
    return [Transports(range(len(hosts)), rank, machine_of) for rank in range(len(hosts))]


@pytest.mark.parametrize(
    "hosts, hint, expected",
    [
        ("a", "auto", Local),
        ("a", "ring", Local),
        ("aaa", "auto", _SharedMemoryIfPossible),
        ("ab", "auto", MpiMessages),
        ("abc", "auto", MpiCollectives),
        ("abaca", "auto", Hierarchical),
        ("aab", "direct", MpiMessages),
        ("aab", "ring", Ring),
        ("aab", "mpi", MpiCollectives),
        ("aab", "nccl", MpiCollectives),
    ],
)
def test_every_member_makes_the_same_choice_for_the_host(hosts, hint, expected):
    assert {type(each.for_host(Algorithm(hint))) for each in of_each_member(hosts)} == {expected}


@pytest.mark.parametrize(
    "hosts, hint, is_readable_by_mpi, expected",
    [
        ("aab", "auto", True, CudaAware),
        ("aab", "auto", False, Staged),
        ("aab", "ring", True, Staged),
        ("a", "auto", True, Staged),
    ],
)
def test_arrays_on_gpus_are_staged_unless_mpi_can_read_them(hosts, hint, is_readable_by_mpi, expected):
    algorithm = Algorithm(hint, device=DeviceMemory(is_readable_by_mpi))
    assert {type(each.for_device(algorithm)) for each in of_each_member(hosts)} == {expected}


def test_members_that_would_choose_differently_have_different_terms():
    devices = [None, DeviceMemory(False), DeviceMemory(True)]
    kinds = [("auto", ()), ("mpi", ()), ("ring", ()), ("ring", (1,))]
    algorithms = [Algorithm(hint, offsets, device) for hint, offsets in kinds for device in devices]
    assert len({str(algorithm.terms()) for algorithm in algorithms}) == len(algorithms)
