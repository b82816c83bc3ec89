"""Turns text into JSON values within limits, and keeps each value's path for errors."""

import json
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from nkern.infer.errors import ArgumentTypeError, OutOfMemoryError
from nkern.infer.mindspore.errors import (
    FieldTypeError,
    GraphError,
    MissingEntryError,
    MissingFieldError,
    NoEstimateError,
    describe,
)

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 10_000_000
# This keeps each multiplication cheap, and every result within the 4,300 digits that Python will print.
MAX_DIGITS = 1000
TOO_LARGE: int = 10**MAX_DIGITS

_Kind = TypeVar("_Kind")
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_STEP = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)


class Field(NamedTuple):
    """A JSON value, and the way to it from the top level."""

    value: object
    path: str = ""

    def read(self, kind: type[_Kind]) -> _Kind:
        """Return the value, which must be exactly of this kind: true is no integer."""
        if type(self.value) is not kind:
            raise FieldTypeError(f"{self.path or 'the top level'} must be {_KINDS[kind]}, not {describe(self.value)}.")
        return self.value

    def has(self, key: str) -> bool:
        """Return whether this object has the key."""
        return key in self.read(dict)

    def member(self, key: str) -> "Field":
        """Return what this object must hold under the key."""
        path = f"{self.path}.{key}" if self.path else key
        if not self.has(key):
            raise MissingFieldError(f"{path} is missing.")
        return Field(self.read(dict)[key], path)

    def require(self, *keys: str) -> None:
        """Check that this object has the keys, whatever they hold."""
        for key in keys:
            self.member(key)

    def entries(self, *, nullable: bool = False) -> Iterator["Field"]:
        """Yield the entries of this list."""
        if not (nullable and self.value is None):
            for index, value in enumerate(self.read(list)):
                yield Field(value, f"{self.path}[{index}]")

    def first(self) -> "Field":
        """Return the entry with which this list must begin."""
        values = self.read(list)
        if not values:
            raise MissingEntryError(f"{self.path} is empty.", "It needs one entry.")
        return Field(values[0], f"{self.path}[0]")


def parse(json_text: str | bytes) -> Field:
    """Return the top level of a JSON text."""
    if not isinstance(json_text, str | bytes | bytearray):
        raise ArgumentTypeError(
            f"the JSON must be str or bytes, not {type(json_text).__name__}.",
            "Pass a file's contents, or json.dumps of a graph.",
        )
    if len(json_text) > MAX_BYTES:
        raise GraphError(f"the JSON is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        text = json_text if isinstance(json_text, str) else json_text.decode(json.detect_encoding(json_text))
        _check_structure(text)
        return Field(json.loads(text.removeprefix("\ufeff"), parse_int=_integer))
    except UnicodeDecodeError as error:
        raise NoEstimateError(f"malformed JSON: byte {error.start} is not valid {error.encoding}.") from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :]
        found = f"which reads {describe(rest)}" if rest else "where the text ends"
        place = f"line {error.lineno}, column {error.colno}, {found}"
        raise NoEstimateError(f"malformed JSON: {error.msg.removesuffix(' at')} at {place}.") from None
    except MemoryError:
        raise OutOfMemoryError("there is not enough memory to parse the JSON.") from None


def _integer(digits: str) -> int:
    # Conversion takes quadratic time. With a stand-in, the error can name the field, and an unused field is no error.
    return int(digits) if len(digits.lstrip("-")) <= MAX_DIGITS else TOO_LARGE


def _check_structure(text: str) -> None:
    """Refuse a text that is too deep or has too many values, without parsing it.

    The parser recurses on the C stack, and takes 25 bytes of memory for each bracket or comma.
    """
    unescaped = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    marks = marks[~is_in_string]
    steps = _DEPTH_STEP[marks]
    # One byte is enough: only the first depth out of range counts, since the parser stops at a negative one.
    depths = np.cumsum(steps, dtype=np.int8)
    outside = (depths < 0) | (depths > MAX_DEPTH)
    if outside.any() and depths[outside.argmax()] > 0:
        raise GraphError(f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
    if np.count_nonzero(steps > 0) + np.count_nonzero(marks == ord(",")) > MAX_VALUES:
        raise GraphError(f"the JSON holds more than the limit of {MAX_VALUES:,} values.")
