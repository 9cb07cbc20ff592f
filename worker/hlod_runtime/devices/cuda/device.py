"""The CUDA device: memory, the stream and kernels, through CuPy's bindings of the runtime and the driver."""

import ctypes
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError
from cupy.cuda import driver, runtime

from hlod_runtime.devices.attention import AttentionLibrary
from hlod_runtime.devices.base import ALIGNMENT, Communicator, Device, FftPlan
from hlod_runtime.devices.budget import Budget
from hlod_runtime.devices.calls import Action, Buffer, Fft, Flow, Launch
from hlod_runtime.devices.cuda import collectives, cudnn, loops, memsets
from hlod_runtime.devices.cuda.attention import open_attention
from hlod_runtime.devices.cuda.blas import CudaBlas
from hlod_runtime.devices.cuda.conditional_nodes import Nested
from hlod_runtime.devices.cuda.convolution import CudaConvolutions
from hlod_runtime.devices.cuda.fft import CudaFftPlan
from hlod_runtime.devices.cuda.gemm import CudaGemms
from hlod_runtime.devices.cuda.graphs import Graph
from hlod_runtime.devices.cuda.libraries import Libraries
from hlod_runtime.devices.cuda.library_calls import IMPLEMENTATIONS
from hlod_runtime.devices.cuda.resources import Call, Handle
from hlod_runtime.devices.cuda.staging import Staging
from hlod_runtime.errors import DeviceFailure, DeviceUnavailable, OutOfMemory
from hlod_runtime.tensors import Bytes
from hlod_targets import TARGETS, gpu_targets

_BINDINGS = ("cupy", "nvmath")  # each of their libraries has an exception of its own
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_FOREIGN_CUBIN = (200, 209, 300)  # CUDA_ERROR_INVALID_IMAGE, NO_BINARY_FOR_GPU and INVALID_SOURCE
_USUAL_SHARED_BYTES = 48 << 10  # a function must opt in to more
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute


class _Gpu(NamedTuple):
    model: str
    capability: int  # 90 for sm_90


