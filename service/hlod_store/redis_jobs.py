"""The cluster's job queue: records in Redis, and delivery by pydocket.

pydocket delivers in order of arrival, so what it carries is a ticket, one for each job. The worker that gets a ticket
takes whichever job's turn it is. Redis notes which, so a dead worker's ticket leads the next worker to the same job.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import cast

import redis.asyncio

from hlod_schemas.jobs import JobRecord
from hlod_store.delivery import Delivery
from hlod_store.jobs import Handler, JobQueue, entry_of, job_id_in
from hlod_store.redis_clients import REDIS_PREFIX, REDIS_TIMEOUT, redis_errors

_CHANGES = f"{REDIS_PREFIX}jobs:changes"
# The open jobs, scored by deadline: one that nobody lives to end stops counting by itself.
_BY_STATE = {state: f"{REDIS_PREFIX}jobs:{state}" for state in ("queued", "running")}

_NAMES = "local record, holder, queued, running, entries = unpack(KEYS)"
_OPEN = """
    local id, job, deadline, now, most_queued, keep_ms, entry = unpack(ARGV)
    local equal = redis.call('GET', holder)
    if equal then return equal end
    redis.call('ZREMRANGEBYSCORE', queued, '-inf', now)
    if redis.call('ZCARD', queued) >= tonumber(most_queued) then return false end
    redis.call('SET', record, job, 'PX', keep_ms)
    redis.call('SET', holder, id, 'PX', keep_ms - 1)
    redis.call('ZADD', queued, deadline, id)
    redis.call('ZADD', entries, 0, entry)
    return id
"""
_SWAP = """
    local id, stored, job, state, deadline, now, retention_ms, channel, entry = unpack(ARGV)
    if redis.call('GET', record) ~= stored then return 0 end
    local from, to = cjson.decode(stored).state, state
    local by_state = {queued = queued, running = running}
    if from ~= to then redis.call('ZREM', by_state[from], id) end
    if not by_state[to] then
        redis.call('SET', record, job, 'PX', retention_ms)
        redis.call('DEL', holder)
        redis.call('ZREM', entries, entry)
        redis.call('ZREMRANGEBYSCORE', running, '-inf', now)
    else
        redis.call('SET', record, job, 'KEEPTTL')
        if from ~= to then redis.call('ZADD', by_state[to], deadline, id) end
    end
    redis.call('PUBLISH', channel, id)
    return 1
"""
_TAKE = """
    local entries, cursor, taken = unpack(KEYS)
    local ticket = ARGV[1]
    local entry = redis.call('HGET', taken, ticket)
    if entry then return entry end
    entry = redis.call('ZRANGEBYLEX', entries, '(' .. (redis.call('GET', cursor) or ''), '+', 'LIMIT', 0, 1)[1]
        or redis.call('ZRANGE', entries, 0, 0)[1]
    if not entry then return false end
    redis.call('ZREM', entries, entry)
    redis.call('SET', cursor, string.match(entry, '^[^:]*') .. ';')
    redis.call('HSET', taken, ticket, entry)
    return entry
"""
# Returns whether the job that the ticket was sent for is still in the queue.
_SETTLE = """
    local entries, cursor, taken = unpack(KEYS)
    local ticket, entry, is_done = unpack(ARGV)
    if redis.call('HGET', taken, ticket) == entry then
        redis.call('HDEL', taken, ticket)
        if is_done == '0' then redis.call('ZADD', entries, 0, entry) end
    end
    return redis.call('ZSCORE', entries, ticket) and 1 or 0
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
        self._take_script, self._settle_script = client.register_script(_TAKE), client.register_script(_SETTLE)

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
        with redis_errors():
            await self._client.set(_record_key(job.id), job.model_dump_json(), px=self._retention_ms)

    async def depth(self) -> dict[str, int]:
        with redis_errors():
            return {state: await self._client.zcount(key, time.time(), "+inf") for state, key in _BY_STATE.items()}

    async def consume(self, queues: Sequence[str], concurrency: int, handle: Handler) -> None:
        await self._delivery.receive(queues, concurrency, partial(self._redeem, handle))

    async def _redeem(self, handle: Handler, queue: str, ticket: str) -> bool:
        """Does the job whose turn it is. Returns False to have the ticket delivered again."""
        if ticket == job_id_in(ticket):  # an older release sent it, and the job has no entry
            return await handle(ticket)
        keys, is_done = _queue_keys(queue), False
        with redis_errors():
            entry = await self._take_script(keys, [ticket])
        if not entry:
            return True
        try:
            is_done = await handle(job_id_in(entry))
        finally:
            with redis_errors():
                is_needed = await self._settle_script(keys, [ticket, entry, int(is_done)])
        # A ticket outlasts its own job's wait, since others may be missing: an older worker spends one on its own job.
        return is_done and not is_needed

    async def _create_or_find(self, job: JobRecord) -> str | None:
        keep_ms = _milliseconds(max(0, job.seconds_left)) + self._retention_ms
        arguments = (job.id, job.model_dump_json(), job.deadline, time.time(), self._max_queued, keep_ms, entry_of(job))
        with redis_errors():
            return cast(str | None, await self._open_script(_keys(job), arguments)) or None

    async def _read(self, job_id: str) -> str | None:
        with redis_errors():
            return cast(str | None, await self._client.get(_record_key(job_id)))

    async def _compare_and_swap(self, stored: str, job: JobRecord) -> bool:
        record = job.model_dump_json()
        arguments = (job.id, stored, record, job.state, job.deadline, time.time(), self._retention_ms, _CHANGES)
        with redis_errors():
            return bool(await self._swap_script(_keys(job), (*arguments, entry_of(job))))

    async def _send(self, job: JobRecord) -> None:
        await self._delivery.send(job.queue, job.id if job.owner is None else entry_of(job), job.id)


def _record_key(job_id: str) -> str:
    return f"{REDIS_PREFIX}job:{job_id}"


def _keys(job: JobRecord) -> list[str]:
    return [_record_key(job.id), f"{REDIS_PREFIX}digest:{job.digest}", *_BY_STATE.values(), _queue_keys(job.queue)[0]]


def _queue_keys(queue: str) -> list[str]:
    return [f"{REDIS_PREFIX}turns:{queue}:{part}" for part in ("entries", "cursor", "taken")]


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000) + 1
