"""Stores the tensors that were uploaded once, to be passed by reference."""

from collections.abc import Sequence

from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensor_files import dump_tensors, view_tensors
from hlod_schemas.tensors import Array, tensor_ref
from hlod_store.artifacts import Artifacts


class Tensors:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts = artifacts

    def add(self, array: Array, owner: str = "") -> str:
        return self.add_all([array], owner)[0]

    def check_fits(self, size: int, on_disk: int | None = None) -> None:
        """Refuses an upload that the store cannot hold, before anything is evicted for it."""
        if size > (capacity := self._artifacts.capacity()):
            detail = f"the upload has {size} bytes, and the store holds {capacity} (HLOD_STORE_BYTES)"
            raise Failure.of(ErrorCode.TOO_LARGE, detail)
        self._artifacts.check_room(size if on_disk is None else on_disk)

    def add_all(self, arrays: Sequence[Array], owner: str) -> list[str]:
        """Stores the tensors of one upload, or none of them if they cannot fit together."""
        refs = [tensor_ref(array) for array in arrays]
        new = {ref: array for ref, array in zip(refs, arrays, strict=True) if not self.has(ref)}
        self.check_fits(sum(array.nbytes for array in new.values()))
        for ref, array in zip(refs, arrays, strict=True):
            # One that is stored is written again all the same, which mends a damaged copy.
            self._artifacts.put(f"tensors/{ref}", dump_tensors({"0": array}))
            self.claim(ref, owner)
        return refs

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
