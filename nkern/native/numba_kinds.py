"""What compiled code knows of a kernel's arguments and result, in a form that Numba's cache can hold as text."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from nkern.infer.errors import SetupError

# Caches outlive an upgrade, so whatever follows this format has to go on reading it.
_FORMAT = "nkern-site/1"
STALE = "Save the file of the compiled function again, or delete its __pycache__."


class ArrayKind(NamedTuple):
    """An array, whose extents and strides are known only at each call."""

    dtype: str
    ndim: int
    is_writable: bool = True


class NumberKind(NamedTuple):
    """A number, whose `type` is "bool", "int", "float" or a dtype. A static one is part of the key."""

    type: str
    is_static: bool
    example: float

    @property
    def is_float(self) -> bool:
        """Whether its word holds a float64, and not an int64."""
        return self.type.startswith("float")


class ConstantKind(NamedTuple):
    """None, text, or a default that the call leaves out."""

    value: object


class TupleKind(NamedTuple):
    items: "tuple[Kind, ...]"


LeafKind = ArrayKind | NumberKind
Kind = LeafKind | ConstantKind | TupleKind
_TAGS: dict[str, Callable[..., Kind]] = {"array": ArrayKind, "number": NumberKind, "constant": ConstantKind}


class CallKind(NamedTuple):
    """One call in compiled code. `reference` names its kernel."""

    reference: str
    positional: list[Kind]
    named: dict[str, Kind]
    result: Kind = ConstantKind(None)

    @property
    def arguments(self) -> list[Kind]:
        return [*self.positional, *self.named.values()]

    @property
    def has_out(self) -> bool:
        """Whether the result goes to the argument `out`."""
        return "out" in self.named and not isinstance(self.named["out"], ConstantKind)

    @property
    def new_arrays(self) -> list[ArrayKind]:
        """The results that the caller has to allocate."""
        return [] if self.has_out else [kind for kind in leaves([self.result]) if isinstance(kind, ArrayKind)]

    def built(self, leaf: Callable[[LeafKind], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments, with what a function gives for each leaf in turn."""
        args = tuple(_built(kind, leaf) for kind in self.positional)
        return args, {name: _built(kind, leaf) for name, kind in self.named.items()}

    def to_text(self) -> str:
        """Return what compiled code holds."""
        named = {name: _tagged(kind) for name, kind in self.named.items()}
        return json.dumps([_FORMAT, self.reference, list(map(_tagged, self.positional)), named, _tagged(self.result)])

    @classmethod
    def from_text(cls, text: str) -> "CallKind":
        """Return the call that `to_text` described."""
        version, *parts = json.loads(text)
        if version != _FORMAT:
            raise SetupError(f"Numba's cache has a call of the format {version}, from another nkern.", STALE)
        reference, positional, named, result = parts
        named = {name: _untagged(kind) for name, kind in named.items()}
        return cls(reference, list(map(_untagged, positional)), named, _untagged(result))


def leaves(kinds: Iterable[Kind]) -> Iterator[LeafKind]:
    """Return the arrays and numbers among some kinds, at any depth."""
    for kind in kinds:
        if isinstance(kind, TupleKind):
            yield from leaves(kind.items)
        elif not isinstance(kind, ConstantKind):
            yield kind


def _built(kind: Kind, leaf: Callable[[LeafKind], object]) -> object:
    if isinstance(kind, TupleKind):
        return tuple(_built(item, leaf) for item in kind.items)
    return kind.value if isinstance(kind, ConstantKind) else leaf(kind)


def _tagged(kind: Kind) -> list[object]:
    if isinstance(kind, TupleKind):
        return ["tuple", list(map(_tagged, kind.items))]
    return [next(tag for tag in _TAGS if _TAGS[tag] is type(kind)), *kind]


def _untagged(tagged: list[Any]) -> Kind:
    tag, *fields = tagged
    return TupleKind(tuple(map(_untagged, fields[0]))) if tag == "tuple" else _TAGS[tag](*fields)
