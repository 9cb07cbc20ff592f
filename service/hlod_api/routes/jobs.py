"""Serves /v1/jobs, for callers that sent `Prefer: respond-async`."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import StreamingResponse

from hlod_api.bodies import JSON
from hlod_api.calls import describe_job, leave, release_result, result_response
from hlod_api.context import AppContext, context_of, owner_of
from hlod_api.openapi import documented_response
from hlod_schemas.jobs import JOB_ID_PATTERN, Job, JobRecord, job_id_of
from hlod_schemas.problems import ErrorCode, Failure

_EVENTS = "text/event-stream"
_KEEP_ALIVE_SECONDS = 10  # proxies close a stream that is quiet for long

JobId = Annotated[str, Path(pattern=JOB_ID_PATTERN)]

router = APIRouter(tags=["jobs"])


@router.get("/v1/jobs/{id}", response_model=Job)
async def get_job(request: Request, id: JobId) -> Response:
    """Returns a job's state and, once it has succeeded, its result."""
    context = context_of(request)
    return Response(await describe_job(context, await _own_job(request, id), id), media_type=JSON)


@router.delete("/v1/jobs/{id}", response_model=Job)
async def cancel_job(request: Request, id: JobId) -> Response:
    """Withdraws the request that was given this id. The job is cancelled unless an equal request still stands."""
    context = context_of(request)
    job = await _own_job(request, id)
    job = await leave(context, id, "polling") or job
    described = await describe_job(context, job, id)
    await release_result(context, job, id, "polling")
    return Response(described, media_type=JSON)


@router.get("/v1/jobs/{id}/result", response_class=Response)
async def get_result(request: Request, id: JobId) -> Response:
    """Returns what the call would have answered had it waited, be that a result or a problem."""
    context = context_of(request)
    return await result_response(context, await _own_job(request, id))


@router.get("/v1/jobs/{id}/events", response_class=Response, responses=documented_response(_EVENTS))
async def stream_events(request: Request, id: JobId) -> Response:
    """Sends the job, without its result, as a server-sent event whenever it changes. The stream ends with the job."""
    context = context_of(request)
    await _own_job(request, id)
    return StreamingResponse(_events(context, id), headers={"Cache-Control": "no-store"}, media_type=_EVENTS)


async def _events(context: AppContext, share_id: str) -> AsyncIterator[str]:
    sent, sent_at = None, time.monotonic()
    try:
        async with aclosing(context.broker.jobs.watch(job_id_of(share_id))) as changes:
            async for record in changes:
                job = record.summary(share_id)
                if job != sent or time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                    yield f"data: {job.model_dump_json()}\n\n" if job != sent else ": waiting\n\n"
                    sent, sent_at = job, time.monotonic()
                if context.shutdown.overdue.is_set():
                    return
    except Failure as failure:
        yield f"event: problem\ndata: {failure.problem.model_dump_json()}\n\n"


async def _own_job(request: Request, share_id: str) -> JobRecord:
    """Returns the job that the caller's key was given under this id. Another key's job looks like none at all."""
    job = await context_of(request).broker.jobs.get(job_id_of(share_id))
    if job is None or not job.is_visible(share_id, owner_of(request)):
        detail = (
            "there is no such job. A job is kept for the key that asked for it, for HLOD_JOB_RETENTION_SECONDS, "
            "and without Redis until a restart"
        )
        raise Failure.of(ErrorCode.NOT_FOUND, detail)
    return job
