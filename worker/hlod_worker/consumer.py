"""Takes jobs from the queue, has a child do each, and sees to it that each one ends."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from hlod_schemas.jobs import JobRecord
from hlod_schemas.logs import request_id
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_store import Broker, Store
from hlod_store.jobs import MAX_ATTEMPTS, retry_while_unavailable
from hlod_store.shutdown import Shutdown, wait_or_cancel
from hlod_worker.attempt import JobAttempt, workload_of
from hlod_worker.child import Child, ChildDied
from hlod_worker.context_process import ContextProcess
from hlod_worker.heartbeat import Heartbeat
from hlod_worker.outcome import Outcome
from hlod_worker.pool import Pool, Workload
from hlod_worker.startup_check import StartupCheck

_PROGRESS_SECONDS = 0.1
_HAND_BACK_SECONDS = 0.5  # for a child here, before asking whether another worker could start the job now

log = logging.getLogger(__name__)


@asynccontextmanager
async def run_worker(settings: Settings, store: Store, broker: Broker, shutdown: Shutdown) -> AsyncIterator[Heartbeat]:
    """Does jobs while the block runs. Those in hand at its end are finished or, once that is overdue, handed back."""
    async with Pool(settings) as pool, asyncio.TaskGroup() as tasks:
        contexts = ContextProcess(settings.model_copy(update={"device": pool.capabilities.device}))
        heartbeat = Heartbeat(pool, broker.registry, settings.lease_seconds, contexts.endpoint)
        startup_check = StartupCheck(settings, pool, heartbeat, store.artifacts)
        consumer = Consumer(pool, heartbeat, store, broker, shutdown)

        async def consume() -> None:
            await startup_check.wait()
            log.info("working", extra={"device": pool.capabilities.device, "children": settings.workers})
            await broker.jobs.consume(pool.capabilities.queues, settings.workers, consumer.handle)

        announcing = tasks.create_task(heartbeat.keep_announcing())
        consuming = tasks.create_task(consume())
        holding = tasks.create_task(contexts.supervise(shutdown))
        try:
            if not settings.redis:  # callers have no other worker, so they wait for the verdict and are not refused
                await wait_or_cancel(startup_check.has_verdict.wait(), shutdown.begun.wait())
            yield heartbeat
        finally:
            shutdown.begin()
            announcing.cancel()
            consuming.cancel()
            holding.cancel()
            await heartbeat.announce(is_leaving=True)
            await wait_or_cancel(asyncio.wait([consuming]), shutdown.overdue.wait())
            consuming.cancel()


class Consumer:
    def __init__(self, pool: Pool, heartbeat: Heartbeat, store: Store, broker: Broker, shutdown: Shutdown) -> None:
        self._shutdown = shutdown
        self._pool, self._heartbeat, self._artifacts = pool, heartbeat, store.artifacts
        self._jobs, self._registry = broker.jobs, broker.registry

    async def handle(self, job_id: str) -> bool:
        """Does one job. Returns False to hand the job back, so that it is delivered again."""
        attempt = JobAttempt(self._pool, await self._workload_of(job_id))
        try:
            await wait_or_cancel(attempt.start(), self._until_time_to_hand_back(job_id))
            if attempt.child is None:
                return await self._has_ended(job_id)
            return await self._handle(job_id, attempt)
        finally:
            attempt.end()

    async def _handle(self, job_id: str, attempt: JobAttempt) -> bool:
        try:
            if (job := await retry_while_unavailable(lambda: self._jobs.begin(job_id))) is None:
                return True
            request_id.set(job.request_id)
            started = time.monotonic()
            outcome = await self._perform(job, attempt)
        except ChildDied as death:
            return await self._after_death(job_id, attempt.child, death)
        except (asyncio.CancelledError, Failure):
            with suppress(Failure):
                await self._jobs.release(job_id, counts_as_attempt=False)
            raise
        attempt.end()
        await self._record_ending(job, attempt.stages, outcome, time.monotonic() - started)
        return True

    async def _workload_of(self, job_id: str) -> Workload:
        """Says what kind of child the job needs. Where any child will do, the job's record is not read."""
        job = await self._jobs.get(job_id) if self._pool.has_roles else None
        return workload_of(job, self._pool.capabilities.gpu_queues) if job else Workload.COMPILE

    async def _until_time_to_hand_back(self, job_id: str) -> None:
        """Returns when a job that waits for a child has ended, or should go to another worker.

        A worker takes from several queues at once, so it may hold more jobs than it has children for.
        """
        while True:
            await asyncio.sleep(_HAND_BACK_SECONDS)
            job = await self._jobs.get(job_id)
            if job is None or job.has_ended or self._shutdown.begun.is_set():
                return
            if await self._heartbeat.knows_an_idle_peer(job.queue):
                return

    async def _has_ended(self, job_id: str) -> bool:
        job = await self._jobs.get(job_id)
        return job is None or job.has_ended

    async def _perform(self, job: JobRecord, attempt: JobAttempt) -> Outcome | None:
        """Runs the job. Returns None if it was cancelled, reached its deadline, or was done elsewhere meanwhile."""
        try:
            reporting = self._report_progress(job, attempt)
            outcome = await wait_or_cancel(attempt.perform(job), self._jobs.wait_for_end(job.id), reporting)
            if outcome is None:
                await attempt.stop()
            return outcome
        except ChildDied as death:
            if job.attempts < MAX_ATTEMPTS:
                raise
            detail = f"the job was started {job.attempts} times, and never finished: its last process {death}"
            return Outcome(ErrorCode.WORKER_CRASHED.problem(detail), {}, is_healthy=False)
        except Failure:
            raise
        except Exception as error:  # a bug of ours must not leave the job running until its deadline
            log.exception("a job could not be attempted")
            return Outcome(ErrorCode.INTERNAL.problem(repr(error)), {}, is_healthy=False)

    async def _report_progress(self, job: JobRecord, attempt: JobAttempt) -> None:
        reported = 0
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            if len(stages := attempt.stages) > reported:
                reported = len(stages)
                with suppress(Failure):
                    await self._jobs.report(job.id, stages)

    async def _after_death(self, job_id: str, child: Child | None, death: ChildDied) -> bool:
        log.warning("a child died in a job", extra={"job": job_id, "child": child and child.pid, "reason": str(death)})
        await retry_while_unavailable(lambda: self._jobs.release(job_id, counts_as_attempt=True))
        return False

    async def _record_ending(self, job: JobRecord, stages: list[str], outcome: Outcome | None, seconds: float) -> None:
        ending = "stopped" if outcome is None else "failed" if outcome.error else "succeeded"
        with suppress(Failure):
            await self._registry.count((outcome.counts if outcome else {}) | {f"jobs/{ending}": 1})
        if outcome:
            await retry_while_unavailable(lambda: self._jobs.finish(job.id, stages, outcome.error))
        log.info("job", extra={"job": job.id, "kind": job.task.kind, "outcome": ending, "ms": round(seconds * 1000, 2)})
        await asyncio.to_thread(self._artifacts.discard, job.payload_name)
