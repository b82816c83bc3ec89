"""What a call to a built-in or a library reads and changes, since its code is not followed."""

import contextvars
import functools
import itertools
import math
import operator
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.infer.ir.numbers import Number
from nkern.runtime.guards.accesses import VIEW_METHODS, Accesses, has_users_method
from nkern.runtime.guards.libraries import library_of
from nkern.runtime.guards.objects import CONTAINERS, MISSING, SCALARS, is_record
from nkern.runtime.guards.sources import Access, Source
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
    library = library_of(function)
    if isinstance(function, _UNBOUND):
        library = library_of(function.__objclass__) or "builtins"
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
    return call.function is globals or isinstance(call.function, (weakref.ref, _CACHED))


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


def library_call(accesses: Accesses, call: Call) -> Source | None:
    """Note a call to anything but the user's code or nkern's. One that amounts to a load gives its result's source."""
    name = call.name
    arguments = call.arguments
    first = arguments[0] if arguments else None
    is_built_in = call.library in ("builtins", "itertools") or call.function is functools.partial
    if is_built_in and name in _BLIND:
        accesses.read_whole(arguments[1:] if name in ("isinstance", "issubclass") else [])
        return None
    accesses.refusals.check_call(call.library, name, arguments)
    if is_built_in and len(arguments) > 1 and isinstance(arguments[1], str) and name.strip("_").endswith("attr"):
        return _attribute_call(accesses, call)
    if is_built_in and name == "__getattribute__":
        return accesses.load_attribute(first, arguments[1])
    if call.function is vars and arguments:
        return accesses.load_attribute(first, "__dict__")
    if (call.function is len or call.function is bool) and arguments:
        return accesses.size(first, call.function)
    is_view = type(first) is np.ndarray and name in VIEW_METHODS and _is_method(call)
    is_repeatable = is_view or (type(first), name) in _QUERIES
    holder = accesses.sources.of(first)
    if is_repeatable and holder is not None and not call.keywords and _are_plain(arguments[1:]):
        return accesses.sources.child(holder, Access.CALL, _Applied(getattr(type(first), name), tuple(arguments[1:])))
    cache = accesses.sources.of(call.function) if isinstance(call.function, _CACHED) else None
    if cache is not None and _outlasts_trace(accesses, tuple(arguments)):
        accesses.read_whole(arguments)
        return accesses.sources.child(cache, Access.CALL, _Cached(tuple(arguments), call.keywords), f"{name}()")
    _read_by_getters(accesses, [call.function, *arguments])
    if isinstance(first, CONTAINERS) and _is_method(call):
        return _container_call(accesses, call)
    if is_built_in and name in _ITERATING:
        for x in arguments:
            accesses.iterate(x)
        return None
    if call.library == "numpy" and (name in _WRITING or name == "at"):
        _check_array_write(accesses, call)
    reads_attributes = call.library in _READING_ATTRIBUTES or name in ("__reduce_ex__", "__getstate__")
    reads_attributes &= not isinstance(call.function, operator.attrgetter)
    reads_attributes |= any(x is getattr or x is hasattr or x is vars for x in arguments)
    for source in accesses.sources.within(arguments):
        if is_record(source.value) and (reads_attributes or type(source.value) is types.SimpleNamespace):
            accesses.sources.read_attributes(source)
    accesses.read_whole(arguments)
    return None


def _outlasts_trace(accesses: Accesses, x: object) -> bool:
    """Return whether a value can be passed again by a check, as the key of a cache."""
    if type(x) is tuple:
        return all(_outlasts_trace(accesses, y) for y in x)
    if type(x) in (Tensor, Number) or not isinstance(x, Hashable):
        return False
    is_value = isinstance(x, (*SCALARS, type, np.dtype)) or library_of(type(x)) == "nkern"
    return is_value or accesses.sources.of(x) is not None


