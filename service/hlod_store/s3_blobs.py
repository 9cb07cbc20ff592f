"""Keeps the bytes of artifacts in S3."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore import open_writer
from obstore.exceptions import BaseError
from obstore.store import S3Store

from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.blobs import Chunks

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

_PART_BYTES = 32 << 20  # of one request that writes to S3
_REQUESTS_AT_ONCE = 32  # S3 has no request for many objects, and takes tens of milliseconds to answer each
_STALL = timedelta(seconds=30)  # a read from S3 may take any time, so long as bytes keep coming
_WRITE_TIMEOUT = timedelta(minutes=3)  # of one part. obstore cannot tell a slow write from a stalled one
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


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
