"""Einstein summation, as matmuls of two operands at a time, in the order that NumPy's search picks."""

import math
import string
from collections.abc import Iterator

import numpy as np

from nkern.infer import dtypes
from nkern.infer.errors import ArgumentError, ArgumentTypeError, ShapeError
from nkern.infer.functions.diagonals import diagonal
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.registry import function
from nkern.infer.functions.shapes import broadcast_to, reshape, transpose
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import shards
from nkern.infer.primitives.elementwise import astype

# A value, and a letter for each of its axes.
Term = tuple[Value, str]


@function
def einsum(subscripts: str, /, *operands: Value, optimize: bool | str = True) -> Value:
    """Return the sum of products that subscripts such as "ij,jk->ik" describe.

    With `optimize=False` the operands are multiplied from left to right, and otherwise in an order that is cheap.

    >>> nk.einsum("ij,j->i", nk.asarray([[1, 2], [3, 4]]), [1, 10]).tolist()
    [21, 43]
    """
    labels, output = parsed(subscripts, [x.ndim for x in operands])
    dtype = dtypes.promote(*(x.dtype for x in operands))
    extents: dict[str, int] = {}
    for x, letters in zip(operands, labels, strict=True):
        for letter, extent in zip(letters, x.shape, strict=True):
            if extents.setdefault(letter, extent) not in (1, extent) and extent != 1:
                raise ShapeError(f"in {subscripts!r}, one label has the extents {extents[letter]} and {extent}.")
            extents[letter] = extents[letter] if extent == 1 else extent
    terms = [_distinct(astype(x, dtype), letters, extents) for x, letters in zip(operands, labels, strict=True)]
    searches = optimize is not False and len(terms) > 2
    for step in _path(terms, output) if searches else [range(len(terms))]:
        *others, first = (terms.pop(at) for at in sorted(step, reverse=True))
        while others:
            second = others.pop()
            first = _product(first, second, output + "".join(letters for _, letters in terms + others))
        terms.append(first)
    x, letters = _summed(terms[0], output)
    return transpose(x, [letters.index(letter) for letter in output])


def parsed(subscripts: object, ndims: list[int]) -> tuple[list[str], str]:
    """Return each operand's labels and the result's, with letters in place of the ellipses."""
    if not isinstance(subscripts, str):
        raise ArgumentTypeError("the first argument must be the subscripts.", 'Pass text such as "ij,jk->ik".')
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [letter for letter in string.ascii_letters if letter not in subscripts]
    if any(set(term.replace("...", "", 1)) - set(string.ascii_letters) for term in (*terms, right)):
        raise ArgumentError(f"{subscripts!r} is not subscripts.", 'Use letters, "...", "," and one "->".')
    if len(terms) != len(ndims):
        raise ArgumentError(f"{subscripts!r} is for {len(terms)} operands, not {len(ndims)}.")
    counts = [ndim - len(term.replace("...", "")) for ndim, term in zip(ndims, terms, strict=True)]
    if any(count < 0 or (count and "..." not in term) for count, term in zip(counts, terms, strict=True)):
        raise ShapeError(f"{subscripts!r} does not have a label for each axis.")
    common = "".join(spare[: max(counts)])
    if len(common) < max(counts) or (common and arrow and "..." not in right):
        raise ArgumentError(f'the result of {subscripts!r} has no place for the axes of "...".')
    once = "".join(sorted(letter for letter in left if left.count(letter) == 1 and letter.isalpha()))
    output = right.replace("...", common) if arrow else common + once
    if len(set(output)) != len(output) or set(output) - set(left + common):
        raise ArgumentError(f"the result of {subscripts!r} repeats a label, or has one that no operand does.")
    return [term.replace("...", common[len(common) - n :]) for term, n in zip(terms, counts, strict=True)], output


def _distinct(x: Value, letters: str, extents: dict[str, int]) -> Term:
    """Broadcast each axis to its label's extent, and take the diagonal of those that share a label."""
    x = broadcast_to(x, [extents[letter] for letter in letters])
    for first, second in diagonals_of(letters):
        x = diagonal(x, 0, first, second)
        letters = after_diagonal(letters, first)
    return x, letters


def diagonals_of(letters: str) -> Iterator[tuple[int, int]]:
    """Give the two axes of each diagonal that has to be taken, in turn, until no label is repeated."""
    while len(set(letters)) < len(letters):
        first = next(axis for axis, letter in enumerate(letters) if letters.count(letter) > 1)
        yield first, letters.index(letters[first], first + 1)
        letters = after_diagonal(letters, first)


def after_diagonal(letters: str, axis: int) -> str:
    """Return the labels once an axis and the next with its label have become a diagonal, which comes last."""
    return letters.replace(letters[axis], "", 2) + letters[axis]


def _path(terms: list[Term], output: str) -> list[tuple[int, ...]]:
    blanks = [np.broadcast_to(False, x.shape) for x, _ in terms]
    subscripts = f"{','.join(letters for _, letters in terms)}->{output}"
    return np.einsum_path(subscripts, *blanks, optimize=("greedy", 2**62))[0][1:]


def _summed(term: Term, wanted: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    return reduce(x, "sum", axes, False), "".join(letter for letter in letters if letter in wanted)


def _product(first: Term, second: Term, wanted: str) -> Term:
    terms = [_summed(first, wanted + second[1]), _summed(second, wanted + first[1])]
    (a, left), (b, right) = terms
    extents = dict(zip(left + right, a.shape + b.shape, strict=True))
    split = {letter for x, letters in terms for axis, letter in enumerate(letters) if shards.is_split(x.spec, axis)}

    def group(letters: str, is_shared: bool, is_wanted: bool) -> str:
        """Axes that are joined keep their split only if it leads."""
        chosen = (x for x in letters if (x in left and x in right) == is_shared and (x in wanted) == is_wanted)
        return "".join(sorted(chosen, key=lambda letter: letter not in split))

    def arranged(x: Value, letters: str, groups: list[str]) -> Value:
        ordered = transpose(x, [letters.index(letter) for letter in "".join(groups) if letter in letters])
        return reshape(ordered, [math.prod(extents[y] for y in each if y in letters) for each in groups])

    batch = group(left, is_shared=True, is_wanted=True)
    inner = group(left, is_shared=True, is_wanted=False)
    rows = group(left, is_shared=False, is_wanted=True)
    columns = group(right, is_shared=False, is_wanted=True)
    kept = batch + rows + columns
    if not inner or not (rows or columns):
        product = arranged(a, left, list(kept + inner)) * arranged(b, right, list(kept + inner))
        return _summed((product, kept + inner), wanted)
    product = arranged(a, left, [*batch, rows, inner]) @ arranged(b, right, [*batch, inner, columns])
    return reshape(product, [extents[letter] for letter in kept]), kept
