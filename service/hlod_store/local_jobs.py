"""The embedded job queue, for an API and its workers on one event loop. Its jobs end with the process."""

import asyncio
import bisect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from hlod_schemas.jobs import JobRecord
from hlod_store.jobs import Handler, JobQueue, entry_of, job_id_in


class _RoundRobin:
    """Holds the entries of one queue, and gives out each owner's oldest in turn."""

    def __init__(self) -> None:
        self._entries: list[str] = []
        self._cursor = ""
        self._added = asyncio.Event()

    def add(self, entry: str) -> None:
        bisect.insort(self._entries, entry)
        self._added.set()

    def discard(self, entry: str) -> None:
        with suppress(ValueError):
            self._entries.remove(entry)

    async def take(self) -> str:
        while not self._entries:
            self._added.clear()
            await self._added.wait()
        entry = self._entries.pop(bisect.bisect(self._entries, self._cursor) % len(self._entries))
        self._cursor = entry.partition(":")[0] + ";"
        return entry


class LocalJobQueue(JobQueue):
    def __init__(self, max_queued: int, retention: float, lease: float) -> None:
        super().__init__(max_queued, retention, lease)
        self._records: dict[str, str] = {}
        self._open_jobs: dict[str, JobRecord] = {}  # by digest
        self._undelivered: defaultdict[str, _RoundRobin] = defaultdict(_RoundRobin)  # by queue

    async def add_ended(self, job: JobRecord) -> None:
        self._records[job.id] = job.model_dump_json()
        asyncio.get_running_loop().call_later(self._retention, self._records.pop, job.id)

    async def depth(self) -> dict[str, int]:
        states = [job.state for job in self._open_jobs.values() if job.seconds_left > 0]
        return {"queued": states.count("queued"), "running": states.count("running")}

    async def consume(self, queues: Sequence[str], concurrency: int, handle: Handler) -> None:
        handlers: set[asyncio.Task[None]] = set()

        async def take_from(undelivered: _RoundRobin) -> None:
            room = asyncio.Semaphore(concurrency)
            while await room.acquire():
                handler = asyncio.create_task(self._deliver(job_id_in(await undelivered.take()), handle))
                handlers.add(handler)
                handler.add_done_callback(handlers.discard)
                handler.add_done_callback(lambda _: room.release())

        try:
            await asyncio.gather(*(take_from(self._undelivered[queue]) for queue in queues))
        finally:
            await asyncio.gather(*handlers, return_exceptions=True)

    async def _deliver(self, job_id: str, handle: Handler) -> None:
        while not await handle(job_id):
            pass

    async def _create_or_find(self, job: JobRecord) -> str | None:
        if job.digest not in self._open_jobs:
            if len(self._open_jobs) >= self._max_queued and (await self.depth())["queued"] >= self._max_queued:
                return None
            self._records[job.id] = job.model_dump_json()
            self._open_jobs[job.digest] = job
            self._undelivered[job.queue].add(entry_of(job))
        return self._open_jobs[job.digest].id

    async def _read(self, job_id: str) -> str | None:
        return self._records.get(job_id)

    async def _compare_and_swap(self, stored: str, job: JobRecord) -> bool:
        # Nothing ran between the read and this, since neither waits.
        if job.has_ended:
            del self._open_jobs[job.digest]
            self._undelivered[job.queue].discard(entry_of(job))
            await self.add_ended(job)
        else:
            self._open_jobs[job.digest] = job
            self._records[job.id] = job.model_dump_json()
        self._notify(job.id)
        return True

    async def _send(self, job: JobRecord) -> None:
        """Does nothing, since a job is in its queue from the moment that it is created."""
