"""The stages, in their order. Each consumes what the one before it made, and can print what it made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from hlod_compiler import backends
from hlod_compiler.hlo.graph import Module
from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.printer import canonicalize, print_hlo
from hlod_compiler.kernels import Kernel, add_gpu_module, launch_kernels
from hlod_compiler.lowering.memory.peak import peak_of
from hlod_compiler.lowering.memory.plan import plan_memory
from hlod_compiler.lowering.signature import Signature, read_signature
from hlod_compiler.lowering.to_lmhlo import to_lmhlo
from hlod_compiler.lowering.to_tfrt import Program, to_tfrt
from hlod_compiler.lowering.verify import verify_lmhlo
from hlod_compiler.options import HOST, Limits, Options
from hlod_compiler.passes.order import run_passes
from hlod_ir import core
from hlod_ir.core import Op
from hlod_ir.diagnostics import Diagnostic, InvalidModule, Location
from hlod_ir.parser import parse_module
from hlod_ir.printer import print_module
from hlod_ir.verifier import verify_forms
from hlod_runtime.bundle import Peak


@dataclass
class Work:
    """A module on its way. The stages fill in the fields, and change the module in place."""

    options: Options
    limits: Limits
    hlo: Module | None = None
    mlir: Op = field(default_factory=core.module)
    entry: str | None = None  # None while all functions are lowered
    signature: Signature | None = None
    kernels: list[Kernel] = field(default_factory=list)
    program: Program | None = None
    peak: Peak | None = None  # None for LMHLO that a user wrote


def read_module(source: str, options: Options, limits: Limits, canonical: bool, must_run: bool) -> Work:
    work = Work(options, limits)
    if options.language == "hlo":
        allow_elided = options.elided_constants == "parameters"
        work.hlo = parse(source, limits, check_shapes=options.verify, must_run=must_run, allow_elided=allow_elided)
        if canonical:
            canonicalize(work.hlo)
        return work
    work.mlir = parse_module(source.removeprefix("\ufeff"), limits.nesting)
    verify_lmhlo(work.mlir) if options.verify else verify_forms(work.mlir)
    names = list(core.symbols(work.mlir))
    if must_run or options.entry:
        work.entry = options.entry or (names[0] if len(names) == 1 else "main")
        if work.entry not in names:
            raise _refusal(f"there is no function @{work.entry}; set `entry` to one of: {', '.join(names)}")
    return work


def _optimize(work: Work) -> None:
    if work.hlo:
        run_passes(work.hlo, work.options, work.limits)


def _show_hlo(work: Work) -> str:
    if not work.hlo:
        raise _refusal("LMHLO comes after the stage hlo; ask for lmhlo or a later stage")
    return print_hlo(work.hlo)


def _assign_buffers(work: Work) -> None:
    if work.hlo:
        plan = plan_memory(work.hlo, reduce_parameters_in_place=not work.options.optimize)
        work.mlir, work.peak = to_lmhlo(work.hlo, plan), peak_of(plan)
        (work.entry,) = core.symbols(work.mlir)
        if work.options.verify:
            verify_lmhlo(work.mlir)
    if work.entry:
        work.signature = read_signature(core.symbols(work.mlir)[work.entry])


def _plan_kernels(work: Work) -> None:
    functions = [function for name, function in core.symbols(work.mlir).items() if work.entry in (None, name)]
    launched = (kernel for function in functions for kernel in launch_kernels(function, work.options.target))
    work.kernels = list({kernel.name: kernel for kernel in launched}.values())


def _show_gpu(work: Work) -> str:
    add_gpu_module(work.mlir, work.kernels)
    return print_module(work.mlir)


def _show_llvm(work: Work) -> str:
    return "\n".join(backends.llvm_ir(kernel.function(), work.options.target) for kernel in work.kernels)


def _show_ptx(work: Work) -> str:
    if work.options.target == HOST:
        raise _refusal("the host has no PTX; ask for the stage llvm, or for a target such as sm_90")
    return "\n".join(backends.ptx(kernel.function(), work.options.target) for kernel in work.kernels)


def _write_program(work: Work) -> None:
    work.program = to_tfrt(work.mlir, work.options.target, work.entry, tf32=work.options.precision != "highest")


class Stage(NamedTuple):
    run: Callable[[Work], None]
    show: Callable[[Work], str]


# Kernels go through llvm and ptx one by one, and only those that no cache has: see kernel_cache.py.
STAGES = {
    "hlo": Stage(_optimize, _show_hlo),
    "lmhlo": Stage(_assign_buffers, lambda work: print_module(work.mlir)),
    "gpu": Stage(_plan_kernels, _show_gpu),
    "llvm": Stage(lambda _: None, _show_llvm),
    "ptx": Stage(lambda _: None, _show_ptx),
    "tfrt_gpu": Stage(_write_program, lambda work: print_module(work.program.module) if work.program else ""),
}


def _refusal(message: str) -> InvalidModule:
    return InvalidModule([Diagnostic(Location(1, 1), message)])
