"""Moves bytes between NumPy and the GPU through pinned memory, which the GPU reads and writes directly."""

import ctypes
import logging

import numpy as np
from cupy.cuda import runtime

from hlod_runtime.devices.calls import Buffer
from hlod_runtime.devices.cuda.resources import Call, Handle
from hlod_runtime.tensors import Bytes

CHUNK_BYTES = 4 << 20

log = logging.getLogger(__name__)


class Staging:
    """Two pinned chunks. The CPU fills or empties one while the other is on its way. Each transfer ends with a wait."""

    def __init__(self, stream: Handle) -> None:
        self._stream = stream
        self._pinned: Handle | None = None
        try:
            self._pinned = Handle(runtime.hostAlloc(2 * CHUNK_BYTES, runtime.hostAllocDefault), runtime.freeHost)
        except runtime.CUDARuntimeError as error:
            log.warning("transfers use pageable memory, since none can be pinned: %r", error)

    def write(self, target: Buffer, data: Bytes) -> None:
        if self._pinned is None:
            self._start(target.address, data.ctypes.data, data.size)
        else:
            for start, size, chunk in _chunks(data.size, self._pinned):
                ctypes.memmove(chunk, data.ctypes.data + start, size)
                if start:  # for the chunk before, whose memory is filled next
                    self._wait()
                self._start(target.address + start, chunk, size)
        if data.size:
            self._wait()

    def read(self, source: Buffer) -> Bytes:
        data = np.empty(source.size, np.uint8)
        if self._pinned is None:
            self._start(data.ctypes.data, source.address, source.size)
            self._wait()
            return data
        arrived = data.ctypes.data, self._pinned.address, 0
        for start, size, chunk in _chunks(source.size, self._pinned):
            self._start(chunk, source.address + start, size)
            ctypes.memmove(*arrived)
            self._wait()
            arrived = data.ctypes.data + start, chunk, size
        ctypes.memmove(*arrived)
        return data

    def _start(self, target: int, source: int, size: int) -> None:
        if size:
            Call(runtime.memcpyAsync, target, source, size, runtime.memcpyDefault, self._stream)()

    def _wait(self) -> None:
        runtime.streamSynchronize(self._stream.address)


def _chunks(total: int, pinned: Handle) -> list[tuple[int, int, int]]:
    """Returns each chunk's offset in the transfer, its size, and the address of the pinned memory that it takes."""
    return [
        (start, min(CHUNK_BYTES, total - start), pinned.address + start % (2 * CHUNK_BYTES))
        for start in range(0, total, CHUNK_BYTES)
    ]
