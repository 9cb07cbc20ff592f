"""Listens for calls on a worker's contexts, and starts the process that holds them when the first one comes."""

import asyncio
import logging
import os
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from hlod_schemas.contexts import ENDPOINT_ID_DIGITS
from hlod_schemas.jobs import Endpoint
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings
from hlod_store.shutdown import Shutdown, wait_or_cancel
from hlod_worker.fork_server import process_context
from hlod_worker.lifetime import follow_worker

_LOOPBACK = "127.0.0.1"

log = logging.getLogger(__name__)


class ContextProcess:
    """The worker keeps the listening socket, so its address outlasts any process that serves it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        host, port = settings.context_host or _own_address(settings), settings.context_port or 0
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address, family=family, backlog=1024)
        except OSError as error:
            detail = f"cannot listen on {host}:{port}: {error.strerror}. See HLOD_CONTEXT_HOST and HLOD_CONTEXT_PORT"
            raise Failure.of(ErrorCode.UNAVAILABLE, detail) from None
        self.endpoint = Endpoint(
            id=secrets.token_hex(ENDPOINT_ID_DIGITS // 2),
            host=host,
            port=self._listener.getsockname()[1],
            secret=secrets.token_hex(32),
        )

    async def supervise(self, shutdown: Shutdown) -> None:
        """Runs until it is cancelled. The calls in hand may then go on until the shutdown is overdue."""
        with self._listener:
            while True:
                await _readable(self._listener.fileno())
                arguments = os.getpid(), self._listener, self.endpoint, self._settings
                process = (await process_context(self._settings)).Process(target=_main, args=arguments, daemon=True)
                try:
                    process.start()
                except (OSError, EOFError) as error:  # the fork server has just died, or processes have run out
                    log.warning("the contexts' process cannot start", extra={"reason": repr(error)})
                    self._turn_away_waiting()
                    continue
                try:
                    await _readable(process.sentinel)
                except asyncio.CancelledError:
                    process.terminate()
                    await wait_or_cancel(_readable(process.sentinel), shutdown.overdue.wait())
                    raise
                finally:
                    process.kill()
                    process.join()
                log.warning("the contexts' process has ended", extra={"child": process.pid, "code": process.exitcode})
                process.close()
                self._turn_away_waiting()

    def _turn_away_waiting(self) -> None:
        """Closes the connections that were never accepted, or a process that cannot start would be tried for ever."""
        self._listener.setblocking(False)
        with suppress(OSError):
            while True:
                self._listener.accept()[0].close()


def _main(worker: int, listener: socket.socket, endpoint: Endpoint, settings: Settings) -> None:
    follow_worker(worker)
    from hlod_worker.context_server import serve  # the runtime, which the parent does without

    serve(listener, endpoint, settings)


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _own_address(settings: Settings) -> str:
    """Returns the address from which this machine reaches Redis, and so most likely the one that the APIs reach."""
    url = urlsplit(settings.redis.get_secret_value() if settings.redis else "")
    if not url.hostname:
        return _LOOPBACK
    try:
        family, *_, address = socket.getaddrinfo(url.hostname, url.port or 6379, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # which only chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError:  # Redis's name may not exist until Redis has started
        with suppress(OSError):
            return socket.gethostbyname(socket.gethostname())
        return _LOOPBACK
