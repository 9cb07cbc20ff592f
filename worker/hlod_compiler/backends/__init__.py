"""Compiles kernels to machine code: LLVM IR, then PTX and a cubin for a GPU, or an object for the host."""

from hlod_compiler.backends.code_generator import CodeGenerator
from hlod_compiler.backends.compiled import CompiledKernel
from hlod_compiler.backends.driver import (
    compile_kernel,
    host_features,
    llvm_ir,
    ptx,
    versions,
    warm_up,
)

__all__ = [
    "CodeGenerator",
    "CompiledKernel",
    "compile_kernel",
    "host_features",
    "llvm_ir",
    "ptx",
    "versions",
    "warm_up",
]
