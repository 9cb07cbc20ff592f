"""The names that a program takes from the enums of CUDA's libraries, and what they stand for."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from hlod_ir.diagnostics import Fault

T = TypeVar("T")

WIDE_TYPES = {"CUDA_R_32F": "f32", "CUDA_R_64F": "f64", "CUDA_C_32F": "c64", "CUDA_C_64F": "c128"}
CUDA_TYPES = {"CUDA_R_16F": "f16", "CUDA_R_16BF": "bf16", **WIDE_TYPES}
CUDNN_DTYPES = {
    "CUDNN_DATA_HALF": "f16",
    "CUDNN_DATA_BFLOAT16": "bf16",
    "CUDNN_DATA_FLOAT": "f32",
    "CUDNN_DATA_DOUBLE": "f64",
}
TRANSPOSES = {f"CUBLAS_OP_{letter}": letter for letter in "NTC"}


def choice(keyword: Any, meanings: Mapping[Any, T]) -> T:
    """Returns what a name stands for, and raises Fault if it is not among the `meanings`."""
    if not (isinstance(keyword, Hashable) and keyword in meanings):
        raise Fault(f"{keyword} is not one of {', '.join(map(str, meanings))}")
    return meanings[keyword]
