"""Lowers products and triangular solves to cuBLAS. It reads columns, so it sees a row-major matrix as its transpose.

The specification fixes the order of the constants and the handle, and wants no two of a call's constants merged.
"""

from hlod_compiler.hlo.conventions import TRIANGULAR_SOLVE
from hlod_compiler.hlo.shapes import REAL_PART
from hlod_compiler.lowering.fields import allows_tf32, keyword, library_type, shape_of
from hlod_compiler.lowering.library_ops.gemm import GEMMS, Matrices, read_gemm
from hlod_compiler.lowering.library_ops.solvers import read_stack, triangular_solve_shapes
from hlod_compiler.lowering.to_tfrt.builder import FunctionBuilder, Lowering
from hlod_ir.core import Op, Value

LAPACK_TYPES = {"f32": "CUDA_R_32F", "f64": "CUDA_R_64F", "c64": "CUDA_C_32F", "c128": "CUDA_C_64F"}
_TYPES = {"f16": "CUDA_R_16F", "bf16": "CUDA_R_16BF", **LAPACK_TYPES}
_SCALE_TYPES = {"f64": "f64", "c64": "complex64", "c128": "complex128"}  # and f32 for the rest
_EPILOGUES = {
    "None": "CUBLASLT_EPILOGUE_BIAS",
    "Relu": "CUBLASLT_EPILOGUE_RELU_BIAS",
    "Gelu": "CUBLASLT_EPILOGUE_GELU_BIAS",
}
_TRANSPOSES = {"NO_TRANSPOSE": "CUBLAS_OP_N", "TRANSPOSE": "CUBLAS_OP_T", "ADJOINT": "CUBLAS_OP_C"}
_MOST_SCALED = 1 << 30  # elements, by one call


def _gemm(f: FunctionBuilder, op: Op) -> None:
    gemm = read_gemm(op)
    a, b, c = gemm.lhs, gemm.rhs, gemm.output
    if c.stack.is_contiguous(2):
        a, b, c = b.transposed, a.transposed, c.transposed
    dtype = shape_of(a.buffer).dtype
    (trans_a, lda), (trans_b, ldb), (_, ldc) = map(_column_major, (a, b, c))
    attrs = {
        "trans_a": trans_a,
        "trans_b": trans_b,
        **{f"type_{name}": _cublas_type(matrices.buffer) for name, matrices in zip("abc", (a, b, c), strict=True)},
        "compute": _compute_type(dtype, f.program.tf32 and allows_tf32(op)),
    }
    output = f.overwritable(c.buffer, gemm.addend) if gemm.addend else f.buffer(c.buffer)
    first, second = f.buffers([a.buffer, b.buffer])
    m, n, k = f.size(c.stack.dims[1]), f.size(c.stack.dims[2]), f.size(a.stack.dims[2])
    alpha = _scale(f, dtype, complex(op.attrs["alpha_real"], op.attrs["alpha_imag"]))
    a_fields, b_fields = [first, f.size(lda)], [second, f.size(ldb)]
    beta = _scale(f, dtype, op.attrs["beta"] if gemm.addend else 0)
    c_fields = [output, f.size(ldc)]
    if gemm.bias:
        name, last = "tfrt_gpu.blas.gemm.epilogue", f.buffer(gemm.bias)
        attrs["epilogue"] = keyword(op, "activation_mode", _EPILOGUES)
    else:
        name, last = "tfrt_gpu.blas.gemm", f.reused("tfrt_gpu.blas.gemm.algo", name=_algorithm(op))
    handle = _handle(f)
    if gemm.batch != 1 and not gemm.bias:
        name = "tfrt_gpu.blas.gemm.batch"
        for fields, matrices in ((a_fields, a), (b_fields, b), (c_fields, c)):
            fields.append(f.constant("i64", matrices.stride))
        c_fields.append(f.size(gemm.batch))
    f.effect(name, handle, f.stream, m, n, k, alpha, *a_fields, *b_fields, beta, *c_fields, last, **attrs)


def _column_major(matrices: Matrices) -> tuple[str, int]:
    """Says whether cuBLAS must transpose what it reads to get these matrices, and gives the leading dimension."""
    (_, rows, columns), (_, row_stride, column_stride) = matrices.stack
    if matrices.stack.is_contiguous(1):
        return "CUBLAS_OP_N", max(column_stride if columns > 1 else 1, rows)
    return "CUBLAS_OP_T", max(row_stride, columns)


