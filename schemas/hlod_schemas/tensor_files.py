"""Reads and writes safetensors files that hold arrays of any HLO type."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import safetensors

from hlod_schemas.file_kinds import mistaken_for_tensors
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensors import DTYPE_NAMES, DTYPES, Array, from_raw_bytes, raw_bytes

MEDIA_TYPE = "application/x-safetensors"
REFERENCE_PREFIX = "ref."  # in a run's inputs, the metadata entry `ref.<name>` stands for a tensor that was uploaded
HANDLE_PREFIX = "handle."  # likewise for a tensor in a context. In a result, the entry is {handle, dtype, shape}
FIELDS = "fields"  # the metadata entry of a run's inputs that may hold `keep`, `steps`, `feed` and `release`, in JSON
REPORT = "report"  # the metadata entry of a run's result that holds its RunReport

# safetensors lacks these types, or packs them. They travel as another, and the metadata `dtype.<name>` names them.
_STORED_AS = {"s2": "u8", "s4": "u8", "u2": "u8", "u4": "u8", "c128": "f64"}
_STORED_AS |= dict.fromkeys(("f4e2m1fn", "f6e2m3fn", "f6e3m2fn", "f8e3m4", "f8e4m3", "f8e4m3b11fnuz"), "u8")
_BY_CODE = {
    safetensors.TensorSpec(dtype=dtype.name, shape=[0], data_ptr=0, data_len=0).dtype: name
    for name, dtype in DTYPES.items()
    if name not in _STORED_AS
}
_MOST_HEADER_BYTES = 100_000_000  # the library's own limit


class TensorFile(NamedTuple):
    arrays: dict[str, Array]
    metadata: dict[str, str]


def dump_tensors(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    notes = dict(metadata or {})
    buffers = {name: raw_bytes(array) for name, array in arrays.items()}  # kept alive while their addresses are in use
    specs = {}
    for name, array in arrays.items():
        dtype, data = DTYPE_NAMES[array.dtype], buffers[name]
        if dtype in _STORED_AS:
            notes[f"dtype.{name}"] = dtype
        specs[name] = safetensors.TensorSpec(
            dtype=DTYPES[_STORED_AS.get(dtype, dtype)].name,
            shape=[*array.shape, 2] if dtype == "c128" else array.shape,
            data_ptr=data.ctypes.data,
            data_len=data.nbytes,
        )
    return bytes(safetensors.serialize(specs, metadata=notes or None))


def load_tensors(data: bytes) -> TensorFile:
    try:
        tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
        # The library has checked the header by now, but gives its metadata only for files on disk.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        metadata = header.get("__metadata__") or {}
        arrays = {name: _array(name, metadata.get(f"dtype.{name}"), **tensors[name]) for name in sorted(tensors)}
    except (safetensors.SafetensorError, ValueError) as error:
        raise _invalid(data, error) from None
    return TensorFile(arrays, metadata)


def view_tensors(data: memoryview) -> dict[str, Array]:
    """Returns a file's arrays as views of it. The library would copy them, and a model may not fit twice."""
    try:
        header, start = _header(data)
        metadata, arrays = header.pop("__metadata__", None) or {}, {}
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            if min(first, *entry["shape"], 0) < 0:
                raise ValueError(f"tensor {name!r} has a negative size")
            part = data[start + first : start + end]
            arrays[name] = _array(name, metadata.get(f"dtype.{name}"), entry["dtype"], entry["shape"], part)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _invalid(data, error) from None
    return arrays


def peek_metadata(data: bytes) -> dict[str, Any]:
    """Returns a file's metadata without reading its tensors, or nothing if it is not a valid file."""
    with suppress(AttributeError, RecursionError, TypeError, ValueError):
        return dict(_header(memoryview(data))[0].get("__metadata__") or {})
    return {}


def file_header(dtype: str, shape: Sequence[int]) -> bytes:
    """Returns what precedes a tensor's bytes in a file that holds it alone, under the name `0`."""
    code = next(code for code, name in _BY_CODE.items() if name == _STORED_AS.get(dtype, dtype))
    offsets = [0, math.prod(shape) * DTYPES[dtype].itemsize]
    entry = {"dtype": code, "shape": [*shape, 2] if dtype == "c128" else shape, "data_offsets": offsets}
    text = json.dumps({"0": entry} | ({"__metadata__": {"dtype.0": dtype}} if dtype in _STORED_AS else {})).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _invalid(data: bytes | memoryview, error: Exception) -> Failure:
    reason = f"it is {kind}" if (kind := mistaken_for_tensors(data)) else error
    return Failure.of(ErrorCode.INVALID_REQUEST, f"this is not a valid safetensors file: {reason}")


def _header(data: memoryview) -> tuple[Any, int]:
    end = 8 + int.from_bytes(data[:8], "little")
    if end > min(len(data), _MOST_HEADER_BYTES):
        raise ValueError("its header is cut short, or too long")
    return json.loads(bytes(data[8:end])), end


def _array(name: str, stands_for: str | None, dtype: str, shape: list[int], data: bytearray | memoryview) -> Array:
    if dtype not in _BY_CODE:
        raise ValueError(f"tensor {name!r} has the type {dtype}, which hlod lacks")
    if stands_for is not None and _STORED_AS.get(stands_for) != _BY_CODE[dtype]:
        raise ValueError(f"tensor {name!r} has the type {dtype}, which cannot stand for {stands_for!r}")
    return from_raw_bytes(data, stands_for or _BY_CODE[dtype], shape[:-1] if stands_for == "c128" else shape)
