"""Submits a request's job to the workers, and answers with its result or, with `respond-async`, the job itself."""

import asyncio
import hashlib
import re
import time
import uuid
from contextlib import suppress

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from hlod_api.bodies import JSON
from hlod_api.context import AppContext, context_of, owner_of
from hlod_schemas import tensor_files
from hlod_schemas.jobs import Caller, JobRecord, RunTask, Share, Task
from hlod_schemas.logs import request_id
from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.results import DELETED
from hlod_store.shutdown import wait_or_cancel

TEXT = "text/plain"

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"?')


async def call_worker(request: Request, task: Task, queue: str, payload: bytes, timeout: float | None) -> Response:
    context = context_of(request)
    if context.shutdown.begun.is_set():
        raise stopping()
    caller: Caller = "polling" if wants_job(request) else "waiting"
    most = context.settings.max_job_seconds
    seconds = min(timeout or most, most)
    deadline = time.time() + seconds
    while True:
        asked = await asyncio.to_thread(_prepare, context, task, queue, payload, seconds)
        job = await _submit(context, asked.replace(owner=owner_of(request), deadline=deadline), caller)
        if caller == "polling":
            return await _accepted(context, job, asked.share_id(job.id))
        job = await _wait(request, asked.share_id(job.id))
        if job.state != "cancelled":  # if it is, this caller's lease lapsed while Redis was away
            break
    # Nobody else knows of a job that had one caller, so its result need not take room.
    is_only_reader = len(job.shares) == job.waiting == 1 and not job.polling
    response = await result_response(context, job, is_last_reader=is_only_reader)
    if not is_only_reader:
        await release_result(context, job, asked.share_id(job.id), "waiting")
    return response


async def respond_from_store(request: Request, task: Task, result: bytes) -> Response:
    """Answers with a result that was in the store. A caller that asked for a job gets one that has succeeded."""
    if not wants_job(request):
        return Response(result, media_type=media_type_of(task))
    context = context_of(request)
    job = JobRecord(id=uuid.uuid4().hex, task=task, digest="", queue="", deadline=time.time(), state="succeeded")
    job = job.replace(owner=owner_of(request)).with_share(job.id, Share(owner=owner_of(request), caller="polling"))
    await asyncio.to_thread(context.store.results.add, job.result_name, result)
    await context.broker.jobs.add_ended(job)
    return await _accepted(context, job, job.id)


async def leave(context: AppContext, share_id: str, caller: Caller) -> JobRecord | None:
    job = await context.broker.jobs.leave(share_id, caller)
    if job and job.state == "cancelled":
        await asyncio.to_thread(context.store.artifacts.discard, job.payload_name)
    return job


async def release_result(context: AppContext, job: JobRecord, share_id: str, caller: Caller) -> None:
    """Frees a job's result if this request is the last to have done with it. A repeat counts once.

    The callers of an older release have no shares and cannot be told apart, so their results are left to expire.
    """
    share = job.shares.get(share_id)
    if job.state == "succeeded" and share and share.caller == caller and not share.is_withdrawn:
        await asyncio.to_thread(context.store.results.release, job.result_name, share_id, job.waiting + job.polling)


async def describe_job(context: AppContext, job: JobRecord, share_id: str) -> bytes:
    """Returns the JSON of a `Job`. A result goes in as it is stored, since parsing it takes many times its size."""
    media_type = media_type_of(job.task)
    if job.state == "succeeded" and media_type != tensor_files.MEDIA_TYPE:
        if (result := await asyncio.to_thread(context.store.artifacts.view, job.result_name)) is None:
            job = job.replace(state="failed", error=_result_lost().problem)
        elif result != DELETED:
            others = job.summary(share_id).model_dump_json(exclude={"result"}).encode()
            value = result if media_type == JSON else to_json(str(result, "utf-8"))
            return b"".join([others.removesuffix(b"}"), b',"result":', value, b"}"])
    return job.summary(share_id).model_dump_json().encode()


async def result_response(context: AppContext, job: JobRecord, *, is_last_reader: bool = False) -> Response:
    if job.error:
        raise Failure(job.error)
    if job.state != "succeeded":
        raise Failure.of(ErrorCode.NO_RESULT, f"the job is {job.state}")

    def fetch() -> memoryview | None:
        result = context.store.artifacts.view(job.result_name)
        if is_last_reader:
            context.store.artifacts.discard(job.result_name)
        return result

    if (result := await asyncio.to_thread(fetch)) is None:
        raise _result_lost()
    if result == DELETED:
        raise Failure.of(ErrorCode.NO_RESULT, "the job's result was deleted")
    return Response(result, media_type=media_type_of(job.task))


def wants_job(request: Request) -> bool:
    """Says whether `respond-async` is among the preferences, in any of the `Prefer` headers (RFC 7240)."""
    listed = (each for header in request.headers.getlist("prefer") for each in _QUOTED.sub("", header).split(","))
    return any(re.split("[=;]", each)[0].strip().lower() == "respond-async" for each in listed)


def media_type_of(task: Task) -> str:
    if isinstance(task, RunTask):
        return tensor_files.MEDIA_TYPE if task.result_format == "safetensors" else JSON
    return JSON if task.kind == "compile" else TEXT


def _prepare(context: AppContext, task: Task, queue: str, payload: bytes, seconds: float) -> JobRecord:
    """Makes the job's record and stores its payload, so that the queue carries only a reference to that."""
    digest = hashlib.sha256(f"{task.model_dump_json()}{seconds}\n".encode())
    digest.update(payload)
    job = JobRecord(
        id=uuid.uuid4().hex,
        task=task,
        digest=digest.hexdigest(),
        queue=queue,
        deadline=time.time() + seconds,
        request_id=request_id.get(),
    )
    context.store.artifacts.put(job.payload_name, payload, seconds)
    return job


async def _submit(context: AppContext, job: JobRecord, caller: Caller) -> JobRecord:
    try:
        accepted = await context.broker.jobs.submit(job, caller)
    except Failure as failure:
        if failure.has_code(
            ErrorCode.QUEUE_FULL
        ):  # after any other failure the job may be in Redis, for a retry to join
            await asyncio.to_thread(context.store.artifacts.discard, job.payload_name)
        raise
    if accepted.id != job.id:
        await asyncio.to_thread(context.store.artifacts.discard, job.payload_name)
    return accepted


async def _wait(request: Request, share_id: str) -> JobRecord:
    context = context_of(request)
    overdue = context.shutdown.overdue
    if ended := await wait_or_cancel(context.broker.jobs.wait(share_id), disconnection(request), overdue.wait()):
        return ended
    if overdue.is_set():  # the job goes on for a lease, so that the caller's retry can join it through another API
        raise stopping()
    with suppress(Failure):
        await leave(context, share_id, "waiting")
    raise ClientDisconnect


async def disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _accepted(context: AppContext, job: JobRecord, share_id: str) -> Response:
    headers = {"Location": f"/v1/jobs/{share_id}", "Preference-Applied": "respond-async"}
    return Response(await describe_job(context, job, share_id), 202, headers, JSON)


def stopping() -> Failure:
    return Failure.of(ErrorCode.UNAVAILABLE, "this server is shutting down; send the request again")


def _result_lost() -> Failure:
    return Failure.of(ErrorCode.UNAVAILABLE, "the job's result is no longer in the store; send the request again")
