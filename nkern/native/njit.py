"""Teaches Numba to call a kernel. The code that it writes holds no address, so `cache=True` works.

It holds only a text that names the kernel and the kinds of its arguments. At its first call in a process it has Python
make a site of that text, and from then on it fills a frame and calls the site's native code: see `cpu.calling`.
"""

import contextlib
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors, serialize, typing
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox
from numba.np.arrayobj import _empty_nd_impl
from numba.np.numpy_support import as_dtype, from_dtype

from nkern.backends.cpu.calling import SITE
from nkern.backends.cpu.entries import FRAME
from nkern.infer.errors import ArgumentTypeError, Error

FORMAT = "nkern-site/1"
_WORD = ir.IntType(64)

# What is told of an argument or a result: ["array", dtype, axes, is writable], ["number", type, is static, example],
# ["constant", value], or ["tuple", items].
Kind = list[Any]
# Takes a kernel's reference, and the kinds of the positional and named arguments. Gives the kind of the result.
Typer = Callable[[str, list[Kind], dict[str, Kind]], Kind]


class KernelType(types.Callable, types.Dummy):  # type: ignore[misc]
    """The type of one kernel. `binder` is the module whose `bind` makes a site, and `static` as `jit` has it."""

    def __init__(self, reference: str, static: frozenset[int | str], typer: Typer, is_portable: bool) -> None:
        self.reference, self.static, self.typer, self.is_portable = reference, static, typer, is_portable
        super().__init__(f"nkern.kernel({reference})")

    def get_call_type(self, context: Any, args: Sequence[Any], kws: Any) -> Any:
        """Return the signature of a call. Its Python signature carries the site's text to `_lower`."""
        kws = dict(kws)
        try:
            positional = [_kind(x, at in self.static) for at, x in enumerate(args)]
            named = {name: _kind(x, name in self.static) for name, x in kws.items()}
            result = self.typer(self.reference, positional, named)
            has_out = named.get("out", ["constant"])[0] != "constant"
            returned = kws["out"] if has_out else _type(result)
        except Error as error:
            # Its operands and line would be those of a made-up call.
            raise errors.TypingError(f"nkern: {error.op or 'kernel'}: {error.cause} {error.fix}") from None
        except (NotImplementedError, errors.NumbaNotImplementedError) as error:
            raise errors.TypingError(f"nkern: {error}") from None
        text = json.dumps([FORMAT, self.reference, positional, named, result])
        names = [*(f"_{at}" for at in range(len(args))), *kws]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        pysig = inspect.Signature(parameters, return_annotation=(text, self.typer.__module__, self.is_portable))
        return typing.signature(returned, *args, *kws.values()).replace(pysig=pysig)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        """It has no list of signatures."""
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        """One function lowers the calls of all kernels."""
        return KernelType


register_model(KernelType)(models.OpaqueModel)
lower_constant(KernelType)(lambda context, *_: context.get_dummy_value())
unbox(KernelType)(lambda _, __, c: NativeValue(c.context.get_dummy_value()))


def digest(function: Any) -> str | None:
    """Return a hash of a function and all that it closes over, as Numba's cache takes it, if it can."""
    with contextlib.suppress(Exception):
        return hashlib.sha256(serialize.dumps(function)).hexdigest()[:32]
    return None


def _kind(given: Any, is_static: bool) -> Kind:
    if isinstance(given, types.Array):
        return ["array", as_dtype(given.dtype).name, given.ndim, given.mutable]
    if isinstance(given, types.BaseTuple):
        return ["tuple", [_kind(x, is_static) for x in given]]
    if isinstance(given, types.StringLiteral | types.Omitted | types.NoneType):
        return ["constant", getattr(given, "literal_value", getattr(given, "value", None))]
    if isinstance(given, types.Boolean):
        return ["number", "bool", True, getattr(given, "literal_value", False)]
    if isinstance(given, types.Integer):
        # Python's integers are int64 here, and `prange`'s are uint64.
        name = "int" if is_static or given.bitwidth == 64 else as_dtype(given).name
        return ["number", name, is_static, getattr(given, "literal_value", 0) if is_static else 2]
    if isinstance(given, types.Float):
        return ["number", "float32" if given == types.float32 else "float", is_static, 0.5]
    if isinstance(given, types.Optional):
        raise ArgumentTypeError(
            f"an argument is {given}.", "Call the kernel in each branch, with the value or with None."
        )
    fix = "Pass arrays, real numbers, tuples, None, and text that is written in the call."
    raise ArgumentTypeError(f"a kernel cannot take {given} in compiled code.", fix)


