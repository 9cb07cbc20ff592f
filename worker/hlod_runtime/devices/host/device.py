"""The host device."""

import copy
import platform
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import scipy

from hlod_runtime.bundle import Bundle, Manifest
from hlod_runtime.devices.base import Communicator, Device, FftPlan
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.calls import Action, Buffer, Fft, Flow, Launch
from hlod_runtime.devices.host import control, memory, native, threads
from hlod_runtime.devices.host.blas import HostBlas
from hlod_runtime.devices.host.collectives import HostCommunicator
from hlod_runtime.devices.host.convolution import ENGINES_VERSION, HostConvolutions
from hlod_runtime.devices.host.fft import HostFftPlan
from hlod_runtime.devices.host.gemm import HostGemms
from hlod_runtime.devices.host.kernels import bind_launch
from hlod_runtime.devices.host.library_calls import IMPLEMENTATIONS
from hlod_runtime.errors import DeviceUnavailable
from hlod_runtime.tensors import Bytes

MOST_REPLICAS = 256
_BYTES_A_KERNEL = 40 << 10  # its pages, and the JIT's tables
_BYTES_A_CHARACTER = 20  # of a program's text, once that is parsed and bound
_MEMMOVE = native.libc_function("memmove")
_WMEMSET = native.libc_function("wmemset")  # a wchar_t has 32 bits


class HostDevice(Device):
    """The emulator is this device with its own `name`, `target`, `targets`, `load_kernel` and `launch`."""

    name = "host"
    target = "host"
    targets: tuple[str, ...] = ("host",)

    def __init__(self) -> None:
        super().__init__()
        self.hardware = f"{native.cpu_name()} CPU"
        self.plan_device = f"{self.hardware}, SciPy {scipy.__version__}, engines {ENGINES_VERSION}"
        self.convolutions, self.gemms = HostConvolutions(), HostGemms(self.hardware)
        self._open_libraries()

    def load_kernel(self, files: Mapping[str, bytes], path: str, name: str) -> Any:
        return native.load_function(files[path], name)

    def launch(self, kernel: Any, launch: Launch) -> Action:
        return bind_launch(kernel, launch)

    def code_bytes(self, bundle: Bundle) -> int:
        files = sum(map(len, bundle.files.values()))
        return files + _BYTES_A_KERNEL * len(bundle.manifest.kernels) + _BYTES_A_CHARACTER * len(bundle.program)

    def refusal(self, manifest: Manifest) -> str | None:
        if manifest.target == "host" and (architecture := platform.machine()) != "x86_64":
            return f"the executable was compiled for an x86-64 CPU, and this one is {architecture}"
        if missing := sorted(set(manifest.host_features) - native.features()):
            return f"the executable was compiled for a machine with {', '.join(missing)}, which this one lacks"
        return super().refusal(manifest)

    @contextmanager
    def in_use(self, budget: Budget | None = None) -> Iterator[None]:
        # A program's overflows and NaNs are results like any other.
        with super().in_use(budget), threads.serial_blas(), np.errstate(all="ignore"):
            yield

    def for_replicas(self, count: int) -> Sequence[Device]:
        if count > MOST_REPLICAS:
            raise DeviceUnavailable(f"{self.name} runs at most {MOST_REPLICAS} replicas, and {count} were asked for")
        return [self, *(self._for_another_replica() for _ in range(count - 1))]

    def connect(self, group: Sequence[Device]) -> Sequence[Communicator]:
        return [HostCommunicator(rank) for rank in range(len(group))]

    def allocate(self, size: int) -> Buffer:
        return memory.allocate(size)

    def blank(self, buffer: Buffer) -> Buffer:
        return buffer  # `allocate` has filled it

    def allocate_host(self, size: int) -> Buffer:
        return memory.allocate(size, on_host=True)

    def write(self, target: Buffer, data: Bytes) -> None:
        memory.bytes_of(target)[: data.size] = data

    def read(self, source: Buffer) -> Bytes:
        return memory.bytes_of(source).copy()

    def copy(self, target: Buffer, source: Buffer) -> Action:
        return native.CallList.of(_MEMMOVE, target.address, source.address, source.size, owners=(target, source))

    def clear(self, target: Buffer) -> Action:
        return native.clear(memory.bytes_of(target))

    def fill(self, target: Buffer, pattern: int) -> Action:
        words = target.holding(target.size // 4, "u32")
        return native.CallList.of(_WMEMSET, words.address, pattern, words.size // 4, owners=words)

    def library_call(self, target: str) -> Callable[..., Action] | None:
        return partial(IMPLEMENTATIONS[target], self) if target in IMPLEMENTATIONS else None

    def plan_fft(self, fft: Fft) -> FftPlan:
        return HostFftPlan(fft)

    def merge(self, actions: Sequence[Action]) -> Sequence[Action]:
        return native.splice(actions)

    def control_flow(self, flow: Flow, from_host: Action) -> Action | None:
        return control.as_call_list(flow)

    def synchronize(self) -> None:
        """Does nothing, since the host's work is done when its Action returns."""

    def time_ms(self, action: Action) -> float:
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1e3

    def _open_libraries(self) -> None:
        self.blas = HostBlas(self.workspace)

    def _for_another_replica(self) -> "HostDevice":
        """Returns a device for another replica's thread, which shares all but the lock and the workspace."""
        clone = copy.copy(self)
        clone._lock, clone._workspace = threading.RLock(), None
        clone._open_libraries()
        return clone
