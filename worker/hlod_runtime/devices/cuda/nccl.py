"""NCCL's C interface, through ctypes. CuPy cannot make the non-blocking communicators that an abort needs."""

import ctypes
import os
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from hlod_runtime.errors import DeviceFailure

TYPES = {name: n for n, name in enumerate(("s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16"))}
REDUCTIONS = {name: n for n, name in enumerate(("sum", "prod", "max", "min"))}
IN_PROGRESS = 7  # ncclInProgress
_UNDEFINED = -(2**31)  # NCCL_CONFIG_UNDEF_INT


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_char * 128),)


class Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.17. A later release goes by `size` and `version`, and has defaults for the rest."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
    )

    @classmethod
    def non_blocking(cls) -> "Config":
        return cls(ctypes.sizeof(cls), 0xCAFEBEEF, 21700, 0, _UNDEFINED, _UNDEFINED, _UNDEFINED, None)


_REDUCING = (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
_MESSAGE = (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": _REDUCING,
    "ncclReduceScatter": _REDUCING,
    "ncclAllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
    "ncclSend": _MESSAGE,
    "ncclRecv": _MESSAGE,
}


@cache
def library() -> Any:
    """Loads NCCL, which few programs need."""
    # NCCL would otherwise take most of its memory during a first collective, where no budget could count it.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    loaded = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    for name, arguments in SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    loaded.ncclGetErrorString.restype = loaded.ncclGetLastError.restype = c_char_p
    return loaded


def call(name: str, *arguments: Any) -> None:
    check(name, getattr(library(), name)(*arguments))


def check(what: str, status: int) -> None:
    if status not in (0, IN_PROGRESS):
        # The first says only such things as "unhandled system error". The second may name /dev/shm, for example.
        kind, detail = library().ncclGetErrorString(status), library().ncclGetLastError(None) or b""
        message = b". ".join(filter(None, (kind, detail.strip()))).decode(errors="replace")
        raise DeviceFailure(f"NCCL failed in {what}: {message}")
