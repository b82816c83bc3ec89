"""A tree of tensors and plain values as JSON, and back.

None, bools, ints, finite floats, strings and lists stand for themselves. Anything else is an object with one key.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nkern.arrays.devices import is_cupy_array
from nkern.infer.errors import ArgumentError, ArgumentTypeError
from nkern.infer.layout.spec import TensorSpec
from nkern.io.errors import MissingNameError
from nkern.io.headers import METADATA
from nkern.io.per_rank import PerRank
from nkern.runtime import world
from nkern.runtime.signatures import flattener
from nkern.runtime.tensor import Tensor

Keys = tuple[Any, ...]
# Called with "tensor", "array" or "scalar", the stored name, and what `like` has in its place or None.
# For "per_rank" the last is a pair: what the index holds, and what `like` has.
Leaf = Callable[[str, str, Any], Any]

_MAX_DEPTH = 100
# How the name of an array that is one rank's own ends.
_OF_RANK = re.compile(r" of rank [0-9]+\Z")


class _Branch(NamedTuple):
    keys: Sequence[Any]
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


def _branch(x: Any) -> _Branch | None:
    """Take apart whatever `jit` takes for a container."""
    if x is None or isinstance(x, Tensor | TensorSpec | str | int | float):
        return None
    # The first thing that it asks about is `x` itself, and whatever follows is a child.
    answers = iter([False])
    flatten: Any = flattener()
    children, structure = flatten(x, is_leaf=lambda _: next(answers, True))
    return None if structure.is_leaf() else _Branch(structure.entries(), children, structure.unflatten)


def leaves_in(tree: Any) -> Iterator[Any]:
    """Yield the leaves of a tree, however malformed that is."""
    pending, seen = [tree], {}
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        if branch := _branch(x):
            seen[id(x)] = x
            pending += branch.children
        else:
            yield x


def specs_in(tree: Any) -> Iterator[TensorSpec]:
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

    def __init__(self, tree: Any, verb: str = "saved") -> None:
        self.arrays: dict[str, Any] = {}
        self.lines: list[str] = []
        self.marked: list[tuple[dict[str, Any], Any]] = []
        self.own_arrays: dict[str, Any] = {}
        self._verb = verb
        self.node = self._encode(tree, (), False)

    def _encode(self, x: Any, keys: Keys, is_own: bool) -> Any:
        if len(keys) > _MAX_DEPTH:
            raise ArgumentError(f"the tree is more than {_MAX_DEPTH} deep.", "Does it contain itself?")
        if isinstance(x, PerRank) and self._verb == "saved":
            return self._encode(x.value, keys, True) if is_own else self._mark(x, keys)
        lines = [] if is_own else self.lines
        if isinstance(x, Tensor | np.ndarray | np.number | np.bool_) or _is_half(x) or is_cupy_array(x):
            name = self._add_array(x, keys, is_own)
            return {"tensor" if isinstance(x, Tensor) else "scalar" if isinstance(x, np.generic) else "array": name}
        if (branch := _branch(x)) is None:
            node = _plain(x, keys, self._verb)
            lines.append(f"{_text(keys)} = {node!r}")
            return node
        if odd := [key for key in branch.keys if not isinstance(key, str | int)]:
            raise ArgumentTypeError(f"{_text(keys)!r} has the key {odd[0]!r:.60}.", "Use a str or an int.")
        pairs = zip(branch.keys, branch.children, strict=True)
        nodes = [self._encode(child, (*keys, key), is_own) for key, child in pairs]
        lines.append(f"{_text(keys)} has the keys {list(branch.keys)}")
        if isinstance(x, dict) or list(branch.keys) != list(range(len(nodes))):
            return {"dict": [[key, node] for key, node in zip(branch.keys, nodes, strict=True)]}
        return {"tuple": nodes} if isinstance(x, tuple) else nodes

    def _mark(self, x: PerRank, keys: Keys) -> dict[str, Any]:
        place: dict[str, Any] = {}
        self.marked.append((place, self._encode(x.value, keys, True)))
        self.lines.append(f"{_text(keys)} is marked with nk.per_rank")
        return place

    def _add_array(self, x: Any, keys: Keys, is_own: bool) -> str:
        if is_own and isinstance(x, Tensor):
            fix = "Take it out of nk.per_rank, or mark x.local()."
            raise ArgumentTypeError(f"{_text(keys)!r} is a tensor, which is not one rank's own.", fix)
        arrays, ending = (self.own_arrays, f" of rank {world.rank()}") if is_own else (self.arrays, "")
        name = _text(keys)
        while name + ending in arrays or name == METADATA or _OF_RANK.search(name):
            name += "'"
        arrays[name + ending] = x
        return name + ending


def _is_half(x: Any) -> bool:
    return isinstance(x, np.generic) and type(x).__name__ == "bfloat16"


def _plain(x: Any, keys: Keys, verb: str) -> Any:
    if isinstance(x, float):
        return x if math.isfinite(x) else {"float": repr(x)}
    if x is None or isinstance(x, str | int):
        return x
    if isinstance(x, complex):
        return {"complex": [repr(x.real), repr(x.imag)]}
    if isinstance(x, bytes):
        return {"bytes": x.hex()}
    fix = "Use NumPy arrays, numbers, text, bytes and None, in dicts, lists and tuples."
    raise ArgumentTypeError(f"{_text(keys)!r} is a {type(x).__name__}, which cannot be {verb}.", fix)


def decoded(node: Any, leaf: Leaf, keys: Keys = ()) -> Any:
    """Return the tree that some JSON stands for."""
    if isinstance(node, list):
        return [decoded(child, leaf, (*keys, at)) for at, child in enumerate(node)]
    if not isinstance(node, dict):
        return node
    ((kind, value),) = node.items()
    if kind == "dict":
        return {key: decoded(child, leaf, (*keys, key)) for key, child in value}
    if kind == "tuple":
        return tuple(decoded(value, leaf, keys))
    if kind == "per_rank":
        return leaf(kind, _text(keys), (value, None))
    if kind == "complex":
        return complex(*map(float, value))
    return float(value) if kind == "float" else bytes.fromhex(value) if kind == "bytes" else leaf(kind, value, None)


def decoded_like(node: Any, like: Any, leaf: Leaf, strict: bool, keys: Keys = ()) -> Any:
    """Return the tree in the containers of `like`. A part of that with no tensors is replaced by what was saved."""
    kind, value = next(iter(node.items())) if isinstance(node, dict) else (type(node).__name__, node)
    like = like.value if isinstance(like, PerRank) else like
    if kind == "per_rank" and next(specs_in(like), None) is None:
        return leaf(kind, _text(keys), (value, like))
    if isinstance(like, Tensor | TensorSpec):
        if kind not in ("tensor", "array", "scalar"):
            raise ArgumentError(f"{_text(keys)!r} was saved as {kind!r}, but `like` has a tensor there.")
        return leaf("tensor", value, like.spec if isinstance(like, Tensor) else like)
    branch, has_tensors = _branch(like), next(specs_in(like), None) is not None
    children = dict(value) if kind == "dict" else dict(enumerate(value)) if kind in ("list", "tuple") else None
    if branch is None or children is None:
        if has_tensors:
            raise ArgumentError(f"{_text(keys)!r} was saved as {kind!r}, but `like` has a {type(like).__name__} there.")
        return decoded(node, leaf, keys)
    lacking, extra = [key for key in branch.keys if key not in children], children.keys() - set(branch.keys)
    is_chosen = not strict and not lacking and (kind == "dict" and bool(branch.keys))
    if (lacking or extra) and not has_tensors and not is_chosen:
        return decoded(node, leaf, keys)
    if lacking:
        raise MissingNameError(
            f"`like` has {_text((*keys, lacking[0]))!r}, which was not saved.",
            f"The saved keys there are {list(children)!s:.300}.",
        )
    if extra and strict:
        name = _text((*keys, next(key for key in children if key in extra)))
        raise ArgumentError(
            f"{name!r} was saved, but `like` lacks it.", "Add it, or pass strict=False to leave it out."
        )
    pairs = zip(branch.keys, branch.children, strict=True)
    return branch.rebuild([decoded_like(children[key], child, leaf, strict, (*keys, key)) for key, child in pairs])
