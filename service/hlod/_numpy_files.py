"""Reads NumPy's .npy and .npz files, and never the pickles that they may hold."""

import io
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from hlod_schemas.file_kinds import NPY_MAGIC, ZIP_MAGIC, mistaken_for_tensors
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensors import DTYPE_NAMES, Array

_DAMAGE = (
    *(EOFError, MemoryError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def is_numpy(data: bytes | memoryview) -> bool:
    return data[: len(NPY_MAGIC)] == NPY_MAGIC or (data[:4] == ZIP_MAGIC and ".npz" in str(mistaken_for_tensors(data)))


def load_arrays(file: bytes | Path, name: str) -> dict[str, Array]:
    """Returns the arrays in the file's order. The only one of an .npy file gets `name`, and from a path it is mapped.

    NumPy saves bfloat16 and its like as bare bytes, which stay so here.
    """
    try:
        loaded = np.load(file, mmap_mode="r") if isinstance(file, Path) else np.load(io.BytesIO(file))
        if isinstance(loaded, np.ndarray):
            return {name: _native(name, loaded)}
        with loaded:
            return {key: _native(key, loaded[key]) for key in loaded.files}
    except _DAMAGE as error:
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"this NumPy file cannot be read: {error}") from None


def typed(name: str, array: Array, wanted: np.dtype[np.generic] | None = None) -> Array:
    """Gives bare bytes the wanted type, if NumPy could have saved that so. Raises for a type that HLO lacks."""
    is_bare = array.dtype.kind == "V" and array.dtype.names is None
    if is_bare and wanted is not None and wanted.isbuiltin == 2 and wanted.itemsize == array.itemsize:
        return array.view(wanted)
    if array.dtype not in DTYPE_NAMES:
        advice = ". NumPy does not record types such as bfloat16, but safetensors does" if is_bare else ""
        detail = f"the array {name!r:.100} has the type {array.dtype}, which hlod lacks{advice}"
        raise Failure.of(ErrorCode.INVALID_REQUEST, detail)
    return array


def _native(name: str, array: Array | bytes) -> Array:
    if isinstance(array, bytes):
        raise ValueError(f"{name!r:.100} is not an array")
    return np.asarray(array, array.dtype.newbyteorder("="))
