"""Serves /v1/executables, which holds what has been compiled. The answers for an id never change."""

import asyncio
import re

from fastapi import APIRouter, Request, Response

from hlod_api.bodies import JSON
from hlod_api.calls import TEXT, call_worker, respond_from_store
from hlod_api.context import AppContext, DigestInPath, context_of
from hlod_api.openapi import documented_response
from hlod_schemas.executables import Executable, Stage
from hlod_schemas.jobs import StageTask

ZIP = "application/zip"

router = APIRouter(tags=["executables"])


@router.get("/v1/executables/{id}", response_model=Executable)
async def get_executable(request: Request, id: DigestInPath) -> Response:
    """Describes a stored executable."""
    executable = await stored_executable(request, id)
    return _not_modified(request, id) or Response(executable.model_dump_json(), headers=_immutable(id), media_type=JSON)


@router.get("/v1/executables/{id}/bundle", response_class=Response, responses=documented_response(ZIP))
async def get_bundle(request: Request, id: DigestInPath) -> Response:
    """Returns the executable as one file, which `hlod run` and `hlod.load` open."""
    executable = await stored_executable(request, id)
    return _not_modified(request, id) or await bundle_response(context_of(request), executable)


@router.get("/v1/executables/{id}/ir/{stage}", response_class=Response, responses=documented_response(TEXT))
async def get_stage(request: Request, id: DigestInPath, stage: Stage) -> Response:
    """Returns a stage of the canonical module. It is printed when it is first asked for."""
    context, executable = context_of(request), await stored_executable(request, id)
    if not_modified := _not_modified(request, id):
        return not_modified
    task = StageTask(executable_id=id, stage=stage)
    if (text := await asyncio.to_thread(context.store.executables.stage_text, id, stage)) is not None:
        response = await respond_from_store(request, task, text)
    else:
        queue = (await context.fleet_cache.recent()).queue_to_print(executable)
        response = await call_worker(request, task, queue, b"", None)
    if response.status_code == 200:
        response.headers.update(_immutable(id))
    return response


async def stored_executable(request: Request, executable_id: str) -> Executable:
    return await asyncio.to_thread(context_of(request).store.executables.describe, executable_id)


async def bundle_response(context: AppContext, executable: Executable) -> Response:
    bundle = await asyncio.to_thread(context.store.executables.bundle, executable.id)
    file_name = re.sub(r"[^A-Za-z0-9_-]", "_", executable.name)[:100] or "module"
    headers = {
        "Content-Disposition": f'attachment; filename="{file_name}.hlod"',
        "Content-Location": f"/v1/executables/{executable.id}/bundle",
    }
    return Response(bundle, headers=headers | _immutable(executable.id), media_type=ZIP)


def _immutable(executable_id: str) -> dict[str, str]:
    return {"ETag": f'"{executable_id}"', "Cache-Control": "private, max-age=31536000, immutable"}


def _not_modified(request: Request, executable_id: str) -> Response | None:
    held = request.headers.get("if-none-match", "")
    is_held = held == "*" or f'"{executable_id}"' in held
    return Response(status_code=304, headers=_immutable(executable_id)) if is_held else None
