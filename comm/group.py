"""Groups of ranks, and their collectives."""

import functools
import operator
from collections.abc import Sequence
from typing import SupportsIndex, Unpack

from nkern.comm import loopback
from nkern.comm.endpoint import world_ranks
from nkern.comm.errors import CollectiveArgumentError, ranks_text
from nkern.comm.handle import Handle
from nkern.comm.keyspace import KeySpace
from nkern.comm.matching import progress
from nkern.comm.matching.instance import Instance
from nkern.comm.matching.keys import Key, key_text
from nkern.comm.matching.membership import Membership
from nkern.comm.operations import (
    EMPTY,
    AllGather,
    AllGatherObject,
    AllReduce,
    AllToAll,
    Barrier,
    BroadcastReceive,
    BroadcastSend,
    Receive,
    ReduceScatter,
    Send,
)
from nkern.comm.options import Options, Receiving, RingOptions, Timing, as_timeout
from nkern.comm.service import engine
from nkern.infer.dtypes import Array
from nkern.infer.errors import user_line

# By a group's name. A group that is made again goes on counting where it was.
_key_spaces: dict[str, KeySpace] = {}


class Group:
    """Some of the job's ranks. Only its members make it, and making it waits for nobody.

    Give a key and either `size` or `ranks`. With a size, the members are the ranks that use the key, and they find
    each other on first use. Either way they are in order of world rank. A key stays bound to its members.

    Each collective has an `_async` form, which returns a `Handle` at once.

    >>> parity = nk.rank() % 2  # one group of the even ranks, and one of the odd
    >>> group = nk.comm.Group(f"parity {parity}", ranks=range(parity, nk.world_size(), 2))
    >>> bool(group.all_reduce(np.array(nk.rank()), "min") == parity)
    True
    """

    def __init__(self, key: Key, size: int | None = None, *, ranks: Sequence[int] | None = None) -> None:
        rank, world_size = engine().rank, engine().endpoint.size
        try:
            name = f"group {key_text(key)}"
            listed = None if ranks is None else tuple(sorted(map(operator.index, ranks)))
            if size is None and listed is not None:
                size = len(listed)
            size = operator.index(size)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            fix = "Pass an int or str key, and an int size or a list of ranks."
            raise CollectiveArgumentError(f"a group cannot be made at {user_line()}: {error}", fix) from None
        if listed is not None:
            distinct = {member for member in listed if 0 <= member < world_size}
            if len(distinct) != len(listed) or len(listed) != size or rank not in distinct:
                raise CollectiveArgumentError(
                    f"rank {rank} of {world_size} cannot make {name} of size {size} and ranks {list(listed)}.",
                    "List distinct ranks of this job, and make the group only on its members.",
                )
        elif size < 1:
            raise CollectiveArgumentError(f"{name} cannot have size {size}.", "Pass the number of its members.")
        self._bind(key, name, size, (rank,) if size == 1 else listed)

    @classmethod
    def from_mpi(cls, communicator: object, key: Key = 0) -> "Group":
        """Return the group of an mpi4py communicator's ranks, in its order. Nothing is ever sent on it.

        Communicators of the same ranks give the same group, unless their keys differ.
        """
        # This starts MPI, if the user has not.
        engine()
        try:
            ranks = world_ranks(communicator)
            name = key_text(key)
        except (TypeError, ValueError) as error:
            raise CollectiveArgumentError(f"a group cannot be made at {user_line()}: {error}") from None
        order = ranks_text(ranks) if ranks == tuple(sorted(ranks)) else f"ranks {list(ranks)}"
        return cls.__new__(cls)._bind(key, f"communicator {name} of {order}", len(ranks), ranks)

    def _bind(self, key: Key, name: str, size: int, ranks: tuple[int, ...] | None) -> "Group":
        here = engine()
        here.check_open()
        with here.lock:
            here.poll()
            members = here.registry.bind(name, size, ranks, user_line())
            if name not in _key_spaces or _key_spaces[name].members is not members:
                _key_spaces[name] = KeySpace(members, f"in {name}")
            self._whole = _key_spaces[name]
        self._key = key
        self._members = members
        self._call = self._whole.call
        self._start = self._whole.start
        return self

    @property
    def key(self) -> Key:
        """The key that it was made with."""
        return self._key

    @property
    def size(self) -> int:
        """The number of its members."""
        return self._members.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' world ranks, in order. This waits until they have found each other."""
        return self._formed(None)

    @property
    def rank(self) -> int:
        """This process's position in `ranks`."""
        return self.ranks.index(engine().rank)

    def all_reduce(self, x: object, merge: str = "add", final: str = "id", **options: Unpack[RingOptions]) -> Array:
        """Return the members' arrays reduced by "add", "mul", "min" or "max". `final="div"` divides by their number.

        >>> nk.comm.world().all_reduce(np.array([1.0, 2.0]), "add", "div")  # the mean over the ranks
        array([1., 2.])
        """
        return self._call(AllReduce, x, (merge, final), options)

    def reduce_scatter(self, x: object, merge: str = "add", final: str = "id", **options: Unpack[Options]) -> Array:
        """Return this member's part of `all_reduce`, cut along axis 0 as `np.array_split` cuts."""
        return self._call(ReduceScatter, x, (merge, final), options)

    def all_gather(self, x: object, **options: Unpack[Options]) -> Array:
        """Return the members' arrays joined on axis 0, along which they may differ.

        >>> nk.comm.world().all_gather(np.array([nk.rank()])).tolist() == list(range(nk.world_size()))
        True
        """
        return self._call(AllGather, x, (), options)

    def all_to_all(self, x: object, **options: Unpack[Options]) -> Array:
        """Send member i part i of `np.split(x, size)`, and return the parts that arrive, joined on axis 0."""
        return self._call(AllToAll, x, (), options)

    def broadcast_send(self, x: object, **options: Unpack[Options]) -> Array:
        """Send `x` to the other members, which call `broadcast_recv`, and return a copy. `out=x` saves the copy.

        >>> world = nk.comm.world()
        >>> world.broadcast_send(np.arange(3.0)) if world.rank == 0 else world.broadcast_recv((3,), "float64")
        array([0., 1., 2.])
        """
        return self._call(BroadcastSend, x, (), options)

    def broadcast_recv(self, shape: object, dtype: object, **options: Unpack[Options]) -> Array:
        """Return what the one member that calls `broadcast_send` sends."""
        return self._call(BroadcastReceive, EMPTY, (shape, dtype), options)

    def send(self, x: object, to: int, **options: Unpack[Timing]) -> None:
        """Send `x` to the member at position `to`, and wait for its `recv`. Each direction has its own keys."""
        self._pair(to, True, options).call(Send, x, (), options)

    def recv(self, shape: object, dtype: object, source: int, **options: Unpack[Receiving]) -> Array:
        """Return what the member at position `source` sends."""
        return self._pair(source, False, options).call(Receive, EMPTY, (shape, dtype), options)

    def barrier(self, **options: Unpack[Timing]) -> None:
        """Wait until every member has arrived."""
        self._call(Barrier, EMPTY, (), options)

    def all_reduce_async(
        self, x: object, merge: str = "add", final: str = "id", **options: Unpack[RingOptions]
    ) -> Handle[Array]:
        """Start `all_reduce`.

        >>> handle = nk.comm.world().all_reduce_async(np.array([nk.rank()]), "min")
        >>> handle.wait()  # other work can go before this line
        array([0])
        """
        return self._start(AllReduce, x, (merge, final), options)

    def reduce_scatter_async(
        self, x: object, merge: str = "add", final: str = "id", **options: Unpack[Options]
    ) -> Handle[Array]:
        """Start `reduce_scatter`."""
        return self._start(ReduceScatter, x, (merge, final), options)

    def all_gather_async(self, x: object, **options: Unpack[Options]) -> Handle[Array]:
        """Start `all_gather`."""
        return self._start(AllGather, x, (), options)

    def all_to_all_async(self, x: object, **options: Unpack[Options]) -> Handle[Array]:
        """Start `all_to_all`."""
        return self._start(AllToAll, x, (), options)

    def broadcast_send_async(self, x: object, **options: Unpack[Options]) -> Handle[Array]:
        """Start `broadcast_send`."""
        return self._start(BroadcastSend, x, (), options)

    def broadcast_recv_async(self, shape: object, dtype: object, **options: Unpack[Options]) -> Handle[Array]:
        """Start `broadcast_recv`."""
        return self._start(BroadcastReceive, EMPTY, (shape, dtype), options)

    def send_async(self, x: object, to: int, **options: Unpack[Timing]) -> Handle[None]:
        """Start `send`, once the group has formed."""
        return self._pair(to, True, options).start(Send, x, (), options)

    def recv_async(self, shape: object, dtype: object, source: int, **options: Unpack[Receiving]) -> Handle[Array]:
        """Start `recv`, once the group has formed."""
        return self._pair(source, False, options).start(Receive, EMPTY, (shape, dtype), options)

    def barrier_async(self, **options: Unpack[Timing]) -> Handle[None]:
        """Start `barrier`."""
        return self._start(Barrier, EMPTY, (), options)

    def _formed(self, timeout: float | None) -> tuple[int, ...]:
        members = self._members
        if members.ranks is None or members.failure:
            forming = AllGatherObject("the forming", {})
            instance = Instance.without_arrays(members, f"of {members.name}", 0, forming, timeout)
            instance.is_local = True
            progress.run(engine(), instance)
        return members.ranks or ()

    def _pair(self, position: SupportsIndex, sends: bool, options: Timing) -> KeySpace:
        """Return the key space of the messages to or from one member."""
        members = self._members
        try:
            position = operator.index(position)
            timeout = as_timeout(options.get("timeout"))
            if not 0 <= position < members.size:
                raise ValueError(f"a member's position is from 0 to {members.size - 1}, not {position}.")
        except (TypeError, ValueError) as error:
            name = f"{'send' if sends else 'recv'} in {members.name} at {user_line()}"
            raise CollectiveArgumentError(f"{name}: {error}") from None
        pairs = self._whole.pairs
        if (position, sends) not in pairs:
            rank, other = engine().rank, self._formed(timeout)[position]
            ends = (rank, other) if sends else (other, rank)
            name = f"from rank {ends[0]} to rank {ends[1]} in {members.name}"
            if other == rank:
                space = loopback.key_space(Membership(name, 1, (rank,)), sends, self._whole)
            else:
                space = KeySpace(Membership(name, 2, ends), name, parent=self._whole)
            # Another thread may have made it meanwhile.
            pairs.setdefault((position, sends), space)
        return pairs[position, sends]

    def __repr__(self) -> str:
        return f"<{self._members.name}: {self._members}>"


@functools.cache
def world() -> Group:
    """Return the group of every rank. Its keys are apart from those of any group that a user makes.

    >>> world = nk.comm.world()
    >>> (world.rank, world.size) == (nk.rank(), nk.world_size())
    True
    """
    size = engine().endpoint.size
    return Group.__new__(Group)._bind("world", "the world", size, tuple(range(size)))
