"""Makes ranks agree where they would differ: on one rank's value, and on the end of a loop."""

import builtins
import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy.lib import format as npy

from nkern.arrays.devices import is_cupy_array, public
from nkern.arrays.transfers import to_device, to_host
from nkern.comm.errors import CollectiveError, ranks_text
from nkern.comm.keyspace import KeySpace
from nkern.comm.operations import EMPTY, AllReduce, BroadcastReceive, BroadcastSend
from nkern.comm.transports.patterns import bytes_of
from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_int
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, PlacementError, TracingError, located
from nkern.infer.layout.placement import Placement, as_placement
from nkern.io import trees
from nkern.io.errors import as_ours, packed, unpacked
from nkern.runtime import world
from nkern.runtime.dispatch import is_tracing
from nkern.runtime.running.collectives import keyspace_of
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import flatten

_Item = TypeVar("_Item")


@located
def from_rank(value: object, rank: int = 0, *, placement: Placement | None = None) -> Any:
    """Return, on every rank, a copy of the array, plain value or tree of them that one rank passes.

    Every rank must call it. The others may pass anything, such as None. Nothing is pickled, so containers come as
    dicts, lists and tuples, unless every rank passes the same ones.

    Args:
        placement: the ranks that call it, by default all the job's.

    >>> settings = {"steps": 100} if nk.rank() == 0 else None
    >>> nk.from_rank(settings)
    {'steps': 100}
    """
    ranks = _callers(placement)
    keyspace = keyspace_of(ranks)
    arrays: dict[str, Array] = {}
    told: dict[str, object] = {"containers": _containers(value)}
    try:
        rank = as_int(rank, "rank")
        if rank not in ranks:
            raise ArgumentError(f"rank is {rank}, but it is called on {ranks_text(ranks)}.", "Name one of those.")
        if rank == world.rank():
            encoded = trees.Encoded(value, "sent")
            arrays = {name: _sendable(name, x) for name, x in encoded.arrays.items()}
            told["tree"] = json.dumps(encoded.node)
            told["arrays"] = {name: _description(x, encoded.arrays[name]) for name, x in arrays.items()}
    except Exception as error:
        failure = as_ours(error, "the value")
        failure.cause = f"on rank {world.rank()}: {failure.cause}"
        told["failure"] = packed(failure)
    everyones = keyspace.all_gather_object("from_rank", {"rank": f"{rank!r:.60}"}, told).details
    for each in everyones:
        if "failure" in each:
            raise unpacked(each["failure"])
    source = everyones[ranks.index(rank)]
    copies = {name: _broadcast(keyspace, arrays.get(name), *about) for name, about in source["arrays"].items()}

    def leaf(kind: str, name: str, _: object) -> object:
        return copies[name][()] if kind == "scalar" else copies[name]

    is_alike = all(each["containers"] == source["containers"] for each in everyones)
    return trees.Decoder(leaf).decode(json.loads(source["tree"]), value if is_alike else None)


def _callers(placement: Placement | None) -> tuple[int, ...]:
    if is_tracing():
        raise TracingError("a traced function would make this call only once.", "Call it outside jit.")
    if placement is None:
        return tuple(range(world.world_size()))
    placement = as_placement(placement).on("cpu")
    world.check_placement(placement)
    if world.rank() not in placement:
        raise PlacementError(f"rank {world.rank()} is not in {placement}.", "Call it only on the placement's ranks.")
    return tuple(sorted(placement.ranks))


def _containers(value: object) -> str | None:
    """Return a digest of a tree's containers and keys, or None if it cannot take another rank's leaves."""
    with contextlib.suppress(RecursionError):
        if next(trees.specs_in(value), None) is None:
            return hashlib.sha256(ascii(flatten(value)[1]).encode()).hexdigest()
    return None


def _sendable(name: str, x: object) -> Array:
    if isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name!r} is a tensor.", "Pass the array that it is made from, or x.local().")
    if hasattr(x, "mask"):
        raise ArgumentTypeError(f"{name!r} is a masked array, which would lose its mask.", "Pass x.filled(value).")
    array = to_host(x) if is_cupy_array(x) else np.asarray(x, order="C")
    if array.dtype.hasobject:
        raise ArgumentTypeError(f"{name!r} is an array of Python objects.", "Pass x.tolist().")
    return array


def _description(array: Array, given: object) -> list[object]:
    dtype = "bfloat16" if dtypes.is_bfloat16(array.dtype) else npy.dtype_to_descr(array.dtype)
    return [array.shape, dtype, is_cupy_array(given)]


