"""The shared-memory fast path of a blocking collective whose members are on one machine.

They meet in shared memory, compare digests of their keys and terms, and move the data, all in one native call. That
either succeeds on every member or has no effect. If a member is late, async or in disagreement, the call goes to the
engine, which alone waits long and explains. So the fast path changes nothing but speed.
"""

import functools
import math

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu import lockstep
from nkern.comm.errors import Failure
from nkern.comm.matching import progress
from nkern.comm.matching.engine import Engine
from nkern.comm.matching.instance import Channel, Instance, Stage
from nkern.comm.matching.keys import digest
from nkern.comm.operations import Operation
from nkern.comm.transports import shared_memory
from nkern.comm.transports.shared_memory import ShmChannel
from nkern.infer.dtypes import Array


class FastPath:
    """An operation as a program for a channel's shared memory.

    `transfer(program, source, target, key_id, mode, statuses, fingerprint)` tries it, and returns zero if it is done.
    The caller makes that native call itself, which saves a Python frame.
    """

    __slots__ = (
        "_channel",
        "_epoch",
        "_pattern",
        "_shape",
        "allocate",
        "mode",
        "operation",
        "program",
        "shm_channel",
        "transfer",
    )

    transport = shared_memory.NAME

    def __init__(
        self, channel: Channel, shm_channel: ShmChannel, space: str, operation: Operation, source_bytes: int
    ) -> None:
        self._channel = channel
        self._epoch = channel.epoch
        self._shape, self._pattern = operation.plan(channel.group_rank, None)
        self.operation = operation
        self.shm_channel = shm_channel
        # The two halves of one 128-bit digest.
        digests = [digest(f"{half} {space} {operation.fast_path_terms}") for half in range(2)]
        self.program = shm_channel.program(self._pattern, source_bytes, self._shape, operation.dtype, digests)
        self.transfer = shm_channel.transfer
        self.mode = lockstep.FAST_PATH | lockstep.CHECKED
        is_small = math.prod(self._shape) * operation.dtype.itemsize < memory.POOLED_FROM
        self.allocate = functools.partial(np.empty if is_small else memory.empty, self._shape, operation.dtype)

    def abandon(self, engine: Engine, statuses: list[int], failure: Failure) -> bool:
        """Clear up after a call was interrupted. Return whether the other members have seen it."""
        status = statuses[-1] if statuses else lockstep.DECLINED
        if status == lockstep.PAUSED:
            engine.abort(self._channel, self._epoch, failure)
        return status not in (lockstep.DECLINED, lockstep.UNFIT)

    def complete(self, engine: Engine, instance: Instance, statuses: list[int], target: Array | None) -> None:
        """Finish an instance if the fast path will take it. `statuses` has that of any attempt on `target`."""
        source, out = instance.host_arrays()
        is_untried = statuses in ([], [lockstep.UNFIT])
        if is_untried and (out is None or out.shape == self._shape):
            target = out if out is not None and progress.can_write_to(out, source, self._pattern) else self.allocate()
            mode = lockstep.FAST_PATH
            self.transfer(self.program, source, target, instance.key_id, mode, statuses, instance.fingerprint)
        if target is None:
            return
        status = statuses[-1] if statuses else lockstep.DECLINED
        if status == lockstep.DONE:
            instance.transports = self.transport
            instance.finish(progress.delivered(target, out))
        elif status in (lockstep.PAUSED, lockstep.UNREADABLE):
            # Every member came, and then one stood still. From here on the watchdog has to know of it.
            instance.stage = Stage.AGREED
            instance.channel = self._channel
            instance.epoch = self._epoch
            with engine.endpoint.waiting():
                engine.enter(instance)
                with progress.transferring(engine, self._channel, instance, in_background=False) as transfer:
                    transfer.order = instance.key_id
                    self.shm_channel.drive(self.program, source, target, transfer, status)
                    instance.result = progress.delivered(target, out)
