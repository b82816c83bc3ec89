"""Takes trees apart: dicts, lists, tuples and the user's dataclasses.

optree does the work, in a namespace of nkern's own. A dataclass is registered there when it is first met.
"""

import atexit
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nkern.infer.errors import ArgumentError

NAMESPACE = "nkern"
# The flag of a class that is written in C, and so may hold more than its attributes.
_IMMUTABLE_TYPE = 1 << 8
# The bases that hold nothing.
_EMPTY_BASES = ("builtins.object", "typing.Generic")

# The types that have been met as leaves.
_met: set[type] = set()
# The dataclasses among them, which are leaves no more.
_registered: set[type] = set()
_lock = threading.Lock()
_reader = contextvars.ContextVar[Callable[[object], None] | None]("reader", default=None)


def flatten(tree: object, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """Return a tree's leaves and structure. Dicts in different orders differ, since a function can tell."""
    while True:
        # Another thread may register a class while this one still finds it a leaf.
        count = len(_met)
        leaves, structure = _optree().tree_flatten(tree, is_leaf, namespace=NAMESPACE)
        if not _met.issuperset(map(type, leaves)):
            _meet(map(type, leaves))
        if len(_met) == count:
            return leaves, structure


def one_level(x: object) -> tuple[list[Any], Any]:
    """Return `flatten`, with each child of `x` as a leaf."""
    if type(x) not in _met:
        _meet([type(x)])
    # The first thing asked about is `x`.
    answers = iter([False])
    children, structure = _optree().tree_flatten(x, lambda _: next(answers, True), namespace=NAMESPACE)
    return children, structure


def flatten_holders(tree: object, is_wanted: Callable[[Any], bool]) -> tuple[list[Any], Any]:
    """Return `flatten`, but with each dataclass that holds no wanted leaf left whole, as the object that it is."""

    def is_leaf(x: object) -> bool:
        try:
            return is_plain_dataclass(x) and not any(map(is_wanted, flatten(x)[0]))
        except RecursionError:
            # What holds itself is no tree.
            return True

    # A program with no dataclasses need not pay for a question about each node.
    if not _registered:
        with contextlib.suppress(RecursionError):
            flattened = flatten(tree)
            if not _registered:
                return flattened
    return flatten(tree, is_leaf)


def leaf_name(structure: Any, at: int) -> str:
    """Return the keys, fields and positions that lead to a leaf, as in "blocks.0.weight"."""
    return ".".join(map(str, structure.paths()[at]))


def is_plain_dataclass(x: object) -> bool:
    """Return whether `x` is an instance of a dataclass that is not nkern's, and that is all in its attributes."""
    kind: Any = type(x)
    return _is_plain(kind)


def attributes_of(x: object) -> dict[str, Any]:
    """Return what an instance holds in its dict and its slots."""
    try:
        state: Any = object.__getstate__(x)
    except TypeError:
        state = getattr(x, "__dict__", None)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if part for name, value in part.items()}


def children_of(x: Any) -> dict[str, Any]:
    """Return a dataclass's fields, and then the other attributes that it was given, as by `__post_init__`."""
    held = attributes_of(x)
    children = {name: held.pop(name) for name in x.__dataclass_fields__ if name in held}
    for name in sorted(held):
        # A cached value would be wrong beside other children.
        if not isinstance(inspect.getattr_static(type(x), name, None), functools.cached_property):
            children[name] = held[name]
    return children


@contextlib.contextmanager
def telling(reader: Callable[[object], None]) -> Iterator[None]:
    """Pass each dataclass that a block takes apart to a function. A trace has to know what it has read."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


@contextlib.contextmanager
def unassigned(name: str, copy: object, original: object) -> Iterator[None]:
    """Refuse a block that assigns to a dataclass in a copy of a function's arguments, which the caller would miss."""
    found = _dataclasses_in(copy)
    kept = _dataclasses_in(original) if found else {}
    before = [(x, children_of(x)) for x in found.values() if id(x) not in kept]
    yield
    for x, old in before:
        new = children_of(x)
        for field in old | new:
            if field not in old or field not in new or new[field] is not old[field]:
                cause = f"{name} assigns to {type(x).__name__}.{field}, but was given a copy of that argument."
                raise ArgumentError(cause, "Return the new value, and assign it outside the function.")


def _dataclasses_in(tree: object) -> dict[int, object]:
    found: dict[int, object] = {}
    if not _registered:
        return found

    def is_repeat(x: object) -> bool:
        if id(x) in found:
            return True
        if is_plain_dataclass(x):
            found[id(x)] = x
        return False

    flatten(tree, is_repeat)
    return found


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: type) -> bool:
    if not hasattr(kind, "__dataclass_fields__"):
        return False
    bases = [x for x in kind.__mro__ if f"{x.__module__}.{x.__name__}" not in _EMPTY_BASES]
    return not any(x.__flags__ & _IMMUTABLE_TYPE or x.__module__.partition(".")[0] == "nkern" for x in bases)


@functools.cache
def _optree() -> Any:
    import optree

    mode = contextlib.ExitStack()
    atexit.register(mode.close)
    mode.enter_context(optree.dict_insertion_ordered(True, namespace=NAMESPACE))
    return optree


def _meet(kinds: Iterable[type]) -> None:
    optree = _optree()
    with _lock:
        for kind in set(kinds) - _met:
            if _is_plain(kind) and optree.register_pytree_node.get(kind, namespace=NAMESPACE) is None:
                optree.register_pytree_node(kind, _parts, functools.partial(_rebuilt, kind), namespace=NAMESPACE)
                _registered.add(kind)
            _met.add(kind)


def _parts(x: object) -> tuple[tuple[Any, ...], tuple[str, ...], tuple[str, ...]]:
    if (reader := _reader.get()) is not None:
        reader(x)
    children = children_of(x)
    names = tuple(children)
    return tuple(children.values()), names, names


def _rebuilt(kind: type, names: tuple[str, ...], children: Iterable[object]) -> object:
    """Run none of the user's code, which expects neither traced values, gradients nor masks."""
    x: object = object.__new__(kind)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(x, name, child)
    return x
