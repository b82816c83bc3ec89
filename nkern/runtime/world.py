"""This process's place in the job, and the placements that can hold data in it."""

import functools

from nkern.arrays.devices import HOST, gpu
from nkern.comm.environment import environment
from nkern.infer.errors import PlacementError
from nkern.infer.layout.environment import Machines
from nkern.infer.layout.placement import Placement
from nkern.runtime.cores import limit_blas


@functools.cache
def rank() -> int:
    """Return this process's rank. Plain `python` is rank 0 in a world of one.

    >>> 0 <= nk.rank() < nk.world_size()
    True
    """
    here = environment()
    if here.size > 1:
        from nkern.comm.service import service

        # From now on this rank has to answer for itself, whether or not it ever communicates.
        service()
        limit_blas()
        gpu().prefer(next(ranks.index(here.rank) for ranks in here.machines if here.rank in ranks))
    return here.rank


def world_size() -> int:
    """Return the number of ranks in the job."""
    return sum(map(len, machines()))


def machines() -> Machines:
    """Return the ranks on each machine."""
    rank()
    return environment().machines


@functools.lru_cache(maxsize=256)
def check_placement(placement: Placement) -> None:
    """Refuse a placement that can be planned for but cannot hold data in this job. Take a GPU if it needs one."""
    if placement.described_width is not None:
        found = {machine: len(ranks) for machine, ranks in enumerate(machines())}
        raise PlacementError(
            f"the placement names devices {placement.machine_devices()}, but the job's machines have {found} ranks.",
            "Name only devices that exist, or launch more ranks.",
        )
    if max(placement.ranks) >= world_size():
        raise PlacementError(
            f"{placement} names rank {max(placement.ranks)}, but the job has {world_size()}.",
            f"Launch with mpiexec -n {max(placement.ranks) + 1}, or name fewer ranks.",
        )
    if placement.device != HOST and rank() in placement:
        gpu().architecture()


def has_gpu() -> bool:
    """Return whether this process can use "cuda"."""
    return gpu().count() > 0
