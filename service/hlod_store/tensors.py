"""Stores the tensors that were uploaded once, to be passed by reference."""

from collections.abc import Sequence

from hlod_schemas.tensor_files import dump_tensors, load_tensors
from hlod_schemas.tensors import Array, tensor_ref
from hlod_store.artifacts import Artifacts


class Tensors:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts

    def add(self, array: Array) -> str:
        ref = tensor_ref(array)
        self._artifacts.put(f"tensors/{ref}", dump_tensors({"0": array}))
        return ref

    def has(self, ref: str) -> bool:
        return self._artifacts.has(f"tensors/{ref}")

    def missing(self, refs: Sequence[str]) -> set[str]:
        """Returns the references that are not stored. The others count as used."""
        kept = self._artifacts.touch_all([f"tensors/{ref}" for ref in refs])
        return {ref for ref, is_kept in zip(refs, kept, strict=True) if not is_kept}

    def file(self, ref: str) -> bytes | None:
        """Returns the tensor as a safetensors file, in which it has the name `0`."""
        return self._artifacts.get(f"tensors/{ref}")

    def array(self, ref: str) -> Array | None:
        file = self.file(ref)
        return None if file is None else load_tensors(file).arrays["0"]
