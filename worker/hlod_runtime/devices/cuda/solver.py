"""cuSOLVER. A batch goes to a batched routine where there is one, and otherwise a matrix at a time."""

from collections.abc import Sequence
from functools import cached_property, partial

from nvmath.bindings import cusolver, cusolverDn

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, Matrices, Svd
from hlod_runtime.devices.cuda.batched_solver import BatchedSolver, Loop, routine_for
from hlod_runtime.devices.cuda.blas import CudaBlas, fill_mode
from hlod_runtime.devices.cuda.resources import Argument, Call, Handle, integer, one_by_one
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceUnavailable

_ON_NANS = (cusolver.Status.INVALID_VALUE, cusolver.Status.EXECUTION_FAILED)  # which one depends on the release


class CudaSolver:
    def __init__(self, device: Device, stream: Handle, blas: CudaBlas) -> None:
        self._device, self._stream, self._blas = device, stream, blas

    def potrf(self, a: Matrices, lower: bool, info: Matrices) -> Action:
        if a.count > 1:
            return self._batched.potrf(a, lower, info)
        return self._each("potrf", a, [fill_mode(lower), a.rows, a, a.ld], [info])

    def getrf(self, a: Matrices, pivots: Matrices, info: Matrices) -> Action:
        problem: list[Argument] = [a.rows, a.columns, a, a.ld]
        workspace, _ = self._workspace("getrf", a, problem)
        loop = self._loop("getrf", a, [*problem, workspace, pivots, info])
        return self._batched.getrf(a, pivots, info, loop)

    def geqrf(self, a: Matrices, tau: Matrices) -> Action:
        problem: list[Argument] = [a.rows, a.columns, a, a.ld]
        loop = self._loop("geqrf", a, [*problem, tau, *self._workspace("geqrf", a, problem), self._unread_info])
        return self._batched.geqrf(a, tau, loop)

    def orgqr(self, a: Matrices, tau: Matrices) -> Action:
        if tau.empty:
            return self._identity(a)
        name = "ungqr" if a.dtype.startswith("c") else "orgqr"
        return self._each(name, a, [a.rows, a.columns, tau.rows, a, a.ld, tau], [self._unread_info])

    def syevd(self, a: Matrices, lower: bool, values: Matrices, info: Matrices) -> Action:
        name = "heevd" if a.dtype.startswith("c") else "syevd"
        problem: list[Argument] = [cusolver.EigMode.VECTOR, fill_mode(lower), a.rows, a, a.ld, values]
        loop = self._loop(name, a, [*problem, *self._workspace(name, a, problem), info], on_nans=info)
        return self._batched.syevd(a, lower, values, info, loop)

    def gesvd(self, call: Svd) -> Action:
        """It uses Jacobi's method, which unlike cuSOLVER's `gesvd` takes wide matrices and gives V."""
        a, job = call.a, cusolver.EigMode.VECTOR if call.vectors else cusolver.EigMode.NOVECTOR
        u, v = call.vectors or (self._unread_vectors(a, a.rows), self._unread_vectors(a, a.columns))
        thin = u.rows != u.columns or v.rows != v.columns
        problem: list[Argument] = [job, int(thin), a.rows, a.columns, a, a.ld, call.values, u, u.ld, v, v.ld]
        settings = Handle(cusolverDn.create_gesvdj_info(), cusolverDn.destroy_gesvdj_info)
        workspace = self._workspace("gesvdj", a, [*problem, settings])
        loop = self._loop("gesvdj", a, [*problem, *workspace, call.info, settings], on_nans=call.info)
        return self._batched.gesvd(call, loop)

    @cached_property
    def _handle(self) -> Handle:
        handle = Handle(cusolverDn.create(), cusolverDn.destroy, needs=self._stream)
        cusolverDn.set_stream(handle.address, self._stream.address)
        return handle

    @cached_property
    def _batched(self) -> BatchedSolver:
        return BatchedSolver(self._device, self._stream, self._handle, self._blas)

    @cached_property
    def _unread_info(self) -> Buffer:
        """This is the `info` of the routines that can only report a bad argument."""
        return self._device.allocate(4)

    def _identity(self, a: Matrices) -> Action:
        """Given no reflectors, cuSOLVER writes nothing. So it gets one that reflects nothing."""
        zero = self._device.reserve(DTYPES[a.dtype].itemsize)
        self._device.clear(zero)()
        tau = Matrices(zero, a.dtype, 1, 1, 1, 0, a.count)
        return one_by_one([self._device.clear(a.buffer.holding(a.count * a.stride, a.dtype)), self.orgqr(a, tau)])

    def _unread_vectors(self, a: Matrices, rows: int) -> Matrices:
        """`gesvdj` works in U and V even where they are not wanted."""
        rank = min(a.rows, a.columns)
        return Matrices(
            self._device.reserve(rows * rank * DTYPES[a.dtype].itemsize), a.dtype, rows, rank, rows, 0, a.count
        )

    def _each(self, name: str, a: Matrices, problem: Sequence[Argument], tail: Sequence[Argument]) -> Action:
        """The usual form of routine takes the problem, a workspace and its length, and then `tail`."""
        return partial(self._loop(name, a, [*problem, *self._workspace(name, a, problem), *tail]), range(a.count))

    def _workspace(self, name: str, a: Matrices, problem: Sequence[Argument]) -> tuple[Buffer, int]:
        try:
            length = Call(routine_for(f"{name}_buffer_size", a), self._handle, *problem)()
        except cusolver.cuSOLVERError as error:
            if error.status == cusolver.Status.INVALID_VALUE:  # the length would not fit in 32 bits
                raise DeviceUnavailable(f"cuSOLVER's {name} cannot take {a.rows} x {a.columns} of {a.dtype}") from error
            raise
        return self._device.workspace(length * DTYPES[a.dtype].itemsize), length

    def _loop(self, name: str, a: Matrices, arguments: Sequence[Argument], on_nans: Matrices | None = None) -> Loop:
        """Some routines answer a NaN with an error. For those, `on_nans` is the `info` that marks the matrix failed."""
        routine, owners, device = routine_for(name, a), [self._handle, *arguments], self._device

        def run(numbers: range) -> None:
            places = [(integer(each), each.stride_bytes if isinstance(each, Matrices) else 0) for each in owners]
            for number in numbers:
                try:
                    routine(*[first + number * stride for first, stride in places])
                except cusolver.cuSOLVERError as error:
                    if on_nans is None or error.status not in _ON_NANS:
                        raise
                    device.fill(on_nans.part(number, 1).buffer.holding(1, on_nans.dtype), 1)()

        return run
