"""Groups of ranks, and their blocking collectives."""

import collections
import contextlib
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from nkern.comm import reduction
from nkern.comm.environment import environment
from nkern.comm.errors import CollectiveArgumentError
from nkern.comm.meeting import Meeting
from nkern.infer import dtypes
from nkern.infer.arguments import Shape, as_shape
from nkern.infer.dtypes import Array, DType
from nkern.infer.errors import Error

Key = int | str

# Shared by every `Group` object of one key and membership, so that making it again continues its numbering.
_numbers: dict[tuple[str, tuple[int, ...]], Iterator[int]] = collections.defaultdict(itertools.count)


class Options(TypedDict, total=False):
    """The keywords that every collective takes.

    Attributes:
        instance: with `frame` and `iteration`, names the collective. By default it is the group's next number.
        timeout: the seconds to wait for the other members.
        out: the array to write the result to.
    """

    instance: Key | None
    frame: int
    iteration: int
    timeout: float | None
    out: Array | None


class Group:
    """Some of the job's ranks. Only its members make it, and making it sends nothing.

    Attributes:
        ranks: the members, in order of world rank.
        rank: this process's position among them.
    """

    def __init__(self, key: Key, *, ranks: Sequence[int]) -> None:
        here = environment()
        try:
            self.ranks = tuple(sorted(map(operator.index, ranks)))
            self._name = f"group {_key_text(key)}"
        except TypeError as error:
            raise CollectiveArgumentError(f"a group needs an int or str key and a list of ranks: {error}") from None
        if len(set(self.ranks) & set(range(here.size))) != len(self.ranks) or here.rank not in self.ranks:
            raise CollectiveArgumentError(
                f"rank {here.rank} of {here.size} cannot make {self._name} of ranks {list(self.ranks)}.",
                "List distinct ranks of this job, and make the group only on its members.",
            )
        self.key, self.size, self.rank = key, len(self.ranks), self.ranks.index(here.rank)

    def all_reduce(self, x: Any, merge: str = "add", final: str = "id", **options: Unpack[Options]) -> Array:
        """Return every member's `x` merged by "add", "mul", "min" or "max". "div" then divides by the group's size."""
        with self._meeting("all_reduce", options) as meeting:
            x = _mergeable(x, merge, final)
            result = _result(x.shape, x.dtype, options, x)
        reduction.all_reduce(meeting, f"{_text(x)} merge={merge} final={final}", x, result, merge, final)
        return _delivered(result, options)

    def reduce_scatter(self, x: Any, merge: str = "add", final: str = "id", **options: Unpack[Options]) -> Array:
        """Return this member's part of `all_reduce`, cut along axis 0 as `np.array_split` cuts."""
        with self._meeting("reduce_scatter", options) as meeting:
            x = _mergeable(x, merge, final)
            parts = self._parts(x)
            result = _result(parts[self.rank].shape, x.dtype, options, x)
        meeting.agree("reduce_scatter", f"{_text(x)} merge={merge} final={final}")
        reduction.reduce_scatter(meeting, parts, result, merge, final)
        return _delivered(result, options)

    def all_gather(self, x: Any, **options: Unpack[Options]) -> Array:
        """Return the members' arrays joined on axis 0, along which they may differ. Scalars make a vector."""
        with self._meeting("all_gather", options) as meeting:
            x = _array(x)
            _check_out(options, x.dtype)
        out = options.get("out")
        details = meeting.agree("all_gather", str(x.dtype), [x.shape, None if out is None else out.shape])
        shapes = [tuple(shape) for shape, _ in details]
        if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            raise meeting.mismatch("shape", [str(shape) for shape in shapes], "Only the first axis may differ.")
        bounds = list(itertools.accumulate(shape[0] if shape else 1 for shape in shapes))
        shape = (bounds[-1], *x.shape[1:])
        if any(given is not None and tuple(given) != shape for _, given in details):
            raise meeting.mismatch("the result", [f"out={given}" for _, given in details], f"Its shape is {shape}.")
        result = _result(shape, x.dtype, options, x)
        meeting.transfer(
            [(rank, x) for rank in self.ranks], list(zip(self.ranks, np.split(result, bounds), strict=False))
        )
        return _delivered(result, options)

    def all_to_all(self, x: Any, **options: Unpack[Options]) -> Array:
        """Send member i part i of `np.array_split(x, size)`, and return the parts that arrive, joined on axis 0."""
        with self._meeting("all_to_all", options) as meeting:
            x = _array(x)
            parts = self._parts(x)
            result = _result((len(parts[self.rank]) * self.size, *x.shape[1:]), x.dtype, options, x)
        meeting.agree("all_to_all", _text(x))
        meeting.transfer(*(list(zip(self.ranks, blocks, strict=True)) for blocks in (parts, self._parts(result))))
        return _delivered(result, options)

    def broadcast_send(self, x: Any, **options: Unpack[Options]) -> Array:
        """Send `x` to the other members, which call `broadcast_recv`, and return it."""
        with self._meeting("broadcast", options) as meeting:
            x = _array(x)
            result = _result(x.shape, x.dtype, options, x)
        return _delivered(self._broadcast(meeting, x, result), options)

    def broadcast_recv(self, shape: Any, dtype: Any, **options: Unpack[Options]) -> Array:
        """Return what the one member that calls `broadcast_send` sends."""
        with self._meeting("broadcast", options) as meeting:
            result = _result(as_shape(shape), dtypes.as_dtype(dtype), options)
        return _delivered(self._broadcast(meeting, None, result), options)

    def barrier(
        self, *, instance: Key | None = None, frame: int = 0, iteration: int = 0, timeout: float | None = None
    ) -> None:
        """Wait until every member has arrived."""
        with self._meeting(
            "barrier", Options(instance=instance, frame=frame, iteration=iteration, timeout=timeout)
        ) as meeting:
            pass
        meeting.agree("barrier", "")

    def _broadcast(self, meeting: Meeting, x: Array | None, result: Array) -> Array:
        sends = meeting.agree("broadcast", _text(result), x is not None)
        if sum(sends) != 1:
            roles = ["sends" if sending else "receives" for sending in sends]
            raise meeting.mismatch("the sender", roles, "Exactly one member must call broadcast_send.")
        meeting.transfer(
            [] if x is None else [(rank, x) for rank in self.ranks], [(self.ranks[sends.index(True)], result)]
        )
        return result

    def _parts(self, x: Array) -> list[Array]:
        if x.ndim == 0:
            raise ValueError("a scalar cannot be cut into parts.")
        return np.array_split(x, self.size)

    @contextlib.contextmanager
    def _meeting(self, op: str, options: Options) -> Iterator[Meeting]:
        """Name a collective. If the block finds a bad argument, the other members are told, and all raise."""
        instance, timeout = options.get("instance"), options.get("timeout")
        try:
            key = f"number {next(_numbers[self._name, self.ranks])}" if instance is None else _key_text(instance)
            frame, iteration = (operator.index(options.get(name, 0)) for name in ("frame", "iteration"))  # type: ignore[arg-type]
        except TypeError as error:
            raise CollectiveArgumentError(
                f"{op}: an instance is an int or str, and the rest of its key ints: {error}"
            ) from None
        key += f" (frame {frame}, iteration {iteration})" if frame or iteration else ""
        meeting = Meeting(f"{key} in {self._name}", self.ranks)
        try:
            if unknown := set(options) - set(Options.__annotations__):
                raise TypeError(f"there is no option {min(unknown)!r}.")
            if timeout is not None and not timeout > 0:
                raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}.")
            meeting.timeout = timeout
            yield meeting
        except (Error, TypeError, ValueError, MemoryError) as error:
            meeting.agree(op, "", problem=str(error))

    def __repr__(self) -> str:
        return f"Group({self.key!r}, ranks={list(self.ranks)})"


