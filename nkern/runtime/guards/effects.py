"""What a traced function stores outside itself. Tracing takes it back, and each call then stores the real values."""

import collections
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.functions.random_keys import Key
from nkern.infer.ir.numbers import Number
from nkern.runtime.guards.objects import (
    CONTAINERS,
    MISSING,
    SCALARS,
    SEQUENCES,
    cell_value,
    is_generator,
    is_number,
    is_record,
    is_traced,
)
from nkern.runtime.guards.sources import Access, Source, Sources, fetch, place
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import attributes_of, is_plain_dataclass


class Values(NamedTuple):
    """What one call stores: its outputs, the captured objects and arguments that it moves, and the objects it makes."""

    outputs: Sequence[Any]
    captured: Sequence[Any]
    arguments: Sequence[Any]
    made: dict[int, Any]


Builder = Callable[[Values], Any]
Arguments = Mapping[int | str, object]
# The new objects that a call stores, by the ids of those in the trace.
Made = Mapping[int, object]
# An argument's position or name, and then the accesses that lead into it.
Path = tuple[Any, ...]


@dataclasses.dataclass
class Write:
    """The stores into one attribute, item or variable.

    Attributes:
        old: what was there before, or MISSING.
        only_counts: whether each store added to what was there.
    """

    holder: Source
    access: Access
    key: object
    old: object
    only_counts: bool = True


def store(holder: object, access: Access, key: object, value: object) -> None:
    """Set an attribute, item or cell, or delete it if the value is MISSING, and run none of the user's code."""
    if access is Access.CELL:
        access = Access.ATTRIBUTE
        key = "cell_contents"
    name = ("__del" if value is MISSING else "__set") + ("item__" if access is Access.ITEM else "attr__")
    methods = (vars(kind).get(name) for kind in type(holder).__mro__)
    method = next(x for x in methods if isinstance(x, types.WrapperDescriptorType))
    if value is not MISSING:
        method(holder, key, value)
    elif _held(holder, access, key) is not MISSING:
        method(holder, key)


def _held(holder: Any, access: Access, key: Any) -> Any:
    """Return what `store` would replace, which is never what an instance gets from its class."""
    if access is Access.ATTRIBUTE and hasattr(holder, "__dict__"):
        is_slot = isinstance(inspect.getattr_static(type(holder), key, None), types.MemberDescriptorType)
        access = Access.ATTRIBUTE if is_slot else Access.OWN
    return fetch(holder, access, key)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    _extend(container, contents)


