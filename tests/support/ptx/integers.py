"""Instructions on integers, bits and predicates."""

import numpy as np

from .errors import PtxError
from .operations import TYPES, Operation, opcodes

_INTEGER, _BITS = "([su](?:16|32|64))", "(b(?:16|32|64))"
_ANY = "([bsu](?:16|32|64)|f32|f64)"
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _unsigned(a):
    return a.view(f"u{a.itemsize}")


def _wide(a, b):
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


def _high(a, b):
    if a.itemsize < 8:
        return (_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = ((_unsigned(x) >> 32, _unsigned(x) & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


def _divide(a, b):
    if not b.all():
        raise PtxError("integer division by zero", np.argmax(b == 0))
    if a.dtype.kind == "u":
        return a // b
    quotient = (_unsigned(np.abs(a)) // _unsigned(np.abs(b))).view(a.dtype)
    return np.where((a ^ b) < 0, -quotient, quotient)


def _bit_length(a):
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.uint32)


_PRODUCTS = {"lo": np.multiply, "hi": _high, "wide": _wide}


@opcodes(f"mov.(?:{_ANY}|pred)")
def _move(kind):
    return Operation(lambda a: a, [kind or "pred"], [kind or "pred"])


@opcodes(f"selp.{_ANY}")
def _select(kind):
    return Operation(lambda a, b, chosen: np.where(chosen, a, b), [kind], [kind, kind, "pred"])


@opcodes(f"(add|sub|min|max|div|rem).{_INTEGER}")
def _binary(name, kind):
    functions = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "div": _divide}
    return Operation(functions.get(name, lambda a, b: a - _divide(a, b) * b), [kind], [kind, kind])


@opcodes("(abs|neg).(s16|s32|s64)")
def _sign(name, kind):
    return Operation(np.abs if name == "abs" else np.negative, [kind], [kind])


@opcodes(f"(mul|mad).(lo|hi|wide).{_INTEGER}")
def _multiply(name, part, kind):
    product, result = _PRODUCTS[part], f"{kind[0]}{2 * int(kind[1:])}" if part == "wide" else kind
    if result not in TYPES:
        return None
    if name == "mul":
        return Operation(product, [result], [kind, kind])
    return Operation(lambda a, b, c: product(a, b) + c, [result], [kind, kind, result])


@opcodes("(?:(add|sub)(c)?|mad(c)?.(lo|hi))(.cc)?.([su](?:32|64))")
def _carry(name, add_carries, mad_carries, part, sets, kind):
    def add(a, b, carry=False):
        a, b = _unsigned(a), _unsigned(b)
        if name == "sub":
            total, out = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            total = a + b + carry
            out = (total < a) | ((total == a) & carry)
        return (total, out) if sets else total

    def multiply_add(a, b, *rest):
        return add(_PRODUCTS[part](a, b), *rest)

    operands = [kind] * (3 if part else 2) + ["carry"] * bool(add_carries or mad_carries)
    return Operation(multiply_add if part else add, [kind] + ["carry"] * bool(sets), operands)


@opcodes(f"(and|or|xor|not).(?:{_BITS}|pred)")
def _logic(name, kind):
    kind = kind or "pred"
    return Operation(LOGIC[name], [kind], [kind, kind]) if name in LOGIC else Operation(np.invert, [kind], [kind])


@opcodes("lop3.b32")
def _lookup():
    def function(a, b, c, table):
        result = a & 0
        for row in range(8):
            if table[0] >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return Operation(function, ["b32"], ["b32"] * 4)


@opcodes("(shl(?=.b)|shr).([bsu](?:16|32|64))")
def _shift(name, kind):
    # NumPy, like PTX, shifts every bit out when the count is the width or more.
    shift = np.left_shift if name == "shl" else np.right_shift
    return Operation(lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), [kind], [kind, "u32"])


@opcodes("shf.(l|r).(clamp|wrap).b32")
def _funnel(direction, mode):
    def function(low, high, count):
        count = np.minimum(count, 32) if mode == "clamp" else count & 31
        return high << count | low >> 32 - count if direction == "l" else low >> count | high << 32 - count

    return Operation(function, ["b32"], ["b32"] * 3)


@opcodes("bfe.([su](?:32|64))")
def _extract(kind):
    def function(a, start, length):
        start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        above = 8 * a.itemsize - np.minimum(start + length, 8 * a.itemsize)
        return (a << above >> above + start) * (length != 0)

    return Operation(function, [kind], [kind, "u32", "u32"])


@opcodes("bfi.(b32|b64)")
def _insert(kind):
    def function(field, base, start, length):
        mask = (TYPES[kind].type(1) << (length & 255)) - 1 << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return Operation(function, [kind], [kind, kind, "u32", "u32"])


@opcodes("prmt.b32")
def _permute():
    def function(a, b, selectors):
        pool, result = b.astype(np.uint64) << 32 | a, 0
        for place in range(4):
            selector = selectors >> 4 * place
            byte = pool >> 8 * (selector & 7) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result.astype(np.uint32)

    return Operation(function, ["b32"], ["b32"] * 3)


@opcodes("(popc|clz|brev).(b32|b64)")
def _count(name, kind):
    if name == "brev":
        return Operation(lambda a: _REVERSED[a.byteswap().view(np.uint8)].view(a.dtype), [kind], [kind])
    if name == "clz":
        return Operation(lambda a: 8 * a.itemsize - _bit_length(a), ["u32"], [kind])
    return Operation(lambda a: np.bitwise_count(a).astype(np.uint32), ["u32"], [kind])


@opcodes("bfind(.shiftamt)?.([su](?:32|64))")
def _find(as_shift, kind):
    def function(a):
        length = _bit_length(_unsigned(np.where(a < 0, ~a, a)))
        return np.where(length == 0, np.uint32(0xFFFFFFFF), 8 * a.itemsize - length if as_shift else length - 1)

    return Operation(function, ["u32"], [kind])


@opcodes("cvt(.sat)?.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def _convert(saturates, target, source):
    dtype, to, of = TYPES[target], np.iinfo(TYPES[target]), np.iinfo(TYPES[source])
    low, high = max(to.min, of.min), min(to.max, of.max)
    return Operation(lambda a: (np.clip(a, low, high) if saturates else a).astype(dtype), [target], [source])
