"""The factor signature of a user's op: reading it, and fitting it to the shapes of one call."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nkern.infer.arguments import Shape, as_int, broadcast_shapes
from nkern.infer.errors import ArgumentError, ShapeError

Term = tuple[str, ...]

_EXAMPLE = 'Write a term for each operand and result, with spaces between the factors: "... m k, k n -> ... m n".'
_TERM = re.compile(r"(\.\.\.)?((?:\s*\b\w+)*)")


class Fit(NamedTuple):
    """A signature for given shapes, with `...` and `_` spelled out as factors.

    Attributes:
        extents: each factor's, in the order in which they first appear.
        whole: the factors that are never split.
    """

    operands: list[Term]
    results: list[Term]
    extents: dict[str, int]
    whole: set[str]

    def text(self) -> str:
        """Return the notation that the primitives read."""
        sides = (self.operands, self.results)
        return "->".join(",".join(" ".join("_" if x in self.whole else x for x in t) for t in side) for side in sides)

    def shape(self, term: Term) -> Shape:
        return tuple(self.extents[name] for name in term)


@dataclass(frozen=True)
class Notation:
    """A signature. Unless it `reduces`, a factor that some result lacks is whole."""

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    whole: frozenset[str]
    reduces: bool

    @classmethod
    def read(cls, text: object, whole: Collection[str], halos: Collection[str], reduces: bool) -> "Notation":
        """Return the signature that `text` states, having checked the factors that the options name."""
        if not isinstance(text, str) or text.count("->") != 1:
            raise ArgumentError(f"the signature {text!r:.80} is not text with one '->'.", _EXAMPLE)
        operands, results = (tuple(map(_term, side.split(","))) for side in text.split("->"))
        named = {name for term in operands for name in term} - {"_", "..."}
        unknown = {*whole, *halos} - named
        if unknown:
            raise ArgumentError(f"no operand has the factor {min(map(repr, unknown))}.", f"They have {sorted(named)}.")
        if any("_" in term for term in results):
            fix = "Name it, and list it in whole=."
            raise ArgumentError("a result's axis cannot be '_', which has no extent.", fix)
        if any("..." in term for term in results) and not any("..." in term for term in operands):
            raise ArgumentError("a result has '...', but no operand does.")
        for name in halos:
            if name in whole or any(term.count(name) != 1 for term in results):
                raise ArgumentError(
                    f"the factor {name!r} has a halo, so each result must have it, and it is not whole."
                )
        return cls(operands, results, frozenset(whole), reduces)

    def fitted(self, shapes: Sequence[Shape], options: Mapping[str, object]) -> Fit:
        """Return it for these operands. A factor that only results have is as long as the option of its name."""
        leads = [self._lead(at, shape) for at, shape in enumerate(shapes)]
        lead = broadcast_shapes(*leads)
        leading = tuple(f".{axis}" for axis in range(len(lead)))

        def spelled(term: Term, count: int, at: int) -> Term:
            own = tuple(f"_{at}.{axis}" if x == "_" else x for axis, x in enumerate(term) if x != "...")
            return (*leading[len(lead) - count :], *own)

        operands = [spelled(term, len(leads[at]), at) for at, term in enumerate(self.operands)]
        results = [spelled(term, len(lead) if "..." in term else 0, 0) for term in self.results]
        extents: dict[str, int] = {}
        for at, (term, shape) in enumerate(zip(operands, shapes, strict=True)):
            if "..." in self.operands[at]:
                extents.update(zip(leading, lead, strict=True))
            for name, extent in zip(term, shape, strict=True):
                expected = extents.setdefault(name, int(name) if name.isdecimal() else extent)
                # The leading axes broadcast, so they alone may differ.
                if extent != expected and name not in leading:
                    raise ShapeError(f"operand {at} has {extent} for the factor {name!r}, which is {expected}.")
        whole = self._whole_factors(operands, results, extents)
        for name in itertools.chain(*results):
            if name not in extents:
                extents[name] = _stated_extent(name, options)
                whole.add(name)
        return Fit(operands, results, extents, whole)

    def _lead(self, at: int, shape: Shape) -> Shape:
        """Return the extents that `...` stands for in an operand."""
        term = self.operands[at]
        spare = len(shape) - sum(name != "..." for name in term)
        if spare < 0 or (spare and "..." not in term):
            raise ShapeError(f"operand {at} has shape {shape}, which does not fit {' '.join(term)!r}.", _EXAMPLE)
        return shape[:spare]

    def _whole_factors(self, operands: Sequence[Term], results: Sequence[Term], names: Collection[str]) -> set[str]:
        whole = {name for name in names if name in self.whole or name.isdecimal() or re.match(r"_\d+\.", name)}
        whole |= {name for term in (*operands, *results) for name in term if term.count(name) > 1}
        if not self.reduces:
            whole |= {name for name in names for term in results if name not in term}
        return whole


def _stated_extent(name: str, options: Mapping[str, object]) -> int:
    """Return the extent of a factor that only results have."""
    if name.isdecimal():
        return int(name)
    if name not in options:
        fix = f"Give the function a parameter {name!r}, or write a number in the signature."
        raise ArgumentError(f"no operand has the factor {name!r}, so its extent is unknown.", fix)
    return as_int(options[name], f"the extent {name!r}")


def _term(text: str) -> Term:
    text = text.strip()
    found = _TERM.fullmatch("" if text == "()" else text)
    if found is None:
        raise ArgumentError(f"{text!r:.80} is not a term of a signature.", _EXAMPLE)
    ellipsis, names = found.groups()
    return ("...", *names.split()) if ellipsis else tuple(names.split())
