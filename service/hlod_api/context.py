"""Holds the objects that all routes share."""

import hashlib
from dataclasses import dataclass
from typing import Annotated

from fastapi import Path, Request

from hlod_api.endpoints import Endpoints
from hlod_api.fleet import FleetCache
from hlod_api.metrics import Metrics
from hlod_schemas.base import DIGEST_PATTERN
from hlod_schemas.settings import Settings
from hlod_store import Broker, Store
from hlod_store.shutdown import Shutdown

DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]


@dataclass(frozen=True)
class AppContext:
    settings: Settings
    store: Store
    broker: Broker
    shutdown: Shutdown
    fleet_cache: FleetCache
    metrics: Metrics
    endpoints: Endpoints


def context_of(request: Request) -> AppContext:
    """Returns the shared objects. A FastAPI dependency would take a good part of a cached answer's time."""
    context: AppContext = request.app.state.context
    return context


def owner_of(request: Request) -> str:
    """Returns a hash of the caller's key. Without keys, all callers are one owner."""
    if not context_of(request).settings.api_keys:
        return ""
    key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")[2].strip()
    return hashlib.sha256(b"owner " + key).hexdigest()[:32]
