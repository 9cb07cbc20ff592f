"""Keeps executables and uploaded tensors on one device, and evicts those that were used longest ago."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hlod_runtime import BadInputs, Device, DeviceGroup, GroupExecutable, KeptArray, PlanStore
from hlod_runtime.bundle import Bundle, TensorSpec
from hlod_runtime.tensors import mismatch
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensors import Array

_MOST_EXECUTABLES = 256  # each holds code and Python objects too, however little memory its buffers take


@dataclass(eq=False, slots=True)
class Resident:
    """An executable or an uploaded tensor that is on the device."""

    value: GroupExecutable | KeptArray
    runs: int = 0  # that are using it, and so forbid its eviction
    contexts: int = 0  # that are open and have used it. It then goes only when memory is short


class FairLock:
    """A lock that is granted in the order of asking, so that one long stream cannot starve the other contexts."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._is_held = False
        self._waiting: deque[threading.Lock] = deque()

    def acquire(self, deadline: float | None = None) -> bool:
        """Waits until `deadline` on the monotonic clock at most, and returns whether the lock was taken."""
        with self._guard:
            if not self._is_held:
                self._is_held = True
                return True
            (turn := threading.Lock()).acquire()
            self._waiting.append(turn)
        try:
            if turn.acquire(timeout=-1 if deadline is None else max(deadline - time.monotonic(), 0)):
                return True
        except BaseException:
            if not self._withdraw(turn):
                self.release()
            raise
        return not self._withdraw(turn)

    def release(self) -> None:
        with self._guard:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._is_held = False

    def _withdraw(self, turn: threading.Lock) -> bool:
        """Leaves the line. Returns False if the turn has come meanwhile."""
        with self._guard:
            if is_waiting := turn in self._waiting:
                self._waiting.remove(turn)
            return is_waiting


class Residents:
    """All that stays on one device, and in shards on its peers. Except for `later`, it is used only inside `turn`.

    `limit` is for all its memory. What no open context and no recent run has used is kept within `hot_bytes`.
    """

    def __init__(self, device: Device, plans: PlanStore, limit: int, hot_bytes: int) -> None:
        self.device, self.memory = device, DeviceGroup(device, limit, self._evict_one)
        self._plans, self._hot_bytes = plans, hot_bytes
        self._all: OrderedDict[Hashable, Resident] = OrderedDict()
        self._lock = FairLock()
        self._chores: deque[Callable[[], object]] = deque()
        self._may_be_over = False

    @contextmanager
    def turn(self, deadline: float | None = None) -> Iterator[None]:
        if not self._lock.acquire(deadline):
            raise Failure.of(ErrorCode.TIMED_OUT, "the device was busy with other runs until the time limit")
        try:
            with self.device.in_use():
                self._do_chores()
                yield
        finally:
            self._lock.release()
            self._do_chores_if_idle()

    def later(self, chore: Callable[[], object]) -> None:
        """Does the chore now if the device is idle, and otherwise before the next turn."""
        self._chores.append(chore)
        self._do_chores_if_idle()

    def release(self, arrays: Iterable[KeptArray]) -> None:
        for array in arrays:
            self.memory.release(array)

    def executable(self, executable_id: str, owner: str, bundle_of: Callable[[str], bytes]) -> Resident:
        if (resident := self._used((executable_id, owner))) is None:
            loaded = GroupExecutable(Bundle.from_bytes(bundle_of(executable_id)), self.memory, self._plans, owner)
            resident = self._add((executable_id, owner), loaded)
        return resident

    def tensor(self, ref: str, spec: TensorSpec, what: str, fetch: Callable[[str], Array | None]) -> Resident | None:
        """Returns an uploaded tensor in the layout of a parameter, or None if the store does not have it."""
        if (resident := self._used((ref, spec))) is None and (array := fetch(ref)) is not None:
            if fault := mismatch(spec.whole, array):
                raise BadInputs(f"{what} {fault}")
            resident = self._add((ref, spec), self.memory.put(spec, array))
        return resident

    def trim(self, spared: Iterable[Resident] = (), *, always: bool = False) -> None:
        """Evicts down to `hot_bytes`, if anything was added since the last time."""
        if not (self._may_be_over or always):
            return
        self._may_be_over, keep = False, set(spared)
        excess = sum(self._bytes_of(each) for each in self._all.values()) - self._hot_bytes
        surplus = sum(isinstance(each.value, GroupExecutable) for each in self._all.values()) - _MOST_EXECUTABLES
        for key, each in list(self._all.items()):
            is_surplus = surplus > 0 and isinstance(each.value, GroupExecutable)
            if not each.runs and each not in keep and (is_surplus or (excess > 0 and not each.contexts)):
                excess, surplus = excess - self._bytes_of(each), surplus - is_surplus
                self._evict(key)

    def unload(self, *, tensors_too: bool) -> None:
        """Evicts the executables that no run is using, and perhaps the tensors."""
        for key, each in list(self._all.items()):
            if not each.runs and (tensors_too or isinstance(each.value, GroupExecutable)):
                self._evict(key)

    def _bytes_of(self, resident: Resident) -> int:
        value = resident.value
        return value.resident_bytes if isinstance(value, GroupExecutable) else self.memory.bytes_of(value.spec)

    def _used(self, key: Hashable) -> Resident | None:
        if resident := self._all.get(key):
            self._all.move_to_end(key)
        return resident

    def _add(self, key: Hashable, value: GroupExecutable | KeptArray) -> Resident:
        self._may_be_over = True
        resident = self._all[key] = Resident(value)
        return resident

    def _evict_one(self) -> bool:
        key = next((key for key, each in self._all.items() if not each.runs), None)
        if key is not None:
            self._evict(key)
        return key is not None

    def _evict(self, key: Hashable) -> None:
        value = self._all.pop(key).value
        if isinstance(value, KeptArray):
            self.memory.release(value)
        else:
            value.close()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def _do_chores_if_idle(self) -> None:
        while self._chores and self._lock.acquire(deadline=0):
            try:
                with self.device.in_use():
                    self._do_chores()
            finally:
                self._lock.release()
