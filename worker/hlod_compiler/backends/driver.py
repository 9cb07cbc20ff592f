"""Takes kernels through the stages of their target."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from hlod_compiler.backends import cubin, libdevice, machine, nvptx, toolkit, x86
from hlod_compiler.backends.compiled import CompiledKernel
from hlod_ir import core
from hlod_ir.core import Op, Region
from hlod_runtime.bundle import KernelInfo
from hlod_targets import DEFAULT_GPU, HOST, TARGETS, Target, UnsupportedCpu

_MOST_ASSEMBLERS = 4  # LLVM, which runs on one thread, cannot feed more


def llvm_ir(kernel: Op, target: Target) -> str:
    if target.is_host and not (cpu := x86.this_cpu()).is_x86:
        raise UnsupportedCpu(f"the target `host` needs an x86-64 CPU, and this one is {cpu.level}")
    return (x86.X86Translator(kernel, x86.this_cpu()) if target.is_host else nvptx.NvptxTranslator(kernel)).module()


def ptx(llvm_text: str, target: Target) -> str:
    return nvptx.compile_ptx(llvm_text, target.architecture)


def start_assembling(name: str, llvm_text: str, assembly: str, target: Target) -> Future[CompiledKernel]:
    return _assemblers().submit(_gpu_kernel, name, llvm_text, assembly, target.architecture)


def host_kernel(name: str, llvm_text: str) -> CompiledKernel:
    return CompiledKernel(KernelInfo(name), {f"kernels/{name}.o": x86.compile_object(llvm_text, x86.this_cpu())})


def compile_kernel(kernel: Op, target: Target) -> CompiledKernel:
    """Takes one kernel through all the stages of its target."""
    name, text = kernel.attrs["sym_name"], llvm_ir(kernel, target)
    return (
        host_kernel(name, text) if target.is_host else _gpu_kernel(name, text, ptx(text, target), target.architecture)
    )


@cache
def versions(target: str) -> dict[str, str]:
    """Returns the versions of everything outside this package that the machine code depends on."""
    if target == HOST:
        return {"llvm": machine.LLVM_VERSION, "cpu": " ".join((x86.this_cpu().level, *host_features()))}
    return {"llvm": machine.LLVM_VERSION, "ptxas": toolkit.version()}


def host_features() -> tuple[str, ...]:
    return x86.this_cpu().features


@cache
def warm_up() -> None:
    """Pays the costs that a process has once."""
    empty = core.function("warm_up", Region(), op_name="gpu.func")
    empty.attrs |= {"blocks": 1, "threads": 1}
    libdevice.prepare_common_functions()
    for target in (HOST, DEFAULT_GPU) if x86.this_cpu().is_x86 else (DEFAULT_GPU,):
        compile_kernel(empty, TARGETS[target])


def _gpu_kernel(name: str, text: str, assembly: str, target: str) -> CompiledKernel:
    image, info = cubin.assemble(name, assembly, target)
    info = replace(info, shared_bytes=info.shared_bytes + nvptx.dynamic_shared_bytes(text))
    files = {"cubin": image, "ptx": assembly.encode(), "ll": text.encode()}
    return CompiledKernel(info, {f"kernels/{name}.{suffix}": data for suffix, data in files.items()})


@cache
def _assemblers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_ASSEMBLERS, len(os.sched_getaffinity(0))), "hlod-ptxas")
