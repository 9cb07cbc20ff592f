"""NCCL's communicators, between the GPUs of one process.

NCCL allows an abort only of a non-blocking communicator that no thread is calling. So each has a lock, which is held
for a call but not between the polls that wait for its end.
"""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from cupy.cuda import runtime

from hlod_runtime.devices.aborting import abort_together
from hlod_runtime.devices.calls import Transfer
from hlod_runtime.devices.cuda import nccl
from hlod_runtime.devices.cuda.resources import Handle
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.errors import DeviceFailure

_CONNECT_SECONDS = 120
_POLL_SECONDS = 0.0002

MakeCurrent = Callable[[], AbstractContextManager[None]]  # makes a rank's GPU this thread's, for a block


class Clique:
    """The communicators of some GPUs, by rank. Executables share it, and it is freed with the last of them."""

    def __init__(self, gpus: Sequence[tuple[MakeCurrent, Handle]]) -> None:
        self._links = [_Link() for _ in gpus]
        self._streams = [stream for _, stream in gpus]
        # A finalizer interrupts any thread, and an abort there would change its GPU or join its open group.
        # At exit the driver frees everything, and may be gone before a finalizer runs.
        weakref.finalize(self, abort_together, self._links).atexit = False
        before = [_free_bytes(current) for current, _ in gpus]
        try:
            self._connect([current for current, _ in gpus])
        except BaseException:
            abort_together(self._links)
            raise
        self._taken = [max(free - _free_bytes(current), 0) for free, (current, _) in zip(before, gpus, strict=True)]

    @property
    def is_aborted(self) -> bool:
        return any(link.is_aborted for link in self._links)

    def communicators(self) -> list["NcclCommunicator"]:
        return [NcclCommunicator(self, *each) for each in zip(self._links, self._streams, self._taken, strict=True)]

    def _connect(self, gpus: Sequence[MakeCurrent]) -> None:
        unique_id, config = nccl.UniqueId(), nccl.Config.non_blocking()
        nccl.call("ncclGetUniqueId", ctypes.pointer(unique_id))
        with _grouped():
            for rank, (current, link) in enumerate(zip(gpus, self._links, strict=True)):
                with current():
                    handle = ctypes.pointer(link.handle)
                    nccl.call("ncclCommInitRankConfig", handle, len(gpus), unique_id, rank, ctypes.pointer(config))
        deadline = time.monotonic() + _CONNECT_SECONDS
        while any(link.is_busy() for link in self._links):
            if time.monotonic() > deadline:
                raise DeviceFailure(f"NCCL did not connect {len(gpus)} GPUs within {_CONNECT_SECONDS} seconds")
            time.sleep(_POLL_SECONDS)


class _Link:
    """Holds one ncclComm_t, and keeps its abort apart from every other call."""

    def __init__(self) -> None:
        self.handle, self.is_aborted = ctypes.c_void_p(), False
        self._lock = threading.Lock()

    @contextmanager
    def calling(self) -> Iterator[ctypes.c_void_p]:
        with self._lock:
            if self.is_aborted:
                raise DeviceFailure("NCCL's communicator was aborted, since a run on it failed")
            yield self.handle

    def is_busy(self) -> bool:
        state = ctypes.c_int()
        with self.calling() as handle:
            nccl.call("ncclCommGetAsyncError", handle, ctypes.pointer(state))
        nccl.check("the background", state.value)
        return state.value == nccl.IN_PROGRESS

    def abort(self) -> None:
        with self._lock:
            if not self.is_aborted and self.handle:
                nccl.library().ncclCommAbort(self.handle)  # the failure that led here is the one to report
            self.is_aborted = True


class NcclCommunicator:
    def __init__(self, clique: Clique, link: _Link, stream: Handle, nbytes: int) -> None:
        self._clique, self._link, self._stream, self.nbytes = clique, link, stream, nbytes

    @property
    def is_aborted(self) -> bool:
        return self._link.is_aborted

    def offer(self, transfer: Transfer) -> None:
        """Offers nothing, since NCCL moves the data itself."""

    def complete(self, transfers: Sequence[Transfer], offers: Sequence[Sequence[None]]) -> None:
        with self._link.calling() as handle, _grouped():
            for transfer in transfers:
                self._start(transfer, handle)
        while self._link.is_busy():  # until then the transfers are not on the stream, and later work could pass them
            time.sleep(_POLL_SECONDS)

    def abort(self) -> None:
        self._link.abort()

    def _start(self, transfer: Transfer, handle: ctypes.c_void_p) -> None:
        source, target, last = transfer.source, transfer.target, (handle, self._stream.address)
        # NCCL counts the elements of one rank's share, which is the smaller buffer.
        elements = min(source.size, target.size) // DTYPES[transfer.dtype].itemsize, nccl.TYPES[transfer.dtype]
        if transfer.kind in ("send", "recv"):
            nccl.call(f"nccl{transfer.kind.title()}", source.address, *elements, transfer.peer, *last)
        elif transfer.kind == "all_gather":
            nccl.call("ncclAllGather", source.address, target.address, *elements, *last)
        else:
            name = "ncclAllReduce" if transfer.kind == "all_reduce" else "ncclReduceScatter"
            nccl.call(name, source.address, target.address, *elements, nccl.REDUCTIONS[transfer.reduction], *last)


@contextmanager
def _grouped() -> Iterator[None]:
    nccl.call("ncclGroupStart")
    try:
        yield
    finally:
        nccl.call("ncclGroupEnd")


def _free_bytes(current: MakeCurrent) -> int:
    with current():
        return int(runtime.memGetInfo()[0])
