"""The gradient of each primitive. They are written with whole-tensor ops, so they need no layout rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nkern.infer import dtypes
from nkern.infer.errors import UnsupportedError
from nkern.infer.functions.arithmetic import BINARY, UNARY, astype, disable_boxing, where, widen
from nkern.infer.functions.complexes import conj, imag, joined, real
from nkern.infer.functions.reductions import reduce, summed_to
from nkern.infer.functions.scans import product_of_others
from nkern.infer.functions.shapes import along, broadcast_to, reshape, transpose
from nkern.infer.functions.singular import divide_or_zero
from nkern.infer.ir.graph import Value
from nkern.infer.layout.sbp import B, P
from nkern.infer.layout.spec import TensorSpec
from nkern.infer.layout.traffic import same_layout
from nkern.infer.primitives.elementwise import Map
from nkern.infer.primitives.indexed import Gather, ScatterAdd
from nkern.infer.primitives.movement import Slice, Transpose, Update
from nkern.infer.primitives.parts import Join, Part

_exp, _log, _sqrt = UNARY["exp"], UNARY["log"], UNARY["sqrt"]

# For each operand of a scalar op, its gradient from the result's gradient g, the result y, and the operands.
# None says that the op is constant in that operand, wherever it has a derivative.
SCALAR: dict[str, Sequence[Callable[..., Value] | None]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (None,)),
    "floor_divide": (None, None),
    "add": (lambda g, *_: g, lambda g, *_: g),
    "subtract": (lambda g, *_: g, lambda g, *_: -g),
    "negative": (lambda g, *_: -g,),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b),
    "abs": (lambda g, y, x: g * _direction(x),),
    "maximum": (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
    "minimum": (lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
    "remainder": (lambda g, *_: g, lambda g, y, a, b: -g * (a // b)),
    "pow": (lambda g, y, a, b: _for_base(g, a, b), lambda g, y, a, b: _for_exponent(g, y, a, b)),
    "sqrt": (lambda g, y, x: g / (y + y),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * _exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "tanh": (lambda g, y, x: g * ((1 - y) * (1 + y)),),
    "erf": (lambda g, y, x: g * (_exp(-(x * x)) * (2 / math.sqrt(math.pi))),),
    "ndtr": (lambda g, y, x: g * (_exp(x * x * -0.5) / math.sqrt(2 * math.pi)),),
    "sin": (lambda g, y, x: g * UNARY["cos"](x),),
    "cos": (lambda g, y, x: -g * UNARY["sin"](x),),
    "where": (None, lambda g, y, c, *_: where(c, g, 0), lambda g, y, c, *_: where(c, 0, g)),
    "cast": (lambda g, y, x: astype(g if dtypes.is_complex(x.dtype) else real(g), x.dtype),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "asin": (lambda g, y, x: g / _sqrt(_one_less_square(x)),),
    "acos": (lambda g, y, x: -g / _sqrt(_one_less_square(x)),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "sinh": (lambda g, y, x: g * UNARY["cosh"](x),),
    "cosh": (lambda g, y, x: g * UNARY["sinh"](x),),
    "asinh": (lambda g, y, x: g / UNARY["cosh"](y),),
    "acosh": (lambda g, y, x: g / _root_of_square_less_one(x),),
    "atanh": (lambda g, y, x: g / _one_less_square(x),),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "atan2": (lambda g, y, a, b: g * _over_square(b, a), lambda g, y, a, b: -g * _over_square(a, b)),
    # As for `abs`, the gradient at zero is zero.
    "hypot": (lambda g, y, a, b: g * divide_or_zero(a, y), lambda g, y, a, b: g * divide_or_zero(b, y)),
    "copysign": (lambda g, y, a, b: g * _direction(a) * _direction(y), None),
    "nextafter": (lambda g, *_: g, None),
    # A complex value's gradient is that of its real part, plus i times that of its imaginary part.
    "real": (lambda g, y, z: astype(g, z.dtype),),
    "imag": (lambda g, y, z: joined(zeros(g.spec, g), g),),
    "complex": (lambda g, *_: real(g), lambda g, *_: imag(g)),
}


def _share(g: Value, larger: Value, smaller: Value) -> Value:
    """A tie gives each side half."""
    return where(larger == smaller, g * 0.5, where(larger < smaller, 0, g))


def _one_less_square(x: Value) -> Value:
    """The factors do not cancel near 1. But there the product rule would multiply an infinite gradient by 0."""
    return x.graph.derive((1 - x) * (1 + x), lambda g, _, x: [g * conj(-2 * x)], [x])


def _root_of_square_less_one(x: Value) -> Value:
    """Two roots do not overflow, and have the complex `acosh`'s branch cut. For a real number it is even."""
    base = x if dtypes.is_complex(x.dtype) else abs(x)
    return x.graph.derive(_sqrt(base - 1) * _sqrt(base + 1), lambda g, y, x: [g * conj(x / y)], [x])


