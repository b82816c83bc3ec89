"""float16 and bfloat16, which are 16 bits in memory and float32 in registers."""

from nkern.backends.cpu.target import Target
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

_INFINITY = 0x7F800000


def decode(bits: Vec, dtype: DType, target: Target) -> Vec:
    """Return uint16 `bits` of a half type as float32."""
    if dtype == dtypes.float16 and target.converts_halves:
        return bits.viewed(dtypes.float16).to(dtypes.float32)
    wide = bits.to(dtypes.uint32)
    if dtypes.is_bfloat16(dtype):
        return (wide << 16).viewed(dtypes.float32)
    # In float32's fields the exponent is 112 too low. A product mends that, for subnormals too.
    fields = (wide & 0x7FFF) << 13
    finite = (fields.viewed(dtypes.float32) * 2.0**112).viewed(dtypes.uint32)
    size = select(fields >= 0x7C00 << 13, fields | _INFINITY, finite)
    return (size | (wide & 0x8000) << 16).viewed(dtypes.float32)


def encode(x: Vec, dtype: DType, target: Target) -> Vec:
    """Return the uint16 bits of the half nearest to float32 `x`, ties to even."""
    if dtype == dtypes.float16 and target.converts_halves:
        return x.to(dtypes.float16).viewed(dtypes.uint16)
    bits = x.viewed(dtypes.uint32)
    if dtypes.is_bfloat16(dtype):
        return select(x.differs(x), bits >> 16 | 0x40, _rounded_shift(bits, 16)).to(dtypes.uint16)
    size = abs(x)
    normal = _rounded_shift(size.viewed(dtypes.uint32) - (112 << 23), 13).at_most(0x7C00)
    # Beside 0.5 a float32's last place is 2**-24, a subnormal float16's unit, so the addition does the rounding.
    subnormal = (size + 0.5).viewed(dtypes.uint32) - 0x3F000000
    result = select(x.differs(x), 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return (result | bits >> 16 & 0x8000).to(dtypes.uint16)


def rounded(x: Vec, dtype: DType, target: Target) -> Vec:
    """Return `x` converted to `dtype`, in the register that holds that dtype."""
    if not dtypes.is_half(dtype):
        return x.to(dtype)
    single = x.to(dtypes.float32)
    if x.dtype == dtypes.float64 and dtype == dtypes.float16:
        # Rounding twice could break a tie the wrong way, unless the first rounding is to odd.
        back = single.to(dtypes.float64)
        toward_zero = single.bits - (abs(back) > abs(x)).to(dtypes.int32)
        single = (toward_zero | back.differs(x).to(dtypes.int32)).viewed(dtypes.float32)
    return decode(encode(single, dtype, target), dtype, target)


def _rounded_shift(bits: Vec, places: int) -> Vec:
    return (bits + ((1 << places - 1) - 1) + (bits >> places & 1)) >> places
