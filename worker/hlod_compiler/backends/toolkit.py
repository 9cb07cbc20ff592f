"""Finds the parts of the CUDA toolkit that the compiler needs. They come in one of NVIDIA's wheels."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

_PACKAGE = "nvidia-cuda-nvcc-cu12"
LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"
PTXAS = "bin/ptxas"


@cache
def path(part: str) -> Path:
    return Path(str(distribution(_PACKAGE).locate_file(f"nvidia/cuda_nvcc/{part}")))


def version() -> str:
    return distribution(_PACKAGE).version
