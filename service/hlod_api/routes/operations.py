"""Serves the routes for operators, probes and Prometheus."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from hlod_api.calls import TEXT
from hlod_api.context import AppContext, context_of
from hlod_api.metrics import FleetState
from hlod_api.openapi import documented_response
from hlod_schemas.jobs import Workers
from hlod_schemas.problems import ErrorCode, Failure

router = APIRouter(tags=["operations"])


@router.head("/healthz", include_in_schema=False)  # some load balancers probe with HEAD
@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """Says that this process answers, whatever the state of the workers and the store."""
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """Says whether a job would be done: the store answers, a worker is warm, and this server is not draining."""
    context = context_of(request)
    if context.shutdown.begun.is_set():
        raise Failure.of(ErrorCode.UNAVAILABLE, "this server is shutting down")
    await asyncio.to_thread(context.store.artifacts.total_bytes)
    if not (fleet := await context.fleet_cache.current()).workers:
        raise Failure.of(ErrorCode.UNAVAILABLE, fleet.why_no_worker() if fleet.unavailable else "no worker is running")
    return {"status": "ready"}


@router.get("/v1/workers")
async def list_workers(request: Request) -> Workers:
    """Lists the processes that take jobs, with their devices."""
    fleet = await context_of(request).fleet_cache.current()
    return Workers(items=sorted(fleet.workers, key=lambda worker: worker.id), unavailable=fleet.unavailable)


@router.get("/metrics", response_class=Response, responses=documented_response(TEXT))
async def get_metrics(request: Request) -> Response:
    """Returns the counters and gauges, in Prometheus's format."""
    context, fleet = context_of(request), None
    with suppress(Failure):  # while Redis is away, this process's own figures matter all the more
        fleet = await _fleet_state(context)
    return Response(context.metrics.render(fleet), media_type=CONTENT_TYPE_LATEST)


async def _fleet_state(context: AppContext) -> FleetState:
    return FleetState(
        depth=await context.broker.jobs.depth(),
        workers=(await context.fleet_cache.current()).workers,
        store_bytes=await asyncio.to_thread(context.store.artifacts.total_bytes),
        totals=await context.broker.registry.totals(),
    )
