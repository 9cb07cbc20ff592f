"""The emulator device. Its memory and its library calls are the host's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from hlod_runtime.bundle import BadBundle
from hlod_runtime.devices.calls import Action, Buffer, Launch
from hlod_runtime.devices.emulator import faults, machine
from hlod_runtime.devices.emulator.machine import LoadedKernel
from hlod_runtime.devices.emulator.traffic import Traffic
from hlod_runtime.devices.host import HostDevice, memory
from hlod_runtime.errors import DeviceFailure
from hlod_targets import DEFAULT_GPU, TARGETS, Target, gpu_targets

_POISON = 0xFF  # a NaN in every float type
_MOST_TRACED_ACCESSES = 1 << 22  # of one block
_PTX_TARGET = re.compile(rb"^\.target (\w+)", re.MULTILINE)


class EmulatorDevice(HostDevice):
    name = "emulator"
    target = DEFAULT_GPU

    def __init__(self) -> None:
        super().__init__()
        self.targets = tuple(target.name for target in gpu_targets())
        self._traffic: list[Traffic] | None = None

    @contextmanager
    def counting_traffic(self) -> Iterator[list[Traffic]]:
        """Gives a list that gains an entry for each launch made inside it. Those launches are much slower."""
        self._traffic = []
        try:
            yield self._traffic
        finally:
            self._traffic = None

    def allocate(self, size: int) -> Buffer:
        """Returns a buffer that is filled with junk, since a GPU's memory does not come zeroed."""
        buffer = super().allocate(size)
        memory.bytes_of(buffer).fill(_POISON)
        return buffer

    def load_kernel(self, files: Mapping[str, bytes], path: str, name: str) -> Any:
        source = str(PurePosixPath(path).with_suffix(".ll"))
        if source not in files:
            raise BadBundle(f"the bundle lacks {source}, which the emulator runs")
        ptx = files.get(str(PurePosixPath(path).with_suffix(".ptx")), b"")
        return machine.load_kernel(name, files[source].decode(errors="replace")), self._target_of(ptx)

    def launch(self, kernel: Any, launch: Launch) -> Action:
        loaded, target = kernel
        if found := list(faults.launch_faults(loaded.code, launch, target)):
            raise DeviceFailure(f"{loaded.name} cannot be launched: {'; '.join(found)}")
        return partial(self._run, _Grid(loaded, launch))

    def _target_of(self, ptx: bytes) -> Target:
        """Gives the target whose limits hold for a kernel. Its PTX names it, and its LLVM IR is the same for all."""
        named = found[1].decode() if (found := _PTX_TARGET.search(ptx)) else ""
        return next((each for each in gpu_targets() if each.architecture == named), TARGETS[self.target])

    def _run(self, grid: "_Grid") -> None:
        with machine.lock:
            if self._traffic is None:
                grid.run()
            else:
                self._traffic.append(grid.count_traffic())


class _Grid:
    def __init__(self, kernel: LoadedKernel, launch: Launch) -> None:
        self.kernel, self.launch, self.machine = kernel, launch, machine.the_machine()
        shared = faults.shared_regions(kernel.code, launch)
        shared_bytes = max((offset + size for offset, size in shared), default=0)
        regions = [(buffer.address, buffer.size) for buffer in launch.arguments if isinstance(buffer, Buffer)]
        regions += [(self.machine["shared"] + offset, size) for offset, size in shared]
        self.regions = np.array(regions, np.int64).reshape(-1, 2)
        self.settings = {
            "kernel": kernel.function.address,
            "regions": self.regions.ctypes.data,
            "blocks": launch.grid[0],
            "threads": launch.block[0],
            "first_turn": 0,
            "end_turn": launch.grid[0],
            "cooperative": int(kernel.code.has_barriers or kernel.code.needs_whole_warps),
            "shared_bytes": shared_bytes + -shared_bytes % 16,
            "trace": 0,
        }

    def run(self, **changes: int) -> None:
        self.machine.run(self.settings | changes)
        if self.machine["fault"]:
            reason = faults.run_fault(self.kernel.code, self.machine, self.regions[:, 1].tolist())
            raise DeviceFailure(f"in the kernel {self.kernel.name}, {reason}")

    def count_traffic(self) -> Traffic:
        addresses, sizes = self.regions[: len(self.launch.arguments)].T.tolist()
        traffic = Traffic(self.kernel.name, sizes, [0] * len(sizes))
        trace = np.empty((_MOST_TRACED_ACCESSES, 3), np.int64)
        start = trace.ctypes.data
        for turn in range(self.launch.grid[0]):
            self.run(first_turn=turn, end_turn=turn + 1, trace=start, trace_end=start + trace.nbytes)
            traffic.add(self.kernel.code, trace[: (self.machine["trace"] - start) // trace.strides[0]], addresses)
        return traffic
