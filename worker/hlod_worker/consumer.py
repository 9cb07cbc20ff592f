"""Takes jobs from the queue, has a child do each, and sees to it that each one ends."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from hlod_schemas.jobs import JobRecord
from hlod_schemas.logs import request_id
from hlod_schemas.problems import Failure, Trouble
from hlod_schemas.settings import Settings
from hlod_store import Dispatch, Store
from hlod_store.jobs import MOST_ATTEMPTS, patiently
from hlod_store.waiting import Shutdown, unless
from hlod_worker.admission import Admission
from hlod_worker.assignment import Assignment, need_of
from hlod_worker.child import Child, ChildDied
from hlod_worker.herald import Herald
from hlod_worker.outcome import Outcome
from hlod_worker.pool import Need, Pool

_PROGRESS_SECONDS = 0.1
_PATIENCE_SECONDS = 0.5  # for a child here, before asking whether another worker could start the job now

log = logging.getLogger(__name__)


@asynccontextmanager
async def working(settings: Settings, store: Store, dispatch: Dispatch, shutdown: Shutdown) -> AsyncIterator[Herald]:
    """Does jobs while the block runs. Those in hand at its end are finished or, once that is overdue, handed back."""
    async with Pool(settings) as pool, asyncio.TaskGroup() as tasks:
        herald = Herald(pool, dispatch.roster, settings.lease_seconds)
        admission = Admission(settings, pool, herald, store.artifacts)
        consumer = Consumer(pool, herald, store, dispatch, shutdown)

        async def consume() -> None:
            await admission.wait()
            log.info("working", extra={"device": pool.abilities.device, "children": settings.workers})
            await dispatch.jobs.consume(pool.abilities.queues, settings.workers, consumer.handle)

        announcing = tasks.create_task(herald.keep_announcing())
        consuming = tasks.create_task(consume())
        try:
            if not settings.redis:  # callers have no other worker, so they wait for the verdict and are not refused
                await unless(admission.has_verdict.wait(), shutdown.begun.wait())
            yield herald
        finally:
            shutdown.begin()
            announcing.cancel()
            consuming.cancel()
            await herald.announce(is_leaving=True)
            await unless(asyncio.wait([consuming]), shutdown.overdue.wait())
            consuming.cancel()


class Consumer:
    def __init__(self, pool: Pool, herald: Herald, store: Store, dispatch: Dispatch, shutdown: Shutdown) -> None:
        self._shutdown = shutdown
        self._pool, self._herald, self._artifacts = pool, herald, store.artifacts
        self._jobs, self._roster = dispatch.jobs, dispatch.roster

    async def handle(self, job_id: str) -> bool:
        """False hands the job back, to be delivered again."""
        assignment = Assignment(self._pool, await self._need_of(job_id))
        try:
            await unless(assignment.start(), self._reason_to_hand_back(job_id))
            if assignment.child is None:
                return await self._has_ended(job_id)
            return await self._handle(job_id, assignment)
        finally:
            assignment.end()

    async def _handle(self, job_id: str, assignment: Assignment) -> bool:
        try:
            if (job := await patiently(lambda: self._jobs.begin(job_id))) is None:
                return True
            request_id.set(job.request_id)
            started = time.monotonic()
            outcome = await self._attempt(job, assignment)
        except ChildDied as death:
            return await self._after_death(job_id, assignment.child, death)
        except (asyncio.CancelledError, Failure):
            with suppress(Failure):
                await self._jobs.release(job_id, blameless=True)
            raise
        assignment.end()
        await self._conclude(job, assignment.stages, outcome, time.monotonic() - started)
        return True

    async def _need_of(self, job_id: str) -> Need:
        """Where any child will do, the job need not be read."""
        job = await self._jobs.get(job_id) if self._pool.has_roles else None
        return need_of(job, self._pool.abilities.gpu) if job else Need.COMPILE

    async def _reason_to_hand_back(self, job_id: str) -> None:
        """A worker takes from several queues at once, so it may hold more jobs than it has children for."""
        while True:
            await asyncio.sleep(_PATIENCE_SECONDS)
            job = await self._jobs.get(job_id)
            if job is None or job.has_ended or self._shutdown.begun.is_set():
                return
            if await self._herald.knows_an_idle_peer(job.queue):
                return

    async def _has_ended(self, job_id: str) -> bool:
        job = await self._jobs.get(job_id)
        return job is None or job.has_ended

    async def _attempt(self, job: JobRecord, assignment: Assignment) -> Outcome | None:
        """None where the job ended without us: it was cancelled, reached its deadline, or was done elsewhere."""
        try:
            reporting = self._report_progress(job, assignment)
            return await unless(assignment.perform(job), self._jobs.ending(job.id), reporting)
        except ChildDied as death:
            if job.attempts < MOST_ATTEMPTS:
                raise
            detail = f"the job was started {job.attempts} times, and never finished: its last process {death}"
            return Outcome(Trouble.WORKER_CRASHED.problem(detail), {}, is_sound=False)
        except Failure:
            raise
        except Exception as error:  # a bug of ours must not leave the job running until its deadline
            log.exception("a job could not be attempted")
            return Outcome(Trouble.INTERNAL.problem(repr(error)), {}, is_sound=False)

    async def _report_progress(self, job: JobRecord, assignment: Assignment) -> None:
        reported = 0
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            if len(stages := assignment.stages) > reported:
                reported = len(stages)
                with suppress(Failure):
                    await self._jobs.report(job.id, stages)

    async def _after_death(self, job_id: str, child: Child | None, death: ChildDied) -> bool:
        log.warning("a child died in a job", extra={"job": job_id, "child": child and child.pid, "reason": str(death)})
        await patiently(lambda: self._jobs.release(job_id, blameless=False))
        return False

    async def _conclude(self, job: JobRecord, stages: list[str], outcome: Outcome | None, seconds: float) -> None:
        ending = "stopped" if outcome is None else "failed" if outcome.error else "succeeded"
        with suppress(Failure):
            await self._roster.count((outcome.counts if outcome else {}) | {f"jobs/{ending}": 1})
        if outcome:
            await patiently(lambda: self._jobs.finish(job.id, stages, outcome.error))
        log.info("job", extra={"job": job.id, "kind": job.task.kind, "outcome": ending, "ms": round(seconds * 1000, 2)})
        await asyncio.to_thread(self._artifacts.discard, job.payload_name)
