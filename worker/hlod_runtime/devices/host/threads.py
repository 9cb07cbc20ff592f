"""Shares large kernels and GEMMs among the cores.

BLAS's own threads are kept out of it. They spin while they wait for each other, which on a machine whose cores are
shared, as by several workers, makes a small GEMM tens of times slower.
"""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from hlod_runtime.devices.calls import Action


def _cores() -> int:
    wanted, available = os.environ.get("OMP_NUM_THREADS", ""), len(os.sched_getaffinity(0))
    return min(int(wanted) or available, available) if wanted.isdecimal() else available


CORES = _cores()


def shares(count: int, worthwhile: int) -> list[slice]:
    """Divides `count` items evenly among at most `worthwhile` threads."""
    threads = max(1, min(CORES, count, worthwhile))
    return list(itertools.starmap(slice, itertools.pairwise(count * share // threads for share in range(threads + 1))))


def together(actions: Sequence[Action]) -> Action:
    mine, *others = actions

    def run() -> None:
        pending = [_thread_pool().submit(action) for action in others]
        mine()
        for action, future in zip(reversed(others), reversed(pending), strict=True):
            if future.cancel():  # no helper has had a core yet
                action()
            else:
                future.result()

    return run if others else mine


class _SerialBlas:
    """The setting is the whole process's, so it is given back when the last run ends."""

    def __init__(self) -> None:
        self._lock, self._runs = threading.Lock(), 0
        self._limit: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._runs:
                self._limit = _blas_libraries().limit(limits=1)
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    self._limit.restore_original_limits()


serial_blas = _SerialBlas()


@cache
def _blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES - 1, "hlod-helper")
