"""Decodes a run's payload into arrays, and fetches those that were uploaded before."""

from typing import Any

from cachetools import LRUCache
from pydantic import ValidationError

from hlod_schemas.problems import Diagnostic, ErrorCode, Failure
from hlod_schemas.runs import RunTensors, TensorSet
from hlod_schemas.tensor_files import REFERENCE_PREFIX, load_tensors
from hlod_schemas.tensors import Array, Tensor, TensorRef
from hlod_store.tensors import Tensors

_Input = Tensor | TensorRef | Array


class InputDecoder:
    def __init__(self, tensors: Tensors, hot_bytes: int) -> None:
        self._tensors = tensors
        self._hot: LRUCache[str, Array] = LRUCache(hot_bytes, lambda array: array.nbytes + 1024)

    def from_json(self, fields: dict[str, Any]) -> TensorSet[Array]:
        given = RunTensors.model_validate({name: fields[name] for name in RunTensors.model_fields if name in fields})
        return self._arrays(given.tensors().map(lambda _, tensor: tensor))

    def from_file(self, data: bytes) -> TensorSet[Array]:
        arrays, metadata = load_tensors(data)
        given: dict[str, _Input] = dict(arrays)
        for entry, ref in metadata.items():
            if entry.startswith(REFERENCE_PREFIX):
                given[entry.removeprefix(REFERENCE_PREFIX)] = _reference(entry, ref, arrays)
        return self._arrays(TensorSet.from_named(given, "infeed"))

    def _arrays(self, given: TensorSet[_Input]) -> TensorSet[Array]:
        refs = [tensor.ref for _, tensor in given.named("infeed") if isinstance(tensor, TensorRef)]
        missing = self._tensors.missing(refs)
        unknown: list[Diagnostic] = []
        faults: list[Diagnostic] = []

        def array_of(where: str, tensor: _Input) -> Any:
            if isinstance(tensor, TensorRef):
                if tensor.ref in missing or (array := self._uploaded(tensor.ref)) is None:
                    return unknown.append(Diagnostic(message=f"{where}: upload {tensor.ref} to /v1/tensors"))
                return array
            try:
                return tensor.to_array() if isinstance(tensor, Tensor) else tensor
            except ValueError as error:
                return faults.append(Diagnostic(message=f"{where}: {error}"))

        arrays = given.map(array_of)
        if faults or unknown:
            raise Failure.from_diagnostics(
                ErrorCode.INVALID_INPUTS if faults else ErrorCode.UNKNOWN_TENSOR, faults + unknown
            )
        return arrays

    def _uploaded(self, ref: str) -> Array | None:
        if (array := self._hot.get(ref)) is not None:
            return array
        if (array := self._tensors.array(ref)) is not None and self._hot.getsizeof(array) <= self._hot.maxsize:
            self._hot[ref] = array
        return array


def _reference(entry: str, ref: str, arrays: dict[str, Array]) -> TensorRef:
    if entry.removeprefix(REFERENCE_PREFIX) in arrays:
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"the metadata entry {entry!r:.100} names a tensor of the file")
    try:
        return TensorRef(ref=ref)
    except ValidationError:
        raise Failure.of(
            ErrorCode.INVALID_REQUEST, f"the metadata entry {entry!r:.100} must be 64 hex digits"
        ) from None
