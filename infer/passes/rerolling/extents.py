"""Gives the ops of a loop's body a prime in place of each extent that varies. `passes.resizing` says why."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from nkern.infer import dtypes
from nkern.infer.arguments import Shape
from nkern.infer.ir.builtin import Box, Broadcast, Constant, Iota
from nkern.infer.ir.graph import Value
from nkern.infer.ir.op import Op
from nkern.infer.ir.scalar import check
from nkern.infer.ir.signature import OpSignature
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.passes.rerolling.listing import Listing
from nkern.infer.primitives.elementwise import Map, scalar_op
from nkern.infer.primitives.loops import VaryingExtents
from nkern.infer.primitives.movement import Reshape, Slice, Transpose, Update
from nkern.infer.primitives.reduction import Matmul, Reduce

# Lowering does no arithmetic on the extents of these, except to multiply them.
_RESIZABLE = (Slice, Update, Reshape, Transpose, Broadcast, Box, Constant, Iota, Map, Reduce, Matmul)


class Extents:
    """The primes of one body, whose first iteration is `ops`."""

    def __init__(self, listing: Listing, ops: Sequence[Value]) -> None:
        self._primes: dict[tuple[int, ...], int] = {}
        # The size of an element is a factor of every stride, and any other is an extent or a window's step.
        self._taken = {dtypes.complex128.itemsize}
        for op in ops:
            self._take_factors(op)
            for x in op.inputs:
                self._take_factors(x)
                while x in listing.bases and x.inputs:
                    (x,) = x.inputs
                    self._take_factors(x)

    def _take_factors(self, x: Value) -> None:
        self._taken.update(filter(None, x.shape))
        if isinstance(x.op, Slice | Update):
            self._taken.update(step for _, step, _, _ in x.op.window)

    @property
    def varying(self) -> VaryingExtents:
        """Each prime that has been given out, and the extents that it stands for."""
        return tuple((prime, extents) for extents, prime in self._primes.items())

    def stand_in(self, extents: tuple[int, ...]) -> int:
        """Return an extent that is the same in every iteration, or else a prime that is no less than any of them."""
        if extents.count(extents[0]) == len(extents):
            return extents[0]
        if extents not in self._primes:
            prime = next(filter(self._is_free, itertools.count(max(extents))))
            self._primes[extents] = prime
            self._taken.add(prime)
        return self._primes[extents]

    def _is_free(self, number: int) -> bool:
        is_prime = all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
        return is_prime and all(taken % number for taken in self._taken)

    def spec(self, column: Sequence[Value]) -> TensorSpec:
        """Return the spec that stands for those of a value in each iteration."""
        axes = zip(*[x.spec.shape for x in column], strict=True)
        return _resized(column[0].spec, tuple(map(self.stand_in, axes)))

    def varies(self, x: Value) -> bool:
        """Return whether a value of the body has a prime for an extent."""
        return any(extent in self._primes.values() for extent in x.shape)

    def written(self, column: Sequence[Value], op: Op, inputs: Sequence[Value]) -> tuple[Op, OpSignature] | None:
        """Return the op and the signature that serve every iteration, or None if one plan might not."""
        first = column[0]
        if type(op) not in _RESIZABLE or scalar_op(op) is check:
            return None
        if not all(spec.is_replicated_on_host for spec in (first.spec, *(x.spec for x in inputs))):
            return None
        spec = self.spec(column)
        if isinstance(op, Slice) and not self._has_fixed_strides(inputs[0]):
            return None
        if isinstance(op, Update) and self.varies(inputs[0]):
            return None
        if isinstance(op, Reshape) and not self._can_reshape(inputs[0], spec.shape):
            return None
        if isinstance(op, Reshape | Broadcast):
            op = replace(op, shape=spec.shape)
        elif isinstance(op, Box | Constant | Iota):
            op = replace(op, spec=spec)
        needs = [_resized(need, x.shape) for need, x in zip(first.signature.inputs, inputs, strict=True)]
        return op, OpSignature(tuple(needs), spec)

    def _has_fixed_strides(self, x: Value) -> bool:
        """A window of any other value could begin at an offset that varies with the extents."""
        while self.varies(x) and x.op.is_view:
            (x,) = x.inputs
        return not self.varies(x)

    def _can_reshape(self, x: Value, shape: Shape) -> bool:
        is_fixed = not self.varies(x) and math.prod(shape) == x.size
        return is_fixed or [n for n in x.shape if n != 1] == [n for n in shape if n != 1]


def _resized(spec: TensorSpec, shape: Shape) -> TensorSpec:
    return spec if shape == spec.shape else spec.cut_at([(0, extent) for extent in shape])
