"""Compiles Numba-CUDA Python to PTX, and that to a cubin. It needs no GPU and no driver."""

import contextlib
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from nkern.backends.cuda import installation
from nkern.backends.cuda.code import WITH_WARPGROUPS, Architecture, Code

_MODULE = "nkern_kernel"

# It gives the PTX, the cubin and the assembler's log.
Writer = Callable[[Code, Architecture], tuple[str, bytes, str]]


class Compiled(NamedTuple):
    """A kernel's PTX, what the driver loads, and what a thread needs.

    Attributes:
        image: the cubin or, if the compilers do not know the GPU, the PTX, which the driver then compiles.
        local_bytes: what did not fit in the registers.
    """

    ptx: str
    image: bytes
    registers: int
    local_bytes: int


def build(code: Code, architecture: Architecture, write: Writer | None = None) -> Compiled:
    """Compile a kernel for a compute capability. It is in the code's text, unless `write` compiles it."""
    # numba-cuda asks NVRTC which architectures there are.
    for library in ("nvvm", "nvJitLink", "nvrtc"):
        installation.require_library(library)
    try:
        with _numba_cuda(architecture) as known:
            ptx, cubin, log = (write or _from_text)(code, known)
    except ImportError as error:
        raise installation.unloadable("numba-cuda", error) from None
    registers = max(map(int, re.findall(r"[Uu]sed (\d+) registers", log)))
    local_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    local_bytes += sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
    return Compiled(ptx, cubin if known == architecture else ptx.encode() + b"\0", registers, local_bytes)


@contextlib.contextmanager
def _numba_cuda(architecture: Architecture) -> Iterator[Architecture]:
    """Make numba-cuda ready to compile, and give the newest architecture that it knows and the GPU can run."""
    # numba-cuda 0.30 still overloads `row_stack`, which NumPy 2.5 has removed.
    lent = {} if "row_stack" in vars(np) else {"row_stack": lambda arrays: np.vstack(arrays)}
    vars(np).update(lent)
    try:
        from numba.cuda import cgutils, dispatcher
        from numba.cuda.cudadrv import nvrtc

        known = max(each for each in nvrtc.get_supported_ccs() if each <= architecture)
        with (
            # It would ask the driver which GPU to compile a device function for.
            mock.patch.object(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=known)),
            mock.patch.object(cgutils, "pointer_add", _pointer_add),
        ):
            yield known
    finally:
        for name in lent:
            del vars(np)[name]


def _pointer_add(builder: Any, pointer: Any, offset: Any, return_type: Any = None) -> Any:
    """Numba's own goes through an integer, after which NVVM no longer knows that an element is in global memory."""
    from llvmlite import ir

    as_bytes = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    moved = builder.gep(as_bytes, [ir.IntType(64)(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, return_type or pointer.type)


def _function(code: Code) -> Any:
    """Return the kernel in a code's text. Its asserts are left out, since the launch was chosen to satisfy them."""
    namespace: dict[str, Any] = {"__name__": _MODULE}
    exec(compile(code.text, f"<{code.name}>", "exec", optimize=1), namespace)
    return namespace[code.name].py_func


def _from_text(code: Code, architecture: Architecture) -> tuple[str, bytes, str]:
    from numba.cuda import types
    from numba.cuda.compiler import compile_cuda

    from nkern.backends.cuda import entry

    kernel = compile_cuda(_function(code), types.void, entry.argument_types(code), forceinline=True, cc=architecture)
    return whole_program(code, kernel, entry.entry_module(code, kernel), architecture)


def whole_program(
    code: Code, kernel: Any, entry: Any, architecture: Architecture, fastmath: bool = False
) -> tuple[str, bytes, str]:
    """Link what numba-cuda compiled with the module of its entry, and return the PTX, the cubin and the log.

    It takes link-time optimisation. Given PTX, nvJitLink makes relocatable code. There a division or a shuffle may call
    a function that can overwrite 50 registers, which is more than a kernel that keeps a row or a tile has to spare.
    """
    from numba.cuda.cudadrv import nvvm

    # Without `fma`, no product is fused with a sum. If it were in only one of a row's passes, they could disagree.
    options = {"fastmath": True} if fastmath else {"fma": False}
    flags = ["-lto", "-fma=1", "-ftz=1", "-prec-div=0", "-prec-sqrt=0"] if fastmath else ["-lto", "-fma=0"]
    texts = _module_texts(code, kernel, entry)
    # Instructions that later GPUs lack need a target that says so.
    suffix = "a" if architecture == WITH_WARPGROUPS and any("wgmma." in text for text in texts) else ""
    version = "{}{}".format(*architecture) + suffix
    program = bytes(nvvm.compile_ir(texts, arch=f"compute_{version}", opt=3, gen_lto=None, **options))
    ptx, _ = _by_nvjitlink(program, version, *flags, "-ptx")
    return ptx.decode().rstrip("\0"), *_by_nvjitlink(program, version, *flags)


def _module_texts(code: Code, kernel: Any, entry: Any) -> list[str]:
    """Return the IR that NVVM is given."""
    from llvmlite import ir

    from nkern.backends.cuda.intrinsics.loops import attach_hints

    kernel.library.get_function(kernel.fndesc.llvm_func_name).linkage = "linkonce_odr"
    modules = list(dict.fromkeys(kernel.library.modules))
    attach_hints(modules)
    for variable in (x for module in modules for x in module.global_values if "NumbaEnv" in x.name):
        # Nothing reads these, and so they are dropped.
        variable.linkage = "internal"
    if code.cluster > 1:
        # With its clusters' shape in its code, an ordinary launch forms them.
        for axis, extent in zip("xyz", (code.cluster, 1, 1), strict=True):
            annotation = entry.add_metadata(
                [entry.get_global(code.entry), f"cluster_dim_{axis}", ir.IntType(32)(extent)]
            )
            entry.get_named_metadata("nvvm.annotations").add(annotation)
    return [str(module) for module in (entry, *modules)]


def _by_nvjitlink(program: bytes, version: str, *flags: str) -> tuple[bytes, str]:
    """Return a program's cubin, or with "-ptx" its PTX, and the log. The program is what NVVM gives."""
    from cuda.bindings import nvjitlink

    options = [f"-arch=sm_{version}", "-Xptxas=-v", "-verbose", "-no-cache", *flags]
    size_of, read = nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin
    if "-ptx" in flags:
        size_of, read = nvjitlink.get_linked_ptx_size, nvjitlink.get_linked_ptx
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, program, len(program), _MODULE)
        nvjitlink.complete(linker)
        output, log = bytearray(size_of(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        read(linker, output)
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        reasons = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, reasons)
        error.add_note(reasons.decode(errors="replace").rstrip("\0\n"))
        raise
    finally:
        nvjitlink.destroy(linker)
    return bytes(output), log.decode(errors="replace")
