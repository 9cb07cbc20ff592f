"""Reads and writes users' files."""

import gzip
import io
import os
import uuid
import zlib
from pathlib import Path

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_GZIP_RATIO = 1032  # two bits for each run of 258 bytes


def decompressed(data: bytes) -> bytes:
    if not data.startswith(_GZIP_MAGIC):
        return data
    try:
        _refuse_bomb(data)
        return gzip.decompress(data)
    except (EOFError, zlib.error) as error:
        raise gzip.BadGzipFile(f"the gzip data is damaged: {error}") from None


def _refuse_bomb(data: bytes) -> None:
    """Refuses gzip data that unpacks to more than a module or a run's inputs may have, without keeping any of it."""
    from hlod._error_mapping import as_client_errors
    from hlod_schemas.problems import ErrorCode, Failure
    from hlod_schemas.settings import Settings

    try:
        settings = Settings.read()
    except Failure:  # a service's client must work whatever else is in HLOD_*, such as Kubernetes' HLOD_PORT
        settings = Settings.model_construct()
    with as_client_errors(), gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        limit, name = max(
            (settings.max_text_bytes, "HLOD_MAX_TEXT_BYTES"), (settings.max_tensor_bytes, "HLOD_MAX_TENSOR_BYTES")
        )
        if len(data) * _MAX_GZIP_RATIO > limit and file.seek(limit + 1) > limit:
            detail = f"the file, once unpacked, is over the limit of {limit} bytes ({name})"
            raise Failure.of(ErrorCode.TOO_LARGE, detail)


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file so that a reader, or an interrupted build, sees the old one or the new one and never a part."""
    if path.exists() and not path.is_file():  # such as /dev/null, which a rename would replace
        path.write_bytes(data)
        return
    final = Path(os.path.realpath(path))
    temporary = final.with_name(f".hlod-{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(data)
        os.replace(temporary, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
