"""The memory of a device and of its peers, and the arrays that lie across them in shards."""

from collections.abc import Callable
from dataclasses import dataclass

from hlod_runtime import shards
from hlod_runtime.arrays import DeviceArray, DeviceMemory
from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices.base import Device
from hlod_runtime.tensors import Array


@dataclass(eq=False, slots=True)
class ShardedArray:
    spec: TensorSpec  # of one shard
    shards: list[DeviceArray]  # by device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shards[0].shape if self.spec.dynamic else self.spec.whole.shape  # a dynamic array is never split

    @property
    def is_deleted(self) -> bool:
        return any(shard.is_deleted for shard in self.shards)


KeptArray = DeviceArray | ShardedArray


class DeviceGroup:
    """One thread at a time may use it, inside the first device's `in_use`. Peers are opened when they are needed.

    `limit` is for each GPU. Devices that are threads share the machine's memory, and so one limit.
    """

    def __init__(self, device: Device, limit: int | None = None, evict: Callable[[], bool] = lambda: False) -> None:
        self._evict = evict
        self.first = DeviceMemory(device, limit, self._reclaim)
        self._memories = [self.first]
        self._shares_memory = device.peer_count() == 1

    @property
    def used(self) -> int:
        return self.first.used if self._shares_memory else sum(memory.used for memory in self._memories)

    def memories(self, count: int) -> list[DeviceMemory]:
        """Returns those of the first `count` devices. Raises DeviceUnavailable if there are too few."""
        if count > len(self._memories):
            peers = self.first.device.for_replicas(count)[len(self._memories) :]
            shared = self.first if self._shares_memory else None
            self._memories += [DeviceMemory(peer, self.first.limit, self._reclaim, shared) for peer in peers]
        return self._memories[:count]

    def bytes_of(self, spec: TensorSpec) -> int:
        """Returns how much of the limit such an array takes."""
        return spec.nbytes * (spec.sharding.devices if spec.sharding and self._shares_memory else 1)

    def put(self, spec: TensorSpec, array: Array) -> KeptArray:
        """Copies a whole array to the first device or, if the spec has a sharding, each shard to its own."""
        if spec.sharding is None:
            return self.first.put(spec, array)
        placed = ShardedArray(spec, [])
        try:
            for memory, shard in zip(self.memories(spec.sharding.devices), shards.split(spec, array), strict=True):
                with memory.device.in_use():
                    placed.shards.append(memory.put(spec, shard))
        except BaseException:
            self.release(placed)
            raise
        return placed

    def read(self, array: KeptArray) -> Array:
        if isinstance(array, DeviceArray):
            return self.first.read(array)

        def shard_on(number: int) -> Array:
            with self._memories[number].device.in_use():
                return self._memories[number].read(array.shards[number])

        return shards.join(array.spec, shard_on)

    def release(self, array: KeptArray) -> None:
        for memory, shard in zip(
            self._memories, [array] if isinstance(array, DeviceArray) else array.shards, strict=False
        ):
            memory.release(shard)

    def free_spares(self) -> bool:
        return sum(memory.free_spares() for memory in self._memories) > 0

    def _reclaim(self) -> bool:
        return self.free_spares() or self._evict()
