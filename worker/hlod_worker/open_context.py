"""Holds the state of one open context: its handles, and the answers that a retry must get again."""

import itertools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hlod_runtime import KeptArray
from hlod_schemas.contexts import Context, Frame
from hlod_schemas.problems import ErrorCode, Failure
from hlod_worker.residents import Resident, Residents

REMEMBERED_KEYS = 20_000
REMEMBERED_BYTES = 16 << 20  # of a context's earlier answers, and of one stream's events


@dataclass
class Record:
    digest: bytes  # of the request
    frames: list[Frame] | None  # None once they have been dropped

    @property
    def nbytes(self) -> int:
        return sum(len(frame.data) for frame in self.frames or ())


class Answers:
    """The replies to a context's runs, by their idempotency keys. A key is remembered for longer than its reply."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._whole: OrderedDict[str, Record] = OrderedDict()
        self._bytes = 0

    def find(self, key: str, digest: bytes) -> list[Frame] | None:
        if (record := self._records.get(key)) is None:
            return None
        if record.digest != digest:
            raise Failure.of(ErrorCode.INVALID_REQUEST, "Idempotency-Key: another request has had this key")
        if record.frames is None:
            raise Failure.of(ErrorCode.NO_RESULT, "this run has been done, and its answer is no longer kept")
        return record.frames

    def add(self, key: str, record: Record) -> None:
        while self._whole and (self._bytes > REMEMBERED_BYTES or len(self._whole) >= REMEMBERED_KEYS):
            _, oldest = self._whole.popitem(last=False)
            self._bytes -= oldest.nbytes
            oldest.frames = None
        self._records[key] = self._whole[key] = record
        self._bytes += record.nbytes
        if len(self._records) > REMEMBERED_KEYS:
            self._records.popitem(last=False)


@dataclass(eq=False)
class OpenContext:
    description: Context
    owner: str
    residents: Residents
    handles: dict[str, KeptArray] = field(default_factory=dict)
    nbytes: int = 0
    answers: Answers = field(default_factory=Answers)
    used: set[Resident] = field(default_factory=set)
    refs: set[str] = field(default_factory=set)  # of the uploaded tensors that it has used
    lock: threading.Lock = field(default_factory=threading.Lock)  # held for the whole of a call that uses handles
    used_at: float = field(default_factory=time.monotonic)
    is_closed: bool = False

    def __post_init__(self) -> None:
        prefix = os.urandom(3).hex()  # so that another context's handle is unknown here
        self.new_handles = (f"{prefix}-{number:x}" for number in itertools.count())

    @property
    def is_idle(self) -> bool:
        return not self.lock.locked() and time.monotonic() - self.used_at > self.description.idle_seconds

    def describe(self) -> Context:
        return self.description.model_copy(update={"bytes": self.nbytes})

    def add(self, handle: str, array: KeptArray) -> None:
        self.handles[handle] = array
        self.nbytes += self.residents.memory.bytes_of(array.spec)

    def remove(self, handles: Iterable[str]) -> list[KeptArray]:
        """Takes out those of the handles that it has, and returns their arrays."""
        arrays = [array for handle in handles if (array := self.handles.pop(handle, None))]
        self.nbytes -= sum(self.residents.memory.bytes_of(array.spec) for array in arrays)
        return arrays

    def release(self, handles: Iterable[str]) -> None:
        if arrays := self.remove(handles):
            self.residents.later(lambda: self.residents.release(arrays))

    def free(self) -> None:
        """Gives up all that it holds. Its lock is held, and it has been closed."""
        self.release(list(self.handles))
        used, self.used = self.used, set()

        def let_go() -> None:
            for resident in used:
                resident.contexts -= 1
            self.residents.memory.free_spares()
            self.residents.trim(always=True)

        self.residents.later(let_go)