def world() -> Group:
    """Return the group of every rank. Its keys are apart from those of any group that a user makes."""
    group = Group("world", ranks=range(environment().size))
    group._name = "the world"
    return group


def _key_text(key: Key) -> str:
    return json.dumps(key, ensure_ascii=False) if isinstance(key, str) else str(operator.index(key))


def _text(x: Array) -> str:
    return f"{x.shape} {x.dtype}"


def _array(x: Any) -> Array:
    if hasattr(x, "sbp"):
        raise TypeError("collectives take arrays, not tensors. Pass x.local(), or use x.to().")
    array = np.asarray(x)
    return array.astype(dtypes.as_dtype(array.dtype), copy=False)


def _mergeable(x: Any, merge: str, final: str) -> Array:
    array = _array(x)
    if merge not in reduction.MERGES or final not in reduction.FINALS:
        raise ValueError(f"merge is one of {list(reduction.MERGES)} and final one of {list(reduction.FINALS)}.")
    if final == "div" and array.dtype == dtypes.bool_:
        raise TypeError("bools cannot be divided.")
    return array


def _check_out(options: Options, dtype: DType, shape: Shape | None = None) -> None:
    out = options.get("out")
    if out is None:
        return
    if (
        not isinstance(out, np.ndarray)
        or not out.flags.writeable
        or out.dtype != dtype
        or shape not in (None, out.shape)
    ):
        raise ValueError(f"out must be a writable array of {dtype}{'' if shape is None else f' and shape {shape}'}.")


def _result(shape: Shape, dtype: DType, options: Options, x: Array | None = None) -> Array:
    """Return contiguous memory for the result that is apart from `x`: `out` itself if it will do."""
    _check_out(options, dtype, shape)
    out = options.get("out")
    if out is None or not out.flags.c_contiguous or (x is not None and np.may_share_memory(x, out)):
        return np.empty(shape, dtype)
    return out


def _delivered(result: Array, options: Options) -> Array:
    out = options.get("out")
    if out is None or out is result:
        return result
    out[...] = result
    return out
