"""Products, solves, factorisations and transforms."""

from hlod_compiler.hlo.backend_config import flag
from hlod_compiler.hlo.rules import numerics, reductions
from hlod_compiler.hlo.shapes import Shape, one_or_tuple
from hlod_compiler.hlo.strided import column_major, row_major
from hlod_compiler.lowering.fields import integers, keyword, shape_of
from hlod_compiler.lowering.library_ops.gemm import GEMMS, Gemm, read_gemm
from hlod_compiler.lowering.library_ops.solvers import read_stack, triangular_solve_shapes
from hlod_compiler.lowering.verify.checks import (
    Check,
    expect,
    expect_apart,
    expect_as_in_hlo,
    expect_exactly,
    expect_layout,
)
from hlod_ir.core import Op, Value
from hlod_ir.diagnostics import Fault, require
from hlod_ir.dialects import operands_of

_HALVES = ("f16", "bf16")
_FFT_TYPES = {name: name for name in ("FFT", "IFFT", "RFFT", "IRFFT")}


def _gemm(op: Op) -> None:
    gemm = read_gemm(op)
    lhs, rhs, output = (shape_of(matrices.buffer) for matrices in (gemm.lhs, gemm.rhs, gemm.output))
    require(lhs.dtype == rhs.dtype, f"lhs, {lhs}, and rhs, {rhs}, must have one type")
    dtype = "f32" if lhs.dtype in _HALVES and output.dtype == "f32" else lhs.dtype
    expect("the output", output, Shape(dtype, reductions.dot_result(lhs.dims, rhs.dims, gemm.numbers)))
    require(op.attrs["alpha_imag"] == 0 or lhs.kind == "complex", f"alpha_imag must be 0 for {lhs.dtype}")
    _check_batch(gemm)
    if gemm.addend:
        expect_exactly("the matrix to add", shape_of(gemm.addend), output)
    if gemm.bias:
        _check_bias(gemm, shape_of(gemm.bias), output)
    read = [gemm.lhs.buffer, gemm.rhs.buffer, *([gemm.bias] if gemm.bias else [])]
    expect_apart([gemm.output.buffer], read, in_place=gemm.addend)


def _check_batch(gemm: Gemm) -> None:
    count, output = gemm.batch, gemm.output
    if count != output.stack.dims[0]:
        raise Fault(f"batch_size is {count}, but the output, {shape_of(output.buffer)}, holds {output.stack.dims[0]}")
    for name, matrices in (("lhs", gemm.lhs), ("rhs", gemm.rhs)):
        needed = 1 + sum((size - 1) * stride for size, stride in zip(*matrices.stack, strict=True))
        held = matrices.buffer.type.size
        require(matrices.stride >= 0, f"{name}_stride is negative")
        if held and needed > held:
            raise Fault(f"{count} matrices with {name}_stride {matrices.stride} need {needed} elements, not {held}")


def _check_bias(gemm: Gemm, bias: Shape, output: Shape) -> None:
    sound = gemm.batch == 1 and output.kind == "float" and gemm.output.stack.is_contiguous(2)
    require(sound, f"a bias needs one real, row-major matrix as the output, not {output.text()}")
    expect("the bias", bias, Shape(output.dtype, gemm.output.stack.dims[2:]))


def _triangular_solve(op: Op) -> None:
    a, b, output = op.operands
    expect_as_in_hlo("triangular-solve", [a, b], [output], left_side=op.attrs["left_side"])
    read_stack(*triangular_solve_shapes(op))
    expect_apart([output], [a], in_place=b)


def _cholesky(op: Op) -> None:
    given, output, _, info = op.operands
    _check_solver("cusolver_potrf_ffi", [given], [output, info])


def check_solver_call(op: Op) -> None:
    operands, target = operands_of(op), op.attrs["call_target_name"]
    count = 2 if target == "cusolver_orgqr_ffi" else 1
    require(len(operands["inputs"]) == count, f"{target} takes {count} inputs, not {len(operands['inputs'])}")
    full_matrices = flag(op.attrs.get("backend_config", ""), "full_matrices", default=True)
    _check_solver(target, operands["inputs"], operands["outputs"], full_matrices)


def _check_solver(target: str, inputs: list[Value], outputs: list[Value], full_matrices: bool = True) -> None:
    given, results = [*map(shape_of, inputs)], [*map(shape_of, outputs)]
    stated = one_or_tuple(results)
    expect("the output", stated, numerics.solver_results(target, [a.plain for a in given], full_matrices, stated.plain))
    rank = given[0].rank
    # The transpose of a Cholesky factor is that of the other triangle, so it alone can be row-major.
    transposed = target == "cusolver_potrf_ffi" and read_stack(given[0], results[0]).transposed
    for shape in (*given, *results):
        layout = column_major(rank) if shape.rank == rank and not transposed else row_major(shape.rank)
        expect_layout(f"a buffer of {target}", shape, layout)
    expect_apart(outputs, inputs[1:], in_place=inputs[0])


def _fft(op: Op) -> None:
    operand, output = op.operands
    kind, lengths = keyword(op, "fft_type", _FFT_TYPES), integers(op, "fft_length")
    expect_as_in_hlo("fft", [operand], [output], fft_type=kind, fft_length=lengths)
    for buffer in op.operands:
        expect_layout("a buffer of lmhlo.fft", shape_of(buffer), row_major(len(buffer.type.shape)))
    expect_apart([output], [operand] if kind == "RFFT" else [], in_place=operand)


CHECKS: dict[str, Check] = {
    **dict.fromkeys(GEMMS, _gemm),
    "lmhlo.triangular_solve": _triangular_solve,
    "lmhlo_gpu.cholesky": _cholesky,
    "lmhlo.fft": _fft,
}
