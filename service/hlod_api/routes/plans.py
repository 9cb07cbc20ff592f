"""/v1/plans: the plan store. Nothing here waits on a worker."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from hlod_api.bodies import JSON, read_body, read_fields, text_limit
from hlod_api.context import DigestInPath, service_of
from hlod_api.openapi import takes
from hlod_schemas.base import DIGEST_PATTERN
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import Failure, Trouble

router = APIRouter(tags=["plans"])


class _Listing(PlanFilter):
    cursor: Annotated[str | None, Query(pattern=DIGEST_PATTERN, description="The last page's `next`")] = None
    limit: Annotated[int, Query(ge=1, le=1000)] = 100


@router.post("/v1/plans/lookup", response_model=Plan, openapi_extra=takes(PlanLookup))
async def look_up_plan(request: Request) -> Response:
    """Takes a problem as it stands, too. `device` may be left out where only one kind of device has a plan."""
    asked = await read_fields(request, PlanLookup, await read_body(request, text_limit(request)))
    plan = await asyncio.to_thread(service_of(request).store.plans.look_up, asked)
    return Response(plan.model_dump_json(), media_type=JSON)


@router.post("/v1/plans/import", openapi_extra=takes(PlanImport))
async def import_plans(request: Request) -> PlansImported:
    """Takes a page of the listing. If one plan is not valid, none is imported."""
    asked = await read_fields(request, PlanImport, await read_body(request, text_limit(request)))
    return await asyncio.to_thread(service_of(request).store.plans.import_all, asked.items, asked.keep)


@router.get("/v1/plans")
async def list_plans(request: Request, asked: Annotated[_Listing, Query()]) -> PlanPage:
    """Lists the plans of convolutions, unless `kind` names others."""
    return await asyncio.to_thread(service_of(request).store.plans.page, asked.cursor or "", asked.limit, asked)


@router.get("/v1/plans/{key}")
async def get_plan(request: Request, key: DigestInPath) -> Plan:
    if plan := await asyncio.to_thread(service_of(request).store.plans.get, key):
        return plan
    raise _no_plan(key)


@router.delete("/v1/plans/{key}", status_code=204, response_class=Response)
async def delete_plan(request: Request, key: DigestInPath) -> None:
    """A convolution is tuned again when it is next run, and any other problem by the next `autotune`."""
    if not await asyncio.to_thread(service_of(request).store.plans.delete, key):
        raise _no_plan(key)


def _no_plan(key: str) -> Failure:
    return Failure.of(Trouble.NOT_FOUND, f"no plan has the key {key}")
