"""Defines storage for the bytes of artifacts, and keeps them in a folder."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from hlod_store.backends import store_errors

_ABANDONED_SECONDS = 3600

Chunks = Iterable[bytes | memoryview]  # of a blob that need not fit in memory


class Blobs(Protocol):
    """Storage for bytes by name. Names are like `bundles/<hex>`, and `Artifacts` has checked them."""

    def read(self, name: str) -> bytes | None: ...

    def read_many(self, names: Sequence[str]) -> list[bytes | None]: ...

    def size(self, name: str) -> int | None: ...

    def write(self, name: str, data: bytes | Chunks) -> None:
        """Writes the blob atomically: a reader sees all of it or none."""

    def write_many(self, blobs: Mapping[str, bytes]) -> None: ...

    def delete(self, name: str) -> None: ...

    def free_bytes(self) -> int | None:
        """Returns the disk's free space, or None if there is no telling."""

    def probe(self, size: int) -> None:
        """Raises if the disk cannot take this many bytes just now. It leaves nothing behind."""


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._unfinished = root / "unfinished"
        with store_errors():
            self._unfinished.mkdir(parents=True, exist_ok=True)
            self._sweep()

    def read(self, name: str) -> bytes | None:
        with store_errors(), suppress(FileNotFoundError), open(self._path(name), "rb", buffering=0) as file:
            return file.readall()
        return None

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        return [self.read(name) for name in names]

    def size(self, name: str) -> int | None:
        with store_errors(), suppress(FileNotFoundError):
            return os.stat(self._path(name)).st_size
        return None

    def write(self, name: str, data: bytes | Chunks) -> None:
        self.write_many({name: data})

    def write_many(self, blobs: Mapping[str, bytes | Chunks]) -> None:
        # No fsync: a file that a power cut tears fails its checksum, and is a miss.
        temporary = self._unfinished / uuid.uuid4().hex
        with store_errors():
            for folder in {self._unfinished.name, *map(os.path.dirname, blobs)}:
                (self._root / folder).mkdir(parents=True, exist_ok=True)
            try:
                for name, data in blobs.items():
                    with open(temporary, "wb") as file:
                        file.writelines([data] if isinstance(data, bytes) else data)
                    os.replace(temporary, self._path(name))
            finally:
                temporary.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with store_errors(), suppress(FileNotFoundError):
            os.unlink(self._path(name))

    def free_bytes(self) -> int | None:
        with suppress(OSError):
            usage = shutil.disk_usage(self._root)
            return usage.free if usage.total else None  # some network file systems report no size
        return None

    def probe(self, size: int) -> None:
        # A real write, since the free space shows neither a quota nor a lack of inodes.
        with store_errors():
            self._unfinished.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._unfinished) as file:
                file.write(os.urandom(size))  # zeros take no room where the file system compresses

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"  # pathlib would take longer than the read itself

    def _sweep(self) -> None:
        """Removes the unfinished files of writers that were killed."""
        for path in self._unfinished.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
