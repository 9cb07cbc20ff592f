"""Makes one call on a worker's contexts for a request, and hangs up on the worker if the caller does."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hlod_api.calls import disconnection, stopping
from hlod_api.context import context_of, owner_of
from hlod_api.endpoints import Connection, ConnectionLost
from hlod_schemas.contexts import EVENT_STREAM, Call, Frame, Kind, context_lost, endpoint_of
from hlod_schemas.jobs import Endpoint
from hlod_schemas.logs import request_id
from hlod_schemas.problems import ErrorCode, Failure, Problem
from hlod_store.shutdown import wait_or_cancel

_WATCH_AFTER_SECONDS = 0.02  # most calls have ended by then, and watching would cost them more than they take
_LATE_SECONDS = 2  # after the deadline, for the worker to say so itself
_EVENT_NAMES = {Kind.HANDLES: b"handles", Kind.STEP: b"step", Kind.ANSWER: b"answer", Kind.PROBLEM: b"problem"}


def new_call(request: Request, verb: str, timeout: float | None = None, **fields: object) -> Call:
    most = context_of(request).settings.max_job_seconds
    common = {"verb": verb, "owner": owner_of(request), "request_id": request_id.get()}
    return Call.model_validate(common | fields | {"seconds": min(timeout or most, most)})


class Exchange:
    """A call that has been sent. It must be closed."""

    def __init__(self, request: Request, connection: Connection, call: Call) -> None:
        self._request, self._connection, self._call = request, connection, call
        self._has_ended = self._is_closed = False
        self._watching: asyncio.TimerHandle | asyncio.Task[None]
        self._watching = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._start_watching)

    @classmethod
    async def start(cls, request: Request, endpoint: Endpoint, call: Call, body: bytes = b"") -> "Exchange":
        connection = await context_of(request).endpoints.borrow(endpoint)
        connection.send(call, body)
        return cls(request, connection, call)

    async def next_frame(self) -> Frame:
        """Returns the next event or the answer, or raises the problem. All but an event close the exchange."""
        try:
            while (frame := await self._connection.receive()).kind is Kind.COUNTS:
                with suppress(Failure):
                    await context_of(self._request).broker.registry.count(from_json(frame.data))
        except BaseException:
            self.close()
            raise
        if frame.kind >= Kind.ANSWER:
            self._has_ended = True
            self.close()
        if frame.kind is Kind.PROBLEM:
            raise Failure(Problem.model_validate_json(frame.data))
        return frame

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._watching.cancel()
            context_of(self._request).endpoints.give_back(self._connection, is_reusable=self._has_ended)

    def _start_watching(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        overdue = context_of(self._request).shutdown.overdue
        try:
            async with asyncio.timeout((self._call.seconds or 0) + _LATE_SECONDS):
                await wait_or_cancel(disconnection(self._request), overdue.wait())
            self._connection.abort(stopping() if overdue.is_set() else ClientDisconnect())
        except TimeoutError:
            detail = "the run reached its time limit, and will be stopped when its kernel ends"
            self._connection.abort(Failure.of(ErrorCode.TIMED_OUT, detail))


async def call_context(request: Request, call: Call, body: bytes = b"") -> tuple[Exchange, Frame]:
    """Sends a call to the worker that has its context, and returns the first frame of the reply."""
    assert call.context is not None
    if (endpoint := await context_of(request).endpoints.find(endpoint_of(call.context, call.owner))) is None:
        raise context_lost("its worker has ended")
    try:
        exchange = await Exchange.start(request, endpoint, call, body)
        return exchange, await exchange.next_frame()
    except ConnectionLost:
        raise _process_ended() from None


async def ask_context(request: Request, verb: str, context_id: str, **fields: Any) -> bytes:
    return (await call_context(request, new_call(request, verb, context=context_id, **fields)))[1].data


class EventStream(Response):
    """Passes a run's frames on as server-sent events."""

    media_type = EVENT_STREAM

    def __init__(self, exchange: Exchange, first: Frame) -> None:
        self._exchange, self._first = exchange, first
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frame = self._first
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while frame.kind < Kind.ANSWER:
                await send({"type": "http.response.body", "body": _event(frame), "more_body": True})
                frame = await self._next_frame()
            await send({"type": "http.response.body", "body": _event(frame)})
        except ClientDisconnect:
            pass
        finally:
            self._exchange.close()

    async def _next_frame(self) -> Frame:
        try:
            return await self._exchange.next_frame()
        except (ConnectionLost, Failure) as fault:
            failure = fault if isinstance(fault, Failure) else _process_ended()
            return Frame(Kind.PROBLEM, failure.problem.model_dump_json().encode())


def _event(frame: Frame) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (_EVENT_NAMES[frame.kind], frame.data)


def _process_ended() -> Failure:
    return context_lost("its process has ended, or its worker cannot be reached")
