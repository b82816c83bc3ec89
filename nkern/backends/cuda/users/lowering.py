"""Compiles a user's kernel, behind an entry that takes int64 words and reports what the kernel raises."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

from cuda.bindings.nvjitlink import nvJitLinkError
from llvmlite import ir
from llvmlite.ir import IRBuilder, Module, Value
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.compiler import compile_cuda
from numba.cuda.core import callconv
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.target import CUDATargetContext

from nkern.backends.cuda import compiler
from nkern.backends.cuda.code import Architecture, Code
from nkern.backends.cuda.intrinsics import tables
from nkern.backends.cuda.users import arguments, notes
from nkern.backends.cuda.users.arguments import ArgumentType, ArrayType, Constant
from nkern.backends.cuda.users.indexing import indexings
from nkern.backends.cuda.users.notes import Notes, Raise
from nkern.backends.cuda.users.snapshots import Snapshot
from nkern.infer.errors import ArgumentError, ArgumentTypeError, UnsupportedError

_WORD, _STATUS = ir.IntType(64), ir.IntType(32)
# It is found in the PTX only if the compiler could not prove that the kernel raises nothing.
_REPORT = "st.global.u32 [$0], $1; // The kernel raised."
# The threads of a block and the blocks of a grid, along a dimension, are fewer than these.
_COUNT_LIMITS = {"ntid": 1025, "nctaid": 2**31}
# The names of the functions that LLVM, libdevice and the driver supply begin with these.
_SUPPLIED = ("llvm.", "__nv_", "__nvvm_", "vprintf")
_RESHAPE = "numba_attempt_nocopy_reshape"

# Numba counts each function's exceptions from 1, so a status would not say which function raised. These are counted
# for the process, since a library's functions are compiled only once.
_FIRST_STATUS = 2**16
_raises: dict[Raise, int] = {}


def compiled(
    snapshot: Snapshot, kinds: tuple[ArgumentType, ...], options: dict[str, Any], code: Code, architecture: Architecture
) -> tuple[str, bytes, str]:
    """Return a kernel's PTX with its notes, its cubin and the log. `options` are those of its `cuda.jit`."""
    if code.cluster > 1 and architecture < (9, 0):
        raise UnsupportedError(f"{code.name} runs in clusters, which need sm_90 or later.", "Remove in_clusters_of.")
    is_fast = bool(options["fastmath"])
    signature = tuple(map(_numba_type, kinds))
    try:
        with (
            global_compiler_lock,
            mock.patch.object(callconv._MinimalCallHelper, "_add_exception", _status_of),
            mock.patch.object(CUDATargetContext, "get_function", _with_ravel(CUDATargetContext.get_function)),
        ):
            function = snapshot.copy(cuda.jit)
            kernel = compile_cuda(function, types.void, signature, forceinline=True, fastmath=is_fast, cc=architecture)
            found = indexings(function, kinds)
    except Exception as error:
        # Numba refuses some code with errors that are not its own classes.
        raise _uncompilable(code.name, signature, error) from None
    entry = _entry(code.entry, kernel, kinds, signature)
    _bound(entry, code, options)
    _define_reshape(entry.module)
    _declare_counts_positive(kernel.library.modules)
    _refuse_external_calls(code.name, [entry.module, *kernel.library.modules])
    try:
        ptx, cubin, log = compiler.whole_program(code, kernel, entry.module, architecture, is_fast)
    except nvJitLinkError as error:
        reasons = "\n".join(getattr(error, "__notes__", [str(error)]))
        raise ArgumentError(f"CUDA's assembler refuses {code.name}.\n{reasons}") from None
    returned = {int(x) for module in kernel.library.modules for x in re.findall(r"ret i32 (\d+)", str(module))}
    raises = {status: x for x, status in _raises.items() if status in returned}
    can_raise = _REPORT.partition(";")[2] in ptx
    return notes.added(ptx, Notes(can_raise, raises, found)), cubin, log


