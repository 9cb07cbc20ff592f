"""Delivers tickets to workers, and again if a worker dies. This is the only module that uses pydocket."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from datetime import timedelta

from docket import CurrentExecution, Docket, Execution, Worker
from docket.dependencies import AdmissionBlocked

from hlod_schemas.problems import Failure
from hlod_store.redis_clients import REDIS_PREFIX, REDIS_TIMEOUT, redis_errors

_AT_ONCE = timedelta(microseconds=1)  # pydocket reads a delay of zero as its default
_DOCKET_PREFIX = f"{REDIS_PREFIX}queue:"

TicketHandler = Callable[[str, str], Awaitable[bool]]  # takes the queue and the ticket; False hands the ticket back

log = logging.getLogger(__name__)


class Delivery:
    def __init__(self, url: str, lease: float) -> None:
        self._url = f"{url}{'&' if '?' in url else '?'}max_connections=1000"  # a burst of sends takes one each
        self._lease = timedelta(seconds=lease)
        self._dockets: dict[str, Docket] = {}
        self._opening = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._handle: TicketHandler | None = None

    async def send(self, queue: str, ticket: str, job_id: str) -> None:
        """Queues the ticket, unless it is queued or in hand already. Workers of older releases go by the job's id."""
        with redis_errors():
            async with asyncio.timeout(REDIS_TIMEOUT):  # pydocket's own reads have no limit
                await (await self._docket(queue)).add(self._do_job, key=ticket)(job_id)

    async def receive(self, queues: Sequence[str], concurrency: int, handle: TicketHandler) -> None:
        self._handle = handle
        # Cancelling this cancels each of pydocket's workers: the first time they drain, the second they hand back.
        receivers = [asyncio.create_task(self._receive_from(queue, concurrency)) for queue in queues]
        try:
            await asyncio.gather(*receivers)
        except asyncio.CancelledError:
            await asyncio.gather(*receivers, return_exceptions=True)
            raise

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _receive_from(self, queue: str, concurrency: int) -> None:
        worker = Worker(
            await self._docket(queue),
            name=uuid.uuid4().hex,
            concurrency=concurrency,
            redelivery_timeout=self._lease,
            reconnection_delay=timedelta(seconds=1),
            scheduling_resolution=timedelta(seconds=1),  # nothing is scheduled for later, so this loop is idle
            schedule_automatic_tasks=False,
        )
        running = None
        try:
            # Leaving the block drains it. A cancellation would too, but is lost if it meets an error from Redis.
            async with worker:
                await asyncio.shield(running := asyncio.create_task(worker.run_forever()))
        finally:
            while running and running.cancel():  # the first may only start the drain
                await asyncio.wait([running], timeout=1)

    async def _docket(self, queue: str) -> Docket:
        async with self._opening:
            if queue not in self._dockets:
                # Jobs have records of their own, so pydocket need keep nothing of a task that has ended.
                docket = Docket(name=_DOCKET_PREFIX + queue, url=self._url, execution_ttl=timedelta(0))
                docket.register(self._do_job)
                self._dockets[queue] = await self._stack.enter_async_context(docket)
            return self._dockets[queue]

    async def _do_job(self, job_id: str, execution: Execution = CurrentExecution()) -> None:  # noqa: B008
        assert self._handle is not None
        try:
            is_done = await self._handle(execution.docket.name.removeprefix(_DOCKET_PREFIX), execution.key)
        except Failure as failure:
            log.warning("handing a job back", extra={"job": job_id, "reason": str(failure)})
            is_done = False
        if not is_done:
            raise AdmissionBlocked(execution, retry_delay=_AT_ONCE)
