"""The cluster's registry of workers."""

import time
from itertools import chain
from typing import cast

import redis.asyncio

from hlod_schemas.jobs import Announcement, Counts
from hlod_store.redis_clients import REDIS_PREFIX, redis_errors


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
        with redis_errors():
            await self._announce([self._WORKERS, self._EXPIRIES], arguments)

    async def announcements(self) -> list[Announcement]:
        with redis_errors():
            return [Announcement.model_validate_json(text) for text in await self._client.hvals(self._WORKERS)]

    async def count(self, counts: Counts) -> None:
        with redis_errors():
            await self._count([self._TOTALS], list(chain.from_iterable(counts.items())))

    async def totals(self) -> Counts:
        with redis_errors():
            totals = cast(dict[str, str], await self._client.hgetall(self._TOTALS))
        return {name: float(total) for name, total in totals.items()}
