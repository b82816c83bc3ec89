"""Factor notation: which axes of an op's operands and result can be split together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nkern.infer.arguments import Shape
from nkern.infer.layout.spec import Cuts


@dataclass(frozen=True)
class Axis:
    """A tensor axis that is cut wherever its factor is.

    One unit of the factor spans `scale` positions, of which the axis holds `start`, `start + step`, and so on.
    The defaults make the axis the factor itself; reshapes use `scale`, and slices `start` and `step`.
    """

    factor: str
    scale: int = 1
    start: int = 0
    step: int = 1

    def cuts(self, factor_cuts: Cuts, extent: int) -> Cuts:
        """Return where the axis is cut when the factor is cut at `factor_cuts`."""
        return tuple(min(extent, max(0, -((self.start - cut * self.scale) // self.step))) for cut in factor_cuts)

    def factor_cuts(self, cuts: Cuts, factor_extent: int) -> Cuts | None:
        """Return the cuts of the factor that give the axis these `cuts`, or None if there are none."""
        inner = (min(factor_extent, (self.start + cut * self.step) // self.scale) for cut in cuts[1:-1])
        candidate = (0, *inner, factor_extent)
        return candidate if self.cuts(candidate, cuts[-1]) == cuts else None


Axes = tuple[Axis | None, ...]


@dataclass(frozen=True)
class Factors:
    """The factor of each axis of each operand. An axis marked None must be whole.

    Splitting a factor splits every operand that has it. If the output lacks it, the output is left pending
    under `reduction`.
    """

    inputs: tuple[Axes, ...]
    output: Axes
    extents: dict[str, int] = field(hash=False)
    reduction: str = "sum"


def parse(notation: str, inputs: Sequence[Shape], output: Shape, reduction: str = "sum") -> Factors:
    """Read notation such as `"... m k, ... k n -> ... m n"`.

    `...` stands for leading axes that broadcast and `_` for an axis that must be whole. An operand whose extent
    is 1 where the factor's is not is broadcast, so it lacks that factor.
    """
    left, right = notation.split("->")
    shapes = [*inputs, output]
    names = [axis_names(term, len(shape)) for term, shape in zip([*left.split(","), right], shapes, strict=True)]
    extents: dict[str, int] = {}
    for term, shape in zip(names, shapes, strict=True):
        for name, extent in zip(term, shape, strict=True):
            if name != "_" and extents.get(name, 1) == 1:
                extents[name] = extent
    axes = [
        tuple(Axis(name) if extents.get(name) == extent else None for name, extent in zip(term, shape, strict=True))
        for term, shape in zip(names, shapes, strict=True)
    ]
    return Factors(tuple(axes[:-1]), axes[-1], extents, reduction)


def numbered(ndim: int, **replaced: Sequence[int]) -> str:
    """Return the term `"0 1 2"`, with the axes listed under each keyword given that name instead."""
    names = {axis: name for name, axes in replaced.items() for axis in axes}
    return " ".join(names.get(axis, str(axis)) for axis in range(ndim))


def axis_names(term: str, ndim: int) -> list[str]:
    """Return the factor of each axis, with `...` spelled out."""
    names = term.split()
    if names[:1] == ["..."]:
        return [f"...{back}" for back in range(ndim - len(names) + 1, 0, -1)] + names[1:]
    return names
