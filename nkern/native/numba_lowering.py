"""Teaches Numba to call a kernel. The code that it writes holds no address, so `cache=True` works.

It holds only a text that names the kernel and the kinds of its arguments. At its first call in a process it has Python
make a bridge of that text, and from then on it fills a frame and calls the bridge's native code: see `code.bridge`.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder
from numba import types
from numba.core import cgutils, errors, typing
from numba.core.base import BaseContext
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox
from numba.np.arrayobj import _empty_nd_impl
from numba.np.numpy_support import as_dtype, from_dtype

from nkern.infer.errors import ArgumentTypeError, Error
from nkern.native import numba_typing
from nkern.native.code.bridge import BRIDGE
from nkern.native.code.calls import FRAME
from nkern.native.numba_kinds import ArrayKind, CallKind, ConstantKind, Kind, LeafKind, NumberKind, TupleKind
from nkern.runtime import sites
from nkern.runtime.jit.fused import Fused

_WORD = ir.IntType(64)
_Argument = tuple[Kind, types.Type, ir.Value]
_Array = tuple[types.Array, cgutils.Structure]


def type_of(kernel: Fused) -> "KernelType":
    """Return the type by which compiled code calls a kernel."""
    reference, is_portable = numba_typing.reference_to(kernel)
    return KernelType(reference, kernel._static, is_portable)


class KernelType(types.Callable, types.Dummy):  # type: ignore[misc]
    """The type of one kernel. Numba stores it in its cache, so it holds only plain data."""

    def __init__(self, reference: str, static: frozenset[int | str], is_portable: bool) -> None:
        self.reference = reference
        self.static = static
        self.is_portable = is_portable
        super().__init__(f"nkern.kernel({reference})")

    def __reduce__(self) -> tuple[object, ...]:
        return sites.kernel_type, (self.reference, self.static, self.is_portable)

    def get_call_type(self, context: object, args: Sequence[types.Type], kws: Any) -> typing.Signature:
        """Return the signature of a call. Its Python signature carries the bridge's text to `_lower`."""
        kws = dict(kws)
        try:
            positional = [_kind(x, at in self.static) for at, x in enumerate(args)]
            named = {name: _kind(x, name in self.static) for name, x in kws.items()}
            call = CallKind(self.reference, positional, named)
            call = call._replace(result=numba_typing.result_kind(call))
            returned = kws["out"] if call.has_out else _type(call.result)
        except Error as error:
            # Its operands and line would be those of a made-up call.
            raise errors.TypingError(f"nkern: {error.op or 'kernel'}: {error.cause} {error.fix}") from None
        except (NotImplementedError, errors.NumbaNotImplementedError) as error:
            raise errors.TypingError(f"nkern: {error}") from None
        names = [*(f"_{at}" for at in range(len(args))), *kws]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        pysig = inspect.Signature(parameters, return_annotation=(call.to_text(), self.is_portable))
        return typing.signature(returned, *args, *kws.values()).replace(pysig=pysig)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: typing.Signature) -> type:
        """One function lowers the calls of all kernels."""
        return KernelType


register_model(KernelType)(models.OpaqueModel)
lower_constant(KernelType)(lambda context, *_: context.get_dummy_value())
unbox(KernelType)(lambda _, __, c: NativeValue(c.context.get_dummy_value()))


def _kind(given: types.Type, is_static: bool) -> Kind:
    if isinstance(given, types.Array):
        return ArrayKind(as_dtype(given.dtype).name, given.ndim, given.mutable)
    if isinstance(given, types.BaseTuple):
        return TupleKind(tuple(_kind(x, is_static) for x in given))
    if isinstance(given, types.StringLiteral | types.Omitted | types.NoneType):
        return ConstantKind(getattr(given, "literal_value", getattr(given, "value", None)))
    if isinstance(given, types.Boolean):
        return NumberKind("bool", True, getattr(given, "literal_value", False))
    if isinstance(given, types.Integer):
        # Python's integers are int64 here, and `prange`'s are uint64.
        name = "int" if is_static or given.bitwidth == 64 else as_dtype(given).name
        return NumberKind(name, is_static, getattr(given, "literal_value", 0) if is_static else 2)
    if isinstance(given, types.Float):
        return NumberKind("float32" if given == types.float32 else "float", is_static, 0.5)
    if isinstance(given, types.Optional):
        raise ArgumentTypeError(
            f"an argument is {given}.", "Call the kernel in each branch, with the value or with None."
        )
    fix = "Pass arrays, real numbers, tuples, None, and text that is written in the call."
    raise ArgumentTypeError(f"a kernel cannot take {given} in compiled code.", fix)


def _type(result: Kind) -> types.Type:
    """Numba gives a number for a 0-d result, as NumPy does."""
    if isinstance(result, TupleKind):
        return types.Tuple(list(map(_type, result.items)))
    if not isinstance(result, ArrayKind):
        return types.none
    return _array_type(result) if result.ndim else _array_type(result).dtype


def _array_type(kind: ArrayKind) -> types.Array:
    return types.Array(from_dtype(np.dtype(kind.dtype)), kind.ndim, "C")


def _leaves(
    builder: IRBuilder, kind: Kind, given: types.Type, value: ir.Value
) -> Iterator[tuple[LeafKind, types.Type, ir.Value]]:
    if isinstance(kind, TupleKind):
        for at, (item, each) in enumerate(zip(kind.items, given, strict=True)):
            yield from _leaves(builder, item, each, builder.extract_value(value, at))
    elif not isinstance(kind, ConstantKind):
        yield kind, given, value


