"""The shape rules of linear algebra, normalisation and random numbers."""

from hlod_compiler.hlo.rules.checks import check_dimensions, check_same, declared, declared_array, same, shapes
from hlod_compiler.hlo.rules.protocols import InstructionLike
from hlod_compiler.hlo.shapes import (
    COMPLEX_OF,
    REAL_PART,
    Shape,
    tuple_of,
)
from hlod_ir.diagnostics import Fault, require


def check_square(a: Shape) -> None:
    require(a.rank >= 2 and a.dims[-1] == a.dims[-2], f"{a} must hold square matrices")


def cholesky(op: InstructionLike) -> Shape:
    check_square(op.operands[0].shape)
    return same(op)


def triangular_solve(op: InstructionLike) -> Shape:
    a, b = shapes(op)
    check_square(a)
    require(op.attrs["transpose_a"] in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"), "unknown transpose_a")
    paired = (a.dtype, a.rank, a.dims[:-2]) == (b.dtype, b.rank, b.dims[:-2])
    if not paired or a.dims[-1] != b.dims[-2 if op.attrs["left_side"] else -1]:
        raise Fault(f"a, {a}, and b, {b}, disagree in their type, their batch or the size that they share")
    return b


def fft(op: InstructionLike) -> Shape:
    operand, kind, lengths = same(op), op.attrs["fft_type"], op.attrs["fft_length"]
    require(kind in ("FFT", "IFFT", "RFFT", "IRFFT"), f"unknown fft_type {kind}")
    require(1 <= len(lengths) <= min(3, operand.rank) and min(lengths) >= 0, f"{operand} has no such fft_length")
    require(operand.dtype in (COMPLEX_OF if kind == "RFFT" else REAL_PART), f"{kind} cannot take {operand}")
    batch, halved = operand.dims[: -len(lengths)], (*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
    if operand.dims != batch + (halved if kind == "IRFFT" else lengths):
        raise Fault(f"the last dimensions of {operand} disagree with fft_length {list(lengths)}")
    dtype = {"RFFT": COMPLEX_OF, "IRFFT": REAL_PART}.get(kind, {}).get(operand.dtype, operand.dtype)
    return Shape(dtype, batch + (halved if kind == "RFFT" else lengths))


def batch_norm(op: InstructionLike) -> Shape:
    operand, *rest = shapes(op)
    check_dimensions("feature_index", [op.attrs["feature_index"]], operand.rank)
    if op.opcode == "batch-norm-grad":
        check_same("the operand and its gradient", [operand, rest.pop()])
    feature = Shape(rest[0].dtype, (operand.dims[op.attrs["feature_index"]],))
    check_same("the statistics and the feature dimension", [feature, *rest])
    return operand if op.opcode == "batch-norm-inference" else tuple_of((operand, feature, feature))


def rng(op: InstructionLike) -> Shape:
    result, distribution = declared_array(op), op.attrs["distribution"]
    check_same("the distribution's parameters and the result's elements", [Shape(result.dtype), *shapes(op)])
    known = distribution == "rng_uniform" or (distribution == "rng_normal" and result.kind == "float")
    require(known, f"there is no {distribution} of {result.dtype}")
    return result


def rng_bit_generator(op: InstructionLike) -> Shape:
    state, result, algorithm = same(op), declared(op), op.attrs["algorithm"]
    require(algorithm in ("rng_default", "rng_three_fry", "rng_philox"), f"unknown algorithm {algorithm}")
    require(state.dtype == "u64" and state.dims in ((2,), (3,)), f"the state must be u64[2] or u64[3], not {state}")
    bits = result.elements[-1] if result.elements else result
    require(bits.is_array and bits.kind in ("signed", "unsigned", "float"), f"there are no random bits of {bits}")
    return tuple_of((state, bits))
