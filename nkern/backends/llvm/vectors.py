"""Typed LLVM values with operators, so that arithmetic is written once for any number of lanes.

A value of one lane is a scalar, and is broadcast when it meets a vector. Nothing here sets a fast-math flag, so
NaN, infinities and signed zeros behave as IEEE 754 says. The builder in `cpu/builder.py` adds `mathematics` and
`frozen` to llvmlite's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Type, Value

from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def ir_type(dtype: DType, lanes: int = 1) -> Type:
    """Return the type of a register."""
    bits = 1 if dtype == dtypes.bool_ else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def type_suffix(dtype: DType, lanes: int) -> str:
    """Return a type as the name of an intrinsic spells it."""
    return (f"v{lanes}" if lanes > 1 else "") + ir_type(dtype).intrinsic_name  # type: ignore[no-any-return]


def declared(builder: IRBuilder, name: str, result: Type, arguments: Sequence[Value]) -> Value:
    """Call an intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [x.type for x in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def _arithmetic(signed: str, unsigned: str = "", real: str = "", reflected: bool = False) -> Callable[..., "Vec"]:
    def method(self: "Vec", other: "Vec | Scalar") -> "Vec":
        a, b = matched(self, other)[:: -1 if reflected else 1]
        name = {"f": real, "u": unsigned}.get(a.dtype.kind) or signed
        return a.like(getattr(a.builder, name)(a.ir, b.ir))

    return method


def _comparison(symbol: str) -> Callable[..., "Vec"]:
    def method(self: "Vec", other: "Vec | Scalar") -> "Vec":
        a, b = matched(self, other)
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": real, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return a.like(getattr(a.builder, name)(symbol, a.ir, b.ir), dtypes.bool_)

    return method


@dataclass(frozen=True, eq=False)
class Vec:
    """A value in registers. `//` and `%` are for integers, and truncate as the machine's do."""

    builder: IRBuilder
    ir: Value
    dtype: DType
    lanes: int = 1

    __add__ = __radd__ = _arithmetic("add", real="fadd")
    __mul__ = __rmul__ = _arithmetic("mul", real="fmul")
    __sub__ = _arithmetic("sub", real="fsub")
    __rsub__ = _arithmetic("sub", real="fsub", reflected=True)
    __truediv__ = _arithmetic("fdiv")
    __rtruediv__ = _arithmetic("fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("sdiv", "udiv"), _arithmetic("srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Vec":
        return self.like(self.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Vec":
        return self ^ -1

    def __abs__(self) -> "Vec":
        return self.intrinsic("fabs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a Vec has no value while code is being generated")

    def like(self, value: Value, dtype: DType | None = None) -> "Vec":
        """Wrap an IR value with as many lanes as this one."""
        return Vec(self.builder, value, dtype or self.dtype, self.lanes)

    def constant(self, value: Scalar) -> "Vec":
        """Return `value` with this one's dtype and lanes."""
        return constant(self.builder, value, self.dtype, self.lanes)

    def splat(self, lanes: int) -> "Vec":
        """Return a scalar in every lane. A vector is returned as it is."""
        if lanes == self.lanes:
            return self
        one = self.builder.insert_element(ir.VectorType(self.ir.type, 1)(ir.Undefined), self.ir, ir.IntType(32)(0))
        return Vec(self.builder, one, self.dtype).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: "Vec | None" = None) -> "Vec":
        """Return the lanes `picks` of this vector followed by `other`."""
        if len(picks) == 1:
            return Vec(self.builder, self.builder.extract_element(self.ir, ir.IntType(32)(picks[0])), self.dtype)
        mask = ir_type(dtypes.int32, len(picks))(list(picks))
        second = self.ir if other is None else other.ir
        return Vec(self.builder, self.builder.shuffle_vector(self.ir, second, mask), self.dtype, len(picks))

    def folded(self, combine: Callable[["Vec", "Vec"], "Vec"], lanes: int = 1) -> "Vec":
        """Combine the two halves, again and again, until `lanes` are left."""
        x = self
        while x.lanes > lanes:
            x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
        return x

    def any(self) -> "Vec":
        """Return whether some lane of a mask is true."""
        bits = ir.IntType(self.lanes)
        is_set = self.builder.icmp_unsigned("!=", self.builder.bitcast(self.ir, bits), bits(0))
        return Vec(self.builder, is_set, dtypes.bool_)

    def intrinsic(self, name: str, *others: "Vec | Scalar") -> "Vec":
        """Apply a function whose operands and result share a type, such as "sin". The builder may branch."""
        result: Vec = self.builder.mathematics(name, *matched(self, *others))
        return result

    def fma(self, factor: "Vec | Scalar", addend: "Vec | Scalar") -> "Vec":
        """Return `self * factor + addend`, fused where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def at_most(self, bound: "Vec | Scalar") -> "Vec":
        """Return the smaller. NaN in `self` stays, and NaN in `bound` is ignored."""
        return select(self > bound, bound, self)

    def at_least(self, bound: "Vec | Scalar") -> "Vec":
        """Return the larger. NaN in `self` stays, and NaN in `bound` is ignored."""
        return select(self < bound, bound, self)

    def viewed(self, dtype: DType) -> "Vec":
        """Return the same bits as another dtype of the same size."""
        return self.like(self.builder.bitcast(self.ir, ir_type(dtype, self.lanes)), dtype)

    @property
    def bits(self) -> "Vec":
        """The same bits as a signed integer."""
        return self.viewed(np.dtype(f"i{self.dtype.itemsize}"))

    def to(self, new: DType) -> "Vec":
        """Convert as C does, but to some value rather than to poison where a float is out of range."""
        old = self.dtype
        builder = self.builder
        result = ir_type(new, self.lanes)
        if old == new or new.kind == "b":
            return self if old == new else self.differs(0)
        if old.kind == "f" and new.kind != "f":
            wide = ir_type(dtypes.int32 if new.itemsize < 4 or new == dtypes.int32 else dtypes.int64, self.lanes)
            whole = builder.fptosi(self.ir, wide)
            if new == dtypes.uint64:
                whole = builder.select((self < 0).ir, whole, builder.fptoui(self.ir, wide))
            frozen = builder.frozen(whole)
            return self.like(frozen if wide == result else builder.trunc(frozen, result), new)
        if new.kind == "f":
            name = {"f": "fpext" if new.itemsize > old.itemsize else "fptrunc", "i": "sitofp"}.get(old.kind, "uitofp")
        else:
            name = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return self.like(getattr(builder, name)(self.ir, result), new)


def constant(builder: IRBuilder, value: Scalar | Sequence[int], dtype: DType, lanes: int = 1) -> Vec:
    """Return one value in every lane, or a value for each."""
    if isinstance(value, Sequence):
        return Vec(builder, ir_type(dtype, lanes)(list(value)), dtype, lanes)
    plain = {"f": float, "b": bool}.get(dtype.kind, int)(value.real)
    return Vec(builder, ir_type(dtype, lanes)(plain if lanes == 1 else [plain] * lanes), dtype, lanes)


def matched(*operands: "Vec | Scalar", lanes: int = 1) -> list[Vec]:
    """Give operands the dtype of the first that is a `Vec`, and the most lanes among them."""
    vectors = [x for x in operands if isinstance(x, Vec)]
    first = vectors[0]
    lanes = max(lanes, *(x.lanes for x in vectors))
    return [x.splat(lanes) if isinstance(x, Vec) else constant(first.builder, x, first.dtype, lanes) for x in operands]


def concatenated(vectors: Sequence[Vec]) -> Vec:
    """Return one vector with the lanes of them all. Their number is a power of two."""
    while len(vectors) > 1:
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def select(condition: Vec, a: "Vec | Scalar", b: "Vec | Scalar") -> Vec:
    """Return `a` in the lanes where `condition` holds, and `b` in the others."""
    first, second = matched(a, b, lanes=condition.lanes)
    return first.like(first.builder.select(condition.ir, first.ir, second.ir))
