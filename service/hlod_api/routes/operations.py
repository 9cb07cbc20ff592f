"""What an operator, a probe or Prometheus asks."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from hlod_api.calls import TEXT
from hlod_api.context import Service, service_of
from hlod_api.metrics import FleetState
from hlod_api.openapi import gives
from hlod_schemas.jobs import Workers
from hlod_schemas.problems import Failure, Trouble

router = APIRouter(tags=["operations"])


@router.head("/healthz", include_in_schema=False)  # some load balancers probe with HEAD
@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """Whether a job would be done: the store answers, a worker is warm, and this server is not draining."""
    service = service_of(request)
    if service.shutdown.begun.is_set():
        raise Failure.of(Trouble.UNAVAILABLE, "this server is shutting down")
    await asyncio.to_thread(service.store.artifacts.total_bytes)
    if not (fleet := await service.fleets.current()).workers:
        raise Failure.of(Trouble.UNAVAILABLE, fleet.why_no_worker() if fleet.unavailable else "no worker is running")
    return {"status": "ready"}


@router.get("/v1/workers")
async def list_workers(request: Request) -> Workers:
    fleet = await service_of(request).fleets.current()
    return Workers(items=sorted(fleet.workers, key=lambda worker: worker.id), unavailable=fleet.unavailable)


@router.get("/metrics", response_class=Response, responses=gives(TEXT))
async def get_metrics(request: Request) -> Response:
    service, fleet = service_of(request), None
    with suppress(Failure):  # while Redis is away, this process's own figures matter all the more
        fleet = await _fleet_state(service)
    return Response(service.metrics.render(fleet), media_type=CONTENT_TYPE_LATEST)


async def _fleet_state(service: Service) -> FleetState:
    return FleetState(
        depth=await service.dispatch.jobs.depth(),
        workers=(await service.fleets.current()).workers,
        store_bytes=await asyncio.to_thread(service.store.artifacts.total_bytes),
        totals=await service.dispatch.roster.totals(),
    )
