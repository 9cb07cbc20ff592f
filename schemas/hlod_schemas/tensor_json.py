"""Writes JSON that holds arrays a piece at a time, so that it takes little more memory than the text itself."""

import base64
import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic_core import to_json

from hlod_schemas.tensors import DTYPE_NAMES, Array, Encoding, check_values, count_values, raw_bytes, to_values

_BYTES_A_PIECE = 3 << 18  # base64 pads a piece that is not a multiple of 3
_VALUES_A_PIECE = 1 << 14


def dump_json(document: Mapping[str, Any] | Array, encoding: Encoding, preview: int | None = None) -> bytes:
    """Returns the JSON of an array, or of fields that may be lists of arrays. Each is spelled as a `Tensor`."""
    parts = list(_parts(document))
    if encoding == "values":
        check_values([(DTYPE_NAMES[x.dtype], x.shape) for x in parts if not isinstance(x, bytes)], preview)
    text = io.BytesIO()
    for part in parts:
        text.writelines([part] if isinstance(part, bytes) else _tensor(part, encoding, preview))
    return text.getvalue()


def _parts(document: Mapping[str, Any] | Array) -> Iterator[bytes | Array]:
    if not isinstance(document, Mapping):
        yield document
        return
    yield b"{"
    for number, (name, value) in enumerate(document.items()):
        yield b"," * bool(number) + to_json(name) + b":"
        yield from _field(value)
    yield b"}"


def _field(value: Any) -> Iterator[bytes | Array]:
    if isinstance(value, list):
        yield b"["
        for number, item in enumerate(value):
            yield b"," * bool(number)
            yield from _field(item)
        yield b"]"
    else:
        yield value if isinstance(value, np.ndarray) else to_json(value, inf_nan_mode="null")


def _tensor(array: Array, encoding: Encoding, preview: int | None) -> Iterator[bytes]:
    ending = b"}"
    if preview is not None and not 0 < array.size <= preview:
        array, ending = array.reshape(-1)[:preview], b',"full_shape":%b}' % to_json(array.shape)
    yield b'{"dtype":%b,"shape":%b,%b:' % (to_json(DTYPE_NAMES[array.dtype]), to_json(array.shape), to_json(encoding))
    yield from _base64(array) if encoding == "b64" else _values(array)
    yield ending


def _base64(array: Array) -> Iterator[bytes]:
    data = raw_bytes(array).data
    yield b'"'
    for start in range(0, len(data), _BYTES_A_PIECE):
        yield base64.b64encode(data[start : start + _BYTES_A_PIECE])
    yield b'"'


def _values(array: Array) -> Iterator[bytes]:
    dtype = DTYPE_NAMES[array.dtype]
    if count_values(dtype, array.shape) <= _VALUES_A_PIECE:
        yield to_json(to_values(array, dtype))
        return
    rows = _VALUES_A_PIECE // count_values(dtype, array.shape[1:])
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        yield from [to_json(to_values(array[start : start + rows], dtype))[1:-1]] if rows else _values(array[start])
    yield b"]"