def _status_of(helper: object, kind: type | None, given: tuple[object, ...] | None, place: Any) -> int:
    message = ", ".join(map(str, given or ()))
    line = f"{place[1]}:{place[2]}" if place else ""
    return _raises.setdefault(Raise((kind or RuntimeError).__name__, message, line), _FIRST_STATUS + len(_raises))


def _with_ravel(get_function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's own `ravel` needs an allocator, even for a row-major array, which it does not copy."""

    def find(context: Any, function: Any, signature: Any, *rest: Any, **options: Any) -> Any:
        if getattr(function, "typing_key", None) == "array.ravel":
            kind = signature.as_function().args[0]
            if kind.layout == "C":
                return lambda builder, given, loc=None: _raveled(context, builder, kind, given[0])
        return get_function(context, function, signature, *rest, **options)

    return find


def _raveled(context: Any, builder: IRBuilder, kind: types.Array, value: Value) -> Value:
    array = context.make_array(kind)(context, builder, value)
    flat = context.make_array(kind.copy(ndim=1))(context, builder)
    size = array.itemsize
    context.populate_array(flat, data=array.data, shape=[array.nitems], strides=[size], itemsize=size, meminfo=None)
    return flat._getvalue()


def _declare_counts_positive(modules: Iterable[Module]) -> None:
    """Otherwise `range(i, n, cuda.gridsize(1))` might raise for a step of zero, and every launch would wait to see."""
    for module in modules:
        blocks = [block for function in module.functions for block in function.blocks]
        for call in (x for block in blocks for x in block.instructions if isinstance(x, ir.CallInstr)):
            register = getattr(call.callee, "name", "").removeprefix("llvm.nvvm.read.ptx.sreg.")[:-2]
            if register in _COUNT_LIMITS:
                call.set_metadata("range", module.add_metadata([call.type(1), call.type(_COUNT_LIMITS[register])]))
                call._clear_string_cache()


def _uncompilable(name: str, signature: tuple[types.Type, ...], error: Exception) -> ArgumentTypeError:
    listed = ", ".join(map(str, signature))
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
    fix = ""
    if "readonly array" in text and "setitem" in text:
        fix = "An op's operands are read-only: write only to out."
    elif wrong := re.search(r"an array of \d+ axes needs \d+ indices", text):
        fix = f"Here {wrong[0]}. Give a generated kernel the shapes and the order that are listed above its source."
    elif "_ol_array_allocate" in text:
        fix = "A kernel cannot make an array, as arithmetic on whole arrays does. Compute one element at a time."
    elif re.search(r"No conversion from .* to none", text):
        fix = "A kernel returns nothing: write its result to out."
    elif re.search(r"unsupported type: nkern_|stubs\.atomic.*>>> \w+\(array\(nkern_", text, re.DOTALL):
        fix = "Use float32 for shared and local arrays, and for atomic operations."
    return ArgumentTypeError(f"Numba cannot compile {name} for ({listed}).\n{text}", fix)


def _refuse_external_calls(name: str, modules: Iterable[Module]) -> None:
    functions = [function for module in modules for function in module.functions]
    defined = {x.name for x in functions if not x.is_declaration}
    called = {x.name for x in functions if not x.name.startswith(_SUPPLIED)} - defined
    if called:
        raise UnsupportedError(
            f"{name} calls {min(called)}, which is in a library that only Numba's own launch links.",
            "Launch it as kernel[blocks, threads](...) in a Python function, and make that the op.",
        )


def _numba_type(kind: ArgumentType) -> types.Type:
    if isinstance(kind, tuple):
        return types.Tuple([*map(_numba_type, kind)])
    if isinstance(kind, Constant):
        return types.Omitted(kind.value)
    element = tables.numba_type(kind.dtype, None)
    if isinstance(kind, ArrayType):
        return types.Array(element, kind.axes, kind.layout, readonly=not kind.is_writeable)
    return element


def _entry(name: str, kernel: Any, kinds: tuple[ArgumentType, ...], signature: tuple[types.Type, ...]) -> ir.Function:
    """Its first word is the address at which a thread that raises leaves its status."""
    context = kernel.target_context
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD] * (1 + arguments.word_count(kinds))), name)
    builder = IRBuilder(entry.append_basic_block())
    words = iter(entry.args)
    address = next(words)
    values = [_argument(context, builder, kind, words) for kind in signature]
    callee = kernel.fndesc.declare_function(module)
    status, _ = kernel.fndesc.call_conv.call_function(builder, callee, types.void, signature, values)
    with builder.if_then(status.is_error):
        builder.asm(ir.FunctionType(ir.VoidType(), [_WORD, _STATUS]), _REPORT, "l,r", [address, status.code], True)
    builder.ret_void()
    nvvm.set_cuda_kernel(entry)
    return entry


