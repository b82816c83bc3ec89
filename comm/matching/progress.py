"""Waits for instances, and moves the data of agreed ones: one at a time for each channel, in their verdicts' order.

Whichever thread is waiting does the work. A channel that nobody is waiting for gets a background thread.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

import numpy as np

from nkern.arrays import memory
from nkern.arrays.devices import CupyArray, DeviceArray, Stream, gpu, is_cupy_array
from nkern.arrays.transfers import to_device
from nkern.comm.endpoint import pause
from nkern.comm.errors import CancelledError, CollectiveArgumentError, CollectiveError, Failure, MismatchError
from nkern.comm.matching.engine import Engine
from nkern.comm.matching.instance import Channel, Instance
from nkern.comm.transports.patterns import Exchange, Pattern, bytes_of
from nkern.comm.transports.transfer import MPI_NAME, Transfer, Transport
from nkern.infer.arguments import Shape
from nkern.infer.dtypes import Array

# In bytes per second. MPI does not say how far a message has come, so it is allowed this long to arrive.
_SLOWEST_NETWORK = 2**25


class _EpochEndedError(Exception):
    """Stops a transfer whose channel has been aborted."""


def run(engine: Engine, instance: Instance) -> Array:
    """Start an instance and return its result. If the wait is interrupted, the instance is given up."""
    try:
        engine.submit(instance)
        wait(engine, instance)
    except BaseException as error:
        if instance.ticket in engine.live and not instance.is_done:
            cause = f"{instance.located}: rank {engine.rank} was interrupted by {type(error).__name__}."
            engine.give_up(instance, Failure.of(CancelledError, cause), at_once=True)
            instance.is_seen = wait(engine, instance)
        raise
    return instance.outcome()


def wait(engine: Engine, instance: Instance, seconds: float | None = None) -> bool:
    """Work until an instance is done, or for about `seconds`. Return whether it is."""
    thread = threading.get_ident()
    start = time.monotonic()
    with engine.endpoint.waiting():
        try:
            if seconds is None:
                engine.blocked[thread] = (instance, start)
            while not instance.is_done:
                engine.poll()
                # A transfer may take any time, so a wait that has a limit leaves it to a background thread.
                if instance.channel and instance.channel.agreed and seconds is None:
                    _work(engine, instance.channel, instance)
                if instance.is_done:
                    break
                start_workers(engine)
                waited = time.monotonic() - start
                if seconds is not None and waited > seconds:
                    break
                pause(waited)
        finally:
            engine.blocked.pop(thread, None)
    return instance.is_done


def start_workers(engine: Engine) -> None:
    """Give a thread to each channel whose transfers nobody is moving. One of them may be holding up another."""
    if not engine.busy_channels:
        return
    with engine.lock:
        engine.busy_channels = {channel for channel in engine.busy_channels if channel.agreed}
        awaited = {instance.channel for instance, _ in list(engine.blocked.values())}
        idle = [channel for channel in engine.busy_channels - awaited if not channel.has_worker]
        for channel in idle:
            channel.has_worker = True
    for channel in idle:
        threading.Thread(target=_work, args=(engine, channel), name="nkern-progress", daemon=True).start()


def _work(engine: Engine, channel: Channel, until: Instance | None = None) -> None:
    """Move all that is agreed in the background, or as far as one instance. Return at once if another thread does."""
    try:
        if channel.moving.acquire(blocking=False):
            try:
                while channel.agreed and not (until and until.is_done):
                    _move(engine, channel, channel.agreed.popleft(), in_background=until is None)
            finally:
                channel.moving.release()
    finally:
        if until is None:
            channel.has_worker = False


def _move(engine: Engine, channel: Channel, instance: Instance, in_background: bool) -> None:
    # The transports are read before the epoch is checked. If that is still the instance's, so are they.
    transports = channel.transports
    operation = instance.operation
    with transferring(engine, channel, instance, in_background) as transfer:
        # Every member plans from the same details, so all refuse alike and no transfer needs to be aborted.
        try:
            shape, pattern = operation.plan(channel.group_rank, instance.gathered)
        except MismatchError as error:
            instance.failure = Failure.of(type(error), error.cause, error.fix)
            return
        except ValueError as error:
            instance.failure = Failure.of(CollectiveArgumentError, f"{instance.located}: {error}")
            return
        transfer.report(True)
        if instance.stream is not None:
            transport = transports.for_device(operation.algorithm)
            instance.result = _move_on_device(transport, instance, shape, pattern, transfer)
            return
        source, out = instance.host_arrays()
        if out is not None and can_write_to(out, source, pattern):
            target = out
            transfer.is_borrowed = True
        else:
            target = memory.empty(shape, operation.dtype)
        transports.for_host(operation.algorithm).run(pattern, bytes_of(source), bytes_of(target), transfer)
        instance.result = delivered(target, out)


def _move_on_device(
    transport: Transport[DeviceArray], instance: Instance, shape: Shape, pattern: Pattern, transfer: Transfer
) -> CupyArray:
    """Memory is taken and given back on the caller's stream, which is idle whenever MPI or another stream uses it."""
    source, out = instance.source, instance.out
    assert out is None or isinstance(out, DeviceArray)
    with gpu().current(instance.stream):
        if not (isinstance(source, DeviceArray) and source.c_contiguous):
            source = to_device(source)
        if out is not None and out.c_contiguous and not transport.needs_own_target and not out.overlaps(source):
            target = out
        else:
            target = DeviceArray.empty(shape, instance.operation.dtype)
        gpu().synchronise()
        with gpu().current(_side_stream(threading.get_ident())):
            transport.run(pattern, source, target, transfer)
        if out is None:
            return target.exported()
        if out is not target:
            out[...] = target
            gpu().synchronise()
        return out.base if is_cupy_array(out.base) else out