def _read_by_getters(accesses: Accesses, values: Sequence[object]) -> None:
    """Note what any `attrgetter` among a call's values would find in the others, as it does for `sorted`."""
    paths = [path for x in values if isinstance(x, operator.attrgetter) for path in x.__reduce__()[1]]
    if not paths:
        return
    records = [source.value for source in accesses.sources.within(values) if is_record(source.value)]
    for x, path in itertools.product(records, paths):
        for name in path.split("."):
            found = accesses.load_attribute(x, name)
            if found is None:
                break
            found.use()
            x = found.value
        else:
            accesses.read_whole([x])


def _check_array_write(accesses: Accesses, call: Call) -> None:
    if call.name in ("sort", "partition") and not _is_method(call):
        return
    target = next((x for x in call.arguments if not isinstance(x, np.ufunc)), None)
    holder = accesses.sources.of(target) if isinstance(target, np.ndarray) else None
    if holder is not None:
        raise accesses.refusals.array_write(holder)


def _attribute_call(accesses: Accesses, call: Call) -> Source | None:
    x, name, *rest = call.arguments
    if call.name not in ("getattr", "hasattr"):
        accesses.store_attribute(x, name, rest[0] if rest else MISSING, is_raw=call.name.startswith("__"))
        return None
    source = accesses.load_attribute(x, name)
    if call.name == "getattr" or source is None:
        return source
    if source.value is MISSING:
        source.use()
    elif source.parent is not None:
        accesses.sources.child(source.parent, Access.CALL, _Applied(hasattr, (name,)), source.name).use()
    return None


def _container_call(accesses: Accesses, call: Call) -> Source | None:
    name = call.name
    x, *arguments = call.arguments
    holder = accesses.sources.of(x)
    key = arguments[0] if arguments else None
    if name in ("extend", "update", "extendleft"):
        accesses.iterate(key)
    elif name in ("index", "count", "remove", "sort") or isinstance(x, set):
        accesses.read_whole(arguments if isinstance(x, set) else [x, *arguments])
    elif isinstance(x, dict):
        accesses.read_whole([key])
    if holder is None:
        return None
    if name == "__getitem__":
        return accesses.load_item(x, key)
    if name == "__setitem__":
        accesses.store_item(x, key, arguments[1])
    elif name == "__contains__":
        accesses.membership(key, x)
    elif isinstance(x, dict) and name == "get":
        return accesses.load(holder, Access.ITEM, key)
    elif isinstance(x, dict) and name == "setdefault":
        return accesses.set_default(holder, key)
    elif isinstance(x, dict) and name == "pop":
        accesses.exchange(holder, key)
    elif isinstance(x, dict) and name == "update" and isinstance(key, dict) and not call.keywords:
        for each in key:
            accesses.journal.write(holder, Access.ITEM, each)
    elif name == "append":
        accesses.journal.append(holder, arguments)
    elif name == "extend" and isinstance(key, list | tuple):
        accesses.journal.append(holder, key)
    elif name == "add":
        member = holder.children.get((Access.MEMBER, key))
        if member is not None and holder.before is None:
            accesses.journal.append(holder, [] if member.value else arguments)
        elif holder.children or holder.contents is not None:
            accesses.journal.rearrange(holder)
    elif name in _REARRANGING or name in ("extend", "__delitem__"):
        accesses.journal.rearrange(holder)
    else:
        accesses.sources.read_items(x)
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


class _Applied(NamedTuple):
    """A function whose later arguments are fixed. Unlike a partial function, it is equal to itself in another trace."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __call__(self, x: object) -> object:
        return self.function(x, *self.arguments)


def _are_plain(values: Sequence[object]) -> bool:
    return all(_are_plain(x) if type(x) is tuple else isinstance(x, SCALARS) for x in values)


def _is_method(call: Call) -> bool:
    return isinstance(call.function, _UNBOUND) or getattr(call.function, "__self__", None) is call.arguments[0]
