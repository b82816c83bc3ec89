"""Arrays that a rank sends to itself. The send leaves a copy, so that it need not wait for the receive.

Each of the two is a collective of one member, and does its work in its last dependency, under the engine's lock.
"""

import collections
from typing import NamedTuple

from nkern.arrays.devices import gpu
from nkern.arrays.transfers import to_host
from nkern.comm.errors import disagreement
from nkern.comm.matching.instance import Dependency, Instance
from nkern.infer.dtypes import Array


class _Sent(NamedTuple):
    array: Array
    line: str


class Loopback:
    """The arrays that a rank has sent to itself in one group, and has yet to receive."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._sent: dict[str, collections.deque[_Sent]] = {}

    def sending(self, key: str) -> Dependency:
        """Return the dependency at which a send leaves a copy of its array."""

        def leave(instance: Instance) -> bool:
            source = instance.host_arrays()[0] if instance.stream is None else instance.source
            with gpu().current(instance.stream):
                sent = _Sent(to_host(source), instance.line)
            self._sent.setdefault(key, collections.deque()).append(sent)
            return True

        return Dependency(leave, "")

    def receiving(self, key: str) -> Dependency:
        """Return the dependency at which a receive waits for an array, which becomes its source."""

        def take(instance: Instance) -> bool:
            waiting = self._sent.get(key)
            if not waiting:
                return False
            array, line = waiting.popleft()
            if not waiting:
                del self._sent[key]
            instance.source = array
            sent = f"{array.shape} {array.dtype}"
            wanted = f"{instance.operation.shape} {instance.operation.dtype}"
            if sent != wanted:
                views = [(self._rank, f"sends {sent}", line), (self._rank, f"receives {wanted}", instance.line)]
                instance.finish(failure=disagreement(instance.name, "shape or dtype", views, ""))
            return True

        return Dependency(take, "its own send")
