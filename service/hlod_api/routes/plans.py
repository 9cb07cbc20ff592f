"""Serves /v1/plans from the plan store. Nothing here waits on a worker."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from hlod_api.bodies import JSON, read_body, read_fields, text_limit
from hlod_api.context import DigestInPath, context_of
from hlod_api.openapi import documented_request
from hlod_schemas.base import DIGEST_PATTERN
from hlod_schemas.plans import Plan, PlanFilter, PlanImport, PlanLookup, PlanPage, PlansImported
from hlod_schemas.problems import ErrorCode, Failure

router = APIRouter(tags=["plans"])


class _Listing(PlanFilter):
    cursor: Annotated[str | None, Query(pattern=DIGEST_PATTERN, description="The last page's `next`")] = None
    limit: Annotated[int, Query(ge=1, le=1000, description="The most plans on a page")] = 100


@router.post("/v1/plans/lookup", response_model=Plan, openapi_extra=documented_request(PlanLookup))
async def look_up_plan(request: Request) -> Response:
    """Returns the plan for `{problem, device}`, or for a problem that is sent on its own.

    `device` may be left out where only one kind of device has a plan.
    """
    params = await read_fields(request, PlanLookup, await read_body(request, text_limit(request)))
    plan = await asyncio.to_thread(context_of(request).store.plans.look_up, params)
    return Response(plan.model_dump_json(), media_type=JSON)


@router.post("/v1/plans/import", openapi_extra=documented_request(PlanImport))
async def import_plans(request: Request) -> PlansImported:
    """Stores the plans in `items`, as the listing gives them. If one is not valid, none is imported."""
    params = await read_fields(request, PlanImport, await read_body(request, text_limit(request)))
    return await asyncio.to_thread(context_of(request).store.plans.import_all, params.items, params.keep)


@router.get("/v1/plans")
async def list_plans(request: Request, params: Annotated[_Listing, Query()]) -> PlanPage:
    """Lists the plans of convolutions, unless `kind` names others."""
    return await asyncio.to_thread(context_of(request).store.plans.page, params.cursor or "", params.limit, params)


@router.get("/v1/plans/{key}")
async def get_plan(request: Request, key: DigestInPath) -> Plan:
    """Returns one plan."""
    if plan := await asyncio.to_thread(context_of(request).store.plans.get, key):
        return plan
    raise _no_plan(key)


@router.delete("/v1/plans/{key}", status_code=204, response_class=Response)
async def delete_plan(request: Request, key: DigestInPath) -> None:
    """Deletes a plan. A convolution is tuned again by its next run, and any other problem by the next `autotune`."""
    if not await asyncio.to_thread(context_of(request).store.plans.delete, key):
        raise _no_plan(key)


def _no_plan(key: str) -> Failure:
    return Failure.of(ErrorCode.NOT_FOUND, f"no plan has the key {key}")
