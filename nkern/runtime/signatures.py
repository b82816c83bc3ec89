"""Takes the arguments of a `jit` call apart, into what its program assumes and the leaves that vary between calls."""

import enum
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import is_cupy_array
from nkern.infer.errors import ArgumentError, ArgumentTypeError
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.symbols import Symbol
from nkern.runtime.draws import Stream
from nkern.runtime.equality import exact_key
from nkern.runtime.keys import FIRST_PART, Key, call_key
from nkern.runtime.tensor_data import Tensor
from nkern.runtime.tracing import plain_array
from nkern.runtime.trees import flatten, is_plain_dataclass

if TYPE_CHECKING:
    from optree import PyTreeSpec

# An argument's position, or its keyword.
Name = int | str
Parameters = Name | Sequence[Name]
_Test = Callable[[object], bool]

TREES = "Use tensors, arrays and numbers, in dicts, lists, tuples and dataclasses."
# What cannot change behind the cache's back, and so is static without being listed.
CONSTANTS = (bool, str, bytes, slice, range, np.dtype, type, enum.Enum, Symbol, types.FunctionType, types.EllipsisType)
# A generator does change, but a program draws from the object itself.
STATIC = (*CONSTANTS, np.bool_, Stream)
MUTABLE = (Tensor, np.ndarray)
# These are leaves just as they are.
_READY = frozenset([Tensor, int, float])
_NUMBERS = frozenset([int, float, complex])
_NOTHING: Mapping[int, Any] = types.MappingProxyType({})


class _Outline(NamedTuple):
    """What calls that have one tree have in common.

    Attributes:
        names: the argument that each item is in.
        listed: the items of the arguments that are listed as static.
        is_text: whether all that the nodes hold besides their children is text, so that the tree's equality is exact.
    """

    names: tuple[Name, ...]
    listed: tuple[int, ...]
    is_text: bool


