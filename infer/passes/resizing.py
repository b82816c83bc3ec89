"""Derives each iteration's kernels from those of a body that was planned with a prime for each extent that varies.

No other extent or step in the body has such a prime as a factor. So every extent, stride and size in the plan says
which of the varying extents it is a product of, and two of them are equal only if they are at any extents. Whatever the
planner has fused, merged or put in place on those grounds thus holds in every iteration. And since no prime is less
than what it stands for, views that it has found apart stay so.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer.ir.steps import FusedKernel, Step
from nkern.infer.ir.views import BufferKind, View
from nkern.infer.passes.plan import Resized
from nkern.infer.primitives.loops import VaryingExtents


def resize(steps: Sequence[Step], extents: VaryingExtents, counter: int) -> tuple[list[Step], Resized]:
    """Return the steps of the middle iteration, and the forms that they take in all. Temporaries shrink to fit."""
    primes, tables = zip(*extents, strict=True)
    rows = list(zip(*tables, strict=True))
    places = {row: at for at, row in enumerate(dict.fromkeys(rows))}
    sizes = _Sizes(primes, list(places))
    for buffer in {view.buffer for step in steps for view in step.views}:
        if buffer.kind is BufferKind.TEMPORARY:
            buffer.nbytes = max(sizes.numbers(buffer.nbytes))
    forms = list(zip(*map(sizes.kernels, steps), strict=True))
    choices = [places[row] for row in rows]
    middle = list(forms[choices[len(choices) // 2]]) if forms else []
    return middle, Resized(counter, choices, dict(zip(middle, zip(*forms, strict=True), strict=True)))


class _Sizes:
    """Gives what something becomes under each of some rows, which have an extent for each prime."""

    def __init__(self, primes: Sequence[int], rows: Sequence[tuple[int, ...]]) -> None:
        self._count = len(rows)
        self._extents = dict(zip(primes, zip(*rows, strict=True), strict=True))

    def numbers(self, number: int) -> list[int]:
        factors = []
        for prime, extents in self._extents.items():
            while number and not number % prime:
                number //= prime
                factors.append(extents)
        return list(map(math.prod, zip([number] * self._count, *factors, strict=True)))

    def _tuples(self, numbers: tuple[int, ...]) -> list[tuple[int, ...]]:
        return list(zip(*map(self.numbers, numbers), strict=True)) if numbers else [()] * self._count

    def _views(self, view: View) -> list[View]:
        if all(n % prime for n in filter(None, view.shape + view.strides) for prime in self._extents):
            return [view] * self._count
        return list(map(view.strided, self._tuples(view.shape), self._tuples(view.strides)))

    def kernels(self, kernel: Step) -> list[Step]:
        assert isinstance(kernel, FusedKernel), f"{kernel} cannot be resized."
        views = list(zip(*map(self._views, kernel.views), strict=True))
        if all(own == kernel.views for own in views):
            return [kernel] * self._count
        if kernel.shape is None:
            return [replace(kernel, views=own) for own in views]
        shapes = self._tuples(kernel.shape)
        return [replace(kernel, views=own, shape=shape) for own, shape in zip(views, shapes, strict=True)]
