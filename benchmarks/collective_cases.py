"""The collectives that each contender makes on 2 ranks, each bound to its own core."""

import functools
import os
import sys
from typing import Any

import numpy as np
from cases import Call


@functools.cache
def _world() -> Any:
    from mpi4py import MPI

    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[MPI.COMM_WORLD.rank % len(cores)]])
    return MPI.COMM_WORLD


@functools.cache
def gloo_group() -> Any:
    import torch
    from torch import distributed

    rank, store = _world().rank, distributed.FileStore(os.path.join(sys.argv[1], "store"), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return distributed


def collective(contender: str, op: str, nbytes: int) -> Call:
    """Each rank passes `nbytes` of float32, and an array for the result. Rank 1 broadcasts, from that array."""
    world = _world()
    x = (np.arange(nbytes // 4) % 1000 + world.rank).astype(np.float32)
    size = {"all_gather": 2 * x.size, "reduce_scatter": x.size // 2}.get(op, x.size)
    y = x if op == "broadcast" else np.zeros(size, np.float32)
    if contender.startswith("nkern"):
        from nkern import comm

        group = comm.world()
        if op != "broadcast":
            return functools.partial(getattr(group, op), x, out=y)
        if world.rank:
            return functools.partial(group.broadcast_send, x, out=x)
        return functools.partial(group.broadcast_recv, x.shape, x.dtype, out=x)
    if contender == "gloo":
        import torch

        gloo, a, b = gloo_group(), torch.from_numpy(x), torch.from_numpy(y)
        # Its all-reduce works only in place. The values overflow in the end, which costs nothing.
        calls = {
            "all_reduce": functools.partial(gloo.all_reduce, b.copy_(a) if op == "all_reduce" else b),
            "all_gather": functools.partial(gloo.all_gather, list(b.chunk(2)), a),
            "reduce_scatter": functools.partial(gloo.reduce_scatter, b, list(a.chunk(2))),
            "all_to_all": functools.partial(gloo.all_to_all_single, b, a),
            "broadcast": functools.partial(gloo.broadcast, a, 1),
        }
        return _giving(calls[op], y)
    from mpi4py import MPI

    assert contender.startswith(MPI.get_vendor()[0]), f"{contender} is running on {MPI.get_vendor()[0]}"
    names = {"all_reduce": "Allreduce", "all_gather": "Allgather", "all_to_all": "Alltoall", "broadcast": "Bcast"}
    method = getattr(world, names.get(op, "Reduce_scatter_block"))
    return _giving(functools.partial(method, *((x, 1) if op == "broadcast" else (x, y))), y)


def _giving(call: Call, result: Any) -> Call:
    """The result is looked up once, so that it adds nothing to a peer's time."""
    timed: Any = functools.partial(call)
    timed.result = result
    return timed  # type: ignore[no-any-return]


def resplit(contender: str, rows: int, columns: int) -> Call:
    """A float32 tensor goes from S(0) to S(1)."""
    rank = _world().rank
    piece = (np.arange(rows // 2 * columns).reshape(-1, columns) % 1000 + rank).astype(np.float32)
    if contender.startswith("nkern"):
        import nkern as nk

        x = nk.from_local(piece, sbp=nk.S(0))
        return lambda: x.to(sbp=nk.S(1)).local()
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    gloo_group()
    t = DTensor.from_local(torch.from_numpy(piece), init_device_mesh("cpu", (2,)), [Shard(0)])
    return lambda: t.redistribute(placements=[Shard(1)]).to_local()
