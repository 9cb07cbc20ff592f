"""Reads and writes users' files."""

import gzip
import os
import uuid
import zlib
from pathlib import Path

_GZIP_MAGIC = b"\x1f\x8b"


def decompressed(data: bytes) -> bytes:
    if not data.startswith(_GZIP_MAGIC):
        return data
    try:
        return gzip.decompress(data)
    except (EOFError, zlib.error) as error:
        raise gzip.BadGzipFile(f"the gzip data is damaged: {error}") from None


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
