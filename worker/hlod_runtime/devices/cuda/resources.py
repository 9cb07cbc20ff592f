"""What the libraries' wrappers share: handles that free themselves, and arguments that are passed by address."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hlod_runtime.devices.base import Device
from hlod_runtime.devices.calls import Action, Buffer, Matrices
from hlod_runtime.dtypes import DTYPES

# These are the values of cudaDataType.
DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "s8": 3, "c64": 4, "c128": 5, "s32": 10, "bf16": 14}
DATA_TYPES |= {"f8e4m3fn": 28, "f8e5m2": 29}


class Handle:
    """A library's object. When nothing refers to it any more it is released, and only then what it `needs`."""

    def __init__(self, address: int, release: Callable[[int], object] = lambda _: None, needs: object = None) -> None:
        self.address = address
        # At exit the driver frees everything, and may be gone before a finalizer runs.
        weakref.finalize(self, _release, release, address, needs).atexit = False


def _release(release: Callable[[int], object], address: int, needs: object) -> None:
    with suppress(Exception):  # after a fault every call fails, and the fault has been reported
        release(address)


Argument = int | Handle | Buffer | Matrices | np.ndarray[Any, Any]


class Call:
    """A function with its arguments as integers. It keeps alive whatever they point to."""

    def __init__(self, function: Callable[..., Any], *arguments: Argument) -> None:
        self._function, self._owners = function, arguments
        self._integers = [integer(argument) for argument in arguments]

    def __call__(self) -> Any:
        return self._function(*self._integers)


def integer(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, np.ndarray):
        return int(argument.ctypes.data)
    return argument.buffer.address if isinstance(argument, Matrices) else argument.address


def scalar(value: complex, dtype: str) -> np.ndarray[Any, Any]:
    """Returns the value as an array on the host, which is where the libraries read their scales."""
    return np.array(value if dtype.startswith("c") else value.real, DTYPES[dtype])


def pointer_table(device: Device, matrices: Matrices) -> Buffer:
    """Returns an array on the device with each matrix's address, which is how batched routines find them."""
    pointers = np.array([matrix.address for matrix in matrices.buffers], np.uint64)
    table = device.reserve(pointers.nbytes)
    device.write(table, pointers.view(np.uint8))
    return Buffer(table.address, table.size, (table, matrices))


def one_by_one(calls: Sequence[Action]) -> Action:
    def run() -> None:
        for call in calls:
            call()

    return run
