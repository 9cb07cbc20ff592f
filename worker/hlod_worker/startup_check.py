"""Keeps a GPU worker from taking jobs until its card has passed the self-check."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from hlod_schemas.settings import Settings
from hlod_store.artifacts import Artifacts
from hlod_worker import stored_reports
from hlod_worker.heartbeat import Heartbeat
from hlod_worker.pool import Pool, Workload
from hlod_worker.self_check import Report

_LONGEST_PAUSE_SECONDS = 3600
_KEPT_OUTPUT = 2000
_ADVICE = "`hlod doctor --check` on its machine shows every program, and HLOD_SELF_CHECK=warn overrides the verdict"

log = logging.getLogger(__name__)


class StartupCheck:
    """Checks a GPU before its worker takes jobs.

    A pass is stored and trusted for good. A failure may have been transient, so the card is checked again and again.
    """

    def __init__(self, settings: Settings, pool: Pool, heartbeat: Heartbeat, artifacts: Artifacts) -> None:
        self.has_verdict = asyncio.Event()
        self._settings, self._pool, self._heartbeat, self._artifacts = settings, pool, heartbeat, artifacts
        self._device = pool.capabilities.device

    async def wait(self) -> None:
        """Returns when the worker may take jobs, and has announced that it does."""
        if self._pool.capabilities.gpu and self._settings.self_check != "off" and not await self._has_passed_before():
            await self._heartbeat.set_refusal(f"{self._device} is running its self-check")
            await self._pool.release_gpu()
            await self._check_until_admitted()
            await self._pool.reclaim_gpu()
        await self._heartbeat.set_refusal(None)
        self.has_verdict.set()

    async def _has_passed_before(self) -> bool:
        owner, environment = await self._pool.borrow(Workload.GPU), None
        try:
            environment = await owner.environment()
        except Exception:  # the self-check will meet the same, and report it
            return False
        finally:
            self._pool.give_back(owner, is_healthy=environment is not None)
        report = await asyncio.to_thread(stored_reports.load, self._artifacts, environment)
        if report is None or report.why_unfit:
            return False
        log.info("the self-check has passed before", extra={"device": self._device, "at": report.finished_at})
        return True

    async def _check_until_admitted(self) -> None:
        pause = self._settings.self_check_retry_seconds
        while (why_unfit := await self._check()) and self._settings.self_check == "enforce":
            log.error("taking no job until the self-check passes", extra={"reason": why_unfit, "retry_seconds": pause})
            await self._heartbeat.set_refusal(f"{self._device} failed its self-check: {why_unfit}. {_ADVICE}")
            self.has_verdict.set()
            await asyncio.sleep(pause)
            pause = max(pause, min(2 * pause, _LONGEST_PAUSE_SECONDS))
        if why_unfit:
            log.warning("taking jobs in spite of the self-check, as HLOD_SELF_CHECK says", extra={"reason": why_unfit})

    async def _check(self) -> str | None:
        """Runs the self-check, and returns why the card is unfit, or None if it is fit."""
        log.info("running the self-check", extra={"device": self._device})
        try:
            printed, stderr = await _run_self_check(self._device)
        except OSError as error:
            return f"it could not be started: {error}"
        try:
            report = Report.from_json(printed)
        except ValueError:
            return f"it gave no report: {(stderr.splitlines() or ['its process died'])[-1]}"
        await asyncio.to_thread(stored_reports.save, self._artifacts, report)
        facts = {
            "summary": report.summary(),
            "subject": report.subject.lines() if report.subject else [],
            "results": [result.line() for result in report.results if result.status != "ok"],
        }
        if report.failures:
            log.warning("the self-check found faults", extra=facts | {"output": stderr[-_KEPT_OUTPUT:]})
        else:
            log.info("the self-check passed", extra=facts)
        return report.why_unfit


async def _run_self_check(device: str) -> tuple[bytes, str]:
    """Runs the self-check in a new process, and returns its standard output and error.

    The process has a group of its own, so a worker that stops can end it.
    """
    command = [sys.executable, "-P", "-m", "hlod_worker.self_check", "--device", device, "--json"]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    try:
        printed, stderr = await process.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise
    return printed, stderr.decode(errors="replace").strip()
