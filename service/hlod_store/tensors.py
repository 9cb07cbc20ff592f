"""Stores the tensors that were uploaded once, to be passed by reference."""

from collections.abc import Sequence

from hlod_schemas.tensor_files import dump_tensors, view_tensors
from hlod_schemas.tensors import Array, tensor_ref
from hlod_store.artifacts import Artifacts


class Tensors:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts

    def add(self, array: Array, owner: str = "") -> str:
        ref = tensor_ref(array)
        self._artifacts.put(f"tensors/{ref}", dump_tensors({"0": array}))
        self.claim(ref, owner)
        return ref

    def claim(self, ref: str, owner: str) -> None:
        """Counts a stored tensor as one of this owner's uploads."""
        self._artifacts.add_label(f"tensors/{ref}", f"owner {owner}")

    def withdraw(self, ref: str, owner: str) -> bool:
        """Withdraws the owner's upload, and deletes the tensor if no other has it. Returns whether there was one."""
        name, label = f"tensors/{ref}", f"owner {owner}"
        owners = self._artifacts.labels(name)  # none, for what an older release stored
        if (owners and label not in owners) or not self.has(ref):
            return False
        self._artifacts.remove_label(name, label)
        if not self._artifacts.labels(name):
            self._artifacts.delete(name)
        return True

    def has(self, ref: str) -> bool:
        return self._artifacts.has(f"tensors/{ref}")

    def missing(self, refs: Sequence[str], hold: float = 0) -> set[str]:
        """Returns the references that are not stored. The others count as used, and are kept for `hold` seconds."""
        kept = self._artifacts.touch_all([f"tensors/{ref}" for ref in refs], hold)
        return {ref for ref, is_kept in zip(refs, kept, strict=True) if not is_kept}

    def file(self, ref: str) -> bytes | None:
        """Returns the tensor as a safetensors file, in which it has the name `0`."""
        return self._artifacts.get(f"tensors/{ref}")

    def array(self, ref: str) -> Array | None:
        file = self._artifacts.view(f"tensors/{ref}")
        return None if file is None else view_tensors(file)["0"]
