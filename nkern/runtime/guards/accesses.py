"""What it means to load or store an attribute or an item, or to look into a container, in terms of sources."""

import collections
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from nkern.runtime.guards.effects import Journal
from nkern.runtime.guards.libraries import is_users, library_of
from nkern.runtime.guards.objects import CONTAINERS, MISSING, SCALARS, SEQUENCES, host_array, is_record, is_traced
from nkern.runtime.guards.refusals import Refusals
from nkern.runtime.guards.sources import Access, Source, Sources, fetch, place
from nkern.runtime.tensor import Tensor

_METHODS = (types.FunctionType, staticmethod, classmethod)
_SLOTS = (types.MemberDescriptorType, type(collections.namedtuple("Pair", "first second").first))  # type: ignore[attr-defined]
_UNCHANGING = ("nkern", "numpy", "math")
_ARRAY_VIEWS = ("T", "mT", "real", "imag")
VIEW_METHODS = ("reshape", "ravel", "transpose", "swapaxes", "squeeze")
_ARRAY_LAYOUT = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")


class Accesses:
    """Turns one trace's loads into sources, and its stores into entries of the journal.

    Each method that loads returns the source of the value, or None if that is not state from before the call.
    """

    def __init__(self, name: str) -> None:
        self.sources = Sources()
        self.journal = Journal(self.sources)
        self.refusals = Refusals(name, self.sources)

    def holder(self, x: object) -> Source | None:
        """Return the source of an object. Modules and classes outlive any call, however they were come by."""
        if isinstance(x, types.ModuleType | type):
            return self.sources.root(x, x.__name__)
        return self.sources.of(x)

    def globals(self, namespace: dict[str, Any]) -> Source:
        """Return the source of a module's globals, which are its attributes too."""
        return self.sources.root(namespace, "globals()")

    def load(self, holder: Source, access: Access, key: object, name: str = "") -> Source | None:
        write = self.journal.written(holder, access, key)
        if write is None:
            return self.sources.child(holder, access, key, name)
        # What the function has stored is its own, unless it counted up from what was there.
        return holder.children.get(place(access, key)) if write.only_counts else None

    def is_overwritten(self, source: Source) -> bool:
        """Return whether the function has stored another value in a source's place."""
        return source.parent is not None and self.journal.written(source.parent, source.access, source.key) is not None

    def load_attribute(self, x: object, name: str) -> Source | None:
        """Note `x.name`. The code of a property is followed when it runs."""
        if isinstance(x, SCALARS) or type(x) is Tensor:
            return None
        if isinstance(x, super):
            self._load_from_class(_later_bases(x), name)
            return None
        if isinstance(x, types.ModuleType) and (name in vars(x) or is_users(x)) and name != "__dict__":
            if library_of(x) in _UNCHANGING or (not is_users(x) and _is_code(vars(x)[name])):
                return None
            return self.load(self.globals(vars(x)), Access.ITEM, name, f"{x.__name__}.{name}")
        holder = self.holder(x)
        if isinstance(x, np.ndarray):
            return None if holder is None else self._load_array_attribute(holder, name)
        if isinstance(x, type) and name == "__dict__" and is_users(x):
            self._read_class(x)
            return None
        found = inspect.getattr_static(x, name, MISSING)
        if isinstance(x, types.ModuleType | type) and not is_users(x) and _is_code(found):
            return None
        if holder is None:
            self._load_from_class(type(x).__mro__, name)
            return None
        own = self.sources.of(vars(x)) if is_record(x) and type(x).__dictoffset__ else None
        if own is not None and self.journal.written(own, Access.ITEM, name):
            return self.load(own, Access.ITEM, name)
        owner = _owner(type(x).__mro__, name)
        is_descriptor = owner is not None and vars(owner)[name] is found and hasattr(type(found), "__get__")
        if isinstance(x, type) and hasattr(type(found), "__get__") and not isinstance(found, _METHODS):
            return None
        provider = getattr(type(x), "__getattr__", None)
        if found is MISSING and isinstance(provider, types.FunctionType):
            self._load_missing(holder, name)
            return None if library_of(provider) is None else self._load_computed(holder, Access.ATTRIBUTE, name)
        is_stored = not is_descriptor or isinstance(found, _SLOTS) or name == "__dict__"
        if is_stored or (is_users(owner) and isinstance(found, _METHODS)):
            return self.load(holder, Access.ATTRIBUTE, name)
        self._load_from_class(type(x).__mro__, name)
        if is_users(owner):
            self._load_missing(holder, name)
        elif inspect.isdatadescriptor(found) and library_of(owner) is not None:
            return self._load_computed(holder, Access.ATTRIBUTE, name)
        return None

    def _load_computed(self, holder: Source, access: Access, key: object) -> Source | None:
        """A library works this value out, as it does for a flag or an option, so the check asks it again."""
        x = holder.value
        if library_of(type(x)) == "nkern":
            return None
        first = fetch(x, access, key)
        second = fetch(x, access, key)
        if first is second or (isinstance(first, SCALARS) and first == second):
            return self.load(holder, access, key)
        self.sources.read_values(holder)
        return None

    def _load_missing(self, holder: Source, name: str) -> None:
        """An attribute that code provides could later be hidden by one of the instance's own."""
        x = holder.value
        if is_record(x) and type(x).__dictoffset__:
            found = inspect.getattr_static(type(x), name, None)
            is_cached = type(found).__name__ == "cached_property"
            if not is_cached and not hasattr(type(found), "__set__"):
                self.sources.child(holder, Access.OWN, name).use()

    def _load_from_class(self, bases: Sequence[type], name: str) -> None:
        owner = _owner(bases, name)
        if owner is not None and is_users(owner):
            self.sources.child(self.sources.root(owner, owner.__name__), Access.OWN, name).use()

    def _read_class(self, kind: type) -> None:
        """`vars` makes a new view of a class each time, which has no source, so all that it shows counts as read."""
        holder = self.sources.root(kind, kind.__name__)
        self.sources.child(holder, Access.CALL, _own_names).use()
        for name in vars(kind):
            self.sources.child(holder, Access.OWN, name).use()

    def _load_array_attribute(self, holder: Source, name: str) -> Source | None:
        if name in _ARRAY_VIEWS and type(holder.value) is np.ndarray:
            return self.sources.child(holder, Access.ATTRIBUTE, name)
        if name not in _ARRAY_LAYOUT and name not in VIEW_METHODS:
            self.sources.read_values(holder)
        return None

    def load_item(self, x: Any, key: Any) -> Source | None:
        """Note `x[key]`, where the method for that is not the user's."""
        holder = self.sources.of(x)
        if holder is None or is_traced(key):
            return None
        if isinstance(x, dict) and _is_hashable(key):
            if isinstance(x, collections.defaultdict) and x.default_factory is not None:
                return self.set_default(holder, key)
            return self.load(holder, Access.ITEM, key)
        is_position = isinstance(key, int | np.integer)
        if isinstance(x, SEQUENCES) and is_position and not self.journal.is_rearranged(holder):
            if (key >= 0 or holder.before is None) and not self._is_written_from_end(holder, key):
                return self.load(holder, Access.ITEM, key)
        elif type(x) is np.ndarray and _is_basic_index(key):
            return self.sources.child(holder, Access.ITEM, key)
        if isinstance(x, SEQUENCES):
            self.sources.read_items(x)
        elif isinstance(x, Mapping) or (isinstance(key, str) and not isinstance(x, np.ndarray | type)):
            return self._load_computed(holder, Access.ITEM, key)
        elif not isinstance(x, type):
            self.sources.read_values(holder)
        return None

    def _is_written_from_end(self, holder: Source, index: int | np.integer) -> bool:
        """Return whether an item of a list has been stored into by its negative index."""
        return self.journal.written(holder, Access.ITEM, index - len(holder.value)) is not None

    def holder_of_attributes(self, x: object) -> Source | None:
        """Return the source whose children an object's attributes are."""
        return self.globals(vars(x)) if isinstance(x, types.ModuleType) else self.holder(x)

    def store_attribute(self, x: object, name: str, value: object, counts: bool = False, is_raw: bool = False) -> None:
        """Note `x.name = value`. The user's own `__setattr__` or property is followed, unless it `is_raw`."""
        holder = self.holder_of_attributes(x)
        if holder is None or (has_users_method(x, "__delattr__" if value is MISSING else "__setattr__") and not is_raw):
            return
        descriptor = inspect.getattr_static(type(x), name, None)
        is_item = getattr(type(x).__setattr__, "__name__", "") == "__setitem__" and not is_raw
        if is_item or isinstance(x, types.ModuleType):
            self.journal.write(holder, Access.ITEM, name, counts)
        elif not hasattr(type(descriptor), "__set__") or isinstance(descriptor, types.MemberDescriptorType):
            self.journal.write(holder, Access.ATTRIBUTE, name, counts)

    def store_item(self, x: object, key: object, value: object, counts: bool = False) -> None:
        """Note `x[key] = value`, where the method for that is not the user's."""
        holder = self.sources.of(x)
        if holder is None or type(x) is Tensor:
            return
        if isinstance(x, dict):
            if _is_hashable(key):
                self.journal.write(holder, Access.ITEM, key, counts)
        elif isinstance(x, list) and isinstance(key, int | np.integer) and value is not MISSING:
            is_ambiguous = self._is_written_from_end(holder, key) if key >= 0 else holder.before is not None
            if self.journal.is_rearranged(holder) or is_ambiguous:
                self.journal.rearrange(holder)
            elif -len(x) <= key < len(x):
                self.journal.write(holder, Access.ITEM, key, counts)
        elif isinstance(x, SEQUENCES):
            self.journal.rearrange(holder)
        elif host_array(x) is not None:
            raise self.refusals.array_write(holder)
        elif self.journal.holds_traced(value):
            raise self.refusals.refuse(
                f"stores into {holder.name}", "Return the value, or keep it in a dict or a list."
            )

    def set_default(self, holder: Source, key: object) -> Source | None:
        """Note a load from a dict that stores an item if there is none."""
        if key in holder.value:
            return self.load(holder, Access.ITEM, key)
        self.exchange(holder, key)
        return None

    def exchange(self, holder: Source, key: object) -> None:
        """Note a store into a dict, or a deletion, whose result depends on what was there."""
        source = self.load(holder, Access.ITEM, key)
        if source is not None:
            source.use()
        self.journal.write(holder, Access.ITEM, key)

    def read_whole(self, values: Sequence[object]) -> None:
        """Note that code which is not followed may have used all of some values."""
        for source in self.sources.within(values):
            self.refusals.check_not_iterator(source)
            self.sources.read_values(source)

    def read_formatted(self, x: object) -> None:
        """Note that text is made of a value. A format can name its attributes."""
        source = self.sources.of(x)
        if source is not None and is_record(x):
            self.sources.read_attributes(source)
        elif not isinstance(x, Iterator):
            self.read_whole([x])

    def iterate(self, x: object) -> None:
        """Note that the items of a value are about to be taken."""
        if isinstance(x, CONTAINERS):
            self.sources.read_items(x)
        elif (source := self.sources.of(x)) is not None and not is_record(x):
            self.read_whole([x])
            if isinstance(x, MappingView):
                self.sources.child(source, Access.CALL, list).use()

    def size(self, x: object, measure: Callable[[Any], Any]) -> Source | None:
        """Note `len(x)` or `bool(x)`."""
        source = self.sources.of(x)
        if source is None or (measure is len and isinstance(x, np.ndarray)):
            return None
        if isinstance(x, np.ndarray):
            self.sources.read_values(source)
        elif isinstance(x, CONTAINERS):
            if source.before is None:
                return self.sources.child(source, Access.CALL, measure)
            self.sources.read_items(x)
        return None

    def membership(self, key: object, container: object) -> None:
        """Note `key in container`."""
        self.read_whole([key])
        holder = self.sources.of(container)
        if holder is None or not isinstance(container, dict | set):
            self.read_whole([] if is_record(container) else [container])
        elif isinstance(container, dict):
            source = self.load(holder, Access.ITEM, key)
            if source is not None and source.value is MISSING:
                source.use()
            elif source is not None and not self.is_overwritten(source):
                self.sources.child(holder, Access.MEMBER, key).use()
        elif holder.before is None or key not in container or key in holder.before:
            self.sources.child(holder, Access.MEMBER, key).use()


def has_users_method(x: object, name: str) -> bool:
    """Return whether a special method is code that will be followed when it runs."""
    method = getattr(type(x), name, None)
    return isinstance(method, types.FunctionType) and library_of(method) is None


def _owner(bases: Sequence[type], name: str) -> type | None:
    return next((base for base in bases if name in vars(base)), None)


def _own_names(kind: type) -> str:
    return " ".join(vars(kind))


def _later_bases(proxy: Any) -> Sequence[type]:
    """Return the classes in which the result of `super()` looks."""
    bases: Sequence[type] = proxy.__self_class__.__mro__
    return bases[bases.index(proxy.__thisclass__) + 1 :]


def _is_code(x: object) -> bool:
    """A library's functions are taken never to change. Those that it loads lazily are not there yet."""
    return x is MISSING or callable(x) or isinstance(x, (types.ModuleType, *_METHODS))


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _is_basic_index(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_basic_index, key))
    if type(key) is slice:
        return all(x is None or isinstance(x, int | np.integer) for x in (key.start, key.stop, key.step))
    return key is None or key is ... or type(key) is int or isinstance(key, np.integer)
