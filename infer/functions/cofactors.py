"""The matrix of cofactors, which is the gradient of a determinant, and its own derivative.

For `a = U diag(s) Vh`, the cofactors are those of `diag(s)`, turned by U and Vh. Those are products of all the singular
values but one, and their derivatives of all but two. Nothing is divided by a singular value or by a gap between two.
"""

import math
from collections.abc import Callable

from nkern.infer import dtypes
from nkern.infer.functions import arithmetic, factorising
from nkern.infer.functions.diagonals import diagonal_matrix, identity_mask, matrix_diagonal
from nkern.infer.functions.factorising import adjoint, lapack
from nkern.infer.functions.reductions import reduce
from nkern.infer.functions.shapes import expand_dims
from nkern.infer.ir.graph import Value
from nkern.infer.primitives.calls import derived
from nkern.infer.primitives.elementwise import astype, conj, multiply_or_zero, where
from nkern.infer.primitives.scalar_ops import exp, log
from nkern.infer.transforms.gradients import gradients

Function = Callable[[Value], Value]


def cofactors(a: Value, det: Function, inv: Function) -> Value:
    """Return the cofactors of each matrix. `det` and `inv` serve for the second and later derivatives of those."""

    def slope(a: Value, direction: Value) -> Value:
        return derived(astype(_Factors(a).slope(direction), a.dtype), through_slope, [a, direction])

    # The determinant's Hessian is symmetric, so a gradient passes through it as a direction does.
    def through_cofactors(g: Value, _: Value, a: Value) -> list[Value]:
        return [conj(slope(a, conj(g)))]

    def through_slope(g: Value, _: Value, a: Value, direction: Value) -> list[Value | None]:
        regular = a.graph.alias(a)
        inverse = inv(regular).mT
        trace = reduce(inverse * direction, "sum", (-2, -1))
        by_inverse = expand_dims(det(regular), (-2, -1)) * (trace * inverse - inverse @ direction.mT @ inverse)
        return [*gradients(by_inverse, g, [regular]), conj(slope(a, conj(g)))]

    return derived(astype(_Factors(a).cofactors(), a.dtype), through_cofactors, [a])


class _Factors:
    """The SVD of a matrix whose rows and columns have been scaled to one size, in 64 bits.

    Without that scaling, the small singular values of a matrix with rows of very different sizes would be lost.
    Products are taken as sums of logarithms, since a part of one can overflow where the whole does not.
    """

    def __init__(self, a: Value) -> None:
        a = astype(a, dtypes.promote(a.dtype, dtypes.float64))
        # LAPACK would refuse a matrix that holds NaN, whose determinant it does give.
        self._is_finite = reduce(arithmetic.isfinite(a), "min", (-2, -1))
        a = where(self._is_finite, a, 0)
        self._rows = _largest(a, -1)
        self._columns = _largest(a / self._rows, -2)
        self._u, s, self._vh = factorising.svd(self._scaled(a), False)
        self._is_zero = astype(s == 0, dtypes.int64)
        self._logs = log(where(s == 0, 1, s))

    def cofactors(self) -> Value:
        has_zero = reduce(self._is_zero, "sum", -1) > self._is_zero
        logs = where(has_zero, -math.inf, reduce(self._logs, "sum", -1) - self._logs)
        products, log_scale = _normalised(expand_dims(logs, -2))
        return self._restored(conj(self._u) * products, log_scale)

    def slope(self, direction: Value) -> Value:
        """Return the derivative of the cofactors in a direction."""
        has_zero = expand_dims(reduce(self._is_zero, "sum", -1), -1) > _pair_sums(self._is_zero)
        logs = expand_dims(reduce(self._logs, "sum", -1), -1) - _pair_sums(self._logs)
        products, log_scale = _normalised(where(has_zero | identity_mask(logs, logs.shape[-1]), -math.inf, logs))
        turned = adjoint(self._u) @ self._scaled(direction) @ adjoint(self._vh)
        on_diagonal = reduce(products * expand_dims(matrix_diagonal(turned), -2), "sum", -1, False)
        return self._restored(conj(self._u) @ (diagonal_matrix(on_diagonal) - products * turned.mT), log_scale)

    def _scaled(self, x: Value) -> Value:
        return x / self._rows / self._columns

    def _restored(self, left: Value, log_scale: Value) -> Value:
        """Finish the turn that `left` begins, and undo the scalings."""
        phase = lapack("det", [self._u @ self._vh], [((), left.dtype)])[0]
        rows, columns = log(self._rows), log(self._columns)
        log_scale = log_scale + (reduce(rows, "sum", -2) - rows) + (reduce(columns, "sum", -1) - columns)
        result = multiply_or_zero(expand_dims(phase, (-2, -1)) * (left @ conj(self._vh)), exp(log_scale))
        return where(self._is_finite, result, math.nan)


def _largest(a: Value, axis: int) -> Value:
    size = reduce(abs(a), "max", axis)
    return where(size > 0, size, 1)


def _pair_sums(x: Value) -> Value:
    return expand_dims(x, -1) + expand_dims(x, -2)


def _normalised(logs: Value) -> tuple[Value, Value]:
    """Return the exponentials of each matrix over its largest, and the logarithm of that."""
    top = reduce(logs, "max", (-2, -1))
    top = where(top == -math.inf, 0, top)
    return exp(logs - top), top
