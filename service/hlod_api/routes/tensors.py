"""Serves /v1/tensors, where a caller uploads a tensor once in order to pass it to runs as `{"ref": ...}`."""

import asyncio
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from hlod_api import bodies
from hlod_api.context import DigestInPath, context_of
from hlod_api.openapi import documented_request, documented_response
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.tensor_files import MEDIA_TYPE as SAFETENSORS
from hlod_schemas.tensor_files import load_tensors
from hlod_schemas.tensors import DTYPE_NAMES, Array, StoredTensor, StoredTensors, Tensor
from hlod_schemas.text import decode_object
from hlod_store.tensors import Tensors

router = APIRouter(tags=["tensors"])


@router.post("/v1/tensors", openapi_extra=documented_request(Tensor, SAFETENSORS) | {"parameters": []})
async def upload_tensors(request: Request) -> StoredTensors:
    """Stores every tensor of a safetensors file, or one tensor in JSON."""
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    is_json = bodies.content_type(request) == bodies.JSON
    return await asyncio.to_thread(_store, context_of(request).store.tensors, body, is_json)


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


def _store(tensors: Tensors, body: bytes, is_json: bool) -> StoredTensors:
    arrays: Mapping[str, Array] = {"": _from_json(body)} if is_json else _from_file(body)
    return StoredTensors(
        items=[
            StoredTensor(
                name=name or None, ref=tensors.add(array), dtype=DTYPE_NAMES[array.dtype], shape=[*array.shape]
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
