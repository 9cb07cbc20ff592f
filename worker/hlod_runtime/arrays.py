"""Arrays that stay on a device between runs, and the memory that they and the executables share."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from hlod_runtime import tensors
from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.calls import Buffer
from hlod_runtime.errors import BadInputs, OutOfMemory
from hlod_runtime.tensors import Array

_MOST_SPARES = 2  # of one result. A loop that does not donate takes turns between two or three buffers
_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Allocation:
    buffer: Buffer
    home: Hashable = None  # the executable's result that it was made for, and that may use it again
    is_bound: bool = False  # whether a program has ever been bound to its address
    serial: int = field(default_factory=_serials.__next__)  # unlike an address, it is never used again


@dataclass(eq=False, slots=True)
class DeviceArray:
    """An array on a device. Its value never changes: a run that updates it in place takes its memory away."""

    spec: TensorSpec
    shape: tuple[int, ...]  # the real sizes, where `spec` has only bounds
    allocation: Allocation | None
    serial: int = field(default_factory=_serials.__next__)

    @property
    def is_deleted(self) -> bool:
        return self.allocation is None

    @property
    def buffer(self) -> Buffer:
        if self.allocation is None:
            raise BadInputs("the array has been donated or released")
        return self.allocation.buffer


class MemoryUser(Protocol):
    scratch_bytes: int

    def forget(self, allocation: Allocation) -> None:
        """Drops whatever is bound to the allocation."""


class DeviceMemory:
    """Counts and recycles one device's memory. One thread at a time may use it, inside the device's `in_use`.

    When memory is short it calls `evict`, which frees something and returns whether it could. With `counted_with`,
    the two devices' memory is counted together.
    """

    def __init__(
        self,
        device: Device,
        limit: int | None = None,
        evict: Callable[[], bool] = lambda: False,
        counted_with: "DeviceMemory | None" = None,
    ) -> None:
        self.device, self.limit = device, limit
        self._budget: Budget = counted_with._budget if counted_with else Budget()
        self._evict = evict
        self._users: set[MemoryUser] = set()
        self._spares: dict[Hashable, list[Allocation]] = {}
        self._scratch: Allocation | None = None
        self._scratch_owner = ""

    @property
    def used(self) -> int:
        return self._budget.taken

    @used.setter
    def used(self, size: int) -> None:
        self._budget.taken = size

    def put(self, spec: TensorSpec, array: Array) -> DeviceArray:
        allocation = self.allocate(spec.nbytes)
        self.device.write(allocation.buffer, tensors.pack(spec, array))
        return DeviceArray(spec, array.shape, allocation)

    def read(self, array: DeviceArray) -> Array:
        return tensors.unpack(array.spec, self.device.read(array.buffer.view(0, array.spec.nbytes)))

    def adopt(self, spec: TensorSpec, allocation: Allocation) -> DeviceArray:
        """Returns the array that a run has left in the allocation."""
        if not spec.dynamic:
            return DeviceArray(spec, spec.shape, allocation)
        sizes = self.device.read(allocation.buffer.view(spec.sizes_offset, 4 * len(spec.shape))).view(np.int32)
        real = (min(max(int(sizes[d]), 0), most) if d in spec.dynamic else most for d, most in enumerate(spec.shape))
        return DeviceArray(spec, tuple(real), allocation)

    def release(self, array: DeviceArray) -> None:
        allocation, array.allocation = array.allocation, None
        if allocation:
            self.recycle(allocation)

    def allocate(self, size: int, home: Hashable = None) -> Allocation:
        """Returns memory that holds nobody's bytes, except perhaps those of an earlier result of the same `home`.

        The oldest spare is taken, so that a loop comes back to the addresses that its program is bound to.
        """
        if spares := self._spares.get(home):
            spares.remove(oldest := min(spares, key=lambda spare: spare.serial))
            return oldest
        while self.limit is not None and self.used + size > self.limit:
            if size > self.limit or not self.reclaim():
                needed = f"{self.used + size:,} bytes of memory with all that is in use on {self.device.name}"
                raise OutOfMemory(f"the run needs at least {needed}, and the limit is {self.limit:,}")
        while True:
            try:
                buffer = self.device.blank(self.device.allocate(size))
                break
            except OutOfMemory:
                if not self.reclaim():
                    raise
        self.used += size
        return Allocation(buffer, home)

    def recycle(self, allocation: Allocation) -> None:
        spares = self._spares.get(allocation.home)
        if spares is not None and len(spares) < _MOST_SPARES:
            spares.append(allocation)
        else:
            self.free(allocation)

    def free(self, allocation: Allocation) -> None:
        self.used -= allocation.buffer.size
        for user in self._users if allocation.is_bound else ():
            user.forget(allocation)

    def scratch(self, size: int, owner: str) -> Allocation:
        """Returns the scratch memory that all executables share. It is wiped when it passes to another owner."""
        if self._scratch and self._scratch.buffer.size < size:
            self._free_scratch()
        if self._scratch is None:
            self._scratch = self.allocate(size)
        elif owner != self._scratch_owner:
            self.device.wipe(self._scratch.buffer)
        self._scratch_owner = owner
        return self._scratch

    def reclaim(self) -> bool:
        """Frees some memory that no run needs, and returns whether there was any."""
        return self.free_spares() or self._evict()

    def free_spares(self) -> bool:
        before = sum(map(len, self._spares.values()))
        for spares in self._spares.values():
            while spares:
                self.free(spares.pop())
        return before > 0

    def add_user(self, user: MemoryUser, homes: list[Hashable]) -> None:
        self._users.add(user)
        self._spares.update((home, []) for home in homes)

    def remove_user(self, user: MemoryUser, homes: list[Hashable]) -> None:
        self._users.remove(user)
        for home in homes:
            for spare in self._spares.pop(home):
                self.free(spare)
        needed = max((each.scratch_bytes for each in self._users), default=0)
        if self._scratch and self._scratch.buffer.size > 2 * needed:
            self._free_scratch()
        self.device.release_workspace()

    def _free_scratch(self) -> None:
        assert self._scratch
        self.free(self._scratch)
        self._scratch = None
