"""Serves /v1/run and /v1/executables/{id}/run. Tensors go to the worker as they came, and only it decodes them."""

from fastapi import APIRouter, Request, Response

from hlod_api import bodies
from hlod_api.calls import call_worker
from hlod_api.context import DigestInPath, context_of
from hlod_api.device_counts import may_need_several, replicas_given
from hlod_api.openapi import documented_request, documented_response
from hlod_api.routes.executables import stored_executable
from hlod_schemas.jobs import RunTask, TensorFormat
from hlod_schemas.runs import RunFields, RunRequest, RunResult
from hlod_schemas.tensor_files import MEDIA_TYPE as SAFETENSORS

_SOURCE_ADVICE = 'This route takes {"source": "HloModule ...", "inputs": ...}'
_TENSORS_ADVICE = f"A safetensors file needs the header `Content-Type: {SAFETENSORS}`"

router = APIRouter(tags=["running"], responses=documented_response(SAFETENSORS))


@router.post("/v1/run", response_model=RunResult, openapi_extra=documented_request(RunRequest))
async def compile_and_run(request: Request) -> Response:
    """Compiles a module, or finds it in the cache, and runs it."""
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    params = await bodies.read_fields(request, RunRequest, body, _SOURCE_ADVICE)
    bodies.text_limit(request).check(len(params.source) or len(params.source_b64 or "") * 3 // 4, "the source")
    fleet = await context_of(request).fleet_cache.recent()
    options = params.resolved(fleet.gpu, needs_gpu=params.emulate)
    task = RunTask(program=options, options=params.run_options(), result_format=_result_format(request, "json"))
    devices = None if not params.replica_inputs and may_need_several(params) else replicas_given(params)
    return await call_worker(request, task, fleet.queue_to_run(options, params, devices), body, params.timeout)


@router.post(
    "/v1/executables/{id}/run", response_model=RunResult, openapi_extra=documented_request(RunFields, SAFETENSORS)
)
async def run_executable(request: Request, id: DigestInPath) -> Response:
    """Runs a stored executable.

    With a safetensors body the other fields go in the query, and the answer is safetensors too.
    """
    executable = await stored_executable(request, id)
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    sent: TensorFormat = "safetensors" if bodies.content_type(request) in bodies.TENSOR_FILE_TYPES else "json"
    params = await bodies.read_fields(request, RunFields, body if sent == "json" else b"", _TENSORS_ADVICE)
    task = RunTask(
        program=id, options=params.run_options(), payload_format=sent, result_format=_result_format(request, sent)
    )
    devices = max(executable.devices, replicas_given(params, body if sent == "safetensors" else b""))
    queue = (await context_of(request).fleet_cache.recent()).queue_to_run(executable, params, devices)
    return await call_worker(request, task, queue, body, params.timeout)


def _result_format(request: Request, sent: TensorFormat) -> TensorFormat:
    if bodies.accepts(request, SAFETENSORS):
        return "safetensors"
    return "json" if bodies.accepts(request, bodies.JSON) else sent
