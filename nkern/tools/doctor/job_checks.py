"""The checks of `nkern doctor` that every rank makes together."""

import contextlib
import json
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import nkern as nk
from nkern import comm
from nkern.arrays.devices import HOST, gpu
from nkern.comm import launcher
from nkern.comm.environment import environment, own_cores
from nkern.comm.errors import ranks_text
from nkern.comm.transports.device import is_aware
from nkern.infer.errors import SetupError
from nkern.runtime.cores import thread_count
from nkern.tools.doctor.findings import NOTE, OK, WARNING, Finding, counted
from nkern.tools.doctor.local_checks import compared

_HOSTS_SHOWN = 8


class Resources(NamedTuple):
    """A rank's host, the cores that it may run on, its threads, and how many cores the job could have there."""

    host: str
    cores: list[int]
    threads: int
    available: int


def _gathered(value: object) -> list[Any]:
    """Return every rank's value, by plain messages, so that it does not depend on what is being tested."""
    line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8)
    return [json.loads(part) for part in comm.world().all_gather(line, hint="direct").tobytes().splitlines()]


def start() -> Iterator[Finding]:
    """Start MPI, which refuses a launcher that does not match."""
    size = nk.world_size()
    if size > 1:
        yield Finding(OK, "launcher", f"{launcher.name()} matches the library")
    elif launcher.was_launched():
        yield Finding(NOTE, "launcher", f"{launcher.name()} started one rank. It takes two to show that it matches.")


def ranks() -> Iterator[Finding]:
    """Describe the ranks, hosts, cores and threads."""
    own = Resources(socket.gethostname(), own_cores(), thread_count(), _available())
    yield from judged([Resources(*each) for each in _gathered(own)], launcher.name())


def _available() -> int:
    """Return the cores that this process could have if it were not bound: the kernel grants only those."""
    own = own_cores()
    count = len(own)
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        count = len(own_cores())
        os.sched_setaffinity(0, own)
    allotted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(count, int(allotted)) if allotted.isdecimal() else count


def judged(by_rank: Sequence[Resources], started_by: str) -> Iterator[Finding]:
    """Say where the ranks are, and whether they crowd their cores or leave some idle."""
    hosts: dict[str, list[Resources]] = {}
    for resources in by_rank:
        hosts.setdefault(resources.host, []).append(resources)
    listed = [f"{len(here)} on {host}" for host, here in hosts.items()]
    if len(listed) > _HOSTS_SHOWN:
        listed[_HOSTS_SHOWN:] = ["..."]
    yield Finding(OK, "ranks", f"{counted(len(by_rank), 'rank')} on {counted(len(hosts), 'host')}: {', '.join(listed)}")

    alike: dict[Finding, list[str]] = {}
    for host, here in hosts.items():
        alike.setdefault(_threads(here, started_by), []).append(host)
    if len(alike) == 1:
        yield from alike
        return
    for finding, (first, *others) in alike.items():
        names = f"{first} and {counted(len(others), 'other host')}" if others else first
        yield finding._replace(text=f"{names}: {finding.text}")


def _threads(here: Sequence[Resources], started_by: str) -> Finding:
    cores = len({core for resources in here for core in resources.cores})
    counts = [resources.threads for resources in here]
    available = max(resources.available for resources in here)
    each = counted(max(counts), "thread")
    if min(counts) < max(counts):
        each = f"{min(counts)} to {each}"
    text = f"{counted(len(here), 'rank')} of {each}, on {counted(cores, 'core')}"
    if cores < available and started_by == launcher.OPEN_MPI:
        text += f". Open MPI has bound the ranks, and leaves {available - cores} of {available} cores idle."
        return Finding(WARNING, "threads", text, "Launch with `mpiexec --bind-to none`.")
    if sum(counts) > cores:
        if len(here) > cores:
            fix = f"Start at most {counted(cores, 'rank')} on this host, or ask for more cores."
        else:
            fix = f"Unset NKERN_NUM_THREADS, or set it to {cores // len(here)}."
        return Finding(WARNING, "threads", f"{text}. The cores are oversubscribed, which is slow.", fix)
    if cores - sum(counts) >= len(here):
        reason = "NKERN_NUM_THREADS, OMP_NUM_THREADS or a container's quota"
        return Finding(NOTE, "threads", f"{text}. {reason} holds the threads back.")
    return Finding(OK, "threads", text)


