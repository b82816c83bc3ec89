"""Writes one LLVM function: its loops, branches, variables, loads and stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from llvmlite.ir import Module, Type, Value

from nkern.backends.cpu import halves
from nkern.backends.cpu.builder import Builder
from nkern.backends.cpu.loader import ENTRY
from nkern.backends.cpu.target import Target
from nkern.backends.llvm.flow import Flow, Int, Variable, first_block
from nkern.backends.llvm.vectors import Vec, constant, declared, ir_type, select, type_suffix
from nkern.infer import dtypes
from nkern.infer.dtypes import DType, Scalar

LINE = 64
# A kernel takes its operands' addresses, its parameters, the bounds of its rows and columns, and scratch memory.
SIGNATURE = "ppiiiip"
POINTER = ir.PointerType()
_BYTE, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# The lanes that are in range, or None if all are.
Mask = Vec | None
# Writes a loop's body, given a position, a number of lanes and their mask.
Body = Callable[[Vec, int, Mask], None]


@dataclass(frozen=True)
class Pointer:
    """An address, or one for each lane. Adding to it counts bytes."""

    emitter: "Emitter"
    ir: Value
    lanes: int = 1

    def __add__(self, offset: Int) -> "Pointer":
        offset = self.emitter.int(offset)
        builder = self.emitter.builder
        lanes = max(self.lanes, offset.lanes)
        address = builder.gep(self.ir, [offset.ir], source_etype=_BYTE)
        address.type = POINTER if lanes == 1 else ir.VectorType(POINTER, lanes)
        return Pointer(self.emitter, address, lanes)

    def __getitem__(self, index: Int) -> Vec:
        """Load from an array of int64."""
        return (self + index * 8).load(dtypes.int64)

    def words(self, count: int, first: int = 0) -> list[Vec]:
        """Load consecutive elements of such an array."""
        return [self[first + index] for index in range(count)]

    def follow(self, index: Int) -> "Pointer":
        """Load from an array of addresses."""
        return Pointer(self.emitter, self.emitter.builder.load((self + index * 8).ir, typ=POINTER))

    def as_int(self) -> Vec:
        builder = self.emitter.builder
        return Vec(builder, builder.ptrtoint(self.ir, ir_type(dtypes.int64, self.lanes)), dtypes.int64, self.lanes)

    def load(self, dtype: DType, lanes: int = 1, mask: Mask = None) -> Vec:
        """Load adjacent elements, or one from each lane's address. Lanes that `mask` leaves out are zero."""
        builder = self.emitter.builder
        stored = _stored(dtype)
        lanes = max(lanes, self.lanes)
        zero = constant(builder, 0, stored, lanes)
        if self.lanes == 1 and (mask is None or lanes == 1):
            x = zero.like(builder.load(self.ir, typ=zero.ir.type, align=1))
        else:
            name = self._masked("gather" if self.lanes > 1 else "load", zero)
            x = zero.like(declared(builder, name, zero.ir.type, [self.ir, _I32(1), self._mask(mask, lanes), zero.ir]))
        return halves.decode(x, dtype, self.emitter.target) if dtypes.is_half(dtype) else x.to(dtype)

    def store(self, x: Vec, dtype: DType | None = None, mask: Mask = None) -> None:
        """Store a register as `dtype`, by default its own, in the lanes that `mask` keeps."""
        builder = self.emitter.builder
        x = self._encoded(x, dtype or x.dtype)
        if self.lanes == 1 and (mask is None or x.lanes == 1):
            builder.store(x.ir, self.ir, align=1)
        else:
            name = self._masked("scatter" if self.lanes > 1 else "store", x)
            declared(builder, name, ir.VoidType(), [x.ir, self.ir, _I32(1), self._mask(mask, x.lanes)])

    def stream(self, x: Vec, dtype: DType | None = None) -> None:
        """Store whole, aligned cache lines past the caches. Other threads see them only after a `fence`."""
        builder = self.emitter.builder
        x = self._encoded(x, dtype or x.dtype)
        # LLVM would join this with a plain store in another branch, and drop the hint. It moves nothing past assembly.
        builder.asm(function_type(""), "", "", [], side_effect=True)
        store = builder.store(x.ir, self.ir, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        builder.asm(function_type(""), "", "", [], side_effect=True)

    def _encoded(self, x: Vec, dtype: DType) -> Vec:
        return halves.encode(x, dtype, self.emitter.target) if dtypes.is_half(dtype) else x.to(_stored(dtype))

    def acquire(self) -> Vec:
        """Load an int64 that another thread writes."""
        builder = self.emitter.builder
        return Vec(builder, builder.load_atomic(self.ir, "acquire", 8, typ=_I64), dtypes.int64)

    def atomic(self, op: str, value: Int) -> Vec:
        """Apply a read-modify-write to an int64, and return what was there before."""
        operand = self.emitter.int(value)
        return operand.like(operand.builder.atomic_rmw(op, self.ir, operand.ir, "acq_rel"))

    def replace(self, old: Vec, new: Vec) -> Vec:
        """Atomically store `new` if an int64 is still `old`, and return what was there before."""
        pair = old.builder.cmpxchg(self.ir, old.ir, new.ir, "acq_rel", "acquire")
        return old.like(old.builder.extract_value(pair, 0))

    def prefetch(self, level: int = 1) -> None:
        """Ask for the line to be brought into a level of cache. The address need not be valid."""
        declared(self.emitter.builder, "llvm.prefetch.p0", ir.VoidType(), [self.ir, _I32(0), _I32(4 - level), _I32(1)])

    def _masked(self, action: str, x: Vec) -> str:
        return f"llvm.masked.{action}.{type_suffix(x.dtype, x.lanes)}.{f'v{self.lanes}' if self.lanes > 1 else ''}p0"

    def _mask(self, mask: Mask, lanes: int) -> Value:
        return (constant(self.emitter.builder, True, dtypes.bool_, lanes) if mask is None else mask).ir


@dataclass(frozen=True)
class Record:
    """An array of int64 whose first words have names."""

    at: Pointer
    names: tuple[str, ...]

    def __getitem__(self, name: str) -> Vec:
        return self.at[self.names.index(name)]

    def __setitem__(self, name: str, value: Int) -> None:
        (self.at + 8 * self.names.index(name)).store(self.at.emitter.int(value))

    def follow(self, name: str) -> Pointer:
        """Load a word that is an address."""
        return self.at.follow(self.names.index(name))

    @property
    def rest(self) -> Pointer:
        """What comes after the words that have names."""
        return self.at + 8 * len(self.names)


def _stored(dtype: DType) -> DType:
    if dtypes.is_half(dtype):
        return dtypes.uint16
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def function_type(signature: str) -> Type:
    """Return a function's type. Each letter is an argument, "p" a pointer or "i" an int64; "pi>p" has a result too."""
    types = {"p": POINTER, "i": _I64, "": ir.VoidType()}
    arguments, _, result = signature.partition(">")
    return ir.FunctionType(types[result], [types[letter] for letter in arguments])


class Emitter(Flow):
    """A function being written, with the arguments that `function_type` reads in its signature."""

    def __init__(self, target: Target, signature: str, parent: "Emitter | None" = None) -> None:
        self.target = target
        self.module: Module = parent.module if parent else ir.Module("kernel")
        self.module.triple = target.triple
        name = self.module.get_unique_name("helper") if parent else ENTRY
        self.function = ir.Function(self.module, function_type(signature), name)
        self.function.attributes.add("nounwind")
        if parent:
            self.function.linkage = "internal"
            self.function.attributes.add("noinline")
        super().__init__(Builder(first_block(self.function), target))
        self.arguments: list[Any] = [self._wrapped(x) for x in self.function.args]

    def _wrapped(self, x: Value) -> Any:
        return Vec(self.builder, x, dtypes.int64) if x.type == _I64 else Pointer(self, x)

    def finish(self, result: Pointer | Vec | None = None) -> Module:
        """End the function, and return its module."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.ir)
        return self.module

    def helper(self, signature: str, body: Callable[..., None]) -> Callable[..., None]:
        """Write `body(emitter, *arguments)` as a function of its own, and return what calls it from this one."""
        inner = Emitter(self.target, signature, self)
        body(inner, *inner.arguments)
        inner.finish()
        return lambda *arguments: self.call(inner.function, arguments)

    def values(self, arguments: Sequence[Pointer | Int]) -> list[Value]:
        return [(x if isinstance(x, Pointer) else self.int(x)).ir for x in arguments]

    def call(self, function: Value, arguments: Sequence[Pointer | Int]) -> Value:
        """Call an LLVM function, and return LLVM's value for what it gives."""
        return self.builder.call(function, self.values(arguments))

    def call_at(self, address: Pointer, signature: str, arguments: Sequence[Pointer | Int]) -> Any:
        """Call the function at an address that was loaded for this call alone."""
        address.ir.type = function_type(signature).as_pointer()
        called = self.call(address.ir, arguments)
        return self._wrapped(called) if ">" in signature else None

    def external(self, name: str, *arguments: Pointer | Int, result: str = "") -> Any:
        """Call a function of this process, such as the C library's. `result` is a letter of a signature."""
        called = declared(self.builder, name, function_type(f">{result}").return_type, self.values(arguments))
        return self._wrapped(called) if result else None

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.target.triple.startswith("x86_64"):
            self.external("llvm.x86.sse2.pause")

    def fence(self) -> None:
        """Finish the streaming stores."""
        if self.target.triple.startswith("x86_64"):
            self.external("llvm.x86.sse.sfence")

    def stack(self, nbytes: Int) -> Pointer:
        """Return memory that lasts until the function returns. Ask for it outside any loop."""
        allocated = self.builder.alloca(_BYTE, self.int(nbytes).ir)
        allocated.type = POINTER
        return Pointer(self, allocated)

    def counting(self, lanes: int, dtype: DType = dtypes.int64) -> Vec:
        """Return the vector 0, 1, 2 and so on."""
        return constant(self.builder, range(lanes), dtype, lanes)

    def first(self, count: Vec, lanes: int) -> Vec:
        """Return the mask of the first `count` lanes."""
        return self.counting(lanes, dtypes.int32) < count.at_most(lanes).to(dtypes.int32)

    def lanes(self, dtype: DType) -> int:
        return self.target.lanes(dtype)

    def sweep(self, start: Int, stop: Vec, lanes: int, unroll: int, body: Body, head: Vec | None = None) -> None:
        """Cover a range with `unroll` vectors at once, then masked single ones.

        The unrolled body is one wide vector, which LLVM splits, interleaving the chains of dependent instructions.
        The first `head` elements are left to the masked ones too.
        """
        wide = lanes * unroll
        first = self.int(start) if head is None else head + start
        middle = stop - (stop - first & wide - 1)
        with self.range(first, middle, wide) as at:
            body(at, wide, None)
        if head is None:
            with self.range(middle, stop, lanes) as at:
                body(at, lanes, self.first(stop - at, lanes))
            return
        # One loop serves both ends, so that the body is written once.
        position = Variable(select(head > 0, start, middle))
        with self.repeat(lambda: position.value < stop):
            at = position.value
            body(at, lanes, self.first(select(at < first, first, stop) - at, lanes))
            position.value = select((at < first) & (at + lanes >= first), middle, at + lanes)


class FunctionCode:
    """The base of a `Description` whose function gives no result."""

    signature = SIGNATURE

    def emit(self, target: Target) -> Module:
        e = Emitter(target, self.signature)
        self.write(e)
        return e.finish()

    def write(self, e: Emitter) -> None:
        raise NotImplementedError


def kept(mask: Mask, x: Vec, other: Scalar) -> Vec:
    """Return `x`, with `other` in the lanes that a tail's mask leaves out."""
    return x if mask is None else select(mask, x, other)
