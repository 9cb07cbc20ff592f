"""Controls one child process from its parent. A child does one job at a time, and is replaced after any fault."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

import pebble

from hlod_schemas.executables import Executable
from hlod_schemas.jobs import Capabilities, JobRecord
from hlod_schemas.settings import Settings
from hlod_worker import child_main
from hlod_worker.fork_server import ProcessContext
from hlod_worker.outcome import Outcome, Part
from hlod_worker.self_check import Environment

T = TypeVar("T")
_GPU_GRACE_SECONDS = 1.0  # for the GPU's owner to end a loop that runs on the card, before it is killed
_STOP_PAUSE = 0.05


class ChildDied(Exception):
    """The child process has died. The message gives the signal or the exit code, where that is known."""


class Child:
    pid = 0  # until it is warm
    capabilities: Capabilities

    def __init__(self, context: ProcessContext) -> None:
        self.needs_replacing = asyncio.Event()
        self._on_stage: Callable[[str], None] = lambda _: None  # of the job in hand
        self._in_job = asyncio.Lock()
        self._job_number = 0  # so that a late request to stop cannot end the next job
        self._progress, self._childs_end = multiprocessing.Pipe()  # stages come up it, and requests to stop go down
        self._pool = pebble.ProcessPool(
            1,
            initializer=child_main.initialize,
            initargs=(os.getpid(), self._childs_end),
            context=context,
        )

    async def start(self, settings: Settings) -> None:
        """Starts the process, and waits until it is warm.

        Call this on the event loop's thread, since a cold child is killed when the thread that started it ends.
        """
        warming = self._pool.schedule(child_main.warm_up, [settings])
        # Now the pipe ends when the child does, and pebble cannot start another process in its place.
        self._childs_end.close()
        self.pid, self.capabilities = await _result(warming)
        asyncio.get_running_loop().add_reader(self._progress, self._read_progress)

    async def perform(
        self, job: JobRecord, part: Part, compiled: Executable | None, on_stage: Callable[[str], None]
    ) -> Outcome:
        self._on_stage = on_stage
        self._job_number += 1
        return await self._call(child_main.perform, self._job_number, job, part, compiled)

    async def keep_stopping_job(self) -> None:
        """Asks the child to stop its job, again and again, since a request is lost if the run has not begun yet."""
        with suppress(OSError):  # it has died
            while True:
                self._progress.send(self._job_number)
                await asyncio.sleep(_STOP_PAUSE)

    async def environment(self) -> Environment:
        """Returns the device and the software that a self-check of this child would cover."""
        return await self._call(child_main.environment)

    async def stop(self) -> None:
        async with self._in_job:  # once it is stopped, pebble would never say how the job's process died
            asyncio.get_running_loop().remove_reader(self._progress)
            self._pool.stop()  # type: ignore[no-untyped-call]
        ended = asyncio.ensure_future(asyncio.to_thread(self._pool.join))  # pebble sends SIGTERM, and waits
        if self.pid:
            if self.capabilities.gpu:
                await asyncio.wait([ended], timeout=_GPU_GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # its own group, so with any ptxas that it has started
        await ended
        self._progress.close()

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        async with self._in_job:
            try:
                calling = self._pool.schedule(function, list(arguments))
            except RuntimeError:  # pebble's word for a pool whose process died while idle
                raise ChildDied("died before the job") from None
            result = await _result(calling)
            self._read_progress()
            return result

    def _read_progress(self) -> None:
        try:
            while self._progress.poll():
                self._on_stage(self._progress.recv())
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._progress)
            self.needs_replacing.set()


async def _result(future: "pebble.ProcessFuture[T]") -> T:
    try:
        return await asyncio.wrap_future(future)
    except pebble.ProcessExpired as error:
        code = error.exitcode
        raise ChildDied(f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}") from None
    except BrokenProcessPool:
        raise ChildDied("died") from None
