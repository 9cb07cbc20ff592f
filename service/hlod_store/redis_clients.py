"""Connects to Redis, and turns its errors into failures for the caller."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import ConstantBackoff, NoBackoff

from hlod_schemas.problems import ErrorCode, Failure
from hlod_store.backends import FORMAT_VERSION

REDIS_PREFIX = f"hlod:v{FORMAT_VERSION}:"
REDIS_TIMEOUT = 5.0

_RECONNECT_PAUSE = 0.25


@contextmanager
def redis_errors() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:  # a timeout is an OSError
        raise Failure.of(ErrorCode.UNAVAILABLE, f"Redis is not answering: {type(error).__name__}") from error


def connect_redis(url: str, retry_seconds: float) -> redis.Redis:
    """Returns a client whose commands wait for up to `retry_seconds` seconds while Redis is away."""
    retry = redis.retry.Retry(ConstantBackoff(_RECONNECT_PAUSE), int(retry_seconds / _RECONNECT_PAUSE))
    return redis.Redis.from_url(
        url, decode_responses=True, retry=retry, socket_timeout=REDIS_TIMEOUT, socket_connect_timeout=REDIS_TIMEOUT
    )


class _AsyncRedis(redis.asyncio.Redis):
    """A client with its own timeout on each command.

    redis-py's `socket_timeout` uses `asyncio.wait_for`, which on Python 3.11 can swallow a cancellation.
    """

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        async with asyncio.timeout(REDIS_TIMEOUT):
            return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]


def connect_async_redis(url: str) -> redis.asyncio.Redis:
    # One more try mends a pooled connection that a restart of Redis has closed.
    retry = redis.asyncio.retry.Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    pool = redis.asyncio.BlockingConnectionPool.from_url(
        url, decode_responses=True, max_connections=64, retry=retry, socket_timeout=None
    )
    return _AsyncRedis.from_pool(pool)
