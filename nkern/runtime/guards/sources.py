"""The state outside a traced function's arguments that it reads, each part with the way to find it again."""

import enum
import functools
import gc
import inspect
import types
from collections.abc import Hashable, Iterable, Iterator, MappingView
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nkern.infer.errors import user_line
from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.numbers import Number
from nkern.runtime.guards.libraries import is_logger, library_of
from nkern.runtime.guards.objects import (
    CONTAINERS,
    MISSING,
    SCALARS,
    cell_value,
    flat,
    host_array,
    is_record,
    is_traced,
    item,
    keys_of,
    values_of,
)
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import attributes_of, children_of, is_plain_dataclass

# A container of more scalars than this is compared as a whole.
_FEW = 32
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)


class Access(enum.Enum):
    """How a value is found in its parent. Each is an expression of the parent and a key."""

    ROOT = "{key}"
    ATTRIBUTE = "getattr({parent}, {key}, MISSING)"
    OWN = "{parent}.__dict__.get({key}, MISSING)"
    ITEM = "item({parent}, {key})"
    CELL = "cell_value({parent})"
    CALL = "{key}({parent})"
    MEMBER = "{key} in {parent}"


def fetch(parent: Any, access: Access, key: Any) -> Any:
    """Return what an access gives now."""
    match access:
        case Access.ATTRIBUTE:
            return getattr(parent, key, MISSING)
        case Access.OWN:
            return parent.__dict__.get(key, MISSING)
        case Access.ITEM:
            return item(parent, key)
        case Access.CELL:
            return cell_value(parent)
        case Access.CALL:
            return key(parent)
    return key in parent


@dataclass(eq=False)
class Source:
    """A value as it was when the function was called, and how much of it the trace depends on.

    Attributes:
        path: tells the same place in another trace.
        first: the source by which the same object was found earlier.
        uses: how many times a scalar's value was used, other than to count.
        is_pinned: whether the object's identity was used.
        keys: a container's keys or indices, if it was read whole.
        contents: a copy of an array, or of many scalars, whose values were used.
        line: where that copy was last needed.
        before: a container's contents before the function changed them.
        number: what stands for it in the trace, if it is a run-time number.
        unlike: any value for which it would have been a constant instead.
        operand_uses: how many times an array has been an operand, and so read at run time.
        is_static: whether it is a static argument, in whose place a later call may pass an equal object.
    """

    parent: "Source | None"
    access: Access
    key: Any
    value: Any
    name: str
    path: Hashable
    first: "Source | None" = None
    uses: int = 0
    is_pinned: bool = False
    keys: Any = None
    contents: Any = None
    line: str = ""
    before: Any = None
    number: Number | None = None
    unlike: Any = None
    operand_uses: int = 0
    is_static: bool = False
    children: dict[Hashable, "Source"] = field(default_factory=dict)

    @property
    def is_used(self) -> bool:
        """Whether the function used this value, as a constant or as a run-time number, other than to count."""
        return bool(self.uses) or self.number is not None

    @property
    def is_looked_into(self) -> bool:
        """Whether the function has read from this container, and not only added to it."""
        return self.keys is not None or self.contents is not None or bool(self.children)

    def use(self) -> None:
        """Note that the trace depends on this value, if it is a scalar or a key."""
        self.uses += 1
        if type(self.value) is Key:
            for child in self.children.values():
                child.use()


def place(access: Access, key: object) -> Hashable:
    """Return what tells one of a parent's children from the others. An array's index may not be hashable."""
    is_index = type(key) is slice or (type(key) is tuple and slice in map(type, key))
    return access, repr(key) if is_index else key


