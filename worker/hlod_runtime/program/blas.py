"""The `blas` ops."""

import re
from dataclasses import replace

from hlod_ir.diagnostics import Fault
from hlod_runtime.devices.calls import Gemm, Matrices, Trsm
from hlod_runtime.devices.engines import Plan
from hlod_runtime.devices.gemm import UNTUNED, GemmShape
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.enums import CUDA_TYPES, TRANSPOSES, WIDE_TYPES, choice
from hlod_runtime.plans.gemm import TunableGemm
from hlod_runtime.plans.written import written_engine
from hlod_runtime.problems import GEMM_OPS, read_gemm
from hlod_runtime.program.binder import Binder, Fields, Handler, nothing

IS_LOWER = {"CUBLAS_FILL_MODE_LOWER": True, "CUBLAS_FILL_MODE_UPPER": False}
_IS_LEFT = {"CUBLAS_SIDE_LEFT": True, "CUBLAS_SIDE_RIGHT": False}
_IS_UNIT = {"CUBLAS_DIAG_UNIT": True, "CUBLAS_DIAG_NON_UNIT": False}
_ALGORITHM = re.compile(r"CUBLAS_GEMM_(?:DEFAULT|DFALT|ALGO(\d+))(_TENSOR_OP)?")


def _algorithm(binder: Binder, op: Fields) -> int:
    """Returns the named algorithm's value in `cublasGemmAlgo_t`."""
    found = _ALGORITHM.fullmatch(str(op.name))
    if not found:
        raise Fault(f"{op.name} is not one of cuBLAS's algorithms")
    return int(found[1] or -1) + 100 * bool(found[2])


def _gemm(binder: Binder, op: Fields) -> None:
    fields, device = vars(op), binder.device
    gemm = read_gemm(fields)
    buffers = {name: fields[name] for name in gemm.dtypes}
    call = gemm.on(buffers)
    if gemm.has_products and (plan := _plan(binder, op, gemm)):
        binder.enqueue(plan.bind(buffers, device.workspace(plan.workspace_bytes)))
    elif not call.c.empty:
        call = replace(call, algorithm=fields.get("algo", call.algorithm))
        binder.enqueue(device.blas.gemm(call if call.k else _with_zero_product(binder, call)))


def _plan(binder: Binder, op: Fields, gemm: GemmShape) -> Plan | None:
    """Returns the GEMM's plan, or None if the untuned call is to be made. A run never tunes a GEMM."""
    written = written_engine(op.op, binder.context.bundle.manifest, binder.device)

    def find() -> Plan | None:
        found = binder.context.plans.find(TunableGemm(binder.device, gemm), written)
        return found.plan if found and found.engine != UNTUNED else None

    return None if written == UNTUNED else binder.once((gemm, repr(written)), find)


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


def _trsm(binder: Binder, op: Fields) -> None:
    dtype, left = choice(op.type, WIDE_TYPES), choice(op.side, _IS_LEFT)
    order = op.m if left else op.n
    a = Matrices(op.a, dtype, order, order, op.lda, op.lda * order, op.count)
    b = Matrices(op.b, dtype, op.m, op.n, op.ldb, op.ldb * op.n, op.count)
    form = choice(op.fill, IS_LOWER), choice(op.trans, TRANSPOSES), choice(op.diag, _IS_UNIT)
    if not b.empty:
        binder.enqueue(binder.device.blas.trsm(Trsm(a, b, left, *form, complex(op.alpha))))


def _scal(binder: Binder, op: Fields) -> None:
    x = Matrices(op.x, choice(op.type, CUDA_TYPES), 1, op.n, op.increment, 0, 1)
    if not x.empty:
        binder.enqueue(binder.device.blas.scal(x, complex(op.alpha)))


HANDLERS: dict[str, Handler] = {
    "tfrt_gpu.blas.create": nothing,
    "tfrt_gpu.blas.gemm.algo": _algorithm,
    **dict.fromkeys(GEMM_OPS, _gemm),
    "tfrt_gpu.blas.trsm.batch": _trsm,
    "tfrt_gpu.blas.scal": _scal,
}
