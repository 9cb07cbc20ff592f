"""Keeps the workers' announcements, and the fleet's counters for /metrics."""

import time
from itertools import chain
from typing import Protocol, cast

import redis.asyncio

from hlod_schemas.jobs import Announcement, Counts
from hlod_store.backends import REDIS_PREFIX, store_errors


class WorkerRegistry(Protocol):
    async def announce(self, announcement: Announcement) -> None: ...

    async def announcements(self) -> list[Announcement]:
        """Returns each worker's latest announcement.

        Expired ones stay while no worker is live, so that an API still knows whose executables it may serve.
        """

    async def count(self, counts: Counts) -> None: ...

    async def totals(self) -> Counts: ...


class LocalWorkerRegistry:
    def __init__(self) -> None:
        self._announcements: dict[str, Announcement] = {}
        self._totals: Counts = {}

    async def announce(self, announcement: Announcement) -> None:
        if announcement.is_live:
            self._announcements = {name: other for name, other in self._announcements.items() if other.is_live}
        self._announcements[announcement.name] = announcement

    async def announcements(self) -> list[Announcement]:
        return list(self._announcements.values())

    async def count(self, counts: Counts) -> None:
        for name, count in counts.items():
            self._totals[name] = self._totals.get(name, 0) + count

    async def totals(self) -> Counts:
        return dict(self._totals)


class RedisWorkerRegistry:
    _WORKERS, _EXPIRIES, _TOTALS = (REDIS_PREFIX + name for name in ("workers", "workers:expiries", "counters"))
    _ANNOUNCE = """
        local workers, expiries = unpack(KEYS)
        local name, announcement, expires_at, prune_before = unpack(ARGV)
        for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', prune_before)) do
            redis.call('HDEL', workers, lapsed)
            redis.call('ZREM', expiries, lapsed)
        end
        redis.call('HSET', workers, name, announcement)
        redis.call('ZADD', expiries, expires_at, name)
    """
    _COUNT = "for index = 1, #ARGV, 2 do redis.call('HINCRBYFLOAT', KEYS[1], ARGV[index], ARGV[index + 1]) end"

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._client = client
        self._announce, self._count = client.register_script(self._ANNOUNCE), client.register_script(self._COUNT)

    async def announce(self, announcement: Announcement) -> None:
        prune_before = time.time() if announcement.is_live else "-inf"
        arguments = (announcement.name, announcement.model_dump_json(), announcement.expires_at, prune_before)
        with store_errors():
            await self._announce([self._WORKERS, self._EXPIRIES], arguments)

    async def announcements(self) -> list[Announcement]:
        with store_errors():
            return [Announcement.model_validate_json(text) for text in await self._client.hvals(self._WORKERS)]

    async def count(self, counts: Counts) -> None:
        with store_errors():
            await self._count([self._TOTALS], list(chain.from_iterable(counts.items())))

    async def totals(self) -> Counts:
        with store_errors():
            totals = cast(dict[str, str], await self._client.hgetall(self._TOTALS))
        return {name: float(total) for name, total in totals.items()}
