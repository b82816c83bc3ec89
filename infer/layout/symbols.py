"""Immutable, interned descriptions, found by id or by their canonical bytes.

An id is a hash of the content, so ranks agree on it without talking and in whatever order they made their
symbols. The table holds symbols weakly, plus the most recent few, so it stays bounded in a long run.
"""

import collections
import dataclasses
import functools
import hashlib
import json
import os
import threading
import weakref
from typing import Any, ClassVar, Self

import numpy as np

from nkern.infer.dtypes import as_dtype
from nkern.infer.errors import ArgumentError, ArgumentTypeError, Error, UnknownSymbolError
from nkern.infer.tracebacks import trim

_FORMAT = b"nkern-symbol/1 "
_RECENT = 1024

_classes: dict[str, type["Symbol"]] = {}
_table: weakref.WeakValueDictionary[int, "Symbol"] = weakref.WeakValueDictionary()
_recent: collections.deque["Symbol"] = collections.deque(maxlen=_RECENT)
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Interning(type):
    # Whether fields that compare equal are spelled alike, which 1, 1.0 and True in one place would not be.
    _is_plain = False

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls._is_plain:
            try:
                return _made(cls, *args, **kwargs)
            except TypeError:
                # A field that cannot be hashed gets its error below.
                pass
        try:
            return _intern(super().__call__(*args, **kwargs))
        except Error as error:
            trim(error)
            raise


@functools.lru_cache(maxsize=_RECENT)
def _made(cls: type, /, *args: Any, **kwargs: Any) -> "Symbol":
    """Checking and spelling out a symbol again would be a third of the time that planning takes."""
    return _intern(type.__call__(cls, *args, **kwargs))


class Symbol(metaclass=_Interning):
    """The base of the frozen dataclasses that are interned: equal content gives the same object.

    Attributes:
        id: positive and equal on every rank; negative for a symbol that describes one rank only.
    """

    rank_local: ClassVar[bool] = False
    # A last field that is left out of the bytes while it is False, so that they and the id stay as they are stored.
    _optional_field: ClassVar[str] = ""
    id: int
    _text: str

    def __init_subclass__(cls) -> None:
        _classes[cls.__name__] = cls

    def __post_init__(self) -> None:
        """Refuse fields that do not fit together."""

    def to_bytes(self) -> bytes:
        """Return the canonical, versioned serialisation."""
        return _FORMAT + self._text.encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the symbol that `to_bytes` described, making it if this process has not yet."""
        try:
            if not data.startswith(_FORMAT):
                raise ValueError(f"they do not start with {_FORMAT!r}")
            symbol = _decode(json.loads(data[len(_FORMAT) :]))
            if not isinstance(symbol, cls):
                raise ValueError(f"they describe a {type(symbol).__name__}")
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ArgumentError(f"these bytes are not a serialised {cls.__name__}: {error}") from None
        return symbol

    @classmethod
    def from_id(cls, id: int) -> Self:
        """Return the living symbol with this id."""
        symbol = _table.get(id)
        if not isinstance(symbol, cls):
            raise UnknownSymbolError(
                f"this process has no {cls.__name__} with id {id}.",
                "Keep a reference to the symbol, or pass its to_bytes() instead of its id.",
            )
        return symbol

    @classmethod
    def _from_fields(cls, *values: Any) -> Self:
        """Make a symbol from its stored fields, whatever arguments its constructor takes."""
        symbol = object.__new__(cls)
        if cls._optional_field and len(values) < len(_field_names(cls)):
            values = (*values, False)
        symbol.__dict__.update(zip(_field_names(cls), values, strict=True))
        symbol.__post_init__()
        return _intern(symbol)  # type: ignore[return-value]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)


def symbol_count() -> int:
    """Return the number of symbols that this process holds."""
    return len(_table)


@functools.cache
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _intern(symbol: Symbol) -> Symbol:
    names = _field_names(type(symbol))
    if symbol._optional_field and not getattr(symbol, symbol._optional_field):
        names = names[:-1]
    fields = ",".join([spelled(getattr(symbol, name)) for name in names])
    text = f'{{"{type(symbol).__name__}":[{fields}]}}'
    number = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1
    number = ~number if symbol.rank_local else number
    symbol.__dict__.update(id=number, _text=text)
    with _lock:
        found = _table.setdefault(number, symbol)
        if found is symbol:
            _recent.append(symbol)
    if found._text != text:
        raise ArgumentError(f"two symbols have the id {number}: {found._text} and {text}")
    return found


_word_text = functools.lru_cache(maxsize=_RECENT)(json.dumps)
_dtype_text = functools.cache(lambda dtype: f'{{"dtype":"{dtype.name}"}}')


def spelled(value: Any) -> str:
    """Return the canonical text of what a symbol's field can hold."""
    kind = type(value)
    if kind is tuple:
        return f"[{','.join([str(x) if type(x) is int else spelled(x) for x in value])}]"
    if kind is int:
        return str(value)
    if value is None or kind is str or kind is bool:
        return _word_text(value)
    if isinstance(value, Symbol):
        return value._text
    if isinstance(value, np.dtype):
        return _dtype_text(value)
    if isinstance(value, complex):
        return json.dumps({"complex": [value.real, value.imag]})
    if isinstance(value, str | float):
        return json.dumps(value)
    raise ArgumentTypeError(f"a symbol cannot hold {value!r}.", "Use numbers, text, dtypes, symbols and tuples.")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if isinstance(value, dict):
        ((name, content),) = value.items()
        if name == "complex":
            return complex(*content)
        return as_dtype(content) if name == "dtype" else _classes[name]._from_fields(*_decode(content))
    return value
