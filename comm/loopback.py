"""Arrays that a rank sends to itself. The send leaves a copy, so that it need not wait for the receive.

Each of the two is a collective of one member, and does its work in its last dependency, under the engine's lock.
"""

import collections

from nkern.arrays.devices import gpu
from nkern.arrays.transfers import to_host
from nkern.comm.errors import disagreement
from nkern.comm.keyspace import KeySpace
from nkern.comm.matching.instance import Dependency, Instance
from nkern.comm.matching.membership import Membership
from nkern.comm.service import engine
from nkern.infer.dtypes import Array

# Keeps the receives' keys apart from the sends', since the calls of one key start in order.
_RECEIVING = "to itself "

# By the send's key, each array that has yet to be received, and the line that sent it.
_sent: dict[str, collections.deque[tuple[Array, str]]] = {}


def key_space(alone: Membership, sends: bool, parent: KeySpace) -> KeySpace:
    """Return that of the sends, or of the receives, in the group of `parent`."""
    if sends:
        return KeySpace(alone, alone.name, parent=parent, last_dependency=Dependency(_leave, ""))
    return KeySpace(alone, _RECEIVING + alone.name, parent=parent, last_dependency=Dependency(_take, "its own send"))


def _leave(instance: Instance) -> bool:
    source = instance.host_arrays()[0] if instance.stream is None else instance.source
    with gpu().current(instance.stream):
        array = to_host(source)
    _sent.setdefault(instance.key, collections.deque()).append((array, instance.line))
    return True


def _take(instance: Instance) -> bool:
    name = instance.members.name
    key = instance.key.removesuffix(_RECEIVING + name) + name
    if key not in _sent:
        return False
    instance.source, line = _sent[key].popleft()
    if not _sent[key]:
        del _sent[key]
    sent, wanted = (f"{x.shape} {x.dtype}" for x in (instance.source, instance.operation))
    if sent != wanted:
        views = [(engine().rank, f"sends {sent}", line), (engine().rank, f"receives {wanted}", instance.line)]
        instance.finish(failure=disagreement(instance.name, "shape or dtype", views, ""))
    return True
