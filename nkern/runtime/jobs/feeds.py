"""Checks what a launch is fed, and holds it as tensors that nothing else can change."""

from collections.abc import Mapping

import numpy as np

from nkern.arrays import memory
from nkern.arrays.transfers import copied
from nkern.infer import dtypes
from nkern.infer.builder.naming import NamedGraph
from nkern.infer.builder.sources import is_wider_kind, resized
from nkern.infer.errors import ArgumentTypeError, DTypeError, JobError, ShapeError
from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.graph import Value
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.runtime import dispatch, tape, world
from nkern.runtime.intake import own_part
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array


def checked_feeds(names: NamedGraph, feeds: object) -> Mapping[str, object]:
    """Return the feeds, having refused a name that the job cannot be fed."""
    if feeds is None:
        return {}
    if not isinstance(feeds, Mapping):
        raise ArgumentTypeError(f"feeds is a {type(feeds).__name__}.", "Pass a dict, whose keys are ops' names.")
    known = {name for name, _ in names.arguments if name}
    for name in feeds.keys() - known:
        fix = f"They are {sorted(known)[:20]}."
        raise JobError(f"{name!r:.80} is not an input or a variable.", fix, "op_not_found")
    return feeds


def as_traced(feed: object, traced: object) -> object:
    """Return the feed of a number that a `jit` function was given, in that number's type if it has one for it."""
    if isinstance(feed, Key):
        return feed.bits
    return float(feed) if type(traced) is float and isinstance(feed, int) else feed


def held(name: str, feed: object, spec: TensorSpec) -> Tensor:
    """Return a feed of a global tensor. One that is already a tensor keeps its layout until the run."""
    x = feed if isinstance(feed, Tensor) else plain_array(feed)
    if x.shape != spec.shape:
        raise ShapeError(f"{name!r} was fed shape {x.shape}, but has shape {spec.shape}.")
    if is_wider_kind(x.dtype, spec.dtype):
        raise DTypeError(f"{name!r} was fed {x.dtype}, but holds {spec.dtype}.", "Cast it with astype.")
    if isinstance(x, Tensor):
        return tape.snapshot(x)
    if spec.dtype in dtypes.INTEGERS and x.size and not np.can_cast(x.dtype, spec.dtype):
        values = x if isinstance(x, np.ndarray) else copied(x, "cpu")
        for end in (values.min(), values.max()):
            dtypes.scalar_array(int(end), spec.dtype)
    return Tensor._holding(spec.resolved(), *own_part(x, spec.resolved(), world.rank()))


def held_part(name: str, feed: object, spec: TensorSpec, may_be_smaller: bool) -> Tensor:
    """Return a feed of a part of a mirrored tensor. Each rank feeds only its own, so nothing may move."""
    if world.rank() not in spec.placement:
        return Tensor._holding(spec, None)
    if isinstance(feed, Tensor) and not feed.spec.is_broadcast:
        raise ShapeError(f"{name!r} is mirrored, but was fed a tensor that is {feed.sbp}.", "Feed x.local().")
    array = plain_array(feed.local() if isinstance(feed, Tensor) else feed)
    if may_be_smaller and array.shape != spec.shape:
        if array.ndim != spec.ndim or any(n > bound for n, bound in zip(array.shape, spec.shape, strict=True)):
            raise ShapeError(f"{name!r} was fed shape {array.shape}, which is not within its bound {spec.shape}.")
        spec = resized(spec, array.shape)
    return held(name, array, spec)


def fitted(x: Tensor, spec: TensorSpec) -> Tensor:
    """Return a tensor as a plan's input of this spec takes it: in its dtype and layout, and row-major."""
    x._check_usable()
    if x.dtype != spec.dtype or not same_layout(x.spec, spec):
        x = dispatch.call("feed", _converted, (x,), spec)
    if x._shard is not None and not x._shard.flags.c_contiguous:
        return Tensor._holding(spec, memory.copy(x._shard), x._fingerprint)
    return x if x.spec is spec else Tensor._holding(spec, x._shard, x._fingerprint)


def _converted(x: Value, spec: TensorSpec) -> Value:
    return x.graph.box(x.astype(spec.dtype), spec)
