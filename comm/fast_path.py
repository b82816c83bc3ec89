"""The short way through a blocking collective whose members share a machine.

They meet in shared memory, compare digests of their keys and terms, and move the data, all in one native call. That
either succeeds on every member or has no effect. If a member is late, async or in disagreement, the call goes to the
engine, which alone waits long and explains. So the express changes nothing but speed.
"""

import functools
import math

import numpy as np

from nkern.arrays import memory
from nkern.backends.cpu import lockstep
from nkern.comm.errors import Failure
from nkern.comm.matching import progress as mover
from nkern.comm.matching.channel import Channel
from nkern.comm.matching.engine import Engine
from nkern.comm.matching.instance import Instance, Stage
from nkern.comm.matching.keys import digest
from nkern.comm.operations import Operation
from nkern.comm.transports.shared_memory import ShmChannel
from nkern.infer.dtypes import Array


class Express:
    """An operation as a program for a channel's lane.

    `transfer(program, source, target, word, mode, statuses, fingerprint)` tries it, and returns zero if it is done.
    """

    __slots__ = ("_channel", "_epoch", "_pattern", "allocate", "lane", "mode", "program", "shape", "transfer")

    def __init__(
        self, channel: Channel, lane: ShmChannel, keyspace: str, operation: Operation, source_bytes: int
    ) -> None:
        self._channel, self._epoch, self.lane = channel, channel.epoch, lane
        self.shape, self._pattern = operation.plan(channel.group_rank, None)
        digests = [digest(f"{half} {keyspace} {operation.likeness}") for half in range(2)]
        self.program = lane.program(self._pattern, source_bytes, self.shape, operation.dtype, digests)
        self.transfer, self.mode = lane.transfer, lockstep.EXPRESS | lockstep.CHECKED
        is_small = math.prod(self.shape) * operation.dtype.itemsize < memory.POOLED_FROM
        self.allocate = functools.partial(np.empty if is_small else memory.empty, self.shape, operation.dtype)

    def abandon(self, engine: Engine, statuses: list[int], failure: Failure) -> bool:
        """Clear up after a call was interrupted. Return whether the other members have seen it."""
        if statuses[-1:] == [lockstep.PAUSED]:
            engine.abort(self._channel, self._epoch, failure)
        return statuses[-1:] not in ([], [lockstep.DECLINED], [lockstep.UNFIT])

    def complete(self, engine: Engine, instance: Instance, statuses: list[int], target: Array | None) -> None:
        """Finish an instance if the express will take it. `statuses` has that of any attempt on `target`."""
        out, source = instance.out, instance.read()
        if statuses in ([], [lockstep.UNFIT]) and (out is None or out.shape == self.shape):
            is_direct = out is not None and mover.is_usable(out, source, self._pattern)
            target = out if is_direct else self.allocate()
            self.transfer(self.program, source, target, instance.word, lockstep.EXPRESS, statuses, instance.fingerprint)
        status = statuses[-1] if statuses else lockstep.DECLINED
        if status == lockstep.DONE and target is not None:
            instance.transports = "shared memory"
            instance.finish(mover.delivered(target, out))
        elif status in (lockstep.PAUSED, lockstep.UNREADABLE) and target is not None:
            # Everyone came, and then one stood still. From here the watchdog has to know of it.
            instance.stage, instance.channel, instance.epoch = Stage.AGREED, self._channel, self._epoch
            with engine.wire.opened():
                engine.enter(instance)
                with mover.carrying(engine, self._channel, instance, in_background=False) as transfer:
                    transfer.order = instance.word
                    self.lane.drive(self.program, source, target, transfer, status)
                    instance.result = mover.delivered(target, out)
