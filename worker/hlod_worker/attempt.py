"""Decides which children do a job. A new module for the GPU is compiled by one child and run by another."""

import asyncio
from collections import Counter
from dataclasses import replace

from hlod_schemas.executables import Executable
from hlod_schemas.jobs import JobRecord, LowerTask, RunTask
from hlod_store.shutdown import wait_or_cancel
from hlod_worker.child import Child
from hlod_worker.outcome import Outcome, Part
from hlod_worker.pool import Pool, Workload

_STOP_SECONDS = 2.0  # for a child to end its job by itself, which spares warming another


def workload_of(job: JobRecord, gpu_queues: list[str]) -> Workload:
    """Says what kind of child a job needs. An API sends to the GPU's queue all that runs or is tuned there."""
    task = job.task
    if job.queue not in gpu_queues or (isinstance(task, LowerTask) and task.stage != "tfrt_gpu"):  # only it has plans
        return Workload.CPU_RUN if isinstance(task, RunTask) else Workload.COMPILE
    return Workload.GPU if isinstance(task, RunTask) and isinstance(task.program, str) else Workload.GPU_OR_COMPILE


class JobAttempt:
    """One attempt at a job. It holds at most one child at a time, so two jobs cannot wait for each other's."""

    def __init__(self, pool: Pool, workload: Workload) -> None:
        self.child: Child | None = None
        self._pool, self._workload = pool, workload
        self._part: asyncio.Task[Outcome] | None = None  # the child's work, which outlives a cancelled `perform`
        self._stages: list[str] = []
        self._counts: Counter[str] = Counter()

    @property
    def stages(self) -> list[str]:
        return list(self._stages)

    async def start(self) -> None:
        """Waits for the first child."""
        await self._change_child(self._workload)

    async def perform(self, job: JobRecord) -> Outcome:
        if self._workload is not Workload.GPU_OR_COMPILE:
            return await self._run_part(job, "all")
        if self.child and self.child.capabilities.gpu:
            if not (outcome := await self._run_part(job, "all but compiling")).needs_compiling:
                return outcome
            await self._change_child(Workload.COMPILE)
        if (outcome := await self._run_part(job, "compiling")).error:
            return outcome
        await self._change_child(Workload.GPU)
        return await self._run_part(job, "all", outcome.compiled)

    async def stop(self) -> None:
        """Gives the child a moment to leave a job whose `perform` was cancelled. Its loops end after their turn."""
        if self.child and self._part:
            await wait_or_cancel(asyncio.wait([self._part], timeout=_STOP_SECONDS), self.child.keep_stopping_job())

    def end(self) -> None:
        if self.child:
            self._pool.give_back(self.child, is_healthy=self._is_healthy())
        if self._part:
            self._part.cancel()
        self.child = self._part = None

    def _is_healthy(self) -> bool:
        if (part := self._part) is None:
            return True
        if not part.done() or part.cancelled():  # a child that is interrupted may be anywhere
            return False
        return part.exception() is None and part.result().is_healthy

    async def _change_child(self, workload: Workload) -> None:
        self.end()
        self.child = await self._pool.borrow(workload)

    async def _run_part(self, job: JobRecord, part: Part, compiled: Executable | None = None) -> Outcome:
        assert self.child
        self._part = asyncio.create_task(self.child.perform(job, part, compiled, self._stages.append))
        outcome = await asyncio.shield(self._part)
        self._counts.update(outcome.counts)
        return replace(outcome, counts=dict(self._counts))
