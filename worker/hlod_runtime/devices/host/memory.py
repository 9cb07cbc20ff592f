"""Host buffers, and NumPy's views of them."""

import ctypes
from collections.abc import Sequence

import numpy as np

from hlod_runtime.devices.base import ALIGNMENT
from hlod_runtime.devices.calls import Buffer, Matrices
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import OutOfMemory
from hlod_runtime.tensors import Array, Bytes


def allocate(size: int, on_host: bool = False) -> Buffer:
    try:
        memory = np.zeros(size + 2 * ALIGNMENT, np.uint8)
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"this machine cannot give the program a buffer of {size:,} bytes") from error
    return Buffer(memory.ctypes.data + -memory.ctypes.data % ALIGNMENT, size, memory, on_host)


def bytes_of(buffer: Buffer) -> Bytes:
    assert isinstance(buffer.owner, np.ndarray)
    start = buffer.address - ctypes.addressof(ctypes.c_char.from_buffer(buffer.owner.data))
    return buffer.owner[start : start + buffer.size]


def array_of(buffer: Buffer, dtype: str, shape: Sequence[int], strides: Sequence[int] | None = None) -> Array:
    """Returns a NumPy view of the buffer. Strides are in elements."""
    element = DTYPES[dtype]
    steps = None if strides is None else [stride * element.itemsize for stride in strides]
    return np.ndarray(shape, element, bytes_of(buffer).data, strides=steps)


def stack_of(matrices: Matrices) -> Array:
    """Returns a NumPy view of the matrices, indexed by matrix, row and column."""
    shape = (matrices.count, matrices.rows, matrices.columns)
    return array_of(matrices.buffer, matrices.dtype, shape, (matrices.stride, 1, matrices.ld))
