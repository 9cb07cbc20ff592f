"""Holds the state of one module on its way through the stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hlod_compiler.estimate import Step, steps_of
from hlod_compiler.frontends import Translation
from hlod_compiler.hlo.graph import Module
from hlod_compiler.hlo.parser import parse
from hlod_compiler.hlo.printer import canonicalize
from hlod_compiler.kernel_code import KernelCode
from hlod_compiler.kernels import Kernel
from hlod_compiler.kernels.planning import Fusion
from hlod_compiler.lowering.signature import Signature
from hlod_compiler.lowering.to_tfrt import Program
from hlod_compiler.lowering.verify import verify_lmhlo
from hlod_compiler.options import Limits, Options
from hlod_compiler.tunable import TunableKernel
from hlod_ir import core
from hlod_ir.core import Op
from hlod_ir.diagnostics import Diagnostic, InvalidModule, Location
from hlod_ir.parser import parse_module
from hlod_ir.verifier import verify_forms
from hlod_runtime.bundle import Peak


@dataclass
class Compilation:
    """A module and all that the stages have made of it.

    The stages fill in the fields, and change the module in place.
    """

    options: Options
    limits: Limits
    hlo: Module | None = None  # None where the source is LMHLO
    last_pass: str | None = None  # where the hlo stage is to stop early
    mlir: Op = field(default_factory=core.module)
    entry: str | None = None  # None while all functions are lowered
    signature: Signature | None = None
    peak: Peak | None = None
    configs: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # tuned ones, by their fusions' digests
    fusions: list[Fusion] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    program: Program | None = None
    tunable: list[TunableKernel] = field(default_factory=list)
    problems: tuple[dict[str, Any], ...] = ()  # all that a plan can be tuned for
    estimate: dict[str, Any] | None = None
    code: KernelCode | None = None  # None where the stages are only printed

    def steps(self) -> list[Step]:
        """Gives the entry's steps with their estimated costs, once the stage tfrt_gpu has run."""
        assert self.entry and self.program
        return steps_of(core.symbols(self.mlir)[self.entry], self.fusions, self.kernels, self.program, self.options)


def read_module(
    source: str | Translation, options: Options, limits: Limits, canonical: bool, must_run: bool
) -> Compilation:
    """Parses and verifies the source. With `must_run`, it also refuses what could be printed but never run."""
    compilation = Compilation(options, limits)
    if options.language == "hlo" or isinstance(source, Translation):
        module = _read_hlo(source, options, limits, must_run)
        if canonical:
            canonicalize(module)
        compilation.hlo = module
        return compilation
    compilation.mlir = parse_module(source.removeprefix("\ufeff"), limits.nesting)
    verify_lmhlo(compilation.mlir) if options.verify else verify_forms(compilation.mlir)
    names = list(core.symbols(compilation.mlir))
    if must_run or options.entry:
        compilation.entry = options.entry or (names[0] if len(names) == 1 else "main")
        if compilation.entry not in names:
            raise refusal(f"there is no function @{compilation.entry}; set `entry` to one of: {', '.join(names)}")
    return compilation


def _read_hlo(source: str | Translation, options: Options, limits: Limits, must_run: bool) -> Module:
    if isinstance(source, Translation):
        with source.relocating_faults():
            module = _read_hlo(source.text, options, limits, must_run)
        source.relocate(module)
        return module
    allow_elided = options.elided_constants == "parameters"
    return parse(source, limits, check_shapes=options.verify, must_run=must_run, allow_elided=allow_elided)


def refusal(message: str) -> InvalidModule:
    """Makes an error that is about the request as a whole, and no one line of it."""
    return InvalidModule([Diagnostic(Location(1, 1), message)])