def _direction(x: Value) -> Value:
    """Return the sign, which as in PyTorch is 0 for NaN. So a NaN that is masked out later spoils no gradient."""
    return astype(x > 0, x.dtype) - astype(x < 0, x.dtype)


def _for_base(g: Value, a: Value, b: Value) -> Value:
    """`a ** 0` is constant even where `1 / a` is not finite. Elsewhere the formula stays, for its derivative in b."""
    has_reciprocal = abs(a) >= float(dtypes.limits(dtypes.part(a.dtype)).tiny)
    return g * b * BINARY["pow"](a, where((b == 0) & ~has_reciprocal, 0, b - 1))


def _for_exponent(g: Value, y: Value, a: Value, b: Value) -> Value:
    """`0 ** b` is constant for a positive b. As in PyTorch, it counts as that for 0 too."""
    return g * y * _log(where((a == 0) & (real(b) >= 0), 1, a))


def _over_square(a: Value, b: Value) -> Value:
    """Return `a / (a**2 + b**2)`, without overflow. As in PyTorch it is 0 at the origin."""
    size = BINARY["hypot"](a, b)
    return divide_or_zero(divide_or_zero(a, size), size)


def _missing(name: str) -> UnsupportedError:
    fix = "Give the function that uses it a gradient with nk.custom_gradient, or wrap it in nk.stop_gradient."
    return UnsupportedError(f"{name} has no rule for its gradient.", fix)


def _scalar_rule(name: str, index: int) -> Callable[..., Value] | None:
    if name not in SCALAR:
        raise _missing(f"the scalar op {name!r}")
    return SCALAR[name][index]


def zeros(spec: TensorSpec, beside: Value) -> Value:
    """Return zeros that are split as `spec` is."""
    return beside.graph.full(spec.resolved(), 0)


def _map(op: Value, index: int, g: Value, y: Value, *inputs: Value) -> Value | None:
    name = op.config["function"]
    if name == "cast" and dtypes.widened(g.dtype) == dtypes.widened(inputs[0].dtype) == dtypes.float32:
        # The addends are float32 either way, so a master weight's gradient is reduced once, after any accumulation.
        return g.graph.add(Map(name, dtype=inputs[0].dtype, rounds_late=True), [g])
    if (rule := _scalar_rule(name, index)) is None:
        return None
    return summed_to(broadcast_to(rule(g, y, *inputs), y.shape), inputs[index].shape)


def _call(op: Value, index: int, g: Value, y: Value, *inputs: Value) -> Value | None:
    """A holomorphic function's gradient is conjugate to its derivative. Any other routine's is its composite's."""
    if op.config["routine"] != "map":
        raise _missing(f"the routine {op.config['routine']!r}")
    if (rule := _scalar_rule(dict(op.config["options"])["function"], index)) is None:
        return None
    return summed_to(broadcast_to(conj(rule(conj(g), y, *inputs)), y.shape), inputs[index].shape)


def _reduce(op: Value, index: int, g: Value, y: Value, x: Value) -> Value:
    kind, axes = op.config["kind"], op.config["axes"]
    if kind == "sum":
        return broadcast_to(g, x.shape)
    if kind == "prod":
        return astype(g * product_of_others(x, axes), x.dtype)
    if kind not in ("max", "min"):
        raise _missing(f"the reduction {kind!r}")
    # Ties share it evenly. If there are NaNs, they are what the result came from.
    hits = (x == y) | (x != x)
    count = reduce(astype(hits, dtypes.widened(x.dtype)), "sum", axes)
    return astype(where(hits, widen(g) / count, 0), x.dtype)


def _matmul(op: Value, index: int, g: Value, y: Value, a: Value, b: Value) -> Value:
    if index == 0:
        return summed_to(g @ b.mT, a.shape)
    # A weight's gradient is one product over all the rows, unless joining them would move data.
    if math.prod(b.shape[:-2]) == 1 and all(entry.axis in (None, 0, x.ndim - 1) for x in (a, g) for entry in x.sbp):
        a, g = (reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, g))
        # A transposed weight's gradient is made transposed, so that the weight's own is row-major.
        return reshape((g.mT @ a).mT if isinstance(op.inputs[1].op, Transpose) else a.mT @ g, b.shape)
    return summed_to(a.mT @ g, b.shape)


