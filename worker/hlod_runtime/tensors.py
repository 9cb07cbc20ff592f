"""Logical arrays, as callers see them, to and from the bytes of a buffer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlod_runtime.bundle import Manifest, TensorSpec
from hlod_runtime.dtypes import DTYPES

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_VALUE_BITS = {"s2": 0x3, "u2": 0x3, "s4": 0xF, "u4": 0xF, "f4e2m1fn": 0xF, "f6e2m3fn": 0x3F, "f6e3m2fn": 0x3F}


def mismatches(specs: Sequence[TensorSpec], arrays: Sequence[Array]) -> Iterator[str]:
    if len(arrays) != len(specs):
        yield f"the number of inputs must be {len(specs)}, but is {len(arrays)}"
    for number, (spec, array) in enumerate(zip(specs, arrays, strict=False)):
        if fault := mismatch(spec, array):
            yield f"input {number} {fault}"


def mismatch(spec: TensorSpec, array: Array) -> str | None:
    fits = array.ndim == len(spec.shape) and all(
        size <= bound if dimension in spec.dynamic else size == bound
        for dimension, (size, bound) in enumerate(zip(array.shape, spec.shape, strict=True))
    )
    if fits and array.dtype == DTYPES[spec.dtype]:
        return None
    wanted = ",".join("<=" * (dimension in spec.dynamic) + str(size) for dimension, size in enumerate(spec.shape))
    given = ",".join(map(str, array.shape))
    return f"must be {spec.dtype}[{wanted}], but is {DTYPE_NAMES.get(array.dtype, array.dtype)}[{given}]"


def placeholder(dtype: str, shape: tuple[int, ...]) -> Array:
    """Returns an array of that type and shape, which takes no memory."""
    return np.broadcast_to(np.zeros((), DTYPES[dtype]), shape)


def pack(spec: TensorSpec, array: Array) -> Bytes:
    """Returns the array's bytes in the device's layout. They may share its memory, so they must only be read."""
    if not spec.dynamic:
        return _canonical(spec, np.ascontiguousarray(array.transpose(spec.layout[::-1])).reshape(-1).view(np.uint8))
    data = np.zeros(spec.nbytes, np.uint8)
    _logical(spec, data)[tuple(map(slice, array.shape))] = array
    data = _canonical(spec, data)
    data[spec.sizes_offset :].view(np.int32)[:] = array.shape
    return data


def unpack(spec: TensorSpec, data: Bytes) -> Array:
    array = _logical(spec, _canonical(spec, data))
    if spec.dynamic:
        sizes = data[spec.sizes_offset : spec.nbytes].view(np.int32).tolist()
        array = array[tuple(slice(max(sizes[d], 0) if d in spec.dynamic else None) for d in range(array.ndim))]
    return np.asarray(array, order="C")


def random_inputs(manifest: Manifest, seed: int = 0) -> list[Array]:
    """Draws normal floats, and integers that are small enough to serve as indices and trip counts."""
    generator = np.random.default_rng(seed)

    def draw(spec: TensorSpec) -> Array:
        dtype, count = DTYPES[spec.dtype], math.prod(spec.shape)
        values: Array
        if spec.dtype[0] in "psu":
            values = generator.integers(2 if spec.dtype in ("pred", "s2", "u2") else 8, size=count, dtype=np.uint8)
        elif spec.dtype[0] == "c":
            values = generator.standard_normal(2 * count).view(np.complex128)
        else:
            values = generator.standard_normal(count, np.float32)
        return values.astype(dtype, copy=False).reshape(spec.shape)

    return [draw(spec.whole) for spec in manifest.parameters]


def _logical(spec: TensorSpec, data: Bytes) -> Array:
    major_to_minor = spec.layout[::-1]
    physical = data[: spec.data_bytes].view(DTYPES[spec.dtype]).reshape([spec.shape[d] for d in major_to_minor])
    return physical.transpose([major_to_minor.index(d) for d in range(len(spec.shape))])


def _canonical(spec: TensorSpec, data: Bytes) -> Bytes:
    """Elements narrower than a byte, with their spare bits zero."""
    if spec.dtype == "pred":
        return data.astype(np.bool_).view(np.uint8)
    return data & np.uint8(_VALUE_BITS[spec.dtype]) if spec.dtype in _VALUE_BITS else data
