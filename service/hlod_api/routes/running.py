"""Serves /v1/run and /v1/executables/{id}/run. Tensors go to the worker as they came, and only it decodes them."""

from contextlib import suppress

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from hlod_api import bodies, direct_runs
from hlod_api.calls import call_worker, wants_job
from hlod_api.context import DigestInPath, context_of, owner_of
from hlod_api.device_counts import may_need_several, replicas_given
from hlod_api.exchanges import ask_context
from hlod_api.openapi import documented_request, documented_response
from hlod_api.routes.compiling import compile_source
from hlod_api.routes.executables import stored_executable
from hlod_schemas.contexts import EVENT_STREAM, Context
from hlod_schemas.executables import CompileOptions, Executable
from hlod_schemas.jobs import RunTask, TensorFormat
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import RunFields, RunRequest, RunResult, StepOptions
from hlod_schemas.tensor_files import FIELDS, peek_metadata
from hlod_schemas.tensor_files import MEDIA_TYPE as SAFETENSORS

_SOURCE_ADVICE = 'This route takes {"source": "HloModule ...", "inputs": ...}'
_TENSORS_ADVICE = f"A safetensors file needs the header `Content-Type: {SAFETENSORS}`"

router = APIRouter(tags=["running"], responses=documented_response(SAFETENSORS, EVENT_STREAM))


@router.post("/v1/run", response_model=RunResult, openapi_extra=documented_request(RunRequest))
async def compile_and_run(request: Request) -> Response:
    """Compiles a module, or finds it in the cache, and runs it."""
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    params = await bodies.read_fields(request, RunRequest, body, _SOURCE_ADVICE)
    bodies.text_limit(request).check(len(params.source) or len(params.source_b64 or "") * 3 // 4, "the source")
    if params.context is not None:
        _refuse_job(request)
        task = _task(request, await _compile_for_context(request, params, params.context), params, "json")
        return await direct_runs.in_context(request, task, params, body)
    fleet = await context_of(request).fleet_cache.recent()
    options = params.resolved(fleet.gpu, needs_gpu=params.emulate)
    task = _task(request, options, params, "json")
    devices = None if not params.replica_inputs and may_need_several(params) else replicas_given(params)
    return await call_worker(request, task, fleet.queue_to_run(options, params, devices), body, params.timeout)


@router.post(
    "/v1/executables/{id}/run", response_model=RunResult, openapi_extra=documented_request(RunFields, SAFETENSORS)
)
async def run_executable(request: Request, id: DigestInPath) -> Response:
    """Runs a stored executable.

    With a safetensors body the other fields go in the query, and the answer is safetensors too.
    """
    body = await bodies.read_body(request, bodies.tensor_limit(request))
    sent: TensorFormat = "safetensors" if bodies.content_type(request) in bodies.TENSOR_FILE_TYPES else "json"
    params = await bodies.read_fields(request, RunFields, body if sent == "json" else b"", _TENSORS_ADVICE)
    task = _task(request, id, params, sent)
    if params.context is not None:
        _refuse_job(request)
        return await direct_runs.in_context(request, task, params, body)
    if sent == "safetensors" and _asks_for_steps(body):
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"the metadata entry `{FIELDS}` needs a `context` in the query")
    executable = await stored_executable(request, id)
    devices = max(executable.devices, replicas_given(params, body if sent == "safetensors" else b""))
    if (
        devices == 1
        and not wants_job(request)
        and (answer := await direct_runs.by_uploads(request, executable, task, params, body))
    ):
        return answer
    queue = (await context_of(request).fleet_cache.recent()).queue_to_run(executable, params, devices)
    return await call_worker(request, task, queue, body, params.timeout)


async def _compile_for_context(request: Request, params: RunRequest, context_id: str) -> str:
    """Compiles a run's module, by default for its context's target, and returns the executable's id."""
    context = Context.model_validate_json(await ask_context(request, "describe", context_id))
    asked = params.model_copy(update={"target": context.target}) if params.target == "auto" else params
    return Executable.model_validate_json(bytes((await compile_source(request, asked, params.source_bytes())).body)).id


def _asks_for_steps(tensor_file: bytes) -> bool:
    if (fields := peek_metadata(tensor_file).get(FIELDS)) is not None:
        with suppress(ValidationError):  # then the entry is the caller's own, and means nothing to hlod
            return StepOptions.model_validate_json(str(fields)).model_dump(exclude_defaults=True) != {}
    return False


def _refuse_job(request: Request) -> None:
    if wants_job(request):
        raise Failure.of(
            ErrorCode.INVALID_REQUEST, "Prefer: a run in a context is not a job, so it cannot respond-async"
        )


def _task(request: Request, program: str | CompileOptions, params: RunFields, sent: TensorFormat) -> RunTask:
    return RunTask(
        program=program,
        options=params.run_options(),
        payload_format=sent,
        result_format=_result_format(request, sent),
        owner=owner_of(request),
    )


def _result_format(request: Request, sent: TensorFormat) -> TensorFormat:
    if bodies.accepts(request, SAFETENSORS):
        return "safetensors"
    return "json" if bodies.accepts(request, bodies.JSON) else sent
