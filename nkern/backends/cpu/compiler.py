"""Turns LLVM IR into object code with Numba's ahead-of-time pipeline. Only a cache miss imports this module."""

import functools
from typing import Any

import llvmlite.binding as llvm
from llvmlite.ir import Module
from numba.core.codegen import AOTCodeLibrary, AOTCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from nkern.backends.cpu.target import Target


class _Codegen(AOTCPUCodegen):  # type: ignore[misc]
    def __init__(self, target: Target) -> None:
        self._features = target.features
        super().__init__("nkern", target.cpu)

    def _customize_tm_features(self) -> str:
        return self._features

    def _pass_builder(self, **options: Any) -> llvm.PassBuilder:
        # The vectors are explicit and the loops unrolled by hand, so more would only take longer.
        tuning = llvm.create_pipeline_tuning_options(speed_level=min(options.get("opt", 1), 1))
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        return llvm.create_pass_builder(self._tm, tuning)


_codegen = functools.cache(_Codegen)


def compile_module(module: Module, target: Target) -> bytes:
    with global_compiler_lock:
        return bytes(_library(module, target).emit_native_object())


def assembly(module: Module, target: Target) -> str:
    """Return the text of that object file's code."""
    with global_compiler_lock:
        library = _library(module, target)
        library.finalize()
        return str(library.get_asm_str())


def _library(module: Module, target: Target) -> AOTCodeLibrary:
    library = _codegen(target).create_library(module.name)
    library.add_ir_module(module)
    return library
