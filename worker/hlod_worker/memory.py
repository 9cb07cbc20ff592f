"""Limits the memory that a run and the caches may take. A setting that is left out is derived from the device."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from hlod_runtime import Device
from hlod_runtime.bundle import TensorSpec
from hlod_runtime.devices import description
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_schemas.tensors import Encoding

_RUN_SHARE_OF_GPU = 0.9  # the rest is for the CUDA context, the libraries' kernels and their workspaces
_HOT_SHARE_OF_GPU = 0.5
_RUN_SHARE_OF_HOST = 0.5  # the rest is for the request, the answer and the other children
_HOT_SHARE_OF_HOST = 0.125  # for each of the two caches, between all the children
_WEIGHTS_SHARE_OF_HOST = 0.25  # for the uploaded tensors of a GPU's owner, which has every one of that GPU's runs
_COPIES_OF_AN_ANSWER = 4  # which exist at once while it is read, encoded and sent
_BYTES_A_VALUE = 100  # as a Python number in a list, and in the copies of its text


def run_bytes(settings: Settings, device: Device, replicas: int = 1) -> int:
    """Returns the limit on one run, over all its replicas. Each replica on a GPU has a card of its own."""
    if settings.max_run_bytes is not None:
        return settings.max_run_bytes
    if gpu := _gpu_bytes(device):
        return int(_RUN_SHARE_OF_GPU * gpu) * replicas
    return int(_RUN_SHARE_OF_HOST * host_bytes())


def hot_executable_bytes(settings: Settings, device: Device) -> int:
    if settings.hot_bytes is not None:
        return settings.hot_bytes
    if gpu := _gpu_bytes(device):
        return int(_HOT_SHARE_OF_GPU * gpu)
    return int(_HOT_SHARE_OF_HOST * host_bytes() / settings.workers)


def hot_tensor_bytes(settings: Settings, *, owns_gpu: bool) -> int:
    """Returns the size of the cache of uploaded tensors, which is in the machine's memory whatever the device."""
    if settings.hot_bytes is not None:
        return settings.hot_bytes
    return int(host_bytes() * (_WEIGHTS_SHARE_OF_HOST if owns_gpu else _HOT_SHARE_OF_HOST / settings.workers))


def check_answer(specs: Iterable[TensorSpec], encoding: Encoding) -> None:
    """Refuses an answer that the machine has no room to encode. Trying would kill the process that holds contexts."""
    wholes = [spec.whole for spec in specs]
    if encoding == "values":
        needed = _BYTES_A_VALUE * sum(math.prod(spec.shape) for spec in wholes)
    else:
        needed = _COPIES_OF_AN_ANSWER * sum(spec.nbytes for spec in wholes)
    if needed > host_bytes():
        detail = f"sending these tensors would take about {needed:,} bytes, and the worker has {host_bytes():,}"
        raise Failure.of(ErrorCode.OUT_OF_MEMORY, f"{detail}. Fetch less at a time, and not as `values`")


@cache
def host_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or the limit of this process's cgroup if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # cgroup v2 writes `max` for no limit
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yields the files that may hold a limit on the memory of this process's cgroup.

    A limit may be on any ancestor. In a container, the group that is named may be mounted as the root.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                group, name = PurePosixPath(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
                yield from (root / "sys/fs/cgroup" / controllers / each / name for each in (group, *group.parents))


@cache
def _gpu_bytes(device: Device) -> int | None:
    gpu = description.gpu_of(device)
    return gpu.memory_bytes if gpu else None
