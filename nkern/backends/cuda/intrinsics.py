"""All that is NVVM's own: threads, shuffles, barriers, address spaces, half types and libdevice.

NVVM reads the IR of LLVM 7, which has typed pointers and neither `fneg` nor `freeze`.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from llvmlite.ir import Module, Value

from nkern.backends.cuda.bodies import WARP, WIDEST
from nkern.backends.llvm.flow import Flow, Int, first_block
from nkern.backends.llvm.vectors import Vec, declared, ir_type
from nkern.infer import dtypes
from nkern.infer.dtypes import DType

_GLOBAL, _SHARED = 1, 3
_INDEXED, _BUTTERFLY, _BALLOT = 0, 3, 3
_I1, _I32 = ir.IntType(1), ir.IntType(32)
_LIBDEVICE = {"ndtr": "normcdf", "fmuladd": "fma"}


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """llvmlite's, with what `Vec` asks of a target."""

    def mathematics(self, name: str, x: Vec, *others: Vec) -> Vec:
        full_name = f"__nv_{_LIBDEVICE.get(name, name)}{'f' if x.dtype == dtypes.float32 else ''}"
        return x.like(declared(self, full_name, x.ir.type, [y.ir for y in (x, *others)]))

    def frozen(self, value: Value) -> Value:
        """A GPU's conversions saturate, and give no poison."""
        return value

    def fneg(self, x: Value) -> Value:
        return self.fsub(x.type(-0.0), x)

    def fmul(self, a: Value, b: Value) -> Value:
        """This product is never fused with a sum. If it were in only one of two passes, they could disagree."""
        return declared(self, "__nv_fmul_rn" if a.type == ir.FloatType() else "__nv_dmul_rn", a.type, [a, b])


