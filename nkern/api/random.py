"""Keys, and the draws that make a tensor from nothing but a key and a layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import optree

from nkern.api.creation import How, Where
from nkern.api.public import TensorLike, public
from nkern.infer import dtypes
from nkern.infer.arguments import ShapeLike, as_axis, as_int
from nkern.infer.dtypes import DTypeLike
from nkern.infer.errors import ArgumentError, ArgumentTypeError, RangeError
from nkern.infer.functions import random as composites
from nkern.infer.functions.marks import takes
from nkern.infer.functions.random_keys import Key, as_number, bits_of
from nkern.infer.functions.registry import Composite
from nkern.infer.functions.relayout import moved
from nkern.infer.ir.graph import Value
from nkern.infer.ir.numbers import Number
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.primitives.elementwise import Operand
from nkern.infer.primitives.sampling import threefry_words
from nkern.runtime.dispatch import call
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import current_trace
from nkern.runtime.trees import NAMESPACE

_register: Any = optree.register_pytree_node
_register(Key, lambda x: ([x.bits], None), lambda _, leaves: Key(*leaves), namespace=NAMESPACE)


def _signed(given: object) -> int:
    x = as_int(given, "a seed, or what is folded into a key,")
    if not -(2**63) <= x < 2**64:
        raise RangeError(f"the number {x} does not fit 64 bits.")
    return (x + 2**63) % 2**64 - 2**63


def _plain_block(key: int, counter: object) -> int:
    low, high = threefry_words(*(x >> at & 2**32 - 1 for x in (int(key), _signed(counter)) for at in (0, 32)))
    return _signed(low | high << 32)


def _block(name: str, key: object, counter: object) -> object:
    """Python works out the keys of numbers, so they cost no launch and every rank has them."""
    if isinstance(counter, Number) and counter.index in counter.tape.varying:
        # In a loop that would take Python at each iteration.
        _signed(counter.example)
        counter = call(name, lambda x: x, (counter,))
    if isinstance(counter, Tensor):
        return call(name, composites.block, (key, counter))
    if isinstance(key, Tensor):
        signed = counter.tape.apply(_signed, counter) if isinstance(counter, Number) else _signed(counter)
        return call(name, composites.block, (key, signed))
    traced = [x for x in (key, counter) if isinstance(x, Number)]
    return traced[0].tape.apply(_plain_block, key, counter) if traced else _plain_block(cast(int, key), counter)


@public
def key(seed: TensorLike) -> Key:
    """Return the key of an integer of up to 64 bits. Every rank must pass the same."""
    return Key(_block("key", 0, seed))


@public
def split(key: Key, num: int = 2) -> tuple[Key, ...]:
    """Return `num` keys that are independent of each other and of `key`.

    >>> first, second = nk.random.split(nk.random.key(0))
    >>> float(nk.random.uniform(first)) == float(nk.random.uniform(second))
    False
    """
    bits = bits_of(key)
    if as_int(num, "num") < 0:
        raise ArgumentError(f"a key cannot be split into {num}.")
    return tuple(Key(_block("split", bits, composites.SPLIT + index)) for index in range(num))


@public
def fold_in(key: Key, data: TensorLike) -> Key:
    """Return an independent key for each integer `data`, such as a step's number. It may be a 0-d tensor."""
    return Key(_block("fold_in", _block("fold_in", bits_of(key), composites.FOLD), data))


_Layout = tuple[ShapeLike, DTypeLike, Where, How]


@takes(scalars=(0, 1, 2), none=(1, 2))
def _created(
    key: Operand, a: Operand | None, b: Operand | None, draw: Composite, count: int, layout: _Layout, *options: object
) -> Value:
    result: Value = draw(current_trace().graph, TensorSpec.create(*layout), key, *(a, b)[:count], *options)
    return result


