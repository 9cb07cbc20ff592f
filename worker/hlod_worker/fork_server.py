"""Starts a worker's processes as forks of one that has loaded the compiler and the runtime, so that they start warm."""

import asyncio
import logging
import multiprocessing
import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, SpawnContext

from hlod_schemas.settings import Settings
from hlod_store.factory import cluster_modules
from hlod_worker import lifetime

ProcessContext = ForkServerContext | SpawnContext

_PRELOAD = "hlod_worker.preload"
_NOT_PRELOADED = 1  # an exit code, which a fork that cannot even find its function has too

log = logging.getLogger(__name__)


async def process_context(settings: Settings) -> ProcessContext:
    """Waits until the fork server is warm, and returns the context that starts a process from it.

    A server that has died is started again. Where none can be had, the context starts a new interpreter.
    """
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload([_PRELOAD, *cluster_modules(settings)])
    # Otherwise the server would import from the working directory, and not from where this process does.
    os.environ |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        forkserver.ensure_running()  # on the event loop's thread, since it is killed when its starting thread ends
        await asyncio.to_thread(_try_a_fork, forking)  # a first fork waits for the whole preload
    except (OSError, EOFError, ImportError) as error:  # most likely its socket, which lies in TMPDIR
        log.warning("the fork server cannot be used, so a process starts cold", extra={"reason": repr(error)})
        return multiprocessing.get_context("spawn")
    return forking


def _try_a_fork(forking: ForkServerContext) -> None:
    """Raises unless the server has loaded this installation. Under `python -E` it ignores the path that it is given."""
    fork = forking.Process(target=_check_preload, args=(__file__,), daemon=True)
    fork.start()
    fork.join()
    if fork.exitcode == _NOT_PRELOADED:
        raise ImportError("the fork server has not imported the worker's own modules")


def _check_preload(workers_file: str) -> None:
    if not (lifetime.has_fork_server() and os.path.samefile(__file__, workers_file)):
        os._exit(_NOT_PRELOADED)