class Sources:
    """All the sources of one trace, each after its parent."""

    def __init__(self) -> None:
        self.all: list[Source] = []
        self._known: dict[int, Source] = {}

    def of(self, x: object) -> Source | None:
        """Return the source of an object, unless the function made it. Scalars are shared, so they have none."""
        return self._known.get(id(x))

    def has_any(self, objects: Iterable[object]) -> bool:
        """Return whether any of some objects has a source."""
        return not self._known.keys().isdisjoint(map(id, objects))

    def release(self) -> None:
        """Break the cycles among the sources, so that nothing that they hold waits for the collector."""
        for source in self.all:
            source.children.clear()

    def root(self, x: object, name: str) -> Source:
        """Return the source of an object, which is itself if no other way to it is known."""
        return self.of(x) or self._add(Source(None, Access.ROOT, x, x, name, id(x)))

    def child(self, parent: Source, access: Access, key: object, name: str = "") -> Source:
        """Return the source of what an access gave when the function was called."""
        where = place(access, key)
        if where in parent.children:
            return parent.children[where]
        is_changed = parent.before is not None and access in (Access.ITEM, Access.MEMBER)
        value = fetch(parent.before if is_changed else parent.value, access, key)
        source = Source(parent, access, key, value, name or _name(parent, access, key), (parent.path, where))
        parent.children[where] = source
        return self._add(source)

    def _add(self, source: Source) -> Source:
        x = source.value
        self.all.append(source)
        if x is MISSING or isinstance(x, SCALARS) or is_traced(x):
            return source
        first = self._known.setdefault(id(x), source)
        if first is not source:
            source.first = first
        elif isinstance(x, types.MethodType):
            self.child(source, Access.ATTRIBUTE, "__func__", source.name)
            self.child(source, Access.ATTRIBUTE, "__self__", source.name.rpartition(".")[0])
        elif isinstance(x, _BOUND) and not isinstance(x.__self__, types.ModuleType | None):
            self.root(x.__self__, source.name)
        elif type(x) is Key:
            self.child(source, Access.ATTRIBUTE, "bits")
        elif isinstance(x, functools.partial):
            self.child(source, Access.ATTRIBUTE, "func")
            self.read_items(self.child(source, Access.ATTRIBUTE, "args").value)
            self.read_items(self.child(source, Access.ATTRIBUTE, "keywords").value)
        elif callable(x) and not isinstance(x, type) and not is_logger(x):
            for inner in _wrapped_by(x):
                self.root(inner, getattr(inner, "__name__", source.name))
        return source

    def read_items(self, x: object) -> list[Any]:
        """Note that a container was iterated over, and return those of its items that may hold more."""
        source = self.of(x)
        if source is not None:
            for child in self.item_sources(source):
                child.use()
        return [y for y in values_of(x) if not isinstance(y, SCALARS)]

    def item_sources(self, source: Source) -> list[Source]:
        """Note a container's keys or length, and return its items' sources. One that is compared whole has none."""
        x = source.value
        if source.keys is None and source.contents is None:
            entry = x if source.before is None else source.before
            is_set = isinstance(x, set | frozenset)
            # The check of a set or of keys is one of identity, so these need no way to find them.
            for key in keys_of(entry) if isinstance(x, dict) else entry if is_set else ():
                if not isinstance(key, SCALARS):
                    self.root(key, f"a key of {source.name}")
            if is_set or (len(entry) > _FEW and all(isinstance(y, SCALARS) for y in values_of(entry))):
                source.contents = flat(entry)
            else:
                source.keys = keys_of(entry) if isinstance(x, dict) else range(len(entry))
        return [self.child(source, Access.ITEM, key) for key in source.keys or ()]

    def within(self, x: object) -> list[Source]:
        """Note that a library was given `x`, and return the source of each object in it that is no container."""
        return list(self._within(x, set()))

    def _within(self, x: object, seen: set[int], opens_dataclasses: bool = False) -> Iterator[Source]:
        if isinstance(x, SCALARS) or type(x) in (Tensor, Number) or id(x) in seen:
            return
        seen.add(id(x))
        if isinstance(x, CONTAINERS):
            for y in self.read_items(x):
                yield from self._within(y, seen, opens_dataclasses)
        elif opens_dataclasses and is_plain_dataclass(x):
            for y in self._read_children(x):
                yield from self._within(y, seen, opens_dataclasses)
        elif isinstance(x, _BOUND) and isinstance(x.__self__, (*CONTAINERS, np.ndarray)):
            yield from self._within(x.__self__, seen)
        elif (source := self.of(x)) is not None:
            yield source
        elif isinstance(x, Iterator | MappingView | types.MappingProxyType) and not inspect.isgenerator(x):
            # What `zip`, `map` or `dict.values` will give is in the objects that they refer to.
            for y in gc.get_referents(x):
                yield from self._within(y, seen)

    def read_tree(self, x: object) -> None:
        """Note that nkern took `x` apart as a tree, and so read its dataclasses as it does containers."""
        for source in self._within(x, set(), opens_dataclasses=True):
            self.read_values(source)

    def _read_children(self, x: object) -> list[Any]:
        children = children_of(x)
        if (source := self.of(x)) is not None:
            for name in children:
                self.child(source, Access.ATTRIBUTE, name).use()
        return list(children.values())

    def read_values(self, source: Source) -> None:
        """Note that the trace depends on an object's identity, or on all the values of an array."""
        source.line = user_line()
        if source.contents is not None:
            return
        array = host_array(source.value)
        if array is not None:
            source.contents = array.copy()
        else:
            source.is_pinned = True

    def read_attributes(self, source: Source) -> None:
        """Note that a library may have read any attribute of an instance, and of the instances that it holds."""
        waiting = [source]
        seen = {id(source.value)}
        for holder in waiting:
            for name in attributes_of(holder.value):
                child = self.child(holder, Access.ATTRIBUTE, name)
                child.use()
                for inner in self._within(child.value, seen):
                    self.read_values(inner)
                    if is_record(inner.value):
                        waiting.append(inner)


def _wrapped_by(x: object) -> list[Any]:
    """Return what a library's wrapper, such as the result of `nk.grad`, may pass to the user's code."""
    if not isinstance(x, types.FunctionType):
        found = [inspect.getattr_static(x, "__wrapped__", None)]
    elif library_of(x) is not None:
        found = list(map(cell_value, x.__closure__ or ()))
    else:
        return []
    return [y for y in found if callable(y) and not isinstance(y, type)]


def _name(parent: Source, access: Access, key: object) -> str:
    if access is Access.ITEM:
        return f"{parent.name}[{key!r:.40}]"
    if access is Access.CALL:
        return f"{key.__name__}({parent.name})" if hasattr(key, "__name__") else parent.name
    return f"{parent.name}.{key}" if access in (Access.ATTRIBUTE, Access.OWN) else parent.name
