"""Arithmetic for gradients at singular points, where the plain formula would give 0 / 0 or 0 * inf."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nkern.infer.functions.arithmetic import UNARY, where

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value


def divide_or_zero(x: Value, divisor: Value) -> Value:
    """Return the quotient, or 0 where the divisor is 0. There its derivatives are 0 too."""
    is_zero = divisor == 0
    return where(is_zero, 0, x / where(is_zero, 1, divisor))


def multiply_or_zero(a: Value, b: Value) -> Value:
    """Return the product, or 0 where one factor is 0 and the other has overflowed."""
    product = a * b
    return where((product != product) & ((a == 0) | (b == 0)), 0, product)


def root_of_squares(squares: Value) -> Value:
    """Return the square root of a sum of squares. Like `abs`, it has gradient 0 at 0."""

    def pull(g: Value, root: Value, squares: Value) -> list[Value]:
        return [divide_or_zero(g, root + root)]

    return squares.graph.derive(UNARY["sqrt"](squares), pull, [squares])
