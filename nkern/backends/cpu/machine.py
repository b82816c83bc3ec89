"""The steps of the elementary functions that depend on the processor, and their way out for rare operands."""

from collections.abc import Callable

from llvmlite import ir

from nkern.backends.cpu.coefficients import precision
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Flow, Variable
from nkern.backends.llvm.vectors import Vec, declared, select
from nkern.infer import dtypes

_I32 = ir.IntType(32)
# For AVX-512's `getmant`: from 3/4 to 3/2, with NaN for a negative number. And its default rounding.
_AROUND_ONE, _CURRENT = 0b1111, 4


def fuses(x: Vec) -> bool:
    """Return whether `x.fma` rounds only once."""
    target: Target = x.builder.target
    return "+fma" in target.features.split(",") or target.triple.startswith(("aarch64", "arm64"))


def has_avx512(x: Vec) -> bool:
    """Return whether a vector fills registers of AVX-512, whose instructions it can then use."""
    return "+avx512f" in x.builder.target.features.split(",") and x.lanes * x.dtype.itemsize >= 64


def scaled(x: Vec, n: Vec, is_zero: Vec) -> Vec:
    """With AVX-512, return `x * 2**n` for a whole float `n`, or zero where the mask says."""
    return select(is_zero, 0, _avx512("scalef", [x, n]))


def cancelled(a: Vec, b: Vec, c: Vec) -> Vec:
    """Return `a * b + c`, where those nearly cancel, without rounding the product."""
    if fuses(a):
        return a.fma(b, c)
    # Dekker's method: products of halves are exact, but for the smallest.
    mask = -1 << precision(a).fraction_bits // 2 + 1
    a1, b1 = ((x.bits & mask).viewed(x.dtype) for x in (a, b))
    a2 = a - a1
    b2 = b - b1
    rounded = a * b
    return rounded + c + (a1 * b1 - rounded + a1 * b2 + a2 * b1 + a2 * b2)


def split(x: Vec) -> tuple[Vec, Vec]:
    """Return floats k and m, from 3/4 to 3/2, for which x = 2**k * m.

    Where the logarithm of `x` is infinite, k is that. Where it is NaN, k is too.
    """
    if has_avx512(x):
        m = _avx512("getmant", [x], _I32(_AROUND_ONE))
        return _avx512("getexp", [x]) - _avx512("getexp", [m]), m
    p = precision(x)
    subnormal = x < 2.0 ** (1 - p.bias)
    bits = select(subnormal, x * 2.0**p.fraction_bits, x).bits
    k = bits - x.constant(0.75).bits >> p.fraction_bits
    power = k.to(dtypes.int32).to(x.dtype) - select(subnormal, x.constant(p.fraction_bits), 0)
    special = select(x.equals(0), float("-inf"), select(x < 0, float("nan"), x))
    return select((x > 0) & (x < float("inf")), power, special), (bits - (k << p.fraction_bits)).viewed(x.dtype)


def unless(rare: Vec, usual: Vec, otherwise: Callable[[], Vec]) -> Vec:
    """Return `usual`, but `otherwise()` in the `rare` lanes. That is computed only if there are any."""
    builder = rare.builder
    result = Variable(usual)
    with builder.if_then(rare.any().ir, likely=False):
        result.value = select(rare, otherwise(), usual)
    return result.value


def library(name: str, x: Vec, *others: Vec) -> Vec:
    """Call the C library's function on each lane. A loop keeps the code small."""
    builder = x.builder
    name = f"{name}f" if x.dtype.itemsize == 4 else name
    element = x.ir.type if x.lanes == 1 else x.ir.type.element
    with builder.goto_entry_block():
        slots = [builder.alloca(x.ir.type) for _ in (x, *others)]
    for slot, y in zip(slots, (x, *others), strict=True):
        builder.store(y.ir, slot)
    with Flow(builder).range(0, x.lanes) as lane:
        places = [builder.gep(slot, [lane.ir], source_etype=element) for slot in slots]
        for at in places:
            at.type = ir.PointerType()
        builder.store(declared(builder, name, element, [builder.load(at, typ=element) for at in places]), places[0])
    return x.like(builder.load(slots[0], typ=x.ir.type))


def _avx512(name: str, operands: list[Vec], *options: object) -> Vec:
    """Apply an instruction to each register of some vectors."""
    x = operands[0]
    if x.lanes * x.dtype.itemsize > 64:
        half = x.lanes // 2
        parts = ([y.shuffle(range(start, start + half)) for y in operands] for start in (0, half))
        low, high = (_avx512(name, part, *options) for part in parts)
        return low.shuffle(range(x.lanes), high)
    full_name = f"llvm.x86.avx512.mask.{name}.{'ps' if x.dtype.itemsize == 4 else 'pd'}.512"
    arguments = [*(y.ir for y in operands), *options, x.ir, ir.IntType(x.lanes)(-1), _I32(_CURRENT)]
    return x.like(declared(x.builder, full_name, x.ir.type, arguments))