class CudaDevice(Device):
    blas: CudaBlas
    needs_warm_up = True  # the first run loads kernels and captures graphs

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        self._peers: dict[int, CudaDevice] = {}
        self._cliques: WeakValueDictionary[tuple[int, ...], collectives.Clique] = WeakValueDictionary()
        with self.in_use():
            gpu = _describe(ordinal)
            self.targets = tuple(each.name for each in gpu_targets() if each.capability <= gpu.capability)
            if not self.targets:
                oldest = gpu_targets()[0].name
                raise DeviceUnavailable(f"{self.name} is sm_{gpu.capability}, and the oldest target is {oldest}")
            self.target = self.targets[-1]
            self.hardware = f"{gpu.model} (sm_{gpu.capability})"
            self.plan_device = f"{self.hardware}, {cudnn.version_name()}"
            self.cache_bytes = runtime.getDeviceProperties(ordinal)["l2CacheSize"]
            self.stream = Handle(runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.streamDestroy)
            self._staging = Staging(self.stream)
        self.blas = CudaBlas(self, self.stream)
        self._libraries = Libraries(self, self.stream, self.blas)
        self.convolutions, self.gemms = CudaConvolutions(self.stream), CudaGemms(self.blas, self.hardware)

    @cached_property
    def attention(self) -> AttentionLibrary | None:
        with self.in_use():
            return open_attention(self.stream, self.hardware)

    @contextmanager
    def in_use(self, budget: Budget | None = None) -> Iterator[None]:
        try:
            with super().in_use(budget), _current(self.ordinal):
                yield
        except DynamicLibNotFoundError as error:
            raise DeviceUnavailable(f"{self.name} lacks a library of the `cuda` extra: {error}") from error
        except Exception as error:
            if isinstance(error, cudnn.CudnnError) or type(error).__module__.startswith(_BINDINGS):
                raise DeviceFailure(f"{self.name} failed: {type(error).__name__}: {error}") from error
            raise

    def for_replicas(self, count: int) -> Sequence[Device]:
        if count > (most := self.peer_count()):
            model = _describe(self.ordinal).model
            raise DeviceUnavailable(f"{count} replicas need a GPU each, and there are {most} of {model}")
        return [self, *map(self._peer, _alike(self.ordinal)[: count - 1])]

    def peer_count(self) -> int:
        return 1 + len(_alike(self.ordinal))

    def connect(self, group: Sequence[Device]) -> Sequence[Communicator]:
        gpus = tuple(each for each in group if isinstance(each, CudaDevice))
        clique = self._cliques.get(ordinals := tuple(each.ordinal for each in gpus))
        if clique is None or clique.is_aborted:
            ranks = [(partial(_current, each.ordinal), each.stream) for each in gpus]
            clique = self._cliques[ordinals] = collectives.Clique(ranks)
        return clique.communicators()

    def allocate(self, size: int) -> Buffer:
        try:
            memory = Handle(runtime.malloc(-(-max(size, 1) // ALIGNMENT) * ALIGNMENT), runtime.free)
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise OutOfMemory(f"{self.name} has no room for a buffer of {size:,} bytes") from error
            raise
        return Buffer(memory.address, size, memory)

    def allocate_host(self, size: int) -> Buffer:
        memory = Handle(runtime.hostAlloc(max(size, 1), runtime.hostAllocDefault), runtime.freeHost)
        return Buffer(memory.address, size, memory, on_host=True)

    def write(self, target: Buffer, data: Bytes) -> None:
        self._staging.write(target, data)

    def read(self, source: Buffer) -> Bytes:
        if source.on_host:  # a copy by the driver would take microseconds, in each turn of a loop
            self.synchronize()
            return np.frombuffer(bytearray(ctypes.string_at(source.address, source.size)), np.uint8)
        return self._staging.read(source)

    def has_nan(self, buffer: Buffer, dtype: str) -> bool:
        total = self.blas.sum_of_squares(buffer, dtype)
        return super().has_nan(buffer, dtype) if total is None else math.isnan(total)

    def copy(self, target: Buffer, source: Buffer) -> Action:
        return Call(runtime.memcpyAsync, target, source, source.size, runtime.memcpyDefault, self.stream)

    def clear(self, target: Buffer) -> Action:
        return memsets.clear(target, self.stream)

    def fill(self, target: Buffer, pattern: int) -> Action:
        return memsets.fill(target, pattern, self.stream)

    def load_kernel(self, files: Mapping[str, bytes], path: str, name: str) -> Any:
        """Loads the cubin, or its PTX if the cubin is for another generation of GPUs or too new for the driver."""
        try:
            return _function_in(files[path], name)
        except driver.CUDADriverError as error:
            ptx = files.get(str(PurePosixPath(path).with_suffix(".ptx")))
            if error.status not in _FOREIGN_CUBIN or ptx is None:
                raise
            return _function_in(ptx, name)

    def launch(self, kernel: Any, launch: Launch) -> Action:
        if launch.shared_bytes > (most := TARGETS[self.target].shared_bytes):  # an older target may have more
            shortage = f"{self.name} has {most} bytes of shared memory, not {launch.shared_bytes}"
            raise DeviceUnavailable(f"{shortage}. Compile the module for its own target, {self.target}")
        if launch.shared_bytes > _USUAL_SHARED_BYTES:
            driver.funcSetAttribute(kernel.address, _MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
        # The driver takes a table of the arguments' addresses. Their values follow it in the same array.
        count = len(launch.arguments)
        table = np.zeros(2 * count, np.uint64)
        table[:count] = table.ctypes.data + table.itemsize * np.arange(count, 2 * count)
        table[count:] = [value.address if isinstance(value, Buffer) else value % 2**64 for value in launch.arguments]
        parameters = Handle(table.ctypes.data, needs=(table, launch))
        sizes = (*launch.grid, *launch.block, launch.shared_bytes)
        return Call(driver.launchKernel, kernel, *sizes, self.stream, parameters, 0)

    def library_call(self, target: str) -> Callable[..., Action] | None:
        return partial(IMPLEMENTATIONS[target], self._libraries) if target in IMPLEMENTATIONS else None

    def plan_fft(self, fft: Fft) -> FftPlan:
        return CudaFftPlan(fft, self.stream)

    def merge(self, actions: Sequence[Action]) -> Sequence[Action]:
        merged: list[Action] = []
        for is_control_flow, group in itertools.groupby(actions, lambda action: isinstance(action, Nested)):
            stretch = list(group)
            merged += stretch if is_control_flow or len(stretch) == 1 else [Graph(stretch, self.stream)]
        return merged

    def control_flow(self, flow: Flow, from_host: Action) -> Action | None:
        return loops.control_flow(self, self.stream, flow, from_host)

    def synchronize(self) -> None:
        runtime.streamSynchronize(self.stream.address)

    def time_ms(self, action: Action) -> float:
        start, end = (Handle(runtime.eventCreate(), runtime.eventDestroy) for _ in range(2))
        runtime.eventRecord(start.address, self.stream.address)
        action()
        runtime.eventRecord(end.address, self.stream.address)
        runtime.eventSynchronize(end.address)
        return float(runtime.eventElapsedTime(start.address, end.address))

    def _peer(self, ordinal: int) -> "CudaDevice":
        if ordinal not in self._peers:
            self._peers[ordinal] = CudaDevice(ordinal)
            self._peers[ordinal].known_engines = self.known_engines
        return self._peers[ordinal]


_held = threading.local()


@contextmanager
def _current(ordinal: int) -> Iterator[None]:
    """Makes it this thread's GPU. Only one that was in use is restored, since choosing a GPU takes memory on it."""
    outer, _held.ordinal = getattr(_held, "ordinal", None), ordinal
    try:
        runtime.setDevice(ordinal)
        yield
    finally:
        _held.ordinal = outer
        if outer not in (None, ordinal):
            runtime.setDevice(outer)


@cache
def _describe(ordinal: int) -> _Gpu:
    properties = runtime.getDeviceProperties(ordinal)
    return _Gpu(properties["name"].decode(), 10 * properties["major"] + properties["minor"])


def _alike(ordinal: int) -> list[int]:
    """Returns the other visible GPUs of the same model."""
    others = (other for other in range(runtime.getDeviceCount()) if other != ordinal)
    return [other for other in others if _describe(other) == _describe(ordinal)]


def _function_in(image: bytes, name: str) -> Handle:
    """Loads a cubin or PTX, and returns one of its kernels. With lazy loading, either call may refuse the image."""
    module = Handle(driver.moduleLoadData(image), driver.moduleUnload)
    return Handle(driver.moduleGetFunction(module.address, name), needs=module)
