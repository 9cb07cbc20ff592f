"""/v1/compile and /v1/lower."""

import asyncio

from fastapi import APIRouter, Request, Response

from hlod_api.bodies import accepts, read_module
from hlod_api.calls import TEXT, answer_at_once, call_worker, wants_job
from hlod_api.context import service_of
from hlod_api.openapi import gives, takes
from hlod_api.routes.executables import ZIP, bundle_response
from hlod_schemas.executables import CompileRequest, Executable, LowerRequest
from hlod_schemas.jobs import CompileTask, LowerTask
from hlod_schemas.problems import Failure, Trouble
from hlod_store.executables import RawRequest

router = APIRouter(tags=["compiling"])


@router.post("/v1/compile", response_model=Executable, responses=gives(ZIP), openapi_extra=takes(CompileRequest, TEXT))
async def compile_module(request: Request) -> Response:
    """Compiles a module. With `Accept: application/zip` the answer is its bundle."""
    asked, source = await read_module(request, CompileRequest)
    if not accepts(request, ZIP) or wants_job(request):
        return await _compile(request, asked, source)
    try:
        return await _compile_to_bundle(request, asked, source)
    except Failure as failure:
        if not failure.is_a(Trouble.NOT_FOUND):
            raise
    return await _compile_to_bundle(request, asked, source)  # the stored bundle was damaged, and has been dropped


@router.post("/v1/lower", response_class=Response, responses=gives(TEXT), openapi_extra=takes(LowerRequest, TEXT))
async def lower_module(request: Request) -> Response:
    """The module's IR at one stage, with the caller's own names."""
    asked, source = await read_module(request, LowerRequest)
    fleet = await service_of(request).fleets.recent()
    options = asked.resolved(fleet.gpu, needs_gpu=asked.needs_gpu)
    task = LowerTask(options=options, stage=asked.stage, verify=asked.verify, after=asked.after)
    return await call_worker(request, task, fleet.queue_to_compile(options), source, asked.timeout)


async def _compile(request: Request, asked: CompileRequest, source: bytes) -> Response:
    service = service_of(request)
    fleet = await service.fleets.recent()
    task = CompileTask(options=asked.resolved(fleet.gpu))
    compilers = fleet.compilers(task.options.target)
    known = await asyncio.to_thread(
        lambda: service.store.executables.recall(RawRequest(source, task.options), compilers)
    )
    service.metrics.request_index.labels("hit" if known else "miss").inc()
    if known:
        return await answer_at_once(request, task, known)
    return await call_worker(request, task, fleet.queue_to_compile(task.options), source, asked.timeout)


async def _compile_to_bundle(request: Request, asked: CompileRequest, source: bytes) -> Response:
    executable = Executable.model_validate_json(bytes((await _compile(request, asked, source)).body))
    return await bundle_response(service_of(request), executable)
