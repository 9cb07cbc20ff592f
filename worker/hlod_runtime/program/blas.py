"""The `blas` ops."""

import re
from dataclasses import replace

from hlod_ir.diagnostics import Fault, require
from hlod_runtime.devices.calls import Gemm, Matrices, Trsm
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.program.binder import Binder, Fields, Handler, choice, nothing

WIDE_TYPES = {"CUDA_R_32F": "f32", "CUDA_R_64F": "f64", "CUDA_C_32F": "c64", "CUDA_C_64F": "c128"}
IS_LOWER = {"CUBLAS_FILL_MODE_LOWER": True, "CUBLAS_FILL_MODE_UPPER": False}
_TYPES = {"CUDA_R_16F": "f16", "CUDA_R_16BF": "bf16", **WIDE_TYPES}
_TRANSPOSES = {f"CUBLAS_OP_{letter}": letter for letter in "NTC"}
_IS_TF32 = {"CUBLAS_COMPUTE_32F": False, "CUBLAS_COMPUTE_64F": False, "CUBLAS_COMPUTE_32F_FAST_TF32": True}
_IS_LEFT = {"CUBLAS_SIDE_LEFT": True, "CUBLAS_SIDE_RIGHT": False}
_IS_UNIT = {"CUBLAS_DIAG_UNIT": True, "CUBLAS_DIAG_NON_UNIT": False}
_ACTIVATIONS = {
    "CUBLASLT_EPILOGUE_BIAS": "none",
    "CUBLASLT_EPILOGUE_RELU_BIAS": "relu",
    "CUBLASLT_EPILOGUE_GELU_BIAS": "gelu",
}
_ALGORITHM = re.compile(r"CUBLAS_GEMM_(?:DEFAULT|DFALT|ALGO(\d+))(_TENSOR_OP)?")


def _algorithm(binder: Binder, op: Fields) -> int:
    """Its value in `cublasGemmAlgo_t`."""
    found = _ALGORITHM.fullmatch(str(op.name))
    if not found:
        raise Fault(f"{op.name} is not one of cuBLAS's algorithms")
    return int(found[1] or -1) + 100 * bool(found[2])


def _describe(op: Fields, count: int = 1, strides: tuple[int, int, int] = (0, 0, 0)) -> Gemm:
    trans_a, trans_b = choice(op.trans_a, _TRANSPOSES), choice(op.trans_b, _TRANSPOSES)
    a_rows, a_columns = (op.m, op.k) if trans_a == "N" else (op.k, op.m)
    b_rows, b_columns = (op.k, op.n) if trans_b == "N" else (op.n, op.k)
    a = Matrices(op.a, choice(op.type_a, _TYPES), a_rows, a_columns, op.lda, strides[0], count)
    b = Matrices(op.b, choice(op.type_b, _TYPES), b_rows, b_columns, op.ldb, strides[1], count)
    c = Matrices(op.c, choice(op.type_c, _TYPES), op.m, op.n, op.ldc, strides[2], count)
    results = (a.dtype,) if a.dtype in WIDE_TYPES.values() else (a.dtype, "f32")
    require(a.dtype == b.dtype and c.dtype in results, f"no gemm makes {c.dtype} of {a.dtype} and {b.dtype}")
    return Gemm(a, b, c, trans_a, trans_b, complex(op.alpha), complex(op.beta), choice(op.compute, _IS_TF32))


def _multiply(binder: Binder, call: Gemm) -> None:
    if not call.c.empty:
        binder.enqueue(binder.device.blas.gemm(call if call.k else _with_zero_product(binder, call)))


def _with_zero_product(binder: Binder, call: Gemm) -> Gemm:
    """A library may do nothing at all when k is 0, so it gets a column and a row of zeros instead."""
    c, dtype = call.c, call.a.dtype
    zeros = binder.device.reserve(max(c.rows, c.columns) * DTYPES[dtype].itemsize)
    binder.device.clear(zeros)()
    column, row = (
        Matrices(zeros, dtype, c.rows, 1, c.rows, 0, c.count),
        Matrices(zeros, dtype, 1, c.columns, 1, 0, c.count),
    )
    return replace(call, a=column, b=row, trans_a="N", trans_b="N", alpha=1)


def _gemm(binder: Binder, op: Fields) -> None:
    _multiply(binder, replace(_describe(op), algorithm=op.algo))


def _gemm_batch(binder: Binder, op: Fields) -> None:
    _multiply(binder, replace(_describe(op, op.count, (op.stride_a, op.stride_b, op.stride_c)), algorithm=op.algo))


def _gemm_epilogue(binder: Binder, op: Fields) -> None:
    call = _describe(op)
    require(not call.c.dtype.startswith("c"), "there is no epilogue for complex numbers")
    bias = Matrices.packed(op.bias, call.c.dtype, op.m, 1, 1)
    _multiply(binder, replace(call, bias=bias, activation=choice(op.epilogue, _ACTIVATIONS)))


def _trsm(binder: Binder, op: Fields) -> None:
    dtype, left = choice(op.type, WIDE_TYPES), choice(op.side, _IS_LEFT)
    order = op.m if left else op.n
    a = Matrices(op.a, dtype, order, order, op.lda, op.lda * order, op.count)
    b = Matrices(op.b, dtype, op.m, op.n, op.ldb, op.ldb * op.n, op.count)
    form = choice(op.fill, IS_LOWER), choice(op.trans, _TRANSPOSES), choice(op.diag, _IS_UNIT)
    if not b.empty:
        binder.enqueue(binder.device.blas.trsm(Trsm(a, b, left, *form, complex(op.alpha))))


def _scal(binder: Binder, op: Fields) -> None:
    x = Matrices(op.x, choice(op.type, _TYPES), 1, op.n, op.increment, 0, 1)
    if not x.empty:
        binder.enqueue(binder.device.blas.scal(x, complex(op.alpha)))


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.blas.create": nothing,
    "tfrt_gpu.blas.gemm.algo": _algorithm,
    "tfrt_gpu.blas.gemm": _gemm,
    "tfrt_gpu.blas.gemm.batch": _gemm_batch,
    "tfrt_gpu.blas.gemm.epilogue": _gemm_epilogue,
    "tfrt_gpu.blas.trsm.batch": _trsm,
    "tfrt_gpu.blas.scal": _scal,
}