def _argument(context: Any, builder: IRBuilder, kind: types.Type, words: Iterator[Value]) -> Value:
    if isinstance(kind, types.Omitted):
        return context.get_constant_null(kind)
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_argument(context, builder, item, words) for item in kind])
    if isinstance(kind, types.Complex):
        number = context.make_complex(builder, kind)
        number.real = _argument(context, builder, kind.underlying_float, words)
        number.imag = _argument(context, builder, kind.underlying_float, words)
        return number._getvalue()
    count = 1 + 2 * kind.ndim if isinstance(kind, types.Array) else 1
    return tables.argument(context, builder, kind, [next(words) for _ in range(count)], is_narrow=False)


def _bound(entry: ir.Function, code: Code, options: dict[str, Any]) -> None:
    """Limit a thread's registers. As in CUDA C++, launch bounds take precedence over a count."""
    if options["launch_bounds"] or not options["max_registers"] or code.cluster > 1:
        nvvm.set_launch_bounds(entry, options["launch_bounds"] or code.threads)
        return
    module = entry.module
    limit = module.add_metadata([entry, "maxnreg", _STATUS(options["max_registers"])])
    module.get_named_metadata("nvvm.annotations").add(limit)


def _define_reshape(module: Module) -> None:
    """Define the function that Numba's `reshape` calls for the new strides, which it has only in C++.

    This one succeeds if the array is row-major. Otherwise Numba raises.
    """
    sizes = _WORD.as_pointer()
    kind = ir.FunctionType(_STATUS, [_WORD, sizes, sizes, _WORD, sizes, sizes, _WORD, _STATUS])
    function = ir.Function(module, kind, _RESHAPE)
    function.linkage = "linkonce_odr"
    function.attributes.add("alwaysinline")
    axes, shape, strides, new_axes, new_shape, new_strides, itemsize, _ = function.args
    builder = IRBuilder(function.append_basic_block())
    stride = cgutils.alloca_once_value(builder, itemsize)
    with cgutils.for_range(builder, axes) as loop:
        axis = builder.sub(builder.sub(axes, _WORD(1)), loop.index)
        extent = builder.load(builder.gep(shape, [axis]))
        is_other = builder.icmp_signed("!=", builder.load(builder.gep(strides, [axis])), builder.load(stride))
        with builder.if_then(builder.and_(is_other, builder.icmp_signed(">", extent, _WORD(1)))):
            builder.ret(_STATUS(0))
        builder.store(builder.mul(builder.load(stride), extent), stride)
    builder.store(itemsize, stride)
    with cgutils.for_range(builder, new_axes) as loop:
        axis = builder.sub(builder.sub(new_axes, _WORD(1)), loop.index)
        builder.store(builder.load(stride), builder.gep(new_strides, [axis]))
        builder.store(builder.mul(builder.load(stride), builder.load(builder.gep(new_shape, [axis]))), stride)
    builder.ret(_STATUS(1))
