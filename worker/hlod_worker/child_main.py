"""Holds the functions that run in a child process. The parent imports it too, so the compiler is imported late."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from hlod_schemas.executables import Executable
from hlod_schemas.jobs import Capabilities, JobRecord
from hlod_schemas.logs import request_id, start_logging
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_worker.lifetime import follow_worker
from hlod_worker.outcome import Outcome, Part
from hlod_worker.self_check import Environment

if TYPE_CHECKING:
    from hlod_worker.handler import JobHandler
    from hlod_worker.steps import Control

_progress: Connection
_handler: "JobHandler"
_owns_gpu: bool
_controls: dict[int, "Control"] = {}  # of the job in hand, by its number


def initialize(worker: int, progress: Connection) -> None:
    global _progress
    _progress = progress
    follow_worker(worker)


def warm_up(settings: Settings) -> tuple[int, Capabilities]:
    from hlod_worker.handler import JobHandler

    global _handler, _owns_gpu
    start_logging(settings.log_level)
    _handler = JobHandler(settings, on_stage=_progress.send)
    _owns_gpu = _handler.capabilities.gpu is not None
    threading.Thread(target=_stop_jobs, daemon=True).start()
    return os.getpid(), _handler.capabilities


def _stop_jobs() -> None:
    """Stops each job whose number the parent sends."""
    with suppress(EOFError, OSError):
        while True:
            if control := _controls.get(_progress.recv()):
                control.stop(Failure.of(ErrorCode.NO_RESULT, "the job was stopped"))


def environment() -> Environment:
    return _handler.environment()


def perform(number: int, job: JobRecord, part: Part, compiled: Executable | None) -> Outcome:
    from hlod_worker.steps import Control

    request_id.set(job.request_id)
    _controls[number] = Control()
    try:
        with _ending_gently() if _owns_gpu else nullcontext():
            return _handler.perform(job, part, compiled, _controls[number])
    finally:
        del _controls[number]


@contextmanager
def _ending_gently() -> Iterator[None]:
    """Makes SIGTERM interrupt the job before it ends the process, so that no loop is left running on the GPU."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
