"""Calls into the BLAS and LAPACK that SciPy ships, on memory as it lies."""

import ctypes
from functools import cache

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from hlod_runtime.devices.calls import LAPACK_PREFIXES, Buffer, Matrices
from hlod_runtime.devices.host.native import CallList, Function
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(routine: str, dtype: str, count: int, *arguments: Array | Matrices | Buffer | str | int | complex) -> CallList:
    """Binds a call for each of `count` matrices. Fortran takes even flags, sizes and scales by reference."""
    scalars = np.zeros((len(arguments), 16), np.uint8)
    pointers: list[int | Array] = []
    for argument, slot in zip(arguments, scalars, strict=True):
        if isinstance(argument, Matrices):
            step = argument.stride * DTYPES[argument.dtype].itemsize
            pointers.append(argument.buffer.address + step * np.arange(count))
        elif isinstance(argument, np.ndarray):
            pointers.append(argument.ctypes.data + argument.strides[0] * np.arange(count))
        elif isinstance(argument, Buffer):
            pointers.append(argument.address)
        else:
            if isinstance(argument, str):
                slot[0] = ord(argument)
            elif isinstance(argument, int):
                slot.view(np.int32)[0] = argument
            else:
                slot.view(DTYPES[dtype])[0] = argument if dtype.startswith("c") else argument.real
            pointers.append(slot.ctypes.data)
    return CallList.of(_routine(LAPACK_PREFIXES[dtype] + routine), *pointers, count=count, owners=(scalars, arguments))


@cache
def _routine(name: str) -> Function:
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    return Function(_capsule_pointer(capsule, _capsule_name(capsule)))
