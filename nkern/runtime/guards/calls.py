"""What a call to a built-in or a library reads and changes, since its code is not followed."""

import contextvars
import functools
import math
import operator
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, MappingView, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.ir.numbers import Number
from nkern.runtime.guards.accesses import VIEW_METHODS, Accesses, has_users_method
from nkern.runtime.guards.effects import Journal
from nkern.runtime.guards.libraries import library_of
from nkern.runtime.guards.refusals import Refusals
from nkern.runtime.guards.sources import CONTAINERS, MISSING, SCALARS, Access, Source, Sources, is_record
from nkern.runtime.tensor import Tensor
from nkern.runtime.tracing import active

# These look at no value, or only pass their arguments on.
_BLIND = {"isinstance", "issubclass", "type", "callable", "super", "partial", "staticmethod"}
# These go through a container, but look into none of its items.
_ITERATING = {"enumerate", "zip", "reversed", "iter", "list", "tuple", "dict", "chain", "islice", "pairwise"}
_ITERATING |= {"items", "keys", "values", "copy", "__iter__"}
_REARRANGING = {"clear", "insert", "pop", "popitem", "popleft", "appendleft", "extendleft", "remove", "reverse"}
_REARRANGING |= {"rotate", "sort", "move_to_end", "discard", "update", "add", "difference_update"}
_WRITING = {"fill", "sort", "put", "partition", "copyto", "place", "putmask", "fill_diagonal", "put_along_axis"}
_READING_ATTRIBUTES = ("operator", "_operator", "json", "pickle", "_pickle", "_string")
_ON_NUMBERS = (abs, min, max, int, float, round, pow)
_CACHED = type(functools.cache(len))
# These methods only ask, so a check can ask again.
_QUERIES = {(contextvars.ContextVar, "get"), (threading.Event, "is_set")}
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)


class Call(NamedTuple):
    """A call, with bound methods and partial functions taken apart.

    Attributes:
        library: that of the function, or None if it is the user's.
        arguments: any instance first, and the values of keywords last.
        keywords: the names of those.
    """

    function: Any
    name: str
    library: str | None
    arguments: list[Any]
    keywords: tuple[str, ...]


def taken_apart(function: object, arguments: Sequence[object], keywords: tuple[str, ...]) -> Call:
    """Return the call that a callable will end up making."""
    if isinstance(function, types.MethodType):
        return taken_apart(function.__func__, [function.__self__, *arguments], keywords)
    inner = getattr(function, "_function", None) if library_of(type(function)) == "nkern" else None
    if callable(inner):
        # Inside a trace, a `jit` function is the plain one.
        return taken_apart(inner, arguments, keywords)
    if isinstance(function, functools.partial):
        rest = {name: x for name, x in function.keywords.items() if name not in keywords}
        return taken_apart(function.func, [*function.args, *arguments, *rest.values()], (*keywords, *rest))
    if isinstance(function, types.BuiltinMethodType | types.MethodWrapperType):
        instance = function.__self__
        if instance is not None and not isinstance(instance, types.ModuleType | type):
            owner = library_of(type(instance)) or "builtins"
            return Call(function, function.__name__, owner, [instance, *arguments], keywords)
    library = library_of(function.__objclass__ if isinstance(function, _UNBOUND) else function)
    if isinstance(function, _UNBOUND):
        library = library or "builtins"
    elif isinstance(function, type):
        methods = (function.__new__, function.__init__)  # type: ignore[misc]
        is_users = any(isinstance(x, types.FunctionType) and library_of(x) is None for x in methods)
        library = None if is_users else library or "builtins"
    elif has_users_method(function, "__call__"):
        library = None
    name = type(function).__name__ if is_record(function) else getattr(function, "__name__", "")
    return Call(function, name, library, list(arguments), keywords)


