"""Gives each request an id, checks that it may come in, and logs and times it."""

import hashlib
import hmac
import ipaddress
import logging
import os
import re
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hlod_api.errors import problem_of, problem_response
from hlod_api.metrics import Metrics
from hlod_schemas.logs import request_id
from hlod_schemas.problems import ErrorCode, Failure
from hlod_schemas.settings import Settings, is_loopback

_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")
_QUIET_ROUTES = ("/healthz", "/readyz", "/metrics")

log = logging.getLogger(__name__)


class RequestMiddleware:
    """Wraps every request. It is plain ASGI, since Starlette's request middleware costs more than a cached answer."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, AccessControl(settings), metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 0
        headers: dict[bytes, bytes] = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        id_bytes = given if _REQUEST_ID.fullmatch(given) else os.urandom(8).hex().encode()
        request_id.set(id_bytes.decode())

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", id_bytes), (b"x-content-type-options", b"nosniff")]
                if scope["path"].startswith("/v1/"):  # RFC 7240 asks for it even where the request had no `Prefer`
                    added.append((b"vary", b"Prefer"))
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            self._access.check(scope["path"], headers)
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            if status:
                raise
            await problem_response(problem_of(error))(scope, receive, send_with_headers)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, status).observe(seconds)
        fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
        level = logging.DEBUG if route in _QUIET_ROUTES else logging.INFO
        log.log(level, "request", extra=fields | {"ms": round(seconds * 1000, 2)})


class AccessControl:
    """Refuses a request with the wrong API key, `Origin` or `Host`.

    `Origin` keeps other sites' pages out. `Host` keeps out those whose name has been made to point here (DNS
    rebinding).
    """

    def __init__(self, settings: Settings) -> None:
        self._keys = [_digest(key.get_secret_value().encode()) for key in settings.api_keys]
        self._allowed = {host.lower() for host in settings.allowed_hosts}
        self._is_local = settings.is_local
        self._own_names = {settings.host.lower(), socket.gethostname().lower()}

    def check(self, path: str, headers: dict[bytes, bytes]) -> None:
        host = "//" + headers.get(b"host", b"localhost").decode("latin-1").lower()
        if (origin := headers.get(b"origin")) is not None and not self._is_own_origin(origin.decode("latin-1"), host):
            raise Failure.of(ErrorCode.FORBIDDEN, "pages of other sites may not call this service")
        if not self._keys and not self._is_own_host(_host_name(host)):
            detail = "this service does not go by the name in `Host`; add it to HLOD_ALLOWED_HOSTS, or set keys"
            raise Failure.of(ErrorCode.FORBIDDEN, detail)
        if self._keys and path.startswith("/v1") and not self._has_key(headers.get(b"authorization", b"")):
            raise Failure.of(ErrorCode.UNAUTHORIZED, "send one of HLOD_API_KEYS as `Authorization: Bearer KEY`")

    def _is_own_origin(self, origin: str, host: str) -> bool:
        return origin.lower() in (f"http:{host}", f"https:{host}") or _host_name(origin) in self._allowed

    def _is_own_host(self, name: str) -> bool:
        if is_loopback(name) or name in self._allowed:
            return True
        return not self._is_local and (name in self._own_names or _is_address(name))

    def _has_key(self, authorization: bytes) -> bool:
        scheme, _, key = authorization.partition(b" ")
        given = _digest(key.strip())  # digests, so that the time does not tell a key's length either
        return sum(hmac.compare_digest(given, known) for known in self._keys) > 0 and scheme.lower() == b"bearer"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_name(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_address(name: str) -> bool:
    """Says whether a host's name is an IP address, which no other site can make its own."""
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False
