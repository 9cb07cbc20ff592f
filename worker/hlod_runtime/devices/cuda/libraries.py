"""What the CUDA device's library calls share: the libraries' handles, and cuSOLVER's ways of being called."""

from collections.abc import Sequence
from functools import cached_property, partial
from types import ModuleType

from nvmath.bindings import cusolver, cusolverDn

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, Matrices
from hlod_runtime.devices.cuda.batched_solver import BatchedSolver, Loop, routine_for
from hlod_runtime.devices.cuda.blas import CudaBlas
from hlod_runtime.devices.cuda.resources import Argument, Call, Handle, integer
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceUnavailable

_ON_NANS = (cusolver.Status.INVALID_VALUE, cusolver.Status.EXECUTION_FAILED)  # which one depends on the release


class Libraries:
    """Holds one device's handles. A library is loaded only when a call first needs it."""

    def __init__(self, device: Device, stream: Handle, blas: CudaBlas) -> None:
        self.device, self.stream, self.blas = device, stream, blas
        self._handles: dict[ModuleType, Handle] = {}

    def handle(self, bindings: ModuleType) -> Handle:
        """Returns the handle of one of `nvmath.bindings`' libraries, which puts its work on the device's stream."""
        if bindings not in self._handles:
            handle = Handle(bindings.create(), bindings.destroy, needs=self.stream)
            bindings.set_stream(handle.address, self.stream.address)
            self._handles[bindings] = handle
        return self._handles[bindings]

    @cached_property
    def batched(self) -> BatchedSolver:
        return BatchedSolver(self.device, self.stream, self.handle(cusolverDn), self.blas)

    @cached_property
    def unread_info(self) -> Buffer:
        """This is the `info` of the routines that can only report a bad argument."""
        return self.device.allocate(4)

    def solve_each(self, name: str, a: Matrices, problem: Sequence[Argument], tail: Sequence[Argument]) -> Action:
        """Calls a cuSOLVER routine for each matrix. It takes the problem, a workspace and its length, and `tail`."""
        return partial(self.loop(name, a, [*problem, *self.workspace(name, a, problem), *tail]), range(a.count))

    def workspace(self, name: str, a: Matrices, problem: Sequence[Argument]) -> tuple[Buffer, int]:
        """Returns the workspace that a cuSOLVER routine asks for, and its length in elements."""
        try:
            length = Call(routine_for(f"{name}_buffer_size", a), self.handle(cusolverDn), *problem)()
        except cusolver.cuSOLVERError as error:
            if error.status == cusolver.Status.INVALID_VALUE:  # the length would not fit in 32 bits
                raise DeviceUnavailable(f"cuSOLVER's {name} cannot take {a.rows} x {a.columns} of {a.dtype}") from error
            raise
        return self.device.workspace(length * DTYPES[a.dtype].itemsize), length

    def loop(self, name: str, a: Matrices, arguments: Sequence[Argument], on_nans: Matrices | None = None) -> Loop:
        """Returns a function that calls a cuSOLVER routine on the matrices with the numbers that it is given.

        Some routines answer a NaN with an error. For those, `on_nans` is the `info` that marks the matrix failed.
        """
        routine, owners, device = routine_for(name, a), [self.handle(cusolverDn), *arguments], self.device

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
