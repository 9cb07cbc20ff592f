"""Puts the application together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from hlod_api import explorer, openapi
from hlod_api.context import AppContext
from hlod_api.endpoints import Endpoints
from hlod_api.errors import handle_error
from hlod_api.fleet import FleetCache
from hlod_api.metrics import Metrics
from hlod_api.middleware import RequestMiddleware
from hlod_api.routes import compiling, contexts, executables, jobs, operations, plans, running, tensors
from hlod_schemas.settings import Settings
from hlod_store import Broker, Store
from hlod_store.shutdown import Shutdown

_ROUTES = (compiling, plans, running, contexts, executables, jobs, tensors, operations, explorer)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return openapi.describe(self)


def create_app(settings: Settings, store: Store, broker: Broker, shutdown: Shutdown) -> FastAPI:
    app = _App(
        title="hlod",
        summary="XLA's HLO text in; a GPU executable, a stage of its lowering, or its results out.",
        version=version("hlod"),
        docs_url=None,  # FastAPI's pages load their scripts from the internet
        redoc_url=None,
        exception_handlers={HTTPException: handle_error, RequestValidationError: handle_error},
    )
    metrics, fleet_cache = Metrics(), FleetCache(broker.registry)
    endpoints = Endpoints(fleet_cache, settings.lease_seconds)
    app.state.context = AppContext(settings, store, broker, shutdown, fleet_cache, metrics, endpoints)
    app.add_middleware(RequestMiddleware, settings=settings, metrics=metrics)
    for module in _ROUTES:
        app.include_router(module.router)
    return app
