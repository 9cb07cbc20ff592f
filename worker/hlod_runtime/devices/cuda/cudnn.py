"""cuDNN's backend API, through ctypes. Everything in it is a descriptor: create it, set attributes, finalize it.

Names are those of cudnn_graph.h without their prefixes, and a test holds the numbers to that header.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from hlod_runtime.devices.cuda.resources import Handle

# CUDNN_TYPE_*, and how an element of each is stored
TYPES: dict[str, tuple[int, Any]] = {
    "HANDLE": (0, np.uint64),
    "DATA_TYPE": (1, np.int32),
    "BOOLEAN": (2, np.bool_),
    "INT64": (3, np.int64),
    "FLOAT": (4, np.float32),
    "DOUBLE": (5, np.float64),
    "VOID_PTR": (6, np.uint64),
    "CONVOLUTION_MODE": (7, np.int32),
    "HEUR_MODE": (8, np.int32),
    "KNOB_TYPE": (9, np.int32),
    "NAN_PROPOGATION": (10, np.int32),
    "NUMERICAL_NOTE": (11, np.int32),
    "POINTWISE_MODE": (14, np.int32),
    "BACKEND_DESCRIPTOR": (15, np.uint64),
    "CHAR": (24, np.uint8),
}
_LINK, _SCALE = "BACKEND_DESCRIPTOR", None  # a scale is a FLOAT or a DOUBLE, as its value is


def _convolution(first: int, *tensors: str) -> dict[str, tuple[int, str | None]]:
    types = {"ALPHA": _SCALE, "BETA": _SCALE, "CONV_DESC": _LINK, **dict.fromkeys(tensors, _LINK)}
    return {name: (first + place, type) for place, (name, type) in enumerate(types.items())}


# CUDNN_BACKEND_*_DESCRIPTOR, and the CUDNN_ATTR_* of each with their types
DESCRIPTORS: dict[str, tuple[int, dict[str, tuple[int, str | None]]]] = {
    "POINTWISE": (
        0,
        {"MODE": (0, "POINTWISE_MODE"), "MATH_PREC": (1, "DATA_TYPE"), "NAN_PROPAGATION": (2, "NAN_PROPOGATION")},
    ),
    "CONVOLUTION": (
        1,
        {
            "COMP_TYPE": (100, "DATA_TYPE"),
            "CONV_MODE": (101, "CONVOLUTION_MODE"),
            "DILATIONS": (102, "INT64"),
            "FILTER_STRIDES": (103, "INT64"),
            "POST_PADDINGS": (104, "INT64"),
            "PRE_PADDINGS": (105, "INT64"),
            "SPATIAL_DIMS": (106, "INT64"),
        },
    ),
    "ENGINE": (
        2,
        {
            "OPERATION_GRAPH": (1300, _LINK),
            "GLOBAL_INDEX": (1301, "INT64"),
            "NUMERICAL_NOTE": (1303, "NUMERICAL_NOTE"),
            "DEVICEPROP": (1307, _LINK),
        },
    ),
    "ENGINECFG": (3, {"ENGINE": (300, _LINK), "KNOB_CHOICES": (302, _LINK)}),
    "ENGINEHEUR": (
        4,
        {
            "MODE": (200, "HEUR_MODE"),
            "OPERATION_GRAPH": (201, _LINK),
            "RESULTS": (202, _LINK),
            "DEVICEPROP": (204, _LINK),
        },
    ),
    "EXECUTION_PLAN": (
        5,
        {
            "HANDLE": (400, "HANDLE"),
            "ENGINE_CONFIG": (401, _LINK),
            "WORKSPACE_SIZE": (402, "INT64"),
            "DEVICEPROP": (407, _LINK),
        },
    ),
    "KNOB_CHOICE": (7, {"KNOB_TYPE": (600, "KNOB_TYPE"), "KNOB_VALUE": (601, "INT64")}),
    "OPERATION_CONVOLUTION_FORWARD": (10, _convolution(700, "W", "X", "Y")),
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": (11, _convolution(712, "DW", "X", "DY")),
    "OPERATION_CONVOLUTION_BACKWARD_DATA": (12, _convolution(706, "W", "DX", "DY")),
    "OPERATION_POINTWISE": (
        13,
        {
            "PW_DESCRIPTOR": (750, _LINK),
            "XDESC": (751, _LINK),
            "BDESC": (752, _LINK),
            "YDESC": (753, _LINK),
            "ALPHA1": (754, _SCALE),
            "ALPHA2": (755, _SCALE),
        },
    ),
    "OPERATIONGRAPH": (15, {"HANDLE": (800, "HANDLE"), "OPS": (801, _LINK)}),
    "VARIANT_PACK": (
        16,
        {"UNIQUE_IDS": (1000, "INT64"), "DATA_POINTERS": (1001, "VOID_PTR"), "WORKSPACE": (1003, "VOID_PTR")},
    ),
    "TENSOR": (
        17,
        {
            "BYTE_ALIGNMENT": (900, "INT64"),
            "DATA_TYPE": (901, "DATA_TYPE"),
            "DIMENSIONS": (902, "INT64"),
            "STRIDES": (903, "INT64"),
            "UNIQUE_ID": (906, "INT64"),
            "IS_VIRTUAL": (907, "BOOLEAN"),
        },
    ),
    "DEVICEPROP": (38, {"JSON_REPRESENTATION": (2702, "CHAR")}),
}

# The other CUDNN_* that are used
ENUMS = {
    "DATA_FLOAT": 0,
    "DATA_DOUBLE": 1,
    "DATA_HALF": 2,
    "DATA_BFLOAT16": 9,
    "CONVOLUTION": 0,
    "CROSS_CORRELATION": 1,
    "PROPAGATE_NAN": 1,
    "POINTWISE_ADD": 0,
    "POINTWISE_RELU_FWD": 100,
    "HEUR_MODE_FALLBACK": 2,
    "HEUR_MODE_A": 3,
    "NUMERICAL_NOTE_TENSOR_CORE": 0,
    "NUMERICAL_NOTE_DOWN_CONVERT_INPUTS": 1,
    "NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION": 2,
    "NUMERICAL_NOTE_NONDETERMINISTIC": 4,
    "STATUS_BAD_PARAM": 2000,
    "STATUS_NOT_SUPPORTED": 3000,
}

_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cudnnCreate": (c_void_p,),
    "cudnnDestroy": (c_void_p,),
    "cudnnSetStream": (c_void_p, c_void_p),
    "cudnnBackendCreateDescriptor": (c_int, c_void_p),
    "cudnnBackendDestroyDescriptor": (c_void_p,),
    "cudnnBackendSetAttribute": (c_void_p, c_int, c_int, c_int64, c_void_p),
    "cudnnBackendGetAttribute": (c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p),
    "cudnnBackendFinalize": (c_void_p,),
    "cudnnBackendExecute": (c_void_p, c_void_p, c_void_p),
}


class CudnnError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.is_refusal = status // 1000 * 1000 in (ENUMS["STATUS_BAD_PARAM"], ENUMS["STATUS_NOT_SUPPORTED"])

    def __str__(self) -> str:
        return str(self.args[1])


class Descriptor(Handle):
    """Finalized with the attributes that it is given. With none, it is there for cuDNN to fill."""

    def __init__(self, kind: str, **attributes: Any) -> None:
        number, self._attributes = DESCRIPTORS[kind]
        created = c_void_p()
        library().cudnnBackendCreateDescriptor(number, ctypes.byref(created))
        super().__init__(created.value or 0, library().cudnnBackendDestroyDescriptor, needs=attributes)
        for name, value in attributes.items():
            self._set(name, value if isinstance(value, list | tuple | bytes) else [value])
        if attributes:
            library().cudnnBackendFinalize(self.address)

    def numbers(self, name: str, most: int = 1) -> list[int]:
        values = np.zeros(most, TYPES[self._attributes[name][1] or ""][1])
        return list(values[: self._get(name, values)].tolist())

    def descriptors(self, name: str, kind: str, most: int = 1) -> list["Descriptor"]:
        blanks = [Descriptor(kind) for _ in range(most)]
        return blanks[: self._get(name, np.array([blank.address for blank in blanks], np.uint64))]

    def _set(self, name: str, values: Sequence[Any]) -> None:
        number, type = self._attributes[name]
        code, storage = TYPES[type or ("FLOAT" if isinstance(values[0], np.float32) else "DOUBLE")]
        array = np.array(
            [ENUMS[each] if isinstance(each, str) else getattr(each, "address", each) for each in values], storage
        )
        if array.size:
            library().cudnnBackendSetAttribute(self.address, number, code, array.size, array.ctypes.data)

    def _get(self, name: str, into: np.ndarray[Any, Any]) -> int:
        (number, type), count = self._attributes[name], c_int64()
        answer = ctypes.byref(count), into.ctypes.data
        library().cudnnBackendGetAttribute(self.address, number, TYPES[type or ""][0], into.size, *answer)
        return min(count.value, into.size)


def create_handle(stream: Handle) -> Handle:
    created = c_void_p()
    library().cudnnCreate(ctypes.byref(created))
    handle = Handle(created.value or 0, library().cudnnDestroy, needs=stream)
    library().cudnnSetStream(handle.address, stream.address)
    return handle


def version_name() -> str:
    """Returns cuDNN's name and version, or "no cuDNN". A machine without it still runs all but convolutions."""
    try:
        version = library().cudnnGetVersion()
    except DynamicLibNotFoundError:
        return "no cuDNN"
    return f"cuDNN {version // 10000}.{version // 100 % 100}.{version % 100}"


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cudnn").abs_path)
    loaded.cudnnGetVersion.restype, loaded.cudnnGetErrorString.restype = c_size_t, c_char_p
    for name, parameters in _PROTOTYPES.items():
        function = getattr(loaded, name)
        function.argtypes, function.errcheck = parameters, _check
    return loaded


def _check(status: int, function: Any, arguments: object) -> None:
    if status:
        detail = ctypes.create_string_buffer(1024)
        library().cudnnGetLastErrorString(detail, c_size_t(len(detail)))
        words = library().cudnnGetErrorString(status) + b": " + detail.value
        raise CudnnError(status, f"{function.__name__}: {words.decode(errors='replace').strip()}")
