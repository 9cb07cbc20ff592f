"""Serves /v1/contexts, where tensors stay on a device between runs."""

import random
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from hlod_api import bodies
from hlod_api.calls import stopping
from hlod_api.context import context_of
from hlod_api.endpoints import ConnectionLost
from hlod_api.exchanges import Exchange, ask_context, new_call
from hlod_api.openapi import documented_request, documented_response
from hlod_schemas.contexts import Context, ContextOptions, Release
from hlod_schemas.executables import CompileOptions
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import RunOptions
from hlod_schemas.tensor_files import MEDIA_TYPE as SAFETENSORS
from hlod_schemas.tensors import Encoding, Tensor

_MOST_TRIES = 3

ContextId = Annotated[str, Path(alias="context")]

router = APIRouter(tags=["contexts"])


@router.post("/v1/contexts", status_code=201, response_model=Context, openapi_extra=documented_request(ContextOptions))
async def open_context(request: Request) -> Response:
    """Opens a context, in which tensors stay on a device between runs."""
    app = context_of(request)
    if app.shutdown.begun.is_set():
        raise stopping()
    body = await bodies.read_body(request, bodies.text_limit(request))
    options, fleet = await bodies.read_fields(request, ContextOptions, body), await app.fleet_cache.recent()
    resolved = CompileOptions(target=options.target).resolved(fleet.gpu, needs_gpu=options.emulate)
    able = fleet.endpoints_to_run(resolved, RunOptions(emulate=options.emulate), options.devices)
    random.shuffle(able)
    able.sort(key=app.endpoints.has_failed_lately)
    call = new_call(request, "open", options=options.model_copy(update={"target": resolved.target}))
    failure = Failure.of(ErrorCode.UNAVAILABLE, "no worker's contexts can be reached; see HLOD_CONTEXT_HOST")
    for endpoint in (able * _MOST_TRIES)[: max(len(able), _MOST_TRIES)]:
        try:
            answer = (await (await Exchange.start(request, endpoint, call)).next_frame()).data
        except ConnectionLost:
            continue
        except Failure as refusal:
            failure = refusal
            continue
        location = f"/v1/contexts/{Context.model_validate_json(answer).id}"
        return Response(answer, 201, {"Location": location}, bodies.JSON)
    raise failure


@router.get("/v1/contexts/{context}", response_model=Context)
async def get_context(request: Request, id: ContextId) -> Response:
    """Describes a context, and what its tensors take."""
    return Response(await ask_context(request, "describe", id), media_type=bodies.JSON)


@router.delete("/v1/contexts/{context}", status_code=204, response_class=Response)
async def close_context(request: Request, id: ContextId) -> None:
    """Releases all the context's tensors, and stops its run if it has one."""
    await ask_context(request, "close", id)


@router.get(
    "/v1/contexts/{context}/tensors/{handle}", response_model=Tensor, responses=documented_response(SAFETENSORS)
)
async def fetch_tensor(
    request: Request,
    id: ContextId,
    handle: str,
    encoding: Annotated[Encoding, Query(description="Of the elements in JSON")] = "b64",
) -> Response:
    """Returns the tensor as JSON or, if `Accept` names it, as a safetensors file in which it has the name `0`."""
    as_file = bodies.accepts(request, SAFETENSORS)
    format = "safetensors" if as_file else "json"
    answer = await ask_context(request, "fetch", id, handles=[handle], format=format, encoding=encoding)
    return Response(answer, media_type=SAFETENSORS if as_file else bodies.JSON)


@router.delete("/v1/contexts/{context}/tensors/{handle}", status_code=204, response_class=Response)
async def release_tensor(request: Request, id: ContextId, handle: str) -> None:
    """Releases one tensor of a context."""
    await ask_context(request, "release", id, handles=[handle], must_exist=True)


@router.post(
    "/v1/contexts/{context}/release",
    status_code=204,
    response_class=Response,
    openapi_extra=documented_request(Release),
)
async def release_tensors(request: Request, id: ContextId) -> None:
    """Releases many tensors, and ignores the handles that it does not know."""
    body = await bodies.read_body(request, bodies.text_limit(request))
    await ask_context(request, "release", id, handles=(await bodies.read_fields(request, Release, body)).handles)