def _broadcast(keyspace: KeySpace, array: Array | None, shape: Sequence[int], descr: Any, is_on_gpu: bool) -> Any:
    """Send an array as bytes, so that text, dates and records travel too."""
    copy = np.empty(shape, dtypes.bfloat16() if descr == "bfloat16" else npy.descr_to_dtype(descr))
    if copy.nbytes and array is None:
        keyspace.call(BroadcastReceive, EMPTY, (copy.nbytes, np.uint8), {"out": bytes_of(copy)})
    elif copy.nbytes and array is not None:
        keyspace.call(BroadcastSend, bytes_of(array), (), {"out": bytes_of(copy)})
    return public(to_device(copy)) if is_on_gpu else copy


class _InStep(AllReduce):
    name = "in_step"
    advice = "Every rank must go round the loop. To leave it early, break on all of them at the same item."

    def __init__(self, shape: Shape, dtype: DType, size: int, longest: bool) -> None:
        super().__init__(shape, dtype, size, "max", "id")
        self.terms.update(longest=str(longest))


# What a rank's loader has done. The ranks take the greatest of each place.
_YIELDED, _ENDED, _RAISED = np.eye(3, dtype=np.uint8)


@overload
def in_step(
    iterable: Iterable[_Item], *, longest: Literal[False] = False, placement: Placement | None = None
) -> Iterator[_Item]: ...
@overload
def in_step(
    iterable: Iterable[object], *, longest: bool, fill: object = None, placement: Placement | None = None
) -> Iterator[Any]: ...
@located
def in_step(
    iterable: Iterable[object], *, longest: bool = False, fill: object = None, placement: Placement | None = None
) -> Iterator[Any]:
    """Yield this rank's items, and end on every rank as soon as any has no more.

    As with `zip`, the others have by then drawn one item more, which is dropped. If any rank's loader raises, every
    rank raises a `comm.CollectiveError` that is also the same built-in exception.

    Args:
        longest: go on until no rank has more. One that has run out gets `fill`, such as a batch of no rows.
        placement: the ranks that call it, by default all the job's.

    >>> list(nk.in_step(range(2 + nk.rank())))  # rank 0 has the fewest items
    [0, 1]
    """
    if fill is not None and not longest:
        raise ArgumentError("fill is for the ranks that run out while others go on.", "Pass longest=True too.")
    return _stepped(_drawn(iterable), bool(longest), fill, _callers(placement))


def _drawn(iterable: Iterable[_Item]) -> Iterator[_Item]:
    """A generator starts its loader at the first item, where a failure reaches every rank, and stays ended."""
    yield from iterable


def _stepped(items: Iterator[object], longest: bool, fill: object, ranks: tuple[int, ...]) -> Iterator[object]:
    while True:
        item = fill
        failure = None
        try:
            item = next(items)
            own = _YIELDED
        except StopIteration:
            own = _ENDED
        except Exception as error:
            own = _RAISED
            failure = error
        anyones = own if len(ranks) == 1 else keyspace_of(ranks).call(_InStep, own, (longest,), {})
        has_yielded, has_ended, has_raised = anyones.tolist()
        if has_raised:
            raise _shared_failure(ranks, failure) from failure
        if not has_yielded or (has_ended and not longest):
            return
        yield item


def _shared_failure(ranks: tuple[int, ...], failure: Exception | None) -> Error:
    """Return the same error on every rank, so that they all take the same `except` clause."""
    mine = []
    if failure is not None:
        mine = [f"{type(failure).__name__}: {failure}", *(kind.__name__ for kind in type(failure).__mro__)]
    everyones = keyspace_of(ranks).all_gather_object("in_step", {}, mine).details
    first = next(filter(None, everyones))
    text, *kinds = first
    failed = [rank for rank, each in zip(ranks, everyones, strict=True) if each == first]
    error = _also_built_in(f"the loader of {ranks_text(failed)} raised {text}", kinds)
    error.locate("in_step")
    return error


def _also_built_in(cause: str, kinds: Sequence[str]) -> Error:
    """Return an error that is also the first of these built-in exceptions that a message alone can make."""
    for name in kinds:
        kind = vars(builtins).get(name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):
                error: Error = type("LoaderError", (CollectiveError, kind), {"kind": "loader_failed"})(cause)
                return error
    return CollectiveError(cause)
