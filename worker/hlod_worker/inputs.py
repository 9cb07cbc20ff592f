"""Decodes a run's payload into arrays, and fetches those that were uploaded before."""

from typing import Any

from cachetools import LRUCache
from pydantic import ValidationError

from hlod_schemas.jobs import TensorFormat
from hlod_schemas.problems import Diagnostic, ErrorCode, Failure
from hlod_schemas.runs import RunTensors, TensorSet
from hlod_schemas.tensor_files import HANDLE_PREFIX, REFERENCE_PREFIX, load_tensors
from hlod_schemas.tensors import Array, Tensor, TensorHandle, TensorRef
from hlod_schemas.text import decode_object
from hlod_store.tensors import Tensors

Given = Array | TensorRef | TensorHandle


def decode_inputs(payload: bytes, format: TensorFormat) -> TensorSet[Given]:
    return from_json(decode_object(payload)) if format == "json" else from_file(payload)


def from_json(fields: dict[str, Any]) -> TensorSet[Given]:
    given = RunTensors.model_validate({name: fields[name] for name in RunTensors.model_fields if name in fields})
    faults: list[Diagnostic] = []

    def decoded(where: str, tensor: Tensor | TensorRef | TensorHandle) -> Any:
        try:
            return tensor.to_array() if isinstance(tensor, Tensor) else tensor
        except ValueError as error:
            return faults.append(Diagnostic(message=f"{where}: {error}"))

    tensors = given.tensors().map(decoded)
    if faults:
        raise Failure.from_diagnostics(ErrorCode.INVALID_INPUTS, faults)
    return tensors


def from_file(data: bytes) -> TensorSet[Given]:
    arrays, metadata = load_tensors(data)
    given: dict[str, Given] = dict(arrays)
    for entry, value in metadata.items():
        if entry.startswith((REFERENCE_PREFIX, HANDLE_PREFIX)):
            if (name := entry.partition(".")[2]) in given:
                detail = f"the metadata entry {entry!r:.100} names a tensor of the file"
                raise Failure.of(ErrorCode.INVALID_REQUEST, detail)
            given[name] = _stand_in(entry, value)
    return TensorSet.from_named(given, "infeed")


class InputFetcher:
    """Fetches uploaded tensors into the machine's memory, for the runs that cannot leave them on one device."""

    def __init__(self, tensors: Tensors, hot_bytes: int) -> None:
        self._tensors = tensors
        self._hot: LRUCache[str, Array] = LRUCache(hot_bytes, lambda array: array.nbytes + 1024)

    def arrays(self, given: TensorSet[Given]) -> TensorSet[Array]:
        refs = [tensor.ref for _, tensor in given.named("infeed") if isinstance(tensor, TensorRef)]
        missing = self._tensors.missing(refs)
        unknown: list[Diagnostic] = []

        def array_of(where: str, tensor: Given) -> Any:
            if isinstance(tensor, TensorHandle):
                return unknown.append(Diagnostic(message=f"{where}: a handle needs the run field `context`"))
            if not isinstance(tensor, TensorRef):
                return tensor
            if tensor.ref in missing or (array := self._uploaded(tensor.ref)) is None:
                return unknown.append(Diagnostic(message=f"{where}: upload {tensor.ref} to /v1/tensors"))
            return array

        arrays = given.map(array_of)
        if unknown:
            raise Failure.from_diagnostics(ErrorCode.UNKNOWN_TENSOR, unknown)
        return arrays

    def _uploaded(self, ref: str) -> Array | None:
        if (array := self._hot.get(ref)) is not None:
            return array
        if (array := self._tensors.array(ref)) is not None and self._hot.getsizeof(array) <= self._hot.maxsize:
            self._hot[ref] = array
        return array


def _stand_in(entry: str, value: str) -> TensorRef | TensorHandle:
    is_reference = entry.startswith(REFERENCE_PREFIX)
    try:
        return TensorRef(ref=value) if is_reference else TensorHandle(handle=value)
    except ValidationError:
        wanted = "64 hex digits" if is_reference else "a handle"
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"the metadata entry {entry!r:.100} must be {wanted}") from None
