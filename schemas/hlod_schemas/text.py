"""Decodes a request's body as text or as JSON, with errors that say how to mend it."""

import codecs
import re
from typing import Any

from pydantic_core import from_json

from hlod_schemas.problems import Diagnostic, ErrorCode, Failure

_GZIP_MAGIC = b"\x1f\x8b"
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_GZIP = "this is gzip data: send it with the header `Content-Encoding: gzip`"
_NOT_TEXT = (
    "this is not UTF-8 text. Save a text file as UTF-8. "
    "Of binary files, hlod reads StableHLO bytecode, jax.export files and HloModuleProtos, if they are whole. "
    "A bundle is not a module"
)


def with_line_feeds(data: bytes) -> bytes:
    """Gives line feeds to a text whose lines end in CR alone. In any other text, a stray CR stays what it is."""
    if b"\r" not in data or data.count(b"\r") - data.count(b"\r\n") <= data.count(b"\n") or _BINARY.search(data):
        return data
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, with or without a byte-order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        message = _GZIP if data.startswith(_GZIP_MAGIC) else _NOT_TEXT
        before = error.object[: error.start]
        where = Diagnostic(line=before.count(b"\n") + 1, column=error.start - before.rfind(b"\n"), message=message)
        raise Failure.from_diagnostics(ErrorCode.INVALID_REQUEST, [where]) from None


def decode_object(data: bytes, advice: str = "") -> dict[str, Any]:
    """Decodes a JSON object, and takes an empty body for `{}`. `advice` ends the message if it is not JSON."""
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8) or b"{}")
    except ValueError as error:
        detail = _GZIP if data.startswith(_GZIP_MAGIC) else f"this is not JSON in UTF-8: {error}. {advice}"
        raise Failure.of(ErrorCode.INVALID_REQUEST, detail.rstrip()) from None
    if not isinstance(fields, dict):
        raise Failure.of(ErrorCode.INVALID_REQUEST, "this must be a JSON object")
    return fields
