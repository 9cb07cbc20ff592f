"""NCCL's transfers, between threads. A rank offers a copy of its source, so no rank waits for another to finish."""

from collections.abc import Sequence

import numpy as np

from hlod_runtime.devices.calls import Transfer
from hlod_runtime.devices.host.memory import bytes_of
from hlod_runtime.dtypes import DTYPES
from hlod_runtime.tensors import Array

_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class HostCommunicator:
    nbytes = 0
    is_aborted = False

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def offer(self, transfer: Transfer) -> Array | None:
        return None if transfer.kind == "recv" else bytes_of(transfer.source).copy().view(DTYPES[transfer.dtype])

    def complete(self, transfers: Sequence[Transfer], offers: Sequence[Sequence[Array]]) -> None:
        for transfer, sources in zip(transfers, offers, strict=True):
            target = bytes_of(transfer.target).view(DTYPES[transfer.dtype])
            if transfer.reduction:
                start = self._rank * target.size if transfer.kind == "reduce_scatter" else 0
                chunks = np.stack([source[start : start + target.size] for source in sources])
                accumulator = np.float32 if transfer.dtype in ("f16", "bf16") else target.dtype
                target[:] = _REDUCTIONS[transfer.reduction].reduce(chunks, dtype=accumulator)
            elif transfer.kind != "send":
                np.concatenate(sources, out=target)

    def abort(self) -> None:
        """Does nothing, since a transfer is over when `complete` returns."""
