"""The batched routines of cuSOLVER and cuBLAS. What they lack or refuse goes to a loop over the matrices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime
from nvmath.bindings import cublas, cusolver, cusolverDn

from hlod_runtime.devices.base import ALIGNMENT, Device
from hlod_runtime.devices.calls import LAPACK_PREFIXES, Action, Buffer, Matrices, Svd
from hlod_runtime.devices.cuda.blas import CudaBlas, fill_mode
from hlod_runtime.devices.cuda.resources import DATA_TYPES, Argument, Call, Handle, one_by_one, pointer_table
from hlod_runtime.dtypes import DTYPES

MOST_MATRICES = 1 << 14  # in one call of an iterative routine; XsyevBatched refuses batches of about twice this
MOST_SCRATCH_BYTES = 1 << 28
_SMALL = 128  # a large matrix fills the GPU alone, so like jaxlib we batch up to this many rows for each matrix
_LARGEST_JACOBI = 32  # the limit of gesvdjBatched, and where XsyevBatched overtakes syevjBatched
_BLAS_REFUSALS = (cublas.Status.INVALID_VALUE, cublas.Status.NOT_SUPPORTED)

Loop = Callable[[range], None]  # solves the matrices with these numbers, one by one


class _Plan(NamedTuple):
    """An iterative routine, ready for slices of the batch that have one length."""

    scratch_bytes: list[int]
    bind: Callable[..., Action]  # takes the number of the slice's first matrix, and a buffer for each of those sizes


class BatchedSolver:
    """Its matrices are packed, as the routines without a table of pointers need them."""

    def __init__(self, device: Device, stream: Handle, handle: Handle, blas: CudaBlas) -> None:
        self._device, self._stream, self._handle, self._blas = device, stream, handle, blas

    def potrf(self, a: Matrices, lower: bool, info: Matrices) -> Action:
        table = pointer_table(self._device, a)
        return Call(routine_for("potrf_batched", a), self._handle, fill_mode(lower), a.rows, table, a.ld, info, a.count)

    def getrf(self, a: Matrices, pivots: Matrices, info: Matrices, loop: Loop) -> Action:
        if a.rows != a.columns or not _small_for_its_batch(a):
            return partial(loop, range(a.count))
        return self._in_cublas("getrf", a, loop, a.rows, pointer_table(self._device, a), a.ld, pivots, info)

    def geqrf(self, a: Matrices, tau: Matrices, loop: Loop) -> Action:
        if not _small_for_its_batch(a):
            return partial(loop, range(a.count))
        matrices, taus = pointer_table(self._device, a), pointer_table(self._device, tau)
        info = np.zeros(1, np.int32)  # on the host, unlike every other routine's
        return self._in_cublas("geqrf", a, loop, a.rows, a.columns, matrices, a.ld, taus, info)

    def syevd(self, a: Matrices, lower: bool, values: Matrices, info: Matrices, loop: Loop) -> Action:
        # XsyevBatched is reported to fail at random on this form: github.com/JuliaGPU/CUDA.jl/pull/2577
        suspect = a.dtype == "c64" and lower
        if a.rows <= (_SMALL if suspect else _LARGEST_JACOBI):
            return self._in_slices(a, loop, partial(self._syevj, a, lower, values, info))
        if suspect or not hasattr(cusolverDn, "xsyev_batched"):
            return partial(loop, range(a.count))
        return self._in_slices(a, loop, partial(self._xsyev, a, lower, values, info))

    def gesvd(self, call: Svd, loop: Loop) -> Action:
        if max(call.a.rows, call.a.columns) > _LARGEST_JACOBI:
            return partial(loop, range(call.a.count))
        return self._in_slices(call.a, loop, partial(self._gesvdj, call))

    def _in_cublas(self, name: str, a: Matrices, loop: Loop, *arguments: Argument) -> Action:
        solve = Call(routine_for(f"{name}_batched", a, cublas), self._blas.handle, *arguments, a.count)

        def run() -> None:
            try:
                solve()
            except cublas.cuBLASError as error:
                if error.status not in _BLAS_REFUSALS:  # these two come before any matrix is touched
                    raise
                loop(range(a.count))

        return run

    def _in_slices(self, a: Matrices, loop: Loop, plan_for: Callable[[int], _Plan]) -> Action:
        """Halves the slices until cuSOLVER takes them and their scratch memory is modest."""
        room, length = min(MOST_SCRATCH_BYTES, self._device.budget.left / 2), min(a.count, MOST_MATRICES)
        while length > 1:
            slices = [range(first, min(first + length, a.count)) for first in range(0, a.count, length)]
            try:
                plans = {count: plan_for(count) for count in {*map(len, slices)}}
            except cusolver.cuSOLVERError:
                plans = {}
            except RuntimeError:  # how the bindings say that this release of cuSOLVER lacks the routine
                break
            sizes = [_padded([count * a.stride_bytes, *plan.scratch_bytes]) for count, plan in plans.items()]
            if sizes and all(min(each) >= 0 and sum(each) <= room for each in sizes):  # a size can overflow 32 bits
                scratch = self._device.workspace(max(map(sum, sizes)))
                return one_by_one([self._slice(a, loop, each, plans[len(each)], scratch) for each in slices])
            length = -(-length // 2)
        return partial(loop, range(a.count))

    def _slice(self, a: Matrices, loop: Loop, numbers: range, plan: _Plan, scratch: Buffer) -> Action:
        """Solves one slice of the batch, and falls back on the loop if the batched call fails.

        A NaN in one matrix may fail the call after it has overwritten others, so the loop starts from a copy.
        """
        matrices = a.buffer.view(numbers.start * a.stride_bytes, len(numbers) * a.stride_bytes)
        sizes = [matrices.size, *plan.scratch_bytes]
        saved, *buffers = (scratch.view(sum(_padded(sizes[:at])), size) for at, size in enumerate(sizes))
        save, restore = self._device.copy(saved, matrices), self._device.copy(matrices, saved)
        solve = plan.bind(numbers.start, *buffers)

        def run() -> None:
            save()
            try:
                solve()
            except cusolver.cuSOLVERError:  # on a broken GPU, the next call fails too
                restore()
                loop(numbers)

        return run

    def _syevj(self, a: Matrices, lower: bool, values: Matrices, info: Matrices, count: int) -> _Plan:
        name = "heevj_batched" if a.dtype.startswith("c") else "syevj_batched"
        settings = Handle(cusolverDn.create_syevj_info(), cusolverDn.destroy_syevj_info)  # by default it sorts

        def problem(first: int) -> list[Argument]:
            form = cusolver.EigMode.VECTOR, fill_mode(lower), a.rows
            return [self._handle, *form, a.part(first, count), a.ld, values.part(first, count)]

        def bind(first: int, work: Buffer) -> Action:
            return Call(routine_for(name, a), *problem(first), work, length, info.part(first, count), settings, count)

        length = Call(routine_for(f"{name}_buffer_size", a), *problem(0), settings, count)()
        return _Plan([length * DTYPES[a.dtype].itemsize], bind)

    def _xsyev(self, a: Matrices, lower: bool, values: Matrices, info: Matrices, count: int) -> _Plan:
        settings = Handle(cusolverDn.create_params(), cusolverDn.destroy_params)

        def problem(first: int) -> list[Argument]:
            form = cusolver.EigMode.VECTOR, fill_mode(lower), a.rows
            matrices = DATA_TYPES[a.dtype], a.part(first, count), a.ld
            eigenvalues = DATA_TYPES[values.dtype], values.part(first, count)
            return [self._handle, settings, *form, *matrices, *eigenvalues, DATA_TYPES[a.dtype]]

        def bind(first: int, work: Buffer) -> Action:
            workspaces = work, on_device, np.zeros(max(on_host, 1), np.uint8), on_host
            return Call(cusolverDn.xsyev_batched, *problem(first), *workspaces, info.part(first, count), count)

        on_device, on_host = Call(cusolverDn.xsyev_batched_buffer_size, *problem(0), count)()
        return _Plan([on_device], bind)

    def _gesvdj(self, call: Svd, count: int) -> _Plan:
        """Plans a batched SVD. It always writes square U and V, which go to scratch if others or none are wanted."""
        a, job = call.a, cusolver.EigMode.VECTOR if call.vectors else cusolver.EigMode.NOVECTOR
        settings = Handle(cusolverDn.create_gesvdj_info(), cusolverDn.destroy_gesvdj_info)  # by default it sorts
        orders, itemsize = (a.rows, a.columns), DTYPES[a.dtype].itemsize

        def problem(first: int, u: Argument, v: Argument) -> list[Argument]:
            matrices = a.rows, a.columns, a.part(first, count), a.ld
            return [self._handle, job, *matrices, call.values.part(first, count), u, a.rows, v, a.columns]

        def bind(first: int, work: Buffer, *squares: Buffer) -> Action:
            vectors, copies = list(squares), []
            for side, wanted in enumerate(each.part(first, count) for each in call.vectors or ()):
                if wanted.rows == wanted.columns:
                    vectors[side] = wanted.buffer
                else:
                    copies.append(self._copy_first_columns(wanted, squares[side]))
            tail = work, length, call.info.part(first, count), settings, count
            return one_by_one([Call(routine_for("gesvdj_batched", a), *problem(first, *vectors), *tail), *copies])

        # The query reads no matrix, so `a` stands in for U and V, which have no memory yet.
        length = Call(routine_for("gesvdj_batched_buffer_size", a), *problem(0, a, a), settings, count)()
        return _Plan([length * itemsize, *(count * order * order * itemsize for order in orders)], bind)

    def _copy_first_columns(self, thin: Matrices, squares: Buffer) -> Action:
        width, pitch = thin.stride_bytes, thin.rows * thin.rows * DTYPES[thin.dtype].itemsize
        sizes = width, thin.count, runtime.memcpyDefault
        return Call(runtime.memcpy2DAsync, thin, width, squares, pitch, *sizes, self._stream)


def routine_for(name: str, a: Matrices, library: Any = cusolverDn) -> Any:
    return getattr(library, LAPACK_PREFIXES[a.dtype] + name)


def _small_for_its_batch(a: Matrices) -> bool:
    return a.count > 1 and max(a.rows, a.columns) <= _SMALL * a.count


def _padded(sizes: list[int]) -> list[int]:
    return [size + -size % ALIGNMENT if size > 0 else size for size in sizes]
