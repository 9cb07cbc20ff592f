"""cuBLAS, and cuBLASLt for a gemm with an epilogue, with a plan or of bytes."""

import logging
from collections.abc import Callable
from functools import cached_property

from nvmath.bindings import cublas, cublasLt

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import LAPACK_PREFIXES, Action, Buffer, Gemm, Matrices, Trsm
from hlod_runtime.devices.cuda.cublas_lt import SCALED_IN, WORKSPACE_BYTES, Algorithm, Matmul, compute_type, scales
from hlod_runtime.devices.cuda.gelu import DoubleGelu
from hlod_runtime.devices.cuda.resources import DATA_TYPES, Argument, Call, Handle, one_by_one, pointer_table, scalar
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceUnavailable

_REAL_SCAL = {"c64": ("csscal", "f32"), "c128": ("zdscal", "f64")}

log = logging.getLogger(__name__)


class CudaBlas:
    def __init__(self, device: Device, stream: Handle) -> None:
        self._device, self._stream, self._double_gelu = device, stream, DoubleGelu(device)

    @cached_property
    def handle(self) -> Handle:
        """Gives cuBLAS's handle. It has a workspace of ours, so it allocates nothing while a graph is captured."""
        handle = Handle(cublas.create(), cublas.destroy, needs=(self._stream, self._workspace))
        cublas.set_stream(handle.address, self._stream.address)  # first, since it resets the workspace
        cublas.set_workspace(handle.address, self._workspace.address, self._workspace.size)
        cublas.set_math_mode(handle.address, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
        return handle

    @cached_property
    def lt_handle(self) -> Handle:
        return Handle(cublasLt.create(), cublasLt.destroy)

    def gemm(self, call: Gemm, algorithm: Algorithm | None = None) -> Action:
        """Binds a GEMM to one of cuBLASLt's algorithms. Without one, the library chooses."""
        if algorithm is None:
            product = self._untuned(call)
        else:
            tuned = Matmul(self.lt_handle, call).bind(algorithm, self._workspace, self._stream)
            product = _WithFallback(tuned, lambda: self._untuned(call))
        if call.activation == "gelu" and call.c.dtype == "f64":  # which Matmul leaves out
            return one_by_one([product, self._double_gelu.in_place(call.c)])
        return product

    def gemm_of_bytes(self, call: Gemm) -> Action:
        """Binds a GEMM of s8 or f8 to cuBLASLt. If that has no algorithm for s8, plain cuBLAS is asked."""
        matmul = Matmul(self.lt_handle, call)
        if best := matmul.suggestions(1):
            return matmul.bind(best[0], self._workspace, self._stream)
        if call.a.dtype == "s8":
            return self._untuned(call)
        raise DeviceUnavailable(f"cuBLASLt has no f8 gemm of {call.c.rows} x {call.c.columns} x {call.k} on this card")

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
        wide = SCALED_IN.get(x.dtype, x.dtype)
        scale = scalar(alpha, wide), DATA_TYPES[wide]
        return Call(cublas.scal_ex, self.handle, x.columns, *scale, x, DATA_TYPES[x.dtype], x.ld, DATA_TYPES[wide])

    def sum_of_squares(self, x: Buffer, dtype: str) -> float | None:
        """Waits for the sum, which may overflow. Returns None if cuBLAS refuses the type or the length."""
        count, total, type = x.size // DTYPES[dtype].itemsize, scalar(0, dtype), DATA_TYPES[dtype]
        if count >= 1 << 31:
            return None
        wide = DATA_TYPES[SCALED_IN.get(dtype, dtype)]
        try:
            Call(cublas.dot_ex, self.handle, count, x, type, 1, x, type, 1, total, type, wide)()
        except cublas.cuBLASError as error:
            if error.status != cublas.Status.NOT_SUPPORTED:
                raise
            return None
        return float(total)

    @cached_property
    def _workspace(self) -> Buffer:
        return self._device.allocate(WORKSPACE_BYTES)

    def _untuned(self, call: Gemm) -> Action:
        if call.bias:
            return self._gemm_with_epilogue(call)
        batched = call.c.count > 1

        def matrices(each: Matrices) -> list[Argument]:
            return [each, DATA_TYPES[each.dtype], each.ld, *[each.stride] * batched]

        alpha, beta = scales(call)
        return Call(
            cublas.gemm_strided_batched_ex if batched else cublas.gemm_ex,
            *(self.handle, cublas.Operation[call.trans_a], cublas.Operation[call.trans_b]),
            *(call.c.rows, call.c.columns, call.k),
            *(alpha, *matrices(call.a), *matrices(call.b), beta, *matrices(call.c)),
            *(*[call.c.count] * batched, compute_type(call), call.algorithm),
        )

    def _gemm_with_epilogue(self, call: Gemm) -> Action:
        matmul = Matmul(self.lt_handle, call)
        if not (best := matmul.suggestions(1)):
            sizes = f"{call.c.rows} x {call.c.columns} x {call.k}"
            raise DeviceUnavailable(f"cuBLASLt has no {call.a.dtype} gemm of {sizes} with this epilogue")
        return matmul.bind(best[0], self._workspace, self._stream)


class _WithFallback:
    """cuBLASLt may accept an algorithm and still refuse to run it. The untuned call then takes its place for good."""

    def __init__(self, tuned: Action, bind_untuned: Callable[[], Action]) -> None:
        self._action, self._tuned, self._bind_untuned = tuned, tuned, bind_untuned

    def __call__(self) -> None:
        try:
            self._action()
        except cublasLt.cuBLASLtError as error:
            if self._action is not self._tuned:
                raise
            log.warning("cuBLASLt cannot run a GEMM's plan, so the untuned call is made: %r", error)
            self._action = self._bind_untuned()
            self._action()


def fill_mode(lower: bool) -> int:
    return int(cublas.FillMode.LOWER if lower else cublas.FillMode.UPPER)