def is_arithmetic(function: object) -> bool:
    """Return whether a function gives one number that depends only on the numbers that it is given."""
    if isinstance(function, np.ufunc):
        return function.nout == 1
    if isinstance(function, type) and issubclass(function, np.integer | np.floating):
        return True
    is_maths = isinstance(function, types.BuiltinFunctionType) and function.__self__ is math
    return is_maths or any(function is x for x in _ON_NUMBERS)


def reads_only_types(call: Call) -> bool:
    """Return whether a call would give the same for any numbers of the same types."""
    return any(call.function is x for x in (isinstance, type, callable, np.isscalar, np.ndim))


def gives_shared(call: Call) -> bool:
    """Return whether a call gives an object that outlasts the traced function's call."""
    function = call.function
    return function is globals or isinstance(function, (weakref.ref, _CACHED))


def goes_to_nkern(call: Call) -> bool:
    """Return whether NumPy will hand a call over, because it is given a tensor."""
    is_dispatched = isinstance(call.function, np.ufunc | type(np.sum)) and call.name not in _WRITING
    return is_dispatched and Tensor in map(type, call.arguments)


def only_formats(call: Call) -> bool:
    """Return whether a call only makes text of its arguments."""
    is_method = call.name == "format" and call.library == "builtins"
    return is_method or call.function is str or call.function is repr


def only_stores(call: Call) -> bool:
    """Return whether a call puts its last argument somewhere, and does not look at it."""
    is_storing = call.name in ("append", "setattr", "__setattr__", "partial", "SimpleNamespace")
    return is_storing and call.library != "numpy"


