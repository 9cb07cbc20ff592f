"""Checks products, solves, factorisations and transforms."""

from hlod_compiler.hlo import conventions
from hlod_compiler.hlo.rules import reductions
from hlod_compiler.hlo.rules.custom_calls import result_of
from hlod_compiler.hlo.shapes import Shape, one_or_tuple
from hlod_compiler.lowering.fields import integers, keyword, shape_of
from hlod_compiler.lowering.library_ops.gemm import GEMMS, Gemm, read_gemm
from hlod_compiler.lowering.library_ops.records import read_library_op
from hlod_compiler.lowering.library_ops.solvers import triangular_solve_shapes
from hlod_compiler.lowering.verify.checks import (
    Check,
    expect,
    expect_aliasing,
    expect_as_in_hlo,
    expect_exactly,
)
from hlod_ir.core import Op
from hlod_ir.diagnostics import Fault, require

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
    inputs = [gemm.lhs.buffer, gemm.rhs.buffer, *filter(None, (gemm.addend, gemm.bias))]
    expect_aliasing(conventions.GEMM_WITH_ADDEND if gemm.addend else conventions.GEMM, inputs, [gemm.output.buffer])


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
    conventions.TRIANGULAR_SOLVE.order_of(triangular_solve_shapes(op))
    expect_aliasing(conventions.TRIANGULAR_SOLVE, [a, b], [output])


def check_against_record(op: Op) -> None:
    invocation, inputs, outputs = read_library_op(op)
    expect("the output", one_or_tuple([*map(shape_of, outputs)]), result_of(invocation))
    convention = conventions.convention_of_record(invocation.call)
    convention.order_of([*map(shape_of, inputs + outputs)])
    expect_aliasing(convention, inputs, outputs)


def _fft(op: Op) -> None:
    operand, output = op.operands
    kind, lengths = keyword(op, "fft_type", _FFT_TYPES), integers(op, "fft_length")
    expect_as_in_hlo("fft", [operand], [output], fft_type=kind, fft_length=lengths)
    conventions.FFT.order_of([*map(shape_of, op.operands)])
    expect_aliasing(conventions.FFT, [operand], [output])


CHECKS: dict[str, Check] = {
    **dict.fromkeys(GEMMS, _gemm),
    "lmhlo.triangular_solve": _triangular_solve,
    "lmhlo_gpu.cholesky": check_against_record,
    "lmhlo.fft": _fft,
}
