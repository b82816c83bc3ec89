"""Moves the data of agreed instances, one at a time for each channel and in the order of their verdicts."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import DeviceArray, gpu, is_cupy_array
from nkern.arrays.transfers import to_device
from nkern.comm.errors import CancelledError, CollectiveArgumentError, CollectiveError, Failure
from nkern.comm.matching.channel import Channel
from nkern.comm.matching.instance import Instance
from nkern.comm.transports import device
from nkern.comm.transports.patterns import Exchange, Pattern, bytes_of
from nkern.comm.transports.selection import Route
from nkern.comm.transports.transfer import Transfer
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array

if TYPE_CHECKING:
    from nkern.comm.matching.engine import Engine


# In bytes per second. MPI does not say how far a message has come, so it is allowed this long to arrive.
_SLOWEST_NETWORK = 2**25


class _EpochEndedError(Exception):
    pass


def work(engine: "Engine", channel: Channel, until: Instance | None = None) -> None:
    """Empty a channel's queue, or go as far as one instance. Return at once if another thread is doing it."""
    try:
        if channel.mover.acquire(False):
            try:
                while channel.queue and not (until and until.is_done):
                    _move(engine, channel, channel.queue.popleft(), in_background=until is None)
            finally:
                channel.mover.release()
    finally:
        if until is None:
            channel.has_worker = False


def _move(engine: "Engine", channel: Channel, instance: Instance, in_background: bool) -> None:
    # The route is read first. If the epoch then turns out to be the instance's, so is the route.
    route, operation, out = channel.route, instance.operation, instance.out
    with carrying(engine, channel, instance, in_background) as transfer:
        try:
            shape, pattern = operation.plan(channel.group_rank, instance.gathered)
        except ValueError as error:
            # Every member has the same gathered, and so refuses alike.
            known = isinstance(error, CollectiveError)
            refusal = error if known else CollectiveArgumentError(f"{instance.located}: {error}")
            assert isinstance(refusal, CollectiveError)
            instance.failure = Failure.of(type(refusal), refusal.cause, refusal.fix)
            return
        transfer.report(True)
        if instance.stream is not None:
            instance.result = _move_on_gpu(channel, route, instance, shape, pattern, transfer)
            return
        source = instance.read()
        transfer.is_borrowed = out is not None and is_usable(out, source, pattern)
        target = out if out is not None and transfer.is_borrowed else memory.empty(shape, operation.dtype)
        route.run(pattern, bytes_of(source), bytes_of(target), transfer, operation.algorithm)
        instance.result = delivered(target, out)


def _move_on_gpu(
    channel: Channel, route: Route, instance: Instance, shape: Shape, pattern: Pattern, transfer: Transfer
) -> Any:
    """Memory is taken and given back on the caller's stream, which is idle whenever MPI or another stream uses it."""
    operation, out = instance.operation, cast(Any, instance.out)
    is_direct = operation.is_direct and len(channel.ranks) > 1
    carry = functools.partial(route.run, transfer=transfer, algorithm=operation.algorithm)
    with gpu().current(instance.stream):
        source: Any = instance.source
        source = source if isinstance(source, DeviceArray) and source.c_contiguous else to_device(source)
        is_usable = out is not None and out.c_contiguous and not is_direct and not out.overlaps(source)
        target = out if is_usable else DeviceArray.empty(shape, operation.dtype)
        gpu().synchronise()
        with gpu().current(_side_stream(threading.get_ident())):
            if is_direct:
                device.run_direct(pattern, channel.group_rank, channel.ranks, source, target, transfer)
            else:
                device.run_staged(pattern, channel.group_rank, source, target, carry)
        transfer.transports.add("cuda-aware" if is_direct else "staging")
        if out is None:
            return target.exported()
        if out is not target:
            out[...] = target
            gpu().synchronise()
        return out.base if is_cupy_array(out.base) else out


@functools.lru_cache(maxsize=16)
def _side_stream(thread: int) -> Any:
    return gpu().new_stream()


@contextlib.contextmanager
def carrying(engine: "Engine", channel: Channel, instance: Instance, in_background: bool) -> Iterator[Transfer]:
    """Give the transfer for an instance's transfer, and finish the instance however that ends."""
    # `report` must not refer to the transfer: that cycle would keep the result alive until a garbage collection.
    transports = set[str]()

    def report(has_advanced: bool) -> None:
        if channel.epoch > instance.epoch:
            raise _EpochEndedError
        if has_advanced:
            allowance = instance.operation.nbytes / _SLOWEST_NETWORK if "mpi" in transports else 0
            channel.moved_at = time.monotonic() + allowance

    wire = engine.wire
    transfer = Transfer(
        wire, instance.order, 1 + instance.order % wire.last_tag, False, in_background, report, transports
    )
    try:
        yield transfer
    except BaseException as error:
        if not isinstance(error, _EpochEndedError):
            kind = CollectiveError if isinstance(error, Exception) else CancelledError
            cause = f"{instance.located}: on rank {engine.rank} the transfer was stopped by {error!r}."
            engine.abort(channel, instance.epoch, Failure.of(kind, cause))
        assert channel.failure
        _, cause, fix = channel.failure
        if not cause.startswith(instance.name):
            cause = f"{instance.located}: it was lost with another transfer among its members.\n{cause}"
        instance.failure = Failure(channel.failure.kind, cause, fix)
        if not isinstance(error, Exception):
            instance.is_seen = True
            raise
    finally:
        instance.transports = " and ".join(sorted(transfer.transports))
        with engine.lock:
            channel.open_express()
            del engine.live[instance.ticket]
            instance.finish(instance.result, instance.failure)


def is_usable(out: Array, source: Array, pattern: Pattern) -> bool:
    """Return whether a transfer can write straight to `out`. All but an exchange can work in place."""
    if not out.flags.c_contiguous:
        return False
    is_same = memory.address(out) == memory.address(source) and out.nbytes == source.nbytes
    return (is_same and not isinstance(pattern, Exchange)) or not np.may_share_memory(out, source)


def delivered(target: Array, out: Array | None) -> Array:
    """Return the array that the caller gets."""
    if out is None or out is target:
        return target
    out[...] = target
    return out
