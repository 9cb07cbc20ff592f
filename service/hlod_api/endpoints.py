"""Connects an API to the workers' contexts. These calls go straight to a worker, and not through Redis."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from typing import Any, cast

from cachetools import LRUCache

from hlod_api.fleet import FleetCache
from hlod_schemas.contexts import CALL_HEADER, FRAME_HEADER, Call, Frame, Kind
from hlod_schemas.jobs import Endpoint
from hlod_store.sockets import detect_dead_peer

_CONNECT_SECONDS = 3
_AVOID_SECONDS = 10  # for which an endpoint that could not be reached is not chosen again
_MOST_IDLE = 32  # connections to one endpoint, each of which has a thread there
_MOST_UNREAD = 64  # frames, after which a slow caller holds up its own run
_MOST_KNOWN = 10_000


class ConnectionLost(Exception):
    """The worker cannot be reached, or its contexts' process has ended."""


class Connection(asyncio.Protocol):
    """Carries one call at a time, and the frames of its reply."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.failure: Exception | None = None
        self._unparsed = bytearray()
        self._frames: deque[Frame] = deque()
        self._changed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not (self.failure or self._transport.is_closing())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self.endpoint.secret.encode())

    def data_received(self, data: bytes) -> None:
        unparsed, start = self._unparsed, FRAME_HEADER.size
        unparsed += data
        while len(unparsed) >= start:
            kind, size = FRAME_HEADER.unpack_from(unparsed)
            if len(unparsed) < start + size:
                break
            self._frames.append(Frame(Kind(kind), bytes(memoryview(unparsed)[start : start + size])))
            del unparsed[: start + size]
            self._changed.set()
        if len(self._frames) > _MOST_UNREAD:
            self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self.failure = self.failure or ConnectionLost()
        self._changed.set()

    def send(self, call: Call, body: bytes) -> None:
        text = call.model_dump_json(exclude_none=True).encode()
        if self.is_open:  # or `receive` says that it is lost
            self._transport.writelines([CALL_HEADER.pack(len(text), len(body)), text, body])

    async def receive(self) -> Frame:
        while not self._frames:
            if self.failure:
                raise self.failure
            if self.is_open:
                self._transport.resume_reading()
            self._changed.clear()
            await self._changed.wait()
        return self._frames.popleft()

    def abort(self, failure: Exception | None = None) -> None:
        """Hangs up. Whoever waits for a frame gets the failure."""
        self.failure = failure or self.failure or ConnectionLost()
        self._frames.clear()
        self._changed.set()
        self._transport.abort()


class Endpoints:
    """Remembers where each worker's contexts are, so that their steps go on while Redis is away."""

    def __init__(self, fleet_cache: FleetCache, lease: float) -> None:
        self.busy: Counter[str] = Counter()  # this API's calls that are under way, by the endpoint's id
        self._fleet_cache, self._lease = fleet_cache, lease
        self._known: LRUCache[str, Endpoint] = LRUCache(_MOST_KNOWN)
        self._failed_at: LRUCache[str, float] = LRUCache(_MOST_KNOWN)
        self._idle: defaultdict[str, list[Connection]] = defaultdict(list)

    async def find(self, endpoint_id: str) -> Endpoint | None:
        return self._known.get(endpoint_id) or (await self._fleet_cache.current()).endpoints.get(endpoint_id)

    def has_failed_lately(self, endpoint: Endpoint) -> bool:
        return endpoint.id in self._failed_at and time.monotonic() - self._failed_at[endpoint.id] < _AVOID_SECONDS

    async def borrow(self, endpoint: Endpoint) -> Connection:
        self._known[endpoint.id] = endpoint
        idle = self._idle.get(endpoint.id, [])
        while idle and not idle[-1].is_open:
            idle.pop()
        connection = idle.pop() if idle else await self._connect(endpoint)
        self.busy[endpoint.id] += 1
        return connection

    def give_back(self, connection: Connection, *, is_reusable: bool) -> None:
        endpoint_id = connection.endpoint.id
        self.busy[endpoint_id] -= 1
        if not self.busy[endpoint_id]:
            del self.busy[endpoint_id]
        if is_reusable and connection.is_open and len(self._idle[endpoint_id]) < _MOST_IDLE:
            self._idle[endpoint_id].append(connection)
        else:
            connection.abort()

    async def _connect(self, endpoint: Endpoint) -> Connection:
        for endpoint_id in [key for key, idle in self._idle.items() if all(each.failure for each in idle)]:
            del self._idle[endpoint_id]
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                made = await loop.create_connection(lambda: Connection(endpoint), endpoint.host, endpoint.port)
            transport: Any = made[0]
            detect_dead_peer(transport.get_extra_info("socket"), self._lease)
        except OSError as error:
            self._failed_at[endpoint.id] = time.monotonic()
            raise ConnectionLost from error
        return made[1]
