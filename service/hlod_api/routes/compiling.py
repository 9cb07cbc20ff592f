"""Serves /v1/compile and /v1/lower."""

import asyncio

from fastapi import APIRouter, Request, Response

from hlod_api.bodies import accepts, read_module
from hlod_api.calls import TEXT, call_worker, respond_from_store, wants_job
from hlod_api.context import context_of
from hlod_api.openapi import documented_request, documented_response
from hlod_api.routes.executables import ZIP, bundle_response
from hlod_schemas.executables import CompileRequest, Executable, LowerRequest
from hlod_schemas.jobs import CompileTask, LowerTask
from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.executables import RawRequest

_BINARY = "application/octet-stream"

router = APIRouter(tags=["compiling"])


@router.post(
    "/v1/compile",
    response_model=Executable,
    responses=documented_response(ZIP),
    openapi_extra=documented_request(CompileRequest, TEXT, _BINARY),
)
async def compile_module(request: Request) -> Response:
    """Compiles a module. With `Accept: application/zip` the answer is its bundle."""
    params, source = await read_module(request, CompileRequest)
    if not accepts(request, ZIP) or wants_job(request):
        return await compile_source(request, params, source)
    try:
        return await _compile_to_bundle(request, params, source)
    except Failure as failure:
        if not failure.has_code(ErrorCode.NOT_FOUND):
            raise
    return await _compile_to_bundle(request, params, source)  # the stored bundle was damaged, and has been dropped


@router.post(
    "/v1/lower",
    response_class=Response,
    responses=documented_response(TEXT),
    openapi_extra=documented_request(LowerRequest, TEXT, _BINARY),
)
async def lower_module(request: Request) -> Response:
    """Prints the module's IR at one stage, with the caller's own names."""
    params, source = await read_module(request, LowerRequest)
    fleet = await context_of(request).fleet_cache.recent()
    options = params.resolved(fleet.gpu, needs_gpu=params.needs_gpu)
    task = LowerTask(options=options, stage=params.stage, verify=params.verify, after=params.after)
    return await call_worker(request, task, fleet.queue_to_compile(options), source, params.timeout)


async def compile_source(request: Request, params: CompileRequest, source: bytes) -> Response:
    context = context_of(request)
    fleet = await context.fleet_cache.recent()
    task = CompileTask(options=params.resolved(fleet.gpu))
    compilers = fleet.compilers(task.options.target)
    known = await asyncio.to_thread(
        lambda: context.store.executables.cached_response(RawRequest(source, task.options), compilers)
    )
    context.metrics.request_index.labels("hit" if known else "miss").inc()
    if known:
        return await respond_from_store(request, task, known)
    return await call_worker(request, task, fleet.queue_to_compile(task.options), source, params.timeout)


async def _compile_to_bundle(request: Request, params: CompileRequest, source: bytes) -> Response:
    executable = Executable.model_validate_json(bytes((await compile_source(request, params, source)).body))
    return await bundle_response(context_of(request), executable)
