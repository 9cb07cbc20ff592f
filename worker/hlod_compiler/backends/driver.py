"""Takes kernels through the stages of their target."""

from functools import cache

from hlod_compiler.backends import libdevice, machine, nvptx, toolkit, x86
from hlod_compiler.backends.code_generator import CodeGenerator
from hlod_compiler.backends.compiled import CompiledKernel
from hlod_ir import core
from hlod_ir.core import Op, Region
from hlod_targets import DEFAULT_GPU, HOST, TARGETS, Target, UnsupportedCpu


def llvm_ir(kernel: Op, target: Target) -> str:
    if target.is_host and not (cpu := x86.this_cpu()).is_x86:
        raise UnsupportedCpu(f"the target `host` needs an x86-64 CPU, and this one is {cpu.level}")
    return (x86.X86Translator(kernel, x86.this_cpu()) if target.is_host else nvptx.NvptxTranslator(kernel)).module()


def ptx(llvm_text: str, target: Target) -> str:
    return nvptx.compile_ptx(llvm_text, target.architecture)


def compile_kernel(kernel: Op, target: Target) -> CompiledKernel:
    """Takes one kernel through all the stages of its target."""
    with CodeGenerator(target) as generator:
        generator.add(kernel.attrs["sym_name"], llvm_ir(kernel, target))
        generator.close_batch()
        return generator.kernels()[0]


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
    """Pays the costs that a process has once. It leaves no thread behind, so the process may then fork."""
    empty = core.function("warm_up", Region(), op_name="gpu.func")
    empty.attrs |= {"blocks": 1, "threads": 1}
    libdevice.prepare_common_functions()
    for target in (HOST, DEFAULT_GPU) if x86.this_cpu().is_x86 else (DEFAULT_GPU,):
        compile_kernel(empty, TARGETS[target])
