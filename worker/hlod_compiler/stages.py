"""Lists the compiler's stages in their order. Each consumes what an earlier one made, and can print what it made."""

from collections.abc import Callable
from typing import NamedTuple

from hlod_compiler import backends
from hlod_compiler.compilation import Compilation, refusal
from hlod_compiler.estimate import summarize
from hlod_compiler.fused_graph import number_instructions, print_graph
from hlod_compiler.hlo.printer import print_hlo
from hlod_compiler.kernels import add_gpu_module, launch_kernels
from hlod_compiler.lowering.memory.double_buffering import plan_with_double_buffers
from hlod_compiler.lowering.memory.peak import peak_of
from hlod_compiler.lowering.memory.plan import plan_memory
from hlod_compiler.lowering.signature import read_signature
from hlod_compiler.lowering.to_lmhlo import to_lmhlo
from hlod_compiler.lowering.to_tfrt import to_tfrt
from hlod_compiler.lowering.uninitialized import zero_uninitialized
from hlod_compiler.lowering.verify import verify_calls, verify_lmhlo
from hlod_compiler.lowering.verify.races import refuse_races
from hlod_compiler.passes.order import run_passes
from hlod_compiler.tunable import tunable_kernels
from hlod_ir import core
from hlod_ir.printer import print_module
from hlod_targets import DEFAULT_GPU


def _optimize(compilation: Compilation) -> None:
    if compilation.hlo:
        run_passes(compilation.hlo, compilation.options, compilation.limits, compilation.last_pass)


def _show_hlo(compilation: Compilation) -> str:
    if not compilation.hlo:
        raise refusal("LMHLO comes after the stage hlo; ask for lmhlo or a later stage")
    return print_hlo(compilation.hlo)


def _assign_buffers(compilation: Compilation) -> None:
    if compilation.hlo:
        if compilation.options.optimize:
            plan = plan_with_double_buffers(compilation.hlo)
        else:
            plan = plan_memory(compilation.hlo, reduce_parameters_in_place=True)
        compilation.mlir = to_lmhlo(compilation.hlo, plan, with_repeats=not compilation.prints_lmhlo)
        (compilation.entry,), compilation.peak = core.symbols(compilation.mlir), peak_of(plan)
        if compilation.options.verify_passes:  # what we print must pass as a user's LMHLO too
            verify_lmhlo(printed := to_lmhlo(compilation.hlo, plan))
            refuse_races(printed)
        if compilation.options.verify:
            verify_calls(compilation.mlir)
    if compilation.entry:
        compilation.signature = read_signature(core.symbols(compilation.mlir)[compilation.entry])


def _plan_kernels(compilation: Compilation) -> None:
    functions = [
        function for name, function in core.symbols(compilation.mlir).items() if compilation.entry in (None, name)
    ]
    for function in functions if compilation.options.verify and not compilation.hlo else ():
        refuse_races(function)
        zero_uninitialized(function)
    compilation.fusions, compilation.kernels = launch_kernels(
        functions, compilation.options.machine, compilation.configs
    )


def _trace_kernels(compilation: Compilation) -> None:
    if not compilation.hlo:
        raise refusal("the graph is that of the stage hlo, and LMHLO comes after it; ask for lmhlo or a later stage")
    number_instructions(compilation.hlo)
    _assign_buffers(compilation)
    launch_kernels(core.symbols(compilation.mlir).values(), compilation.options.machine, compilation.configs)


def _show_graph(compilation: Compilation) -> str:
    assert compilation.hlo
    return print_graph(compilation.hlo, compilation.mlir)


def _show_gpu(compilation: Compilation) -> str:
    add_gpu_module(compilation.mlir, [kernel.function() for kernel in compilation.kernels])
    return print_module(compilation.mlir)


def _start_machine_code(compilation: Compilation) -> None:
    if compilation.code:
        compilation.code.start(compilation.kernels)


def _wait_for_llvm(compilation: Compilation) -> None:
    if compilation.code:
        compilation.code.wait_for_llvm()


def _finish_machine_code(compilation: Compilation) -> None:
    if compilation.code:
        compilation.code.finish()


def _llvm_ir(compilation: Compilation) -> list[str]:
    return [backends.llvm_ir(kernel.function(), compilation.options.machine) for kernel in compilation.kernels]


def _show_ptx(compilation: Compilation) -> str:
    if compilation.options.machine.is_host:
        raise refusal(f"the host has no PTX; ask for the stage llvm, or for a target such as {DEFAULT_GPU}")
    return "\n".join(backends.ptx(text, compilation.options.machine) for text in _llvm_ir(compilation))


def _write_program(compilation: Compilation) -> None:
    compilation.program = to_tfrt(
        compilation.mlir, compilation.options.target, compilation.entry, tf32=compilation.options.precision != "highest"
    )


def _show_program(compilation: Compilation) -> str:
    assert compilation.program
    return compilation.program.text


def _estimate(compilation: Compilation) -> None:
    assert compilation.program
    compilation.tunable = tunable_kernels(compilation.fusions)
    compilation.problems = (*compilation.program.problems, *(kernel.problem for kernel in compilation.tunable))
    compilation.estimate = summarize(compilation.steps(), compilation.program.module, compilation.problems)


class Stage(NamedTuple):
    source: str | None  # the stage whose output it consumes
    run: Callable[[Compilation], None]
    show: Callable[[Compilation], str] | None = None  # None for one that has no text
    makes: str = ""  # `gpu` or `host`, where only that kind of target has the stage
    is_built: bool = True  # False for one that is only shown, and is no step towards a bundle


STAGES = {
    "hlo": Stage(None, _optimize, _show_hlo),
    "graph": Stage("hlo", _trace_kernels, _show_graph, is_built=False),
    "lmhlo": Stage("hlo", _assign_buffers, lambda compilation: print_module(compilation.mlir)),
    "gpu": Stage("lmhlo", _plan_kernels, _show_gpu),
    "llvm": Stage("gpu", _start_machine_code, lambda compilation: "\n".join(_llvm_ir(compilation))),
    # These two run while LLVM and ptxas work, and the rest wait for those.
    "tfrt_gpu": Stage("gpu", _write_program, _show_program),
    "estimate": Stage("tfrt_gpu", _estimate),
    "ptx": Stage("llvm", _wait_for_llvm, _show_ptx, makes="gpu"),
    "cubin": Stage("ptx", _finish_machine_code, makes="gpu"),
    "object": Stage("llvm", _finish_machine_code, makes="host"),
}


def stages_for(compilation: Compilation, last: str | None = None) -> dict[str, Stage]:
    """Returns the target's stages, in their order.

    With `last`, it returns only that stage and those that lead to it.
    """
    wanted = [last]
    while wanted[-1]:
        wanted.append(STAGES[wanted[-1]].source)
    kind = "host" if compilation.options.machine.is_host else "gpu"
    stages = {name: stage for name, stage in STAGES.items() if stage.makes in ("", kind)}
    return {name: stage for name, stage in stages.items() if (name in wanted if last else stage.is_built)}
