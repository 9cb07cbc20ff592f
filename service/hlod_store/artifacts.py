"""Stores named bytes under a size cap. A read gives all of an artifact, or is a miss."""

import logging
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.blobs import Blobs, Chunks
from hlod_store.index import ArtifactIndex

_NAME = re.compile(r"[a-z_]+/[0-9a-f]{32,64}")
_CHECKSUM_BYTES = 4
_MOST_COPIED_BYTES = 2**23  # a larger artifact is written in chunks, since adding its checksum would copy it
_BATCH = 500  # SQLite and Lua both bound the number of arguments
_HEADROOM_BYTES = 2**20  # freed on a full disk beyond what one write needs, since the index must be written too

log = logging.getLogger(__name__)


class Artifacts:
    """A cache of named bytes, which evicts the least recently used.

    Nothing is evicted within `hold` seconds of its use, so that a hit can still be fetched.

    `capacity` gives the cap, from the bytes that are stored.
    """

    def __init__(
        self,
        blobs: Blobs,
        index: ArtifactIndex,
        capacity: Callable[[int], int],
        hold: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._blobs, self._index = blobs, index
        self._capacity, self._hold = capacity, hold
        self._now = clock

    def get(self, name: str, along_with: Sequence[str] = ()) -> bytes | None:
        """Returns the artifact if those `along_with` it are there too. All of them count as used."""
        data = self.view(name, along_with)
        return None if data is None else bytes(data)

    def view(self, name: str, along_with: Sequence[str] = ()) -> memoryview | None:
        """Does as `get` does, with one copy fewer."""
        size, *other_sizes = self._touch([name, *along_with])
        if size is None or not all(map(self._has_size, along_with, other_sizes)):
            return None
        if (stored := self._blobs.read(name)) is None:
            return None
        data, checksum = memoryview(stored)[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum != _checksum(name, data):
            log.warning("dropping a damaged artifact", extra={"artifact": name})
            self.delete(name)
            return None
        return data

    def has(self, name: str) -> bool:
        """Says whether the artifact is there at its full size. It counts as used."""
        return self._has_size(name, *self._touch([name]))

    def touch_all(self, names: Sequence[str], hold: float = 0) -> list[bool]:
        """Counts the artifacts as used, and says which of them the index has. It does not look at their bytes."""
        batches = (names[start : start + _BATCH] for start in range(0, len(names), _BATCH))
        return [size is not None for batch in batches for size in self._touch(batch, hold)]

    def put(self, name: str, data: bytes, hold: float | None = None) -> None:
        parts = data, _checksum(_valid_name(name), data)
        stored = parts if len(data) > _MOST_COPIED_BYTES else b"".join(parts)
        self._put(name, len(data) + _CHECKSUM_BYTES, lambda: stored, hold)

    def put_chunks(self, name: str, size: int, chunks: Callable[[], Chunks]) -> None:
        """Stores an artifact of `size` bytes that need not fit in memory. `chunks` may be called twice."""

        def with_checksum() -> Iterator[bytes | memoryview]:
            checksum = zlib.crc32(name.encode())
            for chunk in chunks():
                checksum = zlib.crc32(chunk, checksum)
                yield chunk
            yield checksum.to_bytes(_CHECKSUM_BYTES, "little")

        self._put(_valid_name(name), size + _CHECKSUM_BYTES, with_checksum, None)

    def capacity(self) -> int:
        return self._capacity(self._index.total_bytes())

    def labels(self, name: str) -> set[str]:
        """Returns the words that were attached to the artifact. They last as long as it does."""
        return self._index.labels(_valid_name(name))

    def add_label(self, name: str, label: str) -> None:
        self._index.add_label(_valid_name(name), label)

    def remove_label(self, name: str, label: str) -> None:
        self._index.remove_label(_valid_name(name), label)

    def _put(self, name: str, size: int, stored: Callable[[], bytes | Chunks], hold: float | None) -> None:
        until = self._now() + (self._hold if hold is None else hold)
        try:
            self._write(name, size, stored(), until)
        except Failure as failure:
            if not failure.has_code(ErrorCode.DISK_FULL) or not self._evict(size + _HEADROOM_BYTES, except_for=name):
                raise
            self._write(name, size, stored(), until)
        total = self._index.total_bytes()
        self._evict(total - self._capacity(total), except_for=name)

    def delete(self, name: str) -> None:
        self._blobs.delete(_valid_name(name))
        self._index.remove(name)

    def discard(self, name: str) -> None:
        """Deletes the artifact if that can be done now. Otherwise it is evicted in its turn."""
        with suppress(Failure):
            self.delete(name)

    def total_bytes(self) -> int:
        return self._index.total_bytes()

    def _touch(self, names: Sequence[str], hold: float = 0) -> list[int | None]:
        return self._index.touch([_valid_name(name) for name in names], self._now() + max(hold, self._hold))

    def _has_size(self, name: str, size: int | None) -> bool:
        return size is not None and self._blobs.size(name) == size

    def _write(self, name: str, size: int, stored: bytes | Chunks, until: float) -> None:
        # In this order, a writer that is killed leaves an entry with no bytes, never bytes that nothing would evict.
        self._index.add(name, size, until)
        try:
            self._blobs.write(name, stored)
        except Failure:
            self.discard(name)
            raise

    def _evict(self, wanted_bytes: int, except_for: str) -> int:
        freed = 0
        while freed < wanted_bytes and (oldest := self._index.oldest()):
            name, size, until = oldest
            if until > self._now() or name == except_for:
                break
            self.delete(name)
            freed += size
        return freed


def _valid_name(name: str) -> str:
    """Returns the name if it is well formed. It becomes a path, so this does not rely on the routes' checks."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not an artifact's name")
    return name


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