class Emitter(Flow):
    """Writes what one thread does. Addresses are int64, and every `Vec` has one lane."""

    def __init__(self, module: Module, parameters: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * parameters), "body")
        self.function.linkage = "internal"
        self.function.attributes.add("alwaysinline")
        super().__init__(Builder(first_block(self.function)))
        self.parameters = [Vec(self.builder, x, dtypes.int64) for x in self.function.args]
        self.thread, self.block, self.blocks = map(self._register, ("tid", "ctaid", "nctaid"))

    def _register(self, name: str) -> Vec:
        found = declared(self.builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", _I32, [])
        return Vec(self.builder, found, dtypes.uint32).to(dtypes.int64)

    def load(self, address: Vec, dtype: DType, count: int = 1) -> list[Vec]:
        """Load adjacent elements, from an address that is aligned to their bytes in all, or to `WIDEST`."""
        word, words, each = _words(dtype, count)
        found: list[Vec] = []
        for start in range(0, count * dtype.itemsize, WIDEST):
            loaded = self.builder.load(self._pointer(address + start, word, words), align=word.itemsize * words)
            x = Vec(self.builder, loaded, word, words)
            for whole in [x] if words == 1 else [x.shuffle([lane]) for lane in range(words)]:
                found += [self.decoded(whole >> 8 * dtype.itemsize * at, dtype) for at in range(each)]
        return found

    def store(self, address: Vec, values: Sequence[Vec], dtype: DType) -> None:
        """Store adjacent elements, as `load` would read them."""
        word, words, each = _words(dtype, len(values))
        parts = [self._encoded(x, dtype).to(word) << 8 * dtype.itemsize * (at % each) for at, x in enumerate(values)]
        joined = [sum(parts[at + 1 : at + each], parts[at]) for at in range(0, len(parts), each)]
        for at in range(0, len(joined), words):
            x = joined[at].ir
            if words > 1:
                x = ir_type(word, words)(ir.Undefined)
                for lane in range(words):
                    x = self.builder.insert_element(x, joined[at + lane].ir, _I32(lane))
            self.builder.store(x, self._pointer(address + at * word.itemsize, word, words), align=word.itemsize * words)

    def _pointer(self, address: Vec, word: DType, words: int) -> Value:
        return self.builder.inttoptr(address.ir, ir_type(word, words).as_pointer(_GLOBAL))

    def decoded(self, bits: Vec, dtype: DType) -> Vec:
        """Return the element in the low bits of an integer. A half type is float32 in registers."""
        bits = bits.to(_unsigned(dtype))
        if dtype == dtypes.float16:
            return self._converted("cvt.f32.f16", "=f,h", bits, dtypes.float32)
        if dtypes.is_half(dtype):
            return (bits.to(dtypes.uint32) << 16).viewed(dtypes.float32)
        return bits.differs(0) if dtype == dtypes.bool_ else bits.viewed(dtype)

    def _encoded(self, x: Vec, dtype: DType) -> Vec:
        if not dtypes.is_half(dtype):
            return x.to(dtypes.uint8) if dtype == dtypes.bool_ else x.viewed(_unsigned(dtype))
        if dtype == dtypes.float16 and x.dtype == dtypes.float64:
            return self._converted("cvt.rn.f16.f64", "=h,d", x, dtypes.uint16)
        name = "f16" if dtype == dtypes.float16 else "bf16"
        return self._converted(f"cvt.rn.{name}.f32", "=h,f", x.to(dtypes.float32), dtypes.uint16)

    def rounded(self, x: Vec, dtype: DType) -> Vec:
        """Return `x` converted to `dtype`, in the register that holds that dtype."""
        return self.decoded(self._encoded(x, dtype), dtype) if dtypes.is_half(dtype) else x.to(dtype)

    def _converted(self, instruction: str, constraints: str, x: Vec, dtype: DType) -> Vec:
        kind = ir.FunctionType(ir_type(dtype), [x.ir.type])
        return x.like(self.builder.asm(kind, f"{instruction} $0, $1;", constraints, [x.ir], False), dtype)

    def swapped(self, x: Vec, distance: int) -> Vec:
        """Return `x` of the lane whose number differs in the bit `distance`. The whole warp must ask."""
        return self._shuffled(x, _BUTTERFLY, self.int(distance))

    def of_lane(self, x: Vec, lane: Vec) -> Vec:
        """Return `x` of a lane. The whole warp must ask."""
        return self._shuffled(x, _INDEXED, lane)

    def _shuffled(self, x: Vec, mode: int, lane: Vec) -> Vec:
        def word(bits: Vec) -> Vec:
            arguments = [_I32(-1), _I32(mode), bits.to(dtypes.uint32).ir, lane.to(dtypes.int32).ir, _I32(WARP - 1)]
            pair = declared(self.builder, "llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([_I32, _I1]), arguments)
            return x.like(self.builder.extract_value(pair, 0), dtypes.uint32).to(bits.dtype)

        bits = self._encoded(x, x.dtype)
        return self.decoded(word(bits) | word(bits >> 32) << 32 if x.dtype.itemsize == 8 else word(bits), x.dtype)

    def ballot(self, condition: Vec) -> Vec:
        """Return a bit for each lane in which a condition holds. The whole warp must ask."""
        arguments = [_I32(-1), _I32(_BALLOT), condition.ir]
        pair = declared(self.builder, "llvm.nvvm.vote.sync", ir.LiteralStructType([_I32, _I1]), arguments)
        return condition.like(self.builder.extract_value(pair, 0), dtypes.uint32)

    def lowest_bit(self, bits: Vec) -> Vec:
        """Return the position of the lowest bit that is set in a uint32."""
        return bits.like(declared(self.builder, "__nv_ffs", _I32, [bits.ir])).to(dtypes.int64) - 1

    def barrier(self) -> None:
        declared(self.builder, "llvm.nvvm.barrier0", ir.VoidType(), [])

    def share(self, index: Int, x: Vec, slots: int) -> None:
        """Write to the block's shared array of so many elements of this size."""
        bits = self._encoded(x, x.dtype)
        self.builder.store(bits.ir, self._slot(index, bits.dtype, slots))

    def shared(self, index: Int, dtype: DType, slots: int) -> Vec:
        """Read what `share` wrote."""
        word = _unsigned(dtype)
        return self.decoded(Vec(self.builder, self.builder.load(self._slot(index, word, slots)), word), dtype)

    def _slot(self, index: Int, word: DType, slots: int) -> Value:
        module = self.function.module
        name = f"shared_{word.itemsize}_{slots}"
        if name not in module.globals:
            array = ir.GlobalVariable(module, ir.ArrayType(ir_type(word), slots), name, _SHARED)
            array.linkage = "internal"
            array.align = 8
            array.initializer = array.value_type(ir.Undefined)
        return self.builder.gep(module.globals[name], [_I32(0), self.int(index).to(dtypes.int32).ir], inbounds=True)


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _words(dtype: DType, count: int) -> tuple[DType, int, int]:
    """Return the word in which elements are moved, the words in one access, and the elements in a word."""
    size = max(dtype.itemsize, min(count * dtype.itemsize, 4))
    return np.dtype(f"u{size}"), min(count * dtype.itemsize, WIDEST) // size, size // dtype.itemsize