class Calls:
    """Notes the calls of one trace. Those that amount to a load return the source of their result."""

    def __init__(self, sources: Sources, journal: Journal, refusals: Refusals, accesses: Accesses) -> None:
        self._sources = sources
        self._journal = journal
        self._refusals = refusals
        self._accesses = accesses

    def read_whole(self, values: Sequence[object]) -> None:
        """Note that code which is not followed may have used all of some values."""
        for source in self._sources.within(values, set()):
            self._refusals.check_not_iterator(source)
            self._sources.read_values(source)

    def read_formatted(self, x: object) -> None:
        """Note that text is made of a value. A format can name its attributes."""
        source = self._sources.of(x)
        if source is not None and is_record(x):
            self._sources.read_attributes(source)
        elif not isinstance(x, Iterator):
            self.read_whole([x])

    def iterate(self, x: object) -> None:
        """Note that the items of a value are about to be taken."""
        if isinstance(x, CONTAINERS):
            self._sources.read_items(x)
        elif (source := self._sources.of(x)) is not None and not is_record(x):
            self.read_whole([x])
            if isinstance(x, MappingView):
                self._sources.child(source, Access.CALL, list).use()

    def size(self, x: object, measure: Callable[[Any], Any]) -> Source | None:
        """Note `len(x)` or `bool(x)`."""
        source = self._sources.of(x)
        if source is None or (measure is len and isinstance(x, np.ndarray)):
            return None
        if isinstance(x, np.ndarray):
            self._sources.read_values(source)
        elif isinstance(x, CONTAINERS):
            if source.before is None:
                return self._sources.child(source, Access.CALL, measure)
            self._sources.read_items(x)
        return None

    def membership(self, key: object, container: object) -> None:
        """Note `key in container`."""
        self.read_whole([key])
        holder = self._sources.of(container)
        if holder is None or not isinstance(container, dict | set):
            self.read_whole([] if is_record(container) else [container])
        elif isinstance(container, dict):
            source = self._accesses.load(holder, Access.ITEM, key)
            if source is not None and source.value is MISSING:
                source.use()
            elif source is not None and not self._accesses.is_overwritten(source):
                self._sources.child(holder, Access.MEMBER, key).use()
        elif holder.before is None or key not in container or key in holder.before:
            self._sources.child(holder, Access.MEMBER, key).use()

    def operands(self, values: Sequence[object]) -> list[tuple[Source, int]]:
        """Note that nkern is given some values. Return each array, and how often it has been an operand so far."""
        arrays = []
        for source in self._sources.within(values, set()):
            self._refusals.check_not_iterator(source)
            if not is_record(source.value) and not callable(source.value):
                arrays.append((source, source.operand_uses))
        return arrays

    def library_call(self, call: Call) -> Source | None:
        """Note a call to anything but the user's code or nkern's."""
        name = call.name
        arguments = call.arguments
        has_keywords = bool(call.keywords)
        first = arguments[0] if arguments else None
        is_built_in = call.library in ("builtins", "itertools") or call.function is functools.partial
        if is_built_in and name in _BLIND:
            self.read_whole(arguments[1:] if name in ("isinstance", "issubclass") else [])
            return None
        self._refusals.check_call(call.library, name, arguments)
        if is_built_in and len(arguments) > 1 and isinstance(arguments[1], str) and name.strip("_").endswith("attr"):
            return self._attribute_call(name, *arguments)
        if is_built_in and name == "__getattribute__":
            return self._accesses.load_attribute(first, arguments[1])
        if call.function is vars and arguments:
            return self._accesses.load_attribute(first, "__dict__")
        if (call.function is len or call.function is bool) and arguments:
            return self.size(first, call.function)
        is_view = type(first) is np.ndarray and name in VIEW_METHODS and _is_method(call)
        is_repeatable = is_view or (type(first), name) in _QUERIES
        holder = self._sources.of(first)
        if is_repeatable and holder is not None and not has_keywords and _are_plain(arguments[1:]):
            return self._sources.child(holder, Access.CALL, _Method(name, tuple(arguments[1:])))
        cache = self._sources.of(call.function) if isinstance(call.function, _CACHED) else None
        if cache is not None and all(map(self._outlasts_trace, arguments)):
            self.read_whole(arguments)
            return self._sources.child(cache, Access.CALL, _Cached(tuple(arguments), call.keywords), f"{name}()")
        self._read_by_getters([call.function, *arguments])
        if isinstance(first, CONTAINERS) and _is_method(call):
            return self._container_call(name, first, arguments[1:], has_keywords)
        if is_built_in and name in _ITERATING:
            for x in arguments:
                self.iterate(x)
            return None
        if call.library == "numpy" and (name in _WRITING or name == "at"):
            self._check_array_write(call)
        reads_attributes = call.library in _READING_ATTRIBUTES or name in ("__reduce_ex__", "__getstate__")
        reads_attributes &= not isinstance(call.function, operator.attrgetter)
        reads_attributes |= any(x is getattr or x is hasattr or x is vars for x in arguments)
        for source in list(self._sources.within(arguments, set())):
            if is_record(source.value) and (reads_attributes or type(source.value) is types.SimpleNamespace):
                self._sources.read_attributes(source)
        self.read_whole(arguments)
        return None

    def _outlasts_trace(self, x: object) -> bool:
        """Return whether a value can be passed again by a check, as the key of a cache."""
        if type(x) is tuple:
            return all(map(self._outlasts_trace, x))
        if type(x) in (Tensor, Number) or not isinstance(x, Hashable):
            return False
        is_value = isinstance(x, (*SCALARS, type, np.dtype)) or library_of(type(x)) == "nkern"
        return is_value or self._sources.of(x) is not None

    def _read_by_getters(self, values: Sequence[object]) -> None:
        """Note what any `attrgetter` among a call's values would find in the others, as it does for `sorted`."""
        paths = [path for x in values if isinstance(x, operator.attrgetter) for path in x.__reduce__()[1]]
        for source in list(self._sources.within(values, set())) if paths else ():
            for path in paths if is_record(source.value) else ():
                x = source.value
                for name in path.split("."):
                    found = self._accesses.load_attribute(x, name)
                    if found is None:
                        break
                    found.use()
                    x = found.value
                else:
                    self.read_whole([x])

    def _check_array_write(self, call: Call) -> None:
        if call.name in ("sort", "partition") and not _is_method(call):
            return
        target = next((x for x in call.arguments if not isinstance(x, np.ufunc)), None)
        holder = self._sources.of(target) if isinstance(target, np.ndarray) else None
        if holder is not None:
            raise self._refusals.array_write(holder)

    def _attribute_call(self, name: str, x: object, attribute: str, value: object = MISSING, *_: Any) -> Source | None:
        if name == "getattr":
            return self._accesses.load_attribute(x, attribute)
        if name == "hasattr":
            source = self._accesses.load_attribute(x, attribute)
            if source is not None and source.value is MISSING:
                source.use()
            elif source is not None and source.parent is not None:
                self._sources.child(source.parent, Access.CALL, _Has(attribute), source.name).use()
        else:
            self._accesses.store_attribute(x, attribute, value, is_raw=name.startswith("__"))
        return None

    def _container_call(self, name: str, x: object, arguments: list[Any], has_keywords: bool) -> Source | None:
        holder = self._sources.of(x)
        key = arguments[0] if arguments else None
        if name in ("extend", "update", "extendleft"):
            self.iterate(key)
        elif name in ("index", "count", "remove", "sort") or isinstance(x, set):
            self.read_whole(arguments if isinstance(x, set) else [x, *arguments])
        elif isinstance(x, dict):
            self.read_whole([key])
        if holder is None:
            return None
        if name == "__getitem__":
            return self._accesses.load_item(x, key)
        if name == "__setitem__":
            self._accesses.store_item(x, key, arguments[1])
        elif name == "__contains__":
            self.membership(key, x)
        elif isinstance(x, dict) and name in ("get", "setdefault", "pop", "update"):
            return self._dict_call(holder, name, arguments, has_keywords)
        elif name == "append":
            self._journal.append(holder, arguments)
        elif name == "extend" and isinstance(key, list | tuple):
            self._journal.append(holder, key)
        elif name == "add":
            member = holder.children.get((Access.MEMBER, key))
            if member is not None and holder.before is None:
                self._journal.append(holder, [] if member.value else arguments)
            elif holder.children or holder.contents is not None:
                self._journal.rearrange(holder)
        elif name in _REARRANGING or name in ("extend", "__delitem__"):
            self._journal.rearrange(holder)
        else:
            self._sources.read_items(x)
        return None

    def _dict_call(self, holder: Source, name: str, arguments: list[Any], has_keywords: bool) -> Source | None:
        if name == "update":
            if has_keywords or len(arguments) != 1 or not isinstance(arguments[0], dict):
                self._journal.rearrange(holder)
            else:
                for key in arguments[0]:
                    self._journal.write(holder, Access.ITEM, key, False)
            return None
        key = arguments[0]
        if name == "setdefault":
            return self._accesses.set_default(holder, key)
        source = self._accesses.load(holder, Access.ITEM, key)
        if name == "get":
            return source
        if source is not None:
            source.use()
        self._journal.write(holder, Access.ITEM, key, False)
        return None


class _Cached(NamedTuple):
    """A call of a function that `functools` caches. What it makes outlasts any trace, so it runs outside them."""

    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]

    def __call__(self, function: Callable[..., object]) -> Any:
        count = len(self.arguments) - len(self.keywords)
        token = active.set(None)
        try:
            return function(*self.arguments[:count], **dict(zip(self.keywords, self.arguments[count:], strict=True)))
        finally:
            active.reset(token)


class _Has(NamedTuple):
    """`hasattr` of one name."""

    name: str

    def __call__(self, x: object) -> bool:
        return hasattr(x, self.name)


class _Method(NamedTuple):
    """A call of a method, which unlike `operator.methodcaller` is equal to itself in another trace."""

    name: str
    arguments: tuple[Any, ...]

    def __call__(self, x: object) -> Any:
        return getattr(x, self.name)(*self.arguments)


def _are_plain(values: Sequence[object]) -> bool:
    return all(_are_plain(x) if type(x) is tuple else isinstance(x, SCALARS) for x in values)


def _is_method(call: Call) -> bool:
    function = call.function
    return isinstance(function, _UNBOUND) or getattr(function, "__self__", None) is call.arguments[0]
