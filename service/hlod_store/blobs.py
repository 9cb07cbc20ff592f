"""Keeps the bytes of artifacts in a folder, or in S3."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from obstore import open_writer
from obstore.exceptions import BaseError
from obstore.store import S3Store

from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.backends import store_errors

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

_ABANDONED_SECONDS = 3600
_PART_BYTES = 32 << 20  # of one request that writes to S3
_REQUESTS_AT_ONCE = 32  # S3 has no request for many objects, and takes tens of milliseconds to answer each
_STALL = timedelta(seconds=30)  # a read from S3 may take any time, so long as bytes keep coming
_WRITE_TIMEOUT = timedelta(minutes=3)  # of one part. obstore cannot tell a slow write from a stalled one
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")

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


class S3Blobs:
    """Keeps blobs in a bucket. The endpoint, the region and the keys come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        self._bucket = _open_bucket(url, {"read_timeout": _STALL, "timeout": timedelta(days=1)})
        self._writable_bucket = _open_bucket(url, {"timeout": _WRITE_TIMEOUT})

    def read(self, name: str) -> bytes | None:
        with _s3_errors(), suppress(FileNotFoundError):
            return bytes(self._bucket.get(name).bytes())
        return None

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            return list(threads.map(self.read, names))

    def size(self, name: str) -> int | None:
        with _s3_errors(), suppress(FileNotFoundError):
            return self._bucket.head(name)["size"]
        return None

    def write(self, name: str, data: bytes | Chunks) -> None:
        with _s3_errors():
            if isinstance(data, bytes):
                self._writable_bucket.put(name, data)
                return
            # `put` would draw the chunks inside obstore's own loop, where they cannot be read from the bucket.
            writer = open_writer(self._writable_bucket, name, buffer_size=_PART_BYTES, max_concurrency=2)
            for chunk in data:
                writer.write(bytes(chunk))
            writer.close()  # only now does the object appear

    def write_many(self, blobs: Mapping[str, bytes]) -> None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            list(threads.map(self.write, blobs, blobs.values()))

    def delete(self, name: str) -> None:
        with _s3_errors(), suppress(FileNotFoundError):
            self._bucket.delete(name)

    def free_bytes(self) -> int | None:
        return None

    def probe(self, size: int) -> None:
        """Does nothing, since a bucket does not fill."""


def _open_bucket(url: str, options: "ClientConfig") -> S3Store:
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
    if endpoint.lower().startswith("http://"):  # which obstore refuses by default, saying only "builder error"
        if os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("0", "false", "off", "no", "n"):
            raise Failure.of(ErrorCode.UNAVAILABLE, "S3's endpoint starts with http://, which AWS_ALLOW_HTTP forbids")
        options["allow_http"] = True
    with _s3_errors():
        # A read that breaks off is resumed only within `retry_timeout` of its start, which obstore wants under 5 min.
        retries: RetryConfig = {"max_retries": 3, "retry_timeout": timedelta(minutes=4)}
        return S3Store.from_url(url, client_options=options, retry_config=retries)


@contextmanager
def _s3_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise Failure.of(ErrorCode.UNAVAILABLE, f"S3 cannot be used: {str(error).splitlines()[0]}") from error
