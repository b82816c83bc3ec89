"""A tree of tensors and plain values as JSON, and back.

None, bools, ints, finite floats, strings and lists stand for themselves. Anything else is an object with one key.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from nkern.arrays.devices import is_cupy_array
from nkern.infer.errors import ArgumentError, ArgumentTypeError
from nkern.infer.layout.spec import TensorSpec
from nkern.io.errors import MissingNameError
from nkern.io.per_rank import PerRank, PerRankEntry
from nkern.io.safetensors_header import METADATA
from nkern.runtime import world
from nkern.runtime.tensor import Tensor
from nkern.runtime.trees import one_level

# The keys that lead from the top of a tree to a part of it.
Keys = tuple[object, ...]
# The JSON of a part of a tree.
Node: TypeAlias = Any

# Called with "tensor", "array" or "scalar", the stored name, and the spec that `like` has in its place, if any.
ReadArray = Callable[[str, str, TensorSpec | None], object]
# Called with the name of a value that `per_rank` marked, what the index holds for it, and what `like` has there.
ReadMarked = Callable[[str, PerRankEntry, object], object]

_ARRAY_KINDS = ("tensor", "array", "scalar")
_MAX_DEPTH = 100
# How the name of an array that is one rank's own ends.
_OF_RANK = re.compile(r" of rank [0-9]+\Z")


class _Branch(NamedTuple):
    keys: Sequence[object]
    children: Sequence[object]
    rebuild: Callable[[list[object]], object]


def _branch(x: object) -> _Branch | None:
    """Take apart whatever `jit` takes for a container."""
    if x is None or isinstance(x, Tensor | TensorSpec | str | int | float):
        return None
    children, structure = one_level(x)
    return None if structure.is_leaf() else _Branch(structure.entries(), children, structure.unflatten)


def leaves_in(tree: object) -> Iterator[object]:
    """Yield the leaves of a tree, however malformed that is."""
    pending = [tree]
    # The containers are kept, so that no other object can get one's id.
    seen = {}
    while pending:
        x = pending.pop()
        if id(x) in seen:
            continue
        if branch := _branch(x):
            seen[id(x)] = x
            pending += branch.children
        else:
            yield x


def specs_in(tree: object) -> Iterator[TensorSpec]:
    """Yield the spec of each tensor in a tree."""
    return (x.spec if isinstance(x, Tensor) else x for x in leaves_in(tree) if isinstance(x, Tensor | TensorSpec))


def _text(keys: Keys) -> str:
    return "/".join(map(str, keys)).encode(errors="backslashreplace").decode() if keys else "tree"


class Encoded:
    """A tree, taken apart to be "saved" or "sent".

    Attributes:
        node: its JSON.
        arrays: its tensors and arrays, each under a name made from its keys.
        lines: all else that is in it, a line for each thing.
        marked: for each value that `per_rank` marks, its empty place in `node`, and this rank's JSON.
        own_arrays: the arrays in those values. Nothing inside them is in `arrays` or `lines`.
    """

    def __init__(self, tree: object, verb: Literal["saved", "sent"] = "saved") -> None:
        self.arrays: dict[str, object] = {}
        self.lines: list[str] = []
        self.marked: list[tuple[dict[str, Node], Node]] = []
        self.own_arrays: dict[str, object] = {}
        self._verb = verb
        self.node = self._encode(tree, (), False)

    def _encode(self, x: object, keys: Keys, is_own: bool) -> Node:
        if len(keys) > _MAX_DEPTH:
            raise ArgumentError(f"the tree is more than {_MAX_DEPTH} deep.", "Does it contain itself?")
        if isinstance(x, PerRank) and self._verb == "saved":
            return self._encode(x.value, keys, True) if is_own else self._mark(x, keys)
        lines = [] if is_own else self.lines
        if kind := _array_kind(x):
            return {kind: self._add_array(x, keys, is_own)}
        branch = _branch(x)
        if branch is None:
            node = _plain(x, keys, self._verb)
            lines.append(f"{_text(keys)} = {node!r}")
            return node
        for key in branch.keys:
            if not isinstance(key, str | int):
                raise ArgumentTypeError(f"{_text(keys)!r} has the key {key!r:.60}.", "Use a str or an int.")
        pairs = zip(branch.keys, branch.children, strict=True)
        nodes = [self._encode(child, (*keys, key), is_own) for key, child in pairs]
        lines.append(f"{_text(keys)} has the keys {list(branch.keys)}")
        if isinstance(x, dict) or list(branch.keys) != list(range(len(nodes))):
            return {"dict": [[key, node] for key, node in zip(branch.keys, nodes, strict=True)]}
        return {"tuple": nodes} if isinstance(x, tuple) else nodes

    def _mark(self, x: PerRank, keys: Keys) -> Node:
        place: dict[str, Node] = {}
        self.marked.append((place, self._encode(x.value, keys, True)))
        self.lines.append(f"{_text(keys)} is marked with nk.per_rank")
        return place

    def _add_array(self, x: object, keys: Keys, is_own: bool) -> str:
        if is_own and isinstance(x, Tensor):
            fix = "Take it out of nk.per_rank, or mark x.local()."
            raise ArgumentTypeError(f"{_text(keys)!r} is a tensor, which is not one rank's own.", fix)
        arrays = self.own_arrays if is_own else self.arrays
        ending = f" of rank {world.rank()}" if is_own else ""
        name = _text(keys)
        while name + ending in arrays or name == METADATA or _OF_RANK.search(name):
            name += "'"
        arrays[name + ending] = x
        return name + ending


def _array_kind(x: object) -> str | None:
    """Return one of `_ARRAY_KINDS`, or None for anything else."""
    if isinstance(x, Tensor):
        return "tensor"
    if isinstance(x, np.ndarray) or is_cupy_array(x):
        return "array"
    is_bfloat16 = isinstance(x, np.generic) and type(x).__name__ == "bfloat16"
    return "scalar" if isinstance(x, np.number | np.bool_) or is_bfloat16 else None


def _plain(x: object, keys: Keys, verb: str) -> Node:
    if isinstance(x, float):
        return x if math.isfinite(x) else {"float": repr(x)}
    if x is None or isinstance(x, str | int):
        return x
    if isinstance(x, complex):
        return {"complex": [repr(x.real), repr(x.imag)]}
    if isinstance(x, bytes):
        return {"bytes": x.hex()}
    fix = "Use NumPy arrays, numbers, text, bytes and None, in dicts, lists, tuples and dataclasses."
    raise ArgumentTypeError(f"{_text(keys)!r} is a {type(x).__name__}, which cannot be {verb}.", fix)


@dataclass(frozen=True)
class Decoder:
    """Makes trees from their JSON. It needs `read_marked` only if they were saved with values for each rank."""

    read_array: ReadArray
    read_marked: ReadMarked | None = None

    def decode(self, node: Node, like: object, strict: bool = True, keys: Keys = ()) -> Any:
        """Return a tree in the containers of `like`. A part of that with no tensors is replaced by what was saved."""
        kind, value = _kind_and_value(node)
        like = like.value if isinstance(like, PerRank) else like
        has_tensors = next(specs_in(like), None) is not None
        if kind == "per_rank" and not has_tensors:
            return self._marked(keys, value, like)
        if isinstance(like, Tensor | TensorSpec):
            if kind not in _ARRAY_KINDS:
                raise ArgumentError(f"{_text(keys)!r} was saved as {kind!r}, but `like` has a tensor there.")
            return self.read_array("tensor", value, like.spec if isinstance(like, Tensor) else like)
        branch = _branch(like)
        if branch is None or kind not in ("dict", "list", "tuple"):
            if has_tensors:
                found = type(like).__name__
                raise ArgumentError(f"{_text(keys)!r} was saved as {kind!r}, but `like` has a {found} there.")
            return self._as_saved(node, keys)

        children = dict(value if kind == "dict" else enumerate(value))
        lacking = [key for key in branch.keys if key not in children]
        wanted = set(branch.keys)
        extra = [key for key in children if key not in wanted]
        picks_keys = not strict and kind == "dict" and bool(wanted) and not lacking
        if (lacking or extra) and not has_tensors and not picks_keys:
            return self._as_saved(node, keys)
        if lacking:
            fix = f"The saved keys there are {list(children)!s:.300}."
            raise MissingNameError(f"`like` has {_text((*keys, lacking[0]))!r}, which was not saved.", fix)
        if extra and strict:
            fix = "Add it, or pass strict=False to leave it out."
            raise ArgumentError(f"{_text((*keys, extra[0]))!r} was saved, but `like` lacks it.", fix)
        pairs = zip(branch.keys, branch.children, strict=True)
        return branch.rebuild([self.decode(children[key], child, strict, (*keys, key)) for key, child in pairs])

    def _as_saved(self, node: Node, keys: Keys) -> object:
        if not isinstance(node, dict | list):
            return node
        kind, value = _kind_and_value(node)
        match kind:
            case "list" | "tuple":
                items = [self._as_saved(child, (*keys, at)) for at, child in enumerate(value)]
                return items if kind == "list" else tuple(items)
            case "dict":
                return {key: self._as_saved(child, (*keys, key)) for key, child in value}
            case "per_rank":
                return self._marked(keys, value, None)
            case "complex":
                return complex(*map(float, value))
            case "float":
                return float(value)
            case "bytes":
                return bytes.fromhex(value)
        return self.read_array(kind, value, None)

    def _marked(self, keys: Keys, entry: PerRankEntry, like: object) -> object:
        assert self.read_marked is not None
        return self.read_marked(_text(keys), entry, like)


def _kind_and_value(node: Node) -> tuple[str, Node]:
    return next(iter(node.items())) if isinstance(node, dict) else (type(node).__name__, node)
