"""Lowers the gpu stage to the tfrt_gpu program, which is what runs."""

from typing import Any, NamedTuple

from hlod_compiler.lowering.to_tfrt import (
    blas,
    collectives,
    control,
    custom_calls,
    dnn,
    feeds,
    fft,
    launches,
    memory,
    rng,
    solver,
)
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering, ProgramBuilder
from hlod_ir import core
from hlod_ir.core import Op
from hlod_ir.printer import print_module
from hlod_runtime.bundle import CONSTANTS
from hlod_runtime.problems import ATTENTION_OP, CONVOLUTION_KINDS, problems_in
from hlod_targets import HOST

_LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for part in (memory, launches, feeds, rng, control, blas, solver, fft, dnn, collectives, custom_calls)
    for name, lowering in part.LOWERINGS.items()
}
_LIBRARY_CALLS = (
    "tfrt_gpu.blas.gemm",
    "tfrt_gpu.blas.gemm.batch",
    "tfrt_gpu.blas.gemm.epilogue",
    "tfrt_gpu.blas.trsm.batch",
    "tfrt_gpu.blas.scal",
    "tfrt_gpu.solver.potrf.batch",
    "tfrt_gpu.library.call",
    "tfrt_gpu.fft.execute",
    "tfrt_gpu.ccl.execute",
    "tfrt_gpu.dnn.run_convolution",
    "tfrt_gpu.dnn.run_fused_convolution",
)


class Program(NamedTuple):
    module: Op
    text: str
    files: dict[str, bytes]
    launches: int
    library_calls: int
    problems: tuple[dict[str, Any], ...]  # those of its convolutions, GEMMs and attention, each once
    lowered: dict[Op, list[Op]]  # the ops that each op of the gpu stage became

    @property
    def convolutions(self) -> tuple[dict[str, Any], ...]:
        return tuple(problem for problem in self.problems if problem["kind"] in CONVOLUTION_KINDS.values())


def to_tfrt(module: Op, target: str, entry: str | None, tf32: bool = True) -> Program:
    """Lowers the function `entry`, or all of them. Without `tf32`, no op uses it, whatever the op allows."""
    program = ProgramBuilder(module, _LOWERINGS, "o" if target == HOST else "cubin", tf32)
    for name, function in core.symbols(module).items():
        if entry in (None, name):
            _lower_function(program, name, function)
    program.faults.raise_any()
    names = [op.name for op in program.module.walk()]
    return Program(
        program.module,
        print_module(program.module),
        {CONSTANTS: bytes(program.constants)} if program.constant_offsets else {},
        launches=names.count("tfrt_gpu.function.launch") + names.count(ATTENTION_OP),
        library_calls=sum(map(names.count, _LIBRARY_CALLS)),
        problems=tuple(problems_in(program.module)),
        lowered=program.lowered,
    )


def _lower_function(program: ProgramBuilder, name: str, function: Op) -> None:
    builder = FunctionBuilder(program, function.body.arguments)
    if any(op.name == "lmhlo.rng_get_and_update_state" for op in function.walk()):
        rng.reset_rng_state(builder)
    builder.lower(function.body)
    program.define(name, builder.body, [builder.chain])
