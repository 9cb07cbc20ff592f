"""The devices. Each is imported when it is opened, since each needs packages that the others do not."""

import re

from hlod_runtime.devices.base import Device
from hlod_runtime.errors import DeviceUnavailable


def open_device(name: str) -> Device:
    """Opens `host`, `emulator` or `cuda:N`. Keep the device, since it remembers the plans that it has used."""
    if name == "host":
        from hlod_runtime.devices.host import HostDevice

        return HostDevice()
    if name == "emulator":
        from hlod_runtime.devices.emulator import EmulatorDevice

        return EmulatorDevice()
    found = re.fullmatch(r"cuda:([0-9]{1,4})", name)
    if not found:
        raise DeviceUnavailable(f"there is no device {name!r}; devices are named host, emulator and cuda:N")
    count, obstacle = _look_for_gpus()
    if int(found[1]) >= count:
        raise DeviceUnavailable(f"there is no {name}: this process sees {count} GPUs{obstacle}")
    try:
        from hlod_runtime.devices.cuda import CudaDevice
    except ImportError as error:  # CuPy brings nvmath-python with it only from 14.3 on
        raise DeviceUnavailable(f"{name} needs the `cuda` extra's packages, nvmath-python too: {error}") from error
    return CudaDevice(int(found[1]))


def gpu_count() -> int:
    return _look_for_gpus()[0]


def _look_for_gpus() -> tuple[int, str]:
    """Returns the number of GPUs, and if there are none, the reason as the end of a sentence."""
    try:
        from cupy.cuda import runtime

        return int(runtime.getDeviceCount()), ""
    except Exception as error:  # no CuPy, no driver, or one of the many ways in which the two can disagree
        return 0, f", for want of a GPU, its driver or the `cuda` extra ({' '.join(str(error).split())})"
