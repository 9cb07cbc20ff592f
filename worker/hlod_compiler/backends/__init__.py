"""Compiles kernels to machine code: LLVM IR, then PTX and a cubin for a GPU, or an object for the host."""

from hlod_compiler.backends.compiled import CompiledKernel
from hlod_compiler.backends.driver import (
    compile_kernel,
    host_features,
    host_kernel,
    llvm_ir,
    ptx,
    start_assembling,
    versions,
    warm_up,
)

__all__ = [
    "CompiledKernel",
    "compile_kernel",
    "host_features",
    "host_kernel",
    "llvm_ir",
    "ptx",
    "start_assembling",
    "versions",
    "warm_up",
]
