"""Starts a worker's processes as forks of one that has loaded the compiler and the runtime, so that they start warm."""

import asyncio
import logging
import multiprocessing
import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, SpawnContext

ProcessContext = ForkServerContext | SpawnContext

log = logging.getLogger(__name__)


async def process_context() -> ProcessContext:
    """Waits until the fork server is warm, and returns the context that starts a process from it.

    A server that has died is started again. Where none can be had, the context starts a new interpreter.
    """
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(["hlod_worker.preload"])
    # Otherwise the server would import from the working directory, and not from where this process does.
    os.environ |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        forkserver.ensure_running()  # on the event loop's thread, since it is killed when its starting thread ends
        await asyncio.to_thread(forking.Process(daemon=True).start)  # a first fork waits for the whole preload
    except (OSError, EOFError) as error:  # most likely its socket, which lies in TMPDIR
        log.warning("the fork server cannot be used, so a process starts cold", extra={"reason": repr(error)})
        return multiprocessing.get_context("spawn")
    return forking
