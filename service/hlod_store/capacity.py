"""Chooses the store's size cap, where HLOD_STORE_BYTES does not set it."""

import shutil
from contextlib import suppress
from pathlib import Path

from hlod_schemas.settings import GiB

WITHOUT_A_DISK = 10 * GiB
_MAX_BYTES = 1024 * GiB  # an elastic file system claims exabytes, and charges for what is used


def from_disk_space(folder: Path, stored_bytes: int) -> int:
    """Returns half of the room that the store has, which is the free space and what it already takes.

    That sum does not change as the store fills, so every process that shares the folder finds the same cap.
    """
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        if usage.total:  # some network file systems report no size
            return min((usage.free + stored_bytes) // 2, _MAX_BYTES)
    return WITHOUT_A_DISK