def _slice(op: Value, index: int, g: Value, y: Value, x: Value) -> Value:
    return g.graph.add(Update(op.config["window"]), [zeros(op.signature.inputs[0], g), g])


def _update(op: Value, index: int, g: Value, y: Value, x: Value, part: Value) -> Value:
    if index == 0:
        return g.graph.add(Update(op.config["window"]), [g, zeros(op.signature.inputs[1], g)])
    return g.graph.add(Slice(op.config["window"]), [g])


def _concat(op: Value, index: int, g: Value, y: Value, *parts: Value) -> Value:
    axis = op.config["axis"] % g.ndim
    start = sum(part.shape[axis] for part in parts[:index])
    return along(g, axis, start, start + parts[index].shape[axis])


def _gather(op: Value, index: int, g: Value, y: Value, data: Value, positions: Value) -> Value:
    axis, used = op.config["axis"] % g.ndim, op.signature.inputs[0]
    if g.shape == (*data.shape[:axis], 1, *data.shape[axis + 1 :]):
        return where(g.graph.iota(data.shape, axis, g.placement) == positions, g, 0)
    # The first operand only says how the result is split: as the data was when it was read.
    layout = zeros(replace(used, batch_axis=None, dtype=dtypes.part(g.dtype)), g)
    parts = (real, imag)[: 1 + dtypes.is_complex(g.dtype)]
    sums = [g.graph.add(ScatterAdd(axis), [layout, positions, part(g)]) for part in parts]
    return joined(*sums) if sums[1:] else sums[0]


def _scatter_add(op: Value, index: int, g: Value, y: Value, layout: Value, positions: Value, x: Value) -> Value | None:
    return broadcast_to(g.graph.add(Gather(op.config["axis"]), [g, positions]), x.shape) if index == 2 else None


def _part(op: Value, index: int, g: Value, y: Value, x: Value) -> Value:
    """Each rank that holds a copy adds its own gradient."""
    whole = op.signature.inputs[0]
    return g.graph.add(Join(replace(whole, sbp=tuple(P if entry is B else entry for entry in whole.sbp))), [g])


def _join(op: Value, index: int, g: Value, y: Value, *parts: Value) -> Value:
    return g.graph.add(Part(parts[index].placement.ranks[0]), [g.graph.box(g, op.spec.resolved())])


# `rule(op, index, g, y, *operands)` gives the gradient of one operand, or None if it has none.
RULES: dict[str, Callable[..., Any]] = {
    "map": _map,
    "call": _call,
    "reduce": _reduce,
    "matmul": _matmul,
    "slice": _slice,
    "update": _update,
    "concat": _concat,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "part": _part,
    "join": _join,
    "box": lambda op, index, g, y, x: g,
    "reshape": lambda op, index, g, y, x: reshape(g, x.shape),
    "broadcast": lambda op, index, g, y, x: summed_to(g, x.shape),
    "transpose": lambda op, index, g, y, x: transpose(g, [op.config["axes"].index(axis) for axis in range(x.ndim)]),
}


def rule_of(primitive: str) -> Callable[..., Any]:
    """Return an entry of `RULES`."""
    if primitive not in RULES:
        raise _missing(f"the primitive {primitive!r}")
    return RULES[primitive]


def accumulated(total: Value, part: Value) -> Value:
    """Return the sum of two gradients. That of a slice is added only where it lies, or many slices would cost dear."""
    if not isinstance(part.op, Update) or part.inputs[0].constant != 0 or not same_layout(total.spec, part.spec):
        return total + part
    graph, window = total.graph, part.op.window
    return graph.add(Update(window), [total, graph.add(Slice(window), [total]) + part.inputs[1]])


def split_as(g: Value, x: Value) -> Value:
    """Split a gradient as its value is split. Where the value is whole, a pending or split gradient is left so.

    Its boxing is disabled only if the value's is, or a weight's gradient could not be reduced.
    """
    if g.spec.boxing_disabled and not x.spec.boxing_disabled:
        g = disable_boxing(g, False)
    if g.placement is not x.placement:
        return g.graph.box(g, x.spec.resolved())
    if all(entry.axis is None for entry in x.sbp):
        return g
    sbp = tuple(a if a.axis is not None else b if b.pending else B for a, b in zip(x.sbp, g.sbp, strict=True))
    return g if same_layout(g.spec, spec := replace(x.spec, sbp=sbp)) else g.graph.box(g, spec)
