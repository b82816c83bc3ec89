"""Functions of complex values. Arithmetic is written on their parts, and fuses. The rest is NumPy's or CuPy's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nkern.infer import dtypes
from nkern.infer.arguments import broadcast_shapes
from nkern.infer.functions import calls
from nkern.infer.primitives.elementwise import Map

if TYPE_CHECKING:
    from nkern.infer.ir.graph import Value

# The scalar ops that a routine applies, with the right branch cuts and special values.
HOLOMORPHIC = frozenset(
    [
        *("divide", "pow", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    ]
)


def real(z: Value) -> Value:
    """Return the real part."""
    return z.graph.add(Map("real"), [z]) if dtypes.is_complex(z.dtype) else z


def imag(z: Value) -> Value:
    """Return the imaginary part, which for a real value is zero."""
    if not dtypes.is_complex(z.dtype):
        return z.graph.full(z.spec.resolved(), 0)
    return z.graph.add(Map("imag"), [z])


def joined(x: Value, y: Value) -> Value:
    """Return `x + iy`."""
    return x.graph.add(Map("complex"), [x, y])


def conj(z: Value) -> Value:
    """Return the conjugate."""
    return joined(real(z), -imag(z)) if dtypes.is_complex(z.dtype) else z


def squared_size(z: Value) -> Value:
    """Return `abs(z) ** 2`."""
    x = real(z)
    return x * x + (y := imag(z)) * y if dtypes.is_complex(z.dtype) else x * x


def holomorphic(name: str, *operands: Value) -> Value:
    """Return one of `HOLOMORPHIC`, of operands of one dtype."""
    result = broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype
    return calls.call("map", f"{','.join(['...'] * len(operands))} -> ...", operands, [result], function=name)[0]


def applied(name: str, a: Value, *others: Value) -> Value | None:
    """Return a scalar op of complex operands, unless `map` takes it as it is, or refuses it."""
    if name in HOLOMORPHIC:
        return holomorphic(name, a, *others)
    if name not in ("abs", "round", "multiply", "equal", "not_equal"):
        return None
    x, y = real(a), imag(a)
    if name == "abs":
        return a.graph.add(Map("hypot"), [x, y])
    if name == "round":
        return joined(*(a.graph.add(Map("round"), [part]) for part in (x, y)))
    u, v = real(others[0]), imag(others[0])
    if name == "multiply":
        return joined(x * u - y * v, x * v + y * u)
    return (x == u) & (y == v) if name == "equal" else (x != u) | (y != v)
