"""Gives each tensor 64 bits that say how it was made. Ranks that ran the same program have the same.

A fingerprint is the hash of a record: a digest of the ops, and then a word for each thing that they read. A tensor's
word is its fingerprint. That of a number or an array is its bits or its checksum, in a tuple. Python's hash of tuples
of integers is the same in every process. A world of one computes none of this.
"""

import collections
import itertools
import mmap
import operator
import os
import struct
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import memory
from nkern.arrays.checksums import checksum
from nkern.comm.errors import Failure
from nkern.comm.matching.keys import digest
from nkern.infer.errors import launched_at
from nkern.infer.ir.graph import Leaf
from nkern.infer.ir.numbers import Number
from nkern.infer.ir.recipes import Recipe, SourceKind
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.plan import Plan

Record = tuple[Any, ...]
# Some code and the offset of an instruction in it, or else a `file:line` and nothing.
Place = tuple[CodeType | str, int]
# A record, followed by the place at which it was made.
PlacedRecord = tuple[Record, CodeType | str, int]
# The word of a number or an array.
Word = tuple[int, ...]

# The latest records, by which a mismatch is traced to its cause. New tensors' are also kept apart, and so for longer.
history: collections.deque[PlacedRecord] = collections.deque(maxlen=8192)
# Those of native calls, once there are any: lists of records and of code objects, and an array of offsets.
native_history: list[Any] = []
origins: collections.deque[PlacedRecord] = collections.deque(maxlen=4096)

_SAMPLED_FROM, _SAMPLES = 2**22, 64
_serials = itertools.count(1)
_as_float = struct.Struct("d").pack
_as_bits = struct.Struct("q").unpack


def user_place(depth: int = 1) -> Place:
    """Return where the innermost caller outside nkern is. Its line is worked out only if it is needed.

    Each frame that is looked at has to be made an object, so the search starts at a `depth` that it cannot be above.
    """
    line = launched_at.get()
    if line:
        return line, 0
    try:
        frame = sys._getframe(depth)
    except ValueError:
        return "?", 0
    while frame.f_globals.get("__name__", "").startswith("nkern.") and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def remembered() -> list[PlacedRecord]:
    """Return all the records that are kept, with their places."""
    native = [(record, code, int(offset)) for record, code, offset in zip(*native_history, strict=False) if record]
    return [*origins.copy(), *native, *history.copy()]


def noted(record: Record, depth: int) -> int:
    """Add a record to the history, and return its fingerprint."""
    history.append((record, *user_place(depth)))
    return hash(record)


def line_at(code: CodeType | str, offset: int) -> str:
    """Return a place as `file:line`."""
    if isinstance(code, str):
        return code
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), "?")
    return f"{os.path.basename(code.co_filename)}:{line}"


def number_word(number: object) -> Word:
    """Return the word of a Python or NumPy number. Those that are equal have the same."""
    if type(number) is float:
        return _as_bits(_as_float(number))
    if isinstance(number, complex | np.complexfloating):
        return _as_bits(_as_float(number.real)) + _as_bits(_as_float(number.imag))
    if isinstance(number, int | np.integer) and abs(int(number)) >= 2**53:
        return (int(number),)
    return _as_bits(_as_float(number))


def array_word(array: Any) -> Word:
    """Return the word of an array that every rank is taken to hold. NumPy's scalar has that of Python's number."""
    if type(array) is np.ndarray and not array.ndim:
        return number_word(array.item())
    return (checksum(array),)


def sampled_word(array: Any) -> Word | None:
    """Return a word for a large memory map, of which a rank should read little more than its own part, or else None."""
    whole = array
    while isinstance(getattr(whole, "base", None), np.ndarray):
        whole = whole.base
    mapping = getattr(whole, "base", None)
    if array.nbytes < _SAMPLED_FROM or not isinstance(getattr(mapping, "obj", mapping), mmap.mmap):
        return None
    samples = array.flat[np.linspace(0, array.size - 1, _SAMPLES).astype(np.int64)]
    return (checksum(samples), memory.address(array) - memory.address(whole), *array.strides)


def of_new(spec: TensorSpec, *words: object) -> int:
    """Return the fingerprint of a tensor that is made from outside data, and perhaps from tensors."""
    record = (spec.id, *words)
    origins.append((record, *user_place(4)))
    return hash(record)


