"""Serves /v1/tensors, where a caller uploads a tensor once in order to pass it to runs as `{"ref": ...}`."""

import asyncio
import re
from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from hlod_api import bodies
from hlod_api.context import DigestInPath, context_of, owner_of
from hlod_api.openapi import documented_request, documented_response
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensor_files import MEDIA_TYPE as SAFETENSORS
from hlod_schemas.tensor_files import load_tensors
from hlod_schemas.tensors import DTYPE_NAMES, Array, DType, PartialUpload, StoredTensor, StoredTensors, Tensor
from hlod_schemas.text import decode_object
from hlod_store.tensors import Tensors
from hlod_store.uploads import Upload

_SHAPE = r"^(\d{1,18}(,\d{1,18}){0,63})?$"
_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19})", re.ASCII | re.IGNORECASE)

router = APIRouter(tags=["tensors"])


@router.post("/v1/tensors", openapi_extra=documented_request(Tensor, SAFETENSORS) | {"parameters": []})
async def upload_tensors(request: Request) -> StoredTensors:
    """Stores every tensor of a safetensors file, or one tensor in JSON."""
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    is_json = bodies.content_type(request) == bodies.JSON
    return await asyncio.to_thread(_store, context_of(request).store.tensors, body, is_json, owner_of(request))


@router.put(
    "/v1/tensors/{ref}",
    response_model=StoredTensor,
    responses={202: {"model": PartialUpload}},
    openapi_extra={"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}},
)
async def upload_piece(
    request: Request,
    ref: DigestInPath,
    dtype: Annotated[DType, Query(description="The element type, such as `f32`")],
    shape: Annotated[str, Query(pattern=_SHAPE, description="The sizes, with commas between them")] = "",
) -> Response:
    """Takes the bytes of one tensor, or with `Content-Range` a piece of them.

    With `Content-Range: bytes */SIZE` and no body, it only says what is missing.
    """
    sizes = [int(size) for size in shape.split(",") if size]
    upload = Upload(owner_of(request), ref, dtype, sizes)
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    start = _first_byte(request.headers.get("content-range"), len(body), upload.nbytes)
    if gaps := await asyncio.to_thread(context_of(request).store.uploads.add, upload, start, body):
        partial = PartialUpload(ref=ref, nbytes=upload.nbytes, missing=[(first, end - 1) for first, end in gaps])
        return Response(partial.model_dump_json(), 202, media_type=bodies.JSON)
    return Response(StoredTensor(ref=ref, dtype=dtype, shape=sizes).model_dump_json(), media_type=bodies.JSON)


@router.delete("/v1/tensors/{ref}", status_code=204, response_class=Response)
async def withdraw_tensor(request: Request, ref: DigestInPath) -> None:
    """Withdraws this key's upload. The tensor is deleted when no key has it."""
    if not await asyncio.to_thread(context_of(request).store.tensors.withdraw, ref, owner_of(request)):
        raise Failure.of(ErrorCode.NOT_FOUND, f"this key has no upload {ref}")


@router.head("/v1/tensors/{ref}", status_code=204, response_class=Response)
async def has_tensor(request: Request, ref: DigestInPath) -> None:
    """Says whether a tensor is stored, so that a caller can skip its upload."""
    if not await asyncio.to_thread(context_of(request).store.tensors.has, ref):
        raise _no_tensor(ref)


@router.get("/v1/tensors/{ref}", response_class=Response, responses=documented_response(SAFETENSORS))
async def get_tensor(request: Request, ref: DigestInPath) -> Response:
    """Returns the tensor as a safetensors file, in which it has the name `0`."""
    if (file := await asyncio.to_thread(context_of(request).store.tensors.file, ref)) is None:
        raise _no_tensor(ref)
    return Response(file, media_type=SAFETENSORS)


def _first_byte(content_range: str | None, size: int, total: int) -> int:
    """Checks a piece's `Content-Range` against its size and its tensor's, and returns where it starts."""
    found = _CONTENT_RANGE.fullmatch(content_range or "")
    if content_range is not None and not found:
        raise Failure.of(ErrorCode.INVALID_REQUEST, "Content-Range must be like `bytes 0-1023/4096` or `bytes */4096`")
    if (stated := int(found[3]) if found else size) != total:
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"a tensor of this type and shape has {total} bytes, not {stated}")
    start, end = (0, total) if not found else (int(found[1]), int(found[2]) + 1) if found[1] else (0, 0)
    if end > total or end - start != size:
        detail = f"Content-Range must lie within the tensor, and span the body's {size} bytes"
        raise Failure.of(ErrorCode.INVALID_REQUEST, detail)
    return start


def _store(tensors: Tensors, body: bytes, is_json: bool, owner: str) -> StoredTensors:
    arrays: Mapping[str, Array] = {"": _from_json(body)} if is_json else _from_file(body)
    return StoredTensors(
        items=[
            StoredTensor(
                name=name or None, ref=tensors.add(array, owner), dtype=DTYPE_NAMES[array.dtype], shape=[*array.shape]
            )
            for name, array in arrays.items()
        ]
    )


def _from_json(body: bytes) -> Array:
    try:
        return bodies.validate(Tensor, decode_object(body)).to_array()
    except ValueError as error:
        raise Failure.of(ErrorCode.INVALID_REQUEST, str(error)) from None


def _from_file(body: bytes) -> dict[str, Array]:
    try:
        return load_tensors(body).arrays
    except Failure as failure:
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"{failure}. {bodies.JSON_HINT}") from None


def _no_tensor(ref: str) -> Failure:
    return Failure.of(ErrorCode.NOT_FOUND, f"no tensor {ref} is stored")
