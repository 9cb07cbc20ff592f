"""Serves the application until it is told to stop, and then drains."""

import asyncio
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from hlod_api.app import create_app
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_store import Broker, Store
from hlod_store.jobs import JobQueue
from hlod_store.shutdown import Shutdown, wait_or_cancel

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers and clients keep an idle connection, so that they close it first
_FINAL_RESPONSE_SECONDS = 2

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Shutdown` handles the signals, so uvicorn must not


def listen(settings: Settings) -> socket.socket:
    """Takes the port before anything slow starts. Early callers wait for their answers, and are not refused."""
    if not (settings.is_local or settings.api_keys or settings.no_auth):
        detail = f"other machines can reach {settings.host}, so set HLOD_API_KEYS, or pass --no-auth to let anyone in"
        raise Failure.of(ErrorCode.UNAUTHORIZED, detail)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        detail = f"cannot listen on {settings.host}:{settings.port}: {error.strerror}. --host and --port choose another"
        raise Failure.of(ErrorCode.UNAVAILABLE, detail) from None


async def serve(listener: socket.socket, settings: Settings, store: Store, broker: Broker, shutdown: Shutdown) -> None:
    config = uvicorn.Config(
        create_app(settings, store, broker, shutdown),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(settings.drain_seconds) + _FINAL_RESPONSE_SECONDS,
    )
    server = _Server(config)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
        log.info("listening", extra={"url": f"http://{host}:{settings.port}"})
        await shutdown.begun.wait()
        log.info("draining")
        if not settings.redis:  # these jobs end with this process, and no other could answer for them
            await wait_or_cancel(_all_ended(broker.jobs), shutdown.overdue.wait())
        server.should_exit = True


async def _all_ended(jobs: JobQueue) -> None:
    while any((await jobs.depth()).values()):
        await asyncio.sleep(0.05)
