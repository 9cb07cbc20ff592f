"""What a child process is called with. The parent imports this too, so the compiler is imported only on a call."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from hlod_schemas.executables import Executable
from hlod_schemas.jobs import Abilities, JobRecord
from hlod_schemas.logs import request_id, start_logging
from hlod_schemas.settings import Settings
from hlod_worker.outcome import Outcome, Part
from hlod_worker.self_check import Subject

if TYPE_CHECKING:
    from hlod_worker.workbench import Workbench

_PR_SET_PDEATHSIG = 1


_progress: Connection
_workbench: "Workbench"
_owns_gpu: bool


def initialize(parent: int, progress: Connection) -> None:
    global _progress
    _progress = progress
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # pebble's handler would never run inside native code
    os.setsid()  # a signal to the parent's group means "drain", and must not end the jobs
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that took effect
        os._exit(1)


def warm_up(settings: Settings) -> tuple[int, Abilities]:
    from hlod_worker.workbench import Workbench

    global _workbench, _owns_gpu
    start_logging(settings.log_level)
    _workbench = Workbench(settings, on_stage=_progress.send)
    abilities = _workbench.abilities
    _owns_gpu = abilities.gpu is not None
    return os.getpid(), abilities


def describe() -> Subject:
    return _workbench.subject()


def perform(job: JobRecord, part: Part, compiled: Executable | None) -> Outcome:
    request_id.set(job.request_id)
    with _ending_gently() if _owns_gpu else nullcontext():
        return _workbench.perform(job, part, compiled)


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
