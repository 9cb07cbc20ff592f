"""Reads and writes users' files."""

import gzip
import io
import os
import zlib
from pathlib import Path

from hlod._errors import error_of

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_GZIP_RATIO = 1032  # two bits for each run of 258 bytes
_HARMLESS_BYTES = 256 << 20  # the default limits allow at least this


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
    has_own_limits = any(name.upper().startswith("HLOD_MAX_") for name in os.environ)
    if not (has_own_limits or _unpacks_to_over(_HARMLESS_BYTES, data)):
        return  # without the settings, which are slow to import
    from hlod_schemas.problems import ErrorCode, Failure
    from hlod_schemas.settings import Settings

    try:
        settings = Settings.read()
    except Failure:  # a service's client must work whatever else is in HLOD_*, such as Kubernetes' HLOD_PORT
        settings = Settings.model_construct()
    limit, name = max(
        (settings.max_text_bytes, "HLOD_MAX_TEXT_BYTES"), (settings.max_tensor_bytes, "HLOD_MAX_TENSOR_BYTES")
    )
    if _unpacks_to_over(limit, data):
        detail = f"the file, once unpacked, is over the limit of {limit} bytes ({name})"
        raise error_of(ErrorCode.TOO_LARGE.problem(detail))


def _unpacks_to_over(limit: int, data: bytes) -> bool:
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        return len(data) * _MAX_GZIP_RATIO > limit and file.seek(limit + 1) > limit


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file so that a reader, or an interrupted build, sees the old one or the new one and never a part."""
    if path.exists() and not path.is_file():  # such as /dev/null, which a rename would replace
        path.write_bytes(data)
        return
    final = Path(os.path.realpath(path))
    temporary = final.with_name(f".hlod-{os.urandom(16).hex()}")
    try:
        temporary.write_bytes(data)
        os.replace(temporary, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
