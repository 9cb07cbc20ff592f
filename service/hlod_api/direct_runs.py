"""Sends the runs whose tensors stay on a device straight to the worker that has them, with no job."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress

from fastapi import Request, Response

from hlod_api import bodies
from hlod_api.calls import media_type_of
from hlod_api.context import context_of
from hlod_api.endpoints import ConnectionLost
from hlod_api.exchanges import EventStream, Exchange, call_context, new_call
from hlod_schemas.contexts import EVENT_STREAM
from hlod_schemas.executables import Executable
from hlod_schemas.jobs import Endpoint, RunTask
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.runs import RunFields
from hlod_schemas.tensor_files import REFERENCE_PREFIX, peek_metadata
from hlod_schemas.tensors import TensorRef

_LONGEST_KEY = 255
_BUSY = 2  # calls under way on a worker, at which a run goes to the next worker in its order
_FULL = 8  # the same, at which the run waits in the queue instead
_FOR_THE_QUEUE = (ErrorCode.NO_DEVICE, ErrorCode.UNAVAILABLE, ErrorCode.OUT_OF_MEMORY)


async def in_context(request: Request, task: RunTask, params: RunFields, body: bytes) -> Response:
    key, stream = request.headers.get("idempotency-key"), bodies.accepts(request, EVENT_STREAM)
    if key is not None and not 0 < len(key) <= _LONGEST_KEY:
        raise Failure.of(ErrorCode.INVALID_REQUEST, f"Idempotency-Key must have from 1 to {_LONGEST_KEY} characters")
    call = new_call(
        request,
        "run",
        params.timeout,
        context=params.context,
        task=task.model_copy(update={"result_format": "json"}) if stream else task,
        steps=params.step_options(),
        stream=stream,
        idempotency_key=key,
    )
    exchange, first = await call_context(request, call, body)
    return EventStream(exchange, first) if stream else Response(first.data, media_type=media_type_of(task))


async def by_uploads(
    request: Request, executable: Executable, task: RunTask, params: RunFields, body: bytes
) -> Response | None:
    """Does a run on the worker that its uploaded tensors belong to, or returns None if it should be a job.

    Such a run changes nothing, so one that fails there can be done again through the queue.
    """
    context = context_of(request)
    if (ref := _largest_upload(executable, task, params, body)) is None or context.shutdown.begun.is_set():
        return None
    able = (await context.fleet_cache.recent()).endpoints_to_run(executable, params)
    in_order = sorted((each for each in able if not context.endpoints.has_failed_lately(each)), key=_rank_for(ref))
    endpoint = min(in_order, key=lambda each: context.endpoints.busy[each.id] // _BUSY, default=None)
    if endpoint is None or context.endpoints.busy[endpoint.id] >= _FULL:
        return None
    try:
        with suppress(ConnectionLost):
            exchange = await Exchange.start(
                request, endpoint, new_call(request, "run", params.timeout, task=task), body
            )
            return Response((await exchange.next_frame()).data, media_type=media_type_of(task))
    except Failure as failure:
        if not any(map(failure.has_code, _FOR_THE_QUEUE)):
            raise
    return None


def _rank_for(ref: str) -> Callable[[Endpoint], bytes]:
    """Orders the workers for a tensor by rendezvous hashing, on which all APIs agree without asking each other."""
    return lambda endpoint: hashlib.sha256(f"{ref} {endpoint.id}".encode()).digest()


def _largest_upload(executable: Executable, task: RunTask, params: RunFields, body: bytes) -> str | None:
    if task.payload_format == "json":
        refs = {number: each.ref for number, each in enumerate(params.inputs) if isinstance(each, TensorRef)}
    else:
        metadata = peek_metadata(body)
        entries = ((number, f"{REFERENCE_PREFIX}{number}") for number in range(len(executable.parameters)))
        refs = {number: str(metadata[entry]) for number, entry in entries if entry in metadata}
    sizes = [math.prod(parameter.shape) for parameter in executable.parameters]
    numbers = [number for number in refs if number < len(sizes)]
    return refs[max(numbers, key=sizes.__getitem__)] if numbers else None
