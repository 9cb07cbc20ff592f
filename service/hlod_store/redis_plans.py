"""The cluster's plan store."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import redis

from hlod_schemas.plans import PlanKind
from hlod_store.plans import TABLE_SUFFIXES, Plans, Row
from hlod_store.redis_clients import REDIS_PREFIX, redis_errors


class RedisPlans(Plans):
    """Keeps each table in Redis as a hash of the plans and a sorted set of their keys."""

    _PLANS = f"{REDIS_PREFIX}plans"
    _REVISION = f"{_PLANS}:revision"
    _BETWEEN = """
        local rows = {}
        for index, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[2], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
            rows[index] = {key, redis.call('HGET', KEYS[1], key) or ''}
        end
        return rows
    """

    def __init__(self, client: redis.Redis, lease: float) -> None:
        self._client, self._lease = client, lease
        self._read_between = client.register_script(self._BETWEEN)

    def revision(self) -> int:
        with redis_errors():
            return int(self._client.get(self._REVISION) or 0)

    @contextmanager
    def tuning(self, key: str) -> Iterator[None]:
        lock = self._client.lock(f"{self._PLANS}:tuning:{key}", timeout=self._lease, sleep=0.05, thread_local=False)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(self._lease / 4):
                with suppress(redis.RedisError):  # at worst the lease lapses, and two workers tune
                    lock.reacquire()

        with redis_errors():
            lock.acquire()
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with suppress(redis.RedisError):
                lock.release()

    def _read(self, kind: PlanKind, keys: Sequence[str]) -> Sequence[Row]:
        plans, _ = self._table(kind)
        with redis_errors():
            texts = cast(list[str | None], self._client.hmget(plans, list(keys)))
        return [(key, text) for key, text in zip(keys, texts, strict=True) if text is not None]

    def _between(self, kind: PlanKind, after: str, before: str, limit: int) -> Sequence[Row]:
        with redis_errors():
            return cast(list[Row], self._read_between(self._table(kind), [f"({after}", f"({before}", limit]))

    def _write(self, kind: PlanKind, key: str, text: str) -> None:
        plans, order = self._table(kind)
        with redis_errors(), self._client.pipeline() as both:
            both.hset(plans, key, text)
            both.zadd(order, {key: 0})
            both.execute()

    def _delete(self, kind: PlanKind, key: str) -> bool:
        plans, order = self._table(kind)
        with redis_errors(), self._client.pipeline() as both:
            both.hdel(plans, key)
            both.zrem(order, key)
            return bool(both.execute()[0])

    def _table(self, kind: PlanKind) -> tuple[str, str]:
        return (plans := self._PLANS + TABLE_SUFFIXES[kind]), f"{plans}:order"

    def _bump_revision(self) -> None:
        with redis_errors():
            self._client.set(self._REVISION, time.time_ns())  # never a number from before Redis lost its data
