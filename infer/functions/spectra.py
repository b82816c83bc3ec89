"""The first and second derivatives of eigenvalues and singular values, where those are equal too.

If g is the gradient of the eigenvalues w, the matrix's is `V diag(g) V^H`. Its derivative weighs each pair of vectors
by the divided difference `(g[i] - g[j]) / (w[i] - w[j])`. At a tie that is 0 / 0, and its limit is the curvature of the
function of w that gave g. One more backward pass, from g, finds that. Singular values are alike, but each also pairs
with the others' negatives, and with 0.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from nkern.infer import dtypes
from nkern.infer.functions.diagonals import identity_mask, matrix_diagonal
from nkern.infer.functions.factorising import adjoint
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.shapes import expand_dims
from nkern.infer.ir.graph import Value
from nkern.infer.primitives import scalar_ops
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import astype, divide_or_zero, multiply_or_zero, real, where
from nkern.infer.transforms.gradients import gradients, takes_stacks

# Takes a sign, and gives each value's divided difference with each other value times that sign.
_Weights = Callable[[int], Value]

# Gradients of two tied values that differ by more than this share belong to a function that tells the two apart.
_ALIKE = 0.01


@dataclass(frozen=True)
class Spectrum:
    """The eigenvalues of Hermitian matrices, or the singular values of any.

    Attributes:
        vectors: gives the U and Vh for which a matrix is `U diag(values) Vh`.
    """

    vectors: Callable[[Value], tuple[Value, Value]]
    is_hermitian: bool

    @takes_stacks
    def pull(self, g: Value, values: Value, a: Value) -> list[Value]:
        """Return the gradient of `a`, given that of its values."""
        u, vh = self.vectors(a)
        return [derived(u * expand_dims(g, -2) @ vh, self._pull_again, [a, g], values)]

    def probe(self, values: Value) -> Value:
        """Return a direction that pulls tied values apart and keeps their sum, and that moves singular values off 0."""
        is_tied = _is_tied(values, 1)
        signs = astype(values.graph.iota(values.shape[-1:], 0, values.placement) % 2 * 2 - 1, values.dtype)
        count = reduce(astype(is_tied, values.dtype), "sum", -1, False)
        apart = signs - reduce(where(is_tied, signs, 0), "sum", -1, False) / count
        return apart if self.is_hermitian else where(_is_tied(values, 0)[..., 0], 1, apart)

    def curvature_term(self, a: Value, values: Value, g: Value, response: Value, direction: Value) -> Value:
        """Return what the second derivative in a direction lacks, if it was taken with g as a constant.

        `response` is the gradient for `a` of the sum of g times the probe.
        """
        curvature = self._curvature(a, values, response)

        def weights(sign: int) -> Value:
            whole, flat = (_divided_differences(values, g, each, sign) for each in (curvature, None))
            return where(whole == flat, 0, whole - flat)

        return self._weighted(a, direction, weights)

    @takes_stacks
    def _pull_again(self, direction: Value, _: Value, a: Value, g: Value, values: Value) -> list[Value]:
        (response,) = gradients(g, a.graph.stopped(self.probe(values)), [a])
        curvature = None if response is None else self._curvature(a, values, response)
        weights = functools.partial(_divided_differences, values, g, curvature)
        return [self._weighted(a, direction, weights), self._on_diagonal(a, direction)]

    def _curvature(self, a: Value, values: Value, response: Value) -> Value:
        return divide_or_zero(self._on_diagonal(a, response), a.graph.stopped(self.probe(values)))

    def _on_diagonal(self, a: Value, x: Value) -> Value:
        u, vh = self.vectors(a)
        return real(matrix_diagonal(adjoint(u) @ x @ adjoint(vh)))

    def _weighted(self, a: Value, direction: Value, weights: _Weights) -> Value:
        u, vh = self.vectors(a)
        inner = adjoint(u) @ direction @ adjoint(vh)
        # The diagonal changes the values and not the vectors, so its part goes through g.
        even = where(identity_mask(a, inner.shape[-1]), 0, multiply_or_zero(weights(1), inner + adjoint(inner)))
        if self.is_hermitian:
            return u @ (even * 0.5) @ vh
        odd = multiply_or_zero(weights(-1), inner - adjoint(inner))
        total = u @ ((even + odd) * 0.5) @ vh
        if a.shape[-2] > a.shape[-1]:
            return total + multiply_or_zero(direction @ adjoint(vh) - u @ inner, weights(0).mT) @ vh
        if a.shape[-2] < a.shape[-1]:
            return total + u @ multiply_or_zero(adjoint(u) @ direction - inner @ vh, weights(0))
        return total


def _pairs(x: Value, sign: int) -> tuple[Value, Value]:
    """Return a column of the elements, and a row of them times a sign. For the sign 0, that is one zero."""
    other = expand_dims(x, -2) * sign if sign else x.graph.scalar(0, x.dtype, x.placement)
    return expand_dims(x, -1), other


def _tolerance(values: Value, sign: int) -> Value:
    """Return the gap below which a divided difference has lost half its digits, or LAPACK's rounding makes it all."""
    mine, other = _pairs(values, sign)
    epsilon, largest = dtypes.epsilon(values.dtype), expand_dims(reduce(abs(values), "max", -1), -1)
    larger: Value = scalar_ops.maximum(abs(mine), abs(other))
    return larger * math.sqrt(epsilon) + largest * (16 * epsilon)


def _is_tied(values: Value, sign: int) -> Value:
    mine, other = _pairs(values, sign)
    return abs(mine - other) <= _tolerance(values, sign)


def _divided_differences(values: Value, g: Value, curvature: Value | None, sign: int) -> Value:
    (value, other_value), (slope, other_slope) = _pairs(values, sign), _pairs(g, sign)
    limit = g.graph.scalar(0, g.dtype, g.placement) if curvature is None else expand_dims(curvature, -1)
    allowed = _ALIKE * abs(slope) + 2 * abs(limit) * _tolerance(values, sign)
    is_limit = _is_tied(values, sign) & (abs(slope - other_slope) <= allowed)
    return where(is_limit, limit, (slope - other_slope) / where(is_limit, 1, value - other_value))