def _type(result: Kind) -> Any:
    if result[0] != "array":
        return types.Tuple(list(map(_type, result[1]))) if result[0] == "tuple" else types.none
    dtype = from_dtype(np.dtype(result[1]))
    return types.Array(dtype, result[2], "C") if result[2] else dtype


def _leaves(builder: Any, kind: Kind, given: Any, value: Any) -> Iterator[tuple[Kind, Any, Any]]:
    if kind[0] == "tuple":
        for at, (item, each) in enumerate(zip(kind[1], given, strict=True)):
            yield from _leaves(builder, item, each, builder.extract_value(value, at))
    elif kind[0] != "constant":
        yield kind, given, value


@lower_builtin(KernelType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    text, binder, is_portable = signature.pysig.return_annotation
    _, _, positional, named, result = json.loads(text)
    if not is_portable:
        # This makes Numba say that it cannot cache the function.
        context.add_dynamic_addr(builder, id(text), info="a kernel that another process could not find")
    key, words = [], []
    for argument in zip([*positional, *named.values()], signature.args, values, strict=True):
        for kind, given, value in _leaves(builder, *argument):
            if kind[0] == "array":
                array = context.make_array(given)(context, builder, value)
                key += [*cgutils.unpack_tuple(builder, array.shape), *cgutils.unpack_tuple(builder, array.strides)]
                words.append(builder.ptrtoint(array.data, _WORD))
            else:
                if given == types.uint64:
                    with builder.if_then(cgutils.is_neg_int(builder, value), likely=False):
                        context.call_conv.return_user_exc(
                            builder, OverflowError, ("a kernel's integer must fit int64",)
                        )
                wide = types.float64 if kind[1].startswith("float") else types.int64
                (key if kind[2] else words).append(builder.bitcast(context.cast(builder, value, given, wide), _WORD))
    has_out = named.get("out", ["constant"])[0] != "constant"
    results = [] if has_out else result[1] if result[0] == "tuple" else [result] * (result[0] == "array")
    extents_at = len(FRAME) + len(key) + len(words)
    addresses_at = extents_at + sum(kind[2] for kind in results)
    frame = cgutils.alloca_once(builder, _WORD, addresses_at + len(results))
    for at, word in enumerate([*key, *words], len(FRAME)):
        builder.store(word, cgutils.gep(builder, frame, at))
    call = functools.partial(_call, context, builder, _site(context, builder, text, binder), frame)
    call("measure", [])
    made: list[tuple[Any, Any]] = []
    for at, kind in enumerate(results, addresses_at):
        given = types.Array(from_dtype(np.dtype(kind[1])), kind[2], "C")
        shape = [builder.load(cgutils.gep(builder, frame, extents_at + axis)) for axis in range(kind[2])]
        array, extents_at = _empty_nd_impl(context, builder, given, shape), extents_at + kind[2]
        builder.store(builder.ptrtoint(array.data, _WORD), cgutils.gep(builder, frame, at))
        made.append((given, array))
    call("run", made)
    if has_out:
        out = values[len(positional) + list(named).index("out")]
        context.nrt.incref(builder, signature.return_type, out)
        return out
    returned = [array._getvalue() if given.ndim else _number(context, builder, given, array) for given, array in made]
    if result[0] == "tuple":
        return context.make_tuple(builder, signature.return_type, returned)
    return returned[0] if returned else context.get_dummy_value()


def _number(context: Any, builder: Any, given: Any, array: Any) -> Any:
    number = context.unpack_value(builder, given.dtype, array.data)
    context.nrt.decref(builder, given, array._getvalue())
    return number


def _site(context: Any, builder: Any, text: str, binder: str) -> Any:
    """Return the address of this call's site, which Python makes the first time."""
    kept = ir.GlobalVariable(builder.module, _WORD, builder.module.get_unique_name("nkern.site"))
    kept.linkage, kept.initializer = "internal", _WORD(0)
    with builder.if_then(cgutils.is_null(builder, builder.load_atomic(kept, "acquire", 8)), likely=False):
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        module = python.import_module(context.insert_const_string(builder.module, binder))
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


def _call(context: Any, builder: Any, site: Any, frame: Any, name: str, made: Sequence[tuple[Any, Any]]) -> None:
    kind = ir.FunctionType(_WORD, [site.type, frame.type]).as_pointer()
    function = builder.inttoptr(builder.load(cgutils.gep(builder, site, SITE.index(name))), kind)
    with builder.if_then(cgutils.is_not_null(builder, builder.call(function, [site, frame])), likely=False):
        for given, array in made:
            context.nrt.decref(builder, given, array._getvalue())
        context.call_conv.return_exc(builder)
