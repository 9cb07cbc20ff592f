"""Keeps jobs' results until their callers have done with them."""

from contextlib import suppress

from hlod_schemas.problems import Failure
from hlod_store.artifacts import Artifacts

DELETED = b"\xff"  # stands in for a result that its callers have deleted. It is neither text nor a file of tensors
_MIN_HOLD_SECONDS = 10  # for the caller to fetch a result, however low HLOD_HOLD_SECONDS is


class Results:
    def __init__(self, artifacts: Artifacts, hold: float) -> None:
        self._artifacts, self._hold = artifacts, max(hold, _MIN_HOLD_SECONDS)

    def add(self, name: str, result: bytes) -> None:
        self._artifacts.put(name, result, self._hold)

    def release(self, name: str, reader: str, readers: int) -> None:
        """Notes that one of a result's readers has done with it, and deletes it once they all have."""
        with suppress(Failure):  # then it is evicted in its turn
            if not self._artifacts.has(name):
                return
            if readers > 1:
                self._artifacts.add_label(name, reader)
                if len(self._artifacts.labels(name)) < readers:
                    return
            self._artifacts.delete(name)  # first, since the disk may be full
            self._artifacts.put(name, DELETED)
