"""Defines the life of a job, over a few atomic steps that the embedded and the cluster queue each provide.

    queued ──begin──> running ──finish──> succeeded | failed
       ^────release──────┘                any open job: failed at its deadline, cancelled when its last caller leaves

A caller leaves by withdrawing or, if it waits on an API that has died, when its lease lapses.
Delivery is at least once. The first ending counts, and nothing changes a job after it.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from hlod_schemas.jobs import Caller, JobRecord, Share, job_id_of
from hlod_schemas.problems import ErrorCode, Failure, Problem

MAX_ATTEMPTS = 3
MAX_SHARES = 1000  # requests in one job, each of which makes its record longer
OUTAGE_SECONDS = 30.0  # how long work that is under way waits for Redis to come back

_POLL_SECONDS = 1.0  # notices of changes can be lost, so whoever watches a job also reads it this often

T = TypeVar("T")
Handler = Callable[[str], Awaitable[bool]]  # takes a job's id; False hands the job back, to be delivered again


class JobQueue(ABC):
    def __init__(self, max_queued: int, retention: float, lease: float) -> None:
        self._max_queued, self._retention, self._lease = max_queued, retention, lease
        self._waiting: set[str] = set()  # the shares of the callers that wait in this process
        self._watchers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    # What an API does.

    async def submit(self, job: JobRecord, caller: Caller) -> JobRecord:
        """Queues the job, or joins the equal one that is under way, which is then the one returned.

        The caller's share has the id `job.share_id(returned.id)`. A waiting caller keeps it by calling `wait`.
        """
        expires_at = time.time() + self._lease if caller == "waiting" else None
        share = Share(owner=job.owner or "", caller=caller, expires_at=expires_at)
        opened = job.replace(owner=share.owner, queued_at=time.time()).with_share(job.id, share)

        def joined(held: JobRecord) -> JobRecord:
            if len(held.shares) >= MAX_SHARES:
                raise Failure.of(ErrorCode.QUEUE_FULL, f"{MAX_SHARES} equal requests are under way; try again shortly")
            return held.with_share(job.share_id(held.id), share)

        while True:
            holder = await self._create_or_find(opened)
            if holder is None:
                raise Failure.of(
                    ErrorCode.QUEUE_FULL, f"{self._max_queued} jobs are waiting already; try again shortly"
                )
            accepted = opened if holder == job.id else await self._update(holder, joined)
            if accepted and not accepted.has_ended:
                if accepted.state == "queued":  # a joiner sends it too, in case the opener was killed before it could
                    await self._send(accepted)
                return accepted

    async def wait(self, share_id: str) -> JobRecord:
        """Waits for the end of a waiting caller's job, and renews the caller's lease meanwhile."""
        self._waiting.add(share_id)
        try:
            return await self.wait_for_end(job_id_of(share_id))
        finally:
            self._waiting.discard(share_id)

    async def leave(self, share_id: str, caller: Caller) -> JobRecord | None:
        """Withdraws one request from its job, and cancels the job if that was its last."""
        return await self._update(job_id_of(share_id), lambda job: job.without_share(share_id, caller))

    async def get(self, job_id: str) -> JobRecord | None:
        return await self._update(job_id, lambda job: job)

    async def watch(self, job_id: str) -> AsyncGenerator[JobRecord]:
        """Yields the job now, then whenever it may have changed, and last as it ended."""
        changed = asyncio.Event()
        self._watchers[job_id].add(changed)
        try:
            while job := await retry_while_unavailable(lambda: self.get(job_id)):
                yield job
                if job.has_ended:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(_POLL_SECONDS, self._lease / 4, job.seconds_left)):
                        await changed.wait()
                changed.clear()
            raise Failure.of(ErrorCode.UNAVAILABLE, "the job was lost with Redis's data; send the request again")
        finally:
            self._watchers[job_id].discard(changed)
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    async def wait_for_end(self, job_id: str) -> JobRecord:
        async for job in self.watch(job_id):
            last = job
        return last

    @abstractmethod
    async def add_ended(self, job: JobRecord) -> None:
        """Records a job that needed no worker."""

    @abstractmethod
    async def depth(self) -> dict[str, int]:
        """Says how many jobs are `queued`, and how many `running`."""

    # What a worker does.

    @abstractmethod
    async def consume(self, queues: Sequence[str], concurrency: int, handle: Handler) -> None:
        """Passes the jobs of these queues to `handle`. In each queue, the owners of the jobs take turns.

        It runs until it is cancelled, and then lets its handlers finish. Cancelled again, it cancels them.

        `concurrency` is for each queue, so that jobs which wait for a GPU do not hold up the others.
        """

    async def begin(self, job_id: str) -> JobRecord | None:
        """Marks the job as running and counts the attempt. Returns None if the job has ended or is gone."""

        def begun(job: JobRecord) -> JobRecord:
            if job.attempts >= MAX_ATTEMPTS:
                detail = f"the job was started {job.attempts} times, and each time its worker died"
                return job.replace(state="failed", error=ErrorCode.WORKER_CRASHED.problem(detail))
            return job.replace(state="running", attempts=job.attempts + 1, stages=[])

        job = await self._update(job_id, begun)
        return job if job and not job.has_ended else None

    async def report(self, job_id: str, stages: list[str]) -> None:
        await self._update(job_id, lambda job: job.replace(stages=stages))

    async def release(self, job_id: str, *, counts_as_attempt: bool) -> None:
        """Marks the job as queued again. An attempt should not count unless the job may have caused its end."""
        await self._update(
            job_id, lambda job: job.replace(state="queued", attempts=job.attempts - (not counts_as_attempt))
        )

    async def finish(self, job_id: str, stages: list[str], error: Problem | None) -> None:
        await self._update(
            job_id, lambda job: job.replace(state="failed" if error else "succeeded", stages=stages, error=error)
        )

    async def _update(self, job_id: str, change: Callable[[JobRecord], JobRecord]) -> JobRecord | None:
        """Applies a change to a job atomically, unless the job has ended.

        Whoever first sees a job past its deadline, or with no caller left, ends it, so that needs no worker.
        """
        while stored := await self._read(job_id):
            job = JobRecord.model_validate_json(stored)
            if job.has_ended:
                return job
            changed = self._renewed(change(job)) if job.seconds_left > 0 else _timed_out(job)
            if not (changed.has_ended or changed.is_wanted):
                changed = changed.replace(state="cancelled")
            if changed == job or await self._compare_and_swap(stored, changed):
                return changed
        return None

    def _renewed(self, job: JobRecord) -> JobRecord:
        """Renews the leases of all who wait here for the job, in one write, once a third of any has passed."""
        now = time.time()
        here = {name: share for name, share in job.shares.items() if name in self._waiting}
        if all((share.expires_at or 0) - now > self._lease * 2 / 3 for share in here.values()):
            return job
        renewed = {name: share.model_copy(update={"expires_at": now + self._lease}) for name, share in here.items()}
        return job.replace(shares=job.shares | renewed)

    def _notify(self, job_id: str) -> None:
        for changed in self._watchers.get(job_id, ()):
            changed.set()

    # The atomic steps. A record is JSON text, kept for `_retention` seconds past its end or its deadline.

    @abstractmethod
    async def _create_or_find(self, job: JobRecord) -> str | None:
        """Returns the id of the open job with this digest, after adding this one if there is none.

        Returns None if the queue is full.
        """

    @abstractmethod
    async def _read(self, job_id: str) -> str | None: ...

    @abstractmethod
    async def _compare_and_swap(self, stored: str, job: JobRecord) -> bool:
        """Replaces the record if it is still `stored`, and notifies watchers.

        An ended job frees its digest, and leaves its queue.
        """

    @abstractmethod
    async def _send(self, job: JobRecord) -> None:
        """Has the job delivered to a worker of its queue, unless it is on its way already."""


def entry_of(job: JobRecord) -> str:
    """Returns the job's entry in its queue. Entries sort by owner, and then by age.

    A queue is served round-robin: the next entry is the first past `OWNER;` of the last one, or else the very first.
    """
    return f"{job.owner or ''}:{job.queued_at:020.7f}:{job.id}"


def job_id_in(entry: str) -> str:
    return entry.rpartition(":")[2]


async def retry_while_unavailable(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call while the store is unavailable, for as long as a restart of Redis may take."""
    give_up_at = time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return await attempt()
        except Failure as failure:
            if not failure.has_code(ErrorCode.UNAVAILABLE) or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(0.25)


def _timed_out(job: JobRecord) -> JobRecord:
    where = "no worker was free in time" if job.state == "queued" else "it was stopped"
    detail = f"the job reached its time limit and {where}. The option `timeout` and HLOD_MAX_JOB_SECONDS set the limit"
    return job.replace(state="failed", error=ErrorCode.TIMED_OUT.problem(detail))