def collectives() -> Iterator[Finding]:
    """Compare collectives with NumPy, and see whether they go through shared memory."""
    world = comm.world()
    if world.size == 1:
        return
    # Whole numbers make every order of summing exact. There are enough for the algorithms of large arrays.
    part = max(2**16 // world.size, 1)
    base = np.arange(part * world.size, dtype=np.float64)
    members = np.arange(world.size)
    with comm.record() as calls:
        total = world.all_reduce(base + world.rank)
    own_parts = base.reshape(world.size, part)[world.rank] + members[:, None]
    agreements = {
        "all_reduce": np.array_equal(total, base * world.size + members.sum()),
        "all_gather": np.array_equal(world.all_gather(members[[world.rank]]), members),
        "all_to_all": np.array_equal(world.all_to_all(base + world.rank), own_parts.ravel()),
    }
    limit = launcher.shared_memory_limit() >> 20
    if (world.rank,) in environment().machines:
        yield Finding(OK, "shared memory", "not needed by a rank that has a host to itself")
    elif "shared memory" in calls[0].transport:
        yield Finding(OK, "shared memory", f"in use between the ranks of a host, up to {limit} MiB for each")
    elif not limit:
        yield Finding(NOTE, "shared memory", "NKERN_SHARED_MEMORY is 0, so everything goes by MPI.")
    else:
        fix = "Raise NKERN_SHARED_MEMORY if it is low. Run a host's ranks as one user, in one container, with /proc."
        yield Finding(WARNING, "shared memory", "the ranks of a host cannot share memory, and use MPI instead.", fix)
    yield compared(f"collectives on {world.size} ranks", agreements)


def computation(device: str = HOST) -> Iterator[Finding]:
    """Compare a matmul over a split axis, and a reduction of it, with NumPy."""
    placement = nk.Placement(device)
    rng = np.random.default_rng(0)
    a = rng.normal(size=(13, 101))
    b = rng.normal(size=(101, 7))
    product = nk.asarray(a, placement=placement, sbp=nk.S(1)) @ nk.asarray(b, placement=placement, sbp=nk.S(0))
    found = nk.max(product.to(sbp=nk.S(0)), axis=0).numpy()
    what = f'a split computation on {counted(nk.world_size(), "rank")} of "{device}"'
    yield compared(what, {"a matmul's maxima": np.allclose(found, (a @ b).max(axis=0), 1e-10, 1e-10)})


def gpus() -> Iterator[Finding]:
    """Describe the GPUs and MPI's way with them, and repeat the computation there if every rank has one."""
    try:
        architecture = gpu().architecture()
    except SetupError as error:
        architecture = None
        yield Finding(NOTE, "CUDA", error.cause, error.fix)
    else:
        yield Finding(OK, "CUDA", f"{counted(gpu().count(), 'GPU')} in sight, {architecture}")
    if mpi := environment().endpoint.mpi:
        source = "NKERN_CUDA_AWARE_MPI" if os.environ.get("NKERN_CUDA_AWARE_MPI") else "the library"
        if is_aware(mpi):
            yield Finding(OK, "CUDA-aware MPI", f"yes, says {source}")
        else:
            yield Finding(NOTE, "CUDA-aware MPI", f"no, says {source}. Data on GPUs travels through the host.")
    if all(_gathered(architecture is not None)):
        yield from computation(gpu().name)


def merged(own: Iterable[Finding], shown: Sequence[Finding] = ()) -> Iterator[Finding]:
    """Return every rank's findings but those `shown`, each once, naming its ranks unless all have it."""
    holders: dict[Finding, list[int]] = {}
    for rank, findings in enumerate(_gathered(list(own))):
        for finding in findings:
            holders.setdefault(Finding(*finding), []).append(rank)
    for finding, found_on in holders.items():
        if finding not in shown:
            is_common = len(found_on) == nk.world_size()
            yield finding if is_common else finding._replace(text=f"{ranks_text(found_on)}: {finding.text}")
