"""What the executor needs of a device.

Methods that return an Action do all the work that can be done once, so that calling the Action does little else.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hlod_ir.diagnostics import require
from hlod_runtime.bundle import Bundle, Manifest
from hlod_runtime.devices.attention import AttentionLibrary
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.calls import Action, Buffer, Fft, Flow, Gemm, Launch, Matrices, Transfer, Trsm
from hlod_runtime.devices.convolution import Convolution
from hlod_runtime.devices.engines import Engine, Library, PlanCounters
from hlod_runtime.devices.gemm import GemmLibrary
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceUnavailable
from hlod_runtime.tensors import Bytes

ALIGNMENT = 256
_CHUNK_BYTES = 1 << 20


class Blas(Protocol):
    def gemm(self, call: Gemm) -> Action: ...

    def trsm(self, call: Trsm) -> Action: ...

    def scal(self, x: Matrices, alpha: complex) -> Action:
        """Multiplies a vector by `alpha` in place. `x` is one row, so its `ld` is BLAS's increment."""


class FftPlan(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def bind(self, source: Buffer, target: Buffer, workspace: Buffer, inverse: bool) -> Action: ...


class Communicator(Protocol):
    """One rank's link to its group. The executor has the ranks meet, and swap their offers, before it completes."""

    nbytes: int  # of its device's memory

    @property
    def is_aborted(self) -> bool: ...

    def offer(self, transfer: Transfer) -> Any:
        """Returns what the other ranks need to know of this rank's source buffer."""

    def complete(self, transfers: Sequence[Transfer], offers: Sequence[Sequence[Any]]) -> None:
        """Does the transfers. For each one, `offers` has the offers of the ranks that take part, in their order."""

    def abort(self) -> None:
        """Gives up on transfers that are under way. Any thread may call it, and more than once."""


class Device(ABC):
    """One stream of work, with its memory and libraries. It is used by one thread at a time, inside `in_use`."""

    name: str
    target: str  # the one to compile for
    targets: tuple[str, ...]  # all that it runs
    hardware: str  # the model of the GPU or the CPU, which is all that a kernel's plan depends on
    plan_device: str  # the hardware and the version of the convolutions' library
    blas: Blas
    convolutions: Library[Convolution]
    gemms: GemmLibrary
    cache_bytes = 0  # of a cache that tuning empties before each timing
    needs_warm_up = False  # whether the first run of a program is too slow to be timed

    def __init__(self) -> None:
        self.plan_counters = PlanCounters()
        self.known_engines: dict[str, Engine] = {}  # the process's plans, by their problems
        self.budget = Budget()  # of the executable that is using the device
        self._lock = threading.RLock()
        self._workspace: Buffer | None = None

    @cached_property
    def attention(self) -> AttentionLibrary | None:
        """Gives the library that competes with our attention kernels, if the device has one."""
        return None

    def require(self, manifest: Manifest) -> None:
        if refusal := self.refusal(manifest):
            raise DeviceUnavailable(refusal)

    def refusal(self, manifest: Manifest) -> str | None:
        """Says why the device cannot run that bundle, or returns None if it can."""
        if manifest.target in self.targets:
            return None
        return f"the executable is for {manifest.target}, and this device runs only those for {', '.join(self.targets)}"

    @contextmanager
    def in_use(self, budget: Budget | None = None) -> Iterator[None]:
        with self._lock:
            outer, self.budget = self.budget, budget or Budget()
            try:
                yield
            finally:
                self.budget = outer

    def code_bytes(self, bundle: Bundle) -> int:
        """Estimates how much of the device's memory a bundle's loaded code takes. A GPU's limits leave room for it."""
        return 0

    def forget_plans(self) -> None:
        """Executables that were bound before keep the plans that they have."""
        self.known_engines.clear()

    def reserve(self, size: int) -> Buffer:
        """Allocates memory that the executable will hold, and charges it to the executable's budget first."""
        require(size >= 0, f"{size} is not a size")
        self.budget.take(size)
        return self.allocate(size)

    def workspace(self, size: int) -> Buffer:
        """Returns the scratch memory that library calls share. An outgrown one lives as long as its calls do."""
        if self._workspace is None or self._workspace.size < size:
            self._workspace = self.reserve(max(size, 3 * self._workspace.size // 2 if self._workspace else 0))
        return self._workspace

    def release_workspace(self) -> None:
        """Leaves the workspace to the calls that are bound to it, so that it is freed with their executable."""
        self._workspace = None

    def blank(self, buffer: Buffer) -> Buffer:
        """Returns a buffer that was just allocated, after wiping it if it may hold what an earlier one did."""
        self.wipe(buffer)
        return buffer

    def wipe(self, buffer: Buffer) -> None:
        """Overwrites what the buffer holds, so that its next user cannot read it."""
        if buffer.size:
            self.clear(buffer)()
            self.synchronize()  # since the buffer may be freed next

    def has_nan(self, buffer: Buffer, dtype: str) -> bool:
        """Says whether any of the buffer's floats is a NaN, after the work that is on the stream."""
        chunks = (buffer.view(at, min(_CHUNK_BYTES, buffer.size - at)) for at in range(0, buffer.size, _CHUNK_BYTES))
        return any(np.isnan(self.read(chunk).view(DTYPES[dtype])).any() for chunk in chunks)

    @abstractmethod
    def for_replicas(self, count: int) -> Sequence["Device"]:
        """Returns a device for each replica, starting with this one. Raises DeviceUnavailable if there are too few."""

    @abstractmethod
    def connect(self, group: Sequence["Device"]) -> Sequence[Communicator]:
        """Returns a communicator for each device of the group. Other executables may be using the same links."""

    def peer_count(self) -> int:
        """Returns how many GPUs a run that starts on this device can have. A CPU counts as one."""
        return 1

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Returns a buffer that is aligned to ALIGNMENT, and padded to a multiple of it. Raises OutOfMemory."""

    @abstractmethod
    def allocate_host(self, size: int) -> Buffer: ...

    @abstractmethod
    def write(self, target: Buffer, data: Bytes) -> None:
        """Fills the start of the buffer, after the work that is on the stream."""

    @abstractmethod
    def read(self, source: Buffer) -> Bytes:
        """Waits for the work on the stream, and returns a copy of the buffer."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> Action: ...

    @abstractmethod
    def clear(self, target: Buffer) -> Action: ...

    @abstractmethod
    def fill(self, target: Buffer, pattern: int) -> Action:
        """Repeats 32 bits, and leaves a tail of under 4 bytes as it is."""

    @abstractmethod
    def load_kernel(self, files: Mapping[str, bytes], path: str, name: str) -> Any:
        """Loads the function `name` from the bundle's file `path`, and returns it in the form that `launch` takes."""

    @abstractmethod
    def launch(self, kernel: Any, launch: Launch) -> Action: ...

    @abstractmethod
    def library_call(self, target: str) -> Callable[..., Action] | None:
        """Returns this device's implementation of a call in hlod_ir/library/calls.py, if it has one.

        The implementation takes the record's arrays and attributes by name. Each array is a `Matrices`, in which a
        vector is one column, and the first result is never empty.
        """

    @abstractmethod
    def plan_fft(self, fft: Fft) -> FftPlan: ...

    @abstractmethod
    def merge(self, actions: Sequence[Action]) -> Sequence[Action]:
        """Returns actions that do the same straight-line work in fewer calls from Python."""

    @abstractmethod
    def control_flow(self, flow: Flow, from_host: Action) -> Action | None:
        """Returns a loop or a branch that needs no Python to decide, or None if the device cannot run it so.

        The result may be merged, or lie in another flow's body. It may fall back on `from_host`, which does the same.
        """

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def time_ms(self, action: Action) -> float:
        """Runs the action, waits for its end, and returns the milliseconds that it took."""
