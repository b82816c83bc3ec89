"""Functions whose result's shape, or Python value, depends on the data. They read it, so they cannot be traced."""

from typing import Any, NamedTuple

import numpy as np

from nkern.api import functions
from nkern.api.creation import asarray
from nkern.api.public import TensorLike, public
from nkern.infer.arguments import as_int
from nkern.infer.functions import sets, shapes, tiling
from nkern.runtime.dispatch import as_operand, call, call_many
from nkern.runtime.methods import selecting
from nkern.runtime.tensor import Tensor


class UniqueAllResult(NamedTuple):
    """What `unique_all` returns."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    """What `unique_counts` returns."""

    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    """What `unique_inverse` returns."""

    values: Tensor
    inverse_indices: Tensor


@public
def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """Return the positions of the true elements along each axis, each on the rank that holds its element.

    >>> rows, columns = nk.nonzero(nk.asarray([[0, 5], [7, 0]]))
    >>> rows.tolist(), columns.tolist()
    ([0, 1], [1, 0])
    """
    return selecting.nonzero(x)


@public
def flatnonzero(x: TensorLike, /) -> Tensor:
    """Return the positions of the true elements in the flattened tensor."""
    return selecting.nonzero(functions.reshape(x, -1))[0]


@public
def argwhere(x: TensorLike, /) -> Tensor:
    """Return a row for each true element, which holds its position along each axis."""
    tensor = call("argwhere", shapes.at_least, (x,), 0)
    return functions.stack(selecting.nonzero(functions.atleast_1d(tensor)), 1)[:, : tensor.ndim]


@public
def repeat(x: TensorLike, /, repeats: TensorLike, axis: int | None = None) -> Tensor:
    """Return each slice along an axis, or each element, so many times running. `jit` takes only one fixed count."""
    if not isinstance(repeats, list | tuple) and (isinstance(repeats, np.generic) or not hasattr(repeats, "shape")):
        return call("repeat", tiling.repeat_evenly, (x,), as_int(repeats, "repeats"), axis)
    found = selecting.read_counts("repeat", tiling.count_repeats, (x, repeats), axis)
    return call("repeat", tiling.repeat_each, (x, repeats), axis, found)


def _unique(
    x: TensorLike, *, index: bool = False, inverse: bool = False, counts: bool = False, equal_nan: bool = False
) -> list[Tensor]:
    """Return the distinct elements, and then those of the other results that are asked for."""
    tensor = asarray(x)
    line, begins, *order = call_many("unique", sets.sorted_runs, (tensor,), bool(index or inverse), equal_nan)
    found = [line[begins]]
    if index:
        found.append(order[0][begins])
    if inverse:
        found.append(call("unique", sets.inverse_indices, (begins, order[0]), tensor.shape))
    if counts:
        found.append(call("unique", sets.run_lengths, selecting.nonzero(begins), tensor.size))
    return found


@public
def unique_values(x: TensorLike, /) -> Tensor:
    """Return the distinct elements, sorted. Each NaN is distinct."""
    return _unique(x)[0]


@public
def unique_counts(x: TensorLike, /) -> UniqueCountsResult:
    """Return `unique_values`, and how often each occurs."""
    return UniqueCountsResult(*_unique(x, counts=True))


@public
def unique_inverse(x: TensorLike, /) -> UniqueInverseResult:
    """Return `unique_values`, and each element's position among them."""
    return UniqueInverseResult(*_unique(x, inverse=True))


@public
def unique_all(x: TensorLike, /) -> UniqueAllResult:
    """Return `unique_values`, where each first occurs, each element's position among them, and their counts."""
    return UniqueAllResult(*_unique(x, index=True, inverse=True, counts=True))


@public
def unique(
    x: TensorLike, /, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """Return what `np.unique` does for a flattened array. Here all NaNs are one.

    >>> values, counts = nk.unique(nk.asarray([3, 1, 3], sbp=nk.S(0)), return_counts=True)
    >>> values.tolist(), counts.tolist()
    ([1, 3], [1, 2])
    """
    found = _unique(x, index=return_index, inverse=return_inverse, counts=return_counts, equal_nan=True)
    return tuple(found) if found[1:] else found[0]


@public
def allclose(a: TensorLike, b: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Return whether `isclose` holds everywhere. It reads a value, so every rank must call it.

    >>> nk.allclose(nk.asarray([0.1]) * 3, [0.3])
    True
    """
    return bool(functions.all(functions.isclose(a, b, rtol, atol, equal_nan)))


@public
def array_equal(a: TensorLike, b: TensorLike, /) -> bool:
    """Return whether the shapes and the elements are equal. It reads a value, so every rank must call it."""
    return as_operand(a).shape == as_operand(b).shape and bool(functions.all(functions.equal(a, b)))