def of_call(name: str, operands: Sequence[object], numbers: Sequence[object]) -> Any:
    """Return the fingerprint of what a function that has no plan makes of tensors' fingerprints and of numbers."""
    for word in operands:
        if type(word) is Failure:
            return word
    return noted((digest(name), *operands, *map(number_word, numbers)), 1)


def of_own() -> int:
    """Return a fingerprint for a new tensor that no other rank holds. It need only differ from the others."""
    return next(_serials)


class NumberReader(NamedTuple):
    """Finds the word of the run-time number with an index."""

    number: int

    def __call__(self, leaves: Sequence[object], numbers: Sequence[object]) -> Word:
        return number_word(numbers[self.number])


class ArrayReader(NamedTuple):
    """Finds the word of the array at a position among the leaves."""

    position: int

    def __call__(self, leaves: Sequence[object], numbers: Sequence[object]) -> Word:
        return array_word(leaves[self.position])


class ConstantReader(NamedTuple):
    """Stands for a word that is the same in every call."""

    word: object


# The position of a tensor among a call's leaves, or what finds a word from those and the call's numbers.
Reader = int | NumberReader | ArrayReader | ConstantReader | Callable[[Sequence[Any], Sequence[Any]], object]


class Recipes:
    """How one rank finds the fingerprints of a plan's values.

    A run keeps a list of words: one for each of the plan's sources, and then the recipes' digests. So a record is just
    some items of that list.

    Attributes:
        readers: for each source, how a call finds its word. One that this rank does not need, or not yet, gives None.
        words: that list, with what is the same in every run.
        tensors: each source that is a tensor's fingerprint, and the tensor's position.
        computed: each other source that varies, and its reader.
        derived: the recipe of each source that has one, in order.
        outputs: each output's recipe, or None where this rank holds none of it.
        derived_records, output_records: for each of those, what picks its record from the words.
        receives: whether some source is known only once a collective has brought it.
        ranks: how many take part in the plan.
    """

    def __init__(self, plan: Plan, input_reader: Callable[[int], Reader]) -> None:
        self.readers: list[Reader] = []
        for kind, number, _ in plan.sources:
            if kind is SourceKind.INPUT and plan.rank in plan.input_specs[number].placement:
                self.readers.append(input_reader(number))
            elif kind is SourceKind.NUMBER:
                self.readers.append(NumberReader(number))
            else:
                self.readers.append(ConstantReader(None if kind is SourceKind.DERIVED else 0))
        self.words = [reader.word if isinstance(reader, ConstantReader) else None for reader in self.readers]
        varying = [(at, reader) for at, reader in enumerate(self.readers) if not isinstance(reader, ConstantReader)]
        self.tensors = [(at, reader) for at, reader in varying if isinstance(reader, int)]
        self.computed = [(at, reader) for at, reader in varying if not isinstance(reader, int)]
        self.derived = {at: source.recipe for at, source in enumerate(plan.sources) if source.recipe}
        self.outputs = plan.output_recipes
        self.derived_records = [(at, self._picker(recipe)) for at, recipe in self.derived.items()]
        self.output_records = [self._picker(recipe) if recipe else None for recipe in self.outputs]
        self.receives = any(source.kind is SourceKind.RECEIVED for source in plan.sources)
        self.ranks = len({rank for placement in plan.placements for rank in placement.ranks})

    def _picker(self, recipe: Recipe) -> Callable[[Sequence[object]], Record]:
        if not recipe.sources:
            return lambda words: (recipe.digest,)
        self.words.append(recipe.digest)
        return operator.itemgetter(len(self.words) - 1, *recipe.sources)


def reader_of(source: object, spec: TensorSpec, is_array: bool) -> Reader:
    """Return the reader of a job's input. A rank's own array is compared with no other, and so needs no checksum."""
    if isinstance(source, Number):
        return NumberReader(source.index)
    if isinstance(source, Leaf) and not is_array:
        return source.position
    if spec.placement.size == 1 or not spec.is_broadcast or source is None:
        return ConstantReader((0,))
    return ArrayReader(source.position) if isinstance(source, Leaf) else ConstantReader(array_word(source))