def _extend(container: Any, items: Any) -> None:
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _copy(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def parts_of(x: object) -> dict[tuple[Access, Any], Any]:
    """Return what a container or a plain instance holds, by the access that finds it."""
    if isinstance(x, dict):
        return {(Access.ITEM, key): value for key, value in dict.items(x)}
    if isinstance(x, SEQUENCES):
        return {(Access.ITEM, at): value for at, value in enumerate(x)}
    if is_record(x) or is_plain_dataclass(x) or type(x) is Key:
        return {(Access.ATTRIBUTE, name): value for name, value in attributes_of(x).items()}
    return {}


class Effects(NamedTuple):
    """The stores that one version of a function makes at each call, and the parts of its arguments that they move."""

    arguments: list[Path]
    stores: list[tuple[Callable[..., None], list[Builder]]]

    def apply(self, outputs: Sequence[object], captured: Sequence[object], arguments: Arguments, made: Made) -> None:
        """Make the stores of a call that has run. It builds those new objects that have not been `made`."""
        values = Values(outputs, captured, [follow(arguments, path) for path in self.arguments], dict(made))
        for function, builders in self.stores:
            function(*[build(values) for build in builders])


def follow(arguments: Arguments, path: Path) -> Any:
    """Return the part of a call's arguments that a path leads to."""
    x = arguments[path[0]]
    for access, key in path[1:]:
        x = fetch(x, access, key)
    return x


class Journal:
    """Notes the stores of one trace, into captured objects and into its copies of the arguments' containers.

    Attributes:
        outputs: what the program has to give: the leaves of the function's result, and then the stored values.
        captured: the sources of the objects that are stored into, or stored.
        made: the new objects that the traced call itself can store as they are, by their ids. Later calls build copies.
        unrepeatable: why no later call can make the same stores, or "".
        kinds: the type of each mutable container among the arguments that was copied, by its path.
        assigned, holders: the paths of the copies that are stored into, and the captured objects that are.
        shared: the containers among the arguments that were not copied, each with its path.
        log: each store into a captured object in order: its `Write`, or the items that it appends.
    """

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.effects = Effects([], [])
        self.outputs: list[Any] = []
        self.captured: list[Source] = []
        self.made: dict[int, Any] = {}
        self.unrepeatable = ""
        self.kinds: dict[Path, type] = {}
        self.assigned: set[Path] = set()
        self.holders: list[Source] = []
        self.shared: list[tuple[Path, object]] = []
        self.log: list[tuple[Source, Write | Sequence[object]]] = []
        # What builds each stored object, by its id. The object is kept, so that no other takes that.
        self._builders: dict[int, tuple[Any, Builder | None]] = {}
        self._writes: dict[tuple[Source, Hashable], Write] = {}
        # The containers that were changed as a whole, and for one that was only appended to, the new items.
        self._changed: dict[Source, list[Any] | None] = {}
        self._paths: dict[int, Path] = {}
        self._given: list[tuple[Any, dict[tuple[Access, Any], Any]]] = []
        self._undo: list[Callable[[], None]] = []

    def give(self, x: object, original: object, path: Path, shared: Collection[int]) -> None:
        """Note what the function is given for an argument, or a part of one. Those `shared` count as captured."""
        if id(x) in shared:
            self.shared.append((path, x))
            self._sources.root(x, f"argument {path[0]!r}")
        if x is original:
            return
        self._paths[id(x)] = path
        if (isinstance(x, CONTAINERS) and not isinstance(x, tuple)) or is_plain_dataclass(x):
            self.kinds[path] = type(x)
        parts = parts_of(x)
        self._given.append((x, parts))
        for step, part in parts.items():
            self.give(part, fetch(original, *step), (*path, step), shared)

    def written(self, holder: Source, access: Access, key: object) -> Write | None:
        return self._writes.get((holder, place(access, key)))

    def is_rearranged(self, holder: Source) -> bool:
        """Return whether a container has been changed other than by storing into its items."""
        return holder in self._changed

    def counts(self) -> dict[Source, Hashable]:
        """Return what stands for each number that was loaded and replaced, and each changed container's length."""
        found: dict[Source, Hashable] = {holder: len(holder.value) for holder in self._changed}
        for (holder, where), write in self._writes.items():
            x = _held(holder.value, write.access, write.key)
            if where in holder.children and type(x) is Number:
                found[holder.children[where]] = x.index
            elif where in holder.children and is_number(x):
                found[holder.children[where]] = repr(x)
        return found

    def stored(self, write: Write) -> object:
        """Return what a write has left in its place so far."""
        return _held(write.holder.value, write.access, write.key)

    def write(self, holder: Source, access: Access, key: object, counts: bool = False) -> None:
        """Note a store that is about to be made."""
        if access is Access.ITEM:
            self._keep_contents(holder)
        where = (holder, place(access, key))
        if where not in self._writes:
            self._writes[where] = Write(holder, access, key, _held(holder.value, access, key))
        self._writes[where].only_counts &= counts
        self.log.append((holder, self._writes[where]))

    def append(self, holder: Source, items: Sequence[object]) -> None:
        """Note that items are about to be added to a set, or to the end of a list or deque."""
        if holder.before is not None and holder not in self._changed:
            self.rearrange(holder)
        self._keep_contents(holder)
        self.log.append((holder, items))
        added = self._changed.setdefault(holder, [])
        if added is not None:
            added += items

    def rearrange(self, holder: Source) -> None:
        """Note that a container is about to be changed in any other way, which depends on all that it holds."""
        self._sources.read_items(holder.value)
        self._keep_contents(holder)
        self._changed[holder] = None

    def _keep_contents(self, holder: Source) -> None:
        if holder.before is None:
            holder.before = set(holder.value) if isinstance(holder.value, set) else _copy(holder.value)

    def holds_traced(self, x: object) -> bool:
        """Return whether a value is, or holds, one that exists only at run time."""
        return any(is_traced(y) or id(y) in self._paths for y in self._made_parts(x, set()))

    def _made_parts(self, x: object, seen: set[int]) -> Iterator[Any]:
        yield x
        if not isinstance(x, SCALARS) and id(x) not in seen and self._sources.of(x) is None:
            seen.add(id(x))
            for part in parts_of(x).values():
                yield from self._made_parts(part, seen)

    def close(self) -> None:
        """Fill in the effects, and put back what the function replaced. Counters and logs stay as it left them."""
        refilled = {holder for holder, added in self._changed.items() if self._close_container(holder, added)}
        for write in self._writes.values():
            if write.holder not in refilled or write.access is not Access.ITEM:
                self._close_write(write)
        for x, before in self._given:
            self._close_argument(x, before)
        for undo in self._undo:
            undo()
        self._check_copies()
        self._builders.clear()

    def _check_copies(self) -> None:
        """Find a stored object that refers to another in a way that their copies would not."""
        owners = set[int]()
        for x, _ in self._builders.values():
            if self._sources.of(x) is not None:
                continue
            is_tied = any(id(y) in self.made for y in _closed_over(x))
            if isinstance(x, np.ndarray):
                owner = id(x if x.base is None else x.base)
                is_tied = owner in owners
                owners.add(owner)
            if is_tied:
                self._cannot_copy(x)

    def _cannot_copy(self, x: object) -> None:
        self.unrepeatable = f"it stores a new {type(x).__name__}"

    def _close_container(self, holder: Source, added: list[Any] | None) -> bool:
        container = holder.value
        if added is not None and not holder.is_looked_into and not self.holds_traced(added):
            return False
        self._undo.append(functools.partial(_refill, container, holder.before))
        if added is not None:
            self._add(_extend, container, added)
        else:
            self._add(_refill, container, _copy(container))
        return added is None

    @functools.cached_property
    def _readers(self) -> dict[int, list[Source]]:
        """The sources whose values were used, by the ids of what the function has left in their places."""
        found = collections.defaultdict(list)
        for source in self._sources.all:
            if source.is_used and source.parent is not None and source.access is not Access.CALL:
                found[id(fetch(source.parent.value, source.access, source.key))].append(source)
        return found

    def _is_read_otherwise(self, write: Write, new: object) -> bool:
        """Return whether a count was read by another way, as a class's attribute is through an instance."""
        readers = self._readers.get(id(new), ())
        store(write.holder.value, write.access, write.key, write.old)
        found = any(x.parent and fetch(x.parent.value, x.access, x.key) is not new for x in readers)
        store(write.holder.value, write.access, write.key, new)
        return found

    def _close_write(self, write: Write) -> None:
        holder = write.holder.value
        read = write.holder.children.get(place(write.access, write.key))
        new = _held(holder, write.access, write.key)
        if write.only_counts and read is not None and read.number is None:
            if isinstance(new, SCALARS) and not read.uses and not self._is_read_otherwise(write, new):
                return
            read.use()
        if new is write.old and read is not None and (read.uses or not isinstance(new, SCALARS)):
            return
        self._undo.append(functools.partial(store, holder, write.access, write.key, write.old))
        self._add(store, holder, write.access, write.key, new)

    def _close_argument(self, x: object, before: dict[tuple[Access, Any], Any]) -> None:
        after = parts_of(x)
        if isinstance(x, CONTAINERS) and list(after) != list(before):
            self._add(_refill, x, _copy(x))
            return
        for step in {**before, **after}:
            if after.get(step, MISSING) is not before.get(step, MISSING):
                self._add(store, x, *step, after.get(step, MISSING))

    def _add(self, function: Callable[..., None], holder: object, *arguments: object) -> None:
        self.effects.stores.append((function, list(map(self._builder, (holder, *arguments)))))
        if self._paths.get(id(holder)) in self.kinds:
            self.assigned.add(self._paths[id(holder)])
        elif (source := self._sources.of(holder)) is not None:
            self.holders.append(source)

    def _builder(self, x: object) -> Builder:
        """Return what gives the counterpart of `x` in a later call."""
        if isinstance(x, SCALARS) or x is MISSING:
            return lambda _: x
        if id(x) not in self._builders:
            self._builders[id(x)] = x, None
            self._builders[id(x)] = x, self._new_builder(x)
        builder = self._builders[id(x)][1]
        if builder is None:
            # It holds itself.
            self._cannot_copy(x)
        return builder or (lambda _: x)

    def _new_builder(self, x: object) -> Builder:
        if id(x) in self._paths:
            at = _position(self.effects.arguments, self._paths[id(x)])
            return lambda values: values.arguments[at]
        source = self._sources.of(x)
        if source is not None:
            at = len(self.captured)
            self.captured.append(source)
            return lambda values: values.captured[at]
        if is_traced(x) or type(x) is Tensor:
            at = _position(self.outputs, x)
            return lambda values: values.outputs[at]
        is_plain = not self.holds_traced(x)
        if is_plain and not (isinstance(x, (np.ndarray, set, dict, *SEQUENCES)) or _can_be_remade(x)):
            # An iterator or a generator would be used up.
            if isinstance(x, Iterator) or is_generator(x) or is_record(x):
                self._cannot_copy(x)
            return lambda _: x
        if is_plain:
            self.made[id(x)] = x
        if isinstance(x, np.ndarray | set):
            kept = x.copy()
            return _once(id(x), lambda _: kept.copy())
        parts = {step: self._builder(part) for step, part in parts_of(x).items()}
        make = _maker(x, list(parts))
        return _once(id(x), lambda values: make([build(values) for build in parts.values()]))


def _once(key: int, build: Builder) -> Builder:
    """Make one object for each call, however many places it is stored in."""

    def shared(values: Values) -> Any:
        if key not in values.made:
            values.made[key] = build(values)
        return values.made[key]

    return shared


def _can_be_remade(x: object) -> bool:
    """Return whether `x` is a plain instance that nothing tells from a copy."""
    return is_record(x) and not any(hasattr(type(x), name) for name in ("__del__", "__getattr__", "__copy__"))


def _closed_over(x: object) -> list[Any]:
    """Return the instance of a method, or what a function's cells hold."""
    if isinstance(x, types.MethodType):
        return [x.__self__]
    return list(map(cell_value, x.__closure__ or ())) if isinstance(x, types.FunctionType) else []


def _position(items: list[Any], x: object) -> int:
    """Return where an object is in a list, having added it if it was not."""
    for at, y in enumerate(items):
        if y is x:
            return at
    items.append(x)
    return len(items) - 1


def _maker(x: Any, steps: Sequence[tuple[Access, Any]]) -> Callable[[list[Any]], Any]:
    """Return what makes an object like `x` of other parts."""
    kind = type(x)
    if isinstance(x, tuple):
        return lambda parts: tuple.__new__(kind, parts)
    if isinstance(x, collections.deque):
        return functools.partial(collections.deque, maxlen=x.maxlen)
    blank = copy.copy(x)
    for step in steps:
        store(blank, *step, None)

    def make(parts: list[Any]) -> Any:
        made = copy.copy(blank)
        for step, part in zip(steps, parts, strict=True):
            store(made, *step, part)
        return made

    return make
