"""The function that a launch starts. It makes a kernel's arguments from int64 words, and calls the kernel.

So every kernel is launched alike, and none of Numba's own launch is needed.
"""

from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Module, Value
from numba.cuda import types
from numba.cuda.cudadrv import nvvm

from nkern.backends.cuda.code import Code
from nkern.backends.cuda.intrinsics import tables
from nkern.backends.cuda.intrinsics.vectors import GLOBAL

_WORD = ir.IntType(64)


def argument_types(code: Code) -> tuple[types.Type, ...]:
    if code.parameters is None:
        return (types.CPointer(types.int64),)
    return tuple(map(tables.type_of, code.parameters))


def entry_module(code: Code, kernel: Any) -> Module:
    """Return the module of a kernel's entry, given what numba-cuda compiled."""
    context = kernel.target_context
    module = context.create_module(code.entry)
    count = 0 if code.is_tabled else sum(parameter.words for parameter in code.parameters or ())
    if code.is_tabled or code.from_table:
        count += 1
    gate_words = 2 if code.is_gated else 0
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * (count + gate_words)), code.entry)
    builder = IRBuilder(entry.append_basic_block())
    if code.is_gated:
        _return_after_fault(builder, *entry.args[count:])
    arguments = _arguments(context, builder, code, list(entry.args[:count]))
    callee = kernel.fndesc.declare_function(module)
    kernel.fndesc.call_conv.call_function(builder, callee, types.void, argument_types(code), arguments)
    builder.ret_void()
    nvvm.set_cuda_kernel(entry)
    nvvm.set_launch_bounds(entry, (code.threads, code.least_blocks) if code.least_blocks > 1 else code.threads)
    return module


def _return_after_fault(builder: IRBuilder, address: Value, count: Value) -> None:
    """Each of the faults is two words, and there is at least one. Earlier kernels set them, so all threads agree."""
    faults = builder.inttoptr(address, _WORD.as_pointer(GLOBAL))
    start = builder.block
    loop, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    index = builder.phi(_WORD)
    index.add_incoming(_WORD(0), start)
    has_failed = builder.load(builder.gep(faults, [builder.mul(index, _WORD(2))]))
    with builder.if_then(builder.icmp_signed("!=", has_failed, _WORD(0))):
        builder.ret_void()
    following = builder.add(index, _WORD(1))
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), loop, done)
    builder.position_at_end(done)


def _arguments(context: Any, builder: IRBuilder, code: Code, words: list[Value]) -> list[Value]:
    if code.is_tabled or code.from_table:
        table = builder.inttoptr(words.pop(), _WORD.as_pointer(GLOBAL))
        if code.parameters is None:
            return [builder.addrspacecast(table, _WORD.as_pointer())]
        count = sum(parameter.words for parameter in code.parameters)
        loaded = range(count) if code.is_tabled else code.from_table
        words = [builder.load(builder.gep(table, [_WORD(at)])) if at in loaded else words[at] for at in range(count)]
    arguments = []
    for parameter in code.parameters or ():
        own, words = words[: parameter.words], words[parameter.words :]
        arguments.append(tables.argument(context, builder, tables.type_of(parameter), own, code.is_narrow))
    return arguments