class Signature:
    """A call's arguments, taken apart. Its *items* are all that its tree holds: leaves, repeats, and static objects.

    Attributes:
        key: all that a program assumes.
        leaves: the distinct items that vary from call to call.
        foreign: by position, the other libraries' arrays of which leaves are views.
    """

    __slots__ = ("_fixed", "_outline", "_tree", "foreign", "items", "key", "leaves")

    def __init__(
        self, args: tuple[object, ...], kwargs: dict[str, Any], static: frozenset[Name], is_followed: _Test
    ) -> None:
        """An object that `is_followed` is static without being listed, since the guards see what is read of it."""
        items, tree = _flattened(args, kwargs, static) if static else flatten((args, kwargs))
        self._outline = outline = _outline_of(tree, static)
        self._tree = tree
        self.items = self.leaves = items
        self.foreign: Mapping[int, Any] = _NOTHING
        # For each item that is no leaf: its key if it is static, or the index of the earlier item that it repeats.
        self._fixed: Mapping[int, Hashable] = _NOTHING
        # A tree's own equality takes the dict keys 1 and 1.0 for one.
        options: Hashable = tree if outline.is_text else (tree, repr(tree))
        if outline.listed or not _READY.issuperset(map(type, items)) or len(set(map(id, items))) < len(items):
            self._find_leaves(is_followed)
            if self._fixed:
                options = (options, *self._fixed.items())
        self.key: Key = call_key(None, options, self.leaves)

    def _find_leaves(self, is_followed: _Test) -> None:
        items, (names, listed, _) = self.items, self._outline
        for at in listed:
            if type(items[at]) is _Whole:
                items[at] = items[at].value
        leaves = list(items)
        fixed: dict[int, Hashable] = {}
        viewed: list[int] = []
        for at in listed:
            fixed[at] = _static_key(items[at], names[at])
        for at in _unready(items):
            if at in fixed:
                continue
            x = items[at]
            if type(x) is not np.ndarray and not isinstance(x, CONSTANTS):
                x = foreign.viewed(x)
            if isinstance(x, np.ndarray) or is_cupy_array(x):
                leaves[at] = _array_leaf(x)
                if x is not items[at]:
                    viewed.append(at)
            elif not (type(x) is complex or isinstance(x, np.number | TensorSpec)):
                if not is_followed(x):
                    _check_constant(x, names[at])
                fixed[at] = _static_key(x, names[at])
        if len(set(map(id, items))) < len(items):
            fixed |= _repeats(items, fixed)
        if fixed:
            self._fixed = fixed
            for at in sorted(fixed, reverse=True):
                del leaves[at]
        self.leaves = leaves
        if viewed:
            places = self._places()
            self.foreign = {places[at]: items[at] for at in viewed}

    def _places(self) -> dict[int, int]:
        """Return the position among the leaves, for each item that is not static."""
        places: dict[int, int] = {}
        positions = itertools.count()
        for at in range(len(self.items)):
            if at not in self._fixed:
                places[at] = next(positions)
            elif type(repeat := self._fixed[at]) is _Repeat:
                places[at] = places[repeat.item]
        return places

    def statics(self) -> dict[int, Name]:
        """Return the argument of each static item, by the item's index."""
        places = self._places()
        return {at: name for at, name in enumerate(self._outline.names) if at not in places}

    def positions(self, names: Collection[Name]) -> list[int]:
        """Return the positions of the leaves of some arguments."""
        return [place for at, place in self._places().items() if self._outline.names[at] in names]

    def paths(self) -> dict[int, tuple[Any, ...]]:
        """Return the way to each leaf, by its position: the name of an argument, and then the keys within that."""
        ways = self._tree.paths()
        return {place: ways[at][1:] for at, place in reversed(self._places().items())}

    def argument_keys(self) -> dict[Name, Hashable]:
        """Return what each argument adds to the key."""
        found: dict[Name, list[Hashable]] = {name: [tree] for name, tree in _subtrees(self._tree).items()}
        parts = iter(self.key[FIRST_PART:])
        for at, name in enumerate(self._outline.names):
            found[name].append(self._fixed[at] if at in self._fixed else next(parts))
        return {name: tuple(own) for name, own in found.items()}

    def arguments(self, leaves: Sequence[object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the keyword arguments, with other leaves."""
        places = self._places()
        items = [leaves[places[at]] if at in places else x for at, x in enumerate(self.items)]
        arguments: Any = self._tree.unflatten(items)
        return arguments[0], arguments[1]


class _Repeat(NamedTuple):
    """Stands in a key for a tensor or an array that is passed again. An assignment must reach each of its names."""

    item: int


def _repeats(items: Sequence[object], static: Collection[int]) -> dict[int, _Repeat]:
    firsts: dict[int, int] = {}
    repeats = {}
    for at, x in enumerate(items):
        first = at if at in static else firsts.setdefault(id(x), at)
        if first != at and type(x) not in _NUMBERS and not isinstance(x, np.number | TensorSpec):
            repeats[at] = _Repeat(first)
    return repeats


def _unready(items: Sequence[object]) -> Iterator[int]:
    """Return the indices of the items that need a closer look. A model has many tensors, so it has no Python loop."""
    are_ready = map(_READY.__contains__, map(type, items))
    return itertools.compress(itertools.count(), map(operator.not_, are_ready))


class _Whole:
    """Keeps a dataclass in a static argument from being taken apart, so that the function gets the object itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def _kept_whole(argument: object) -> object:
    leaves, tree = flatten(argument, is_plain_dataclass)
    if not any(map(is_plain_dataclass, leaves)):
        return argument
    return tree.unflatten(map(_Whole, leaves))


def _flattened(args: tuple[object, ...], kwargs: dict[str, Any], static: frozenset[Name]) -> tuple[list[Any], Any]:
    """Return the items and the tree of a call that has static arguments. `_find_leaves` unwraps those."""
    args = tuple([_kept_whole(x) if at in static else x for at, x in enumerate(args)])
    return flatten((args, {name: _kept_whole(x) if name in static else x for name, x in kwargs.items()}))


def _subtrees(tree: "PyTreeSpec") -> dict[Name, "PyTreeSpec"]:
    """Return the tree of each argument, given that of `(args, kwargs)`."""
    args, kwargs = tree.children()
    return dict(zip([*args.entries(), *kwargs.entries()], [*args.children(), *kwargs.children()], strict=True))


@functools.lru_cache(maxsize=1024)
def _outline_of(tree: "PyTreeSpec", static: frozenset[Name]) -> _Outline:
    names = tuple(name for name, child in _subtrees(tree).items() for _ in range(child.num_leaves))
    listed = tuple(at for at, name in enumerate(names) if name in static)
    walked: Any = tree
    return _Outline(names, listed, walked.walk([True] * tree.num_leaves, _is_text_node))


def _is_text_node(kind: type, data: object, children: tuple[bool, ...]) -> bool:
    are_names = isinstance(data, list | tuple) and all(type(x) is str for x in data)
    is_text = data is None or isinstance(data, type) or are_names
    return is_text and all(children)


def _array_leaf(x: Any) -> Any:
    """An array that had to be converted is a copy, so assigning into it must fail rather than be lost."""
    array = plain_array(x)
    return array if array.dtype == x.dtype else memory.read_only(array)


def _check_constant(x: object, name: Name) -> None:
    if not isinstance(x, STATIC):
        raise ArgumentTypeError(f"argument {name!r} holds a {type(x).__name__}.", f"{TREES} Or list it in static=.")


def _static_key(x: object, name: Name) -> Hashable:
    try:
        key = exact_key(x)
        hash(key)
    except TypeError:
        cause = f"static argument {name!r} holds a {type(x).__name__}, which cannot be hashed."
        fix = "Declare a dataclass with frozen=True, and pass tensors and arrays in an argument that is not static."
        raise ArgumentTypeError(cause, fix) from None
    return key


def named(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[Name, Any]:
    """Return a call's arguments by their positions and names."""
    return dict([*enumerate(args), *kwargs.items()])


def parameters_of(function: Callable[..., object], listed: Parameters) -> frozenset[Name]:
    """Return each listed parameter by position and by name, so that it is found however it is passed."""
    wanted = list(listed) if isinstance(listed, tuple | list | set | range) else [listed]
    if not wanted:
        return frozenset()
    parameters = inspect.signature(function).parameters
    kinds = {p.kind for p in parameters.values()}
    positional = [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    found: set[Name] = set()
    for item in wanted:
        if type(item) is int and 0 <= item < len(positional):
            found.add(positional[item])
        elif isinstance(item, str) and item in positional:
            found.add(positional.index(item))
        elif type(item) is int and item >= 0 and inspect.Parameter.VAR_POSITIONAL in kinds:
            pass
        elif not (isinstance(item, str) and (item in parameters or inspect.Parameter.VAR_KEYWORD in kinds)):
            raise ArgumentError(f"the function has no parameter {item!r}.", f"Its parameters are {positional}.")
        found.add(item)
    return frozenset(found)