@functools.lru_cache(maxsize=16)
def _side_stream(thread: int) -> Stream:
    return gpu().new_stream()


@contextlib.contextmanager
def transferring(engine: Engine, channel: Channel, instance: Instance, in_background: bool) -> Iterator[Transfer]:
    """Give the transfer of an agreed instance, and finish the instance however that ends."""
    transports = set[str]()

    # This must not refer to the transfer: that cycle would keep the result alive until a garbage collection.
    def report(has_advanced: bool) -> None:
        if channel.epoch > instance.epoch:
            raise _EpochEndedError
        if has_advanced:
            allowance = instance.operation.nbytes / _SLOWEST_NETWORK if MPI_NAME in transports else 0
            channel.moved_at = time.monotonic() + allowance

    tag = 1 + instance.order % engine.endpoint.last_tag
    transfer = Transfer(engine.endpoint, instance.order, tag, False, in_background, report, transports)
    try:
        yield transfer
    except BaseException as error:
        is_interrupt = not isinstance(error, Exception)
        if not isinstance(error, _EpochEndedError):
            cause = f"{instance.located}: on rank {engine.rank} the transfer was stopped by {error!r}."
            kind = CancelledError if is_interrupt else CollectiveError
            engine.abort(channel, instance.epoch, Failure.of(kind, cause))
        failure = channel.failure
        assert failure is not None
        if not failure.cause.startswith(instance.name):
            cause = f"{instance.located}: it was lost with another transfer among its members.\n{failure.cause}"
            failure = failure._replace(cause=cause)
        instance.failure = failure
        if is_interrupt:
            instance.is_seen = True
            raise
    finally:
        instance.transports = " and ".join(sorted(transports))
        with engine.lock:
            channel.open_fast_path()
            del engine.live[instance.ticket]
            instance.finish(instance.result, instance.failure)


def can_write_to(out: Array, source: Array, pattern: Pattern) -> bool:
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
