"""NCCL, between the GPUs of one process."""

import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from hlod_runtime.devices.calls import Transfer
from hlod_runtime.devices.cuda.resources import Handle
from hlod_runtime.dtypes import DTYPES

_TYPES = {
    **{f"{kind}{bits}": f"NCCL_{name}{bits}" for kind, name in (("s", "INT"), ("u", "UINT")) for bits in (8, 32, 64)},
    **{f"f{bits}": f"NCCL_FLOAT{bits}" for bits in (16, 32, 64)},
    "bf16": "NCCL_BFLOAT16",
}


def connect(gpus: Sequence[tuple[int, Handle]]) -> list["NcclCommunicator"]:
    """Returns a communicator for each rank's ordinal and stream. NCCL is loaded only now, as few programs use it."""
    load_nvidia_dynamic_lib("nccl")
    nccl = import_module("cupy_backends.cuda.libs.nccl")
    links = nccl.NcclCommunicator.initAll([ordinal for ordinal, _ in gpus])
    return [NcclCommunicator(nccl, link, stream) for link, (_, stream) in zip(links, gpus, strict=True)]


class NcclCommunicator:
    def __init__(self, nccl: Any, link: Any, stream: Handle) -> None:
        self._nccl, self._link, self._stream = nccl, link, stream
        self._not_aborted = threading.Lock()  # taken by the first of the replicas that fail, and never released

    def offer(self, transfer: Transfer) -> None:
        """Offers nothing, since NCCL moves the data itself."""

    def complete(self, transfers: Sequence[Transfer], offers: Sequence[Sequence[None]]) -> None:
        self._nccl.groupStart()
        try:
            for transfer in transfers:
                self._start(transfer)
        finally:
            self._nccl.groupEnd()

    def abort(self) -> None:
        if self._not_aborted.acquire(blocking=False):
            self._link.abort()

    def _start(self, transfer: Transfer) -> None:
        source, target, stream = transfer.source, transfer.target, self._stream.address
        # NCCL counts the elements of one rank's share, which is the smaller buffer.
        count = min(source.size, target.size) // DTYPES[transfer.dtype].itemsize
        elements = count, getattr(self._nccl, _TYPES[transfer.dtype])
        if transfer.kind in ("send", "recv"):
            getattr(self._link, transfer.kind)(source.address, *elements, transfer.peer, stream)
        elif transfer.kind == "all_gather":
            self._link.allGather(source.address, target.address, *elements, stream)
        else:
            reduce = self._link.allReduce if transfer.kind == "all_reduce" else self._link.reduceScatter
            reduction = getattr(self._nccl, f"NCCL_{transfer.reduction.upper()}")
            reduce(source.address, target.address, *elements, reduction, stream)
