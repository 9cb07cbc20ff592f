"""Defines `hlod serve` and `hlod worker`. A flag that is left out comes from its HLOD_* variable."""

from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    from hlod_schemas.settings import Settings


def _flag(meaning: str, default: str | bool = False, metavar: str | None = None) -> Any:
    return typer.Option(help=meaning, show_default=default, metavar=metavar)


Data = Annotated[Path | None, _flag("Where artifacts are kept. A cluster shares it", "~/.cache/hlod", "DIR")]
Workers = Annotated[int | None, _flag("Child processes. One of them owns the GPU", "the CPUs, from 2 to 4", "N")]
Redis = Annotated[str | None, _flag("The cluster's Redis, such as redis://10.0.0.5:6379", metavar="URL")]
Device = Annotated[str | None, _flag("cuda:N or host", "the first GPU, or host")]


def serve(
    host: Annotated[str | None, _flag("The address to listen on", "127.0.0.1")] = None,
    port: Annotated[int | None, _flag("The port to listen on", "8470")] = None,
    data: Data = None,
    workers: Workers = None,
    redis: Redis = None,
    device: Device = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let anyone in, even beyond loopback")] = False,
) -> None:
    """Run the whole service on this machine or, with --redis, only a cluster's API."""
    _run(_serve, host=host, port=port, data=data, workers=workers, redis=redis, device=device, no_auth=no_auth or None)


def worker(redis: Redis = None, data: Data = None, workers: Workers = None, device: Device = None) -> None:
    """Do a cluster's jobs."""
    _run(_work, redis=redis, data=data, workers=workers, device=device)


async def _serve(settings: "Settings") -> None:
    from hlod_api.server import listen, serve
    from hlod_store import Store, open_broker
    from hlod_store.shutdown import Shutdown
    from hlod_worker.consumer import run_worker

    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(settings))
        shutdown = Shutdown(settings.drain_seconds).on_signals()
        store = stack.enter_context(closing(Store(settings)))
        broker = await stack.enter_async_context(open_broker(settings))
        if not settings.redis:
            await stack.enter_async_context(run_worker(settings, store, broker, shutdown))
        await serve(listener, settings, store, broker, shutdown)


async def _work(settings: "Settings") -> None:
    import asyncio

    from hlod_store import Store, open_broker
    from hlod_store.shutdown import Shutdown
    from hlod_worker.consumer import run_worker
    from hlod_worker.probes import answer_probes

    if not settings.redis:
        _fail("a worker needs --redis URL. On one machine, `hlod serve` has workers of its own")
    async with AsyncExitStack() as stack:
        shutdown = Shutdown(settings.drain_seconds).on_signals()
        store = stack.enter_context(closing(Store(settings)))
        broker = await stack.enter_async_context(open_broker(settings, listen=False))
        heartbeat = await stack.enter_async_context(run_worker(settings, store, broker, shutdown))

        async def why_not_ready() -> str | None:
            return heartbeat.why_not_ready() or await asyncio.to_thread(store.why_not_writable)

        if settings.probe_port:
            await answer_probes(settings.host, settings.probe_port, why_not_ready)
        await shutdown.begun.wait()


def _run(main: Callable[["Settings"], Coroutine[Any, Any, None]], **flags: Any) -> None:
    import uvloop

    from hlod_schemas.logs import start_logging
    from hlod_schemas.problems import Failure
    from hlod_schemas.settings import Settings

    try:
        settings = Settings.read(**{name: value for name, value in flags.items() if value is not None})
        start_logging(settings.log_level)
        uvloop.run(main(settings))
    except* Failure as failures:
        _fail(str(failures.exceptions[0]))


def _fail(message: str) -> NoReturn:
    typer.echo(f"hlod: error: {message}", err=True)
    raise typer.Exit(2)
