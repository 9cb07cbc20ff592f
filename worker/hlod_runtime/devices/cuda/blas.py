"""cuBLAS, and cuBLASLt for a gemm with an epilogue."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from nvmath.bindings import cublas, cublasLt

from hlod_runtime.devices.base import ALIGNMENT, Device
from hlod_runtime.devices.calls import LAPACK_PREFIXES, Action, Buffer, Gemm, Matrices, Trsm
from hlod_runtime.devices.cuda.gelu import DoubleGelu
from hlod_runtime.devices.cuda.resources import DATA_TYPES, Argument, Call, Handle, one_by_one, pointer_table, scalar
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceUnavailable

_WORKSPACE_BYTES = 32 << 20  # what cuBLAS's manual asks for from Hopper on
_SCALED_IN = {"f16": "f32", "bf16": "f32"}
_EPILOGUES = {"none": cublasLt.Epilogue.BIAS, "relu": cublasLt.Epilogue.RELU_BIAS, "gelu": cublasLt.Epilogue.GELU_BIAS}
_REAL_SCAL = {"c64": ("csscal", "f32"), "c128": ("zdscal", "f64")}


class CudaBlas:
    def __init__(self, device: Device, stream: Handle) -> None:
        self._device, self._stream, self._double_gelu = device, stream, DoubleGelu(device)

    @cached_property
    def handle(self) -> Handle:
        """With a workspace of ours, cuBLAS allocates nothing while a graph is captured."""
        handle = Handle(cublas.create(), cublas.destroy, needs=(self._stream, self._workspace))
        cublas.set_stream(handle.address, self._stream.address)  # first, since it resets the workspace
        cublas.set_workspace(handle.address, self._workspace.address, self._workspace.size)
        cublas.set_math_mode(handle.address, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
        return handle

    def gemm(self, call: Gemm) -> Action:
        if call.activation == "gelu" and call.c.dtype == "f64":
            return one_by_one([self.gemm(replace(call, activation="none")), self._double_gelu.in_place(call.c)])
        if call.bias:
            return self._gemm_with_epilogue(call, call.bias)
        batched = call.c.count > 1

        def matrices(each: Matrices) -> list[Argument]:
            return [each, DATA_TYPES[each.dtype], each.ld, *[each.stride] * batched]

        alpha, beta = _scales(call)
        return Call(
            cublas.gemm_strided_batched_ex if batched else cublas.gemm_ex,
            *(self.handle, cublas.Operation[call.trans_a], cublas.Operation[call.trans_b]),
            *(call.c.rows, call.c.columns, call.k),
            *(alpha, *matrices(call.a), *matrices(call.b), beta, *matrices(call.c)),
            *(*[call.c.count] * batched, _compute_type(call), call.algorithm),
        )

    def trsm(self, call: Trsm) -> Action:
        a, b, routine = call.a, call.b, f"{LAPACK_PREFIXES[call.b.dtype]}trsm"
        side = cublas.SideMode.LEFT if call.left else cublas.SideMode.RIGHT
        diagonal = cublas.DiagType.UNIT if call.unit_diagonal else cublas.DiagType.NON_UNIT
        form = side, fill_mode(call.lower), cublas.Operation[call.trans], diagonal
        head = self.handle, *form, b.rows, b.columns, scalar(call.alpha, b.dtype)
        if b.count == 1:
            return Call(getattr(cublas, routine), *head, a, a.ld, b, b.ld)
        tables = pointer_table(self._device, a), a.ld, pointer_table(self._device, b), b.ld
        return Call(getattr(cublas, f"{routine}_batched"), *head, *tables, b.count)

    def scal(self, x: Matrices, alpha: complex) -> Action:
        if x.dtype in _REAL_SCAL and not alpha.imag:  # as a complex scale it would make NaNs of infinities
            routine, real = _REAL_SCAL[x.dtype]
            return Call(getattr(cublas, routine), self.handle, x.columns, scalar(alpha, real), x, x.ld)
        wide = _SCALED_IN.get(x.dtype, x.dtype)
        scale = scalar(alpha, wide), DATA_TYPES[wide]
        return Call(cublas.scal_ex, self.handle, x.columns, *scale, x, DATA_TYPES[x.dtype], x.ld, DATA_TYPES[wide])

    def sum_of_squares(self, x: Buffer, dtype: str) -> float | None:
        """Waits for the sum, which may overflow. Returns None if cuBLAS refuses the type or the length."""
        count, total, type = x.size // DTYPES[dtype].itemsize, scalar(0, dtype), DATA_TYPES[dtype]
        if count >= 1 << 31:
            return None
        wide = DATA_TYPES[_SCALED_IN.get(dtype, dtype)]
        try:
            Call(cublas.dot_ex, self.handle, count, x, type, 1, x, type, 1, total, type, wide)()
        except cublas.cuBLASError as error:
            if error.status != cublas.Status.NOT_SUPPORTED:
                raise
            return None
        return float(total)

    @cached_property
    def _workspace(self) -> Buffer:
        return self._device.allocate(_WORKSPACE_BYTES)

    @cached_property
    def _lt_handle(self) -> Handle:
        return Handle(cublasLt.create(), cublasLt.destroy)

    def _gemm_with_epilogue(self, call: Gemm, bias: Matrices) -> Action:
        operation, (a, b, c) = _operation(call, bias), map(_layout, (call.a, call.b, call.c))
        algorithm = _best_algorithm(self._lt_handle, operation, a, b, c, c, _preference(call))
        if algorithm is None:
            sizes = f"{call.c.rows} x {call.c.columns} x {call.k}"
            raise DeviceUnavailable(f"cuBLASLt has no {call.a.dtype} gemm of {sizes} with this epilogue")
        alpha, beta = _scales(call)
        return Call(
            cublasLt.matmul,
            *(self._lt_handle, operation, alpha, call.a, a, call.b, b, beta, call.c, c, call.c, c),
            *(algorithm, self._workspace, self._workspace.size, self._stream),
        )


def fill_mode(lower: bool) -> int:
    return int(cublas.FillMode.LOWER if lower else cublas.FillMode.UPPER)


def _best_algorithm(*question: Handle) -> np.ndarray[Any, Any] | None:
    """cuBLASLt has two ways to say that there is none."""
    best, found = np.zeros(1, cublasLt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
    try:
        Call(cublasLt.matmul_algo_get_heuristic, *question, 1, best, found)()
    except cublasLt.cuBLASLtError as error:
        if error.status != cublas.Status.NOT_SUPPORTED:
            raise
    return best["algo"] if found[0] else None


def _scale_type(call: Gemm) -> str:
    return _SCALED_IN.get(call.c.dtype, call.c.dtype)


def _scales(call: Gemm) -> list[Argument]:
    return [scalar(value, _scale_type(call)) for value in (call.alpha, call.beta)]


def _compute_type(call: Gemm) -> int:
    if call.a.dtype in ("f64", "c128"):
        return int(cublas.ComputeType.COMPUTE_64F)
    tf32 = call.tf32 and call.a.dtype in ("f32", "c64")
    return int(cublas.ComputeType.COMPUTE_32F_FAST_TF32 if tf32 else cublas.ComputeType.COMPUTE_32F)


def _layout(matrices: Matrices) -> Handle:
    layout = cublasLt.matrix_layout_create(DATA_TYPES[matrices.dtype], matrices.rows, matrices.columns, matrices.ld)
    return Handle(layout, cublasLt.matrix_layout_destroy)


def _operation(call: Gemm, bias: Matrices) -> Handle:
    created = cublasLt.matmul_desc_create(_compute_type(call), DATA_TYPES[_scale_type(call)])
    return _configured(
        Handle(created, cublasLt.matmul_desc_destroy, needs=bias),
        cublasLt.matmul_desc_set_attribute,
        cublasLt.MatmulDescAttribute,
        TRANSA=np.int32(cublas.Operation[call.trans_a.replace("C", "T")]),
        TRANSB=np.int32(cublas.Operation[call.trans_b.replace("C", "T")]),
        EPILOGUE=np.uint32(_EPILOGUES[call.activation]),
        BIAS_POINTER=np.uint64(bias.buffer.address),
    )


def _preference(call: Gemm) -> Handle:
    """Left to itself, the heuristic assumes 256-byte alignment, and may sum partial results in half precision."""
    operands = {"A": call.a, "B": call.b, "C": call.c, "D": call.c}
    return _configured(
        Handle(cublasLt.matmul_preference_create(), cublasLt.matmul_preference_destroy),
        cublasLt.matmul_preference_set_attribute,
        cublasLt.MatmulPreferenceAttribute,
        MAX_WORKSPACE_BYTES=np.uint64(_WORKSPACE_BYTES),
        REDUCTION_SCHEME_MASK=np.uint32(cublasLt.ReductionScheme.COMPUTE_TYPE),
        **{f"MIN_ALIGNMENT_{name}_BYTES": np.uint32(_alignment(each)) for name, each in operands.items()},
    )


def _alignment(matrices: Matrices) -> int:
    return math.gcd(ALIGNMENT, matrices.buffer.address, matrices.ld * DTYPES[matrices.dtype].itemsize)


def _configured(handle: Handle, setter: Callable[..., None], names: Any, **values: np.generic) -> Handle:
    for name, value in values.items():
        Call(setter, handle, names[name], np.array(value), value.nbytes)()
    return handle
