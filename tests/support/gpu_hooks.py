"""Replaces functions of CuPy's Cython modules, for callers in C as well as in Python.

A Cython module lists the addresses of its functions in `__pyx_capi__`, and others read that table as they are imported.
A ctypes callback there would swallow exceptions, so each entry is a few lines of LLVM IR that call the replacement.
"""

import ctypes
import inspect
import re

import llvmlite.binding as llvm
from llvmlite import ir

_OBJECT, _INT, _WORD = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
# For each C type, its LLVM type and its code for PyObject_CallFunction.
_TYPES = {
    "int": (_INT, "i"),
    "unsigned int": (_INT, "I"),
    "intptr_t": (_WORD, "n"),
    "size_t": (_WORD, "K"),
    "object": (_OBJECT, "O"),
}
# What a function returns to tell Cython to look for an exception.
_FAILURES = {"int": -1, "intptr_t": 0}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

# Each replacement, and what it replaced.
originals = {}
# The machine code, and the strings and objects that it refers to, must never be freed: CuPy calls it as Python exits.
_kept = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


def replace(owner, functions):
    """Replace a module's functions of the same names, for callers in Python."""
    for function in functions:
        if hasattr(owner, function.__name__):
            originals[function] = getattr(owner, function.__name__)
        setattr(owner, function.__name__, function)


def replace_in_c(owner, functions):
    """Replace them for every caller. Those in C must not have been imported yet."""
    replace(owner, functions)
    table = owner.__pyx_capi__
    module = ir.Module()
    for function in functions:
        signature = ctypes.string_at(_capsule_name(table[function.__name__])).decode()
        _write_caller(module, function, signature)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    _kept.append(engine)
    for function in functions:
        old = table[function.__name__]
        address = engine.get_function_address(f"hook_{function.__name__}")
        table[function.__name__] = _new_capsule(address, _capsule_name(old), None)
        _kept.append(old)


def _parsed(signature):
    """Return the C types of a function's result and of its required parameters."""
    result, parameters = re.fullmatch(r"(.*)\((.*)\)", signature).groups()
    required = parameters.partition("int __pyx_skip_dispatch")[0].split(",")
    names = [name.strip() for name in [result, *required] if name.strip() not in ("", "void")]
    result, *parameters = ["object" if name.endswith("*") else name for name in names]
    return result, parameters


def _write_caller(module, function, signature):
    result, parameters = _parsed(signature)
    inspect.signature(function).bind(*parameters)
    kind = ir.FunctionType(_TYPES[result][0], [_TYPES[name][0] for name in parameters])
    caller = ir.Function(module, kind, f"hook_{function.__name__}")
    builder = ir.IRBuilder(caller.append_basic_block())

    def pointer(address):
        return builder.inttoptr(_WORD(address), _OBJECT)

    def python(name, returned, arguments, fixed=None):
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        kind = ir.FunctionType(returned, [x.type for x in arguments[:fixed]], var_arg=fixed is not None)
        return builder.call(builder.inttoptr(_WORD(address), kind.as_pointer()), arguments)

    codes = ctypes.create_string_buffer(f"({''.join(_TYPES[name][1] for name in parameters)})".encode())
    _kept.extend([function, codes])
    arguments = [pointer(id(function)), pointer(ctypes.addressof(codes)), *caller.args]
    value = python("PyObject_CallFunction", _OBJECT, arguments, fixed=2)
    if result == "object":
        builder.ret(value)
        return
    with builder.if_then(builder.icmp_unsigned("==", value, _OBJECT(None))):
        builder.ret(kind.return_type(_FAILURES[result]))
    number = python("PyLong_AsSsize_t", _WORD, [value])
    python("Py_DecRef", ir.VoidType(), [value])
    builder.ret(builder.trunc(number, kind.return_type))
