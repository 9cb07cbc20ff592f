"""Says which hardware, driver and libraries are behind a device."""

import ctypes
import socket
from collections.abc import Callable
from importlib import import_module, metadata
from typing import NamedTuple

import numpy as np

from hlod_runtime.devices.base import Device

_MISSING = "missing"
_VERSION_PARTS = (0, 1, 2)  # MAJOR_VERSION, MINOR_VERSION and PATCH_LEVEL in libraryPropertyType


class Gpu(NamedTuple):
    model: str
    capability: int  # 90 for sm_90
    memory_bytes: int


class Description(NamedTuple):
    hardware: str
    identity: str  # tells apart two cards of one model
    versions: dict[str, str]  # of the driver and the libraries


def gpu_of(device: Device) -> Gpu | None:
    """Returns the GPU behind the device, or None for the host and the emulator."""
    if (ordinal := _ordinal(device)) is None:
        return None
    from cupy.cuda import runtime

    found = runtime.getDeviceProperties(ordinal)
    return Gpu(found["name"].decode(), 10 * found["major"] + found["minor"], found["totalGlobalMem"])


def describe(device: Device) -> Description:
    """Loads each of the device's libraries to ask for its version. One that cannot be loaded is `missing`."""
    if (gpu := gpu_of(device)) is None:
        return Description(device.plan_device, socket.gethostname(), {"NumPy": np.__version__})
    from hlod_runtime.devices import gpu_count

    hardware = f"{gpu.model} (sm_{gpu.capability}, {gpu.memory_bytes / 2**30:.0f} GiB), 1 of {gpu_count()} visible"
    identity = _attempt(lambda: _uuid(_ordinal(device) or 0), f"{socket.gethostname()} {device.name}")
    return Description(hardware, identity, {name: _attempt(ask, _MISSING) for name, ask in _VERSIONS.items()})


def _ordinal(device: Device) -> int | None:
    kind, _, ordinal = device.name.partition(":")
    return int(ordinal) if kind == "cuda" else None


def _attempt(ask: Callable[[], str], otherwise: str) -> str:
    try:
        return ask()
    except Exception:  # each binding has its own ways to say that a library or a function is not there
        return otherwise


def _uuid(ordinal: int) -> str:
    """Asks the driver, since CuPy reads the UUID in its properties as a C string."""
    driver, handle, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), ordinal) or driver.cuDeviceGetUuid_v2(uuid, handle):
        raise OSError("the driver gives no UUID")
    return uuid.raw.hex()


def _driver() -> str:
    """Asks NVML, since CUDA's own calls give only the newest CUDA that the driver supports."""
    nvml, version = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2():
        raise OSError("NVML cannot start")
    status = nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    if status:
        raise OSError("NVML gives no version")
    return version.value.decode()


def _cuda(function: str) -> str:
    number = getattr(import_module("cupy.cuda.runtime"), function)()
    return f"{number // 1000}.{number % 1000 // 10}"


def _math_library(name: str) -> str:
    bindings = import_module(f"nvmath.bindings.{name}")
    return ".".join(str(bindings.get_property(part)) for part in _VERSION_PARTS)


def _cudnn() -> str:
    name = str(import_module("hlod_runtime.devices.cuda.cudnn").version_name())
    return name.removeprefix("cuDNN ") if name.startswith("cuDNN") else _MISSING


def _nccl() -> str:
    import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nccl")
    number = import_module("cupy_backends.cuda.libs.nccl").get_version()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


_VERSIONS: dict[str, Callable[[], str]] = {
    "driver": _driver,
    "driver's CUDA": lambda: _cuda("driverGetVersion"),
    "CUDA runtime": lambda: _cuda("runtimeGetVersion"),
    "cuBLAS": lambda: _math_library("cublas"),
    "cuSOLVER": lambda: _math_library("cusolver"),
    "cuSPARSE": lambda: _math_library("cusparse"),
    "cuFFT": lambda: _math_library("cufft"),
    "cuDNN": _cudnn,
    "cuDNN frontend": lambda: metadata.version("nvidia-cudnn-frontend"),
    "NCCL": _nccl,
    "CuPy": lambda: str(import_module("cupy").__version__),
    "nvmath": lambda: str(import_module("nvmath").__version__),
}
