"""Takes the arguments of a `jit` call apart, into what its program assumes and what varies from call to call."""

import atexit
import contextlib
import enum
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays import foreign, memory
from nkern.arrays.devices import is_cupy_array
from nkern.infer.dtypes import Array
from nkern.infer.errors import ArgumentError, ArgumentTypeError
from nkern.infer.ir.numbers import is_wide
from nkern.infer.layout.scopes import entered
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.symbols import Symbol
from nkern.runtime.equality import exact_key, tree_key
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import plain_array

Parameters = int | str | Sequence[int | str]
Listed = set[int | str]

TREES = "Use tensors, arrays and numbers, in dicts, lists and tuples."
# What cannot change behind the cache's back, and so is static without being listed.
CONSTANTS = (bool, str, bytes, slice, range, np.dtype, type, enum.Enum, Symbol, types.FunctionType, types.EllipsisType)
MUTABLE = (Tensor, np.ndarray)
_OWN = {*MUTABLE, int, float}


class Signature(NamedTuple):
    """A call's arguments, taken apart.

    Attributes:
        key: all that a program assumes: the scope, and then an entry for each argument.
        shapes: each argument's tree, and the position of each leaf in `leaves`, or the leaf in a list if it is static.
        leaves: the distinct leaves that vary from call to call.
        donated: the positions of those that are spent.
        foreign: by position, the other libraries' arrays of which leaves are views.
    """

    key: tuple[object, ...]
    shapes: dict[int | str, tuple[Any, list[Any]]]
    leaves: list[Any]
    donated: list[int]
    foreign: dict[int, Any]

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and the keyword arguments, with other leaves."""
        found = {
            name: structure.unflatten([place[0] if isinstance(place, list) else leaves[place] for place in places])
            for name, (structure, places) in self.shapes.items()
        }
        keywords = {name: x for name, x in found.items() if isinstance(name, str)}
        return [x for name, x in found.items() if isinstance(name, int)], keywords


def taken_apart(args: Sequence[Any], kwargs: dict[str, Any], statics: Listed, donates: Listed) -> Signature:
    """Take a call's arguments apart."""
    flatten = flattener()
    leaves: list[Any] = []
    donated: list[int] = []
    seen: dict[int, int] = {}
    viewed: dict[int, Any] = {}
    keys: list[object] = [entered.get()]
    shapes: dict[int | str, tuple[Any, list[Any]]] = {}
    named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for name, argument in named:
        static = name in statics
        items, structure = flatten(argument)
        places: list[Any] = []
        own: list[object] = [name, tree_key(structure)]
        for kind, run in itertools.groupby(items, type):
            alike = list(run)
            if kind is Tensor and len(alike) > 1 and not static:
                # Many distinct tensors, as a model has, are taken without a loop in Python.
                found, positions = [x._key for x in alike], range(len(leaves), len(leaves) + len(alike))
                fresh = dict(zip(map(id, alike), positions, strict=True))
                if all(found) and len(fresh) == len(alike) and seen.keys().isdisjoint(fresh):
                    seen |= fresh
                    leaves += alike
                    places += positions
                    own += found
                    continue
            for given in alike:
                x = given if static or kind in _OWN or isinstance(given, CONSTANTS) else foreign.viewed(given)
                key = None if static else _run_time_key(x)
                if key is None:
                    own.append(_static_key(x, name, static))
                    places.append([x])
                    continue
                # An assignment must reach every name of a tensor or array that is passed twice.
                position = (
                    seen.setdefault(id(x), len(leaves)) if isinstance(x, MUTABLE) or is_cupy_array(x) else len(leaves)
                )
                own.append(key if position == len(leaves) else position)
                if position == len(leaves):
                    leaves.append(_array_leaf(x) if isinstance(x, np.ndarray) or is_cupy_array(x) else x)
                if x is not given:
                    viewed[position] = given
                places.append(position)
        if name in donates:
            donated += [place for place in places if type(place) is int]
        keys.append(tuple(own))
        shapes[name] = (structure, places)
    return Signature(tuple(keys), shapes, leaves, donated, viewed)


@functools.cache
def flattener() -> Callable[[Any], tuple[list[Any], Any]]:
    """Return what takes a tree apart. Dicts in different orders are different trees, since a function can tell."""
    import optree

    mode = contextlib.ExitStack()
    atexit.register(mode.close)
    mode.enter_context(optree.dict_insertion_ordered(True, namespace="nkern"))
    return functools.partial(optree.tree_flatten, namespace="nkern")


def _array_leaf(x: Array) -> Array:
    """An array that had to be converted is a copy, so assigning into it must fail rather than be lost."""
    array = plain_array(x)
    return array if array.dtype == x.dtype else memory.read_only(array)


def parameters_of(function: Callable[..., Any], listed: Parameters) -> set[int | str]:
    """Return each listed parameter by position and by name, so that it is found however it is passed."""
    wanted = list(listed) if isinstance(listed, tuple | list | set | range) else [listed]
    if not wanted:
        return set()
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kinds = {p.kind for p in parameters}
    found: set[int | str] = set()
    for item in wanted:
        if type(item) is int and item >= 0 and (item < len(names) or inspect.Parameter.VAR_POSITIONAL in kinds):
            found.update([item, *names[item : item + 1]])
        elif isinstance(item, str) and (
            any(p.name == item for p in parameters) or inspect.Parameter.VAR_KEYWORD in kinds
        ):
            found.update([item, names.index(item)] if item in names else [item])
        else:
            raise ArgumentError(f"the function has no parameter {item!r}.", f"Its parameters are {names}.")
    return found


def _run_time_key(x: Any) -> object:
    if isinstance(x, Tensor):
        if x._key is None:
            x._check_usable()
        return x._key
    if isinstance(x, np.ndarray) or is_cupy_array(x):
        array = plain_array(x)
        return array.shape, array.strides, array.dtype, type(array)
    if type(x) in (int, float, complex) or isinstance(x, np.number):
        return "wide" if type(x) is int and is_wide(x) else type(x)
    return ("spec", x) if isinstance(x, TensorSpec) else None


def _static_key(x: Any, name: int | str, listed: bool) -> object:
    if not listed and not isinstance(x, (*CONSTANTS, np.bool_)):
        raise ArgumentTypeError(f"argument {name!r} holds a {type(x).__name__}.", f"{TREES} Or list it in static=.")
    try:
        hash(key := exact_key(x))
        return key
    except TypeError:
        raise ArgumentTypeError(
            f"static argument {name!r} holds a {type(x).__name__}, which cannot be hashed."
        ) from None