def _create(draw: Composite, key: Key, parameters: Sequence[object], layout: _Layout, *options: object) -> Tensor:
    """Call a composite of up to two parameters, which makes a tensor of a shape, dtype, placement and SBP."""
    operands = (bits_of(key), *map(as_number, parameters), None, None)[:3]
    return call(draw.__name__, _created, operands, draw, len(parameters), layout, *options)


@public
def uniform(
    key: Key,
    shape: ShapeLike = (),
    dtype: DTypeLike = dtypes.float32,
    placement: Where = None,
    sbp: How = None,
    *,
    low: float = 0.0,
    high: float = 1.0,
) -> Tensor:
    """Return floats spread evenly from `low` up to `high`, which never comes, even by rounding."""
    is_unit = type(low) in (int, float) and type(high) in (int, float) and (low, high) == (0, 1)
    if low is None or high is None:
        raise ArgumentTypeError("low and high must be numbers.")
    return _create(composites.uniform, key, (None, None) if is_unit else (low, high), (shape, dtype, placement, sbp))


@public
def normal(
    key: Key, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return floats from the normal distribution of mean 0 and variance 1.

    >>> key = nk.random.key(0)
    >>> nk.array_equal(nk.random.normal(key, (6,), sbp=nk.S(0)), nk.random.normal(key, (6,)))
    True
    """
    return _create(composites.normal, key, (), (shape, dtype, placement, sbp))


@public
def integers(
    key: Key,
    shape: ShapeLike,
    low: int,
    high: int,
    dtype: DTypeLike = dtypes.int64,
    placement: Where = None,
    sbp: How = None,
) -> Tensor:
    """Return integers from `low` up to but not including `high`, each as likely as any other.

    >>> nk.random.integers(nk.random.key(0), (5,), 1, 7).tolist()
    [2, 1, 2, 2, 4]
    """
    is_narrow = isinstance(low, int) and isinstance(high, int) and high - low <= 2**32
    return _create(composites.integers, key, (low, high), (shape, dtype, placement, sbp), is_narrow)


@takes(scalars=(0,))
def _bernoulli_like(key: Operand, p: Value, placement: Where, sbp: How) -> Value:
    return composites.bernoulli(p.graph, replace(p.spec.resolved().moved(placement, sbp), dtype=dtypes.bool_), key, p)


@public
def bernoulli(
    key: Key, p: TensorLike = 0.5, shape: ShapeLike | None = None, placement: Where = None, sbp: How = None
) -> Tensor:
    """Return bools that are true with probability `p`. Without `shape`, they have the shape and layout of `p`."""
    if p is None:
        raise ArgumentTypeError("p must be a number or a tensor.")
    if shape is None and isinstance(p, Tensor):
        return call("bernoulli", _bernoulli_like, (bits_of(key), p), placement, sbp)
    if shape is None:
        shape = () if isinstance(p, Number) else np.shape(cast(Any, p))
    if placement is None and isinstance(p, Tensor):
        placement = p.placement
    return _create(composites.bernoulli, key, (p,), (shape, dtypes.bool_, placement, sbp))


@takes(scalars=(0,))
def _permuted(key: Operand, x: Value, axis: int, placement: Where, sbp: How) -> Value:
    return composites.shuffled(key, moved(x, placement, sbp), axis)


@public
def permutation(key: Key, x: TensorLike, axis: int = 0, placement: Where = None, sbp: How = None) -> Tensor:
    """Return a tensor in a random order along an axis, or for an integer `x`, the int64 from 0 to `x - 1` in one.

    A tensor keeps its layout unless it is given another. The order depends only on the key and the length.

    >>> nk.random.permutation(nk.random.key(0), 5).tolist()
    [4, 1, 0, 2, 3]
    """
    if isinstance(x, int | np.integer | Number):
        as_axis(axis, 1)
        return _create(composites.permutation, key, (), (as_int(x, "the length"), dtypes.int64, placement, sbp))
    return call("permutation", _permuted, (bits_of(key), x), axis, placement, sbp)
