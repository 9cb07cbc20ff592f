"""Reads a request: its body within a limit, and its options from the query and from JSON."""

import asyncio
import gzip
import io
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from hlod_api.context import context_of
from hlod_schemas import tensor_files
from hlod_schemas.executables import CompileRequest
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import RunTensors
from hlod_schemas.text import decode_object

JSON = "application/json"
TENSOR_FILE_TYPES = (tensor_files.MEDIA_TYPE, "application/octet-stream")
BODY_FIELDS = frozenset(("source", "source_b64", *RunTensors.model_fields))  # the query cannot hold these
JSON_HINT = f"JSON needs the header `Content-Type: {JSON}`"

_LARGE_BYTES = 2**20
_JSON_OBJECT = re.compile(rb'\s*\{\s*"')

Model = TypeVar("Model", bound=BaseModel)
ModuleRequest = TypeVar("ModuleRequest", bound=CompileRequest)
T = TypeVar("T")


class Limit(NamedTuple):
    """A limit on a body's size, with the name of the setting that it comes from."""

    max_bytes: int
    setting: str

    def check(self, size: int, what: str) -> None:
        if size > self.max_bytes:
            raise Failure.of(
                ErrorCode.TOO_LARGE, f"{what} is over the limit of {self.max_bytes} bytes ({self.setting})"
            )


def text_limit(request: Request) -> Limit:
    return Limit(context_of(request).settings.max_text_bytes, "HLOD_MAX_TEXT_BYTES")


def tensor_limit(request: Request) -> Limit:
    return Limit(context_of(request).settings.max_tensor_bytes, "HLOD_MAX_TENSOR_BYTES")


def content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def accepts(request: Request, media_type: str) -> bool:
    """Says whether the caller asks for this type by name."""
    return media_type in request.headers.get("accept", "").lower()


async def read_body(request: Request, limit: Limit) -> bytes:
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "x-gzip"):
        raise Failure.of(ErrorCode.UNSUPPORTED_ENCODING, "`Content-Encoding` must be gzip, or absent")
    limit.check(int(request.headers.get("content-length", 0)), "the body")
    chunks, size = [], 0
    async for chunk in request.stream():
        limit.check(size := size + len(chunk), "the body")
        chunks.append(chunk)
    body = b"".join(chunks)
    return body if encoding == "identity" else await asyncio.to_thread(_gunzip, body, limit)


async def read_module(request: Request, model: type[ModuleRequest]) -> tuple[ModuleRequest, bytes]:
    """Returns the options and the module. A text stays bytes, since a cached module is only hashed."""
    body = await read_body(request, text_limit(request))
    if content_type(request) == JSON:
        params = await read_fields(request, model, body, "A module's own text goes with any other `Content-Type`")
        return params, await _in_thread_if_large(body, params.source_bytes)
    if _JSON_OBJECT.match(body):
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"this is JSON, not a module. {JSON_HINT}")
    return validate(model, query_of(request) | {"source": ""}), body


async def read_fields(request: Request, model: type[Model], body: bytes, advice: str = "") -> Model:
    """Validates the fields of a JSON body together with those of the query. Where both have one, the body wins."""
    query = query_of(request)
    return await _in_thread_if_large(body, lambda: validate(model, query | decode_object(body, advice)))


def query_of(request: Request) -> dict[str, Any]:
    query = dict(request.query_params)
    if misplaced := sorted(BODY_FIELDS.intersection(query)):
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"{misplaced[0]}: this belongs in the body, not in the query")
    return query


def validate(model: type[Model], fields: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise Failure.from_validation_errors(error.errors(include_url=False, include_input=False)) from None


async def _in_thread_if_large(body: bytes, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if len(body) > _LARGE_BYTES else work()


def _gunzip(data: bytes, limit: Limit) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            size = file.seek(limit.max_bytes + 1)  # it stops at the end, and keeps nothing of what it passes
            limit.check(size, "the body, once unpacked,")
            file.rewind()
            return file.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Failure.of(ErrorCode.BAD_REQUEST, f"the body is not whole gzip data: {error}") from None