@lower_builtin(KernelType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _lower(
    context: BaseContext, builder: IRBuilder, signature: typing.Signature, values: Sequence[ir.Value]
) -> ir.Value:
    text, is_portable = signature.pysig.return_annotation
    call = CallKind.from_text(text)
    if not is_portable:
        # This makes Numba say that it cannot cache the function.
        context.add_dynamic_addr(builder, id(text), info="a kernel that another process could not find")
    words = _argument_words(context, builder, zip(call.arguments, signature.args, values, strict=True))
    extents_at = len(FRAME) + len(words)
    addresses_at = extents_at + sum(kind.ndim for kind in call.new_arrays)
    frame = cgutils.alloca_once(builder, _WORD, addresses_at + len(call.new_arrays))
    for at, word in enumerate(words, len(FRAME)):
        builder.store(word, cgutils.gep(builder, frame, at))
    bridge = _bridge(context, builder, text)
    _call(context, builder, bridge, frame, "measure", [])
    made: list[_Array] = []
    for at, kind in enumerate(call.new_arrays, addresses_at):
        shape = [builder.load(cgutils.gep(builder, frame, extents_at + axis)) for axis in range(kind.ndim)]
        extents_at += kind.ndim
        array = _empty_nd_impl(context, builder, _array_type(kind), shape)
        builder.store(builder.ptrtoint(array.data, _WORD), cgutils.gep(builder, frame, at))
        made.append((_array_type(kind), array))
    _call(context, builder, bridge, frame, "run", made)
    if call.has_out:
        out = values[len(call.positional) + list(call.named).index("out")]
        context.nrt.incref(builder, signature.return_type, out)
        return out
    returned = [array._getvalue() if given.ndim else _number(context, builder, given, array) for given, array in made]
    if isinstance(call.result, TupleKind):
        return context.make_tuple(builder, signature.return_type, returned)
    return returned[0] if returned else context.get_dummy_value()


def _argument_words(context: BaseContext, builder: IRBuilder, arguments: Iterable[_Argument]) -> list[ir.Value]:
    """Return the key, and then the arrays' addresses and the other numbers."""
    key, others = [], []
    for argument in arguments:
        for kind, given, value in _leaves(builder, *argument):
            if isinstance(kind, ArrayKind):
                array = context.make_array(given)(context, builder, value)
                key += [*cgutils.unpack_tuple(builder, array.shape), *cgutils.unpack_tuple(builder, array.strides)]
                others.append(builder.ptrtoint(array.data, _WORD))
            elif kind.is_static:
                key.append(_number_word(context, builder, kind, given, value))
            else:
                others.append(_number_word(context, builder, kind, given, value))
    return key + others


def _number_word(
    context: BaseContext, builder: IRBuilder, kind: NumberKind, given: types.Type, value: ir.Value
) -> ir.Value:
    if given == types.uint64:
        with builder.if_then(cgutils.is_neg_int(builder, value), likely=False):
            context.call_conv.return_user_exc(builder, OverflowError, ("a kernel's integer must fit int64",))
    wide = types.float64 if kind.is_float else types.int64
    return builder.bitcast(context.cast(builder, value, given, wide), _WORD)


def _number(context: BaseContext, builder: IRBuilder, given: types.Type, array: cgutils.Structure) -> ir.Value:
    number = context.unpack_value(builder, given.dtype, array.data)
    context.nrt.decref(builder, given, array._getvalue())
    return number


def _bridge(context: BaseContext, builder: IRBuilder, text: str) -> ir.Value:
    """Return the address of this call's bridge, which Python makes the first time."""
    kept = ir.GlobalVariable(builder.module, _WORD, builder.module.get_unique_name("nkern.bridge"))
    kept.linkage = "internal"
    kept.initializer = _WORD(0)
    with builder.if_then(cgutils.is_null(builder, builder.load_atomic(kept, "acquire", 8)), likely=False):
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        module = python.import_module(context.insert_const_string(builder.module, sites.__name__))
        with builder.if_then(cgutils.is_not_null(builder, module)):
            argument = python.string_from_string(context.insert_const_string(builder.module, text))
            address = python.call_method(module, "bind", [argument])
            with builder.if_then(cgutils.is_not_null(builder, address)):
                builder.store_atomic(python.long_as_longlong(address), kept, "release", 8)
            for reference in (module, argument, address):
                python.decref(reference)
        python.gil_release(state)
        with builder.if_then(cgutils.is_null(builder, builder.load_atomic(kept, "acquire", 8))):
            context.call_conv.return_exc(builder)
    return builder.inttoptr(builder.load_atomic(kept, "acquire", 8), _WORD.as_pointer())


def _call(
    context: BaseContext, builder: IRBuilder, bridge: ir.Value, frame: ir.Value, name: str, made: Sequence[_Array]
) -> None:
    kind = ir.FunctionType(_WORD, [bridge.type, frame.type]).as_pointer()
    function = builder.inttoptr(builder.load(cgutils.gep(builder, bridge, BRIDGE.index(name))), kind)
    with builder.if_then(cgutils.is_not_null(builder, builder.call(function, [bridge, frame])), likely=False):
        for given, array in made:
            context.nrt.decref(builder, given, array._getvalue())
        context.call_conv.return_exc(builder)