def _compute_type(dtype: str, tf32: bool) -> str:
    if dtype in ("f64", "c128"):
        return "CUBLAS_COMPUTE_64F"
    return "CUBLAS_COMPUTE_32F_FAST_TF32" if tf32 and dtype in ("f32", "c64") else "CUBLAS_COMPUTE_32F"


def _algorithm(op: Op) -> str:
    """Returns the name of the op's cublasGemmAlgo_t.

    A number that has none is another library's, and leaves the choice to cuBLAS.
    """
    number = op.attrs.get("algorithm", -1)
    if 0 <= number <= 23:
        return f"CUBLAS_GEMM_ALGO{number}"
    if 100 <= number <= 115:
        return f"CUBLAS_GEMM_ALGO{number - 100}_TENSOR_OP"
    return "CUBLAS_GEMM_DEFAULT_TENSOR_OP" if number == 99 else "CUBLAS_GEMM_DEFAULT"


def _triangular_solve(f: FunctionBuilder, op: Op) -> None:
    """Lowers a triangular solve.

    With row-major data, the transposed equation is solved: a changes sides, and its triangle is the other one.
    """
    a_shape, b_shape, output_shape = triangular_solve_shapes(op)
    stack, (a, b, output) = read_stack(TRIANGULAR_SOLVE, b_shape, a_shape, output_shape), op.operands
    left = op.attrs["left_side"] != stack.transposed
    attrs = {
        "side": "CUBLAS_SIDE_LEFT" if left else "CUBLAS_SIDE_RIGHT",
        "fill": fill_mode(op.attrs["lower"] != stack.transposed),
        "trans": keyword(op, "transpose_a", _TRANSPOSES),
        "diag": "CUBLAS_DIAG_UNIT" if op.attrs["unit_diagonal"] else "CUBLAS_DIAG_NON_UNIT",
        "type": library_type(b_shape.dtype, LAPACK_TYPES, "cuBLAS's triangular solve"),
    }
    triangle, solution, handle = f.buffer(a), f.overwritable(output, b), _handle(f)
    m, n, alpha = f.size(stack.rows), f.size(stack.columns), _scale(f, b_shape.dtype, 1)
    lda, ldb, count = f.size(a_shape.dims[-1]), f.size(stack.rows), f.size(stack.batch)
    f.effect("tfrt_gpu.blas.trsm.batch", handle, f.stream, m, n, alpha, triangle, lda, solution, ldb, count, **attrs)


def scale_in_place(f: FunctionBuilder, array: Value, factor: float) -> None:
    """Multiplies an array by a real factor.

    A complex array is scaled as its real parts, since multiplying by (factor, 0) makes NaNs of infinities.
    """
    shape = shape_of(array)
    dtype = REAL_PART.get(shape.dtype, shape.dtype)
    count = shape.size * (1 if dtype == shape.dtype else 2)
    scale_type = _TYPES[_SCALE_TYPES.get(dtype, "f32")]
    attrs = {"alpha_type": scale_type, "type": _TYPES[dtype], "compute": scale_type}
    for start in range(0, count, _MOST_SCALED):
        length, width = min(count - start, _MOST_SCALED), shape.nbytes // count
        part = f.part_of(array, start * width, length * width)
        operands = _handle(f), f.stream, f.size(length), _scale(f, dtype, factor), part, f.size(1)
        f.effect("tfrt_gpu.blas.scal", *operands, **attrs)


def fill_mode(lower: bool) -> str:
    return "CUBLAS_FILL_MODE_LOWER" if lower else "CUBLAS_FILL_MODE_UPPER"


def _handle(f: FunctionBuilder) -> Value:
    return f.reused("tfrt_gpu.blas.create", f.stream)


def _cublas_type(buffer: Value) -> str:
    return library_type(shape_of(buffer).dtype, _TYPES, "cuBLAS")


def _scale(f: FunctionBuilder, dtype: str, number: complex) -> Value:
    return f.constant(_SCALE_TYPES.get(dtype, "f32"), complex(number) if dtype in REAL_PART else float(number.real))


LOWERINGS: dict[str, Lowering] = {**dict.fromkeys(GEMMS, _gemm), "lmhlo.triangular_solve": _triangular_solve}
