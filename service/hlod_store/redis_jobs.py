"""The cluster's job queue: records in Redis, and delivery by pydocket."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import redis.asyncio

from hlod_schemas.jobs import JobRecord
from hlod_store.backends import REDIS_PREFIX, REDIS_TIMEOUT, store_errors
from hlod_store.delivery import Delivery
from hlod_store.jobs import Handler, JobQueue

_CHANGES = f"{REDIS_PREFIX}jobs:changes"
# The open jobs, scored by deadline: one that nobody lives to end stops counting by itself.
_BY_STATE = {state: f"{REDIS_PREFIX}jobs:{state}" for state in ("queued", "running")}

_NAMES = "local record, holder, queued, running = unpack(KEYS)"
_OPEN = """
    local id, job, deadline, now, most_queued, keep_ms = unpack(ARGV)
    local equal = redis.call('GET', holder)
    if equal then return equal end
    redis.call('ZREMRANGEBYSCORE', queued, '-inf', now)
    if redis.call('ZCARD', queued) >= tonumber(most_queued) then return false end
    redis.call('SET', record, job, 'PX', keep_ms)
    redis.call('SET', holder, id, 'PX', keep_ms - 1)
    redis.call('ZADD', queued, deadline, id)
    return id
"""
_SWAP = """
    local id, stored, job, state, deadline, now, retention_ms, channel = unpack(ARGV)
    if redis.call('GET', record) ~= stored then return 0 end
    local from, to = cjson.decode(stored).state, state
    local by_state = {queued = queued, running = running}
    if from ~= to then redis.call('ZREM', by_state[from], id) end
    if not by_state[to] then
        redis.call('SET', record, job, 'PX', retention_ms)
        redis.call('DEL', holder)
        redis.call('ZREMRANGEBYSCORE', running, '-inf', now)
    else
        redis.call('SET', record, job, 'KEEPTTL')
        if from ~= to then redis.call('ZADD', by_state[to], deadline, id) end
    end
    redis.call('PUBLISH', channel, id)
    return 1
"""


class RedisJobQueue(JobQueue):
    def __init__(
        self, client: redis.asyncio.Redis, delivery: Delivery, max_queued: int, retention: float, lease: float
    ) -> None:
        super().__init__(max_queued, retention, lease)
        self._client, self._delivery = client, delivery
        self._retention_ms = _milliseconds(retention)
        self._open_script = client.register_script(_NAMES + _OPEN)
        self._swap_script = client.register_script(_NAMES + _SWAP)

    async def listen(self) -> None:
        """Wakes this process's watchers as their jobs change, over one connection however many they are."""
        while True:
            with suppress(redis.RedisError, OSError):
                async with self._client.pubsub(ignore_subscribe_messages=True) as changes:
                    await changes.subscribe(_CHANGES)
                    while True:
                        if message := await changes.get_message(timeout=REDIS_TIMEOUT):
                            self._notify(message["data"])
            await asyncio.sleep(0.25)

    async def add_ended(self, job: JobRecord) -> None:
        with store_errors():
            await self._client.set(_record_key(job.id), job.model_dump_json(), px=self._retention_ms)

    async def depth(self) -> dict[str, int]:
        with store_errors():
            return {state: await self._client.zcount(key, time.time(), "+inf") for state, key in _BY_STATE.items()}

    async def consume(self, queues: Sequence[str], concurrency: int, handle: Handler) -> None:
        await self._delivery.receive(queues, concurrency, handle)

    async def _create_or_find(self, job: JobRecord) -> str | None:
        keep_ms = _milliseconds(max(0, job.seconds_left)) + self._retention_ms
        arguments = (job.id, job.model_dump_json(), job.deadline, time.time(), self._max_queued, keep_ms)
        with store_errors():
            return cast(str | None, await self._open_script(_keys(job), arguments)) or None

    async def _read(self, job_id: str) -> str | None:
        with store_errors():
            return cast(str | None, await self._client.get(_record_key(job_id)))

    async def _compare_and_swap(self, stored: str, job: JobRecord) -> bool:
        record = job.model_dump_json()
        arguments = (job.id, stored, record, job.state, job.deadline, time.time(), self._retention_ms, _CHANGES)
        with store_errors():
            return bool(await self._swap_script(_keys(job), arguments))

    async def _send(self, job: JobRecord) -> None:
        await self._delivery.send(job.queue, job.id)

    async def _cancel_delivery(self, job: JobRecord) -> None:
        await self._delivery.cancel(job.queue, job.id)


def _record_key(job_id: str) -> str:
    return f"{REDIS_PREFIX}job:{job_id}"


def _keys(job: JobRecord) -> list[str]:
    return [_record_key(job.id), f"{REDIS_PREFIX}digest:{job.digest}", *_BY_STATE.values()]


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000) + 1
