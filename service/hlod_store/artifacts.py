"""Stores named bytes under a size cap. A read gives all of an artifact, or is a miss."""

import errno
import logging
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, count, takewhile

from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.blobs import Blobs, Chunks
from hlod_store.index import ArtifactIndex, Entry, is_job_data

_NAME = re.compile(r"[a-z_]+/[0-9a-f]{32,64}")
_CHECKSUM_BYTES = 4
_MOST_COPIED_BYTES = 2**23  # a larger artifact is written in chunks, since adding its checksum would copy it
_PAGE = 32  # entries that eviction reads at once
_HEADROOM_BYTES = 2**20  # freed on a full disk beyond what one write needs, since the index must be written too
_PROBE_BYTES = 2**18  # about what a small compile writes
_JOB_SHARE = 0.25  # of the cap, which jobs' data may take on top of it

log = logging.getLogger(__name__)


class Artifacts:
    """A cache of named bytes, which evicts the least recently used.

    Nothing is evicted within `hold` seconds of its use, so that a hit can still be fetched.

    `capacity` gives the cap, from the bytes that are stored. Jobs' inputs and results are counted apart, so that they
    evict only each other. They are dropped `retention` seconds after their hold ends.
    """

    def __init__(
        self,
        blobs: Blobs,
        index: ArtifactIndex,
        capacity: Callable[[int], int],
        hold: float,
        retention: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._blobs, self._index = blobs, index
        self._capacity, self._hold, self._retention = capacity, hold, retention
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
        return self._checked(name, self._blobs.read(name))

    def get_many(self, names: Sequence[str]) -> dict[str, bytes]:
        """Returns those of the artifacts that are there, with one request to the index."""
        indexed = list(compress(names, self.touch_all(names)))
        checked = map(self._checked, indexed, self._blobs.read_many(indexed))
        return {name: bytes(data) for name, data in zip(indexed, checked, strict=True) if data is not None}

    def has(self, name: str) -> bool:
        """Says whether the artifact is there at its full size. It counts as used."""
        return self._has_size(name, *self._touch([name]))

    def touch_all(self, names: Sequence[str], hold: float = 0) -> list[bool]:
        """Counts the artifacts as used, and says which of them the index has. It does not look at their bytes."""
        return [size is not None for size in self._touch(names, hold)] if names else []

    def put(self, name: str, data: bytes, hold: float | None = None) -> None:
        parts = data, _checksum(_valid_name(name), data)
        stored = parts if len(data) > _MOST_COPIED_BYTES else b"".join(parts)
        self._put({name: len(data) + _CHECKSUM_BYTES}, lambda: self._blobs.write(name, stored), hold)

    def put_many(self, artifacts: Mapping[str, bytes]) -> None:
        """Stores small artifacts of one kind, with one request to the index."""
        if stored := {name: data + _checksum(_valid_name(name), data) for name, data in artifacts.items()}:
            self._put({name: len(data) for name, data in stored.items()}, lambda: self._blobs.write_many(stored), None)

    def put_chunks(self, name: str, size: int, chunks: Callable[[], Chunks]) -> None:
        """Stores an artifact of `size` bytes that need not fit in memory. `chunks` may be called twice."""

        def with_checksum() -> Iterator[bytes | memoryview]:
            checksum = zlib.crc32(name.encode())
            for chunk in chunks():
                checksum = zlib.crc32(chunk, checksum)
                yield chunk
            yield checksum.to_bytes(_CHECKSUM_BYTES, "little")

        self._put({_valid_name(name): size + _CHECKSUM_BYTES}, lambda: self._blobs.write(name, with_checksum()), None)

    def capacity(self) -> int:
        return self._capacity(self.total_bytes())

    def check_room(self, size: int, name: str = "") -> None:
        """Raises if the disk could not take this many bytes, even after eviction. It evicts nothing."""
        if (free := self._blobs.free_bytes()) is not None and size > free:
            room = free + sum(entry.size for entry in _enough(self._evictable(name, size), size - free))
            if size > room:
                detail = f"{size} bytes are needed, and the store can free no more than {room} on its disk (HLOD_DATA)"
                raise Failure.of(ErrorCode.DISK_FULL, detail)

    def check_writable(self) -> None:
        """Raises unless a small artifact can be written. On a full disk it evicts, as that write would."""
        self._with_room("", _PROBE_BYTES, partial(self._blobs.probe, _PROBE_BYTES))

    def labels(self, name: str) -> set[str]:
        """Returns the words that were attached to the artifact. They last as long as it does."""
        return self._index.labels(_valid_name(name))

    def add_label(self, name: str, label: str) -> None:
        self._index.add_label(_valid_name(name), label)

    def remove_label(self, name: str, label: str) -> None:
        self._index.remove_label(_valid_name(name), label)

    def _put(self, sizes: dict[str, int], write: Callable[[], None], hold: float | None) -> None:
        name, size = next(iter(sizes)), sum(sizes.values())  # they are of one kind, so any name says what to evict
        until = self._now() + (self._hold if hold is None else hold)
        if size > _HEADROOM_BYTES:  # so that a hopeless write does not fill the disk for others meanwhile
            self.check_room(size, name)
        self._with_room(name, size, lambda: self._write(sizes, write, until))
        self._trim(name)

    def delete(self, name: str) -> None:
        self._blobs.delete(_valid_name(name))
        self._index.remove(name)

    def discard(self, *names: str) -> None:
        """Deletes the artifacts if that can be done now. Otherwise they are evicted in their turn."""
        with suppress(Failure):
            for name in names:
                self.delete(name)

    def total_bytes(self) -> int:
        return self._index.usage().total_bytes

    def _touch(self, names: Sequence[str], hold: float = 0) -> list[int | None]:
        return self._index.touch([_valid_name(name) for name in names], self._now() + max(hold, self._hold))

    def _has_size(self, name: str, size: int | None) -> bool:
        return size is not None and self._blobs.size(name) == size

    def _checked(self, name: str, stored: bytes | None) -> memoryview | None:
        """Returns a blob without its checksum. One that is damaged is deleted."""
        if stored is None:
            return None
        data, checksum = memoryview(stored)[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum != _checksum(name, data):
            log.warning("dropping a damaged artifact", extra={"artifact": name})
            self.delete(name)
            return None
        return data

    def _write(self, sizes: dict[str, int], write: Callable[[], None], until: float) -> None:
        # In this order, a writer that is killed leaves an entry with no bytes, never bytes that nothing would evict.
        self._index.add(sizes, until)
        try:
            write()
        except Failure:
            self.discard(*sizes)
            raise

    def _with_room(self, name: str, size: int, write: Callable[[], None]) -> None:
        """Writes and, if the disk is full, evicts and writes again. It evicts nothing unless that can be enough."""
        try:
            write()
        except Failure as failure:
            is_file_limit = isinstance(cause := failure.__cause__, OSError) and cause.errno == errno.EFBIG
            if not failure.has_code(ErrorCode.DISK_FULL) or is_file_limit:
                raise
            free = self._blobs.free_bytes() or 0
            missing = size - free if free < size + _HEADROOM_BYTES else size  # a quota does not show in the free space
            victims = _enough(self._evictable(name, size), missing + _HEADROOM_BYTES)
            if not victims or sum(entry.size for entry in victims) < missing:
                raise
            self._evict(victims)
            write()

    def _evictable(self, name: str, size: int) -> Iterator[Entry]:
        """Yields what may make way for an artifact on a full disk. Jobs' data evicts the cache only up to its share."""
        of_jobs = self._unheld(name, of_jobs=True)
        if is_job_data(name):
            usage = self._index.usage()
            room = min(self._capacity(usage.total_bytes), usage.total_bytes + (self._blobs.free_bytes() or 0))
            if usage.job_bytes + size > room * _JOB_SHARE:
                return of_jobs
        return chain(self._unheld(name, of_jobs=False), of_jobs)

    def _trim(self, written: str) -> None:
        """Evicts what is over the cap from the part of the store that has just grown, and drops expired job data."""
        total, job_bytes, first_job_until = self._index.usage()
        capacity, expiry = self._capacity(total), self._now() - self._retention
        if first_job_until is not None and first_job_until < expiry:
            freed = self._evict(list(takewhile(lambda entry: entry.until < expiry, self._unheld("", of_jobs=True))))
            total, job_bytes = total - freed, job_bytes - freed
        of_jobs = is_job_data(written)
        excess = job_bytes - int(capacity * _JOB_SHARE) if of_jobs else total - job_bytes - capacity
        self._evict(_enough(self._unheld(written, of_jobs=of_jobs), excess))

    def _unheld(self, except_for: str, *, of_jobs: bool) -> Iterator[Entry]:
        """Yields the entries whose hold has ended, oldest first. None may be removed meanwhile."""
        for start in count(0, _PAGE):
            page = self._index.oldest(start, _PAGE, of_jobs=of_jobs)
            ended = [entry for entry in page if entry.until <= self._now()]
            yield from (entry for entry in ended if entry.name != except_for)
            if len(ended) < _PAGE:
                return

    def _evict(self, entries: Sequence[Entry]) -> int:
        """Deletes the entries, but for those that were used since they were listed. Returns the bytes freed."""
        freed = 0
        for entry in entries:
            if self._index.until(entry.name) == entry.until:
                self.delete(entry.name)
                freed += entry.size
        return freed


def _enough(entries: Iterable[Entry], wanted_bytes: int) -> list[Entry]:
    """Returns the first entries whose sizes reach the sum, or all of them."""
    taken: list[Entry] = []
    for entry in entries if wanted_bytes > 0 else ():
        taken.append(entry)
        if (wanted_bytes := wanted_bytes - entry.size) <= 0:
            break
    return taken


def _valid_name(name: str) -> str:
    """Returns the name if it is well formed. It becomes a path, so this does not rely on the routes' checks."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not an artifact's name")
    return name


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES, "little")
