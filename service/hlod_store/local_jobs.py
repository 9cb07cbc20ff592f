"""The embedded job queue, for an API and its workers on one event loop. Its jobs end with the process."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from hlod_schemas.jobs import JobRecord
from hlod_store.jobs import Handler, JobQueue


class LocalJobQueue(JobQueue):
    def __init__(self, max_queued: int, retention: float, lease: float) -> None:
        super().__init__(max_queued, retention, lease)
        self._records: dict[str, str] = {}
        self._open_jobs: dict[str, JobRecord] = {}  # by digest
        self._undelivered: defaultdict[str, asyncio.Queue[str]] = defaultdict(asyncio.Queue)  # by queue
        self._in_delivery: set[str] = set()

    async def add_ended(self, job: JobRecord) -> None:
        self._records[job.id] = job.model_dump_json()
        asyncio.get_running_loop().call_later(self._retention, self._records.pop, job.id)

    async def depth(self) -> dict[str, int]:
        states = [job.state for job in self._open_jobs.values() if job.seconds_left > 0]
        return {"queued": states.count("queued"), "running": states.count("running")}

    async def consume(self, queues: Sequence[str], concurrency: int, handle: Handler) -> None:
        handlers: set[asyncio.Task[None]] = set()

        async def take_from(undelivered: asyncio.Queue[str]) -> None:
            room = asyncio.Semaphore(concurrency)
            while await room.acquire():
                handler = asyncio.create_task(self._deliver(await undelivered.get(), handle))
                handlers.add(handler)
                handler.add_done_callback(handlers.discard)
                handler.add_done_callback(lambda _: room.release())

        try:
            await asyncio.gather(*(take_from(self._undelivered[queue]) for queue in queues))
        finally:
            await asyncio.gather(*handlers, return_exceptions=True)

    async def _deliver(self, job_id: str, handle: Handler) -> None:
        try:
            while not await handle(job_id):
                pass
        finally:
            self._in_delivery.discard(job_id)

    async def _create_or_find(self, job: JobRecord) -> str | None:
        if job.digest not in self._open_jobs:
            if len(self._open_jobs) >= self._max_queued and (await self.depth())["queued"] >= self._max_queued:
                return None
            self._records[job.id] = job.model_dump_json()
            self._open_jobs[job.digest] = job
        return self._open_jobs[job.digest].id

    async def _read(self, job_id: str) -> str | None:
        return self._records.get(job_id)

    async def _compare_and_swap(self, stored: str, job: JobRecord) -> bool:
        # Nothing ran between the read and this, since neither waits.
        if job.has_ended:
            del self._open_jobs[job.digest]
            await self.add_ended(job)
        else:
            self._open_jobs[job.digest] = job
            self._records[job.id] = job.model_dump_json()
        self._notify(job.id)
        return True

    async def _send(self, job: JobRecord) -> None:
        if job.id not in self._in_delivery:
            self._in_delivery.add(job.id)
            self._undelivered[job.queue].put_nowait(job.id)

    async def _cancel_delivery(self, job: JobRecord) -> None:
        """Does nothing, since a worker that gets the job finds at once that it has ended."""
