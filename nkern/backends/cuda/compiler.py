"""Turns a kernel's description into PTX with numba-cuda, and that into a cubin. It needs no GPU and no driver."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value

from nkern.backends.cuda import installation, rows, scatter
from nkern.backends.cuda.bodies import ENTRY, Body, Code, Scatter
from nkern.backends.cuda.intrinsics import Emitter
from nkern.backends.llvm.flow import Variable
from nkern.backends.llvm.vectors import Vec, select
from nkern.infer import dtypes
from nkern.infer.errors import SetupError


def build(code: Code, architecture: tuple[int, int]) -> tuple[str, bytes, int]:
    """Return a kernel's PTX and cubin for a compute capability, and the bytes of registers that it spills."""
    # numba-cuda asks NVRTC which architectures there are.
    for library in ("nvvm", "nvJitLink", "nvrtc"):
        installation.require_library(library)
    try:
        ptx = _ptx(code, architecture)
        cubin, log = _assembled(ptx, architecture)
    except ImportError as error:
        raise installation.unloadable("numba-cuda", error) from None
    spills = re.findall(r"(\d+) bytes spill stores", log)
    return ptx, cubin, sum(map(int, spills))


def _ptx(code: Code, architecture: tuple[int, int]) -> str:
    # numba-cuda 0.30 still overloads this function, which NumPy 2.5 has removed.
    lent = "row_stack" not in vars(np)
    if lent:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        from numba import cuda, types
        from numba.cuda.extending import intrinsic

        def generate(context: Any, builder: IRBuilder, signature: object, arguments: Sequence[Value]) -> Value:
            e = Emitter(builder.module, code.parameters)
            _write(e, code)
            e.builder.ret_void()
            builder.call(e.function, [builder.extract_value(arguments[0], at) for at in range(code.parameters)])
            return context.get_dummy_value()

        body = intrinsic(lambda typing, parameters: (types.void(parameters), generate))

        def kernel(parameters: tuple[int, ...]) -> None:
            body(parameters)

        # A tuple is passed as that many separate parameters.
        signature = (types.UniTuple(types.int64, code.parameters),)
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=architecture, launch_bounds=code.threads)
    finally:
        if lent:
            del vars(np)["row_stack"]
    (name,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return str(ptx.replace(name, ENTRY))


def _write(e: Emitter, code: Code) -> None:
    if not code.is_tabled:
        _write_body(e, code.bodies[0], iter(e.parameters), e.block, e.blocks, code.threads)
        return
    table, count = e.parameters

    def entry(index: Vec) -> Vec:
        return e.load(table + index * 8, dtypes.int64)[0]

    low, high = Variable(e.int(0)), Variable(count)
    with e.repeat(lambda: low.value + 1 < high.value):
        middle = (low.value + high.value) >> 1
        is_later = entry(middle * 4) <= e.block
        low.value, high.value = select(is_later, middle, low.value), select(is_later, high.value, middle)
    first, blocks, which, start = (entry(low.value * 4 + field) for field in range(4))
    for index, body in enumerate(code.bodies):
        with e.when(which.equals(index)):
            _write_body(e, body, (entry(start + at) for at in itertools.count()), e.block - first, blocks, code.threads)


def _write_body(e: Emitter, body: Body, parameters: Iterator[Vec], block: Vec, blocks: Vec, threads: int) -> None:
    if isinstance(body, Scatter):
        scatter.write(e, body, parameters)
    else:
        rows.Writer(e, body, parameters, block, blocks, threads).write()


def _assembled(ptx: str, architecture: tuple[int, int]) -> tuple[bytes, str]:
    from cuda.bindings import nvjitlink

    name = "sm_{}{}".format(*architecture)
    options = [f"-arch={name}", "-Xptxas=-v", "-verbose", "-no-cache"]
    source = ptx.encode()
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError:
        version = "{}.{}".format(*nvjitlink.version())
        raise SetupError(
            f"the GPU is {name}, which CUDA {version}'s compilers do not know: pip install a newer nvidia-nvjitlink "
            '(nvidia-nvjitlink-cu12 for CUDA 12) that the driver supports, or use "cpu".'
        ) from None
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), ENTRY)
        nvjitlink.complete(linker)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), log.decode(errors="replace")
